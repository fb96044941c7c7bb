//! The writes that end a lease: completion, failure and release.

use std::{collections::BTreeSet, time::Duration};

use anyhow::{Result, ensure};
use rust_decimal::Decimal;
use serde::{Deserialize, Serialize};

use super::{JobOutput, job_admission::estimate_job_bytes, job_lease::JobLease};
use crate::{
    billing::UsageAggregator,
    model::{Code, CostRow, Error, ErrorKind, JobId, Spend, Time, limits},
    platform::telemetry::{self, Metric},
    signing::{Claims, Envelope, Provenance},
    store::{Failure, JobRow, JournalEntry, Release, Stores, TerminalState, Written},
    webhooks::publish_job_event,
};

/// A key that the cached key set lacks causes a reload, at most this often.
const JWKS_RELOAD_INTERVAL: Duration = Duration::from_secs(1);

/// The operator's report of a failure. It is unsigned, and no response to a tenant references it.
#[derive(Debug, Serialize, Deserialize)]
pub struct Diagnostics {
    pub format: u32,
    pub job_id: JobId,
    pub code: Code,
    pub step: Option<String>,
    /// From the outermost error to its root cause, followed by any journal entries that could not be read.
    pub errors: Vec<String>,
    pub cost_rows: Vec<CostRow>,
    pub attempts: Vec<JournalEntry>,
}

pub(super) struct Finalizer<'a> {
    pub row: &'a JobRow,
    pub lease: &'a JobLease,
}

