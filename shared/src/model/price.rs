//! Token counts, and the price that converts them to dollars.

use rust_decimal::{Decimal, RoundingStrategy};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Usd, is_default};

/// A call's tokens, in buckets that do not overlap.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tokens {
    pub input: u64,
    pub cache_read: u64,
    /// Written to the cache with the provider's default lifetime.
    pub cache_write: u64,
    /// Written with the longer lifetime: 1 hour for Anthropic and Bedrock, 12 hours for OpenAI.
    #[serde(default, skip_serializing_if = "is_default")]
    pub cache_write_extended: u64,
    /// Includes reasoning.
    pub output: u64,
}

impl Tokens {
    pub fn sum_input(&self) -> u64 {
        self.input + self.cache_read + self.cache_write + self.cache_write_extended
    }
}

/// The tier that served a call.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ServiceTier {
    /// An ordinary call.
    #[default]
    Standard,
    /// A call that the provider may delay.
    Flex,
    /// A call in a provider's batch.
    Batch,
}

/// USD per million tokens. `cache_read` and `cache_write` default to `input`. `cache_write_extended` has no default.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Rates {
    pub input: Usd,
    pub output: Usd,
    pub cache_read: Option<Usd>,
    pub cache_write: Option<Usd>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cache_write_extended: Option<Usd>,
}

/// The rates of a whole call that has more than `above_input_tokens` input tokens, cached or not.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct ContextTier {
    pub above_input_tokens: u64,
    #[serde(flatten)]
    pub rates: Rates,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Price {
    #[serde(rename = "ref")]
    pub reference: String,
    #[serde(flatten)]
    pub rates: Rates,
    /// In ascending order of `above_input_tokens`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub context_tiers: Vec<ContextTier>,
}

impl Rates {
    pub const MAX_DECIMAL_PLACES: u32 = 12;

    pub fn list_amounts(&self) -> impl Iterator<Item = Usd> {
        [self.input, self.output].into_iter().chain(self.list_cache_rates())
    }

    fn list_cache_rates(&self) -> impl Iterator<Item = Usd> {
        [self.cache_read, self.cache_write, self.cache_write_extended].into_iter().flatten()
    }

    /// Takes the omitted cache rates from `other`, if it has the same `input` and `output`. Returns whether it has.
    pub fn complete_from(&mut self, other: &Self) -> bool {
        let is_same = (self.input, self.output) == (other.input, other.output);
        if is_same {
            self.cache_read = self.cache_read.or(other.cache_read);
            self.cache_write = self.cache_write.or(other.cache_write);
            self.cache_write_extended = self.cache_write_extended.or(other.cache_write_extended);
        }
        is_same
    }

    /// Gives each omitted write rate the ratio to `input` that it has in `base`, unless that ratio is a discount.
    pub fn apply_write_premiums(&mut self, base: &Self) {
        let scale = |base_rate: Option<Usd>| {
            let premium = Decimal::from(base_rate.filter(|rate| *rate > base.input)?);
            let scaled = premium.checked_mul(self.input.into())?.checked_div(base.input.into())?;
            Some(scaled.round_dp_with_strategy(Self::MAX_DECIMAL_PLACES, RoundingStrategy::AwayFromZero).into())
        };
        (self.cache_write, self.cache_write_extended) = (
            self.cache_write.or(scale(base.cache_write)),
            self.cache_write_extended.or(scale(base.cache_write_extended)),
        );
    }
}

impl Price {
    /// The base rates, and the rates of each tier that a call with `input_tokens` reaches.
    fn list_reached_rates(&self, input_tokens: u64) -> impl Iterator<Item = &Rates> {
        let tiers = self.context_tiers.iter().filter(move |tier| input_tokens > tier.above_input_tokens);
        [&self.rates].into_iter().chain(tiers.map(|tier| &tier.rates))
    }

    /// Returns `None` if `tokens` has extended cache writes, and the price has no rate for them.
    pub fn compute_cost(&self, tokens: Tokens) -> Option<Usd> {
        let rates = self.list_reached_rates(tokens.sum_input()).last()?;
        let extended_rate = if tokens.cache_write_extended == 0 { Usd::ZERO } else { rates.cache_write_extended? };
        Some(
            rates.input.per_million(tokens.input)
                + rates.cache_read.unwrap_or(rates.input).per_million(tokens.cache_read)
                + rates.cache_write.unwrap_or(rates.input).per_million(tokens.cache_write)
                + extended_rate.per_million(tokens.cache_write_extended)
                + rates.output.per_million(tokens.output),
        )
    }

