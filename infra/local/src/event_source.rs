//! Emulates a Lambda event source mapping from SQS.

use std::time::Duration;

use anyhow::Result;
use jobspine::{
    executor::{Consumer, QueueHandler, SqsEvent},
    model::Queue,
    store::Stores,
};
use serde_json::json;

/// Lambda's longest timeout that the template uses.
const TIMEOUT: Duration = Duration::from_secs(900);
const POLL_WAIT: Duration = Duration::from_secs(5);

/// Receives one batch, invokes the function, and deletes what it did not report as failed.
/// False if there was nothing to receive within `wait`.
pub async fn invoke_once<H: QueueHandler>(
    stores: &Stores,
    queue: Queue,
    function: &Consumer<H>,
    wait: Duration,
) -> Result<bool> {
    let request = stores.clients.sqs.receive_message().queue_url(stores.settings.build_queue_url(queue));
    let request = request.max_number_of_messages(10).wait_time_seconds(wait.as_secs() as i32);
    let mut messages = Box::pin(request.send()).await?.messages.unwrap_or_default();
    if messages.is_empty() {
        return Ok(false);
    }
    let records = messages.iter().map(|it| json!({"messageId": it.message_id, "receiptHandle": it.receipt_handle, "body": it.body, "eventSource": "aws:sqs"}));
    let failures = function
        .handle_event(SqsEvent { records: records.collect() }, stores.clock.now() + TIMEOUT)
        .await
        .batch_item_failures;
    messages.retain(|message| {
        failures.iter().all(|failure| Some(failure.item_identifier.as_str()) != message.message_id())
    });
    stores
        .queues
        .delete_messages(queue, messages.into_iter().filter_map(|message| message.receipt_handle).collect())
        .await?;
    Ok(true)
}

/// Polls `queue` and invokes one container, until it is dropped.
pub async fn poll_queue<H: QueueHandler>(stores: std::sync::Arc<Stores>, queue: Queue, function: Consumer<H>) {
    loop {
        match tokio::time::timeout(POLL_WAIT + TIMEOUT, invoke_once(&stores, queue, &function, POLL_WAIT)).await {
            Ok(Ok(_)) => {}
            Ok(Err(error)) => {
                tracing::warn!(error = format!("{error:#}"), "could not poll the {queue} queue");
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
            Err(_) => tracing::error!("an invocation for the {queue} queue timed out, and was ended as on Lambda"),
        }
    }
}
