//! Reads what a 429's headers say about the provider's limit.

use http::HeaderMap;
use jobspine::{
    admission::Throttle,
    model::{Time, parse_retry_after},
};

/// OpenAI's names and Anthropic's, with `{}` for `limit`, `remaining` or `reset`.
const HEADER_PATTERNS: [&str; 2] = ["x-ratelimit-{}-requests", "anthropic-ratelimit-requests-{}"];

/// Providers state their limit per second, minute or day without saying which, so the rate comes from the time that an
/// empty allowance takes to refill.
pub fn parse_throttle(headers: &HeaderMap, now: Time) -> Throttle {
    let parse_rate = |pattern: &str| {
        let get_header = |field| headers.get(pattern.replace("{}", field))?.to_str().ok();
        let (limit, reset) = (get_header("limit")?.parse::<f64>().ok()?, get_header("reset")?);
        let seconds = (reset.parse::<f64>().ok())
            .or_else(|| Some(reset.parse::<jiff::SignedDuration>().ok()?.as_secs_f64()))
            .or_else(|| Some(reset.parse::<Time>().ok()?.since(now).as_secs_f64()))?;
        // A longer time is a daily limit, or a Unix time.
        (get_header("remaining")? == "0" && limit > 0.0 && seconds > 0.0 && seconds <= 120.0).then(|| limit / seconds)
    };
    Throttle {
        retry_after: parse_retry_after(headers, now),
        max_per_second: HEADER_PATTERNS.into_iter().find_map(parse_rate),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_empty_allowance_implies_a_rate() {
        for (pattern, values, expected) in [
            (0, ["600", "0", "1m0s"], Some(10.0)),
            (0, ["10", "0", "500ms"], Some(20.0)),
            (0, ["600", "1", "1m0s"], None),
            (0, ["14400", "0", "24h"], None),
            (1, ["60", "0", "2027-01-01T00:01:00Z"], Some(1.0)),
        ] {
            let names = ["limit", "remaining", "reset"].map(|field| HEADER_PATTERNS[pattern].replace("{}", field));
            let headers = names.iter().zip(values).map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
            let throttle = parse_throttle(&headers.collect(), "2027-01-01T00:00:00Z".parse().unwrap());
            assert_eq!(throttle.max_per_second, expected, "{values:?}");
        }
    }
}
