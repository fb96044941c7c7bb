//! SQS. A message only says that a row may be due, so it can be lost, delayed or duplicated.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use aws_sdk_sqs::types::{DeleteMessageBatchRequestEntry, QueueAttributeName, SendMessageBatchRequestEntry};
use futures::{StreamExt, TryStreamExt, stream};
use serde::Serialize;

use crate::{
    model::{Queue, TenantId, Time},
    platform::{Clients, Clock, Settings},
};

const MAX_DELAY: Duration = Duration::from_secs(900);

#[derive(Debug, Clone)]
pub struct QueueMessage {
    queue: Queue,
    body: String,
    /// The tenant, for SQS fair queues.
    group: Option<String>,
}

impl QueueMessage {
    pub fn new(queue: Queue, body: &impl Serialize, tenant: Option<&TenantId>) -> Self {
        Self {
            queue,
            body: serde_json::to_string(body).expect("a message body has only strings"),
            group: tenant.map(TenantId::to_string),
        }
    }
}

pub struct ReceivedMessage {
    pub body: String,
    pub receipt: String,
}

pub struct QueueClient {
    pub(super) clients: Arc<Clients>,
    pub(super) settings: Arc<Settings>,
    pub(super) clock: Clock,
}

impl QueueClient {
    /// Sends `message` to arrive at `time`. Beyond the maximum delay nothing is sent, and the sweep finds the row.
    pub async fn send_at(&self, message: &QueueMessage, time: Time) -> Result<()> {
        // SQS measures the delay on its own clock, and a claim fails if the message arrives early.
        let delay = time.since(self.clock.now());
        let delay = if delay.is_zero() { delay } else { delay + Duration::from_millis(50) };
        if delay <= MAX_DELAY {
            let request = (self.clients.sqs.send_message().queue_url(self.settings.build_queue_url(message.queue)))
                .message_body(&message.body)
                .set_message_group_id(message.group.clone())
                .set_delay_seconds(Some(delay.as_millis().div_ceil(1000) as i32).filter(|seconds| *seconds > 0));
            Box::pin(request.send()).await.context("sending a message")?;
        }
        Ok(())
    }

    /// Sends `messages`, which must all be for one queue.
    pub async fn send_all(&self, messages: &[QueueMessage]) -> Result<()> {
        let batches: Vec<_> = messages.chunks(10).map(|batch| self.send_batch(batch)).collect();
        stream::iter(batches).buffer_unordered(8).try_collect().await
    }

    async fn send_batch(&self, messages: &[QueueMessage]) -> Result<()> {
        let mut request =
            self.clients.sqs.send_message_batch().queue_url(self.settings.build_queue_url(messages[0].queue));
        for (id, message) in messages.iter().enumerate() {
            let entry = SendMessageBatchRequestEntry::builder().id(id.to_string()).message_body(&message.body);
            request = request.entries(entry.set_message_group_id(message.group.clone()).build()?);
        }
        let failed = Box::pin(request.send()).await.context("sending messages")?.failed;
        ensure!(failed.is_empty(), "SQS rejected {} messages: {}", failed.len(), failed[0].code);
        Ok(())
    }

    pub async fn receive_messages(
        &self,
        queue: Queue,
        max_count: usize,
        wait: Duration,
    ) -> Result<Vec<ReceivedMessage>> {
        let request = (self.clients.sqs.receive_message().queue_url(self.settings.build_queue_url(queue)))
            .max_number_of_messages(max_count.min(10) as i32)
            .wait_time_seconds(wait.as_secs() as i32)
            .visibility_timeout(60);
        let messages = Box::pin(request.send()).await.context("receiving messages")?.messages.into_iter().flatten();
        Ok(messages.filter_map(|it| Some(ReceivedMessage { body: it.body?, receipt: it.receipt_handle? })).collect())
    }

    /// A message whose deletion fails is delivered again, which is harmless.
    pub async fn delete_messages(&self, queue: Queue, receipts: Vec<String>) -> Result<()> {
        for batch in receipts.chunks(10) {
            let mut request = self.clients.sqs.delete_message_batch().queue_url(self.settings.build_queue_url(queue));
            for (id, receipt) in batch.iter().enumerate() {
                let entry = DeleteMessageBatchRequestEntry::builder().id(id.to_string()).receipt_handle(receipt);
                request = request.entries(entry.build()?);
            }
            Box::pin(request.send()).await.context("deleting messages")?;
        }
        Ok(())
    }

    pub async fn count_messages(&self, queue: Queue) -> Result<usize> {
        self.get_depth(self.settings.build_queue_url(queue)).await
    }

    pub async fn count_dead_letters(&self, queue: Queue) -> Result<usize> {
        self.get_depth(format!("{}-dead", self.settings.build_queue_url(queue))).await
    }

    async fn get_depth(&self, url: String) -> Result<usize> {
        let name = QueueAttributeName::ApproximateNumberOfMessages;
        let request = self.clients.sqs.get_queue_attributes().queue_url(url).attribute_names(name.clone());
        let attributes = Box::pin(request.send()).await.context("reading a queue's depth")?.attributes;
        Ok(attributes
            .and_then(|mut all| all.remove(&name))
            .context("SQS returned no ApproximateNumberOfMessages")?
            .parse()?)
    }
}
