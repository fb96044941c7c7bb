//! SQS, in memory, with corrections where the emulator differs from AWS.

use std::{sync::Arc, time::Duration};

use anyhow::{Result, ensure};
use axum::{
    Router,
    body::Body,
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use http::{HeaderMap, HeaderValue, StatusCode};
use jobspine::{model::random_hex, platform::Clock};
use rustack_sqs_core::{config::SqsConfig, handler::RustackSqsHandler, provider::RustackSqs};
use rustack_sqs_http::{dispatch::SqsHandler, response::error_to_response, router::resolve_operation};
use serde_json::{Value, json};

use super::{ACCOUNT, REGION};

const TARGET: &str = "x-amz-target";

pub async fn build_router(port: u16, queues: Vec<Value>, clock: Clock) -> Result<Router> {
    let (default_region, account_id, host) = (REGION.into(), ACCOUNT.into(), "127.0.0.1".into());
    let config = SqsConfig { skip_signature_validation: true, default_region, account_id, host, port };
    let handler = Arc::new(RustackSqsHandler::new(Arc::new(RustackSqs::new(config))));
    for queue in queues {
        let headers = HeaderMap::from_iter([(TARGET.try_into()?, HeaderValue::from_static("AmazonSQS.CreateQueue"))]);
        ensure!(
            forward_request(&handler, &headers, &queue).await.status().is_success(),
            "cannot create {}",
            queue["QueueName"]
        );
    }
    Ok(Router::new()
        .fallback(async move |headers: HeaderMap, body: Bytes| handle_request(handler, clock, headers, &body).await))
}

async fn forward_request(handler: &RustackSqsHandler, headers: &HeaderMap, request: &Value) -> Response {
    let handled = async { handler.handle_operation(resolve_operation(headers)?, request.to_string().into()).await };
    handled.await.unwrap_or_else(|error| error_to_response(&error, "local")).map(Body::new)
}

async fn handle_request(handler: Arc<RustackSqsHandler>, clock: Clock, headers: HeaderMap, body: &[u8]) -> Response {
    let Ok(mut request @ Value::Object(_)) = serde_json::from_slice(body) else {
        return StatusCode::BAD_REQUEST.into_response();
    };
    // AWS accepts a message group on a standard queue, for fairness; the emulator rejects it.
    if !request["QueueUrl"].as_str().is_some_and(|url| url.ends_with(".fifo")) {
        let remove_group =
            |message: &mut Value| drop(message.as_object_mut().and_then(|it| it.remove("MessageGroupId")));
        request.get_mut("Entries").and_then(Value::as_array_mut).into_iter().flatten().for_each(remove_group);
        remove_group(&mut request);
    }
    let messages = request["Entries"].as_array().into_iter().flatten().chain([&request]);
    if messages.filter_map(|message| message["DelaySeconds"].as_u64()).any(|seconds| seconds > 900) {
        let error =
            json!({"__type": "com.amazonaws.sqs#InvalidParameterValue", "message": "DelaySeconds must be 0 to 900"});
        return (StatusCode::BAD_REQUEST, error.to_string()).into_response();
    }
    // The delay is applied here, so it follows the test clock.
    match request["DelaySeconds"].as_u64().filter(|seconds| *seconds > 0) {
        Some(seconds) => {
            request["DelaySeconds"] = 0.into();
            let due_at = clock.now() + Duration::from_secs(seconds);
            tokio::spawn(async move {
                clock.sleep_until(due_at).await;
                forward_request(&handler, &headers, &request).await;
            });
            json!({"MessageId": random_hex::<16>()}).to_string().into_response()
        }
        None => forward_request(&handler, &headers, &request).await,
    }
}
