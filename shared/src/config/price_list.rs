//! The published price list. Only compiling a configuration loads it.

use std::sync::LazyLock;

use genai_prices::{Calculator, PriceRequest, Usage};
use jiff::{Timestamp, civil::Date, tz::TimeZone};
use rust_decimal::Decimal;
use serde::Deserialize;
use serde_json::{Value, value::RawValue};

use super::{Model, Provider};
use crate::model::{ContextTier, Price, Rates, Usd};

/// Fees that a text call can incur and that `Rates` cannot express.
const UNSUPPORTED_FEES: [&str; 3] = ["requests_kcount", "output_reasoning_mtok", "output_citation_mtok"];

const PROPRIETARY_PREFIXES: [&str; 12] = [
    "gpt-",
    "chatgpt-",
    "ft:",
    "o1",
    "o3",
    "o4",
    "codex-",
    "claude-",
    "gemini-",
    "grok-",
    "deepseek-chat",
    "deepseek-reasoner",
];

static PRICE_LIST: LazyLock<PriceList> = LazyLock::new(|| {
    #[derive(Deserialize)]
    struct File {
        #[serde(rename = "ref")]
        reference: &'static str,
        providers: &'static RawValue,
    }
    let file: File = serde_json::from_str(include_str!("../../data/prices.json")).expect("prices.json is valid");
    PriceList {
        reference: file.reference,
        matcher: Calculator::from_json(file.providers.get()).expect("prices.json is valid"),
        providers: serde_json::from_str(file.providers.get()).expect("prices.json is valid"),
    }
});

struct PriceList {
    reference: &'static str,
    /// Matches URLs and model names. Its own amounts are floats, so they are not used.
    matcher: Calculator,
    providers: Vec<ListedProvider>,
}

#[derive(Deserialize)]
struct ListedProvider {
    id: String,
    #[serde(default)]
    fallback_model_providers: Vec<String>,
    models: Vec<ListedModel>,
}

#[derive(Deserialize)]
struct ListedModel {
    id: String,
    prices: Box<RawValue>,
}

/// Returns the list's price of `model` at `now`.
pub(super) fn find_listed_price(model: &Model, now: Timestamp) -> Option<Price> {
    let default_provider = match model.provider {
        // OpenAI's regional hosts have a surcharge that the list lacks.
        Provider::OpenAi if model.has_host_suffix(&[".api.openai.com"]) => return None,
        Provider::OpenAi => "openai",
        Provider::Anthropic => "anthropic",
        Provider::Bedrock => "aws",
        Provider::Local => return None,
    };
    let (list, usage) = (&*PRICE_LIST, Usage::default());
    let request = || PriceRequest::new(&model.model, &usage);
    let url_provider = model.base_url.as_deref().and_then(|url| list.matcher.find_provider(None, Some(url)).ok()?);
    let is_proprietary =
        !model.model.contains("-oss") && PROPRIETARY_PREFIXES.iter().any(|it| model.model.starts_with(it));
    let matched = match url_provider {
        Some(provider) => list.matcher.calculate(&request().with_provider_id(provider.id())),
        // The host is the provider's own, or a proxy. A model with open weights may be self-hosted at any price.
        None if !is_proprietary && model.provider == Provider::OpenAi => return None,
        None => list.matcher.calculate(&request().with_provider_id(default_provider)).or_else(|error| {
            if model.provider == Provider::OpenAi { list.matcher.calculate(&request()) } else { Err(error) }
        }),
    };
    // A fast variant matches its standard model by prefix, but costs more.
    let matched = matched.ok().filter(|it| it.model_id.contains("fast") || !model.model.ends_with("-fast"))?;
    let find_provider = |id: &String| list.providers.iter().find(|provider| provider.id == *id);
    let provider = find_provider(&matched.provider_id)?;
    let providers = [provider].into_iter().chain(provider.fallback_model_providers.iter().filter_map(find_provider));
    let listed = providers.flat_map(|provider| &provider.models).find(|listed| listed.id == matched.model_id)?;
    convert_prices(&serde_json::from_str(listed.prices.get()).ok()?, TimeZone::UTC.to_datetime(now).date())
}

/// `prices` is one set of rates, or a list of sets of which the last that applies wins.
fn convert_prices(prices: &Value, today: Date) -> Option<Price> {
    let Value::Array(sets) = prices else { return convert_rate_set(prices) };
    let (by_time_of_day, by_date): (Vec<_>, Vec<_>) =
        sets.iter().enumerate().partition(|(_, set)| set["constraint"].get("start_time").is_some());
    let (index, current) = by_date.into_iter().rfind(|(_, set)| {
        set["constraint"]["start_date"].as_str().is_none_or(|date| date.parse().is_ok_and(|date: Date| date <= today))
    })?;
    // A pinned price holds all day, so an off-peak discount is not assumed.
    let later_sets = by_time_of_day.into_iter().filter(|(set_index, _)| *set_index > index).map(|(_, set)| set);
    let prices = [current].into_iter().chain(later_sets).map(|set| convert_rate_set(&set["prices"]));
    prices.collect::<Option<Vec<_>>>()?.into_iter().max_by_key(|price| price.rates.input + price.rates.output)
}

