use std::{fmt, time::Duration};

use super::Code;

/// The result of a step or a job.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The error of a step or a job. Only the operator sees its message; the tenant gets a [`Code`] and the step's name.
///
/// Any error converts to it with `?`, and is then retried according to the job type's `retry`.
///
/// ```
/// use std::time::Duration;
///
/// use jobspine::{Error, Result};
///
/// fn check_status(status: u16) -> Result<()> {
///     match status {
///         200 => Ok(()),
///         429 => Err(Error::retry("rate limited").after(Some(Duration::from_secs(30)))),
///         _ => Err(Error::fatal(format!("unexpected status {status}"))),
///     }
/// }
///
/// assert_eq!(check_status(404).unwrap_err().to_string(), "unexpected status 404");
/// ```
pub struct Error {
    pub(crate) cause: anyhow::Error,
    pub(crate) kind: ErrorKind,
    pub(crate) step: Option<String>,
}

pub(crate) enum ErrorKind {
    /// A throttled request uses no attempt.
    Retryable {
        min_delay: Option<Duration>,
        is_throttled: bool,
    },
    Final {
        code: Code,
        detail: Option<String>,
    },
}

impl Error {
    /// Creates an error that is retried. After `retry.attempts` attempts the job fails as `JOB_STEP_RETRY_EXHAUSTED`.
    pub fn retry(message: impl fmt::Display) -> Self {
        anyhow::anyhow!("{message}").into()
    }

    /// Creates an error that is not retried. The job fails as `JOB_STEP_FAILED`.
    pub fn fatal(message: impl fmt::Display) -> Self {
        Self::coded(Code::JobStepFailed, message)
    }

    /// Creates an error that is not retried, and fails the job with `code`. The tenant can read `detail`.
    pub fn public(code: Code, detail: impl fmt::Display) -> Self {
        Self { kind: ErrorKind::Final { code, detail: Some(detail.to_string()) }, ..Self::coded(code, detail) }
    }

    /// Sets the minimum delay before the retry. It has no effect on an error that is not retried.
    pub fn after(mut self, delay: Option<Duration>) -> Self {
        if let ErrorKind::Retryable { min_delay, .. } = &mut self.kind {
            *min_delay = delay;
        }
        self
    }

    pub(crate) fn throttled(message: impl fmt::Display) -> Self {
        Self { kind: ErrorKind::Retryable { min_delay: None, is_throttled: true }, ..Self::retry(message) }
    }

    /// Like [`Self::fatal`], with another code.
    #[doc(hidden)]
    pub fn coded(code: Code, message: impl fmt::Display) -> Self {
        Self { cause: anyhow::anyhow!("{message:#}"), kind: ErrorKind::Final { code, detail: None }, step: None }
    }

    /// Sets the name of the step that failed, unless it is already set.
    pub(crate) fn in_step(mut self, step: &str) -> Self {
        self.step.get_or_insert_with(|| step.to_owned());
        self
    }

    pub(crate) fn is_retryable(&self) -> bool {
        matches!(self.kind, ErrorKind::Retryable { .. })
    }
}

impl<E: Into<anyhow::Error>> From<E> for Error {
    fn from(cause: E) -> Self {
        Self { cause: cause.into(), kind: ErrorKind::Retryable { min_delay: None, is_throttled: false }, step: None }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#}", self.cause)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Converts an error to one that is not retried.
///
/// ```
/// use jobspine::{OrFatal, Result};
///
/// fn parse_count(text: &str) -> Result<u32> {
///     text.parse::<u32>().or_fatal()
/// }
///
/// assert!(parse_count("many").is_err());
/// ```
pub trait OrFatal<T> {
    /// `result.or_fatal()?` fails the job as `JOB_STEP_FAILED`, where `result?` would retry.
    fn or_fatal(self) -> Result<T>;
}

impl<T, E: Into<anyhow::Error>> OrFatal<T> for Result<T, E> {
    fn or_fatal(self) -> Result<T> {
        let kind = ErrorKind::Final { code: Code::JobStepFailed, detail: None };
        self.map_err(|cause| Error { cause: cause.into(), kind, step: None })
    }
}
