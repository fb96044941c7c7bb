use futures::future::BoxFuture;

use super::{Message, Request};
use crate::{
    admission::Throttle,
    config::Model,
    model::{ServiceTier, Tokens},
};

/// The outcome of sending one request.
#[derive(Debug)]
pub enum Response {
    /// The model responded, and the call is billed.
    Completed { output: ModelOutput, request_id: Option<String> },
    /// `may_be_billed` is set if the model may have run, although no readable response arrived.
    Failed { kind: FailureKind, reason: String, may_be_billed: bool, request_id: Option<String>, throttle: Throttle },
}

#[derive(Debug, PartialEq)]
pub struct ModelOutput {
    pub message: Message,
    pub stop_reason: StopReason,
    /// The provider's own words for `stop_reason`, or its error message.
    pub stop_detail: String,
    /// `None` if the cost cannot be known.
    pub usage: Option<Usage>,
    /// `None` for a tier that has no price, such as a priority tier.
    pub service_tier: Option<ServiceTier>,
    pub response_model: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Usage {
    pub tokens: Tokens,
    /// The part of `tokens.output` that is reported as reasoning.
    pub reasoning_tokens: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StopReason {
    Finished,
    ToolUse,
    /// `max_tokens` or the context window was reached.
    Truncated,
    /// A safety refusal or a content filter.
    Refused,
    /// The provider failed during generation, so a retry can succeed.
    Interrupted,
    Unrecognized,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FailureKind {
    /// This model cannot serve the request. Its fallback may.
    Final,
    /// No model is to be asked again: a safety refusal, or a call that was aborted.
    Refused,
    /// The server rejected a parameter's spelling, and the client now uses another.
    Renegotiated,
    /// Either this request or the model may be the cause.
    Ambiguous,
    Throttled,
    /// Every request would fail: there is no connection, or the key is rejected.
    Outage,
    /// An outage that lasts until the operator pays.
    OutOfCredit,
    /// The step's timeout or a gateway's expired.
    TimedOut,
}

impl Response {
    /// A failure without a response from the provider.
    pub fn from_failure(kind: FailureKind, reason: impl Into<String>, may_be_billed: bool) -> Self {
        Self::Failed { kind, reason: reason.into(), may_be_billed, request_id: None, throttle: Throttle::default() }
    }
}

/// The provider clients. The worker function implements it.
pub trait Providers: Send + Sync {
    /// Sends `request` exactly once. Its `output_schema` is already in the provider's dialect.
    fn send_request<'a>(&'a self, model: &'a Model, request: &'a Request) -> BoxFuture<'a, Response>;
}
