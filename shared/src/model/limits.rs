//! The fixed limits of jobs, webhooks and exports.

use std::time::Duration;

const KIB: usize = 1024;
const MIB: usize = 1024 * KIB;

/// Lambda accepts 6 MB, and base64 increases a body's size by a third.
pub const BODY_BYTES: usize = 4 * MIB;
pub const JSON_DEPTH: usize = 64;
/// Metadata is stored in the job's row, which every transition rewrites.
pub const METADATA_BYTES: usize = 16 * KIB;
pub const URL_BYTES: usize = 2 * KIB;
pub const IDEMPOTENCY_KEY_BYTES: usize = 255;
/// Result and envelope together, escaped, must fit Lambda's 6 MB response limit.
pub const INLINE_ENVELOPE_BYTES: u64 = 2 * MIB as u64;
/// A page of a list. Lambda escapes a body again, which can double it.
pub const PAGE_BYTES: usize = 2 * MIB;
pub const LONG_POLL: Duration = Duration::from_secs(20);
pub const LINK_LIFETIME: Duration = Duration::from_secs(300);
pub const DEFAULT_RATE_PER_S: u32 = 100;

/// A step's result, a rendered prompt, or a job's result.
pub const OUTPUT_BYTES: usize = 16 * MIB;
/// Above this, one S3 PUT costs less than DynamoDB's write units.
pub const INLINE_OUTPUT_BYTES: usize = 8 * KIB;
/// An upper bound for ordinary text.
pub const MAX_BYTES_PER_TOKEN: usize = 8;
pub const DEFAULT_MAX_TOKENS: u32 = 1024;
/// The responses of one step that may be rejected, whatever `retry.attempts` is.
pub const REJECTED_RESPONSES: u32 = 4;
pub const STEP_NAME_BYTES: usize = 200;
/// Leaves enough of a new 900 s invocation to claim the job and record the outcome.
pub const STEP_TIMEOUT: Duration = Duration::from_secs(780);
/// Lambda's own loop detection is disabled, so this limit fails a job that re-enqueues itself indefinitely.
pub const CLAIMS_PER_JOB: u32 = 10_000;
/// The most that one job's input and step outputs may retain.
pub const JOB_MEMORY_BYTES: usize = 64 * MIB;
/// A job type with its schemas and prompts must fit one DynamoDB item.
pub const DEFINITION_BYTES: usize = 350 * KIB;

pub const ENDPOINTS_PER_TENANT: usize = 1000;
pub const EVENT_BYTES: usize = 256 * KIB;
pub const WEBHOOK_TIMEOUT: Duration = Duration::from_secs(15);
pub const SECRET_OVERLAP: Duration = Duration::from_secs(24 * 3600);

pub const EXPORT_PARTS: u32 = 99_999;
pub const EXPORT_BATCH_ROWS: u32 = 100_000;
pub const DEFAULT_PART_BYTES: usize = 8 * MIB;
pub const PART_BYTES: usize = 32 * MIB;

/// Whether `text` is a valid name for a tenant, job type, model, source or schedule.
pub fn is_name(text: &str) -> bool {
    (1..=64).contains(&text.len()) && text.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_' || b == b'-')
}
