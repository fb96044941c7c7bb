//! The stack's current health.

use axum::{Json, extract::State};
use jobspine::{
    api::{ApiResult, Operation},
    model::{Queue, Resource, ResourceWait, Time},
    store::{ModelHealth, Stores},
};
use schemars::JsonSchema;
use serde::Serialize;

use crate::{AdminRoutes, AdminState};

/// Counting jobs reads the index, so the count is capped for each shard.
const MAX_COUNT_PER_SHARD: usize = 500;
const MAX_WAITS: usize = 200;
const MIN_REPORTED_WAIT: std::time::Duration = std::time::Duration::from_secs(1);

pub fn add_routes(api: AdminRoutes) -> AdminRoutes {
    api.with(
        get_overview,
        Operation::new("GET /admin/v1/overview", "get_overview", "Backlog, waits, dead letters and outages")
            .response::<Overview>(200),
    )
}

#[derive(Serialize, JsonSchema)]
struct Overview {
    now: Time,
    environment: String,
    queues: Vec<QueueHealth>,
    /// The models that are down.
    outages: Vec<ModelHealth>,
    /// Who is waiting for what, oldest first. The counts of unclaimed jobs are lower bounds.
    waits: Vec<ResourceWait>,
    last_sweep_at: Option<Time>,
}

#[derive(Default, Serialize, JsonSchema)]
struct QueueHealth {
    queue: String,
    #[serde(rename = "tickets")]
    message_count: usize,
    dead_letters: usize,
    /// Jobs that are accepted or queued. Not counted for webhooks.
    waiting: usize,
    running: usize,
    /// The two counts are lower bounds.
    capped: bool,
    oldest_waiting_at: Option<Time>,
}

async fn get_queue_health(stores: &Stores, queue: Queue) -> anyhow::Result<(QueueHealth, Vec<ResourceWait>)> {
    let (message_count, dead_letters) =
        futures::try_join!(stores.queues.count_messages(queue), stores.queues.count_dead_letters(queue))?;
    let mut health = QueueHealth { queue: queue.to_string(), message_count, dead_letters, ..QueueHealth::default() };
    let mut waits = Vec::new();
    if queue != Queue::Webhooks {
        let (counts, oldest) =
            futures::try_join!(stores.jobs.count_due(queue, MAX_COUNT_PER_SHARD), stores.jobs.list_waiting(queue, 20))?;
        (health.waiting, health.running, health.capped) = (counts.waiting, counts.started, counts.is_capped);
        health.oldest_waiting_at = oldest.first().map(|job| job.created_at);
        let late = oldest.into_iter().filter(|job| stores.clock.now().since(job.created_at) >= MIN_REPORTED_WAIT);
        waits.extend(late.map(|job| {
            let (resource, target) = (Resource::JobSlot, Some(queue.to_string()));
            ResourceWait { resource, target, tenant: job.tenant, count: 1, since: job.created_at }
        }));
    }
    Ok((health, waits))
}

/// Adds up the waits of one tenant for one resource.
fn merge_waits(mut waits: Vec<ResourceWait>) -> Vec<ResourceWait> {
    waits.sort_by_cached_key(|wait| (wait.resource, wait.target.clone(), wait.tenant.clone(), wait.since));
    waits.dedup_by(|next, kept| {
        let is_same = (next.resource, &next.target, &next.tenant) == (kept.resource, &kept.target, &kept.tenant);
        kept.count += if is_same { next.count } else { 0 };
        is_same
    });
    waits.sort_by_key(|wait| wait.since);
    waits.truncate(MAX_WAITS);
    waits
}

async fn get_overview(State(admin): AdminState) -> ApiResult<Json<Overview>> {
    let stores = &*admin.stores;
    let queues = futures::future::try_join_all(Queue::ALL.map(|queue| get_queue_health(stores, queue)));
    let (queues, outages, reported_waits, last_sweep_at) = futures::try_join!(
        queues,
        stores.model_health.list_outages(),
        stores.coordination.list_waits(),
        stores.schedules.get_last_sweep_time()
    )?;
    let (queues, queue_waits): (_, Vec<_>) = queues.into_iter().unzip();
    Ok(Json(Overview {
        now: stores.clock.now(),
        environment: stores.settings.environment.clone(),
        queues,
        outages,
        waits: merge_waits([queue_waits.concat(), reported_waits].concat()),
        last_sweep_at,
    }))
}
