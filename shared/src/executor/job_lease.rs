//! The lease on one job: renewal, and the reasons for which it ends early.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::{Context, Result};
use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::{Invocation, Lease, context::Container, job_admission::write_isolation};
use crate::{
    admission::JobMemory,
    billing::{Ledger, UsageAggregator},
    journal::{HaltReason, Interrupt, LeaseControl, Suspension},
    model::{Status, Time},
    store::{Claim, JobRow, Stores, Written},
};

/// Lets this invocation become idle and end before the job is claimed again.
const YIELD_DELAY: Duration = Duration::from_secs(1);

pub(super) struct JobLease {
    pub stores: Arc<Stores>,
    pub usage: Arc<UsageAggregator>,
    pub ledger: Arc<Ledger>,
    pub memory: Arc<JobMemory>,
    pub claim: Claim,
    pub lease: Lease,
    pub invocation: Invocation,
    /// Once it is cancelled, no attempt may start.
    pub halted: CancellationToken,
    /// The job has the right to run alone, which is renewed with its lease.
    pub is_isolated: AtomicBool,
    halt_reason: Mutex<Option<HaltReason>>,
}

impl JobLease {
    pub fn new(container: &Container, row: &JobRow, lease: Lease, invocation: Invocation) -> Self {
        let claim = Claim { job_id: row.job_id.clone(), epoch: row.progress.epoch };
        let (stores, usage) = (container.stores.clone(), container.usage.clone());
        let memory = Arc::new(JobMemory::new(container.admission.retained_bytes.clone(), row.tenant.clone()));
        let (ledger, halted, halt_reason, is_isolated) = Default::default();
        Self { stores, usage, ledger, memory, claim, lease, invocation, halted, is_isolated, halt_reason }
    }

    pub fn take_halt_reason(&self) -> Option<HaltReason> {
        self.halt_reason.lock().take()
    }

    pub fn is_holder_of(&self, row: &JobRow) -> bool {
        row.status == Status::Running && row.progress.epoch == self.claim.epoch
    }

    fn check_row(&self, row: &JobRow) {
        if !self.is_holder_of(row) {
            self.halt(HaltReason::LeaseLost);
        } else if row.progress.stop_requested_at.is_some() {
            self.halt(HaltReason::Stopped);
        }
    }

    /// Stores the lease's new expiry time. Returns false if another worker holds the job.
    pub async fn write_expiry(&self, expires_at: Time) -> Result<bool> {
        let Written::Applied(row) = self.stores.jobs.renew_lease(&self.claim, expires_at).await? else {
            self.halt(HaltReason::LeaseLost);
            return Ok(false);
        };
        self.check_row(&row);
        if self.is_isolated.load(Relaxed) {
            write_isolation(&self.stores, &row, expires_at).await?;
        }
        self.report_usage(row);
        Ok(true)
    }

    /// Adds the new cost rows of a job that has not ended to the usage totals.
    pub fn report_usage(&self, row: JobRow) {
        if self.ledger.row_count() > row.progress.billed_rows {
            self.usage.add_job(row, &self.ledger.get_rows());
        }
    }
}

impl LeaseControl for JobLease {
    fn refresh_from_row(&self) -> BoxFuture<'_, Result<()>> {
        Box::pin(async {
            self.check_row(&self.stores.jobs.get_job(&self.claim.job_id).await?.context("the job's row is missing")?);
            Ok(())
        })
    }

    fn ensure_lease_held(&self) -> BoxFuture<'_, Result<(), Interrupt>> {
        Box::pin(async {
            if !self.halted.is_cancelled() {
                self.lease.renew_if_expiring(|expires_at| Box::pin(self.write_expiry(expires_at))).await?;
            }
            (!self.halted.is_cancelled()).ok_or(Suspension::Halted.into())
        })
    }

    fn is_lease_held(&self) -> bool {
        let is_lost = matches!(*self.halt_reason.lock(), Some(HaltReason::LeaseLost));
        !is_lost && self.stores.clock.now() < self.invocation.work_until
    }

    fn ensure_time_for(&self, timeout: Duration) -> Result<(), Suspension> {
        let now = self.stores.clock.now();
        self.invocation.has_time_for(timeout, now).ok_or_else(|| {
            self.invocation.request_drain();
            Suspension::Yield { wake_at: now + YIELD_DELAY }
        })
    }

    fn halt(&self, reason: HaltReason) {
        let mut current = self.halt_reason.lock();
        // Any other reason replaces a stop: finalizing the job is safe only if no failed write left an intent open.
        if matches!(*current, None | Some(HaltReason::Stopped)) {
            *current = Some(reason);
        }
        self.halted.cancel();
    }
}
