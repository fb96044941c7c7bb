//! Re-enqueues work after a lost message, an expired lease or a long sleep.

use std::time::Duration;

use anyhow::Result;
use jobspine::{
    model::Queue,
    platform::telemetry::{self, Metric},
    store::{DeliveryKey, QueueMessage, Stores},
};

/// A deeper queue is not swept: with a backlog all work appears overdue, and more messages would only increase it. Such
/// a queue has active containers, which read the due index themselves.
const MAX_QUEUE_DEPTH: usize = 10;
const MAX_ITEMS_PER_SHARD: usize = 500;
const MAX_MESSAGES_PER_TICK: usize = 4000;
/// Work that became due within this period probably has a message in flight.
const GRACE_PERIOD: Duration = Duration::from_secs(1);

pub async fn sweep_queue(stores: &Stores, queue: Queue) -> Result<()> {
    if stores.queues.count_messages(queue).await? > MAX_QUEUE_DEPTH {
        return Ok(());
    }
    let now = stores.clock.now();
    let messages: Vec<QueueMessage> = if queue == Queue::Webhooks {
        stores
            .deliveries
            .list_overdue(now - GRACE_PERIOD, MAX_ITEMS_PER_SHARD)
            .await?
            .iter()
            .map(DeliveryKey::to_message)
            .collect()
    } else {
        let (started, waiting) = futures::try_join!(
            stores.jobs.list_overdue(queue, now - GRACE_PERIOD, MAX_ITEMS_PER_SHARD),
            stores.jobs.list_waiting(queue, MAX_ITEMS_PER_SHARD)
        )?;
        let lost = waiting.iter().filter(|job| job.created_at + stores.settings.lease <= now);
        let started = started.iter().map(|message_body| QueueMessage::new(queue, message_body, None));
        started
            .chain(lost.map(|job| QueueMessage::new(queue, &job.message, Some(&job.tenant))))
            .take(MAX_MESSAGES_PER_TICK)
            .collect()
    };
    telemetry::increment_metric(Metric::MessagesResent, messages.len());
    stores.queues.send_all(&messages).await
}
