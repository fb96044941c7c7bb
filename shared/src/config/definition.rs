use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Model, ReasoningEffort};
use crate::model::{Digest, Queue, RetryPolicy, Span, Usd};

/// A job type as it was applied, with its files and models inlined. It is stored under its hash and never changes.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Definition {
    /// The name of the job type.
    pub name: String,
    /// The JSON Schema of the input, by schema version.
    pub schemas: BTreeMap<String, Value>,
    #[doc(hidden)]
    pub models: BTreeMap<String, Model>,
    /// The most that one job may spend on model calls.
    pub budget_usd: Option<Usd>,
    /// The time from a job's first claim to its deadline.
    pub timeout: Span,
    /// The retry policy of each step.
    pub retry: RetryPolicy,
    /// The expression that computes a completed job's billable units.
    pub units: Option<String>,
    #[doc(hidden)]
    pub work: Work,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Work {
    Pipeline(Pipeline),
    Handler(String),
    Unimplemented,
    Export,
    Backfill,
    Purge,
    /// A job with one trivial step, with which `doctor` checks the worker.
    Probe,
}

impl Work {
    pub const BUILTIN: [Self; 4] = [Self::Export, Self::Backfill, Self::Purge, Self::Probe];

    /// The job type of built-in work. It is stored in job rows, and determines the definition's hash.
    pub(super) fn builtin_name(&self) -> Option<&'static str> {
        match self {
            Self::Export => Some("export"),
            Self::Backfill => Some("backfill"),
            Self::Purge => Some("purge"),
            Self::Probe => Some("probe"),
            Self::Pipeline(_) | Self::Handler(_) | Self::Unimplemented => None,
        }
    }
}

#[doc(hidden)]
impl Definition {
    /// The definition of one of [`Work::BUILTIN`]. The job's parameters are in its payload.
    pub fn builtin(work: Work) -> Self {
        Self {
            name: work.builtin_name().expect("`work` is built in").to_owned(),
            schemas: BTreeMap::new(),
            models: BTreeMap::new(),
            budget_usd: None,
            timeout: Span::seconds(30 * 86_400),
            retry: RetryPolicy { attempts: 8, ..RetryPolicy::default() },
            units: None,
            work,
        }
    }

    pub fn list_secret_names(&self) -> impl Iterator<Item = &str> {
        let steps = if let Work::Pipeline(pipeline) = &self.work { &pipeline.steps[..] } else { &[] };
        let calls =
            steps.iter().filter_map(|step| if let Action::Http(http) = &step.action { Some(http) } else { None });
        let headers = calls.map(|http| &http.headers).chain(self.models.values().map(|model| &model.headers));
        let in_headers = headers.flat_map(BTreeMap::values).filter_map(|source| match source {
            HeaderSource::Secret { secret, .. } => Some(secret.as_str()),
            HeaderSource::Text(_) => None,
        });
        self.models.values().filter_map(|model| model.api_key_secret.as_deref()).chain(in_headers)
    }

    pub fn sha256(&self) -> Digest {
        Digest::of(self.work.builtin_name().map_or_else(|| self.to_json(), |name| format!("builtin {name}")))
    }

    pub fn queue(&self) -> Queue {
        match self.work {
            Work::Export | Work::Backfill | Work::Purge => Queue::Exports,
            Work::Pipeline(_) | Work::Handler(_) | Work::Unimplemented | Work::Probe => Queue::Jobs,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Pipeline {
    pub steps: Vec<Step>,
    pub result: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Step {
    pub name: String,
    pub when: Option<String>,
    pub for_each: Option<ForEach>,
    pub timeout: Option<Span>,
    pub action: Action,
}

impl Step {
    /// The name under which one item of a `for_each` is stored and billed.
    pub fn build_item_name(&self, index: usize) -> String {
        format!("{}[{index}]", self.name)
    }

    /// Whether `journal_name` is this step's, or that of one of its items.
    pub fn has_journal_name(&self, journal_name: &str) -> bool {
        journal_name.split('[').next() == Some(&self.name)
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ForEach {
    pub items: String,
    pub concurrency: usize,
    pub max_items: usize,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    Prompt(Prompt),
    Value(String),
    Sleep(Span),
    Http(Http),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Prompt {
    pub model: String,
    pub system: Option<String>,
    pub prompt: String,
    pub max_tokens: Option<u32>,
    pub temperature: Option<f64>,
    pub output_schema: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reasoning_effort: Option<ReasoningEffort>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Http {
    pub url: String,
    pub body: String,
    pub headers: BTreeMap<String, HeaderSource>,
    #[serde(default)]
    pub on_rerun: OnRerun,
}

/// What an HTTP step does when the operator reruns its job.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OnRerun {
    /// Never repeats the side effect. It reuses the response to an identical request, resends an unanswered one under
    /// its original `Idempotency-Key`, and fails rather than send a changed request whose original succeeded.
    #[default]
    Reuse,
    /// Sends the request again, under a new `Idempotency-Key`.
    Execute,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(untagged, deny_unknown_fields, expecting = "expected text, or { secret = \"NAME\", prefix = \"Bearer \" }")]
pub enum HeaderSource {
    Text(String),
    Secret {
        secret: String,
        #[serde(default)]
        prefix: String,
    },
}

impl Http {
    /// Identifies a request with this `body`. Headers are excluded, because secrets change.
    pub fn compute_sha256(&self, body: &str) -> Digest {
        Digest::of(format!("POST {}\n{}", self.url, Digest::of(body)))
    }
}
