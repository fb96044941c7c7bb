//! Combines a model's configured price with the published list.

use super::{
    Model, Provider,
    compile::Compiler,
    file::{ContextTierEntry, PriceEntry},
    price_list::find_listed_price,
    report::KeyPath,
};
use crate::model::{ContextTier, Price, Rates, Usd};

impl Compiler<'_> {
    pub fn compile_price(&mut self, model_path: &KeyPath, model: &Model, entry: Option<PriceEntry>) -> Price {
        let (key_path, listed) = (model_path.join("price"), find_listed_price(model, jiff::Timestamp::now()));
        let Some(entry) = entry else {
            if listed.is_none() && model.provider != Provider::Local {
                let message =
                    format!("`price` is missing, and the price list has no token rates for `{}`", model.model);
                let fix = r#"check the model's name, or add price = { ref = "2027-01", input = "0.15", output = "0.60" }, in USD for a million tokens"#;
                self.report.add(model_path, message, fix);
            }
            return listed.unwrap_or(Price { reference: "embedded".to_owned(), ..Price::default() });
        };
        let PriceEntry { reference, input, output, cache_read, cache_write, cache_write_extended, context_tiers } =
            entry;
        let mut rates = Rates { input, output, cache_read, cache_write, cache_write_extended };
        let mut tiers = context_tiers.map(|tiers| Vec::from_iter(tiers.into_iter().map(convert_tier)));
        let all_rates = [&rates].into_iter().chain(tiers.iter().flatten().map(|tier| &tier.rates));
        let is_invalid = |amount: Usd| amount < Usd::ZERO || amount.decimal_places() > Rates::MAX_DECIMAL_PLACES;
        if all_rates.flat_map(Rates::list_amounts).any(is_invalid) {
            let message = "a price is negative or has more than 12 decimal places";
            self.report.add(&key_path, message, "use zero or more, with at most 12 decimal places");
        }
        match listed {
            Some(listed) if rates.complete_from(&listed.rates) => {
                for tier in tiers.get_or_insert_with(|| listed.context_tiers.clone()) {
                    listed.context_tiers.iter().any(|listed_tier| tier.rates.complete_from(&listed_tier.rates));
                }
            }
            Some(listed) => self.check_omitted_rates(&key_path, &rates, tiers.is_some(), &listed),
            None => {}
        }
        let mut context_tiers = tiers.unwrap_or_default();
        context_tiers.sort_by_key(|tier| tier.above_input_tokens);
        if !context_tiers.is_sorted_by(|lower, higher| lower.above_input_tokens < higher.above_input_tokens) {
            self.report.add(
                &key_path.join("context_tiers"),
                "two tiers have the same `above_input_tokens`",
                "remove one",
            );
        }
        context_tiers.iter_mut().for_each(|tier| tier.rates.apply_write_premiums(&rates));
        Price { reference, rates, context_tiers }
    }

    /// Reports each omitted rate that is more expensive than `input` in `listed`. Its calls would be undercharged.
    fn check_omitted_rates(&mut self, key_path: &KeyPath, rates: &Rates, has_tiers: bool, listed: &Price) {
        let Rates { input, output, cache_write, .. } = listed.rates;
        let difference = format!("differs from the list's (input {input}, output {output}), and omits");
        if let Some(rate) = cache_write.filter(|rate| *rate > input && rates.cache_write.is_none()) {
            let fix = "add your rate as `cache_write`, or remove `price` to use the list's";
            self.report.add(key_path, format!("{difference} `cache_write`, which is {rate} in the list"), fix);
        }
        let mut higher_tiers =
            listed.context_tiers.iter().filter(|it| it.rates.input > input || it.rates.output > output);
        if let Some(ContextTier { above_input_tokens, rates }) = higher_tiers.next().filter(|_| !has_tiers) {
            let (input, output) = (rates.input, rates.output);
            let fix = format!(
                "add your rates, as in context_tiers = [{{ above_input_tokens = {above_input_tokens}, input = \"{input}\", \
                 output = \"{output}\" }}], or context_tiers = [] if you have none; or remove `price` to use the list's"
            );
            let message =
                format!("{difference} `context_tiers`: the list charges more above {above_input_tokens} input tokens");
            self.report.add(key_path, message, fix);
        }
    }
}

fn convert_tier(entry: ContextTierEntry) -> ContextTier {
    let ContextTierEntry { above_input_tokens, input, output, cache_read, cache_write, cache_write_extended } = entry;
    ContextTier { above_input_tokens, rates: Rates { input, output, cache_read, cache_write, cache_write_extended } }
}

#[cfg(test)]
mod tests {
    use crate::Bundle;

    fn compile_price(model: &str, price: &str) -> String {
        let price = if price.is_empty() { String::new() } else { format!("price = {{ ref = 'own', {price} }}") };
        match Bundle::new(format!("[models.m]\nprovider = 'openai'\nmodel = '{model}'\n{price}")).compile() {
            Ok(compiled) => serde_json::to_string(&compiled.models["m"].price).unwrap().replace('"', ""),
            Err(errors) => errors.to_string(),
        }
    }

    #[test]
    fn the_list_supplies_an_omitted_price_and_completes_an_equal_one() {
        let listed = "input:0.1,output:0.5,cache_read:0.01,cache_write:0.125,context_tiers:[{above_input_tokens:272000,\
                      input:0.2,output:0.75,cache_read:0.02,cache_write:0.25}]}";
        let tier = "context_tiers = [{ above_input_tokens = 272000, input = '0.20', output = '0.75' }]";
        assert_eq!(compile_price("gpt-6-luna", ""), format!("{{ref:genai-prices-0.2.1,{listed}"));
        for price in ["input = '0.10', output = '0.50'", &format!("input = '0.1', output = '0.5', {tier}")] {
            assert_eq!(compile_price("gpt-6-luna", price), format!("{{ref:own,{listed}"));
        }
    }

    #[test]
    fn a_different_price_must_state_each_more_expensive_rate_and_gets_no_discount() {
        let errors = compile_price("gpt-6-luna", "input = '0.08', output = '0.4'");
        assert!(errors.contains("omits `cache_write`") && errors.contains("omits `context_tiers`"), "{errors}");
        assert_eq!(
            compile_price("gpt-6-luna", "input = '0.08', output = '0.4', cache_write = '0.1', context_tiers = []"),
            "{ref:own,input:0.08,output:0.4,cache_read:null,cache_write:0.1}"
        );
        assert!(compile_price("unlisted", "").contains("`price` is missing"));
    }

    #[test]
    fn a_tier_inherits_a_write_premium_but_not_a_read_discount() {
        let price = "input = '3', output = '15', cache_read = '0.3', cache_write = '3.75', \
                     context_tiers = [{ above_input_tokens = 9, input = '6', output = '20' }]";
        assert!(compile_price("unlisted", price).ends_with("input:6,output:20,cache_read:null,cache_write:7.5}]}"));
    }
}
