//! Emulates API Gateway: converts an HTTP request to a Lambda event, and the function's output to a response.

use std::time::Duration;

use anyhow::{Result, anyhow};
use axum::{
    Router,
    body::Body,
    extract::Request,
    response::{IntoResponse, Response},
};
use base64::{Engine, prelude::BASE64_STANDARD as BASE64};
use futures::StreamExt;
use http::{StatusCode, header};
use jobspine::model::limits;
use lambda_http::{Adapter, Context, LambdaEvent, request::LambdaRequest};
use serde_json::{Map, Value, json};
use tower::Service;

/// As in the template, for the gate and the admin function.
const TIMEOUT: Duration = Duration::from_secs(29);
/// Lambda's limit on an invocation's event, and on its output.
const MAX_PAYLOAD_BYTES: usize = 6 << 20;

/// Serves both APIs until it is dropped.
pub async fn serve(listener: tokio::net::TcpListener, gate: Router, admin: Router) {
    let router = Router::new().fallback(async move |request: Request| {
        let is_admin = request.uri().path() == "/admin" || request.uri().path().starts_with("/admin/");
        // Spawned, because a function continues after its client disconnects.
        match tokio::spawn(invoke_function(if is_admin { admin } else { gate }, request, TIMEOUT)).await {
            Ok(Ok(response)) => response,
            Ok(Err(error)) => {
                (StatusCode::BAD_REQUEST, axum::Json(json!({"message": error.to_string()}))).into_response()
            }
            Err(_) => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
        }
    });
    crate::services::serve(listener, router).await;
}

/// API Gateway's own response, when Lambda fails an invocation.
fn build_gateway_error(status: StatusCode, cause: &str) -> Response {
    tracing::error!("{cause}, so it would fail on Lambda");
    (status, axum::Json(json!({"message": status.canonical_reason()}))).into_response()
}

/// Escaping multiplies a size by at most six, so a small payload is not serialized.
fn exceeds_payload_limit(payload: &Value) -> bool {
    payload["body"].as_str().is_some_and(|body| body.len() > MAX_PAYLOAD_BYTES / 8)
        && payload.to_string().len() > MAX_PAYLOAD_BYTES
}

async fn invoke_function(function: Router, request: Request, timeout: Duration) -> Result<Response> {
    let event = build_event(request).await?;
    // The gate itself rejects a body that is over its own limit.
    if event["body"].as_str().is_some_and(|body| body.len() != limits::BODY_BYTES + 1) && exceeds_payload_limit(&event)
    {
        return Ok(build_gateway_error(StatusCode::PAYLOAD_TOO_LARGE, "the request is over 6 MB as an event"));
    }
    let event = LambdaRequest::ApiGatewayV2(serde_json::from_value(event)?);
    let invoking = Adapter::from(function).call(LambdaEvent::new(event, Context::default()));
    let Ok(output) = tokio::time::timeout(timeout, invoking).await else {
        return Ok(build_gateway_error(StatusCode::INTERNAL_SERVER_ERROR, "the function timed out"));
    };
    let mut output = serde_json::to_value(output?)?;
    if exceeds_payload_limit(&output) {
        return Ok(build_gateway_error(StatusCode::INTERNAL_SERVER_ERROR, "the response is over 6 MB"));
    }
    let mut response = Response::builder().status(output["statusCode"].as_u64().unwrap_or(502) as u16);
    for (name, value) in output["headers"].as_object().into_iter().flatten() {
        response = response.header(name, value.as_str().unwrap_or_default());
    }
    for cookie in output["cookies"].as_array().into_iter().flatten() {
        response = response.header(header::SET_COOKIE, cookie.as_str().unwrap_or_default());
    }
    let body = match output["body"].take() {
        Value::String(text) if output["isBase64Encoded"] == true => BASE64.decode(text)?,
        Value::String(text) => text.into_bytes(),
        _ => Vec::new(),
    };
    Ok(response.body(Body::from(body))?)
}

/// Payload format 2.0.
async fn build_event(request: Request) -> Result<Value> {
    let (parts, body) = request.into_parts();
    // One byte past the limit is enough for a rejection. The rest is drained so the client can read the 413.
    let (mut chunks, mut body) = (body.into_data_stream(), Vec::new());
    while let Some(chunk) = chunks.next().await {
        let chunk = chunk.map_err(|error| anyhow!("the body is incomplete: {error}"))?;
        body.extend_from_slice(&chunk[..chunk.len().min(limits::BODY_BYTES + 1 - body.len())]);
    }
    let (body, is_base64) =
        String::from_utf8(body).map_or_else(|binary| (BASE64.encode(binary.as_bytes()), true), |text| (text, false));
    let values = |name: &header::HeaderName| {
        parts.headers.get_all(name).iter().map(|value| String::from_utf8_lossy(value.as_bytes())).collect::<Vec<_>>()
    };
    let names = parts.headers.keys().filter(|name| *name != header::COOKIE);
    let headers: Map<String, Value> = names.map(|name| (name.to_string(), values(name).join(",").into())).collect();
    let cookies = values(&header::COOKIE);
    let path = parts.uri.path();
    let mut event = json!({
        "version": "2.0",
        "routeKey": "$default",
        "rawPath": path,
        "rawQueryString": parts.uri.query().unwrap_or_default(),
        "headers": headers,
        "cookies": (!cookies.is_empty()).then_some(cookies),
        "requestContext": {
            "stage": "$default",
            "domainName": "localhost",
            "timeEpoch": 0,
            "http": {"method": parts.method.as_str(), "path": path, "protocol": "HTTP/1.1", "sourceIp": "127.0.0.1"},
        },
        "isBase64Encoded": is_base64,
    });
    event["body"] = body.into();
    Ok(event)
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn get_status(function: Router, body: String, timeout: Duration) -> u16 {
        invoke_function(function, Request::new(body.into()), timeout).await.unwrap().status().as_u16()
    }

    #[tokio::test]
    async fn lambda_s_limits_apply_to_the_escaped_payload_and_to_the_duration() {
        for (text, expected_statuses) in [("a", (200, 200)), ("\"", (413, 500))] {
            let respond = |size| Router::new().fallback(async move || text.repeat(size));
            let statuses = (
                get_status(respond(1), text.repeat(4_000_000), TIMEOUT).await,
                get_status(respond(4_000_000), String::new(), TIMEOUT).await,
            );
            assert_eq!(statuses, expected_statuses);
        }
        assert_eq!(
            get_status(Router::new().fallback(std::future::pending::<()>), String::new(), Duration::ZERO).await,
            500
        );
    }
}
