//! The frozen JSON encoding under which a definition is hashed and stored.
//!
//! Every struct is destructured, so a new field does not compile until it is encoded here. Encode it only when it
//! differs from its default: existing configurations then keep their hashes.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use super::{Action, Definition, ForEach, HeaderSource, Http, Model, OnRerun, Pipeline, Prompt, Step, Work};
use crate::model::{ContextTier, Price, Rates, RetryPolicy};

impl Definition {
    #[doc(hidden)]
    pub fn to_json(&self) -> String {
        let Self { name, schemas, models, budget_usd, timeout, retry, units, work } = self;
        let RetryPolicy { attempts, base, max_delay } = retry;
        let models: Map<_, _> = models.iter().map(|(name, model)| (name.clone(), encode_model(model))).collect();
        let encoded = json!({
            "name": name, "schemas": schemas, "models": models, "budget_usd": budget_usd, "timeout": timeout,
            "retry": {"attempts": attempts, "base": base, "max_delay": max_delay},
            "units": units, "work": encode_work(work),
        });
        encoded.to_string()
    }
}

fn encode_model(model: &Model) -> Value {
    let Model {
        provider,
        model,
        base_url,
        api_key_secret,
        region,
        max_concurrency,
        price,
        fallback_model,
        requests_per_minute,
        tokens_per_minute,
        headers,
        options,
    } = model;
    let mut encoded = json!({
        "provider": provider.as_str(), "model": model, "base_url": base_url, "api_key_secret": api_key_secret,
        "region": region, "max_concurrency": max_concurrency, "price": encode_price(price),
    });
    add_present_fields(&mut encoded, json!({"fallback_model": fallback_model}));
    add_present_fields(
        &mut encoded,
        json!({"requests_per_minute": requests_per_minute, "tokens_per_minute": tokens_per_minute}),
    );
    add_present_fields(&mut encoded, json!({"headers": (!headers.is_empty()).then(|| encode_headers(headers))}));
    add_present_fields(&mut encoded, json!(options));
    encoded
}

/// Appends each member of `fields` that is not null to `encoded`.
fn add_present_fields(encoded: &mut Value, fields: Value) {
    if let (Value::Object(encoded), Value::Object(fields)) = (encoded, fields) {
        encoded.extend(fields.into_iter().filter(|(_, value)| !value.is_null()));
    }
}

fn encode_price(price: &Price) -> Value {
    let Price { reference, rates, context_tiers } = price;
    let tiers = context_tiers.iter().map(|ContextTier { above_input_tokens, rates }| {
        encode_rates(json!({"above_input_tokens": above_input_tokens}), rates)
    });
    let mut encoded = encode_rates(json!({"ref": reference}), rates);
    add_present_fields(
        &mut encoded,
        json!({"context_tiers": (!context_tiers.is_empty()).then(|| Vec::from_iter(tiers))}),
    );
    encoded
}

fn encode_rates(mut encoded: Value, rates: &Rates) -> Value {
    let Rates { input, output, cache_read, cache_write, cache_write_extended } = rates;
    (encoded["input"], encoded["output"]) = (json!(input), json!(output));
    (encoded["cache_read"], encoded["cache_write"]) = (json!(cache_read), json!(cache_write));
    add_present_fields(&mut encoded, json!({"cache_write_extended": cache_write_extended}));
    encoded
}

fn encode_work(work: &Work) -> Value {
    match work {
        Work::Pipeline(Pipeline { steps, result }) => {
            json!({"pipeline": {"steps": Vec::from_iter(steps.iter().map(encode_step)), "result": result}})
        }
        Work::Handler(name) => json!({"handler": name}),
        Work::Unimplemented => json!("unimplemented"),
        Work::Export | Work::Backfill | Work::Purge | Work::Probe => json!(work.builtin_name()),
    }
}

fn encode_step(step: &Step) -> Value {
    let Step { name, when, for_each, timeout, action } = step;
    let for_each = for_each.as_ref().map(|ForEach { items, concurrency, max_items }| {
        json!({"items": items, "concurrency": concurrency, "max_items": max_items})
    });
    json!({"name": name, "when": when, "for_each": for_each, "timeout": timeout, "action": encode_action(action)})
}

fn encode_action(action: &Action) -> Value {
    match action {
        Action::Prompt(Prompt { model, system, prompt, max_tokens, temperature, output_schema, reasoning_effort }) => {
            let mut prompt = json!({
                "model": model, "system": system, "prompt": prompt, "max_tokens": max_tokens,
                "temperature": temperature, "output_schema": output_schema,
            });
            add_present_fields(&mut prompt, json!({"reasoning_effort": reasoning_effort}));
            json!({"prompt": prompt})
        }
        Action::Value(expression) => json!({"value": expression}),
        Action::Sleep(duration) => json!({"sleep": duration}),
        Action::Http(Http { url, body, headers, on_rerun }) => {
            let mut http = json!({"url": url, "body": body, "headers": encode_headers(headers)});
            if *on_rerun == OnRerun::Execute {
                http["on_rerun"] = "execute".into();
            }
            json!({"http": http})
        }
    }
}

fn encode_headers(headers: &BTreeMap<String, HeaderSource>) -> Value {
    let encode_source = |source: &HeaderSource| match source {
        HeaderSource::Text(text) => json!(text),
        HeaderSource::Secret { secret, prefix } => json!({"secret": secret, "prefix": prefix}),
    };
    headers.iter().map(|(name, source)| (name.clone(), encode_source(source))).collect()
}
