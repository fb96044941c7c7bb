use axum::response::{IntoResponse, Response};
use http::{StatusCode, header};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    model::{Code, Rejection, RequestError},
    platform::telemetry,
};

pub type ApiResult<T = Response> = Result<T, RequestError>;

/// An error, as `application/problem+json`.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Problem {
    pub title: String,
    pub status: u16,
    pub code: Code,
    pub detail: String,
    /// A JSON Pointer into the request's body.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pointer: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub line: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub column: Option<usize>,
    /// The values that would have been accepted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub accepted: Option<Vec<String>>,
}

/// The response carries the rejection as an extension, for the ops log.
impl IntoResponse for Rejection {
    fn into_response(self) -> Response {
        let status = self.code.http_status().unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        let Rejection { code, detail, pointer, position, accepted, retry_after } = self.clone();
        let (line, column) = position.unzip();
        let problem = Problem {
            title: code.title().into(),
            status: status.as_u16(),
            code,
            detail,
            pointer,
            line,
            column,
            accepted,
        };
        let retry_after =
            retry_after.map(|wait| [(header::RETRY_AFTER, wait.as_millis().div_ceil(1000).max(1).to_string())]);
        let challenge = (status == StatusCode::UNAUTHORIZED).then_some([(header::WWW_AUTHENTICATE, "Bearer")]);
        let content_type = [(header::CONTENT_TYPE, "application/problem+json")];
        (status, content_type, retry_after, challenge, axum::Extension(self), axum::Json(problem)).into_response()
    }
}

impl IntoResponse for RequestError {
    fn into_response(self) -> Response {
        match self {
            Self::Rejected(rejection) => rejection.into_response(),
            Self::Store(error) => {
                telemetry::report_error("handle a request", &error);
                // Serde preserves only the text of an error.
                let is_unknown_status = error.root_cause().to_string().contains(Code::JobRowStatusUnknown.as_str());
                let code = if is_unknown_status { Code::JobRowStatusUnknown } else { Code::Unavailable };
                let retry_after = (!is_unknown_status).then_some(std::time::Duration::from_secs(1));
                Rejection { retry_after, ..Rejection::new(code, code.fix()) }.into_response()
            }
        }
    }
}
