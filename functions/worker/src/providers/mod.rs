//! The LLM clients. Each sends a request once, and returns its outcome; the engine decides whether to retry.
//!
//! Each API's module converts a request to a JSON body and a JSON body to an output, and does no I/O.

mod anthropic;
mod bedrock;
mod chat;
mod endpoint;
mod errors;
mod output;
mod rate_headers;
mod responses;
#[cfg(test)]
mod tests;
mod usage;

use std::{collections::HashSet, sync::Arc};

use futures::future::BoxFuture;
use http::{HeaderMap, StatusCode};
use jobspine::{
    admission::Throttle,
    config::{Model, ModelFamily, Provider},
    llm::{Api, FailureKind, Message, Part, Providers, Request, Response, repair_json_strings},
    model::{limits, strip_bom},
    platform::http::read_body,
    store::Stores,
};
use parking_lot::Mutex;
use serde_json::{Value, json};

use self::{chat::TokenLimitField, errors::ErrorResponse, rate_headers::parse_throttle};

pub struct Clients {
    stores: Arc<Stores>,
    http: reqwest::Client,
    /// The health keys of the models whose server has rejected `max_tokens`.
    rejects_max_tokens: Mutex<HashSet<String>>,
}

impl Providers for Clients {
    fn send_request<'a>(&'a self, model: &'a Model, request: &'a Request) -> BoxFuture<'a, Response> {
        Box::pin(async move {
            if model.provider == Provider::Local && self.stores.settings.local_model_url.is_none() {
                let message =
                    "provider `local` is available only in `jobspine run` and `jobspine dev`; use another provider";
                return Response::from_failure(FailureKind::Final, message, false);
            }
            let (api, limit_field) = (request.select_api(model), self.select_token_limit_field(model));
            let body = build_body(model, request, limit_field).to_string();
            let (http_request, secrets) = match self.build_http_request(model, api, body).await {
                Ok(built) => built,
                Err(error) => return Response::from_failure(FailureKind::Outage, error.to_string(), false),
            };
            let response = match self.http.execute(http_request).await.map_err(reqwest::Error::without_url) {
                Ok(response) => response,
                Err(error) => {
                    let is_sent = !error.is_connect();
                    let kind = if is_sent { FailureKind::Ambiguous } else { FailureKind::Outage };
                    return Response::from_failure(kind, format!("{:#}", anyhow::Error::from(error)), is_sent);
                }
            };
            let (status, headers) = (response.status(), response.headers().clone());
            let body = read_body(response, 2 * limits::OUTPUT_BYTES).await.map(|body| parse_body(&body));
            let mut response = parse_response(api, request, status, &headers, body);
            if let Response::Failed { kind, reason, throttle, .. } = &mut response {
                *throttle = parse_throttle(&headers, self.stores.clock.now());
                if *kind == FailureKind::Renegotiated && (api, limit_field) == (Api::Chat, TokenLimitField::MaxTokens) {
                    self.rejects_max_tokens.lock().insert(model.health_key());
                } else if *kind == FailureKind::Renegotiated {
                    *kind = FailureKind::Final;
                }
                *reason = errors::redact_secrets(reason, &secrets);
            } else if let Response::Completed { output, .. } = &mut response {
                output.stop_detail = errors::redact_secrets(&output.stop_detail, &secrets);
            }
            response
        })
    }
}

impl Clients {
    pub fn new(stores: Arc<Stores>, http: reqwest::Client) -> Self {
        Self { stores, http, rejects_max_tokens: Mutex::default() }
    }

    /// OpenAI's reasoning models reject `max_tokens`. Many compatible servers ignore `max_completion_tokens`, which
    /// would leave the cost unbounded, so they are sent it only after they ask for it.
    fn select_token_limit_field(&self, model: &Model) -> TokenLimitField {
        let has_rejected =
            |rejecting: &HashSet<String>| !rejecting.is_empty() && rejecting.contains(&model.health_key());
        let needs_completion_tokens = model.is_on_openai_host()
            || model.has_host_suffix(&[".openai.azure.com"])
            || matches!(ModelFamily::from_name(&model.model), ModelFamily::OpenAiReasoning { .. })
            || has_rejected(&self.rejects_max_tokens.lock());
        if needs_completion_tokens { TokenLimitField::MaxCompletionTokens } else { TokenLimitField::MaxTokens }
    }
}

