//! Tenants' API keys.

use axum::{Json, extract::State, response::IntoResponse};
use http::StatusCode;
use jobspine::{
    api::{ApiResult, Body, Ids, List, OffsetPaging, Operation, Params, endpoints::EndpointView},
    model::{KeyId, Rejection, TenantId, Time},
    signing::{ApiKey, webhook},
    store::KeyRecord,
};
use schemars::JsonSchema;
use secrecy::ExposeSecret;
use serde::{Deserialize, Serialize};
use serde_json::{Map, json};

use crate::{AdminRoutes, AdminState, audit::Auditor, tenants};

pub fn add_routes(api: AdminRoutes) -> AdminRoutes {
    let op = Operation::new;
    let revoke_op = op("DELETE /admin/v1/keys/{key_id}", "revoke_key", "Revoke a key, and disable its endpoints");
    api.with(
        create_key,
        op("POST /admin/v1/keys", "create_key", "Make a key").body::<NewKey>().response::<CreatedKey>(201),
    )
    .with(
        list_keys,
        op("GET /admin/v1/keys", "list_keys", "List keys").query::<OffsetPaging>().response::<List<Key>>(200),
    )
    .with(revoke_key, revoke_op.response::<RevokedKey>(200).empty_response(204))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct NewKey {
    tenant: TenantId,
    /// Its requests that change something must be signed with an adapter secret. By default, true if the key replaces
    /// a signed one.
    signed: Option<bool>,
}

#[derive(Serialize, JsonSchema)]
struct CreatedKey {
    key_id: KeyId,
    tenant: TenantId,
    /// Shown only now.
    key: String,
    signed: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    adapter_secret: Option<String>,
}

#[derive(Serialize, JsonSchema)]
struct Key {
    key_id: KeyId,
    tenant: TenantId,
    signed: bool,
    created_at: Time,
    revoked_at: Option<Time>,
}

#[derive(Serialize, JsonSchema)]
struct RevokedKey {
    key_id: KeyId,
    /// The endpoints that the key created or changed. If there are none, the response is 204.
    disabled_endpoints: Vec<EndpointView>,
    /// Their number. `disabled_endpoints` lists as many as fit 2 MiB.
    disabled_count: usize,
}

/// Whether a new key replaces a signed one: all of the tenant's active `keys` are signed, or a signed key was revoked
/// and none has been created since.
fn replaces_signed_key(keys: &[KeyRecord]) -> bool {
    let (active, revoked): (Vec<_>, Vec<_>) = keys.iter().partition(|key| key.revoked_at.is_none());
    let last_created_at = keys.iter().map(|key| key.created_at).max();
    (!active.is_empty() && active.iter().all(|key| key.adapter_secret.is_some()))
        || revoked.iter().any(|key| key.adapter_secret.is_some() && key.revoked_at >= last_created_at)
}

async fn create_key(
    State(admin): AdminState,
    auditor: Auditor,
    body: Body,
) -> ApiResult<(StatusCode, Json<CreatedKey>)> {
    let (stores, NewKey { tenant, signed }) = (&admin.stores, body.json()?);
    tenants::reject_operator_id(&tenant)?;
    let signed = match signed {
        Some(signed) => signed,
        None => {
            let mut keys = stores.api_keys.list_keys().await?;
            keys.retain(|key| key.tenant == tenant);
            replaces_signed_key(&keys)
        }
    };
    let (key, data_key) = (ApiKey::generate(), stores.secrets.get_data_key().await?);
    let adapter_secret = signed.then(|| webhook::generate_secret().expose_secret().to_owned());
    let record = KeyRecord {
        key_id: key.id.clone(),
        tenant: tenant.clone(),
        key_sha256: key.hash(),
        adapter_secret: adapter_secret.as_ref().map(|secret| data_key.encrypt(key.id.as_str(), secret)),
        created_at: stores.clock.now(),
        revoked_at: None,
    };
    auditor.record_action(json!({"tenant": tenant, "key_id": key.id, "signed": signed})).await?;
    stores.tenants.update_tenant(&tenant, &Map::new()).await?;
    stores.api_keys.insert_key(&record).await?;
    let (key_id, key) = (key.id, key.text.expose_secret().to_owned());
    Ok((StatusCode::CREATED, Json(CreatedKey { key_id, tenant, key, signed, adapter_secret })))
}

async fn list_keys(State(admin): AdminState, Params(paging): Params<OffsetPaging>) -> ApiResult<Json<List<Key>>> {
    let mut records = admin.stores.api_keys.list_keys().await?;
    records.sort_by_key(|record| std::cmp::Reverse(record.created_at));
    paging.select_page(records.into_iter().map(
        |KeyRecord { key_id, tenant, adapter_secret, created_at, revoked_at, .. }| Key {
            key_id,
            tenant,
            signed: adapter_secret.is_some(),
            created_at,
            revoked_at,
        },
    ))
}

async fn revoke_key(State(admin): AdminState, auditor: Auditor, Ids(key_id): Ids<KeyId>) -> ApiResult {
    let stores = &admin.stores;
    let key = stores.api_keys.get_key_uncached(&key_id).await?.ok_or_else(|| Rejection::not_found("key"))?;
    auditor.record_action(json!({"tenant": key.tenant, "key_id": key_id})).await?;
    stores.api_keys.revoke_key(&key_id).await?;
    let endpoints = stores.endpoints.disable_endpoints_of_key(&key.tenant, &key_id).await?;
    if endpoints.is_empty() {
        return Ok(StatusCode::NO_CONTENT.into_response());
    }
    let data_key = stores.secrets.get_data_key().await?;
    let (disabled_count, views) = (endpoints.len(), endpoints.into_iter().map(|it| EndpointView::new(it, data_key)));
    let page = OffsetPaging::default().select_page(views.collect::<anyhow::Result<Vec<_>>>()?)?;
    Ok(Json(RevokedKey { key_id, disabled_count, disabled_endpoints: page.0.data }).into_response())
}
