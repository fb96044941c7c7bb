use std::{sync::Arc, time::Duration};

use anyhow::Context;
use bytes::Bytes;
use serde_json::Value;

use super::{NewJob, Submission};
use crate::{
    config::Schema,
    model::{Code, Digest, JobId, Queue, Rejection, RequestError, Status, TenantId, is_same_json, limits, parse_body},
    platform::{Cache, address},
    store::{JobRow, Progress, Stores},
};

pub struct Submitter {
    pub stores: Arc<Stores>,
    schemas: Cache<(Digest, String), Arc<Schema>>,
}

/// A name that the cached catalog lacks causes a reload, at most this often, so a new job type is usable at once.
pub(super) const RELOAD_AFTER_MISS: Duration = Duration::from_secs(1);

impl Submitter {
    pub fn new(stores: Arc<Stores>) -> Self {
        Self { schemas: Cache::new(&stores.clock), stores }
    }

    /// Validates `body` against the current configuration.
    pub async fn validate_job(&self, job_id: JobId, tenant: TenantId, body: Bytes) -> Result<NewJob, RequestError> {
        let submission: Submission = parse_body(&body)?;
        let (definition_sha256, schema) = match self.get_schema(&submission, self.stores.settings.cache_ttl).await {
            Err(RequestError::Rejected(_)) => self.get_schema(&submission, RELOAD_AFTER_MISS).await?,
            found => found?,
        };
        if let Some(url) = &submission.webhook_url {
            address::check_url(url, self.stores.settings.allow_private_webhooks)
                .map_err(|reason| Rejection::structure("/webhook_url", reason))?;
        }
        let metadata = submission.metadata.map(|metadata| metadata.get().to_owned());
        if metadata
            .as_ref()
            .is_some_and(|it| it.len() > limits::METADATA_BYTES || serde_json::from_str::<Value>(it).is_err())
        {
            let detail = format!("expected JSON of at most {} bytes", limits::METADATA_BYTES);
            return Err(Rejection::structure("/metadata", detail).into());
        }
        let validated = schema.check(submission.input.get());
        validated
            .map_err(|violation| Rejection::structure(format!("/input{}", violation.pointer), violation.message))?;
        let Submission { job_type, schema_version, webhook_url, .. } = submission;
        let (key_id, rerun_of, queue) = (None, None, Queue::Jobs);
        Ok(NewJob {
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
        })
    }

    async fn get_schema(
        &self,
        submission: &Submission<'_>,
        max_age: Duration,
    ) -> Result<(Digest, Arc<Schema>), RequestError> {
        let catalog = self.stores.config.get_catalog_within(max_age).await?;
        let sha256 = catalog.job_types.get(&submission.job_type).ok_or_else(|| Rejection {
            accepted: Some(catalog.job_types.keys().cloned().collect()),
            ..Rejection::structure("/job_type", "there is no such job type")
        })?;
        let definition = self.stores.config.get_definition(sha256).await?;
        let Some(schema) = definition.schemas.get(&submission.schema_version) else {
            let accepted: Vec<String> = definition.schemas.keys().cloned().collect();
            let rejection =
                Rejection::new(Code::GateSchemaVersion, format!("the versions accepted are: {}", accepted.join(", ")));
            return Err(Rejection { accepted: Some(accepted), ..rejection.at("/schema_version") }.into());
        };
        let compile = || async { Schema::compile(schema).map(Arc::new).context("compiling a stored schema") };
        let key = (sha256.clone(), submission.schema_version.clone());
        Ok((sha256.clone(), self.schemas.get(&key, Duration::MAX, compile).await?))
    }

    /// Returns the job `job_id` if it exists, or `GATE_IDEMPOTENCY` if it has another body. It reads no configuration,
    /// so a repeated request gets its job even after the job type has changed.
    pub async fn find_existing_job(&self, job_id: &JobId, body: &[u8]) -> Result<Option<JobRow>, RequestError> {
        let Some(row) = self.stores.jobs.get_job(job_id).await? else { return Ok(None) };
        if row.payload_sha256 != Digest::of(body) {
            self.verify_same_payload(&row.payload_ref, body).await?;
        }
        Ok(Some(row))
    }

