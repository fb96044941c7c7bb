//! A `[models]` entry, as a definition stores it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::HeaderSource;
use crate::model::{Digest, Price, is_default};

const AZURE_HOST_SUFFIXES: [&str; 4] = [".azure.com", ".azure-api.net", ".azure.us", ".azure.cn"];

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Provider {
    OpenAi,
    Anthropic,
    Bedrock,
    Local,
}

impl Provider {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::OpenAi => "openai",
            Self::Anthropic => "anthropic",
            Self::Bedrock => "bedrock",
            Self::Local => "local",
        }
    }
}

/// Which of OpenAI's APIs is called.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ApiType {
    Chat,
    Responses,
}

/// How much a model reasons before it responds. Reasoning is billed as output, and counts toward `max_tokens`.
/// Each model accepts only some of the levels.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs, reason = "the levels are the providers' own, in ascending order")]
pub enum ReasoningEffort {
    None,
    Minimal,
    Low,
    Medium,
    High,
    XHigh,
    Max,
}

/// How an output schema reaches the model.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum StructuredOutputMode {
    /// In the provider's schema mode, or in the prompt if that mode cannot express the schema.
    #[default]
    Native,
    Prompt,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Model {
    pub provider: Provider,
    pub model: String,
    pub base_url: Option<String>,
    pub api_key_secret: Option<String>,
    pub region: Option<String>,
    pub max_concurrency: usize,
    pub price: Price,
    /// Like `tokens_per_minute`, for the whole stack.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub requests_per_minute: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tokens_per_minute: Option<u64>,
    /// The name of another entry.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fallback_model: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub headers: BTreeMap<String, HeaderSource>,
    #[serde(flatten)]
    pub options: RequestOptions,
}

/// The settings of a model that change its requests. They are hashed, so each is omitted when it has its default.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RequestOptions {
    #[serde(skip_serializing_if = "is_default")]
    pub api_type: Option<ApiType>,
    #[serde(skip_serializing_if = "is_default")]
    pub reasoning_effort: Option<ReasoningEffort>,
    #[serde(skip_serializing_if = "is_default")]
    pub structured_output_mode: StructuredOutputMode,
    #[serde(skip_serializing_if = "is_default")]
    pub extra_body: Map<String, Value>,
}

impl Model {
    /// Identifies the endpoint and account, so entries that differ only in name or price share a circuit breaker.
    pub fn health_key(&self) -> String {
        let identity = (self.provider.as_str(), &self.model, &self.base_url, &self.api_key_secret, &self.region);
        let headers = if self.headers.is_empty() { String::new() } else { serde_json::json!(self.headers).to_string() };
        Digest::of(serde_json::json!(identity).to_string() + &headers).as_str()[..16].to_owned()
    }

    pub fn has_host_suffix(&self, suffixes: &[&str]) -> bool {
        let url = self.base_url.as_deref().and_then(|url| url::Url::parse(url).ok());
        url.as_ref().and_then(url::Url::host_str).is_some_and(|host| suffixes.iter().any(|it| host.ends_with(it)))
    }

    pub fn is_on_openai_host(&self) -> bool {
        self.provider == Provider::OpenAi && (self.base_url.is_none() || self.has_host_suffix(&[".openai.com"]))
    }

    pub fn is_on_azure(&self) -> bool {
        self.has_host_suffix(&AZURE_HOST_SUFFIXES)
            || self.base_url.as_deref().is_some_and(|url| url.contains("api-version="))
    }
}

/// Returns the entry `name` and then its fallbacks, each once.
pub fn list_fallback_chain<'a>(models: &'a BTreeMap<String, Model>, name: &str) -> Vec<(&'a str, &'a Model)> {
    let (mut chain, mut next) = (Vec::<(&str, &Model)>::new(), models.get_key_value(name));
    while let Some((name, model)) = next.filter(|(name, _)| chain.iter().all(|(listed, _)| listed != name)) {
        chain.push((name, model));
        next = model.fallback_model.as_ref().and_then(|fallback| models.get_key_value(fallback));
    }
    chain
}
