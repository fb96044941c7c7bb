//! Compiles `[models]`, and checks a step's parameters against the models that it can call.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

use super::{
    Model, ModelFamily, Prompt, Provider, ReasoningEffort, RequestOptions, StructuredOutputMode,
    compile::Compiler,
    file::ModelEntry,
    list_fallback_chain,
    native_schema::NativeSchema,
    report::{KeyPath, suggest_name},
};
use crate::model::{Price, limits};

/// `extra_body` keys that would bypass the cost bound or the parser, in lower case and without underscores.
const RESERVED_BODY_KEYS: &str = "\
    model models modelid fallbacks route messages input prompt instructions system prefill conversation \
    previousresponseid maxtokens maxcompletiontokens maxoutputtokens maxnewtokens maxtokenstosample maxgenlen \
    npredict numpredict numreturnsequences datasources n ncmpl bestof candidatecount usebeamsearch prediction modalities audio servicetier speed \
    stream streamoptions background echo responseformat format textformat tools toolchoice toolconfig functions \
    functioncall mcpservers container contextmanagement plugins websearchoptions searchparameters";
/// The tables whose members are also request parameters.
const PARAMETER_TABLES: &str = "additionalmodelrequestfields extrabody generationconfig google inferenceconfig options outputconfig parameters text";
/// `extra_body` keys that select a higher price than the list's.
const SURCHARGED_BODY_KEYS: &str = "inferencegeo performanceconfig";
const RESERVED_HEADERS: &str = "host content-length content-type transfer-encoding";
/// Below this, reasoning often leaves no tokens for the response.
const MIN_REASONING_MAX_TOKENS: u32 = 1000;

fn contains_word(words: &str, word: &str) -> bool {
    words.split(' ').any(|listed| listed == word)
}

fn has_extended_ttl(table: &Map<String, Value>) -> bool {
    table.iter().any(|(key, value)| {
        (key == "ttl" && (value == "1h" || value == "12h")) || value.as_object().is_some_and(has_extended_ttl)
    })
}

