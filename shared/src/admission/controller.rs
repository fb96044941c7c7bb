use std::sync::Arc;

use tokio::sync::{Mutex, RwLock, RwLockReadGuard};

use super::{FairSemaphore, JobMemory, Permit};
use crate::model::{TenantId, limits};

/// With the others that `Container` lists, these fit the worker's 256 MB.
const RETAINED_BYTES: usize = 72 << 20;
const RETAINED_RESERVE_BYTES: usize = 8 << 20;

/// Decides which claimed jobs may run together in a container. It bounds the memory that they retain, and isolates
/// jobs that may have crashed a container.
pub struct AdmissionController {
    max_jobs: usize,
    pub job_slots: FairSemaphore,
    pub retained_bytes: Arc<FairSemaphore>,
    /// Every running job has a read lock, except one that must run alone, which has the write lock.
    pub isolation: RwLock<()>,
    /// Orders the jobs that must run alone, so that they wait for each other without being deferred.
    pub isolation_queue: Mutex<()>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ContainerLoad {
    Normal,
    /// Claimed jobs are waiting for admission, so only the reserve can start more.
    Saturated,
    /// A job runs alone, or is waiting to.
    Isolating,
}

#[derive(Debug, Clone, Copy)]
pub struct JobRequirements {
    pub lost_lease_count: u32,
    pub memory_bytes: usize,
}

pub struct AdmissionPermit<'a> {
    _job_slot: Permit,
    _shared: RwLockReadGuard<'a, ()>,
}

/// The slots beyond `capacity` that a container keeps for tenants with little running.
pub fn count_reserve_slots(capacity: usize) -> usize {
    capacity.div_ceil(8)
}

impl JobRequirements {
    pub fn must_run_alone(&self) -> bool {
        self.lost_lease_count > 2
    }
}

impl AdmissionController {
    pub fn new(max_jobs: usize) -> Self {
        Self {
            max_jobs,
            job_slots: FairSemaphore::with_reserve(max_jobs, count_reserve_slots(max_jobs)),
            retained_bytes: Arc::new(FairSemaphore::with_reserve(RETAINED_BYTES, RETAINED_RESERVE_BYTES)),
            isolation: RwLock::default(),
            isolation_queue: Mutex::default(),
        }
    }

    pub fn get_load(&self) -> ContainerLoad {
        match self.isolation.try_read() {
            Err(_) => ContainerLoad::Isolating,
            Ok(_) if self.job_slots.has_waiters() || self.retained_bytes.has_waiters() => ContainerLoad::Saturated,
            Ok(_) => ContainerLoad::Normal,
        }
    }

    /// Waits until the job fits. Returns `None` at once if the container is isolating another job.
    pub async fn admit_job(
        &self,
        tenant: &TenantId,
        requirements: JobRequirements,
        memory: &JobMemory,
    ) -> Option<AdmissionPermit<'_>> {
        let _shared = self.isolation.try_read().ok()?;
        // The first increase is small, because most jobs that lose a lease did not cause the crash.
        let slot_count = [1, 2, 16][requirements.lost_lease_count.min(2) as usize].min(self.max_jobs / 2).max(1);
        let _job_slot = self.job_slots.acquire(tenant, slot_count).await;
        memory.reserve(requirements.memory_bytes.min(limits::JOB_MEMORY_BYTES)).await;
        Some(AdmissionPermit { _job_slot, _shared })
    }
}

#[cfg(test)]
mod tests {
    use futures::{FutureExt, future::LocalBoxFuture};

    use super::*;

    type Admitted<'a> = Option<(AdmissionPermit<'a>, JobMemory)>;

    fn admit<'a>(
        controller: &'a AdmissionController,
        tenant: &str,
        lost_lease_count: u32,
        mib: usize,
    ) -> LocalBoxFuture<'a, Admitted<'a>> {
        let (tenant, requirements): (TenantId, _) =
            (tenant.parse().unwrap(), JobRequirements { lost_lease_count, memory_bytes: mib << 20 });
        let memory = JobMemory::new(controller.retained_bytes.clone(), tenant.clone());
        async move { controller.admit_job(&tenant, requirements, &memory).await.map(|permit| (permit, memory)) }
            .boxed_local()
    }

    #[test]
    fn lost_leases_and_size_lower_the_concurrency_but_do_not_block_another_tenant() {
        for (lost_lease_count, mib, expected) in [(0, 0, 200), (1, 0, 100), (2, 0, 12), (0, 8, 9)] {
            let controller = AdmissionController::new(200);
            let running =
                Vec::from_iter(std::iter::from_fn(|| admit(&controller, "a", lost_lease_count, mib).now_or_never()));
            let mut waiting = admit(&controller, "a", lost_lease_count, mib);
            assert!((&mut waiting).now_or_never().is_none());
            assert_eq!((running.len(), controller.get_load()), (expected, ContainerLoad::Saturated));
            assert!(admit(&controller, "quiet", 0, 1).now_or_never().flatten().is_some());
        }
    }

    #[test]
    fn an_isolated_job_waits_for_an_empty_container_and_later_jobs_are_refused() {
        let controller = AdmissionController::new(10);
        let running = admit(&controller, "a", 0, 0).now_or_never().unwrap();
        let mut isolated = controller.isolation.write().boxed_local();
        assert!((&mut isolated).now_or_never().is_none() && controller.get_load() == ContainerLoad::Isolating);
        assert!(admit(&controller, "b", 0, 0).now_or_never().unwrap().is_none());
        drop(running);
        drop(isolated.now_or_never().unwrap());
        assert_eq!(controller.get_load(), ContainerLoad::Normal);
    }
}
