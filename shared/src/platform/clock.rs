use std::{sync::Arc, time::Duration};

use tokio::sync::watch;

use crate::model::Time;

/// A source of the current time. `Clock::default()` is the system clock; a test stack's clock can be ahead of it.
#[derive(Debug, Clone, Default)]
pub struct Clock {
    state: Arc<watch::Sender<State>>,
}

#[derive(Debug, Default)]
struct State {
    offset_ms: i64,
    stopped_at: Option<Time>,
}

impl State {
    fn get_base_time(&self) -> Time {
        self.stopped_at.unwrap_or_else(|| jiff::Timestamp::now().into())
    }
}

impl Clock {
    /// Returns the current time. In a job, read it inside a step, so that a replay sees the same value.
    pub fn now(&self) -> Time {
        let state = self.state.borrow();
        Time::from_millis(state.get_base_time().millis() + state.offset_ms)
    }

    /// Waits in this process until `time`. For a durable wait, use [`Job::sleep`](crate::Job::sleep).
    pub async fn sleep_until(&self, time: Time) {
        let mut changes = self.state.subscribe();
        while self.now() < time {
            let _ = tokio::time::timeout(time.since(self.now()), changes.changed()).await;
        }
    }

    /// Waits in this process for `duration`.
    pub async fn sleep(&self, duration: Duration) {
        self.sleep_until(self.now() + duration).await;
    }

    /// Runs `work` for at most `timeout`. Returns `None`, after dropping `work`, if it did not finish in time.
    pub async fn timeout<T>(&self, timeout: Duration, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            output = work => Some(output),
            () = self.sleep(timeout) => None,
        }
    }
}

/// Controls a [`Clock`]. A `Clock` cannot be converted back, so handler code cannot move time.
#[derive(Debug, Clone, Default)]
pub struct TestClock(Clock);

impl TestClock {
    pub fn to_clock(&self) -> Clock {
        self.0.clone()
    }

    /// Moves the clock forward, and wakes every sleeper whose time has passed.
    pub fn advance(&self, duration: Duration) {
        self.0.state.send_modify(|state| state.offset_ms += (Time::MIN + duration).millis());
    }

    /// Moves the clock to `time`, which may be in the past.
    pub fn set_time(&self, time: Time) {
        self.0.state.send_modify(|state| state.offset_ms = time.millis() - state.get_base_time().millis());
    }

    /// Stops following the system clock.
    pub fn stop(&self) {
        self.0.state.send_modify(|state| state.stopped_at = Some(state.get_base_time()));
    }
}
