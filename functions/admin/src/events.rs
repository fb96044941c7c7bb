//! Publishing events, and the operator's control of a tenant's endpoints.

use axum::{Json, extract::State};
use http::StatusCode;
use jobspine::{
    api::{
        ApiResult, Body, Ids, List, OffsetPaging, Operation, Paging, Params,
        endpoints::{self, EndpointView, ReplayRequest, Replayed},
    },
    model::{Code, EndpointId, EventId, JobId, Rejection, Status, TenantId, Topic, limits},
    store::{DeliveryAttempt, Endpoint, EndpointStatus, Event},
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{json, value::RawValue};

use crate::{AdminRoutes, AdminState, audit::Auditor, tenants};

pub fn add_routes(api: AdminRoutes) -> AdminRoutes {
    let op = Operation::new;
    let attempts_op =
        op("GET /admin/v1/tenants/{tenant}/endpoints/{endpoint_id}/attempts", "list_attempts", "Its attempt log");
    let replay_op =
        op("POST /admin/v1/tenants/{tenant}/endpoints/{endpoint_id}/replay", "replay_events", "Send events again");
    let disable_op = op(
        "POST /admin/v1/tenants/{tenant}/endpoints/{endpoint_id}/disable",
        "disable_endpoint",
        "Disable an endpoint",
    );
    let delete_op =
        op("DELETE /admin/v1/tenants/{tenant}/endpoints/{endpoint_id}", "delete_endpoint", "Delete an endpoint");
    api.with(
        publish_event,
        op("POST /admin/v1/events", "publish_event", "Publish to a tenant's endpoints")
            .body::<NewEvent>()
            .response::<PublishedEvent>(202),
    )
    .with(
        list_endpoints,
        op("GET /admin/v1/tenants/{tenant}/endpoints", "list_endpoints", "A tenant's endpoints")
            .query::<OffsetPaging>()
            .response::<List<EndpointView>>(200),
    )
    .with(list_attempts, attempts_op.query::<Paging>().response::<List<DeliveryAttempt>>(200))
    .with(replay_events, replay_op.body::<ReplayRequest>().response::<Replayed>(200))
    .with(disable_endpoint, disable_op.response::<EndpointView>(200))
    .with(delete_endpoint, delete_op.empty_response(204))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct NewEvent {
    tenant: TenantId,
    topic: Topic,
    /// The delivery's body, byte for byte. At most 256 KiB.
    payload: Box<RawValue>,
    /// Makes it safe to send the request again.
    event_id: Option<EventId>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Published")]
struct PublishedEvent {
    event_id: EventId,
    deliveries: usize,
}

async fn publish_event(
    State(admin): AdminState,
    auditor: Auditor,
    body: Body,
) -> ApiResult<(StatusCode, Json<PublishedEvent>)> {
    let NewEvent { tenant, topic, payload, event_id } = body.json()?;
    let event_id = event_id.unwrap_or_else(EventId::random);
    if topic.as_str() == "*" || [Status::Completed, Status::Failed].map(Topic::of_job).contains(&topic) {
        return Err(
            Rejection::structure("/topic", format!("topic `{}` is reserved by Jobspine", topic.as_str())).into()
        );
    } else if event_id.as_str().parse::<JobId>().is_ok() {
        return Err(Rejection::structure(
            "/event_id",
            "`event_id` must not be a job id, which is reserved for that job's event",
        )
        .into());
    } else if payload.get().len() > limits::EVENT_BYTES {
        return Err(Rejection::new(Code::GateSize, format!("the payload is over {} bytes", limits::EVENT_BYTES))
            .at("/payload")
            .into());
    }
    tenants::require_tenant(&admin, &tenant).await?;
    auditor.record_action(json!({"tenant": tenant, "topic": topic, "event_id": event_id})).await?;
    let event = Event { topic, body: payload.get().to_owned(), created_at: admin.stores.clock.now() };
    let deliveries = jobspine::webhooks::publish_event(&admin.stores, &tenant, &event_id, event, None).await?;
    Ok((StatusCode::ACCEPTED, Json(PublishedEvent { event_id, deliveries })))
}

async fn list_endpoints(
    State(admin): AdminState,
    Ids(tenant): Ids<TenantId>,
    Params(paging): Params<OffsetPaging>,
) -> ApiResult<Json<List<EndpointView>>> {
    endpoints::list_endpoints(&admin.stores, &tenant, paging).await
}

async fn list_attempts(
    State(admin): AdminState,
    Ids((tenant, id)): Ids<(TenantId, EndpointId)>,
    Params(paging): Params<Paging>,
) -> ApiResult<Json<List<DeliveryAttempt>>> {
    endpoints::list_attempts(&admin.stores, &tenant, &id, paging).await
}

async fn replay_events(
    State(admin): AdminState,
    auditor: Auditor,
    Ids((tenant, id)): Ids<(TenantId, EndpointId)>,
    body: Body,
) -> ApiResult<Json<Replayed>> {
    let request: ReplayRequest = body.json()?;
    let endpoint = request.validate(&admin.stores, &tenant, &id).await?;
    let target = json!({"tenant": tenant, "endpoint_id": id, "event_id": request.event_id, "since": request.since});
    auditor.record_action(target).await?;
    endpoints::replay_deliveries(&admin.stores, &endpoint, request).await
}

async fn disable_endpoint(
    State(admin): AdminState,
    auditor: Auditor,
    Ids((tenant, id)): Ids<(TenantId, EndpointId)>,
) -> ApiResult<Json<EndpointView>> {
    let stores = &admin.stores;
    endpoints::get_endpoint(stores, &tenant, &id).await?;
    auditor.record_action(json!({"tenant": tenant, "endpoint_id": id})).await?;
    let disable = |endpoint: &mut Endpoint| endpoint.status = EndpointStatus::Disabled;
    let endpoint = stores.endpoints.update_endpoint(&tenant, &id, disable).await?;
    let endpoint = endpoint.ok_or_else(|| Rejection::not_found("endpoint"))?;
    Ok(Json(EndpointView::new(endpoint, stores.secrets.get_data_key().await?)?))
}

async fn delete_endpoint(
    State(admin): AdminState,
    auditor: Auditor,
    Ids((tenant, id)): Ids<(TenantId, EndpointId)>,
) -> ApiResult<StatusCode> {
    endpoints::get_endpoint(&admin.stores, &tenant, &id).await?;
    auditor.record_action(json!({"tenant": tenant, "endpoint_id": id})).await?;
    admin.stores.endpoints.delete_endpoint(&tenant, &id).await?;
    Ok(StatusCode::NO_CONTENT)
}
