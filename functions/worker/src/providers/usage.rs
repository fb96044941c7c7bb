//! Converts every provider's usage to disjoint token counts. Counts that contradict each other make it unknown.

use jobspine::{
    llm::{Api, Usage},
    model::Tokens,
};
use serde_json::Value;

use super::list_items;

/// The members of `usage` that break its counts down.
const DETAIL_KEYS: &str = "prompt_tokens_details prompt_token_details input_tokens_details completion_tokens_details \
    output_tokens_details cache_creation cache_creation_token_details cache_write_tokens_details";
const INPUT_KEYS: &str = "prompt_tokens input_tokens inputTokens";
const OUTPUT_KEYS: &str = "completion_tokens output_tokens outputTokens";
const REASONING_KEYS: &str = "reasoning_tokens thinking_tokens";
const CACHE_READ_KEYS: &str = "cached_tokens cache_read_input_tokens cacheReadInputTokens prompt_cache_hit_tokens \
    cache_read_tokens cached_read_tokens cached_input_tokens cached_prompt_tokens num_cached_tokens cache_hit_tokens \
    total_cached_tokens cached_content_token_count cachedContentTokenCount";
const CACHE_WRITE_KEYS: &str = "cache_write_tokens cache_creation_input_tokens cacheWriteInputTokens \
    cache_creation_tokens cache_write_input_tokens cached_write_tokens created_cache_tokens prompt_cache_write_tokens";
const DEFAULT_LIFETIME_KEYS: &str = "ephemeral_5m_input_tokens ttl_30m_tokens";
const EXTENDED_LIFETIME_KEYS: &str = "ephemeral_1h_input_tokens ttl_12h_tokens";

/// Returns `None` if the usage is absent, invalid or contradictory.
pub fn parse_usage(api: Api, usage: &Value) -> Option<Usage> {
    let (top_level, nested) = ([usage], list_holders(usage));
    let (reported_input, reported_output) = (find_count(&top_level, INPUT_KEYS)?, find_count(&top_level, OUTPUT_KEYS)?);
    let (cache_read, reasoning_tokens) = (find_count(&nested, CACHE_READ_KEYS)?, find_count(&nested, REASONING_KEYS)?);
    let (mut default_write, mut extended_write) =
        (find_count(&nested, DEFAULT_LIFETIME_KEYS)?, find_count(&nested, EXTENDED_LIFETIME_KEYS)?);
    for detail in list_items(&usage["cacheDetails"]) {
        *(if detail["ttl"] == "5m" { &mut default_write } else { &mut extended_write }) +=
            parse_count(&detail["inputTokens"])?;
    }
    let cache_write = Some(find_count(&nested, CACHE_WRITE_KEYS)?)
        .filter(|count| *count > 0)
        .unwrap_or(default_write + extended_write);
    let (cached, total) = (cache_read + cache_write, find_count(&top_level, "total_tokens")?);
    let has_count = |keys: &str| keys.split(' ').any(|key| !usage[key].is_null());
    if !has_count(INPUT_KEYS) || !(has_count(OUTPUT_KEYS) || total > 0) {
        return None;
    }
    let surplus = total.saturating_sub(reported_input + reported_output);
    let has_anthropic_names = has_count("cache_read_input_tokens cache_creation_input_tokens");
    let (all_input, output) = match api {
        Api::Anthropic | Api::Bedrock => (reported_input + cached, reported_output),
        // Some gateways report Anthropic's input count, which excludes cached tokens, under OpenAI's name.
        _ if surplus > 0 && surplus != reasoning_tokens && [cached, cache_write].contains(&surplus) => {
            (reported_input + surplus, reported_output)
        }
        _ if cached > reported_input && has_anthropic_names && surplus == 0 => {
            (reported_input + cached, reported_output)
        }
        // Reasoning can be billed without being a part of the output count.
        _ if total == 0 && reasoning_tokens > reported_output => (reported_input, reported_output + reasoning_tokens),
        _ if reasoning_tokens > reported_output + surplus => return None,
        _ => (reported_input, reported_output + surplus),
    };
    let tokens = Tokens {
        input: all_input.checked_sub(cached)?,
        cache_read,
        cache_write: cache_write.checked_sub(extended_write)?,
        cache_write_extended: extended_write,
        output,
    };
    // Every request has input, so zero means that the server does not count.
    (all_input > 0).then_some(Usage { tokens, reasoning_tokens })
}

