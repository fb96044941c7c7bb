use anyhow::Result;
use axum::{
    Json,
    response::{IntoResponse, Response},
};
use http::{StatusCode, header};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::encode_cursor;
use crate::{
    model::{Code, JobId, Status, Time, limits},
    signing::Envelope,
    store::{JobRow, Page, Stores},
};

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "{T}List")]
pub struct List<T> {
    pub data: Vec<T>,
    pub next_cursor: Option<String>,
}

impl<T> List<T> {
    pub fn from_page<S>(page: Page<S>, view: impl FnMut(S) -> T) -> Json<Self> {
        Json(Self { data: page.items.into_iter().map(view).collect(), next_cursor: page.next.map(encode_cursor) })
    }
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Accepted {
    pub job_id: JobId,
    pub status: Status,
}

impl Accepted {
    /// Builds the 202 response, whose `Location` is the job's path under `api`.
    pub fn build_response(row: JobRow, api: &str) -> Response {
        let location = [(header::LOCATION, format!("{api}/jobs/{}", row.job_id))];
        (StatusCode::ACCEPTED, location, Json(Self { job_id: row.job_id, status: row.status })).into_response()
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Failure")]
pub struct FailureView {
    pub code: Code,
    /// The step that failed, if the failure belongs to one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub step: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub detail: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Job")]
pub struct JobView {
    pub job_id: JobId,
    pub job_type: String,
    pub status: Status,
    pub metadata: Option<Box<RawValue>>,
    pub created_at: Time,
    pub updated_at: Time,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub completed_at: Option<Time>,
    /// The job that the operator reran to create this one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rerun_of: Option<JobId>,
    /// The rerun that replaces this job.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub superseded_by: Option<JobId>,
    /// Omitted in lists.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub result: Option<Box<RawValue>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub envelope: Option<Envelope>,
    /// Replaces `result` and `envelope` when the envelope is over 2 MiB. It is valid for five minutes, and needs no key.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub envelope_url: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failure: Option<FailureView>,
}

impl JobView {
    /// The tenant's view of a job, without its result.
    pub fn from_row(row: &JobRow) -> Self {
        let (step, detail) = (row.progress.failure_step.clone(), row.progress.failure_detail.clone());
        Self {
            job_id: row.job_id.clone(),
            job_type: row.job_type.clone(),
            status: row.status,
            metadata: row.metadata.clone().and_then(|json| RawValue::from_string(json).ok()),
            created_at: row.created_at,
            updated_at: row.updated_at,
            completed_at: row.progress.completed_at,
            rerun_of: row.rerun_of.clone(),
            superseded_by: row.progress.superseded_by.clone(),
            result: None,
            envelope: None,
            envelope_url: None,
            failure: row.progress.failure_code.map(|code| FailureView { code, step, detail }),
        }
    }

    /// Adds the result. Only a completed row has an `envelope_ref`, so no other job's output is reachable.
    pub async fn with_result(stores: &Stores, row: &JobRow) -> Result<Self> {
        let mut view = Self::from_row(row);
        let Some(envelope_ref) = &row.progress.envelope_ref else { return Ok(view) };
        if row.progress.envelope_bytes > Some(limits::INLINE_ENVELOPE_BYTES) {
            view.envelope_url = Some(stores.content.presign_download_url(envelope_ref).await?);
        } else {
            let envelope: Envelope = serde_json::from_slice(&stores.content.get_bytes(envelope_ref).await?)?;
            (view.result, view.envelope) = (Some(envelope.decode_unverified_claims()?.result), Some(envelope));
        }
        Ok(view)
    }
}
