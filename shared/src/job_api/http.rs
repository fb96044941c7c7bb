//! The `http` step: a POST to one of the operator's services.

use std::{collections::BTreeMap, sync::OnceLock, time::Duration};

use futures::future::BoxFuture;
use http::{HeaderValue, StatusCode, header};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, value::RawValue};

use super::Job;
use crate::{
    admission::{Permit, Throttle},
    config::{HeaderSource, Http, OnRerun},
    journal::{
        Attempt, Completion, Interrupt, Operation, RequestPlan, build_idempotency_key, run_closure, wait_or_suspend,
    },
    model::{Digest, Error, OrFatal, Result, is_retryable_status, limits, parse_retry_after},
    platform::http::{MEDIUM_BODY_BYTES, read_large_body},
    store::{HttpRecord, JournalEntry, StepKind},
};

/// A POST to one of your services, built by [`Job::http`]. Every attempt has the same `Idempotency-Key` header, and by
/// default a rerun of the job does not repeat the side effect.
///
/// Await it for the response's JSON, or finish with [`json`](Self::json) for a typed value.
///
/// ```
/// use jobspine::{Job, Result};
/// use serde_json::{Value, json};
///
/// async fn refund(job: Job, order_id: String) -> Result<Value> {
///     job.http("refund", "https://billing.example.com/refunds", &json!({"order_id": order_id}))
///         .secret_header("authorization", "Bearer ", "BILLING_KEY")
///         .await
/// }
/// # jobspine::Registry::new().job("refund", refund);
/// ```
#[must_use = "a request does nothing until it is awaited"]
pub struct HttpRequest {
    job: Job,
    name: String,
    request: Http,
    body: serde_json::Result<Box<RawValue>>,
    timeout: Option<Duration>,
}

impl HttpRequest {
    /// Adds a header.
    pub fn header(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.request.headers.insert(name.into(), HeaderSource::Text(value.into()));
        self
    }

    /// Adds a header whose value is `prefix` followed by a secret that `jobspine secrets set` stored.
    pub fn secret_header(mut self, name: impl Into<String>, prefix: &str, secret_name: &str) -> Self {
        let source = HeaderSource::Secret { secret: secret_name.to_owned(), prefix: prefix.to_owned() };
        self.request.headers.insert(name.into(), source);
        self
    }

    /// Sets the timeout of one attempt, [`Job::DEFAULT_TIMEOUT`] by default.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Sets what the step does in a rerun, [`OnRerun::Reuse`] by default.
    pub fn on_rerun(mut self, on_rerun: OnRerun) -> Self {
        self.request.on_rerun = on_rerun;
        self
    }

    /// Deserializes the response. A response of another type fails the job, and the request is not sent again.
    pub async fn json<T: DeserializeOwned>(self) -> Result<T> {
        let Self { job, name, request, body, timeout } = self;
        let body = body.or_fatal().map_err(|error| error.in_step(&name))?;
        let response = job.run_http_step(&name, &request, &body, timeout).await?;
        serde_json::from_str(&response).or_fatal().map_err(|error| error.in_step(&name))
    }
}

impl IntoFuture for HttpRequest {
    type Output = Result<Value>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.json())
    }
}

impl Job {
    /// Builds a step that posts `body` as JSON to `url`. The URL is not restricted, so it must not come from a tenant.
    pub fn http(&self, name: impl Into<String>, url: impl Into<String>, body: &impl Serialize) -> HttpRequest {
        let request = Http { url: url.into(), body: String::new(), headers: BTreeMap::new(), on_rerun: OnRerun::Reuse };
        let body = serde_json::value::to_raw_value(body);
        HttpRequest { job: self.clone(), name: name.into(), request, body, timeout: None }
    }

    /// Posts `body`, and returns the response's JSON text.
    pub(crate) async fn run_http_step(
        &self,
        name: &str,
        request: &Http,
        body: &RawValue,
        timeout: Option<Duration>,
    ) -> Result<String> {
        let (input_sha256, timeout) = (request.compute_sha256(body.get()), timeout.unwrap_or(Self::DEFAULT_TIMEOUT));
        self.run_step(name, HttpCall { job: self, request, body, input_sha256, timeout }).await
    }
}

struct HttpCall<'a> {
    job: &'a Job,
    request: &'a Http,
    body: &'a RawValue,
    input_sha256: Digest,
    timeout: Duration,
}

