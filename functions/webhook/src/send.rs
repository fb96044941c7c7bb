//! Sends one HTTP attempt and classifies its response.

use std::time::Duration;

use http::{HeaderMap, StatusCode};
use jobspine::{
    model::{Code, Time, is_retryable_status, limits, parse_retry_after},
    platform::{Clock, address, http::read_body},
    store::Stores,
};

pub struct SignedRequest {
    pub url: reqwest::Url,
    pub headers: HeaderMap,
    pub body: String,
}

pub struct AttemptOutcome {
    /// `None` on success.
    pub code: Option<Code>,
    pub status: Option<StatusCode>,
    pub retry_after: Option<Duration>,
    pub started_at: Time,
    pub duration: Duration,
}

impl AttemptOutcome {
    pub fn unsent(code: Code, now: Time) -> Self {
        Self { code: Some(code), status: None, retry_after: None, started_at: now, duration: Duration::ZERO }
    }

    /// Whether the receiver asked for fewer or later requests.
    pub fn is_throttled(&self) -> bool {
        self.status.is_some_and(|status| {
            status == StatusCode::TOO_MANY_REQUESTS || (is_retryable_status(status) && self.retry_after.is_some())
        })
    }
}

pub fn build_client(stores: &Stores) -> reqwest::Result<reqwest::Client> {
    // A proxy would resolve the host name itself, bypassing `PublicResolver`.
    let client = jobspine::platform::http::build_client().no_proxy().pool_idle_timeout(Duration::from_secs(1));
    if stores.settings.allow_private_webhooks { client } else { client.dns_resolver(address::PublicResolver) }.build()
}

pub async fn send_request(client: &reqwest::Client, clock: &Clock, signed_request: SignedRequest) -> AttemptOutcome {
    let mut outcome = AttemptOutcome::unsent(Code::WebhookDeliveryFailed, clock.now());
    let request = client.post(signed_request.url).headers(signed_request.headers).body(signed_request.body);
    match clock.timeout(limits::WEBHOOK_TIMEOUT, request.send()).await {
        Some(Ok(response)) => {
            let status = response.status();
            (outcome.status, outcome.retry_after) = (Some(status), parse_retry_after(response.headers(), clock.now()));
            outcome.code = match is_retryable_status(status) {
                _ if status.is_success() => None,
                true if outcome.retry_after.is_some() => Some(Code::WebhookDeliveryThrottled),
                true => Some(Code::WebhookDeliveryFailed),
                false => Some(Code::WebhookDeliveryRejected),
            };
            // The status determines the outcome. A short body is read only so that the connection can be reused.
            let _ = tokio::time::timeout(Duration::from_millis(200), read_body(response, 16 * 1024)).await;
        }
        Some(Err(error)) if address::is_blocked_address(&error) => outcome.code = Some(Code::WebhookEndpointInvalid),
        Some(Err(_)) | None => {}
    }
    AttemptOutcome { duration: clock.now().since(outcome.started_at), ..outcome }
}
