use std::sync::Arc;

use aws_sdk_dynamodb::types::TransactWriteItem;
use bytes::Bytes;
use serde::Serialize;

use crate::{
    model::{JobId, Rejection, RequestError, TenantId},
    store::{JobRow, Store},
    submission::Submitter,
};

/// Submits jobs from your own service, directly to the stores. It validates a submission as the gate does, but needs
/// no API key and applies no tenant limits.
///
/// A `submission` serializes to the body of `POST /v1/jobs`. The same `key` and JSON always give the same job.
///
/// ```
/// use jobspine::{JobId, Outbox, Store};
///
/// async fn submit_brief(url: &str) -> anyhow::Result<JobId> {
///     let outbox = Outbox::new(Store::from_env()?);
///     let submission = serde_json::json!({"job_type": "brief", "schema_version": "1", "input": {"url": url}});
///     Ok(outbox.enqueue(&"acme".parse()?, url, &submission).await?)
/// }
/// ```
pub struct Outbox(Submitter);

/// A job that exists if and only if a transaction with its `items` commits.
pub struct Prepared {
    /// The id that the job will have.
    pub job_id: JobId,
    /// The writes to add to your transaction. Empty if the key has already created this job.
    pub items: Vec<TransactWriteItem>,
    row: JobRow,
}

impl Outbox {
    /// Creates an outbox for the stack that `store` is connected to.
    pub fn new(store: Arc<Store>) -> Self {
        Self(Submitter::new(store.stores.clone()))
    }

    /// Creates the job, or returns the one that `key` already created. The tenant must exist.
    pub async fn enqueue(
        &self,
        tenant: &TenantId,
        key: &str,
        submission: &impl Serialize,
    ) -> Result<JobId, RequestError> {
        let (job_id, body) = self.prepare_request(tenant, key, submission).await?;
        Ok(self.0.submit_job(job_id, tenant.clone(), body).await?.job_id)
    }

    /// Validates the job, and returns the writes that create it in your own DynamoDB transaction. It stores the
    /// payload, which binds `key` to this JSON even if the transaction never commits.
    pub async fn prepare(
        &self,
        tenant: &TenantId,
        key: &str,
        submission: &impl Serialize,
    ) -> Result<Prepared, RequestError> {
        let (job_id, body) = self.prepare_request(tenant, key, submission).await?;
        if let Some(row) = self.0.find_existing_job(&job_id, &body).await? {
            return Ok(Prepared { job_id, items: Vec::new(), row });
        }
        let row = self.0.stage_job(self.0.validate_job(job_id.clone(), tenant.clone(), body).await?).await?;
        Ok(Prepared { job_id, items: vec![self.0.stores.jobs.build_insert_item(&row)?], row })
    }

    /// Starts the job after your transaction has committed. Without this call, it starts within about two minutes.
    pub async fn committed(&self, prepared: &Prepared) {
        self.0.enqueue_job(&prepared.row).await;
    }

    async fn prepare_request(
        &self,
        tenant: &TenantId,
        key: &str,
        submission: &impl Serialize,
    ) -> Result<(JobId, Bytes), RequestError> {
        let body = serde_json::to_vec(submission).map_err(anyhow::Error::from)?;
        let tenants = &self.0.stores.tenants;
        if tenants.get_tenant(tenant).await?.is_none() && tenants.get_tenant_uncached(tenant).await?.is_none() {
            return Err(Rejection::not_found("tenant; `jobspine tenants set` creates one").into());
        }
        Ok((JobId::derive("outbox", tenant, key), body.into()))
    }
}