fn list_holders(value: &Value) -> Vec<&Value> {
    let details = DETAIL_KEYS.split(' ').filter_map(|key| value.get(key));
    [value].into_iter().chain(details.flat_map(list_holders)).collect()
}

/// Returns the count that `holders` have under any of `keys`, or 0. Returns `None` if one is invalid, or two differ.
fn find_count(holders: &[&Value], keys: &str) -> Option<u64> {
    let values = holders.iter().flat_map(|holder| keys.split(' ').map(|key| &holder[key]));
    values.filter(|value| !value.is_null()).try_fold(0, |found, value| {
        let count = parse_count(value)?;
        (found == 0 || count == 0 || count == found).then_some(found.max(count))
    })
}

/// Returns `None` for a count above `u32::MAX`, which no valid response has.
fn parse_count(value: &Value) -> Option<u64> {
    let count = value.as_f64().or_else(|| value.as_str()?.parse().ok())?;
    (count.fract() == 0.0 && (0.0..=f64::from(u32::MAX)).contains(&count)).then_some(count as u64)
}

#[cfg(test)]
mod tests {
    use proptest::{
        prelude::*,
        test_runner::{Config, RngSeed},
    };
    use serde_json::json;

    use super::*;

    #[test]
    fn an_invalid_or_contradictory_count_makes_the_usage_unknown() {
        for count in [json!(null), json!(-1), json!(1.5), json!("many"), json!(1_u64 << 32)] {
            assert_eq!(
                parse_usage(Api::Anthropic, &json!({"input_tokens": 1, "output_tokens": count})),
                None,
                "{count}"
            );
        }
        for details in [json!({"cached_tokens": 11}), json!({"cached_tokens": 1, "cache_read_tokens": 2})] {
            let usage = json!({"prompt_tokens": 10, "completion_tokens": 1, "prompt_tokens_details": details});
            assert_eq!(parse_usage(Api::Chat, &usage), None, "{usage}");
        }
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn every_report_of_the_same_call_counts_each_token_once(
            input in 1..1000_u64,
            [read, write, extended, visible, reasoning] in prop::array::uniform5(prop_oneof![Just(0), 1..1000_u64]),
        ) {
            let (written, output) = (write + extended, visible + reasoning);
            let (prompt, total) = (input + read + written, input + read + written + output);
            let lifetimes = json!({"ephemeral_5m_input_tokens": write, "ephemeral_1h_input_tokens": extended});
            let details = json!({
                "cached_tokens": read, "cache_write_tokens": written,
                "cache_write_tokens_details": {"ttl_30m_tokens": write, "ttl_12h_tokens": extended},
            });
            let reasoning = json!({"reasoning_tokens": reasoning});
            for (api, usage) in [
                (Api::Responses, json!({
                    "input_tokens": prompt, "input_tokens_details": details, "output_tokens": output,
                    "output_tokens_details": reasoning, "total_tokens": total,
                })),
                (Api::Chat, json!({
                    "prompt_tokens": prompt as f64, "prompt_tokens_details": details, "completion_tokens": visible,
                    "completion_tokens_details": reasoning, "total_tokens": total,
                })),
                (Api::Chat, json!({
                    "prompt_tokens": prompt, "prompt_tokens_details": details, "cache_read_input_tokens": read,
                    "cache_creation_input_tokens": written, "completion_tokens": output,
                })),
                (Api::Chat, json!({
                    "prompt_tokens": input, "cache_read_input_tokens": read, "cache_creation": lifetimes,
                    "completion_tokens": output, "total_tokens": total,
                })),
                (Api::Anthropic, json!({
                    "input_tokens": input, "cache_read_input_tokens": read, "cache_creation_input_tokens": written,
                    "cache_creation": lifetimes, "output_tokens": output,
                })),
                (Api::Bedrock, json!({
                    "inputTokens": input, "cacheReadInputTokens": read, "cacheWriteInputTokens": written,
                    "cacheDetails": [{"ttl": "1h", "inputTokens": extended}, {"ttl": "5m", "inputTokens": write}],
                    "outputTokens": output, "totalTokens": total,
                })),
            ] {
                let expected = Tokens { input, cache_read: read, cache_write: write, cache_write_extended: extended, output };
                prop_assert_eq!(parse_usage(api, &usage).map(|usage| usage.tokens), Some(expected), "{}", usage);
            }
        }
    }
}
