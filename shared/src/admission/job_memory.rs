//! The memory that one job retains during one lease.
//!
//! A job waits for memory only at admission, while it holds none, so jobs cannot deadlock. A job that cannot grow later
//! releases its lease, and is admitted again with what it was found to need.

use std::sync::Arc;

use parking_lot::Mutex;

use super::{FairSemaphore, Permit};
use crate::model::{Code, Error, Result, TenantId, limits};

pub struct JobMemory {
    pool: Arc<FairSemaphore>,
    tenant: TenantId,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    permits: Vec<Permit>,
    reserved: usize,
    used: usize,
    required: usize,
}

/// Counts toward its job's memory until it is dropped.
pub struct RetainedBytes(Arc<Mutex<State>>, usize);

impl Drop for RetainedBytes {
    fn drop(&mut self) {
        self.0.lock().used -= self.1;
    }
}

impl JobMemory {
    pub fn new(pool: Arc<FairSemaphore>, tenant: TenantId) -> Self {
        Self { pool, tenant, state: Arc::default() }
    }

    pub(super) async fn reserve(&self, bytes: usize) {
        let permit = self.pool.acquire(&self.tenant, bytes).await;
        let mut state = self.state.lock();
        state.permits.push(permit);
        state.reserved += bytes;
    }

    /// What the job's next lease should be admitted with.
    pub fn get_required_bytes(&self) -> usize {
        self.state.lock().required
    }

    /// Returns `None` if the container has too little free memory now, and an error if the job can never fit.
    pub fn try_retain(&self, bytes: usize) -> Result<Option<RetainedBytes>> {
        let mut state = self.state.lock();
        let (total, limit) = (state.used + bytes, limits::JOB_MEMORY_BYTES);
        if total > limit {
            let detail =
                format!("the job's input and step outputs need more than {} MiB of memory at once", limit >> 20);
            return Err(Error::public(Code::JobMemoryLimit, detail));
        }
        if total > state.reserved {
            let Some(permit) = self.pool.try_extend(&self.tenant, total - state.reserved) else {
                // Doubling makes the number of suspensions logarithmic.
                state.required = state.required.max(2 * total).min(limit);
                return Ok(None);
            };
            state.permits.push(permit);
            state.reserved = total;
        }
        (state.used, state.required) = (total, state.required.max(total));
        Ok(Some(RetainedBytes(self.state.clone(), bytes)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_grows_while_memory_is_free_and_fails_only_past_its_own_limit() {
        let pool = Arc::new(FairSemaphore::new(100));
        let [first, second] = [(); 2].map(|()| JobMemory::new(pool.clone(), TenantId::operator()));
        drop(first.try_retain(70).unwrap().unwrap());
        assert!(first.try_retain(70).unwrap().is_some() && second.try_retain(40).unwrap().is_none());
        assert_eq!((first.get_required_bytes(), second.get_required_bytes()), (70, 80));
        drop(first);
        assert!(second.try_retain(40).unwrap().is_some() && second.try_retain(limits::JOB_MEMORY_BYTES + 1).is_err());
    }
}
