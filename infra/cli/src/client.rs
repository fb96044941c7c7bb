//! The HTTP client for the tenant API and the operator API.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use axum::body::Bytes;
use http::{Method, StatusCode};
use jobspine::{
    api::{JobView, Problem},
    model::{Code, JobId, Time, apply_jitter, parse_retry_after, random_hex},
    signing::{Claims, Envelope, Jwks, webhook::Message},
};
use reqwest::{RequestBuilder, Response};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use crate::login::Credentials;

const MAX_RETRIES: u32 = 6;
/// A rate limit with a longer `Retry-After` is reported as an error instead of being retried.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(300);

#[derive(Debug)]
pub enum ApiError {
    NoCredentials(&'static str),
    Unavailable(String),
    Rejected(Box<Problem>),
}

impl ApiError {
    pub fn exit_code(&self) -> u8 {
        match self {
            Self::NoCredentials(_) => 3,
            Self::Unavailable(_) => 5,
            Self::Rejected(problem) => match problem.status {
                401 | 403 => 3,
                404 | 410 => 4,
                500.. => 5,
                _ => 2,
            },
        }
    }
}

impl std::fmt::Display for ApiError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::NoCredentials(hint) => f.write_str(hint),
            Self::Unavailable(reason) => write!(f, "{reason}\n  Check that the stack is running, and JOBSPINE_URL."),
            Self::Rejected(problem) => {
                write!(f, "{}: {}", problem.code, problem.detail)?;
                problem
                    .pointer
                    .iter()
                    .filter(|pointer| !pointer.is_empty())
                    .try_for_each(|pointer| write!(f, " (at {pointer})"))?;
                match &problem.accepted {
                    Some(accepted) => write!(f, "\n  Use one of: {}", accepted.join(", ")),
                    None if problem.code == Code::GateStructure => Ok(()),
                    None => write!(f, "\n  {}", problem.code.fix()),
                }
            }
        }
    }
}

impl std::error::Error for ApiError {}

/// Builds a client that follows redirects, for downloads. It drops the API key on a cross-host redirect.
pub fn build_http_client() -> Result<reqwest::Client> {
    let client = jobspine::platform::http::build_client().redirect(reqwest::redirect::Policy::limited(10));
    Ok(client.read_timeout(Duration::from_secs(60)).build()?)
}

pub fn now() -> Time {
    jiff::Timestamp::now().into()
}

#[derive(Clone)]
pub struct Client {
    http: reqwest::Client,
    pub credentials: Credentials,
}

impl Client {
    pub fn new(credentials: Credentials) -> Result<Self> {
        Ok(Self { http: build_http_client()?, credentials })
    }

    pub fn from_environment() -> Result<Self> {
        Self::new(Credentials::from_environment()?)
    }

    pub fn is_operator(&self) -> bool {
        self.credentials.admin_key.is_some()
    }

