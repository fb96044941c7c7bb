use std::{borrow::Cow, time::Duration};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Api, Message, Part, Role, Tool};
use crate::{
    config::{ApiType, Model, Provider, ReasoningEffort},
    model::{Digest, is_default, limits},
};

/// A provider-neutral request to a model.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(from = "EncodedRequest<'static>")]
pub struct Request {
    pub system: Option<String>,
    pub messages: Vec<Message>,
    pub tools: Vec<Tool>,
    /// The limit on output tokens, including reasoning.
    pub max_tokens: u32,
    pub temperature: Option<f64>,
    pub output_schema: Option<Value>,
    /// Overrides the model's.
    pub reasoning_effort: Option<ReasoningEffort>,
}

/// The form in which a request is hashed and stored. It is frozen: a new field must be skipped when it has its default.
#[derive(Serialize, Deserialize)]
struct EncodedRequest<'a> {
    system: Cow<'a, Option<String>>,
    /// The last message, if that is one text from the user.
    prompt: Option<Cow<'a, str>>,
    max_tokens: u32,
    temperature: Option<f64>,
    output_schema: Cow<'a, Option<Value>>,
    /// The messages before `prompt`.
    #[serde(default, skip_serializing_if = "<[_]>::is_empty")]
    messages: Cow<'a, [Message]>,
    #[serde(default, skip_serializing_if = "<[_]>::is_empty")]
    tools: Cow<'a, [Tool]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning_effort: Option<ReasoningEffort>,
}

impl Serialize for Request {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self { system, messages, tools, max_tokens, temperature, output_schema, reasoning_effort } = self;
        let prompt = self.get_prompt();
        let encoded = EncodedRequest {
            system: Cow::Borrowed(system),
            prompt: prompt.map(Cow::Borrowed),
            max_tokens: *max_tokens,
            temperature: *temperature,
            output_schema: Cow::Borrowed(output_schema),
            messages: Cow::Borrowed(&messages[..messages.len() - usize::from(prompt.is_some())]),
            tools: Cow::Borrowed(tools),
            reasoning_effort: *reasoning_effort,
        };
        encoded.serialize(serializer)
    }
}

impl From<EncodedRequest<'static>> for Request {
    fn from(encoded: EncodedRequest<'static>) -> Self {
        let EncodedRequest { max_tokens, temperature, reasoning_effort, .. } = encoded;
        let mut messages = encoded.messages.into_owned();
        messages.extend(encoded.prompt.map(|prompt| Message::from_text(Role::User, prompt)));
        let (system, output_schema) = (encoded.system.into_owned(), encoded.output_schema.into_owned());
        let tools = encoded.tools.into_owned();
        Self { system, messages, tools, max_tokens, temperature, output_schema, reasoning_effort }
    }
}

impl Request {
    pub fn from_prompt(prompt: impl Into<String>) -> Self {
        Self {
            system: None,
            messages: vec![Message::from_text(Role::User, prompt)],
            tools: Vec::new(),
            max_tokens: limits::DEFAULT_MAX_TOKENS,
            temperature: None,
            output_schema: None,
            reasoning_effort: None,
        }
    }

    /// Returns the last message, if that is one text from the user.
    pub fn get_prompt(&self) -> Option<&str> {
        match self.messages.last().map(|message| (message.role, &message.parts[..])) {
            Some((Role::User, [Part::Text(text)])) => Some(text),
            _ => None,
        }
    }

    /// Identifies this request to `model`, for replay and for reuse in a rerun.
    pub fn compute_sha256(&self, model: &Model) -> Digest {
        let encoded = serde_json::to_vec(&(model.provider.as_str(), &model.model, &model.base_url, self));
        let mut encoded = encoded.expect("a request has no non-string map keys");
        if !is_default(&model.options) {
            serde_json::to_writer(&mut encoded, &model.options).expect("the options have no non-string map keys");
        }
        Digest::of(encoded)
    }

    pub fn select_api(&self, model: &Model) -> Api {
        match (model.provider, model.options.api_type) {
            (Provider::Anthropic, _) => Api::Anthropic,
            (Provider::Bedrock, _) => Api::Bedrock,
            (_, Some(ApiType::Responses)) => Api::Responses,
            // OpenAI's reasoning models accept tools only in the Responses API.
            (_, None) if !self.tools.is_empty() && model.is_on_openai_host() => Api::Responses,
            _ => Api::Chat,
        }
    }

    /// The size of the system prompt and the messages.
    pub fn count_text_bytes(&self) -> usize {
        self.list_parts().map(Part::count_bytes).sum::<usize>() + self.system.as_ref().map_or(0, String::len)
    }

    /// The system prompt, and the text parts of the messages.
    pub fn list_texts(&self) -> impl Iterator<Item = &str> {
        self.system.as_deref().into_iter().chain(self.list_parts().filter_map(Part::as_text))
    }

    fn list_parts(&self) -> impl Iterator<Item = &Part> {
        self.messages.iter().flat_map(|message| &message.parts)
    }

    pub(super) fn get_default_timeout(&self, model: &Model) -> Duration {
        match model.provider {
            Provider::Local => Duration::from_secs(600),
            _ => Duration::from_secs(60 + u64::from(self.max_tokens) / 20),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use serde_json::json;

    use super::*;
    use crate::test_support::build_model;

    #[test]
    fn every_new_field_round_trips_and_changes_the_hash() {
        let (plain, model) = (Request::from_prompt("a"), build_model(json!({})));
        let result = Part::ToolResult { call_id: "1".into(), content: "a".into(), is_error: false };
        let tool = Tool { name: "t".into(), description: String::new(), parameters: json!({}) };
        let requests = [
            plain.clone(),
            Request { reasoning_effort: Some(ReasoningEffort::Low), ..plain.clone() },
            Request { tools: vec![tool], ..plain.clone() },
            Request { messages: vec![plain.messages[0].clone(); 2], ..plain.clone() },
            Request { messages: vec![Message { role: Role::User, parts: vec![result] }], ..plain.clone() },
        ];
        let mut hashes = HashSet::from([plain.compute_sha256(&build_model(json!({"extra_body": {"top_p": 1}})))]);
        for request in requests {
            assert_eq!(serde_json::from_str::<Request>(&json!(request).to_string()).unwrap(), request);
            assert!(hashes.insert(request.compute_sha256(&model)), "{request:?}");
        }
    }
}