    /// Returns an upper bound on the cost of any call with at most these counts, however its input is cached.
    pub fn compute_max_cost(&self, input_tokens: u64, output_tokens: u64) -> Usd {
        let bounds = self.list_reached_rates(input_tokens).map(|rates| {
            let max_input_rate = rates.list_cache_rates().fold(rates.input, Usd::max);
            max_input_rate.per_million(input_tokens) + rates.output.per_million(output_tokens)
        });
        bounds.fold(Usd::ZERO, Usd::max)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;

    fn build_price(mut price: Value) -> Price {
        (price["ref"], price["input"], price["output"]) = (json!("r"), json!("3"), json!("15"));
        serde_json::from_value(price).unwrap()
    }

    #[test]
    fn each_bucket_is_charged_at_its_own_price() {
        let tokens = Tokens { input: 300, cache_read: 600, cache_write: 100, cache_write_extended: 0, output: 100 };
        for (cache_prices, cost, max_cost) in [
            (json!({"cache_read": "0.3", "cache_write": "3.75"}), "0.002955", "0.00525"),
            (json!({"cache_read": "0.3"}), "0.00288", "0.0045"),
            (json!({}), "0.0045", "0.0045"),
        ] {
            let price = build_price(cache_prices);
            assert_eq!(price.compute_cost(tokens).unwrap().to_string(), cost);
            assert_eq!(price.compute_max_cost(1000, 100).to_string(), max_cost);
        }
    }

    #[test]
    fn an_extended_write_without_a_rate_has_no_cost() {
        let tokens = Tokens { cache_write_extended: 1000, ..Tokens::default() };
        assert_eq!(build_price(json!({"cache_write": "3.75"})).compute_cost(tokens), None);
        assert_eq!(build_price(json!({"cache_write_extended": "6"})).compute_cost(tokens), "0.006".parse().ok());
    }

    #[test]
    fn a_context_tier_applies_to_the_whole_call_above_its_threshold() {
        let tier = json!({"above_input_tokens": 1000, "input": "6", "output": "30", "cache_read": "1"});
        let price = build_price(json!({"context_tiers": [tier]}));
        for (input, cache_read, expected) in [(1000, 0, "0.0045"), (1001, 0, "0.009006"), (1, 1000, "0.004006")] {
            let tokens = Tokens { input, cache_read, output: 100, ..Tokens::default() };
            assert_eq!(price.compute_cost(tokens).unwrap().to_string(), expected);
        }
        assert_eq!(price.compute_max_cost(1001, 100).to_string(), "0.009006");
    }

    fn generate_rates() -> impl Strategy<Value = Rates> {
        let rate = || (0..1_000_000_000_i64, 4..=12_u32).prop_map(|(digits, scale)| Decimal::new(digits, scale).into());
        (rate(), rate(), prop::array::uniform3(prop::option::of(rate()))).prop_map(
            |(input, output, [cache_read, cache_write, cache_write_extended])| Rates {
                input,
                output,
                cache_read,
                cache_write,
                cache_write_extended,
            },
        )
    }

    proptest! {
        #![proptest_config(crate::test_support::seeded_config())]

        #[test]
        fn cost_never_exceeds_the_maximum(
            rates in generate_rates(),
            tiers in prop::collection::btree_map(0..2_000_000_u64, generate_rates(), 0..3),
            counts in prop::array::uniform5(prop_oneof![Just(0), 0..500_000_u64]),
            unused_counts in prop::array::uniform2(prop_oneof![Just(0), 0..500_000_u64]),
        ) {
            let tiers = tiers.into_iter().map(|(above_input_tokens, rates)| ContextTier { above_input_tokens, rates });
            let price = Price { reference: String::new(), rates, context_tiers: tiers.collect() };
            let [input, cache_read, cache_write, cache_write_extended, output] = counts;
            let tokens = Tokens { input, cache_read, cache_write, cache_write_extended, output };
            let max_cost = price.compute_max_cost(tokens.sum_input() + unused_counts[0], output + unused_counts[1]);
            prop_assert!(price.compute_cost(tokens).map_or(cache_write_extended > 0, |cost| cost <= max_cost));
        }
    }
}
