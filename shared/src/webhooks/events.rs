//! The sources of deliveries: a job that has ended, a published event, and a replay.

use std::{collections::BTreeSet, sync::LazyLock};

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{json, value::RawValue};

use crate::{
    admission::FairSemaphore,
    model::{Code, EndpointId, EventId, Rejection, RequestError, TenantId, Time, Topic, is_same_json},
    store::{Delivery, DeliveryKey, DeliveryState, Endpoint, Event, JobRow, QueueMessage, Range, ReopenFilter, Stores},
};

/// A fan-out with more writes than this needs a permit from `LARGE_FAN_OUTS`.
const MAX_UNLIMITED_WRITES: usize = 16;
/// Without this limit, large fan-outs would use every AWS connection and delay lease renewals.
static LARGE_FAN_OUTS: LazyLock<FairSemaphore> = LazyLock::new(|| FairSemaphore::new(2));

/// Creates the deliveries of a job that has ended. It is idempotent.
pub async fn publish_job_event(stores: &Stores, row: &JobRow) -> Result<()> {
    if row.tenant.is_operator() {
        return Ok(());
    }
    let (event_id, topic) = (EventId::of_job(&row.job_id), Topic::of_job(row.status));
    let body = json!({"job_id": row.job_id, "status": row.status}).to_string();
    let subscribers = stores.endpoints.list_subscribers(&row.tenant, &topic, row.updated_at).await?;
    let targets = subscribers.into_iter().map(Some).chain(row.webhook_url.as_ref().map(|_| None));
    let deliveries = targets.map(|endpoint_id| {
        let url = row.webhook_url.clone().filter(|_| endpoint_id.is_none());
        let key = DeliveryKey { tenant: row.tenant.clone(), event_id: event_id.clone(), endpoint_id };
        Delivery::new(key, topic.clone(), url, Some(body.clone()), stores.clock.now())
    });
    create_deliveries(stores, &row.tenant, deliveries.collect(), Time::MIN).await
}

/// Stores `event` with a delivery to `only_endpoint` or, without one, to every subscriber. Returns the number of
/// deliveries. It is idempotent for the same `id`, topic and JSON.
pub async fn publish_event(
    stores: &Stores,
    tenant: &TenantId,
    id: &EventId,
    event: Event,
    only_endpoint: Option<&EndpointId>,
) -> Result<usize, RequestError> {
    let stored = stores.deliveries.insert_event(tenant, id, &event).await?;
    let [stored_body, body] = [&stored.body, &event.body].map(|body| serde_json::from_str::<&RawValue>(body).ok());
    if stored.topic != event.topic || !stored_body.zip(body).is_some_and(|(a, b)| is_same_json(a, b)) {
        let detail = "this event_id was used with another topic or payload";
        return Err(Rejection::new(Code::GateIdempotency, detail).at("/event_id").into());
    }
    let targets: Vec<EndpointId> = match only_endpoint {
        Some(endpoint_id) => vec![endpoint_id.clone()],
        None => stores.endpoints.list_subscribers(tenant, &event.topic, stored.created_at).await?,
    };
    let deliveries = targets.iter().map(|endpoint_id| {
        let key = DeliveryKey { tenant: tenant.clone(), event_id: id.clone(), endpoint_id: Some(endpoint_id.clone()) };
        Delivery::new(key, event.topic.clone(), None, None, stores.clock.now())
    });
    create_deliveries(stores, tenant, deliveries.collect(), stored.created_at).await?;
    Ok(targets.len())
}

/// A disabled endpoint gets deliveries too. They end unsent, and can be replayed after it is enabled.
async fn create_deliveries(
    stores: &Stores,
    tenant: &TenantId,
    deliveries: Vec<Delivery>,
    event_created_at: Time,
) -> Result<()> {
    let inserts = deliveries.into_iter().map(|delivery| async move {
        let Some(stored) = stores.deliveries.insert_delivery(&delivery).await?.into_stored() else { return Ok(None) };
        let needs_message = if stored.state != DeliveryState::Pending && stored.next_at < event_created_at {
            let filter = ReopenFilter::EndedBefore(event_created_at);
            stores.deliveries.reopen_delivery(&delivery.key, filter).await?.is_applied()
        } else {
            // A refused insert may be this caller's own, so every unclaimed delivery gets a message.
            stored.attempts == 0 && stored.holder.is_none()
        };
        anyhow::Ok(needs_message.then(|| delivery.key.to_message()))
    });
    write_and_enqueue(stores, tenant, inserts.collect()).await.map(drop)
}

/// Runs `writes`, and sends the messages that they return. Returns the number of messages.
async fn write_and_enqueue(
    stores: &Stores,
    tenant: &TenantId,
    writes: Vec<impl Future<Output = Result<Option<QueueMessage>>>>,
) -> Result<usize> {
    let is_large = writes.len() > MAX_UNLIMITED_WRITES;
    let _permit = if is_large { Some(LARGE_FAN_OUTS.acquire(tenant, 1).await) } else { None };
    let messages: Vec<Option<QueueMessage>> = stream::iter(writes).buffer_unordered(32).try_collect().await?;
    let messages: Vec<QueueMessage> = messages.into_iter().flatten().collect();
    if let Err(error) = stores.queues.send_all(&messages).await {
        tracing::warn!(error = format!("{error:#}"), "could not enqueue deliveries; the sweep will");
    }
    Ok(messages.len())
}

/// Reopens the deliveries of `event_ids` to `endpoint` that match `filter`. Returns their number.
pub async fn replay_events(
    stores: &Stores,
    endpoint: &Endpoint,
    event_ids: Vec<EventId>,
    filter: ReopenFilter,
) -> Result<usize> {
    let reopens = event_ids.into_iter().map(|event_id| async move {
        let endpoint_id = Some(endpoint.endpoint_id.clone());
        let key = DeliveryKey { tenant: endpoint.tenant.clone(), event_id, endpoint_id };
        Ok(stores.deliveries.reopen_delivery(&key, filter).await?.is_applied().then(|| key.to_message()))
    });
    write_and_enqueue(stores, &endpoint.tenant, reopens.collect()).await
}

/// Reopens the undelivered events in one page of the endpoint's attempt log. Returns their number and the next cursor.
pub async fn replay_undelivered(
    stores: &Stores,
    endpoint: &Endpoint,
    range: &Range,
) -> Result<(usize, Option<String>)> {
    let page = stores.attempt_log.list_for_endpoint(endpoint, range).await?;
    let failed = page.items.into_iter().filter(|attempt| attempt.code.is_some());
    let event_ids = Vec::from_iter(failed.map(|attempt| attempt.event_id).collect::<BTreeSet<_>>());
    Ok((replay_events(stores, endpoint, event_ids, ReopenFilter::Undelivered).await?, page.next))
}
