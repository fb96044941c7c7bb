//! The loop of one invocation: it claims and runs work from the event, from the queue and from the `due` index.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use anyhow::Result;
use futures::{FutureExt, future::OptionFuture};
use serde_json::Value;
use tokio::{task::JoinSet, time::Instant};

use super::{
    Invocation, QueueHandler,
    fair_scheduler::{FairScheduler, FreeSlot},
};
use crate::{
    admission::ContainerLoad,
    model::{TenantId, Time},
    platform::telemetry,
    store::ReceivedMessage,
};

/// How often the loop checks what no task reports: the time, and the handler's capacity.
const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// A draining invocation claims no work while its work keeps finishing. If nothing finishes for this long, a long
/// call is holding it open, and it claims work again so that short jobs do not wait.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);
/// How often processed messages are deleted and metrics are written.
const FLUSH_INTERVAL: Duration = Duration::from_secs(5);

/// Where a message came from, which determines how it is acknowledged.
enum MessageSource {
    Event {
        message_id: String,
    },
    Queue {
        receipt: String,
    },
    /// The scheduler has already counted the work against `counted_tenant`.
    Index {
        counted_tenant: Option<TenantId>,
        is_reserve: bool,
    },
}

impl MessageSource {
    fn is_reserve(&self) -> bool {
        matches!(self, Self::Index { is_reserve: true, .. })
    }
}

enum TaskResult<H: QueueHandler> {
    Claimed(MessageSource, Result<Option<H::Claimed>>),
    Finished { tenant: TenantId, is_reserve: bool },
    Received(Result<Vec<ReceivedMessage>>),
    Deleted,
}

pub(super) struct ReceiveLoop<'a, H: QueueHandler> {
    handler: &'a Arc<H>,
    scheduler: &'a mut FairScheduler<H::Message>,
    invocation: Invocation,
    messages: VecDeque<(H::Message, MessageSource)>,
    tasks: JoinSet<TaskResult<H>>,
    /// The number of items that are being claimed or run.
    in_flight_count: usize,
    /// The part of `in_flight_count` that uses the reserve.
    reserve_count: usize,
    /// The last receive returned a message.
    is_queue_flowing: bool,
    /// No work is claimed before this.
    draining_until: Time,
    is_receiving: bool,
    next_receive_at: Instant,
    undeleted_receipts: Vec<String>,
    failed_message_ids: Vec<String>,
}

impl<'a, H: QueueHandler> ReceiveLoop<'a, H> {
    pub fn new(handler: &'a Arc<H>, scheduler: &'a mut FairScheduler<H::Message>, invocation: Invocation) -> Self {
        Self {
            handler,
            scheduler,
            invocation,
            messages: VecDeque::new(),
            tasks: JoinSet::new(),
            in_flight_count: 0,
            reserve_count: 0,
            is_queue_flowing: true,
            draining_until: Time::MIN,
            is_receiving: false,
            next_receive_at: Instant::now(),
            undeleted_receipts: Vec::new(),
            failed_message_ids: Vec::new(),
        }
    }

    /// Runs until idle. Returns the message ids of the event's `records` that were not processed.
    pub async fn run(mut self, records: Vec<Value>) -> Vec<String> {
        for record in records {
            let get_field = |name: &str| record[name].as_str().unwrap_or_default();
            self.add_message(get_field("body"), MessageSource::Event { message_id: get_field("messageId").to_owned() });
        }
        let clock = &self.handler.stores().clock;
        let mut flushed_at = clock.now();
        self.scheduler.reset_running_counts();
        loop {
            if self.invocation.take_drain_request() {
                self.draining_until = clock.now() + DRAIN_TIMEOUT;
            }
            if (self.draining_until..self.invocation.claim_until).contains(&clock.now()) {
                self.scan_due_index().await;
                self.start_claims();
            }
            let is_idle = self.in_flight_count == 0 && !self.is_receiving;
            let is_flush_due = clock.now().since(flushed_at) > FLUSH_INTERVAL;
            if is_flush_due {
                flushed_at = clock.now();
                telemetry::flush_metrics(flushed_at);
            }
            let receipt_count = self.undeleted_receipts.len();
            if receipt_count >= 10 || (receipt_count > 0 && (is_idle || is_flush_due)) {
                self.start_deleting();
            }
            match tokio::time::timeout(POLL_INTERVAL, self.tasks.join_next()).await {
                Ok(Some(Ok(result))) => self.handle_result(result),
                Ok(Some(Err(panic))) => {
                    telemetry::report_error("finish a task", &panic.into());
                    self.in_flight_count = self.in_flight_count.saturating_sub(1);
                    self.reserve_count = self.reserve_count.min(self.in_flight_count);
                }
                Ok(None) => break,
                Err(_) => {}
            }
        }
        while let Some((_, source)) = self.messages.pop_front() {
            self.leave_in_queue(source);
        }
        self.failed_message_ids
    }

