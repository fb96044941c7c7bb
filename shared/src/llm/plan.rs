//! One attempt's request as one model is sent it, its maximum cost, and the decoding of its response.

use std::{borrow::Cow, sync::Arc, time::Duration};

use serde_json::json;

use super::{
    Message, Request, Role,
    json_text::extract_json,
    reasoning::{ReasoningLocation, remove_reasoning},
};
use crate::{
    config::{Model, ModelFamily, Schema, StructuredOutputMode, native_schema::NativeSchema},
    model::{Digest, Usd, limits},
    store::RepairRecord,
};

const SCHEMA_INSTRUCTION: &str =
    "Respond with one JSON value that is valid against this JSON Schema, and with no other text:";

/// What is the same in every attempt of a step.
pub(super) struct StepInput {
    pub request: Request,
    /// The hash of `request` to the step's own model, whichever model is called.
    pub sha256: Digest,
    /// Compiled from `request.output_schema`.
    pub validator: Option<Schema>,
    pub timeout: Option<Duration>,
}

/// A rejected output, which is shown to the model.
#[derive(Clone)]
pub(super) struct Repair {
    pub output: Arc<str>,
    pub record: RepairRecord,
}

pub(super) struct PlannedCall {
    pub input: Arc<StepInput>,
    pub model: Model,
    /// The `[models]` name of `model`, if it is a fallback.
    pub fallback_name: Option<String>,
    pub repair: Option<Repair>,
    pub max_cost: Usd,
    /// `None` if there is no schema, or it is sent in the prompt.
    native_schema: Option<NativeSchema>,
}

impl Request {
    /// The maximum cost of a first attempt on `model`.
    pub fn compute_max_cost(&self, model: &Model) -> Usd {
        let input = StepInput { request: self.clone(), sha256: Digest::zero(), validator: None, timeout: None };
        PlannedCall::new(input.into(), model.clone(), None, None).max_cost
    }
}

impl PlannedCall {
    pub fn new(input: Arc<StepInput>, model: Model, fallback_name: Option<String>, repair: Option<Repair>) -> Self {
        let is_native = model.options.structured_output_mode == StructuredOutputMode::Native;
        let schema = input.request.output_schema.as_ref().filter(|_| is_native);
        let native_schema = schema.and_then(|schema| NativeSchema::adapt(schema, &model).ok());
        let planned = Self { input, model, fallback_name, repair, max_cost: Usd::ZERO, native_schema };
        Self { max_cost: planned.compute_max_cost(), ..planned }
    }

    pub fn get_timeout(&self) -> Duration {
        self.input.timeout.unwrap_or(self.input.request.get_default_timeout(&self.model)).min(limits::STEP_TIMEOUT)
    }

    /// What a provider's quota is likely to count at most.
    pub fn estimate_tokens(&self) -> u64 {
        self.input.request.count_text_bytes() as u64 / 4 + u64::from(self.input.request.max_tokens)
    }

