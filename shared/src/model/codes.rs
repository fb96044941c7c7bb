use std::{fmt, str::FromStr};

use super::text_serde;

/// Whether repeating the operation can succeed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RetryClass {
    /// It fails again until the request or the configuration changes.
    Never,
    /// A later retry may succeed.
    Later,
    /// Jobspine retries automatically.
    Automatic,
}

macro_rules! codes {
    ($($name:ident $text:literal $http:literal $retry:ident $title:literal $fix:literal;)*) => {
        /// An error code, as in an API error, a job's `failure` or a webhook attempt. It serializes as its
        /// [`as_str`](Self::as_str) text.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub enum Code { $(#[doc = $title] $name),* }

        impl Code {
            /// Every code, in the order of the error reference.
            pub const ALL: &[Self] = &[$(Self::$name),*];

            /// Returns the serialized form, such as `JOB_STOPPED`.
            pub fn as_str(self) -> &'static str {
                match self { $(Self::$name => $text),* }
            }

            /// Returns a one-line description of the error, with no final period.
            pub fn title(self) -> &'static str {
                match self { $(Self::$name => $title),* }
            }

            /// Returns the action that resolves the error.
            pub fn fix(self) -> &'static str {
                match self { $(Self::$name => $fix),* }
            }

            /// Returns whether repeating the operation can succeed.
            pub fn retry(self) -> RetryClass {
                match self { $(Self::$name => RetryClass::$retry),* }
            }

            /// Returns the code's HTTP status, or `None` if it occurs only in job failures or webhook attempts.
            pub fn http_status(self) -> Option<http::StatusCode> {
                http::StatusCode::from_u16(match self { $(Self::$name => $http),* }).ok()
            }
        }

        text_serde!(Code, { "type": "string", "enum": [$($text),*] });
    };
}