    /// Returns the operator API's prefix if there is an admin key, and otherwise the tenant API's.
    pub fn default_api_prefix(&self) -> &'static str {
        if self.is_operator() { "/admin/v1" } else { "/v1" }
    }

    /// Builds a request with the key that `path` requires.
    pub fn build_request(&self, method: Method, path: &str) -> Result<RequestBuilder> {
        let request = self.http.request(method, format!("{}{path}", self.credentials.url));
        let (key, hint) = match path.split('/').nth(1) {
            Some("admin") => (
                &self.credentials.admin_key,
                "this needs the admin key: set JOBSPINE_ADMIN_KEY, or run `jobspine login`",
            ),
            Some("v1") => (
                &self.credentials.key,
                "this needs a tenant's key: set JOBSPINE_KEY; `jobspine keys create TENANT` makes one",
            ),
            _ => return Ok(request),
        };
        Ok(request.bearer_auth(key.as_ref().ok_or(ApiError::NoCredentials(hint))?))
    }

    /// Sends a request. Retries after a rate limit, and after a transient failure if the request is idempotent.
    pub async fn send(&self, build_request: impl Fn() -> Result<RequestBuilder>) -> Result<Response> {
        let mut retry_count = 0;
        loop {
            let request = build_request()?.build()?;
            let is_idempotent = request.method().is_idempotent() || request.headers().contains_key("idempotency-key");
            let (error, requested_delay) = match self.http.execute(request).await {
                // The body of a 501 response is an ordinary job.
                Ok(response) if response.status().is_success() || response.status() == StatusCode::NOT_IMPLEMENTED => {
                    return Ok(response);
                }
                Ok(response) => {
                    let (status, wait) = (response.status(), parse_retry_after(response.headers(), now()));
                    let wait =
                        (status == StatusCode::TOO_MANY_REQUESTS).then(|| wait.unwrap_or(Duration::from_secs(1)));
                    let to_unavailable_error =
                        |_| ApiError::Unavailable(format!("{} responded with {status}", self.credentials.url));
                    (response.json().await.map_or_else(to_unavailable_error, ApiError::Rejected), wait)
                }
                Err(error) => {
                    let cause = anyhow::Error::from(error.without_url());
                    (
                        ApiError::Unavailable(format!("cannot reach {}: {}", self.credentials.url, cause.root_cause())),
                        None,
                    )
                }
            };
            match requested_delay {
                Some(wait) if wait <= MAX_RETRY_AFTER => tokio::time::sleep(wait).await,
                None if is_idempotent && error.exit_code() == 5 && retry_count < MAX_RETRIES => {
                    retry_count += 1;
                    tokio::time::sleep(apply_jitter(Duration::from_millis(25 << retry_count))).await;
                }
                _ => return Err(error.into()),
            }
        }
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        read_json_body(self.send(|| self.build_request(Method::GET, path)).await?).await
    }

    /// Sends `body` as JSON. Top-level nulls represent unset options and are omitted.
    pub async fn send_json(&self, method: Method, path: &str, body: &impl Serialize) -> Result<Value> {
        let mut body = serde_json::to_value(body)?;
        remove_nulls(&mut body);
        let (body, message_id) = (body.to_string(), random_hex::<16>());
        read_json_body(self.send(|| self.build_signed_request(method.clone(), path, &body, &message_id)).await?).await
    }

    /// Builds a request with a JSON body, which is signed if it goes to the tenant API and there is an adapter secret.
    fn build_signed_request(&self, method: Method, path: &str, body: &str, message_id: &str) -> Result<RequestBuilder> {
        let message =
            Message { event_id: message_id, topic: "request", timestamp: now().seconds(), body: body.as_bytes() };
        let secret = self.credentials.adapter_secret.as_ref().filter(|_| path.starts_with("/v1/"));
        let signature = secret.map(|secret| message.headers(secret, None)).transpose()?;
        let request = self.build_request(method, path)?.headers(signature.unwrap_or_default());
        Ok(request.header("content-type", "application/json").body(body.to_owned()))
    }

    /// Returns up to `limit` rows of a paginated list. With `usize::MAX`, the server chooses the page size.
    pub async fn list_rows(&self, path: &str, query: &(impl Serialize + Sync), limit: usize) -> Result<Vec<Value>> {
        let (mut rows, mut cursor) = (Vec::new(), None::<String>);
        loop {
            let page_size = (limit != usize::MAX).then(|| (limit - rows.len()).clamp(1, 200).to_string());
            let paging = [("limit", page_size), ("cursor", cursor)];
            let request = || Ok(self.build_request(Method::GET, path)?.query(query).query(&paging));
            let page: jobspine::api::List<Value> = read_json_body(self.send(request).await?).await?;
            rows.extend(page.data);
            cursor = page.next_cursor;
            if cursor.is_none() || rows.len() >= limit {
                if cursor.is_some() || rows.len() > limit {
                    eprintln!("(the first {limit}; a higher --limit may show more)");
                }
                rows.truncate(limit);
                return Ok(rows);
            }
        }
    }

    /// Posts a job or an export, always with an idempotency key, and signed if there is an adapter secret.
    pub async fn submit_job(&self, path: &str, body: String, key: Option<String>) -> Result<JobId> {
        let key = key.unwrap_or_else(random_hex::<16>);
        let request =
            || Ok(self.build_signed_request(Method::POST, path, &body, &key)?.header("idempotency-key", &key));
        Ok(read_json_body::<jobspine::api::Accepted>(self.send(request).await?).await?.job_id)
    }

    /// Polls a job once. The tenant API delays its response for up to `wait_seconds`.
    pub async fn poll_job(&self, api_prefix: &str, job_id: &JobId, wait_seconds: u64) -> Result<JobView> {
        let request = || {
            Ok(self
                .build_request(Method::GET, &format!("{api_prefix}/jobs/{job_id}"))?
                .header("prefer", format!("wait={wait_seconds}")))
        };
        read_json_body(self.send(request).await?).await
    }

    pub async fn wait_for_job(&self, api_prefix: &str, job_id: &JobId) -> Result<JobView> {
        let started_at = Instant::now();
        loop {
            let job = self.poll_job(api_prefix, job_id, 20).await?;
            if job.status.is_terminal() {
                return Ok(job);
            }
            // The operator API does not support long polling, and reads the whole job detail for each request.
            if api_prefix != "/v1" {
                tokio::time::sleep(
                    (started_at.elapsed() / 4).clamp(Duration::from_millis(50), Duration::from_secs(10)),
                )
                .await;
            }
        }
    }

    /// Downloads `path`, and retries if the response body is interrupted.
    pub async fn download_bytes(&self, path: &str) -> Result<Bytes> {
        let mut retry_count = 0;
        loop {
            match read_body(self.send(|| self.build_request(Method::GET, path)).await?).await {
                Err(_) if retry_count < MAX_RETRIES => retry_count += 1,
                result => return result,
            }
        }
    }

    pub async fn fetch_json<T: DeserializeOwned>(&self, url: &str) -> Result<T> {
        read_json_body(self.send(|| Ok(self.http.get(url))).await?).await
    }

    /// Verifies a job's envelope against the stack's key set and returns its claims. If the job has no envelope, the
    /// error gives the reason.
    pub async fn verify_job_envelope(&self, job: &JobView) -> Result<Claims> {
        let envelope: Envelope = match (&job.envelope, &job.envelope_url, &job.failure) {
            (Some(envelope), ..) => envelope.clone(),
            (_, Some(url), _) => self.fetch_json(url).await?,
            (.., Some(failure)) => anyhow::bail!("{}", self.describe_failure(job, failure).await),
            _ => anyhow::bail!("{} is {}; it has no result yet", job.job_id, job.status),
        };
        let claims = envelope.verify(&self.get::<Jwks>("/.well-known/jwks.json").await?)?;
        anyhow::ensure!(claims.job_id == job.job_id, "the envelope belongs to another job");
        Ok(claims)
    }

    async fn describe_failure(&self, job: &JobView, failure: &jobspine::api::FailureView) -> String {
        let job_detail: Value = self.get(&format!("/admin/v1/jobs/{}", job.job_id)).await.unwrap_or_default();
        let step = failure.step.as_ref().map_or_default(|step| format!(" in step `{step}`"));
        let errors = job_detail["errors"]
            .as_array()
            .map(|errors| errors.iter().filter_map(Value::as_str).collect::<Vec<_>>().join(": "));
        let reason = errors
            .or(failure.detail.clone())
            .unwrap_or_else(|| format!("{}. {}", failure.code.title(), failure.code.fix()));
        format!("{} failed as {}{step}: {reason}", job.job_id, failure.code)
    }
}

pub fn remove_nulls(object: &mut Value) {
    object.as_object_mut().into_iter().for_each(|members| members.retain(|_, value| !value.is_null()));
}

async fn read_body(response: Response) -> Result<Bytes> {
    Ok(response.bytes().await.map_err(|error| ApiError::Unavailable(error.without_url().to_string()))?)
}

pub async fn read_json_body<T: DeserializeOwned>(response: Response) -> Result<T> {
    let body = read_body(response).await?;
    serde_json::from_slice(if body.is_empty() { b"null" } else { &body })
        .context("cannot deserialize the response body as a Jobspine API response")
}