    /// A request that needs no change is not copied.
    pub fn build_request(&self) -> Cow<'_, Request> {
        let mut request = Cow::Borrowed(&self.input.request);
        if request.system.as_deref().is_some_and(|system| system.trim().is_empty()) {
            request.to_mut().system = None;
        }
        if let Some(schema) = &self.input.request.output_schema {
            let request = request.to_mut();
            request.output_schema = self.native_schema.as_ref().map(|native| native.schema.clone());
            if self.native_schema.is_none() {
                let prefix = request.system.take().map_or_default(|system| system + "\n\n");
                request.system = Some(format!("{prefix}{SCHEMA_INSTRUCTION}\n{schema}"));
            }
        }
        if let Some(Repair { output, record }) = &self.repair {
            // Providers reject an empty message, and some chat templates reject two user messages in sequence.
            let output = if output.trim().is_empty() { "(empty)" } else { output };
            let turns = [Message::from_text(Role::Assistant, output), Message::from_text(Role::User, &record.prompt)];
            request.to_mut().messages.extend(turns);
        }
        request
    }

    /// Returns an upper bound on the cost. No tokenizer produces more tokens than bytes, and the constants cover the
    /// provider's message framing and its instructions for schemas and tools.
    fn compute_max_cost(&self) -> Usd {
        let request = &self.input.request;
        let native_bytes = self.native_schema.as_ref().map_or(0, |native| native.schema.to_string().len() + 256);
        let schema_bytes = request.output_schema.as_ref().map_or(0, |schema| schema.to_string().len() + 512);
        let repair_bytes = self.repair.as_ref().map_or(0, |it| it.output.len() + it.record.prompt.len() + 64);
        let tool_bytes = if request.tools.is_empty() { 0 } else { json!(request.tools).to_string().len() + 1024 };
        let extra_bytes = self.model.options.extra_body.values().map(|value| value.to_string().len()).sum::<usize>();
        let framing_bytes = 48 + 16 * request.messages.len();
        let input_tokens = request.count_text_bytes()
            + schema_bytes.max(native_bytes)
            + (repair_bytes + tool_bytes + extra_bytes + framing_bytes);
        self.model.price.compute_max_cost(input_tokens as u64, request.max_tokens.into())
    }

    /// Converts a response's `text` to the step's output. If it has no JSON, validation rejects it later.
    pub fn decode_output<'a>(&self, text: &'a str, has_separate_reasoning: bool) -> Cow<'a, str> {
        let location = match ModelFamily::from_name(&self.model.model) {
            _ if has_separate_reasoning => ReasoningLocation::Separate,
            ModelFamily::Other => ReasoningLocation::Unknown,
            _ => ReasoningLocation::LikelySeparate,
        };
        let text = remove_reasoning(text, &self.input.request, location);
        let Some(validator) = &self.input.validator else { return text };
        let Some(json) = extract_json(&text).map(Cow::into_owned) else { return text };
        let restored = self.native_schema.as_ref().and_then(|native| native.restore_response(&json));
        // A server that ignored the adapted schema may have followed the original.
        restored
            .filter(|restored| validator.check(restored).is_ok() || validator.check(&json).is_err())
            .unwrap_or(json)
            .into()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{model::Tokens, test_support::build_model};

    proptest! {
        #![proptest_config(crate::test_support::seeded_config())]

        /// The worst case is a tokenizer that makes one token of each byte that is sent.
        #[test]
        fn the_reserved_cost_covers_every_byte_that_is_sent(
            (prompt, system, rejected) in (".{0,200}", prop::option::of(".{0,200}"), prop::option::of(".{0,900}")),
            property_count in prop::option::of(0..60_usize),
            mode in prop::sample::select(vec!["native", "prompt"]),
            cached_percent in 0..=100_u64,
        ) {
            let build_schema = |count| {
                json!({"properties": json!(serde_json::Map::from_iter((0..count).map(|n| (format!("{n}"), json!({"const": 1})))))})
            };
            let request = Request { system, output_schema: property_count.map(build_schema), ..Request::from_prompt(prompt) };
            let tier = json!({"above_input_tokens": 500, "input": "6", "output": "20", "cache_write": "7.5"});
            let price = json!({"ref": "r", "input": "3", "output": "15", "cache_write": "3.75", "context_tiers": [tier]});
            let model = build_model(json!({"price": price, "structured_output_mode": mode}));
            let record = RepairRecord { attempt: 1, prompt: "violation".into() };
            let repair = rejected.map(|output| Repair { output: output.into(), record });
            let input = StepInput { request, sha256: Digest::zero(), validator: None, timeout: None };
            let planned = PlannedCall::new(input.into(), model, None, repair);
            let sent = planned.build_request();
            let bytes = (sent.count_text_bytes() + sent.output_schema.as_ref().map_or(0, |it| it.to_string().len())) as u64;
            let cache_write = bytes * cached_percent / 100;
            let tokens = Tokens { input: bytes - cache_write, cache_write, output: sent.max_tokens.into(), ..Tokens::default() };
            prop_assert!(planned.model.price.compute_cost(tokens).unwrap() <= planned.max_cost);
        }
    }
}
