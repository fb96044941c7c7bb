use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use crate::model::Time;

/// The deadlines of one Lambda invocation.
#[derive(Debug, Clone)]
pub struct Invocation {
    is_drain_requested: Arc<AtomicBool>,
    started_at: Time,
    /// No work is claimed after this.
    pub(super) claim_until: Time,
    /// The time after this is reserved for storing outcomes and releasing leases.
    pub(super) work_until: Time,
}

impl Invocation {
    pub(super) fn new(now: Time, deadline: Time) -> Self {
        let margin = (deadline.since(now) / 4).min(Duration::from_secs(15));
        Self {
            is_drain_requested: Arc::default(),
            started_at: now,
            claim_until: deadline - margin * 5 / 2,
            work_until: deadline - margin,
        }
    }

    /// Asks the invocation to stop claiming work and end, because a step needs more time than remains.
    pub(super) fn request_drain(&self) {
        self.is_drain_requested.store(true, Relaxed);
    }

    pub(super) fn take_drain_request(&self) -> bool {
        self.is_drain_requested.swap(false, Relaxed)
    }

    /// A `timeout` that no invocation could fit needs only half of one, because yielding would never help it.
    pub(super) fn has_time_for(&self, timeout: Duration, now: Time) -> bool {
        let total = self.work_until.since(self.started_at);
        now + (if timeout <= total * 9 / 10 { timeout } else { total / 2 }) <= self.work_until
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_starts_only_if_its_timeout_fits() {
        let at = |seconds: i64| Time::from_millis(seconds * 1000);
        for (limit, timeout, elapsed, expected) in
            [(900, 780, 105, true), (900, 780, 106, false), (60, 780, 22, true), (60, 780, 23, false)]
        {
            let has_time = Invocation::new(at(0), at(limit)).has_time_for(Duration::from_secs(timeout), at(elapsed));
            assert_eq!(has_time, expected, "timeout={timeout}, elapsed={elapsed} of {limit}");
        }
    }
}
