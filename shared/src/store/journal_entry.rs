//! A journal entry, and its stored form in formats 1 and 2.

use std::borrow::Cow;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::content::StoredText;
use crate::model::{CallOutcome, Code, Digest, JobId, ServiceTier, Time, Tokens, Usd};

/// One attempt at one step.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(try_from = "StoredEntry<'static>")]
pub struct JournalEntry {
    pub step: String,
    /// Starts at 1.
    pub number: u32,
    /// A random value that lets a worker recognize its own write. It is also the `call_id` of the attempt's call.
    pub token: String,
    /// `None` in format 1.
    pub kind: Option<StepKind>,
    /// The hash of a model request, an HTTP request or a sleep's duration. A closure has none.
    pub input_sha256: Option<Digest>,
    /// A replay reached this step with an input other than `input_sha256`.
    pub has_changed_input: bool,
    pub started_at: Time,
    pub ended_at: Option<Time>,
    /// Orders the completions of a job's attempts. `None` in format 1, and until the attempt completes.
    pub sequence: Option<u64>,
    pub outcome: Outcome,
    pub call: Option<CallRecord>,
    pub http: Option<HttpRecord>,
    /// Why a successful attempt's output was rejected, such as a schema violation. It does not affect a replay.
    pub rejection: Option<String>,
}

/// What a rerun needs to know about an `http` attempt. It is omitted if every field is `None`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct HttpRecord {
    /// Set if the key is derived from an earlier run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub idempotency_key: Option<String>,
    /// The response's status, if the attempt failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub status: Option<u16>,
    /// The job whose response was reused. No request was sent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reused_from: Option<JobId>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum StepKind {
    /// `Job::step`.
    Closure,
    /// `Job::value`, or a `value` step.
    Value,
    Sleep,
    Http,
    Llm,
    /// A retryable error that the job's code returned outside any step.
    Handler,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Outcome {
    /// The intent to call a model, stored before the request is sent.
    Pending,
    Sleeping {
        wake_at: Time,
    },
    /// For a call, `output` is the decoded response, which may still violate its schema.
    Succeeded {
        output: StoredText,
    },
    /// `output` is a billed response that cannot be used, such as a truncated one.
    Failed {
        error: String,
        output: Option<StoredText>,
        handling: FailureHandling,
    },
    /// An intent whose worker never stored the outcome.
    Abandoned {
        error: String,
    },
}

#[derive(Debug, Clone, PartialEq)]
pub enum FailureHandling {
    /// `charged_attempts` counts toward `retry.attempts`. It is 0 during a model outage.
    Retry { at: Time, charged_attempts: u32 },
    /// The tenant sees `code` and `detail`.
    Final { code: Code, detail: Option<String> },
}

/// The `state` attribute of a stored entry.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum AttemptState {
    /// A call or a sleep that has not finished.
    Open,
    /// It has an output.
    Done,
    Failed,
    /// A call whose worker never stored the outcome.
    Abandoned,
}

/// The fields from which a call's cost row is built.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct CallRecord {
    pub provider: String,
    pub model: String,
    pub pricing_ref: String,
    pub max_cost: Usd,
    pub request_sha256: Digest,
    /// Stored only for a Rust job. A pipeline's request is rendered again from its definition.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub request: Option<StoredText>,
    pub outcome: CallOutcome,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub request_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tokens: Option<Tokens>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cost: Option<Usd>,
    /// The job whose response was reused. No call was made, so there is no cost row.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reused_from: Option<JobId>,
    /// `None` for a tier that has no price, and in format 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub service_tier: Option<ServiceTier>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub response_model: Option<String>,
    /// The `[models]` entry that was called, unless it is the step's own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fallback_model: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub repair: Option<RepairRecord>,
    /// The response's verbatim text, if the output differs from it by more than surrounding whitespace.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub raw_output: Option<StoredText>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retry_cause: Option<RetryCause>,
}

/// The two messages that followed the step's request: the output of `attempt`, and then `prompt`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RepairRecord {
    pub attempt: u32,
    pub prompt: String,
}

