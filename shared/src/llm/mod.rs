//! Model calls: the request and response types, structured output, the paid call, fallbacks and the circuit breaker.

mod call;
mod circuit_breaker;
mod circuit_state;
mod client;
mod json_text;
mod message;
mod operation;
mod plan;
mod quota;
mod reasoning;
mod request;
mod response;
mod settlement;

pub(crate) use client::{JobLlmClient, LlmClient};
pub use json_text::repair_json_strings;
pub use message::{Api, Message, Part, Role, Tool, ToolCall};
pub(crate) use operation::LlmCall;
pub use request::Request;
pub use response::{FailureKind, ModelOutput, Providers, Response, StopReason, Usage};