    fn add_message(&mut self, body: &str, source: MessageSource) {
        match serde_json::from_str(body) {
            Ok(message) => self.messages.push_back((message, source)),
            Err(error) => {
                telemetry::report_error("parse an SQS message", &error.into());
                self.leave_in_queue(source);
            }
        }
    }

    /// The message is delivered again, or moves to the dead-letter queue.
    fn leave_in_queue(&mut self, source: MessageSource) {
        // An empty identifier would make Lambda fail the whole batch.
        if let MessageSource::Event { message_id } = source
            && !message_id.is_empty()
        {
            self.failed_message_ids.push(message_id);
        }
    }

    async fn scan_due_index(&mut self) {
        let (handler, clock, scheduler) = (self.handler, &self.handler.stores().clock, &mut *self.scheduler);
        if handler.get_load() != ContainerLoad::Isolating && scheduler.is_scan_due(clock.now()) {
            // Work that became due within the last second still has a message in transit.
            let list_overdue =
                || handler.list_overdue(clock.now() - Duration::from_secs(1), (handler.capacity() / 8).max(4));
            let overdue = OptionFuture::from(scheduler.is_overdue_scan_due(clock.now()).then(list_overdue));
            let waiting = handler.scan_waiting(&mut scheduler.cursor, scheduler.has_been_full);
            let (started, waiting) = futures::try_join!(overdue.map(Option::transpose), waiting)
                .inspect_err(|error| telemetry::report_error("read the due index", error))
                .unwrap_or_default();
            scheduler.record_scan(started, waiting, clock.now());
        }
    }

    fn count_free_slots(&self) -> usize {
        self.handler.capacity().saturating_sub(self.in_flight_count - self.reserve_count)
    }

    fn pick_message(&mut self, load: ContainerLoad) -> Option<(H::Message, MessageSource)> {
        let has_free_slot = self.count_free_slots() > 0;
        let has_queue_message = !self.messages.is_empty() || (self.is_queue_flowing && self.in_flight_count > 0);
        let slot = match load {
            ContainerLoad::Normal if has_free_slot => Some(FreeSlot::General { has_queue_message }),
            ContainerLoad::Isolating => None,
            _ => Some(FreeSlot::Reserve { used_count: self.reserve_count }),
        };
        let is_reserve = matches!(slot, Some(FreeSlot::Reserve { .. }));
        let from_index = slot.and_then(|slot| self.scheduler.pick_next(slot));
        let from_index =
            from_index.map(|(message, counted_tenant)| (message, MessageSource::Index { counted_tenant, is_reserve }));
        // No other container can receive these messages, so they are claimed under any load.
        from_index.or_else(|| self.messages.pop_front_if(|_| has_free_slot))
    }