/// Why a call is retried without counting as a failure of its model.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RetryCause {
    EmptyResponse,
    /// The step continues with the other models of its fallback chain.
    ModelExcluded,
    /// The request is sent again with another spelling of a parameter.
    Renegotiated,
    Throttled,
    /// The step already has a cost row for a 429, and gets no other.
    ThrottledAgain,
}

impl Outcome {
    pub fn state(&self) -> AttemptState {
        match self {
            Self::Pending | Self::Sleeping { .. } => AttemptState::Open,
            Self::Succeeded { .. } => AttemptState::Done,
            Self::Failed { .. } => AttemptState::Failed,
            Self::Abandoned { .. } => AttemptState::Abandoned,
        }
    }

    pub fn output(&self) -> Option<&StoredText> {
        match self {
            Self::Succeeded { output } | Self::Failed { output: Some(output), .. } => Some(output),
            _ => None,
        }
    }

    pub fn error(&self) -> Option<&str> {
        match self {
            Self::Failed { error, .. } | Self::Abandoned { error } => Some(error),
            _ => None,
        }
    }

    /// The retry time and the number of charged attempts, if this is a retryable failure.
    pub fn retry(&self) -> Option<(Time, u32)> {
        match self {
            Self::Failed { handling: FailureHandling::Retry { at, charged_attempts }, .. } => {
                Some((*at, *charged_attempts))
            }
            _ => None,
        }
    }
}

/// The stored attributes. Format 2 adds `kind`, `input_sha256`, `input_changed`, `seq`, `wake_at`, `http` and
/// `rejection` to format 1.
#[derive(Serialize, Deserialize)]
struct StoredEntry<'a> {
    step: Cow<'a, str>,
    number: u32,
    token: Cow<'a, str>,
    kind: Option<StepKind>,
    /// Omitted for a call, which has it as `call.request_sha256`.
    input_sha256: Option<Cow<'a, Digest>>,
    input_changed: Option<bool>,
    state: AttemptState,
    started_at: Time,
    ended_at: Option<Time>,
    seq: Option<u64>,
    wake_at: Option<Time>,
    output: Option<Cow<'a, StoredText>>,
    error: Option<Cow<'a, str>>,
    retry_at: Option<Time>,
    /// Omitted for the default of 1.
    #[serde(rename = "spends")]
    charged_attempts: Option<u32>,
    /// Omitted for the default, `JOB_STEP_FAILED` with no detail.
    #[serde(rename = "verdict")]
    final_error: Option<(Code, Option<String>)>,
    call: Option<Cow<'a, CallRecord>>,
    http: Option<Cow<'a, HttpRecord>>,
    rejection: Option<Cow<'a, str>>,
}

impl Serialize for JournalEntry {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (retry_at, charged_attempts) = self.outcome.retry().unzip();
        let final_error = match &self.outcome {
            Outcome::Failed { handling: FailureHandling::Final { code, detail }, .. } => Some((*code, detail.clone())),
            _ => None,
        };
        let stored = StoredEntry {
            step: Cow::Borrowed(&self.step),
            number: self.number,
            token: Cow::Borrowed(&self.token),
            kind: self.kind,
            input_sha256: self.input_sha256.as_ref().filter(|_| self.call.is_none()).map(Cow::Borrowed),
            input_changed: self.has_changed_input.then_some(true),
            state: self.outcome.state(),
            started_at: self.started_at,
            ended_at: self.ended_at,
            seq: self.sequence,
            wake_at: if let Outcome::Sleeping { wake_at } = self.outcome { Some(wake_at) } else { None },
            output: self.outcome.output().map(Cow::Borrowed),
            error: self.outcome.error().map(Cow::Borrowed),
            retry_at,
            charged_attempts: charged_attempts.filter(|count| *count != 1),
            final_error: final_error.filter(|error| *error != (Code::JobStepFailed, None)),
            call: self.call.as_ref().map(Cow::Borrowed),
            http: self.http.as_ref().filter(|http| **http != HttpRecord::default()).map(Cow::Borrowed),
            rejection: self.rejection.as_deref().map(Cow::Borrowed),
        };
        stored.serialize(serializer)
    }
}

