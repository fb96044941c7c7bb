//! Reruns one job.

use std::sync::Arc;

use jobspine::{
    api::ApiResult,
    config::Catalog,
    model::{Digest, JobId, Queue, RequestError},
    store::JobRow,
    submission::{NewJob, Submitter},
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "Which")]
pub enum DefinitionVersion {
    Original,
    #[default]
    Current,
}

pub enum RerunOutcome {
    Accepted(JobId),
    Skipped(String),
}

/// One rerun command. Its parameters determine the ids of the jobs that it creates, which makes it idempotent.
pub struct RerunCommand<'a> {
    pub submitter: &'a Submitter,
    pub catalog: Arc<Catalog>,
    pub definition: DefinitionVersion,
    /// Empty if the request has none.
    pub idempotency_key: &'a str,
}

impl RerunCommand<'_> {
    fn uses_current_definition(&self, row: &JobRow) -> bool {
        self.definition == DefinitionVersion::Current && row.queue == Queue::Jobs && !row.tenant.is_operator()
    }

    fn derive_job_id(&self, row: &JobRow, rerun_of: &JobId, definition_sha256: &Digest) -> JobId {
        JobId::derive("rerun", &row.tenant, &format!("{rerun_of}\n{definition_sha256}\n{}", self.idempotency_key))
    }

    /// Whether this same command created `job_id` from `rerun_of`. `row` is either of the two.
    fn has_created(&self, row: &JobRow, rerun_of: &JobId, job_id: &JobId) -> bool {
        let current = self.catalog.job_types.get(&row.job_type).filter(|_| self.uses_current_definition(row));
        self.derive_job_id(row, rerun_of, current.unwrap_or(&row.definition_sha256)) == *job_id
    }

    /// Whether `row` was already rerun, or is a rerun that this same command created.
    pub fn is_already_rerun(&self, row: &JobRow) -> bool {
        row.progress.superseded_by.is_some()
            || row.rerun_of.as_ref().is_some_and(|rerun_of| self.has_created(row, rerun_of, &row.job_id))
    }

    /// Returns the rerun of `row` that this same command created, so that a repeated request reports it again.
    pub fn find_own_rerun(&self, row: &JobRow) -> Option<JobId> {
        row.progress.superseded_by.clone().filter(|rerun| self.has_created(row, &row.job_id, rerun))
    }

    pub async fn rerun_job(&self, row: &JobRow) -> ApiResult<RerunOutcome> {
        let (submitter, stores) = (self.submitter, &self.submitter.stores);
        let mut job = NewJob::rerun(row, row.job_id.clone(), stores.content.get_bytes(&row.payload_ref).await?);
        if self.uses_current_definition(row) {
            match submitter.validate_job(row.job_id.clone(), row.tenant.clone(), job.body.clone()).await {
                Ok(checked) => job.definition_sha256 = checked.definition_sha256,
                Err(RequestError::Rejected(rejection)) => {
                    return Ok(RerunOutcome::Skipped(format!("it does not fit the current definition: {rejection}")));
                }
                Err(error) => return Err(error),
            }
        }
        job.job_id = self.derive_job_id(row, &row.job_id, &job.definition_sha256);
        while stores.jobs.get_job(&job.job_id).await?.is_none() {
            let latest = stores.jobs.find_latest_run(&row.job_id, &job.job_id).await?;
            if latest.job_id != job.job_id && !latest.status.is_terminal() {
                return Ok(RerunOutcome::Skipped(format!("its rerun {} is {}", latest.job_id, latest.status)));
            } else if latest.job_id == job.job_id || submitter.accept_rerun(job.clone(), &latest).await? {
                break;
            }
        }
        Ok(RerunOutcome::Accepted(job.job_id))
    }
}
