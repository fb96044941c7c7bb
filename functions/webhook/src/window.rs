//! Limits the deliveries in flight to one receiver. The limit grows with each success and shrinks when the receiver is
//! overloaded, so a slow receiver occupies few of the container's slots.

use std::{collections::HashMap, pin::pin, sync::Arc, time::Duration};

use http::StatusCode;
use jobspine::{
    admission::{FairSemaphore, Permit},
    model::{TenantId, Time, limits},
    platform::Clock,
    store::Delivery,
};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::send::AttemptOutcome;

const INITIAL_CONCURRENCY: usize = 4;
const MAX_CONCURRENCY: usize = 64;

/// Any delivery may wait this long for a slot.
const SHORT_WAIT: Duration = Duration::from_secs(1);
/// A limited number may wait this many times as long. The limits leave room in the container for other receivers.
const LONG_WAIT_FACTOR: u32 = 30;
const MAX_LONG_WAITS_PER_RECEIVER: usize = 128;
const MAX_LONG_WAITS: usize = 200;

/// A receiver counts as accepting deliveries for this long after a success.
const ACCEPTING_PERIOD: Duration = Duration::from_mins(5);

pub struct ConcurrencyWindows {
    by_receiver: Mutex<HashMap<(TenantId, String), Arc<ConcurrencyWindow>>>,
    long_waits: Semaphore,
}

impl Default for ConcurrencyWindows {
    fn default() -> Self {
        Self { by_receiver: Mutex::default(), long_waits: Semaphore::new(MAX_LONG_WAITS) }
    }
}

impl ConcurrencyWindows {
    pub fn get_or_create(&self, delivery: &Delivery) -> Arc<ConcurrencyWindow> {
        let origin = || Some(reqwest::Url::parse(delivery.url.as_ref()?).ok()?.origin().ascii_serialization());
        let receiver = delivery.key.endpoint_id.as_ref().map(ToString::to_string).or_else(origin).unwrap_or_default();
        let mut windows = self.by_receiver.lock();
        if windows.len() > 10_000 {
            windows.retain(|_, window| Arc::strong_count(window) > 1);
        }
        windows.entry((delivery.key.tenant.clone(), receiver)).or_default().clone()
    }

    /// Waits for a free slot of `window`. Returns `None` if the delivery must be deferred.
    pub async fn acquire_slot(&self, window: &ConcurrencyWindow, tenant: &TenantId, clock: &Clock) -> Option<Permit> {
        let (mut acquiring, mut long_wait) = (pin!(window.slots.acquire(tenant, 1)), None);
        for _ in 0..LONG_WAIT_FACTOR {
            if let Some(slot) = clock.timeout(SHORT_WAIT, &mut acquiring).await {
                return Some(slot);
            } else if window.is_timing_out() {
                return None;
            } else if long_wait.is_none() {
                long_wait = Some((window.long_waits.try_acquire().ok()?, self.long_waits.try_acquire().ok()?));
            }
        }
        None
    }
}

pub struct ConcurrencyWindow {
    state: Mutex<WindowState>,
    slots: FairSemaphore,
    long_waits: Semaphore,
    /// Locked while the endpoint's failure count is updated. True if the last outcome counted was a failure.
    pub is_failing: tokio::sync::Mutex<bool>,
}

#[derive(Default)]
struct WindowState {
    is_timing_out: bool,
    last_accepted_at: Option<Time>,
}

impl Default for ConcurrencyWindow {
    fn default() -> Self {
        Self {
            state: Mutex::default(),
            slots: FairSemaphore::new(INITIAL_CONCURRENCY),
            long_waits: Semaphore::new(MAX_LONG_WAITS_PER_RECEIVER),
            is_failing: Default::default(),
        }
    }
}

impl ConcurrencyWindow {
    /// Whether the most recently finished attempt timed out.
    pub fn is_timing_out(&self) -> bool {
        self.state.lock().is_timing_out
    }

    pub fn is_accepting(&self, now: Time) -> bool {
        self.state.lock().last_accepted_at.is_some_and(|at| now.since(at) < ACCEPTING_PERIOD)
    }

    pub fn record_outcome(&self, outcome: &AttemptOutcome) {
        let (mut state, capacity) = (self.state.lock(), self.slots.capacity());
        state.is_timing_out = outcome.duration >= limits::WEBHOOK_TIMEOUT;
        if outcome.code.is_none() {
            state.last_accepted_at = Some(outcome.started_at);
        }
        self.slots.set_capacity(match outcome.status {
            _ if state.is_timing_out => capacity.min(INITIAL_CONCURRENCY),
            Some(StatusCode::TOO_MANY_REQUESTS | StatusCode::BAD_GATEWAY | StatusCode::GATEWAY_TIMEOUT) => {
                capacity.div_ceil(2)
            }
            _ if outcome.code.is_none() => (capacity + 1).min(MAX_CONCURRENCY),
            _ => capacity,
        });
    }
}

#[cfg(test)]
mod tests {
    use jobspine::model::Code;

    use super::*;

    #[test]
    fn successes_widen_the_window_and_overload_narrows_it() {
        let window = ConcurrencyWindow::default();
        for (status, count, expected) in
            [(200_u16, 100, 64), (429, 1, 32), (502, 1, 16), (504, 1, 8), (500, 5, 8), (429, 9, 1), (204, 2, 3)]
        {
            let (code, status) = ((status >= 300).then_some(Code::WebhookDeliveryFailed), status.try_into().ok());
            let outcome =
                AttemptOutcome { code, status, ..AttemptOutcome::unsent(Code::WebhookDeliveryFailed, Time::MIN) };
            (0..count).for_each(|_| window.record_outcome(&outcome));
            assert_eq!(window.slots.capacity(), expected, "{status:?}");
        }
    }
}
