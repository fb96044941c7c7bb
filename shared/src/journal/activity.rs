//! Detects that every step of a job is suspended, so the job can release its lease.

use std::{collections::BTreeSet, mem::DropGuard, time::Duration};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::Suspension;
use crate::{model::Time, platform::Clock};

/// A shorter sleep costs less in the container than a release and a new claim.
const MIN_RELEASED_SLEEP: Duration = Duration::from_secs(5);
/// The job must be idle for this long, because one step can end just before the next begins.
const IDLE_DEBOUNCE: Duration = Duration::from_millis(10);

#[derive(Default)]
pub struct Activity {
    state: Mutex<State>,
    changed: Notify,
}

#[derive(Default)]
struct State {
    /// Steps that have begun and not returned, including suspended ones.
    step_count: usize,
    waits: BTreeSet<Wait>,
    version: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Wait {
    wake_at: Time,
    id: u64,
    is_sleep: bool,
}

impl State {
    /// Returns the earliest wake time if the lease should be released.
    fn get_release_time(&self, now: Time) -> Option<Time> {
        let justifies_release = |wait: &Wait| !wait.is_sleep || wait.wake_at.since(now) > MIN_RELEASED_SLEEP;
        let is_idle = self.waits.len() >= self.step_count && self.waits.iter().all(justifies_release);
        self.waits.first().filter(|_| is_idle).map(|wait| wait.wake_at)
    }
}

impl Activity {
    fn update_state<T>(&self, update: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        state.version += 1;
        self.changed.notify_one();
        update(&mut state)
    }

    pub fn add_step(&self) {
        self.update_state(|state| state.step_count += 1);
    }

    pub fn remove_step(&self) {
        self.update_state(|state| state.step_count -= 1);
    }

    /// Counts one step as suspended until the returned guard is dropped.
    pub fn track_suspension(&self, suspension: Suspension) -> Option<impl Sized + Send> {
        let (wake_at, is_sleep) = match suspension {
            Suspension::Sleep { wake_at } => (wake_at, true),
            Suspension::Deferral { wake_at } | Suspension::Yield { wake_at } => (wake_at, false),
            Suspension::Halted => return None,
        };
        let wait = self.update_state(|state| {
            let wait = Wait { wake_at, id: state.version, is_sleep };
            state.waits.insert(wait);
            wait
        });
        Some(DropGuard::new(wait, |wait| self.update_state(|state| _ = state.waits.remove(&wait))))
    }

    /// Resolves to the job's wake time once its lease should be released.
    pub async fn wait_until_idle(&self, clock: &Clock) -> Time {
        loop {
            let (version, release_time) = {
                let state = self.state.lock();
                (state.version, state.get_release_time(clock.now()))
            };
            if let Some(wake_at) = release_time {
                tokio::time::sleep(IDLE_DEBOUNCE).await;
                if self.state.lock().version == version {
                    return wake_at;
                }
            }
            self.changed.notified().await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lease_is_released_only_when_every_step_justifies_it() {
        let at = |seconds: i64| Time::from_millis(seconds * 1000);
        let sleep = |seconds| Suspension::Sleep { wake_at: at(seconds) };
        for (step_count, suspensions, expected) in [
            (0, vec![], None),
            (1, vec![sleep(5)], None),
            (1, vec![sleep(6)], Some(at(6))),
            (2, vec![sleep(60)], None),
            (2, vec![sleep(60), sleep(1)], None),
            (2, vec![sleep(60), Suspension::Deferral { wake_at: at(1) }], Some(at(1))),
            (2, vec![sleep(60), Suspension::Halted], None),
        ] {
            let activity = Activity::default();
            (0..step_count).for_each(|_| activity.add_step());
            let _guards = Vec::from_iter(suspensions.iter().map(|suspension| activity.track_suspension(*suspension)));
            assert_eq!(activity.state.lock().get_release_time(Time::MIN), expected, "{suspensions:?}");
        }
    }
}
