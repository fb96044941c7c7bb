//! The deserialized form of `jobspine.toml`, before validation.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::{
    ApiType, HeaderSource, OnRerun, Provider, ReasoningEffort, Retention, Schedule, StructuredOutputMode, WebhookPolicy,
};
use crate::model::{RetryPolicy, Span, Usd};

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct File {
    pub models: BTreeMap<String, ModelEntry>,
    pub job_types: BTreeMap<String, JobTypeEntry>,
    pub export_sources: BTreeMap<String, SourceEntry>,
    pub schedules: BTreeMap<String, Schedule>,
    pub webhooks: WebhookPolicy,
    pub retention: Retention,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ModelEntry {
    pub provider: Provider,
    pub model: Option<String>,
    pub base_url: Option<String>,
    pub api_key_secret: Option<String>,
    pub region: Option<String>,
    pub max_concurrency: Option<usize>,
    pub price: Option<PriceEntry>,
    pub api_type: Option<ApiType>,
    pub reasoning_effort: Option<ReasoningEffort>,
    #[serde(default)]
    pub structured_output_mode: StructuredOutputMode,
    #[serde(default)]
    pub extra_body: serde_json::Map<String, serde_json::Value>,
    #[serde(default)]
    pub headers: BTreeMap<String, HeaderSource>,
    pub requests_per_minute: Option<u64>,
    pub tokens_per_minute: Option<u64>,
    pub fallback_model: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PriceEntry {
    #[serde(rename = "ref")]
    pub reference: String,
    pub input: Usd,
    pub output: Usd,
    pub cache_read: Option<Usd>,
    pub cache_write: Option<Usd>,
    pub cache_write_extended: Option<Usd>,
    pub context_tiers: Option<Vec<ContextTierEntry>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ContextTierEntry {
    pub above_input_tokens: u64,
    pub input: Usd,
    pub output: Usd,
    pub cache_read: Option<Usd>,
    pub cache_write: Option<Usd>,
    pub cache_write_extended: Option<Usd>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct JobTypeEntry {
    pub schemas: BTreeMap<String, SchemaEntry>,
    pub budget_usd: Option<Usd>,
    pub timeout: Option<Span>,
    #[serde(default)]
    pub retry: RetryPolicy,
    pub result: Option<String>,
    pub units: Option<String>,
    pub handler: Option<String>,
    #[serde(default)]
    pub steps: Vec<StepEntry>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected the path of a JSON Schema file, or the schema as a table")]
pub enum SchemaEntry {
    Path(String),
    Inline(serde_json::Map<String, serde_json::Value>),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StepEntry {
    pub name: String,
    pub when: Option<String>,
    pub timeout: Option<Span>,
    pub for_each: Option<String>,
    pub concurrency: Option<usize>,
    pub max_items: Option<usize>,
    pub model: Option<String>,
    pub prompt: Option<String>,
    pub prompt_file: Option<String>,
    pub system: Option<String>,
    pub max_tokens: Option<u32>,
    pub temperature: Option<f64>,
    pub reasoning_effort: Option<ReasoningEffort>,
    pub output_schema: Option<SchemaEntry>,
    pub value: Option<String>,
    pub sleep: Option<Span>,
    pub http: Option<String>,
    pub body: Option<String>,
    pub headers: Option<BTreeMap<String, HeaderSource>>,
    pub on_rerun: Option<OnRerun>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SourceEntry {
    pub table: Option<String>,
    pub index: Option<String>,
    pub tenant_key: Option<String>,
    pub time_key: Option<String>,
    pub handler: Option<String>,
    #[serde(default)]
    pub no_tenant: bool,
    pub columns: Vec<String>,
    pub max_part_bytes: Option<usize>,
}
