//! Logs an attempt together with its effect on the endpoint, and then computes the delivery's next state.

use anyhow::Result;
use http::StatusCode;
use jobspine::{
    config::WebhookPolicy,
    model::Code,
    platform::telemetry::{self, Metric},
    store::{Delivery, DeliveryAttempt, DeliveryState, Endpoint, EndpointStatus, Stores},
};

use crate::{schedule::compute_next_state, send::AttemptOutcome, window::ConcurrencyWindow};

pub async fn record_attempt(
    stores: &Stores,
    delivery: &Delivery,
    outcome: &AttemptOutcome,
    endpoint: Option<Endpoint>,
    window: &ConcurrencyWindow,
) -> Result<()> {
    let catalog = stores.config.get_catalog().await?;
    let attempt = DeliveryAttempt {
        endpoint_id: delivery.key.endpoint_id.clone(),
        event_id: delivery.key.event_id.clone(),
        topic: delivery.topic.clone(),
        attempt: delivery.attempts + 1,
        status: outcome.status.map(|status| status.as_u16()),
        code: outcome.code,
        ts_utc: outcome.started_at,
        duration_ms: outcome.duration.as_millis() as u64,
    };
    // A failure may have been counted since this attempt read its endpoint.
    let resets_failures = outcome.code.is_none() && *window.is_failing.lock().await;
    match endpoint.filter(|endpoint| resets_failures || apply_outcome(endpoint, outcome, &catalog.webhooks).is_some()) {
        None => drop(stores.attempt_log.log_attempt(delivery, &attempt, None).await?),
        Some(attempted_endpoint) => {
            // Updates to one endpoint are serialized, because concurrent transactions would conflict.
            let mut is_failing = window.is_failing.lock().await;
            *is_failing = outcome.code.is_some();
            loop {
                let current =
                    stores.endpoints.get_endpoint(&attempted_endpoint.tenant, &attempted_endpoint.endpoint_id).await?;
                let same_generation = current.filter(|current| current.generation == attempted_endpoint.generation);
                let changed = same_generation.and_then(|current| apply_outcome(&current, outcome, &catalog.webhooks));
                if stores.attempt_log.log_attempt(delivery, &attempt, changed.as_ref()).await? {
                    break;
                }
            }
        }
    }
    if let Some(code) = outcome.code {
        telemetry::increment_metric(Metric::WebhookFailures, 1);
        tracing::info!(tenant = %delivery.key.tenant, event_id = %attempt.event_id, status = attempt.status, %code, "a delivery failed");
    }
    let now = stores.clock.now();
    release_delivery(stores, compute_next_state(delivery, outcome, window.is_accepting(now), &catalog.webhooks, now))
        .await
}

/// Returns the endpoint as updated by `outcome`, or `None` if it is unchanged.
fn apply_outcome(endpoint: &Endpoint, outcome: &AttemptOutcome, policy: &WebhookPolicy) -> Option<Endpoint> {
    match outcome.code {
        None if endpoint.consecutive_failures > 0 => {
            Some(Endpoint { consecutive_failures: 0, failing_since: None, ..endpoint.clone() })
        }
        Some(Code::WebhookDeliveryFailed | Code::WebhookDeliveryThrottled | Code::WebhookDeliveryRejected) => {
            let (failure_count, since) =
                (endpoint.consecutive_failures + 1, endpoint.failing_since.unwrap_or(outcome.started_at));
            let should_disable =
                failure_count >= policy.disable_after && outcome.started_at.since(since) >= policy.disable_window.0;
            let status = if should_disable || outcome.status == Some(StatusCode::GONE) {
                EndpointStatus::Disabled
            } else {
                endpoint.status
            };
            Some(Endpoint {
                consecutive_failures: failure_count,
                failing_since: Some(since),
                status,
                ..endpoint.clone()
            })
        }
        _ => None,
    }
}

/// Releases the lease and schedules any retry. A retry is a new message, so a failing receiver does not fill the
/// dead-letter queue.
pub async fn release_delivery(stores: &Stores, delivery: Delivery) -> Result<()> {
    stores.deliveries.release_delivery(&delivery).await?;
    if delivery.state == DeliveryState::Pending {
        stores.queues.send_at(&delivery.key.to_message(), delivery.next_at).await?;
    }
    Ok(())
}
