//! The parts of the endpoints API that the tenant API and the operator API share.

use axum::Json;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{ApiResult, List, OffsetPaging, Paging, decode_cursor, encode_cursor};
use crate::{
    model::{Code, EndpointId, EventId, KeyId, Rejection, TenantId, Time, Topic},
    signing::DataKey,
    store::{DeliveryAttempt, Endpoint, EndpointStatus, Range, ReopenFilter, Stores},
    webhooks::{replay_events, replay_undelivered},
};

#[derive(Debug, Serialize, JsonSchema)]
#[schemars(rename = "Endpoint")]
pub struct EndpointView {
    pub endpoint_id: EndpointId,
    pub url: String,
    pub topics: Vec<Topic>,
    /// Their values are never shown again.
    pub header_names: Vec<String>,
    pub status: EndpointStatus,
    pub consecutive_failures: u32,
    pub key_id: KeyId,
    pub created_at: Time,
}

impl EndpointView {
    pub fn new(endpoint: Endpoint, key: &DataKey) -> anyhow::Result<Self> {
        let header_names = endpoint.decrypt_headers(key)?.into_keys().collect();
        let Endpoint { endpoint_id, url, topics, status, consecutive_failures, key_id, created_at, .. } = endpoint;
        Ok(Self { endpoint_id, url, topics, header_names, status, consecutive_failures, key_id, created_at })
    }
}

/// Give one of `event_id` and `since`.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ReplayRequest {
    /// Sent again even if it was delivered.
    pub event_id: Option<EventId>,
    /// Every event that has failed since then and is still undelivered.
    pub since: Option<Time>,
    pub cursor: Option<String>,
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct Replayed {
    pub replayed: usize,
    /// Send the request again with this, until it is null.
    pub next_cursor: Option<String>,
}

pub async fn get_endpoint(stores: &Stores, tenant: &TenantId, id: &EndpointId) -> ApiResult<Endpoint> {
    Ok(stores.endpoints.get_endpoint(tenant, id).await?.ok_or_else(|| Rejection::not_found("endpoint"))?)
}

pub async fn get_enabled_endpoint(stores: &Stores, tenant: &TenantId, id: &EndpointId) -> ApiResult<Endpoint> {
    let endpoint = get_endpoint(stores, tenant, id).await?;
    if endpoint.status == EndpointStatus::Disabled {
        return Err(Rejection::new(Code::Conflict, "the endpoint is disabled; its owner must enable it first").into());
    }
    Ok(endpoint)
}

pub async fn list_endpoints(
    stores: &Stores,
    tenant: &TenantId,
    paging: OffsetPaging,
) -> ApiResult<Json<List<EndpointView>>> {
    let (mut endpoints, key) =
        futures::try_join!(stores.endpoints.list_endpoints(tenant), stores.secrets.get_data_key())?;
    endpoints.sort_by_key(|endpoint| std::cmp::Reverse(endpoint.created_at));
    let views: anyhow::Result<Vec<_>> =
        endpoints.into_iter().map(|endpoint| EndpointView::new(endpoint, key)).collect();
    paging.select_page(views?)
}

pub async fn list_attempts(
    stores: &Stores,
    tenant: &TenantId,
    id: &EndpointId,
    paging: Paging,
) -> ApiResult<Json<List<DeliveryAttempt>>> {
    let range = paging.range()?;
    Ok(List::from_page(
        stores.attempt_log.list_for_endpoint(&get_endpoint(stores, tenant, id).await?, &range).await?,
        |attempt| attempt,
    ))
}

impl ReplayRequest {
    /// Returns the endpoint to replay to.
    pub async fn validate(&self, stores: &Stores, tenant: &TenantId, id: &EndpointId) -> ApiResult<Endpoint> {
        let endpoint = get_enabled_endpoint(stores, tenant, id).await?;
        if self.event_id.is_some() == self.since.is_some() {
            return Err(Rejection::structure("", "give one of `event_id` and `since`").into());
        }
        Ok(endpoint)
    }
}

pub async fn replay_deliveries(
    stores: &Stores,
    endpoint: &Endpoint,
    request: ReplayRequest,
) -> ApiResult<Json<Replayed>> {
    let (replayed, next) = match request.event_id {
        Some(event_id) => match replay_events(stores, endpoint, vec![event_id], ReopenFilter::Any).await? {
            0 => {
                return Err(
                    Rejection::new(Code::NotFound, "the endpoint has no such event, or it is being sent now").into()
                );
            }
            replayed => (replayed, None),
        },
        None => {
            let after = request.cursor.as_deref().map(decode_cursor).transpose()?;
            // Newest first, so the cursor never reaches the attempts that this replay causes.
            let range = Range { since: request.since, after, limit: 2000, ..Range::default() };
            replay_undelivered(stores, endpoint, &range).await?
        }
    };
    Ok(Json(Replayed { replayed, next_cursor: next.map(encode_cursor) }))
}