impl Finalizer<'_> {
    pub async fn complete_job(&self, output: JobOutput, models: BTreeSet<String>) -> Result<()> {
        let (stores, units, size) = (&self.lease.stores, output.units, output.result.get().len());
        if size > limits::OUTPUT_BYTES {
            let message = format!("the result of {size} bytes is larger than {}", limits::OUTPUT_BYTES);
            return self.fail_job(Error::coded(Code::JobEnvelopeAssemblyError, message)).await;
        }
        let key = stores.secrets.get_signing_key().await?;
        let is_published =
            async |max_age| anyhow::Ok(stores.signing_keys.get_jwks_within(max_age).await?.keys.contains(&key.public));
        ensure!(
            is_published(stores.settings.cache_ttl).await? || is_published(JWKS_RELOAD_INTERVAL).await?,
            "the signing key is not in the published key set; `jobspine doctor` publishes it"
        );
        let completed_at = stores.clock.now();
        let envelope = serde_json::to_vec(&Envelope::sign(&self.build_claims(output, models, completed_at), &key))?;
        let (envelope_bytes, metadata) = (envelope.len(), units.map(|units| units.to_string()));
        if stores.content.put_if_absent(&self.row.envelope_key(), envelope.into(), metadata.as_deref()).await? {
            self.mark_completed(completed_at, envelope_bytes, units).await
        } else {
            self.adopt_envelope().await.map(drop)
        }
    }

    fn build_claims(&self, output: JobOutput, models: BTreeSet<String>, completed_at: Time) -> Claims {
        let (row, ledger) = (self.row.clone(), &self.lease.ledger);
        let cost_rows = ledger.get_rows();
        let (calls, ledger_head) = (Spend::of(&cost_rows).calls, ledger.get_head());
        Claims {
            job_id: row.job_id,
            rerun_of: row.rerun_of,
            tenant: row.tenant,
            job_type: row.job_type,
            schema_version: row.schema_version,
            definition_sha256: row.definition_sha256,
            payload_sha256: row.payload_sha256,
            created_at: row.created_at,
            completed_at,
            result: output.result,
            provenance: Provenance { models: models.into_iter().collect(), calls, ledger_head },
        }
    }

    /// Finalizes the job with the envelope that an earlier worker wrote. Returns false if there is none.
    pub async fn adopt_envelope(&self) -> Result<bool> {
        let stores = &self.lease.stores;
        let Some(object) = stores.content.get_object(&self.row.envelope_key()).await? else { return Ok(false) };
        let keys = stores.signing_keys.get_jwks_within(Duration::ZERO).await?;
        let verify_envelope = || {
            let claims = serde_json::from_slice::<Envelope>(&object.bytes)?.verify(&keys)?;
            ensure!(claims.job_id == self.row.job_id, "its job_id is {}", claims.job_id);
            Ok(claims.completed_at)
        };
        match verify_envelope() {
            Ok(completed_at) => {
                let units = object.metadata.and_then(|units| units.parse().ok());
                self.mark_completed(completed_at, object.bytes.len(), units).await?;
            }
            Err(error) => {
                let message = format!("the stored envelope is invalid: {error}");
                self.fail_job(Error::coded(Code::JobEnvelopeAssemblyError, message)).await?;
            }
        }
        Ok(true)
    }

    async fn mark_completed(&self, at: Time, envelope_bytes: usize, units: Option<Decimal>) -> Result<()> {
        let (envelope_ref, envelope_bytes) = (self.row.envelope_key(), envelope_bytes as u64);
        // Every earlier run has ended, so no other can add the submission's units concurrently.
        let earlier_runs = self.lease.stores.jobs.list_earlier_runs(self.row).await?;
        let is_counted = earlier_runs.iter().any(|run| run.progress.units.is_some());
        let units = units.map(|units| if is_counted { Decimal::ZERO } else { units });
        let state = TerminalState::Completed { at, envelope_ref, envelope_bytes, units };
        match self.lease.stores.jobs.finalize_job(&self.lease.claim, state).await? {
            Written::Applied(row) => self.report_terminal_state(row).await,
            Written::Refused(row) => self.stop_if_held(row).await,
        }
    }

    pub async fn stop_job(&self) -> Result<()> {
        self.fail_job(Error::coded(Code::JobStopped, "the operator stopped the job")).await
    }

    /// Handles a refused write. If this worker still holds the job, the cause was a stop request.
    async fn stop_if_held(&self, row: Option<JobRow>) -> Result<()> {
        if row.is_some_and(|row| self.lease.is_holder_of(&row)) { self.stop_job().await } else { Ok(()) }
    }

    pub async fn fail_job(&self, error: Error) -> Result<()> {
        let JobLease { stores, ledger, claim, .. } = self.lease;
        let (code, detail) = match error.kind {
            ErrorKind::Final { code, detail } => (code, detail),
            ErrorKind::Retryable { .. } => (Code::JobStepRetryExhausted, None),
        };
        let journal = stores.journal.get_journal(&claim.job_id).await?;
        let unreadable = journal.unreadable.iter().map(|entry| entry.error.to_string());
        let diagnostics = Diagnostics {
            format: 2,
            job_id: claim.job_id.clone(),
            code,
            step: error.step.clone(),
            errors: error.cause.chain().map(ToString::to_string).chain(unreadable).collect(),
            cost_rows: ledger.get_rows(),
            attempts: journal.entries,
        };
        stores
            .content
            .put_if_absent(&self.row.diagnostics_key(), serde_json::to_vec(&diagnostics)?.into(), None)
            .await?;
        let failure = Failure { code, step: error.step, detail };
        match stores.jobs.finalize_job(claim, TerminalState::Failed { failure, ledger_head: ledger.get_head() }).await?
        {
            Written::Applied(row) => self.report_terminal_state(row).await,
            Written::Refused(_) => Ok(()),
        }
    }

    async fn report_terminal_state(&self, row: JobRow) -> Result<()> {
        let code = row.progress.failure_code.map(Code::as_str);
        tracing::info!(job_type = row.job_type, status = row.status.as_str(), code, "the job ended");
        telemetry::increment_metric(if code.is_some() { Metric::JobsFailed } else { Metric::JobsCompleted }, 1);
        publish_terminal_state(&self.lease.stores, &self.lease.usage, row, Some(self.lease.ledger.get_rows())).await
    }

    /// Releases the lease until `wake_at`, or stops the job if that was requested.
    pub async fn suspend_job(&self, wake_at: Time) -> Result<()> {
        let refused_row = self.release_lease(wake_at).await?;
        self.stop_if_held(refused_row).await
    }

    /// Releases the lease of a job that was not admitted. If a stop was requested, the lease expires instead.
    pub async fn defer_job(&self, wake_at: Time) -> Result<()> {
        self.write_release(wake_at, Release::NotAdmitted { lost_lease_count: self.row.count_lost_leases() })
            .await
            .map(drop)
    }

    /// Releases the lease and never finalizes the job, which is safe while an intent is open. Returns the row if the
    /// write was refused.
    pub async fn release_lease(&self, wake_at: Time) -> Result<Option<JobRow>> {
        let memory_bytes = Some(self.lease.memory.get_required_bytes()).filter(|it| *it > estimate_job_bytes(self.row));
        self.write_release(wake_at, Release::Ran { memory_bytes }).await
    }

    async fn write_release(&self, wake_at: Time, release: Release) -> Result<Option<JobRow>> {
        match self.lease.stores.jobs.release_job(&self.lease.claim, wake_at, release).await? {
            Written::Applied(row) => {
                let message = row.to_message();
                self.lease.report_usage(row);
                self.lease.stores.queues.send_at(&message, wake_at).await.map(|()| None)
            }
            Written::Refused(row) => Ok(row),
        }
    }
}

/// Creates the deliveries of a job that has ended, and then adds the job to the usage totals. `known_cost_rows`
/// avoids a read of the ledger.
pub(super) async fn publish_terminal_state(
    stores: &Stores,
    usage: &UsageAggregator,
    row: JobRow,
    known_cost_rows: Option<Vec<CostRow>>,
) -> Result<()> {
    if row.progress.counted.is_none() {
        publish_job_event(stores, &row).await?;
    }
    let cost_rows = match known_cost_rows.filter(|_| row.progress.late_rows.is_none()) {
        Some(cost_rows) => cost_rows,
        None => stores.ledger.list_cost_rows(&row.job_id, 0).await?,
    };
    usage.add_job(row, &cost_rows);
    Ok(())
}
