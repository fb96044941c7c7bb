//! A tenant's webhook endpoints and webhook secrets.

use std::{collections::BTreeMap, sync::Arc};

use axum::{Extension, Json, extract::State};
use http::{HeaderName, HeaderValue, StatusCode};
use jobspine::{
    api::{
        ApiResult, Body, Ids, List, OffsetPaging, Operation, Paging, Params, Routes,
        endpoints::{self, EndpointView, ReplayRequest, Replayed},
    },
    model::{Code, EndpointId, EventId, Rejection, Topic, escape_pointer, limits, random_hex},
    platform::address,
    store::{DeliveryAttempt, Editor, Endpoint, EndpointStatus, Event, SigningSecret},
};
use schemars::JsonSchema;
use secrecy::ExposeSecret;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::{
    Gate, GateState,
    auth::{AuthenticatedCaller, Caller},
};

const MAX_TOPIC_BYTES: usize = 2048;
const MAX_HEADER_BYTES: usize = 8192;
/// Headers that control routing, the connection or body framing, which an endpoint may not set.
const RESERVED_HEADERS: [&str; 11] = [
    "host",
    "content-length",
    "content-encoding",
    "transfer-encoding",
    "connection",
    "keep-alive",
    "te",
    "trailer",
    "upgrade",
    "expect",
    "proxy-connection",
];

type Headers = BTreeMap<String, String>;

