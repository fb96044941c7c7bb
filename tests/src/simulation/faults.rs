use serde_json::json;

use crate::{AwsCall, FaultAction, Latch};

/// A safeguard that is disabled below the SDK, to prove that the simulation detects the resulting violation.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum InjectedBug {
    None,
    NoEpochCheck,
    NoIntent,
    NoSweep,
}

/// Returns the fault hook for one process. `seed` determines its sequence of faults.
pub fn create_hook(
    seed: u64,
    has_faults: bool,
    injected_bug: InjectedBug,
    latch: Latch,
) -> impl FnMut(&AwsCall) -> FaultAction + Send {
    let (mut rng, mut pause_latch) = (fastrand::Rng::with_seed(seed), Some(latch));
    move |call| {
        let condition = call.body["ConditionExpression"].as_str().unwrap_or_default();
        match injected_bug {
            InjectedBug::NoIntent if call.is_attempt_put("open") => return FaultAction::Respond(200, json!({})),
            InjectedBug::NoEpochCheck if condition.contains("#epoch = :epoch") => {
                let mut body = call.body.clone();
                body["ConditionExpression"] = condition.replace("#epoch = :epoch", "#epoch >= :epoch").into();
                return FaultAction::ReplaceBody(body);
            }
            _ => {}
        }
        let (is_write, is_message_send) = (call.is_write(), call.name.starts_with("SendMessage "));
        let is_item_write = is_write && call.body["TableName"].is_string();
        match rng.u16(..1000) {
            _ if !has_faults => FaultAction::Forward,
            0..6 if is_write => FaultAction::CrashBefore,
            6..12 if is_write => FaultAction::CrashAfter,
            12..20 if is_write => pause_latch.take().map_or(FaultAction::Forward, FaultAction::Pause),
            20..45 if is_write => FaultAction::DropResponse,
            45..47 if call.body["TableName"].is_string() => {
                FaultAction::respond_with_error("ProvisionedThroughputExceededException")
            }
            // The SDK does not retry this error, so the handler receives a store error.
            47..52 if call.body["TableName"].is_string() => FaultAction::respond_with_error("AccessDeniedException"),
            52..80 if is_item_write => FaultAction::respond_with_error("TransactionConflictException"),
            52..250 if call.name == "TransactWriteItems" => FaultAction::Respond(
                400,
                json!({"__type": "TransactionCanceledException", "CancellationReasons": [{"Code": "TransactionConflict"}]}),
            ),
            52..150 if call.body["IndexName"] == "due" => FaultAction::Respond(200, json!({"Items": [], "Count": 0})),
            80..160 if is_message_send => FaultAction::Respond(200, json!({"MessageId": "dropped"})),
            160..240 if is_message_send => FaultAction::Duplicate,
            240..300 if is_message_send => {
                let mut body = call.body.clone();
                body["DelaySeconds"] = rng.u16(1..=300).into();
                FaultAction::ReplaceBody(body)
            }
            _ => FaultAction::Forward,
        }
    }
}