fn build_body(model: &Model, request: &Request, limit_field: TokenLimitField) -> Value {
    let effort = request.reasoning_effort.or(model.options.reasoning_effort);
    let mut body = remove_nulls(match request.select_api(model) {
        Api::Chat => chat::build_body(model, request, effort, limit_field),
        Api::Responses => responses::build_body(model, request, effort),
        Api::Anthropic => anthropic::build_body(model, request, effort),
        Api::Bedrock => bedrock::build_body(request, effort),
    });
    add_missing_members(&mut body, &json!(model.options.extra_body));
    body
}

/// Merges `extra` into `target` at every depth. A value that `target` already has is kept.
fn add_missing_members(target: &mut Value, extra: &Value) {
    let (Some(target), Some(extra)) = (target.as_object_mut(), extra.as_object()) else { return };
    for (key, value) in extra {
        target.entry(key).and_modify(|existing| add_missing_members(existing, value)).or_insert_with(|| value.clone());
    }
}

/// A body that is not JSON becomes a string.
fn parse_body(body: &[u8]) -> Value {
    serde_json::from_slice(body).unwrap_or_else(|_| {
        let text = String::from_utf8_lossy(strip_bom(body));
        serde_json::from_str(&repair_json_strings(&text)).unwrap_or_else(|_| text.into())
    })
}

fn parse_response(
    api: Api,
    request: &Request,
    status: StatusCode,
    headers: &HeaderMap,
    body: anyhow::Result<Value>,
) -> Response {
    let id_header = ["x-request-id", "request-id", "x-amzn-requestid", "apim-request-id"]
        .into_iter()
        .find_map(|name| headers.get(name));
    let request_id = id_header.and_then(|id| id.to_str().ok()).map(|id| id.chars().take(200).collect());
    let (kind, reason, may_be_billed) = match body {
        Err(error) if status.is_success() => {
            (FailureKind::Ambiguous, format!("cannot read the response body: {error:#}"), true)
        }
        body => {
            let body = body.unwrap_or_default();
            let error = ErrorResponse::parse(api, status, headers, &body);
            match status.is_success().then(|| output::parse_output(api, &body, error.as_ref())) {
                Some(output::Parsed::Output(output)) => return Response::Completed { output, request_id },
                Some(output::Parsed::UnbilledRefusal(reason)) => (FailureKind::Refused, reason, false),
                Some(output::Parsed::Nothing) | None => error.map_or_else(
                    || {
                        (
                            FailureKind::Ambiguous,
                            "the provider's 2xx response has neither text nor usage".to_owned(),
                            true,
                        )
                    },
                    |error| {
                        let (kind, reason, may_be_billed) = error.classify(request);
                        (kind, reason, may_be_billed || usage::parse_usage(api, &body["usage"]).is_some())
                    },
                ),
            }
        }
    };
    Response::Failed { kind, reason, may_be_billed, request_id, throttle: Throttle::default() }
}

/// Removes the top-level null members, which providers reject. An object with no other members becomes null.
fn remove_nulls(mut object: Value) -> Value {
    object.as_object_mut().into_iter().for_each(|members| members.retain(|_, value| !value.is_null()));
    if object == json!({}) { Value::Null } else { object }
}

/// Null if there are no `items`.
fn collect_nonempty(items: impl Iterator<Item = Value>) -> Value {
    let items = Vec::from_iter(items);
    if items.is_empty() { Value::Null } else { items.into() }
}

fn list_items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn get_text(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}

/// The parts that `api` can be sent.
fn list_parts(message: &Message, api: Api) -> impl Iterator<Item = &Part> {
    message.parts.iter().filter(move |part| !matches!(part, Part::Opaque { api: writer, .. } if *writer != api))
}