    /// Returns the stored payload, or `GATE_IDEMPOTENCY` if it is not the same JSON as `body`.
    async fn verify_same_payload(&self, key: &str, body: &[u8]) -> Result<Bytes, RequestError> {
        let stored = self.stores.content.get_bytes(key).await?;
        if stored == body
            || parse_body(body).is_ok_and(|sent| parse_body(&stored).is_ok_and(|stored| is_same_json(sent, stored)))
        {
            Ok(stored.clone())
        } else {
            Err(Rejection::new(Code::GateIdempotency, "this idempotency key was used with another body").into())
        }
    }

    /// Stores the payload and returns the row, which is not stored yet.
    pub(crate) async fn stage_job(&self, job: NewJob) -> Result<JobRow, RequestError> {
        let payload_ref = self.stores.content.build_payload_key(&job.job_id);
        let is_first = self.stores.content.put_if_absent(&payload_ref, job.body.clone(), None).await?;
        let payload = if is_first { job.body } else { self.verify_same_payload(&payload_ref, &job.body).await? };
        let now = self.stores.clock.now();
        Ok(JobRow {
            job_id: job.job_id,
            tenant: job.tenant,
            status: Status::Accepted,
            job_type: job.job_type,
            schema_version: job.schema_version,
            queue: job.queue,
            definition_sha256: job.definition_sha256,
            payload_sha256: Digest::of(&payload),
            payload_ref,
            payload_bytes: payload.len() as u64,
            key_id: job.key_id,
            webhook_url: job.webhook_url,
            metadata: job.metadata,
            rerun_of: job.rerun_of,
            created_at: now,
            updated_at: now,
            progress: Progress::default(),
        })
    }

    /// Stores the job. Once this returns `Ok`, the job is guaranteed to reach a terminal state.
    pub async fn accept_job(&self, job: NewJob) -> Result<JobRow, RequestError> {
        let row = self.stage_job(job).await?;
        let mut row = self.stores.jobs.insert_job(&row).await?.into_stored().context("DynamoDB returned no row")?;
        if row.status == Status::Accepted && self.enqueue_job(&row).await {
            row.status = Status::Queued;
        }
        Ok(row)
    }

    /// Stores a rerun as the run after `previous`. Returns false if the job exists, or `previous` has a successor.
    pub async fn accept_rerun(&self, job: NewJob, previous: &JobRow) -> Result<bool, RequestError> {
        let mut row = self.stage_job(job).await?;
        row.progress.previous_run = Some(previous.job_id.clone());
        row.progress.first_run = Some(previous.get_first_run().clone());
        let is_inserted = self.stores.jobs.insert_rerun(&row).await?;
        if is_inserted {
            self.enqueue_job(&row).await;
        }
        Ok(is_inserted)
    }

    /// Sends the SQS message and marks the row `queued`, concurrently. If either fails, the sweep finds the row.
    pub(crate) async fn enqueue_job(&self, row: &JobRow) -> bool {
        let message = row.to_message();
        let writes = futures::future::join(
            self.stores.queues.send_at(&message, row.created_at),
            self.stores.jobs.mark_queued(&row.job_id),
        );
        match self.stores.clock.timeout(Duration::from_secs(3), writes).await {
            Some((Ok(()), Ok(_))) => return true,
            Some((Err(error), _) | (_, Err(error))) => {
                tracing::warn!(job_id = %row.job_id, tenant = %row.tenant, error = format!("{error:#}"), "could not enqueue the job; the sweep will");
            }
            None => {
                tracing::warn!(job_id = %row.job_id, tenant = %row.tenant, "timed out enqueuing the job; the sweep will")
            }
        }
        false
    }

    /// Validates and accepts a job, unless `job_id` was already used for the same request.
    pub async fn submit_job(&self, job_id: JobId, tenant: TenantId, body: Bytes) -> Result<JobRow, RequestError> {
        match self.find_existing_job(&job_id, &body).await? {
            Some(row) => Ok(row),
            None => self.accept_job(self.validate_job(job_id, tenant, body).await?).await,
        }
    }
}
