//! The jobs table. Every state transition is one conditional write.

use anyhow::Result;
use aws_sdk_dynamodb::types::TransactWriteItem;
use rust_decimal::Decimal;

use super::{
    dynamodb::{DynamoDb, Table},
    job_row::{JobRow, build_job_key, build_started_partition},
    write::{Write, Written},
};
use crate::model::{Code, Digest, JobId, Queue, Shard, Status, Time, random_hex};

/// Identifies one lease on one job.
#[derive(Debug, Clone)]
pub struct Claim {
    pub job_id: JobId,
    pub epoch: u32,
}

#[derive(Debug, Clone)]
pub struct Failure {
    pub code: Code,
    pub step: Option<String>,
    /// Shown to the tenant, so it never holds text from a provider or a service.
    pub detail: Option<String>,
}

pub enum TerminalState {
    Completed { at: Time, envelope_ref: String, envelope_bytes: u64, units: Option<Decimal> },
    Failed { failure: Failure, ledger_head: Digest },
}

/// What a lease leaves for the next one.
#[derive(Debug, Clone, Copy)]
pub enum Release {
    Ran { memory_bytes: Option<usize> },
    NotAdmitted { lost_lease_count: u32 },
}

const IS_HELD: &str = "#status = :running AND #epoch = :epoch AND #open_claims > :none";

/// Starts an update that applies only while `claim` is the job's current lease.
fn build_leased_update(claim: &Claim) -> Write {
    Write::update(Table::Jobs, build_job_key(&claim.job_id))
        .when(IS_HELD)
        .with(":running", Status::Running)
        .with(":epoch", claim.epoch)
        .with(":none", 0)
}

pub struct JobStore {
    pub(super) db: DynamoDb,
}

impl JobStore {
    pub async fn get_job(&self, job_id: &JobId) -> Result<Option<JobRow>> {
        self.db.get_record(Table::Jobs, build_job_key(job_id)).await
    }

    pub async fn insert_job(&self, row: &JobRow) -> Result<Written<JobRow>> {
        self.db.write_record(Write::insert(Table::Jobs, row.build_insert_keys(), row)).await
    }

    /// Returns the write of [`Self::insert_job`] as an item for the caller's own transaction.
    pub fn build_insert_item(&self, row: &JobRow) -> Result<TransactWriteItem> {
        self.db.build_transact_item(Write::insert(Table::Jobs, row.build_insert_keys(), row))
    }

    /// Returns false if a worker has already claimed the job.
    pub async fn mark_queued(&self, job_id: &JobId) -> Result<bool> {
        let write = Write::update(Table::Jobs, build_job_key(job_id))
            .set("status", Status::Queued)
            .set("updated_at", self.db.clock.now());
        self.db.try_write(write.when("#status = :was").with(":was", Status::Accepted)).await
    }

    /// Leases a job that has not started, or whose wake time or previous lease has passed.
    pub async fn claim_job(&self, job_id: &JobId, queue: Queue, lease_until: Time) -> Result<Written<JobRow>> {
        let (now, holder) = (self.db.clock.now(), random_hex::<6>());
        let write = Write::update(Table::Jobs, build_job_key(job_id))
            .set("status", Status::Running)
            .set("updated_at", now)
            .set_if_absent("started_at", now)
            .set("holder", &holder)
            .set("due_shard", build_started_partition(queue, Shard::of(job_id.as_str())))
            .set("due_key", lease_until)
            .add("epoch", 1)
            .add("open_claims", 1)
            .when("#queue = :queue AND (#status IN (:accepted, :queued) OR (#status = :status AND #due_key <= :updated_at))")
            .with(":queue", queue)
            .with(":accepted", Status::Accepted)
            .with(":queued", Status::Queued);
        let is_own = |row: &JobRow| row.progress.holder.as_ref() == Some(&holder);
        Ok(self.db.write_record(write).await?.accept_own_write(is_own))
    }

    pub async fn renew_lease(&self, claim: &Claim, lease_until: Time) -> Result<Written<JobRow>> {
        self.db.write_record(build_leased_update(claim).set("due_key", lease_until)).await
    }

    /// Records that this claim runs alone in its container, with `result_count` results stored so far.
    pub async fn mark_isolated(&self, claim: &Claim, claim_count: u32, result_count: u64) -> Result<bool> {
        let write = build_leased_update(claim).set("lone_claims", claim_count).set("lone_progress", result_count);
        self.db.try_write(write).await
    }

    /// Releases the lease until `wake_at`. Refused if a stop was requested, which the holder must then carry out.
    pub async fn release_job(&self, claim: &Claim, wake_at: Time, release: Release) -> Result<Written<JobRow>> {
        let write = build_leased_update(claim);
        let write = match release {
            Release::Ran { memory_bytes } => {
                write.set("memory_bytes", memory_bytes).remove(&["earlier_lost_leases", "lone_claims", "lone_progress"])
            }
            Release::NotAdmitted { lost_lease_count } => write.set("earlier_lost_leases", lost_lease_count),
        };
        let write = write
            .set("due_key", wake_at)
            .set("updated_at", self.db.clock.now())
            .set("open_claims", 0)
            .when(format!("{IS_HELD} AND attribute_not_exists(#stop_requested_at)"));
        let is_own = |row: &JobRow| {
            row.status == Status::Running && row.progress.epoch == claim.epoch && row.progress.open_claims == 0
        };
        Ok(self.db.write_record(write).await?.accept_own_write(is_own))
    }

    /// Moves the job to a terminal state. Completion is refused if a stop was requested. The row stays in the `due`
    /// index until the usage totals include it.
    pub async fn finalize_job(&self, claim: &Claim, state: TerminalState) -> Result<Written<JobRow>> {
        let now = self.db.clock.now();
        let write = build_leased_update(claim).set("updated_at", now).remove(&["open_shard", "holder", "open_claims"]);
        let write = match state {
            TerminalState::Completed { at, envelope_ref, envelope_bytes, units } => write
                .set("status", Status::Completed)
                .set("completed_at", at)
                .set("envelope_ref", envelope_ref)
                .set("envelope_bytes", envelope_bytes)
                .set("units", units)
                .when(format!("{IS_HELD} AND attribute_not_exists(#stop_requested_at)")),
            TerminalState::Failed { failure, ledger_head } => write
                .set("status", Status::Failed)
                .set("completed_at", now)
                .set("failure_code", failure.code)
                .set("failure_step", failure.step)
                .set("failure_detail", failure.detail)
                .set("ledger_head", ledger_head)
                .set("failed_shard", Shard::of(claim.job_id.as_str()).key("")),
        };
        let is_own = |row: &JobRow| row.status.is_terminal() && row.progress.epoch == claim.epoch;
        Ok(self.db.write_record(write).await?.accept_own_write(is_own))
    }

    /// Sets the stop flag of an unfinished job. If no worker holds the job, also makes it due now, ahead of new jobs.
    pub async fn request_stop(&self, row: &JobRow) -> Result<Written<JobRow>> {
        let (now, update) = (self.db.clock.now(), Write::update(Table::Jobs, build_job_key(&row.job_id)));
        let set_flag = update.clone().set_if_absent("stop_requested_at", now).when("attribute_exists(#open_shard)");
        let flagged: Written<JobRow> = self.db.write_record(set_flag).await?;
        if matches!(&flagged, Written::Applied(row) if row.progress.open_claims == 0) {
            let make_due = update.set("due_key", now).set("due_shard", build_started_partition(row.queue, row.shard()));
            self.db.try_write(make_due.when("#open_claims = :none").with(":none", 0)).await?;
        }
        Ok(flagged)
    }
}
