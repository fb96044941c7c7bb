//! The errors with which a request is rejected.

use std::time::Duration;

use super::{Code, limits};

/// The reason that a request was rejected. It describes structure, and never quotes a value from the request.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[error("{code}: {detail}{}", .pointer.as_ref().map_or_default(|pointer| format!(" (at `{pointer}`)")))]
pub struct Rejection {
    /// The error code.
    pub code: Code,
    /// What is wrong.
    pub detail: String,
    /// A JSON Pointer into the request body.
    pub pointer: Option<String>,
    /// The line and column of a syntax error.
    pub position: Option<(usize, usize)>,
    /// The values that would have been accepted.
    pub accepted: Option<Vec<String>>,
    /// The delay after which the same request may succeed.
    pub retry_after: Option<Duration>,
}

#[doc(hidden)]
impl Rejection {
    pub fn new(code: Code, detail: impl ToString) -> Self {
        Self {
            code,
            detail: truncate_text(detail.to_string()),
            pointer: None,
            position: None,
            accepted: None,
            retry_after: None,
        }
    }

    pub fn structure(pointer: impl Into<String>, detail: impl ToString) -> Self {
        Self::new(Code::GateStructure, detail).at(pointer)
    }

    pub fn at(self, pointer: impl Into<String>) -> Self {
        Self { pointer: Some(truncate_text(pointer.into())), ..self }
    }

    pub fn not_found(what: &str) -> Self {
        Self::new(Code::NotFound, format!("there is no such {what}"))
    }

    pub fn too_large() -> Self {
        Self::new(Code::GateSize, format!("the body is over {} bytes", limits::BODY_BYTES))
    }
}

/// Limits text that may include a field name, which can be megabytes long.
fn truncate_text(mut text: String) -> String {
    text.truncate(text.floor_char_boundary(2000));
    text
}

/// The error of a submission or another request.
#[derive(Debug, thiserror::Error)]
pub enum RequestError {
    /// The request is invalid. Nothing was stored.
    #[error(transparent)]
    Rejected(Box<Rejection>),
    /// An AWS request failed. Retrying with the same idempotency key is safe.
    #[error(transparent)]
    Store(#[from] anyhow::Error),
}

impl From<Rejection> for RequestError {
    fn from(rejection: Rejection) -> Self {
        Self::Rejected(Box::new(rejection))
    }
}
