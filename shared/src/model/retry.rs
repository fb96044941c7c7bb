use std::time::Duration;

use http::{HeaderMap, StatusCode};
use serde::{Deserialize, Serialize};

use super::{Span, Time};

/// The attempt limit and exponential backoff of one step, or of one item of a `for_each`.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RetryPolicy {
    /// The maximum number of attempts, including the first. The default is 4.
    pub attempts: u32,
    /// The delay after the first failure, which doubles after each later one. The default is 1 second.
    pub base: Span,
    /// The upper bound of the delay. The default is 5 minutes.
    pub max_delay: Span,
}

impl Default for RetryPolicy {
    fn default() -> Self {
        Self { attempts: 4, base: Span::seconds(1), max_delay: Span::seconds(300) }
    }
}

impl RetryPolicy {
    /// Returns the delay after `failures` failed attempts: a random 80% to 100% of
    /// `min(base * 2^(failures - 1), max_delay)`.
    pub fn compute_delay(&self, failures: u32) -> Duration {
        let doubled = self.base.0.saturating_mul(1 << failures.saturating_sub(1).min(30));
        apply_jitter(doubled.min(self.max_delay.0))
    }
}

/// Returns a random 80% to 100% of `delay`, so that operations that failed together do not retry together.
pub fn apply_jitter(delay: Duration) -> Duration {
    delay.mul_f64(0.8 + 0.2 * fastrand::f64())
}

pub fn is_retryable_status(status: StatusCode) -> bool {
    matches!(status.as_u16(), 408 | 409 | 425 | 429) || status.is_server_error()
}

/// Returns the delay that a server requests: `retry-after-ms`, or else `Retry-After` as seconds or an HTTP date.
pub fn parse_retry_after(headers: &HeaderMap, now: Time) -> Option<Duration> {
    let get_header = |name: &str| Some(headers.get(name)?.to_str().ok()?.trim());
    let parse_delay = |name: &str, units_per_second: f64| {
        let amount = get_header(name)?.parse::<f64>().ok().filter(|amount| *amount >= 0.0)?;
        Some(Duration::try_from_secs_f64(amount / units_per_second).unwrap_or(Duration::MAX))
    };
    parse_delay("retry-after-ms", 1000.0).or_else(|| parse_delay("retry-after", 1.0)).or_else(|| {
        let date = jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(get_header("retry-after")?).ok()?;
        Some(Time::from(date).since(now))
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn retry_after_parses_milliseconds_seconds_and_dates() {
        let now = "2027-01-31T12:00:00Z".parse().unwrap();
        for (milliseconds, seconds, expected) in [
            (None, Some(" 7 "), Some(Duration::from_secs(7))),
            (None, Some("1.5"), Some(Duration::from_millis(1500))),
            (Some("250"), Some("7"), Some(Duration::from_millis(250))),
            (Some("invalid"), Some("7"), Some(Duration::from_secs(7))),
            (None, Some("Sun, 31 Jan 2027 12:01:30 GMT"), Some(Duration::from_secs(90))),
            (None, Some("Sun, 31 Jan 2027 11:00:00 GMT"), Some(Duration::ZERO)),
            (None, Some("1e300"), Some(Duration::MAX)),
            (None, Some("-1"), None),
            (None, Some("NaN"), None),
            (None, None, None),
        ] {
            let headers: HeaderMap = [("retry-after-ms", milliseconds), ("retry-after", seconds)]
                .into_iter()
                .filter_map(|(name, value)| Some((name.parse().unwrap(), value?.parse().unwrap())))
                .collect();
            assert_eq!(parse_retry_after(&headers, now), expected, "{headers:?}");
        }
    }

    #[test]
    fn only_transient_statuses_are_retryable() {
        let retryable = (100..600).filter(|status| is_retryable_status(StatusCode::from_u16(*status).unwrap()));
        assert!(retryable.eq([408, 409, 425, 429].into_iter().chain(500..600)));
    }

    proptest! {
        #![proptest_config(crate::test_support::seeded_config())]

        #[test]
        fn delay_is_within_the_jitter_range_of_capped_exponential_backoff(
            base_s in 0..100_u64,
            max_delay_s in 0..100_000_u64,
            failures in prop_oneof![1..12_u32, 12..70_u32, Just(u32::MAX)],
        ) {
            let (base, max_delay) = (Span::seconds(base_s), Span::seconds(max_delay_s));
            let policy = RetryPolicy { attempts: 1, base, max_delay };
            let expected_s = base_s.saturating_mul(2_u64.saturating_pow(failures - 1)).min(max_delay_s);
            let range = Duration::from_millis(expected_s * 800)..=Duration::from_secs(expected_s);
            let delay = policy.compute_delay(failures);
            prop_assert!(range.contains(&delay), "{delay:?} is outside {range:?}");
        }
    }
}