impl Operation for HttpCall<'_> {
    type Output = String;

    fn kind(&self) -> StepKind {
        StepKind::Http
    }

    fn input_sha256(&self) -> Option<&Digest> {
        Some(&self.input_sha256)
    }

    async fn execute_attempt(&mut self, attempt: Attempt) -> Result<Completion, Interrupt> {
        let plan = match self.request.on_rerun {
            OnRerun::Reuse => attempt.journal.reusable.plan_http_request(&attempt.step, &self.input_sha256),
            OnRerun::Execute => None,
        };
        let refuse = |reason: String| {
            Err(Error::fatal(format!("{reason}; to send the request anyway, set `on_rerun = \"execute\"`")).into())
        };
        let inherited_key = match plan {
            None => None,
            Some(RequestPlan::Send { idempotency_key }) => Some(idempotency_key),
            Some(RequestPlan::Reuse { idempotency_key, source, response }) => {
                // The text is stored again, so this job references none of the earlier run's objects.
                let text = attempt.journal.stores.content.get_output(&response).await?;
                let http =
                    HttpRecord { idempotency_key: Some(idempotency_key), status: None, reused_from: Some(source) };
                let entry = JournalEntry { http: Some(http), ..attempt.create_entry() };
                return attempt.commit_result(entry, Ok(text)).await;
            }
            Some(RequestPlan::RefuseChanged { source }) => {
                return refuse(format!("this step succeeded in {source} with a different URL or body"));
            }
            Some(RequestPlan::RefuseUnusable { source }) => {
                return refuse(format!("the service accepted this request in {source}, but its response was unusable"));
            }
        };
        let key = inherited_key.clone().unwrap_or_else(|| build_idempotency_key(self.job.id(), &attempt.step));
        // These waits precede the attempt, so they do not count toward its timeout.
        let (container, tenant) = (&self.job.0.container, self.job.tenant());
        let pacer = container.get_service_pacer(&self.request.url, tenant);
        let sent = pacer.record_send(wait_or_suspend(&attempt.journal, pacer.wait_for_send(tenant)).await?);
        let (socket, received) = (container.sockets.acquire(tenant, 1).await, Received::default());
        let work = || send_request(self, &key, &received);
        let (entry, result) = run_closure(&attempt, Some(self.timeout), work).await?;
        drop(socket);
        received.throttle.get().into_iter().for_each(|throttle| pacer.record_throttle(sent, *throttle));
        let status = received.status.get().filter(|_| result.is_err()).map(StatusCode::as_u16);
        let http = Some(HttpRecord { idempotency_key: inherited_key, status, reused_from: None });
        attempt.commit_result(JournalEntry { http, ..entry }, result).await
    }

    fn parse_output(&mut self, text: String) -> anyhow::Result<String> {
        Ok(text)
    }
}

/// What is known of a response before its body is read, and so even if the attempt then times out.
#[derive(Default)]
struct Received {
    status: OnceLock<StatusCode>,
    throttle: OnceLock<Throttle>,
    body_memory: parking_lot::Mutex<Vec<Permit>>,
}

async fn send_request(call: &HttpCall<'_>, key: &str, received: &Received) -> Result<String> {
    let HttpCall { job, request, body, .. } = *call;
    let client = job.0.container.http.as_ref().ok_or_else(|| Error::fatal("this function has no HTTP client"))?;
    let mut headers = job.0.journal.stores.secrets.resolve_headers(request.headers.clone()).await?.0;
    headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    headers.insert("idempotency-key", HeaderValue::try_from(key).or_fatal()?);
    let sending = client.post(&request.url).headers(headers).body(body.get().to_owned()).send();
    let response = sending.await.map_err(reqwest::Error::without_url)?;
    let status = *received.status.get_or_init(|| response.status());
    // The error omits the response body, because a service may echo the request's headers.
    if is_retryable_status(status) {
        let delay = parse_retry_after(response.headers(), job.store().clock.now());
        let delay = delay.map(|delay| delay.min(job.definition().retry.max_delay.0));
        let (message, is_throttled) =
            (format!("the service responded with {status}"), status == StatusCode::TOO_MANY_REQUESTS);
        if is_throttled {
            received.throttle.get_or_init(|| Throttle { retry_after: delay, max_per_second: None });
        }
        return Err(if is_throttled { Error::throttled(message) } else { Error::retry(message) }.after(delay));
    } else if !status.is_success() {
        return Err(Error::fatal(format!("the service responded with {status}")));
    }
    // The body is copied once to become the output, and once to be stored.
    let reserve = async |bytes| {
        let container = &job.0.container;
        let pool =
            if bytes <= MEDIUM_BODY_BYTES { &container.medium_response_bytes } else { &container.response_bytes };
        let permit = pool.acquire(job.tenant(), 3 * bytes).await;
        received.body_memory.lock().push(permit);
    };
    let body = read_large_body(response, limits::OUTPUT_BYTES, reserve).await?;
    let json = serde_json::from_slice::<&RawValue>(if body.is_empty() { b"null" } else { &body });
    Ok(json.map_err(|error| Error::fatal(format!("the service's response is not JSON: {error}")))?.get().to_owned())
}