pub fn add_routes(routes: Routes<Arc<Gate>>) -> Routes<Arc<Gate>> {
    let op = Operation::new;
    let attempts_op = op("GET /v1/endpoints/{endpoint_id}/attempts", "list_attempts", "An endpoint's attempt log");
    let replay_op = op("POST /v1/endpoints/{endpoint_id}/replay", "replay_events", "Send events again");
    let update_op = op("PATCH /v1/endpoints/{endpoint_id}", "update_endpoint", "Change an endpoint");
    routes
        .with(
            create_endpoint,
            op("POST /v1/endpoints", "create_endpoint", "Create an endpoint")
                .body::<NewEndpoint>()
                .response::<EndpointSecret>(201),
        )
        .with(
            list_endpoints,
            op("GET /v1/endpoints", "list_endpoints", "List endpoints")
                .query::<OffsetPaging>()
                .response::<List<EndpointView>>(200),
        )
        .with(
            get_endpoint,
            op("GET /v1/endpoints/{endpoint_id}", "get_endpoint", "Show an endpoint").response::<EndpointView>(200),
        )
        .with(update_endpoint, update_op.body::<EndpointChanges>().response::<EndpointView>(200))
        .with(
            delete_endpoint,
            op("DELETE /v1/endpoints/{endpoint_id}", "delete_endpoint", "Delete an endpoint").empty_response(204),
        )
        .with(list_attempts, attempts_op.query::<Paging>().response::<List<DeliveryAttempt>>(200))
        .with(
            enable_endpoint,
            op("POST /v1/endpoints/{endpoint_id}/enable", "enable_endpoint", "Enable an endpoint")
                .response::<EndpointView>(200),
        )
        .with(
            rotate_endpoint_secret,
            op("POST /v1/endpoints/{endpoint_id}/rotate-secret", "rotate_endpoint_secret", "Rotate its secret")
                .response::<EndpointSecret>(200),
        )
        .with(
            send_test_event,
            op("POST /v1/endpoints/{endpoint_id}/test", "test_endpoint", "Send a test event")
                .response::<TestEvent>(202),
        )
        .with(replay_events, replay_op.body::<ReplayRequest>().response::<Replayed>(200))
        .with(
            get_webhook_secret,
            op("GET /v1/webhook-secret", "get_webhook_secret", "The secret for `webhook_url` notifications")
                .response::<Secret>(200),
        )
        .with(
            rotate_webhook_secret,
            op("POST /v1/webhook-secret/rotate", "rotate_webhook_secret", "Rotate that secret").response::<Secret>(200),
        )
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct NewEndpoint {
    url: String,
    /// `job.completed`, `job.failed`, `*`, or any that the operator publishes.
    topics: Vec<Topic>,
    /// Sent with every delivery, and stored encrypted.
    headers: Option<Headers>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct EndpointChanges {
    url: Option<String>,
    topics: Option<Vec<Topic>>,
    /// Replaces them all.
    headers: Option<Headers>,
}

#[derive(Serialize, JsonSchema)]
struct EndpointSecret {
    endpoint_id: EndpointId,
    /// Shown only now.
    secret: String,
}

#[derive(Serialize, JsonSchema)]
struct Secret {
    secret: String,
}

#[derive(Serialize, JsonSchema)]
struct TestEvent {
    event_id: EventId,
}

fn validate_endpoint(
    gate: &Gate,
    url: Option<&String>,
    topics: Option<&Vec<Topic>>,
    headers: Option<&Headers>,
) -> ApiResult<()> {
    if let Some(Err(error)) = url.map(|url| address::check_url(url, gate.stores.settings.allow_private_webhooks)) {
        return Err(Rejection::structure("/url", error).into());
    }
    if topics.is_some_and(|topics| {
        !(1..=MAX_TOPIC_BYTES).contains(&topics.iter().map(|topic| topic.as_str().len() + 1).sum())
    }) {
        return Err(Rejection::structure("/topics", "expected at least one topic, and at most 2 KiB of them").into());
    }
    let mut header_bytes = 0;
    for (name, value) in headers.into_iter().flatten() {
        header_bytes += name.len() + value.len() + 4;
        let error_message = match HeaderName::try_from(name) {
            _ if header_bytes > MAX_HEADER_BYTES => "the headers are over 8 KiB",
            Err(_) => "this is not a header's name",
            Ok(name) if RESERVED_HEADERS.contains(&name.as_str()) => "this header cannot be set",
            Ok(_) if HeaderValue::try_from(value).is_err() => {
                "a header's value cannot hold a line break or a control character"
            }
            Ok(_) => continue,
        };
        return Err(Rejection::structure(format!("/headers/{}", escape_pointer(name)), error_message).into());
    }
    Ok(())
}

async fn decrypt_secret(gate: &Gate, caller: &Caller, secret: &SigningSecret) -> ApiResult<String> {
    Ok(secret.decrypt_current(gate.stores.secrets.get_data_key().await?, caller.tenant())?.expose_secret().to_owned())
}

async fn build_endpoint_view(gate: &Gate, endpoint: Endpoint) -> ApiResult<Json<EndpointView>> {
    Ok(Json(EndpointView::new(endpoint, gate.stores.secrets.get_data_key().await?)?))
}

/// Applies `edit` to the endpoint, as a change by the caller's key.
async fn modify_endpoint(
    gate: &Gate,
    caller: &Caller,
    id: &EndpointId,
    edit: impl Fn(&mut Endpoint),
) -> ApiResult<Endpoint> {
    gate.limits.acquire_request_permit(&caller.limits).await?;
    let changed = gate.stores.endpoints.update_endpoint(caller.tenant(), id, |endpoint| {
        edit(endpoint);
        endpoint.record_change(&caller.key.key_id);
    });
    let endpoint = changed.await?.ok_or_else(|| Rejection::not_found("endpoint"))?;
    caller.disable_endpoints_if_revoked(gate).await?;
    Ok(endpoint)
}

async fn create_endpoint(
    State(gate): GateState,
    Extension(caller): AuthenticatedCaller,
    body: Body,
) -> ApiResult<(StatusCode, Json<EndpointSecret>)> {
    gate.limits.acquire_request_permit(&caller.limits).await?;
    let NewEndpoint { url, topics, headers } = body.json()?;
    validate_endpoint(&gate, Some(&url), Some(&topics), headers.as_ref())?;
    let (stores, tenant) = (&gate.stores, caller.tenant());
    let key = stores.secrets.get_data_key().await?;
    let endpoint = Endpoint {
        endpoint_id: EndpointId::random(),
        tenant: tenant.clone(),
        key_id: caller.key.key_id.clone(),
        url,
        topics,
        headers: headers.map(|headers| key.encrypt(tenant.as_str(), &headers)),
        secret: SigningSecret::generate(key, tenant),
        status: EndpointStatus::Enabled,
        generation: 0,
        revision: random_hex::<8>(),
        consecutive_failures: 0,
        failing_since: None,
        created_at: stores.clock.now(),
        editors: Some([Editor::Key(caller.key.key_id.clone())].into()),
        revoked_editors: Default::default(),
    };
    if !stores.endpoints.insert_endpoint(&endpoint).await? {
        let detail = format!("a tenant may have {} endpoints; delete one first", limits::ENDPOINTS_PER_TENANT);
        return Err(Rejection::new(Code::Conflict, detail).into());
    }
    caller.disable_endpoints_if_revoked(&gate).await?;
    let secret = decrypt_secret(&gate, &caller, &endpoint.secret).await?;
    Ok((StatusCode::CREATED, Json(EndpointSecret { endpoint_id: endpoint.endpoint_id, secret })))
}

async fn list_endpoints(
    State(gate): GateState,
    Extension(caller): AuthenticatedCaller,
    Params(paging): Params<OffsetPaging>,
) -> ApiResult<Json<List<EndpointView>>> {
    endpoints::list_endpoints(&gate.stores, caller.tenant(), paging).await
}

async fn get_endpoint(
    State(gate): GateState,
    Extension(caller): AuthenticatedCaller,
    Ids(id): Ids<EndpointId>,
) -> ApiResult<Json<EndpointView>> {
    build_endpoint_view(&gate, endpoints::get_endpoint(&gate.stores, caller.tenant(), &id).await?).await
}

async fn update_endpoint(
    State(gate): GateState,
    Extension(caller): AuthenticatedCaller,
    Ids(id): Ids<EndpointId>,
    body: Body,
) -> ApiResult<Json<EndpointView>> {
    let EndpointChanges { url, topics, headers } = body.json()?;
    validate_endpoint(&gate, url.as_ref(), topics.as_ref(), headers.as_ref())?;
    let key = gate.stores.secrets.get_data_key().await?;
    let headers = headers.map(|headers| key.encrypt(caller.tenant().as_str(), &headers));
    let edit = |endpoint: &mut Endpoint| {
        url.iter().for_each(|url| endpoint.url.clone_from(url));
        topics.iter().for_each(|topics| endpoint.topics.clone_from(topics));
        endpoint.headers = headers.clone().or(endpoint.headers.take());
    };
    build_endpoint_view(&gate, modify_endpoint(&gate, &caller, &id, edit).await?).await
}

async fn delete_endpoint(
    State(gate): GateState,
    Extension(caller): AuthenticatedCaller,
    Ids(id): Ids<EndpointId>,
) -> ApiResult<StatusCode> {
    endpoints::get_endpoint(&gate.stores, caller.tenant(), &id).await?;
    gate.stores.endpoints.delete_endpoint(caller.tenant(), &id).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn list_attempts(
    State(gate): GateState,
    Extension(caller): AuthenticatedCaller,
    Ids(id): Ids<EndpointId>,
    Params(paging): Params<Paging>,
) -> ApiResult<Json<List<DeliveryAttempt>>> {
    endpoints::list_attempts(&gate.stores, caller.tenant(), &id, paging).await
}

async fn enable_endpoint(
    State(gate): GateState,
    Extension(caller): AuthenticatedCaller,
    Ids(id): Ids<EndpointId>,
) -> ApiResult<Json<EndpointView>> {
    build_endpoint_view(&gate, modify_endpoint(&gate, &caller, &id, Endpoint::enable).await?).await
}

async fn rotate_endpoint_secret(
    State(gate): GateState,
    Extension(caller): AuthenticatedCaller,
    Ids(id): Ids<EndpointId>,
) -> ApiResult<Json<EndpointSecret>> {
    let (key, now) = (gate.stores.secrets.get_data_key().await?, gate.stores.clock.now());
    let endpoint =
        modify_endpoint(&gate, &caller, &id, |it| it.secret = it.secret.rotated(key, &it.tenant, now)).await?;
    Ok(Json(EndpointSecret { secret: decrypt_secret(&gate, &caller, &endpoint.secret).await?, endpoint_id: id }))
}

async fn send_test_event(
    State(gate): GateState,
    Extension(caller): AuthenticatedCaller,
    Ids(id): Ids<EndpointId>,
) -> ApiResult<(StatusCode, Json<TestEvent>)> {
    gate.limits.acquire_request_permit(&caller.limits).await?;
    endpoints::get_enabled_endpoint(&gate.stores, caller.tenant(), &id).await?;
    let (event_id, body) = (EventId::random(), json!({"test": true, "endpoint_id": id}).to_string());
    let event =
        Event { topic: "endpoint.test".parse().expect("a valid topic"), body, created_at: gate.stores.clock.now() };
    jobspine::webhooks::publish_event(&gate.stores, caller.tenant(), &event_id, event, Some(&id)).await?;
    Ok((StatusCode::ACCEPTED, Json(TestEvent { event_id })))
}

async fn replay_events(
    State(gate): GateState,
    Extension(caller): AuthenticatedCaller,
    Ids(id): Ids<EndpointId>,
    body: Body,
) -> ApiResult<Json<Replayed>> {
    gate.limits.acquire_request_permit(&caller.limits).await?;
    let request: ReplayRequest = body.json()?;
    let endpoint = request.validate(&gate.stores, caller.tenant(), &id).await?;
    endpoints::replay_deliveries(&gate.stores, &endpoint, request).await
}

async fn get_webhook_secret(State(gate): GateState, Extension(caller): AuthenticatedCaller) -> ApiResult<Json<Secret>> {
    Ok(Json(Secret {
        secret: decrypt_secret(&gate, &caller, &gate.stores.endpoints.get_tenant_secret(caller.tenant()).await?)
            .await?,
    }))
}

async fn rotate_webhook_secret(
    State(gate): GateState,
    Extension(caller): AuthenticatedCaller,
) -> ApiResult<Json<Secret>> {
    gate.limits.acquire_request_permit(&caller.limits).await?;
    Ok(Json(Secret {
        secret: decrypt_secret(&gate, &caller, &gate.stores.endpoints.rotate_tenant_secret(caller.tenant()).await?)
            .await?,
    }))
}
