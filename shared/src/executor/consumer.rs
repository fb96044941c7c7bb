//! The entry point of a function that SQS invokes.

use std::{convert::Infallible, sync::Arc};

use anyhow::Result;
use lambda_runtime::LambdaEvent;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio_util::sync::CancellationToken;

use super::{Invocation, QueueHandler, fair_scheduler::FairScheduler, receive_loop::ReceiveLoop};
use crate::{model::Time, platform::telemetry};

#[derive(Debug, Serialize, Deserialize)]
pub struct SqsEvent {
    /// Untyped, so one malformed record cannot fail the others.
    #[serde(rename = "Records")]
    pub records: Vec<Value>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct BatchResponse {
    pub batch_item_failures: Vec<BatchItemFailure>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct BatchItemFailure {
    pub item_identifier: String,
}

/// Consumes one queue for the lifetime of a container.
pub struct Consumer<H: QueueHandler> {
    handler: Arc<H>,
    scheduler: tokio::sync::Mutex<FairScheduler<H::Message>>,
}

impl<H: QueueHandler> Consumer<H> {
    pub fn new(handler: H) -> Self {
        Self {
            scheduler: FairScheduler::new(handler.capacity(), handler.stores().clock.now()).into(),
            handler: Arc::new(handler),
        }
    }

    /// Processes `event`, receives more messages while there is capacity and time, and returns when idle.
    pub async fn handle_event(&self, event: SqsEvent, deadline: Time) -> BatchResponse {
        let (stores, shutdown) = (self.handler.stores(), CancellationToken::new());
        let now = stores.clock.now();
        let invocation = Invocation::new(now, deadline.min(now + stores.settings.invocation_limit));
        let processing = async {
            let _shutdown_on_return = shutdown.drop_guard_ref();
            ReceiveLoop::new(&self.handler, &mut *self.scheduler.lock().await, invocation).run(event.records).await
        };
        let (failed_ids, ()) = tokio::join!(processing, self.handler.run_background(shutdown.clone()));
        telemetry::flush_metrics(stores.clock.now());
        let failures = failed_ids.into_iter().map(|item_identifier| BatchItemFailure { item_identifier });
        BatchResponse { batch_item_failures: failures.collect() }
    }

    /// Serves Lambda's runtime API until the container is shut down.
    pub async fn serve(&self) -> Result<()> {
        let service = lambda_runtime::service_fn(async |event: LambdaEvent<SqsEvent>| {
            let deadline = Time::from_millis(event.context.deadline as i64);
            Ok::<_, Infallible>(self.handle_event(event.payload, deadline).await)
        });
        lambda_runtime::run(service).await.map_err(|error| anyhow::anyhow!(error))
    }
}
