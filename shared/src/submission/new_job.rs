use bytes::Bytes;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::{
    config::Definition,
    model::{Digest, JobId, KeyId, Queue, TenantId, strip_bom},
    store::JobRow,
};

/// The body of `POST /v1/jobs`.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Submission<'a> {
    pub job_type: String,
    pub schema_version: String,
    #[serde(borrow)]
    pub input: &'a RawValue,
    /// Receives `{"job_id", "status"}` when the job ends.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub webhook_url: Option<String>,
    /// Any JSON of at most 16 KiB. It is returned with the job.
    #[serde(borrow, default, skip_serializing_if = "Option::is_none")]
    pub metadata: Option<&'a RawValue>,
}

impl<'a> Submission<'a> {
    /// Parses a stored payload, which was validated when it was submitted.
    pub fn from_payload(payload: &'a [u8]) -> serde_json::Result<Self> {
        serde_json::from_slice(strip_bom(payload))
    }
}

/// A validated job that is not stored yet.
#[derive(Debug, Clone)]
pub struct NewJob {
    pub job_id: JobId,
    pub tenant: TenantId,
    pub key_id: Option<KeyId>,
    pub rerun_of: Option<JobId>,
    pub job_type: String,
    pub schema_version: String,
    pub queue: Queue,
    pub definition_sha256: Digest,
    pub webhook_url: Option<String>,
    pub metadata: Option<String>,
    pub body: Bytes,
}

impl NewJob {
    /// Creates a job of a built-in type, such as an export.
    pub fn builtin(definition: &Definition, job_id: JobId, tenant: TenantId, body: Bytes) -> Self {
        Self {
            job_id,
            tenant,
            key_id: None,
            rerun_of: None,
            job_type: definition.name.clone(),
            schema_version: "1".to_owned(),
            queue: definition.queue(),
            definition_sha256: definition.sha256(),
            webhook_url: None,
            metadata: None,
            body,
        }
    }

    /// Creates a rerun of `row`, on the same definition.
    pub fn rerun(row: &JobRow, job_id: JobId, body: Bytes) -> Self {
        let JobRow {
            tenant, key_id, job_type, schema_version, queue, definition_sha256, webhook_url, metadata, ..
        } = row.clone();
        let rerun_of = Some(row.job_id.clone());
        Self {
            job_id,
            tenant,
            key_id,
            rerun_of,
            job_type,
            schema_version,
            queue,
            definition_sha256,
            webhook_url,
            metadata,
            body,
        }
    }
}
