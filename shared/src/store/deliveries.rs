//! Events and their deliveries, in the webhooks table. An event's deliveries share its partition.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    config::ConfigStore,
    dynamodb::{DynamoDb, Item, Query, Table, build_key, compute_expiry, get_string},
    job_indexes::{Waiting, build_due_query, query_overdue_items},
    job_row::build_started_partition,
    queues::QueueMessage,
    write::{Write, Written},
};
use crate::model::{Code, EndpointId, EventId, Queue, Shard, TenantId, Time, Topic, random_hex};

/// An event that the operator published.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Event {
    pub topic: Topic,
    pub body: String,
    pub created_at: Time,
}

/// Identifies a delivery. It is the body of the delivery's SQS message.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct DeliveryKey {
    pub tenant: TenantId,
    pub event_id: EventId,
    /// Absent for the notification to a job's own `webhook_url`.
    pub endpoint_id: Option<EndpointId>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum DeliveryState {
    Pending,
    Delivered,
    /// Every retry failed.
    Exhausted,
    /// An attempt had an outcome that is not retried.
    Refused,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Delivery {
    #[serde(flatten)]
    pub key: DeliveryKey,
    pub topic: Topic,
    /// A job's `webhook_url`.
    pub url: Option<String>,
    /// A job's notification is stored here, and has no event item.
    pub body: Option<String>,
    pub state: DeliveryState,
    pub attempts: u32,
    /// The number of attempts since the last replay, which is the index into the retry schedule.
    #[serde(rename = "tries")]
    pub schedule_index: u32,
    pub code: Option<Code>,
    /// When the receiver first throttled an attempt since the last replay.
    pub throttled_at: Option<Time>,
    /// When it was last throttled while the receiver accepted other deliveries. Its retry period restarts then.
    pub backlogged_at: Option<Time>,
    /// When the wait or the lease ends.
    pub next_at: Time,
    /// The token of the current claim.
    pub holder: Option<String>,
}

/// Which deliveries may be sent again.
#[derive(Debug, Clone, Copy)]
pub enum ReopenFilter {
    Any,
    Undelivered,
    /// A finished delivery of an expired event that had the same id.
    EndedBefore(Time),
}

const RECENT_AGE: Duration = Duration::from_secs(4);
const WEBHOOK_URL_TARGET: &str = "webhook_url";

fn build_event_partition(tenant: &TenantId, event_id: &EventId) -> String {
    format!("event#{tenant}#{event_id}")
}

impl DeliveryKey {
    pub fn to_message(&self) -> QueueMessage {
        QueueMessage::new(Queue::Webhooks, self, Some(&self.tenant))
    }

    fn item_key(&self) -> Item {
        build_key(build_event_partition(&self.tenant, &self.event_id), format!("to#{}", self.target()))
    }

    pub(super) fn target(&self) -> &str {
        self.endpoint_id.as_ref().map_or(WEBHOOK_URL_TARGET, EndpointId::as_str)
    }

    fn due_shard(&self) -> String {
        build_started_partition(Queue::Webhooks, Shard::of(&format!("{}{}", self.event_id, self.target())))
    }

    fn from_item_key(item: &Item) -> Option<Self> {
        let (tenant, event_id) = get_string(item, "pk").strip_prefix("event#")?.split_once('#')?;
        let endpoint_id = get_string(item, "sk").strip_prefix("to#")?.parse().ok();
        Some(Self { tenant: tenant.parse().ok()?, event_id: event_id.parse().ok()?, endpoint_id })
    }
}

impl Delivery {
    pub fn new(key: DeliveryKey, topic: Topic, url: Option<String>, body: Option<String>, now: Time) -> Self {
        let state = DeliveryState::Pending;
        Self {
            key,
            topic,
            url,
            body,
            state,
            attempts: 0,
            schedule_index: 0,
            code: None,
            throttled_at: None,
            backlogged_at: None,
            next_at: now,
            holder: None,
        }
    }

    fn build_leased_update(&self) -> Write {
        Write::update(Table::Webhooks, self.key.item_key()).when("#holder = :held_by").with(":held_by", &self.holder)
    }
}

pub struct DeliveryStore {
    pub(super) db: DynamoDb,
    pub(super) config: Arc<ConfigStore>,
}

impl DeliveryStore {
    /// Returns the stored event, which is the earlier one if `id` was already used.
    pub async fn insert_event(&self, tenant: &TenantId, id: &EventId, event: &Event) -> Result<Event> {
        let write = Write::put(Table::Webhooks, build_key(build_event_partition(tenant, id), "event"), event)
            .set("expires_at", compute_expiry(event.created_at, self.config.get_catalog().await?.retention.events))
            .when("attribute_not_exists(#pk) OR #expires_at <= :now")
            .with(":now", event.created_at.seconds());
        self.db.write_or_get(write).await
    }

    pub async fn get_event(&self, tenant: &TenantId, id: &EventId) -> Result<Option<Event>> {
        self.db.get_record(Table::Webhooks, build_key(build_event_partition(tenant, id), "event")).await
    }

    /// The due time starts one lease after `next_at`, so the first claim does not have to update the index.
    pub async fn insert_delivery(&self, delivery: &Delivery) -> Result<Written<Delivery>> {
        let write = Write::insert(Table::Webhooks, delivery.key.item_key(), delivery);
        let write = write.set("due_shard", delivery.key.due_shard());
        self.db.write_record(write.set("due_key", delivery.next_at + self.db.settings.lease)).await
    }

    pub async fn list_deliveries(&self, tenant: &TenantId, event_id: &EventId) -> Result<Vec<Delivery>> {
        self.db
            .query_records(
                Query::new(Table::Webhooks, "pk", build_event_partition(tenant, event_id)).between("sk", "to#", "to$"),
            )
            .await
    }

    pub async fn list_overdue(&self, before: Time, limit_per_shard: usize) -> Result<Vec<DeliveryKey>> {
        let items = query_overdue_items(&self.db, Table::Webhooks, Queue::Webhooks, before, limit_per_shard).await?;
        Ok(items.iter().filter_map(DeliveryKey::from_item_key).collect())
    }

    /// Returns the deliveries that were created in the last few seconds, oldest first. The index does not show whether
    /// one was claimed since, and it has retries that are due at the same times.
    pub async fn list_recent(&self) -> Result<Vec<Waiting<DeliveryKey>>> {
        let (now, lease) = (self.db.clock.now(), self.db.settings.lease);
        let shards = Shard::all().map(|shard| {
            let query = build_due_query(Table::Webhooks, build_started_partition(Queue::Webhooks, shard));
            self.db.query_items(query.between("due_key", now + lease - RECENT_AGE, now + lease).descending(true), 250)
        });
        let items = futures::future::try_join_all(shards).await?;
        let mut deliveries = Vec::from_iter(items.iter().flatten().filter_map(|item| {
            let (key, due_at) = (DeliveryKey::from_item_key(item)?, get_string(item, "due_key").parse::<Time>().ok()?);
            Some(Waiting { tenant: key.tenant.clone(), created_at: due_at - lease, message: key })
        }));
        deliveries.sort_by_key(|delivery| delivery.created_at);
        Ok(deliveries)
    }

    /// Leases a due delivery. One that was never claimed is always due, so clock skew cannot delay it.
    pub async fn claim_delivery(&self, key: &DeliveryKey, lease_until: Time) -> Result<Written<Delivery>> {
        let holder = random_hex::<6>();
        let write = (Write::update(Table::Webhooks, key.item_key()).set("holder", &holder).set("next_at", lease_until))
            .set("claimed", true)
            .when("#state = :pending AND (attribute_not_exists(#claimed) OR #next_at <= :now)")
            .with(":pending", DeliveryState::Pending)
            .with(":now", self.db.clock.now());
        Ok(self
            .db
            .write_record(write)
            .await?
            .accept_own_write(|stored: &Delivery| stored.holder.as_ref() == Some(&holder)))
    }

    pub async fn renew_lease(&self, delivery: &Delivery, lease_until: Time) -> Result<bool> {
        self.db.try_write(delivery.build_leased_update().set("next_at", lease_until).set("due_key", lease_until)).await
    }

    /// Stores the delivery's state, counts, code and `next_at`, and releases its lease.
    pub async fn release_delivery(&self, delivery: &Delivery) -> Result<()> {
        let write = (delivery.build_leased_update().remove(&["holder"]).set("state", delivery.state))
            .set("attempts", delivery.attempts)
            .set("tries", delivery.schedule_index)
            .set("code", delivery.code)
            .set("throttled_at", delivery.throttled_at)
            .set("backlogged_at", delivery.backlogged_at)
            .set("next_at", delivery.next_at);
        let write = if delivery.state == DeliveryState::Pending {
            write.set("due_key", delivery.next_at)
        } else {
            let expires_at = compute_expiry(self.db.clock.now(), self.config.get_catalog().await?.retention.events);
            write.remove(&["due_shard", "due_key"]).set("expires_at", expires_at)
        };
        self.db.try_write(write).await.map(drop)
    }

    /// Makes a delivery due now, and restarts its retry schedule. Refused while it is being sent.
    pub async fn reopen_delivery(&self, key: &DeliveryKey, filter: ReopenFilter) -> Result<Written<Delivery>> {
        let now = self.db.clock.now();
        let is_unclaimed = "attribute_exists(#pk) AND attribute_not_exists(#holder)";
        let is_replayable = format!("{is_unclaimed} AND (attribute_not_exists(#expires_at) OR #expires_at > :seconds)");
        let write =
            (Write::update(Table::Webhooks, key.item_key()).set("state", DeliveryState::Pending).set("tries", 0))
                .set("next_at", now)
                .set("due_key", now)
                .set("due_shard", key.due_shard())
                .remove(&["expires_at", "claimed", "throttled_at", "backlogged_at"]);
        self.db
            .write_record(match filter {
                ReopenFilter::Any => write.when(is_replayable).with(":seconds", now.seconds()),
                ReopenFilter::Undelivered => (write.when(format!("{is_replayable} AND #state <> :delivered")))
                    .with(":seconds", now.seconds())
                    .with(":delivered", DeliveryState::Delivered),
                ReopenFilter::EndedBefore(time) => {
                    write.when(format!("{is_unclaimed} AND #next_at < :before")).with(":before", time)
                }
            })
            .await
    }
}