/// Each rate in `set` is a number, or `{"base", "tiers": [{"start", "price"}]}`.
fn convert_rate_set(set: &Value) -> Option<Price> {
    if UNSUPPORTED_FEES.iter().any(|fee| set.get(fee).is_some()) {
        return None;
    }
    let list_tiers = |rate: &Value| -> Vec<(u64, Value)> {
        let tiers = rate["tiers"].as_array().into_iter().flatten();
        tiers.filter_map(|tier| Some((tier["start"].as_u64()?, tier["price"].clone()))).collect()
    };
    let read_rates = |input_tokens: u64| {
        let read_rate = |key: &str| {
            let rate = set.get(key)?;
            let tier = list_tiers(rate).into_iter().filter(|(start, _)| input_tokens > *start).max_by_key(|it| it.0);
            // A JSON number prints as its shortest decimal form, which is the text in the list.
            let text = tier.as_ref().map_or(rate.get("base").unwrap_or(rate), |(_, price)| price).to_string();
            Some(Usd::from(Decimal::from(text.parse::<Usd>().ok()?).round_dp(Rates::MAX_DECIMAL_PLACES)))
        };
        Some(Rates {
            input: read_rate("input_mtok")?,
            output: read_rate("output_mtok")?,
            cache_read: read_rate("cache_read_mtok"),
            cache_write: read_rate("cache_write_mtok"),
            cache_write_extended: read_rate("cache_write_1h_mtok"),
        })
    };
    let starts = set.as_object()?.values().flat_map(list_tiers).map(|(start, _)| start);
    let tiers = starts.collect::<std::collections::BTreeSet<_>>().into_iter();
    let tiers = tiers.map(|start| Some(ContextTier { above_input_tokens: start, rates: read_rates(start + 1)? }));
    Some(Price {
        reference: PRICE_LIST.reference.to_owned(),
        rates: read_rates(0)?,
        context_tiers: tiers.collect::<Option<_>>()?,
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{model::Tokens, test_support::build_model};

    #[test]
    fn the_host_then_the_provider_then_the_name_select_the_price() {
        for (provider, name, base_url, expected) in [
            ("openai", "gpt-6-luna", None, Some("0.1 0.5")),
            ("openai", "gpt-6-luna-2026-09-01", Some("http://127.0.0.1:1/v1"), Some("0.1 0.5")),
            ("openai", "gpt-6-luna", Some("https://x.openai.azure.com/openai/v1"), Some("0.1 0.5")),
            ("openai", "gpt-6-luna", Some("https://eu.api.openai.com/v1"), None),
            ("openai", "gpt-6-luna", Some("https://api.groq.com/openai/v1"), None),
            ("openai", "claude-sonnet-5-5", Some("http://127.0.0.1:1/v1"), Some("2 10")),
            ("openai", "deepseek-chat", Some("https://api.deepseek.com"), Some("0.27 1.1")),
            ("openai", "sonar", Some("https://api.perplexity.ai"), None),
            ("openai", "unlisted", None, None),
            ("openai", "gpt-oss-120b", Some("http://127.0.0.1:1/v1"), None),
            ("openai", "deepseek-r1:8b", Some("http://127.0.0.1:1/v1"), None),
            ("anthropic", "claude-opus-4-6-fast", None, None),
            ("anthropic", "claude-haiku-5-5", None, Some("0.1 0.5")),
            ("bedrock", "us.anthropic.claude-haiku-5-5", None, Some("0.11 0.55")),
        ] {
            let model = build_model(json!({"provider": provider, "model": name, "base_url": base_url}));
            let price = find_listed_price(&model, "2027-01-08T00:00:00Z".parse().unwrap());
            let actual = price.map(|price| format!("{} {}", price.rates.input, price.rates.output));
            assert_eq!(actual.as_deref(), expected, "{name} {base_url:?}");
        }
    }

    #[test]
    fn the_latest_price_that_has_started_applies() {
        let build_set = |input: f64, start_date: &str| json!({"constraint": {"start_date": start_date}, "prices": {"input_mtok": input, "output_mtok": 1}});
        let prices = json!([build_set(0.3, "2026-01-01"), build_set(0.07, "2027-01-08"), build_set(9.0, "2027-01-09")]);
        assert_eq!(convert_prices(&prices, "2027-01-08".parse().unwrap()).unwrap().rates.input.to_string(), "0.07");
    }

    #[test]
    fn every_converted_price_agrees_with_the_list_s_own_calculator() {
        let (list, now, mut compared_count) = (&*PRICE_LIST, Timestamp::now(), 0);
        for provider in list.providers.iter().filter(|it| ["openai", "anthropic", "aws", "google"].contains(&&*it.id)) {
            for (listed, input) in provider.models.iter().flat_map(|listed| [(listed, 1000), (listed, 300_000)]) {
                let prices = serde_json::from_str(listed.prices.get()).unwrap();
                let Some(price) = convert_prices(&prices, TimeZone::UTC.to_datetime(now).date()) else { continue };
                let usage = Usage::from_iter([
                    ("input_tokens", input as f64 + 30.0),
                    ("cache_read_tokens", 20.0),
                    ("cache_write_tokens", 10.0),
                    ("output_tokens", 500.0),
                ]);
                let expected =
                    list.matcher.calculate(&PriceRequest::new(&listed.id, &usage).with_provider_id(&provider.id));
                let Some(expected) = expected.ok().filter(|it| it.model_id == listed.id) else { continue };
                let tokens = Tokens { input, cache_read: 20, cache_write: 10, cache_write_extended: 0, output: 500 };
                let actual: f64 = price.compute_cost(tokens).unwrap().to_string().parse().unwrap();
                assert!((actual - expected.total_price).abs() < 1e-9, "{}: {actual} {expected:?}", listed.id);
                compared_count += 1;
            }
        }
        assert!(compared_count > 300, "{compared_count}");
    }
}
