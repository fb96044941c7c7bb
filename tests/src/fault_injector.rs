//! An HTTP client between the AWS SDK and the emulators that records requests and injects faults.

use std::sync::{Arc, LazyLock};

use aws_smithy_runtime_api::client::{
    http::{
        HttpClient, HttpConnector, HttpConnectorFuture, HttpConnectorSettings, SharedHttpClient, SharedHttpConnector,
    },
    orchestrator::{HttpRequest, HttpResponse},
    result::ConnectorError,
    runtime_components::RuntimeComponents,
};
use aws_smithy_types::{body::SdkBody, byte_stream::ByteStream};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use crate::Latch;

#[derive(Debug, Clone)]
pub struct AwsCall {
    /// The operation and its resource, such as `PutItem jobs`, `SendMessage jobs` or `PUT payloads`.
    pub name: String,
    pub path: String,
    /// Null for S3.
    pub body: Value,
    /// The response body of a successful `UpdateItem`. Null for other calls.
    pub response_body: Value,
}

impl AwsCall {
    fn from_request(request: &HttpRequest) -> Self {
        let path = request.uri().splitn(4, '/').nth(3).unwrap_or_default().to_owned();
        let Some(target) = request.headers().get("x-amz-target") else {
            let name = format!("{} {}", request.method(), path.split('/').nth(2).unwrap_or_default());
            return Self { name, path, body: Value::Null, response_body: Value::Null };
        };
        let body: Value = serde_json::from_slice(request.body().bytes().unwrap_or_default()).unwrap_or_default();
        let resource = body["TableName"].as_str().or(body["QueueUrl"].as_str().and_then(|url| url.rsplit('/').next()));
        let name = format!("{} {}", target.rsplit('.').next().unwrap_or_default(), resource.unwrap_or_default());
        Self { name: name.trim().to_owned(), path, body, response_body: Value::Null }
    }

    pub fn is_write(&self) -> bool {
        ["Put", "PUT", "Update", "Transact", "Send", "DeleteItem"].iter().any(|verb| self.name.starts_with(verb))
    }

    /// Returns the status that this call sets, if it is an `UpdateItem` on the `jobs` table.
    pub fn get_new_job_status(&self) -> Option<&str> {
        self.body["ExpressionAttributeValues"][":status"]["S"].as_str().filter(|_| self.name == "UpdateItem jobs")
    }

    pub fn is_attempt_put(&self, state: &str) -> bool {
        self.name == "PutItem steps" && self.body["Item"]["state"]["S"] == state
    }
}

pub enum FaultAction {
    Forward,
    /// Returns this status and body without sending the request.
    Respond(u16, Value),
    /// Sends the request, then returns an I/O error instead of the response.
    DropResponse,
    Duplicate,
    ReplaceBody(Value),
    CrashBefore,
    CrashAfter,
    /// Blocks this request and every later one until the latch opens.
    Pause(Latch),
}

impl FaultAction {
    pub fn respond_with_error(kind: &str) -> Self {
        Self::Respond(400, json!({"__type": format!("com.amazonaws.dynamodb.v20120810#{kind}")}))
    }
}

type Hook = Box<dyn FnMut(&AwsCall) -> FaultAction + Send>;

/// The HTTP client through which one simulated process calls AWS.
#[derive(Clone, Default)]
pub struct FaultInjector {
    hook: Arc<Mutex<Option<Hook>>>,
    calls: Arc<Mutex<Vec<AwsCall>>>,
    latch: Arc<Mutex<Option<Latch>>>,
    pub crashed: CancellationToken,
    pub paused: CancellationToken,
}

impl std::fmt::Debug for FaultInjector {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("FaultInjector")
    }
}

impl FaultInjector {
    pub fn create_http_client(&self) -> SharedHttpClient {
        SharedHttpClient::new(self.clone())
    }

    pub fn set_hook(&self, hook: impl FnMut(&AwsCall) -> FaultAction + Send + 'static) {
        *self.hook.lock() = Some(Box::new(hook));
    }

    /// Applies `action` to the first call that satisfies `predicate`. Replaces the current hook.
    pub fn inject_once(&self, predicate: impl Fn(&AwsCall) -> bool + Send + 'static, action: FaultAction) {
        let mut action = Some(action);
        self.set_hook(move |call| action.take_if(|_| predicate(call)).unwrap_or(FaultAction::Forward));
    }

    /// Removes and returns the recorded calls, in the order of their responses.
    pub fn take_calls(&self) -> Vec<AwsCall> {
        std::mem::take(&mut self.calls.lock())
    }

    async fn crash<T>(&self) -> T {
        self.crashed.cancel();
        std::future::pending().await
    }

    async fn send_request(
        self,
        inner: SharedHttpConnector,
        mut request: HttpRequest,
    ) -> Result<HttpResponse, ConnectorError> {
        let mut call = AwsCall::from_request(&request);
        let action = self.hook.lock().as_mut().map_or(FaultAction::Forward, |hook| hook(&call));
        if let FaultAction::Pause(latch) = &action {
            *self.latch.lock() = Some(latch.clone());
            self.paused.cancel();
        }
        let latch = self.latch.lock().clone();
        if let Some(latch) = latch {
            latch.wait().await;
        }
        match &action {
            _ if self.crashed.is_cancelled() => return self.crash().await,
            FaultAction::CrashBefore => return self.crash().await,
            FaultAction::Respond(status, body) => {
                return Ok(HttpResponse::new(
                    (*status).try_into().expect("`status` should be a valid HTTP status"),
                    SdkBody::from(body.to_string()),
                ));
            }
            FaultAction::Duplicate => {
                drop(inner.call(request.try_clone().expect("the request body should be in memory")).await?)
            }
            FaultAction::ReplaceBody(body) => {
                request.headers_mut().insert("content-length", body.to_string().len().to_string());
                *request.body_mut() = SdkBody::from(body.to_string());
            }
            _ => {}
        }
        let mut response = inner.call(request).await?;
        if call.name.starts_with("UpdateItem") && response.status().is_success() {
            let body = ByteStream::new(response.take_body())
                .collect()
                .await
                .map_err(|error| ConnectorError::io(error.into()))?
                .to_vec();
            call.response_body = serde_json::from_slice(&body).unwrap_or_default();
            *response.body_mut() = SdkBody::from(body);
        }
        self.calls.lock().push(call);
        match action {
            FaultAction::CrashAfter => self.crash().await,
            FaultAction::DropResponse => Err(ConnectorError::io("injected fault: response dropped".into())),
            _ => Ok(response),
        }
    }
}

#[derive(Debug)]
struct FaultConnector(FaultInjector, SharedHttpConnector);

impl HttpConnector for FaultConnector {
    fn call(&self, request: HttpRequest) -> HttpConnectorFuture {
        HttpConnectorFuture::new(self.0.clone().send_request(self.1.clone(), request))
    }
}

impl HttpClient for FaultInjector {
    fn http_connector(&self, settings: &HttpConnectorSettings, components: &RuntimeComponents) -> SharedHttpConnector {
        // A connection belongs to the runtime that opened it, and each test has its own runtime and thread.
        thread_local!(static POOL: LazyLock<SharedHttpClient> = LazyLock::new(jobspine::platform::https_client));
        SharedHttpConnector::new(FaultConnector(
            self.clone(),
            POOL.with(|pool| pool.http_connector(settings, components)),
        ))
    }
}
