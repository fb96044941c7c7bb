//! Delivers webhooks: prepare, send, record. Nothing here reads or writes a job.

mod prepare;
mod record;
mod schedule;
mod send;
mod window;

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use http::StatusCode;
use jobspine::{
    executor::{Consumer, Invocation, Lease, QueueHandler},
    model::{Code, Queue, TenantId, Time, apply_jitter},
    store::{Delivery, DeliveryKey, Stores, Waiting, WaitingCursor, Written},
};

/// Each delivery uses a socket, and a Lambda container has 1,024 file descriptors.
const MAX_CONCURRENT_DELIVERIES: usize = 400;
/// How long a delivery is deferred when its receiver's concurrency window stays full.
const DEFERRAL_DELAY: Duration = Duration::from_secs(5);
const UNRESPONSIVE_DEFERRAL_DELAY: Duration = Duration::from_mins(10);
/// A slot stays occupied this long after a 429, because a narrow window alone does not slow fast responses.
const THROTTLE_PAUSE: Duration = Duration::from_millis(100);

/// Creates the queue consumer for one container of the webhook function.
pub fn create_consumer(stores: Arc<Stores>) -> Result<Consumer<Sender>> {
    let client = send::build_client(&stores)?;
    Ok(Consumer::new(Sender { stores, client, windows: window::ConcurrencyWindows::default() }))
}

pub struct Sender {
    stores: Arc<Stores>,
    client: reqwest::Client,
    windows: window::ConcurrencyWindows,
}

impl Sender {
    async fn deliver(&self, delivery: &Delivery, lease: &Lease) -> Result<()> {
        let (stores, window) = (&*self.stores, self.windows.get_or_create(delivery));
        let Some(slot) = self.windows.acquire_slot(&window, &delivery.key.tenant, &stores.clock).await else {
            let is_timing_out = window.is_timing_out();
            if is_timing_out && schedule::has_retry_left(delivery, &stores.config.get_catalog().await?.webhooks) {
                // This attempt would also time out, so it counts as failed. The last attempt is always sent.
                let outcome = send::AttemptOutcome::unsent(Code::WebhookDeliveryFailed, stores.clock.now());
                return record::record_attempt(stores, delivery, &outcome, None, &window).await;
            }
            let delay = if is_timing_out { UNRESPONSIVE_DEFERRAL_DELAY } else { DEFERRAL_DELAY };
            let next_at = stores.clock.now() + apply_jitter(delay);
            return record::release_delivery(stores, Delivery { next_at, ..delivery.clone() }).await;
        };
        let (prepared, endpoint) = prepare::prepare_request(stores, delivery).await?;
        if !lease.renew_if_expiring(|until| stores.deliveries.renew_lease(delivery, until)).await? {
            return Ok(());
        }
        let mut outcome = match prepared {
            Ok(request) => send::send_request(&self.client, &stores.clock, request).await,
            Err(code) => send::AttemptOutcome::unsent(code, stores.clock.now()),
        };
        window.record_outcome(&outcome);
        if outcome.status == Some(StatusCode::TOO_MANY_REQUESTS) {
            tokio::time::sleep(THROTTLE_PAUSE).await;
        }
        drop(slot);
        // A receiver rejects signatures until it has the new secret.
        let may_be_signature_error = matches!(outcome.status.map(u16::from), Some(400 | 401 | 403));
        if may_be_signature_error && self.is_secret_rotating(&delivery.key).await? {
            outcome.code = Some(Code::WebhookDeliveryFailed);
        }
        record::record_attempt(stores, delivery, &outcome, endpoint, &window).await
    }

    /// Reads the secret again, because it may have been rotated while the request was in flight.
    async fn is_secret_rotating(&self, key: &DeliveryKey) -> Result<bool> {
        let secret = match &key.endpoint_id {
            Some(id) => self.stores.endpoints.get_endpoint(&key.tenant, id).await?.map(|endpoint| endpoint.secret),
            None => Some(self.stores.endpoints.get_tenant_secret(&key.tenant).await?),
        };
        Ok(secret.is_some_and(|secret| secret.is_rotating(self.stores.clock.now())))
    }
}

impl QueueHandler for Sender {
    type Message = DeliveryKey;
    type Claimed = (Delivery, Lease);

    fn stores(&self) -> &Stores {
        &self.stores
    }

    fn queue(&self) -> Queue {
        Queue::Webhooks
    }

    fn capacity(&self) -> usize {
        MAX_CONCURRENT_DELIVERIES
    }

    async fn list_overdue(&self, before: Time, limit_per_shard: usize) -> Result<Vec<DeliveryKey>> {
        self.stores.deliveries.list_overdue(before, limit_per_shard).await
    }

    async fn scan_waiting(&self, _: &mut WaitingCursor, has_been_full: bool) -> Result<Vec<Waiting<DeliveryKey>>> {
        // The result includes deliveries in flight, so it is worth reading only if the queue is not being received.
        if has_been_full { self.stores.deliveries.list_recent().await } else { Ok(Vec::new()) }
    }

    async fn claim_work(&self, key: &DeliveryKey) -> Result<Option<Self::Claimed>> {
        let lease = Lease::start(&self.stores);
        Ok(match self.stores.deliveries.claim_delivery(key, lease.expires_at()).await? {
            Written::Applied(delivery) => Some((delivery, lease)),
            Written::Refused(_) => None,
        })
    }

    fn get_origin((delivery, _): &Self::Claimed) -> (TenantId, Option<Time>) {
        (delivery.key.tenant.clone(), None)
    }

    async fn run_work(&self, (delivery, lease): Self::Claimed, _: Invocation) -> Result<()> {
        let renew = |until| self.stores.deliveries.renew_lease(&delivery, until);
        lease.run_with_renewal(renew, self.deliver(&delivery, &lease)).await
    }
}
