//! Loopback mock servers for model providers, HTTP services and webhook receivers.

use std::{sync::Arc, time::Duration};

use axum::{
    Json, Router,
    extract::DefaultBodyLimit,
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use futures::future::BoxFuture;
use http::{HeaderMap, StatusCode, Uri};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

#[derive(Debug, Clone)]
pub struct RecordedRequest {
    /// Zero-based, in order of arrival.
    pub index: usize,
    pub path: String,
    pub headers: HeaderMap,
    pub bytes: Bytes,
    pub json: Value,
}

impl RecordedRequest {
    pub fn get_prompt(&self) -> &str {
        let last_message = self.json["messages"].as_array().and_then(|messages| messages.last());
        last_message.and_then(|message| message["content"].as_str()).unwrap_or_default()
    }

    pub fn get_header(&self, name: &str) -> &str {
        self.headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
    }

    /// Returns a completion of the prompt in upper case, with a usage of 10 input tokens and 5 output tokens.
    pub fn build_echo_response(&self) -> Response {
        self.build_response(&self.get_prompt().to_uppercase())
    }

    /// Like [`build_completion_response`], with a request id.
    pub fn build_response(&self, text: &str) -> Response {
        ([("x-request-id", format!("req-{}", self.index))], build_completion_response(text)).into_response()
    }
}

pub fn build_completion_response(text: &str) -> Response {
    let choice = json!({"message": {"role": "assistant", "content": text}, "finish_reason": "stop"});
    Json(json!({"choices": [choice], "usage": {"prompt_tokens": 10, "completion_tokens": 5}})).into_response()
}

pub fn build_status_response(code: u16) -> Response {
    StatusCode::from_u16(code).expect("`code` should be a valid HTTP status").into_response()
}

type Handler = Arc<dyn Fn(RecordedRequest) -> BoxFuture<'static, Response> + Send + Sync>;

/// An HTTP server that records each request. Its default handler is [`RecordedRequest::build_echo_response`].
#[derive(Clone)]
pub struct MockServer {
    pub url: String,
    requests: Arc<Mutex<Vec<RecordedRequest>>>,
    handler: Arc<Mutex<Handler>>,
}

impl MockServer {
    pub async fn start() -> Self {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.expect("a loopback port should be free");
        let url = format!("http://{}", listener.local_addr().expect("the listener should be bound"));
        let echo_handler: Handler = Arc::new(|request| Box::pin(async move { request.build_echo_response() }));
        let server = Self { url, requests: Arc::default(), handler: Arc::new(Mutex::new(echo_handler)) };
        let handler_server = server.clone();
        let router = Router::new().fallback(async move |uri: Uri, headers: HeaderMap, bytes: Bytes| {
            let request = {
                let (mut requests, json) =
                    (handler_server.requests.lock(), serde_json::from_slice(&bytes).unwrap_or_default());
                let request = RecordedRequest { index: requests.len(), path: uri.to_string(), headers, bytes, json };
                requests.push(request.clone());
                request
            };
            let handler = handler_server.handler.lock().clone();
            handler(request).await
        });
        tokio::spawn(axum::serve(listener, router.layer(DefaultBodyLimit::disable())).into_future());
        server
    }

    pub fn respond_with<R: IntoResponse>(&self, handler: impl Fn(&RecordedRequest) -> R + Send + Sync + 'static) {
        *self.handler.lock() = Arc::new(move |request| Box::pin(std::future::ready(handler(&request).into_response())));
    }

    /// Delays the current handler's response to each request that satisfies `predicate` until the returned latch opens.
    pub fn hold_requests(&self, predicate: impl Fn(&RecordedRequest) -> bool + Send + Sync + 'static) -> Latch {
        let (latch, mut handler) = (Latch::default(), self.handler.lock());
        let (handler_latch, inner_handler) = (latch.clone(), handler.clone());
        *handler = Arc::new(move |request| {
            let (latch, response) = (predicate(&request).then(|| handler_latch.clone()), inner_handler(request));
            Box::pin(async move {
                futures::future::OptionFuture::from(latch.as_ref().map(Latch::wait)).await;
                response.await
            })
        });
        latch
    }

    pub fn get_requests(&self) -> Vec<RecordedRequest> {
        self.requests.lock().clone()
    }

    pub fn get_request_count(&self) -> usize {
        self.requests.lock().len()
    }

    pub async fn wait_for_requests(&self, min_count: usize) {
        wait_until(async || self.get_request_count() >= min_count).await;
    }
}

#[derive(Clone, Default)]
pub struct Latch(CancellationToken);

impl Latch {
    pub fn open(&self) {
        self.0.cancel();
    }

    pub async fn wait(&self) {
        self.0.cancelled().await;
    }
}

/// Polls `condition` until it is true. The timeout only turns a hang into a test failure.
pub async fn wait_until(condition: impl AsyncFn() -> bool) {
    let poll_loop = async {
        while !condition().await {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(120), poll_loop).await.expect("the condition should be true within 120s");
}
