use parking_lot::Mutex;

use super::{
    Clock,
    telemetry::{self, Metric},
};
use crate::{
    admission::{AdaptiveRate, FairSemaphore, Permit, SendRecord, Throttle},
    model::TenantId,
};

/// Paces the requests to one server at the rate that it accepts, round-robin between tenants.
pub struct Pacer {
    /// Its holder sends the next request.
    pub next_sender: FairSemaphore,
    rate: Mutex<AdaptiveRate>,
    clock: Clock,
}

impl Pacer {
    pub fn new(clock: &Clock) -> Self {
        Self { next_sender: FairSemaphore::new(1), rate: Mutex::default(), clock: clock.clone() }
    }

    /// Resolves when one request may be sent. Pass the permit to [`Self::record_send`].
    pub async fn wait_for_send(&self, tenant: &TenantId) -> Permit {
        let permit = self.next_sender.acquire(tenant, 1).await;
        loop {
            let delay = self.rate.lock().compute_delay(self.clock.now());
            if delay.is_zero() {
                return permit;
            }
            // The clock has a resolution of one millisecond.
            self.clock.sleep(delay + std::time::Duration::from_millis(1)).await;
        }
    }

    pub fn record_send(&self, _permit: Permit) -> SendRecord {
        self.rate.lock().record_send()
    }

    pub fn record_throttle(&self, sent: SendRecord, throttle: Throttle) {
        telemetry::increment_metric(Metric::Throttled, 1);
        self.rate.lock().record_throttle(sent, throttle, self.clock.now());
    }
}
