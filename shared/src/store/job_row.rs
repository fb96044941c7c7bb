//! A job's row, and the keys that are derived from it.

use rust_decimal::Decimal;
use serde::{Deserialize, Serialize};

use super::{
    dynamodb::{Item, to_attribute},
    queues::QueueMessage,
};
use crate::model::{Code, Digest, JobId, KeyId, Queue, Shard, Status, TenantId, Time};

/// A job's row in the `jobs` table.
// It usually stays under 1 KB, so a state transition costs one write unit.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct JobRow {
    /// The job's id.
    pub job_id: JobId,
    /// The tenant that owns the job.
    pub tenant: TenantId,
    /// The job's state.
    pub status: Status,
    /// The name of its `[job_types]` entry.
    pub job_type: String,
    /// The version of the input schema that it was validated against.
    pub schema_version: String,
    #[doc(hidden)]
    pub queue: Queue,
    /// The hash of the definition that was in force when it was accepted.
    pub definition_sha256: Digest,
    /// The hash of the submitted request body.
    pub payload_sha256: Digest,
    /// The S3 key of the submitted request body.
    pub payload_ref: String,
    /// The size of the submitted request body.
    pub payload_bytes: u64,
    /// The API key that submitted it, unless the operator, a schedule or an [`Outbox`](crate::Outbox) did.
    pub key_id: Option<KeyId>,
    /// The URL that is notified when it ends.
    pub webhook_url: Option<String>,
    /// The submission's `metadata`, as JSON text.
    pub metadata: Option<String>,
    /// The job that the operator reran to create this one.
    pub rerun_of: Option<JobId>,
    /// When it was accepted.
    pub created_at: Time,
    /// When it was last queued, claimed, released or finalized.
    pub updated_at: Time,
    #[doc(hidden)]
    #[serde(flatten)]
    pub progress: Progress,
}

/// The attributes that are added to a row after the job is accepted.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Progress {
    pub started_at: Option<Time>,
    pub completed_at: Option<Time>,
    pub envelope_ref: Option<String>,
    pub envelope_bytes: Option<u64>,
    /// Zero if an earlier run of the same submission has the units.
    pub units: Option<Decimal>,
    pub failure_code: Option<Code>,
    pub failure_step: Option<String>,
    pub failure_detail: Option<String>,
    /// Set on a failed job. A completed job has it in its envelope.
    pub ledger_head: Option<Digest>,
    pub stop_requested_at: Option<Time>,
    /// Incremented by every claim.
    pub epoch: u32,
    /// A random token that lets a worker recognize its own claim after a lost response.
    pub holder: Option<String>,
    /// The number of claims since the last clean release. All but the current one lost their lease.
    pub open_claims: u32,
    /// The leases that were lost before the job was last deferred without running.
    pub earlier_lost_leases: Option<u32>,
    /// The memory that an earlier lease needed, if that was more than the payload suggests.
    pub memory_bytes: Option<usize>,
    /// How many consecutive claims ran alone in their container and stored no new result.
    #[serde(rename = "lone_claims")]
    pub isolated_claim_count: Option<u32>,
    /// How many step results and pages were stored when the last of those claims began.
    #[serde(rename = "lone_progress")]
    pub isolated_result_count: Option<u64>,
    /// Present until the job has ended, its deliveries exist, and the usage totals include it.
    pub due_key: Option<String>,
    /// How many cost rows the usage totals include.
    pub billed_rows: u32,
    /// Incremented by each cost row that a worker adds after losing its lease.
    pub late_rows: Option<u32>,
    /// Whether the usage totals include the job's terminal state.
    pub counted: Option<bool>,
    /// The next run of the same submission.
    pub superseded_by: Option<JobId>,
    /// The previous run of the same submission. Format 1 has only `rerun_of`.
    pub previous_run: Option<JobId>,
    pub first_run: Option<JobId>,
}

/// The body of a job's SQS message.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct JobMessage {
    pub job_id: JobId,
    pub payload_ref: String,
}

#[doc(hidden)]
impl JobRow {
    pub fn to_message(&self) -> QueueMessage {
        let body = JobMessage { job_id: self.job_id.clone(), payload_ref: self.payload_ref.clone() };
        QueueMessage::new(self.queue, &body, Some(&self.tenant))
    }

    pub fn get_first_run(&self) -> &JobId {
        self.progress.first_run.as_ref().or(self.rerun_of.as_ref()).unwrap_or(&self.job_id)
    }

    pub fn get_previous_run(&self) -> Option<&JobId> {
        self.progress.previous_run.as_ref().or(self.rerun_of.as_ref())
    }

    /// The units as a JSON number. It is exact up to 15 significant digits.
    pub fn get_units(&self) -> Option<serde_json::Number> {
        self.progress.units.map(|units| units.to_string().parse().expect("a decimal is a JSON number"))
    }

    /// For a claimed row: the leases that were lost since the job last ran and was released.
    pub fn count_lost_leases(&self) -> u32 {
        self.progress.open_claims.saturating_sub(1) + self.progress.earlier_lost_leases.unwrap_or(0)
    }

    /// Whether a started job's lease or sleep has ended.
    pub fn is_due(&self, now: Time) -> bool {
        self.progress.due_key.as_ref().is_some_and(|due_key| *due_key <= now.to_string())
    }

    /// The job's position in every list.
    pub fn sort_key(&self) -> String {
        format!("{}#{}", self.created_at, &self.job_id.as_str()[4..12])
    }

    pub fn envelope_key(&self) -> String {
        format!("{}/envelopes/{}.json", self.locus(), self.job_id)
    }

    /// Includes the epoch, so the row references the report of the worker that finalized it.
    pub fn diagnostics_key(&self) -> String {
        format!("{}/diagnostics/{}/failure-{}.json", self.locus(), self.job_id, self.progress.epoch)
    }

    /// A job's objects stay under the locus in which it was accepted.
    fn locus(&self) -> &str {
        self.payload_ref.rsplit_once("/payloads/").map_or("", |(locus, _)| locus)
    }

    pub(super) fn shard(&self) -> Shard {
        Shard::of(self.job_id.as_str())
    }

    /// The primary key and the index keys of a new row.
    pub(super) fn build_insert_keys(&self) -> Item {
        let (shard, mut keys) = (self.shard(), build_job_key(&self.job_id));
        let index_keys = [
            ("sort_key", self.sort_key()),
            ("tenant_shard", shard.key(&self.tenant)),
            ("open_shard", shard.key(&self.tenant)),
            ("time_shard", shard.key("")),
            ("due_shard", build_waiting_partition(self.queue, shard)),
            ("due_key", format!("{}#{}", self.tenant, self.created_at)),
        ];
        keys.extend(index_keys.map(|(name, key)| (name.to_owned(), to_attribute(key))));
        keys
    }
}

pub(super) fn build_job_key(job_id: &JobId) -> Item {
    Item::from([("job_id".into(), to_attribute(job_id))])
}

/// The `due` index partition of started work, which is sorted by the end of its lease or sleep.
pub(super) fn build_started_partition(queue: Queue, shard: Shard) -> String {
    shard.key(queue)
}

/// The `due` index partition of unclaimed jobs. It is sorted by tenant, so a reader can skip one tenant's backlog.
pub(super) fn build_waiting_partition(queue: Queue, shard: Shard) -> String {
    shard.key(format_args!("{queue}-new"))
}