    fn start_claims(&mut self) {
        let load = self.handler.get_load();
        while let Some((message, source)) = self.pick_message(load) {
            self.in_flight_count += 1;
            self.reserve_count += usize::from(source.is_reserve());
            let handler = self.handler.clone();
            self.tasks.spawn(async move { TaskResult::Claimed(source, handler.claim_work(&message).await) });
        }
        let free_slots = self.count_free_slots();
        if free_slots == 0 || load != ContainerLoad::Normal {
            self.scheduler.has_been_full = true;
        } else if self.in_flight_count > 0 && !self.is_receiving && self.next_receive_at <= Instant::now() {
            self.is_receiving = true;
            let handler = self.handler.clone();
            self.tasks.spawn(async move {
                let (stores, queue) = (handler.stores(), handler.queue());
                TaskResult::Received(
                    stores.queues.receive_messages(queue, free_slots, stores.settings.receive_wait).await,
                )
            });
        }
    }

    fn handle_result(&mut self, result: TaskResult<H>) {
        match result {
            TaskResult::Claimed(source, Err(error)) => {
                telemetry::report_error("claim work", &error);
                self.cancel_claim(&source);
                self.leave_in_queue(source);
            }
            TaskResult::Claimed(source, Ok(claimed)) => {
                match claimed {
                    Some(claimed) => self.start_work(claimed, &source),
                    None => self.cancel_claim(&source),
                }
                // The row now records the lease, so the message is no longer needed.
                if let MessageSource::Queue { receipt } = source {
                    self.undeleted_receipts.push(receipt);
                }
            }
            TaskResult::Finished { tenant, is_reserve } => {
                self.release_slot(is_reserve);
                self.scheduler.record_finish(&tenant);
                let now = self.handler.stores().clock.now();
                if now < self.draining_until {
                    self.draining_until = now + DRAIN_TIMEOUT;
                }
            }
            TaskResult::Received(received) => {
                let is_short_poll = self.handler.stores().settings.receive_wait.is_zero();
                let delay = match &received {
                    Err(_) => Duration::from_secs(1),
                    Ok(messages) if messages.is_empty() && is_short_poll => POLL_INTERVAL,
                    Ok(_) => Duration::ZERO,
                };
                (self.is_receiving, self.next_receive_at) = (false, Instant::now() + delay);
                let received = received.inspect_err(|error| telemetry::report_error("receive SQS messages", error));
                self.is_queue_flowing = received.as_ref().is_ok_and(|messages| !messages.is_empty());
                for ReceivedMessage { body, receipt } in received.unwrap_or_default() {
                    self.add_message(&body, MessageSource::Queue { receipt });
                }
            }
            TaskResult::Deleted => {}
        }
    }

    fn release_slot(&mut self, is_reserve: bool) {
        self.in_flight_count -= 1;
        self.reserve_count = self.reserve_count.saturating_sub(is_reserve.into()).min(self.in_flight_count);
    }

    fn cancel_claim(&mut self, source: &MessageSource) {
        self.release_slot(source.is_reserve());
        if let MessageSource::Index { counted_tenant: Some(tenant), .. } = source {
            self.scheduler.record_finish(tenant);
        }
    }

    fn start_work(&mut self, claimed: H::Claimed, source: &MessageSource) {
        let (handler, invocation) = (self.handler.clone(), self.invocation.clone());
        let is_reserve = source.is_reserve();
        let (tenant, created_at) = H::get_origin(&claimed);
        if !matches!(source, MessageSource::Index { counted_tenant: Some(_), .. }) {
            self.scheduler.record_start(&tenant);
        }
        if !matches!(source, MessageSource::Index { .. }) {
            self.scheduler.record_queue_head(&tenant, created_at, handler.stores().clock.now());
        }
        self.tasks.spawn(async move {
            if let Err(error) = handler.run_work(claimed, invocation).await {
                telemetry::report_error("finish work; it is retried when its lease expires", &error);
            }
            TaskResult::Finished { tenant, is_reserve }
        });
    }

    fn start_deleting(&mut self) {
        let (handler, receipts) = (self.handler.clone(), std::mem::take(&mut self.undeleted_receipts));
        self.tasks.spawn(async move {
            if let Err(error) = handler.stores().queues.delete_messages(handler.queue(), receipts).await {
                tracing::warn!(error = format!("{error:#}"), "could not delete SQS messages; they will be redelivered");
            }
            TaskResult::Deleted
        });
    }
}