impl Compiler<'_> {
    pub fn compile_models(&mut self, entries: BTreeMap<String, ModelEntry>) {
        for (name, entry) in entries {
            let key_path = self.check_entry_name("models", &name);
            let model = self.compile_model(&key_path, entry);
            self.models.insert(name, model);
        }
        for (name, model) in &self.models {
            let Some(fallback) = &model.fallback_model else { continue };
            let key_path = KeyPath::default().join("models").join(name).join("fallback_model");
            let chain = list_fallback_chain(&self.models, name);
            if !self.models.contains_key(fallback) {
                let fix = suggest_name(fallback, self.models.keys().filter(|other| *other != name).map(String::as_str));
                self.report.add(&key_path, format!("unknown model `{fallback}`"), fix);
            } else if chain.last().is_some_and(|(_, last)| last.fallback_model.as_ref() == Some(name)) {
                let cycle = Vec::from_iter(chain.iter().map(|(name, _)| *name)).join(" -> ");
                let message = format!("the fallbacks form a cycle: {cycle} -> {name}");
                self.report.add(&key_path, message, "remove `fallback_model` from the last model to try");
            }
        }
    }

    fn compile_model(&mut self, key_path: &KeyPath, entry: ModelEntry) -> Model {
        let (is_local, has_price) = (entry.provider == Provider::Local, entry.price.is_some());
        if entry.model.is_none() && !is_local {
            self.report.add(key_path, "`model` is missing", "add the provider's name for the model");
        }
        if let Some(url) = &entry.base_url {
            self.check_url(&key_path.join("base_url"), url);
        }
        if let Some(secret) = &entry.api_key_secret {
            self.check_secret_name(&key_path.join("api_key_secret"), secret);
        }
        if let Some(region) = &entry.region {
            self.check_name(&key_path.join("region"), region);
        }
        if entry.api_type.is_some() && entry.provider != Provider::OpenAi {
            self.report.add(&key_path.join("api_type"), "`api_type` requires provider `openai`", "remove this key");
        }
        self.check_reasoning_effort(key_path, entry.provider, entry.reasoning_effort);
        self.check_headers(&key_path.join("headers"), &entry.headers);
        for name in entry.headers.keys().filter(|name| contains_word(RESERVED_HEADERS, &name.to_ascii_lowercase())) {
            self.report.add(&key_path.join("headers").join(name), "Jobspine sets this header", "remove it");
        }
        self.check_extra_body(&key_path.join("extra_body"), &entry.extra_body, has_price);
        for (key, limit) in
            [("requests_per_minute", entry.requests_per_minute), ("tokens_per_minute", entry.tokens_per_minute)]
        {
            self.check_nonzero(&key_path.join(key), limit.unwrap_or(1) as usize);
        }
        let max_concurrency = entry.max_concurrency.unwrap_or(if is_local { 1 } else { 256 }).min(100_000);
        let ModelEntry { api_type, reasoning_effort, structured_output_mode, extra_body, .. } = entry;
        let mut model = Model {
            provider: entry.provider,
            model: entry.model.unwrap_or_else(|| "HuggingFaceTB/SmolLM2-135M-Instruct".to_owned()),
            base_url: entry.base_url.map(|url| url.trim_end_matches('/').to_owned()),
            api_key_secret: entry.api_key_secret,
            region: entry.region,
            max_concurrency: self.check_nonzero(&key_path.join("max_concurrency"), max_concurrency),
            price: Price::default(),
            requests_per_minute: entry.requests_per_minute,
            tokens_per_minute: entry.tokens_per_minute,
            fallback_model: entry.fallback_model,
            headers: entry.headers,
            options: RequestOptions { api_type, reasoning_effort, structured_output_mode, extra_body },
        };
        model.price = self.compile_price(key_path, &model, entry.price);
        if has_extended_ttl(&model.options.extra_body) && model.price.rates.cache_write_extended.is_none() {
            let message = "requests an extended cache lifetime, but the price has no rate for it";
            self.report.add(&key_path.join("extra_body"), message, "add `cache_write_extended` to `price`");
        }
        model
    }

    fn check_extra_body(&mut self, table_path: &KeyPath, table: &Map<String, Value>, has_price: bool) {
        for (key, value) in table {
            let (key_path, name) = (table_path.join(key), key.to_ascii_lowercase().replace(['_', '-'], ""));
            let is_stored = name == "store" && *value != false;
            if contains_word(RESERVED_BODY_KEYS, &name) || is_stored || (name == "reasoning" && value["mode"] == "pro")
            {
                let message = format!("`{key}` would bypass the cost bound, the response parser or `store = false`");
                self.report.add(&key_path, message, "remove it; a step sets `max_tokens` and `output_schema`");
            } else if contains_word(SURCHARGED_BODY_KEYS, &name) && !has_price {
                self.report.add(&key_path, format!("`{key}` can cost more than the list's price"), "add `price`");
            } else if let Some(nested) = value.as_object().filter(|_| contains_word(PARAMETER_TABLES, &name)) {
                self.check_extra_body(&key_path, nested, has_price);
            }
        }
    }

    fn check_reasoning_effort(&mut self, table_path: &KeyPath, provider: Provider, effort: Option<ReasoningEffort>) {
        if let (Provider::Anthropic | Provider::Bedrock, Some(ReasoningEffort::Minimal))
        | (Provider::Bedrock, Some(ReasoningEffort::None)) = (provider, effort)
        {
            let message = format!("provider `{}` does not have this level", provider.as_str());
            self.report.add(&table_path.join("reasoning_effort"), message, "use one of: low, medium, high, xhigh, max");
        }
    }

    /// Checks `prompt` against its model and that model's fallbacks.
    pub fn check_prompt_parameters(&mut self, key_path: &KeyPath, prompt: &Prompt) {
        let chain = list_fallback_chain(&self.models, &prompt.model);
        for (name, model) in Vec::from_iter(chain.into_iter().map(|(name, model)| (name.to_owned(), model.clone()))) {
            self.check_reasoning_effort(key_path, model.provider, prompt.reasoning_effort);
            let family = ModelFamily::from_name(&model.model);
            let effort = prompt.reasoning_effort.or(model.options.reasoning_effort);
            let extra_temperature = model.options.extra_body.get("temperature").and_then(Value::as_f64);
            if let Some(temperature) = prompt.temperature.or(extra_temperature)
                && let Some(fix) = family.find_temperature_fix(temperature, effort)
            {
                let message = format!("model `{name}` ({}) rejects a temperature of {temperature}", model.model);
                self.report.add(&key_path.join("temperature"), message, fix);
            }
            let max_tokens = prompt.max_tokens.unwrap_or(limits::DEFAULT_MAX_TOKENS);
            if family.is_reasoning(effort) && max_tokens < MIN_REASONING_MAX_TOKENS {
                let message = format!("model `{name}` reasons, which counts toward max_tokens={max_tokens}");
                self.report.warn(key_path, format!("{message} and can truncate the response"));
            }
            let is_native = model.options.structured_output_mode == StructuredOutputMode::Native;
            if let Some(schema) = prompt.output_schema.as_ref().filter(|_| is_native)
                && let Err(reason) = NativeSchema::adapt(schema, &model)
            {
                let message = format!("the schema mode of model `{name}` cannot express {reason}");
                self.report.warn(key_path, format!("{message}, so output_schema is sent in the prompt"));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::Bundle;

    /// Returns the errors, or else the warnings.
    fn check_config(model_keys: &str, step_keys: &str) -> String {
        let toml = format!(
            "[models.claude]\nprovider = 'anthropic'\nmodel = 'claude-haiku-5-5'\n\
             [models.m]\nprovider = 'openai'\nmodel = 'gpt-6-luna'\n{model_keys}\n\
             [job_types.t]\nschemas.1 = {{}}\n[[job_types.t.steps]]\nname = 's'\nmodel = 'm'\nprompt = 'p'\n{step_keys}"
        );
        Bundle::new(toml).compile().map_or_else(|errors| errors.to_string(), |compiled| compiled.warnings.join("\n"))
    }

    #[test]
    fn settings_that_would_fail_or_bypass_a_bound_are_reported() {
        for (model_keys, step_keys, expected) in [
            ("extra_body.max_tokens = 9", "", "jobspine.toml:7: models.m.extra_body.max_tokens: `max_tokens` would"),
            ("extra_body.n = 2", "", "`n` would bypass"),
            ("extra_body.store = true", "", "`store` would bypass"),
            ("extra_body.inferenceConfig.maxTokens = 9", "", "`maxTokens` would bypass"),
            ("extra_body.inference_geo = 'us'", "", "can cost more"),
            ("extra_body.prompt_cache_options.ttl = '12h'", "", "add `cache_write_extended`"),
            ("headers.Content-Length = '1'", "", "Jobspine sets this header"),
            ("headers.x = { secret = 'sk-example' }", "", "looks like an API key"),
            ("fallback_model = 'cluade'", "", "did you mean `claude`?"),
            ("fallback_model = 'm'", "", "cycle: m -> m"),
            ("", "temperature = 0.2", "model `m` (gpt-6-luna) rejects a temperature of 0.2"),
            ("fallback_model = 'claude'", "temperature = 0\nreasoning_effort = 'none'", "model `claude`"),
            ("fallback_model = 'claude'", "reasoning_effort = 'minimal'", "does not have this level"),
            ("", "max_tokens = 50", "counts toward max_tokens=50"),
            ("", "output_schema = { type = 'object', additionalProperties.type = 'string' }", "sent in the prompt"),
        ] {
            let actual = check_config(model_keys, step_keys);
            assert!(actual.contains(expected), "{model_keys} {step_keys}: {actual}");
        }
    }

    #[test]
    fn harmless_settings_are_accepted_without_a_warning() {
        let model_keys =
            "reasoning_effort = 'none'\nextra_body = { top_p = 0.9, metadata.model = 'a', text.verbosity = 'low' }";
        assert_eq!(check_config(model_keys, "temperature = 0.2\nmax_tokens = 50"), "");
    }
}
