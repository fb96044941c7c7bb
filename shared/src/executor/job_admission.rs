//! Admits a claimed job. A job that keeps losing its lease runs alone, and only one container does that at a time, so
//! such jobs cannot occupy every container.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tokio::sync::{MutexGuard, RwLockWriteGuard};

use super::{context::Container, job_lease::JobLease};
use crate::{
    admission::{AdmissionPermit, JobRequirements},
    model::{JobId, Time, apply_jitter},
    store::{JobRow, SharedRecord, Stores},
};

/// Lets another container receive a job that this one cannot admit.
const HANDOVER_DELAY: Duration = Duration::from_millis(500);
const ISOLATION_RETRY_DELAY: Duration = Duration::from_secs(15);
/// What a job with no input or output retains.
const BASE_JOB_BYTES: usize = 32 * 1024;

#[derive(Default, Serialize, Deserialize)]
struct IsolationRecord {
    holder: Option<(JobId, Time)>,
}

pub(super) enum Admission<'a> {
    Shared {
        _permit: AdmissionPermit<'a>,
    },
    Alone {
        _lock: RwLockWriteGuard<'a, ()>,
        _queue_head: MutexGuard<'a, ()>,
    },
    /// The job is ending, and runs no code.
    Unneeded,
    Deferred {
        wake_at: Time,
    },
}

/// The memory with which a job is admitted, unless an earlier lease needed more.
pub(super) fn estimate_job_bytes(row: &JobRow) -> usize {
    BASE_JOB_BYTES + 2 * row.payload_bytes as usize
}

pub(super) fn get_requirements(row: &JobRow) -> JobRequirements {
    let memory_bytes = estimate_job_bytes(row).max(row.progress.memory_bytes.unwrap_or(0));
    JobRequirements { lost_lease_count: row.count_lost_leases(), memory_bytes }
}

/// Takes, renews or, with an `expires_at` in the past, releases the right to run `row` alone. Returns whether it did.
pub(super) async fn write_isolation(stores: &Stores, row: &JobRow, expires_at: Time) -> Result<bool> {
    let now = stores.clock.now();
    let take_if_free = |record: &mut IsolationRecord| {
        let is_free = record.holder.as_ref().is_none_or(|(holder, until)| *holder == row.job_id || *until <= now);
        record.holder = if is_free { Some((row.job_id.clone(), expires_at)) } else { record.holder.take() };
        is_free
    };
    stores.coordination.update_record(SharedRecord::Isolation(row.queue), take_if_free).await
}

pub(super) async fn wait_for_admission<'a>(
    container: &'a Container,
    row: &JobRow,
    lease: &JobLease,
) -> Result<Admission<'a>> {
    let (Container { stores, admission, .. }, requirements) = (container, get_requirements(row));
    let defer = |delay| Admission::Deferred { wake_at: stores.clock.now() + apply_jitter(delay) };
    if row.progress.stop_requested_at.is_some() {
        return Ok(Admission::Unneeded);
    }
    let admitting = async {
        if !requirements.must_run_alone() {
            let permit = admission.admit_job(&row.tenant, requirements, &lease.memory).await;
            return Ok(permit.map_or_else(|| defer(HANDOVER_DELAY), |_permit| Admission::Shared { _permit }));
        }
        let _queue_head = admission.isolation_queue.lock().await;
        if !write_isolation(stores, row, lease.lease.expires_at()).await? {
            return Ok(defer(ISOLATION_RETRY_DELAY));
        }
        lease.is_isolated.store(true, Relaxed);
        Ok(Admission::Alone { _lock: admission.isolation.write().await, _queue_head })
    };
    tokio::select! {
        biased;
        admitted = admitting => admitted,
        () = lease.halted.cancelled() => Ok(Admission::Unneeded),
        () = stores.clock.sleep_until(lease.invocation.work_until) => Ok(defer(HANDOVER_DELAY)),
    }
}