impl TryFrom<StoredEntry<'static>> for JournalEntry {
    type Error = &'static str;

    fn try_from(stored: StoredEntry<'static>) -> Result<Self, Self::Error> {
        let (output, call) = (stored.output.map(Cow::into_owned), stored.call.map(Cow::into_owned));
        let error = stored.error.map_or_default(Cow::into_owned);
        let outcome = match (stored.state, stored.retry_at) {
            (AttemptState::Open, _) => stored.wake_at.map_or(Outcome::Pending, |wake_at| Outcome::Sleeping { wake_at }),
            (AttemptState::Done, _) => Outcome::Succeeded { output: output.ok_or("state `done` requires `output`")? },
            (AttemptState::Failed, Some(at)) => {
                let handling = FailureHandling::Retry { at, charged_attempts: stored.charged_attempts.unwrap_or(1) };
                Outcome::Failed { error, output, handling }
            }
            (AttemptState::Failed, None) => {
                let (code, detail) = stored.final_error.unwrap_or((Code::JobStepFailed, None));
                Outcome::Failed { error, output, handling: FailureHandling::Final { code, detail } }
            }
            (AttemptState::Abandoned, _) => Outcome::Abandoned { error },
        };
        let request_sha256 = call.as_ref().map(|call| call.request_sha256.clone());
        Ok(Self {
            step: stored.step.into_owned(),
            number: stored.number,
            token: stored.token.into_owned(),
            kind: stored.kind,
            input_sha256: request_sha256.or(stored.input_sha256.map(Cow::into_owned)),
            has_changed_input: stored.input_changed == Some(true),
            started_at: stored.started_at,
            ended_at: stored.ended_at,
            sequence: stored.seq,
            http: stored.http.map(Cow::into_owned),
            rejection: stored.rejection.map(Cow::into_owned),
            outcome,
            call,
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn decode_entry(attributes: Value) -> serde_json::Result<JournalEntry> {
        let mut entry = json!({"step": "a", "number": 1, "token": "t", "started_at": "2027-01-01T00:00:00.000Z"});
        entry.as_object_mut().unwrap().extend(attributes.as_object().unwrap().clone());
        serde_json::from_value(entry)
    }

    #[test]
    fn each_stored_state_decodes_to_its_outcome_and_round_trips() {
        let (at, output) = (Time::from_millis(1000), StoredText::Text("1".into()));
        let failed = |handling| Outcome::Failed { error: "e".into(), output: None, handling };
        for (attributes, expected) in [
            (json!({"state": "open"}), Outcome::Pending),
            (json!({"state": "open", "kind": "sleep", "wake_at": at}), Outcome::Sleeping { wake_at: at }),
            (json!({"state": "done", "output": {"text": "1"}, "seq": 7}), Outcome::Succeeded { output }),
            (json!({"state": "abandoned", "error": "e"}), Outcome::Abandoned { error: "e".into() }),
            (
                json!({"state": "failed", "error": "e", "retry_at": at}),
                failed(FailureHandling::Retry { at, charged_attempts: 1 }),
            ),
            (
                json!({"state": "failed", "error": "e", "retry_at": at, "spends": 0}),
                failed(FailureHandling::Retry { at, charged_attempts: 0 }),
            ),
            (
                json!({"state": "failed", "error": "e"}),
                failed(FailureHandling::Final { code: Code::JobStepFailed, detail: None }),
            ),
            (
                json!({"state": "failed", "error": "e", "verdict": ["JOB_STOPPED", "d"]}),
                failed(FailureHandling::Final { code: Code::JobStopped, detail: Some("d".into()) }),
            ),
        ] {
            let entry = decode_entry(attributes).unwrap();
            assert_eq!(entry.outcome, expected);
            assert_eq!(serde_json::from_value::<JournalEntry>(json!(entry)).unwrap(), entry);
        }
    }

    #[test]
    fn a_done_entry_without_output_is_rejected() {
        assert_eq!(decode_entry(json!({"state": "done"})).unwrap_err().to_string(), "state `done` requires `output`");
    }
}