codes! {
    GateAuth "GATE_AUTH" 401 Never "The key is missing, unknown or revoked, or its tenant is suspended" "Send `Authorization: Bearer KEY` with an active key.";
    GateSignature "GATE_SIGNATURE" 401 Never "The request's signature is missing, invalid or expired" "Sign the exact body with the key's adapter secret, and check your clock.";
    GateRate "GATE_RATE" 429 Later "The tenant exceeded its rate limit, backlog limit or monthly budget" "Retry after the delay in `Retry-After`.";
    GateSize "GATE_SIZE" 413 Never "The body is too large" "Send at most 4 MiB.";
    GateStructure "GATE_STRUCTURE" 400 Never "The request is malformed or violates its schema" "Fix the value at `pointer`, or at `line` and `column`.";
    GateSchemaVersion "GATE_SCHEMA_VERSION" 400 Never "The job type has no such schema version" "Use one of the versions in `accepted`.";
    GateIdempotency "GATE_IDEMPOTENCY" 409 Never "The idempotency key was used with a different body" "Use a new key for new work.";

    JobLlmUnreachable "JOB_LLM_UNREACHABLE" 0 Later "The model stayed unavailable until the job's deadline" "Submit again, or ask the operator for a rerun.";
    JobStepRetryExhausted "JOB_STEP_RETRY_EXHAUSTED" 0 Later "A step failed on every attempt" "Submit again later. The operator can see the cause.";
    JobStepFailed "JOB_STEP_FAILED" 0 Never "A step failed with a non-retryable error" "Give the operator the job's id.";
    JobBudgetExhausted "JOB_BUDGET_EXHAUSTED" 0 Never "The next call's maximum cost exceeds the job's remaining budget, or the tenant's remaining monthly budget" "Submit a smaller input, or ask the operator for a larger budget.";
    JobDeadlineExceeded "JOB_DEADLINE_EXCEEDED" 0 Later "The job exceeded its timeout" "Submit a smaller input, or ask the operator for a longer timeout.";
    JobMemoryLimit "JOB_MEMORY_LIMIT" 0 Never "The job's input and step outputs need more than 64 MiB of memory at once" "Submit a smaller input.";
    JobStopped "JOB_STOPPED" 0 Never "The operator stopped the job" "Ask the operator, who can rerun it.";
    JobEnvelopeAssemblyError "JOB_ENVELOPE_ASSEMBLY_ERROR" 0 Never "The result could not be encoded as a signed envelope" "Give the operator the job's id.";
    JobInternalError "JOB_INTERNAL_ERROR" 0 Never "The job caused an internal error or crashed its container" "Give the operator the job's id.";
    JobTypeNotImplemented "JOB_TYPE_NOT_IMPLEMENTED" 501 Never "The job type is declared but has no implementation" "Ask the operator to add steps or a handler.";

    ExportRowInvalid "X_EXPORT_ROW_INVALID" 0 Never "A source returned a row that does not match its columns" "The operator must fix the source.";
    ExportPartTooLarge "X_EXPORT_PART_TOO_LARGE" 0 Never "A page exceeds the maximum part size" "Export again with a smaller `batch`.";
    ExportTooManyParts "X_EXPORT_TOO_MANY_PARTS" 0 Never "The export needs more than 99,999 parts" "Export again with a larger `batch` or a shorter window.";
    ExportExpired "X_EXPORT_EXPIRED" 410 Never "The export's parts have expired" "Export again.";
    BackfillEnvironment "X_BACKFILL_ENVIRONMENT" 0 Never "The backfill may not run in this environment" "Run it on a stack whose `Environment` it names.";
    BackfillApplied "X_BACKFILL_APPLIED" 0 Never "The backfill has already been applied, or is running" "Pass `force` to run it again.";
    BackfillStalled "X_BACKFILL_STALLED" 0 Never "The scan's cursor did not advance" "Return the next page's cursor, or none after the last page.";

    WebhookDeliveryFailed "X_WEBHOOK_DELIVERY_FAILED" 0 Automatic "The receiver did not respond, responded with 408, 409, 425, 429 or 5xx, or responded with 400, 401 or 403 within a day of a secret's rotation" "Respond with 2xx within 15 seconds.";
    WebhookDeliveryThrottled "X_WEBHOOK_DELIVERY_THROTTLED" 0 Automatic "The receiver requested a delay with `Retry-After`" "No action is needed: the next attempt is delayed accordingly.";
    WebhookDeliveryRejected "X_WEBHOOK_DELIVERY_REJECTED" 0 Never "The receiver rejected or redirected the delivery" "Fix the receiver or the URL, then replay.";
    WebhookEndpointUnknown "X_WEBHOOK_ENDPOINT_UNKNOWN" 0 Never "The endpoint was deleted" "Create an endpoint.";
    WebhookEndpointInvalid "X_WEBHOOK_ENDPOINT_INVALID" 0 Never "The endpoint is not a public HTTPS address" "Change the URL or its DNS record, then replay.";
    WebhookEndpointDisabled "X_WEBHOOK_ENDPOINT_DISABLED" 0 Never "The endpoint is disabled" "Enable it, then replay.";
    WebhookEventUnknown "X_WEBHOOK_EVENT_UNKNOWN" 0 Never "The event has expired" "Ask the operator to publish it again.";
    WebhookEventInvalid "X_WEBHOOK_EVENT_INVALID" 0 Never "The stored event cannot be read" "Ask the operator to publish it again.";

    NotFound "X_NOT_FOUND" 404 Never "The resource does not exist" "Check the id, and the key that you use.";
    MethodNotAllowed "X_METHOD_NOT_ALLOWED" 405 Never "The route does not support this method" "Use a method that `Allow` lists.";
    Conflict "X_CONFLICT" 409 Later "The request conflicts with the resource's current state" "Read `detail`.";
    Forbidden "X_FORBIDDEN" 403 Never "The console's request lacks its CSRF token" "Reload the console.";
    Unavailable "X_UNAVAILABLE" 503 Later "A store could not be reached" "Retry with the same idempotency key.";
    JobRowStatusUnknown "X_JOB_ROW_STATUS_UNKNOWN" 500 Never "A job's row has a status that this build does not recognize" "Deploy the release that wrote the row.";
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

impl FromStr for Code {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Self::ALL.iter().copied().find(|code| code.as_str() == text).ok_or("expected an error code such as JOB_STOPPED")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_code_round_trips_through_its_text() {
        for code in Code::ALL {
            assert_eq!(code.to_string().parse(), Ok(*code));
        }
        assert!("job_stopped".parse::<Code>().is_err());
    }
}
