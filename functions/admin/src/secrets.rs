//! Provider API keys, and rotation of the admin key and the signing key.

use axum::{Json, extract::State};
use http::StatusCode;
use jobspine::{
    api::{ApiResult, Body, Ids, List, OffsetPaging, Operation, Params},
    model::{Code, Rejection, limits, random_hex},
    signing::{Jwk, SigningKey},
    store::{PublishedKey, StackSecret, Stores},
};
use schemars::JsonSchema;
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{AdminRoutes, AdminState, audit::Auditor};

pub fn add_routes(api: AdminRoutes) -> AdminRoutes {
    let op = Operation::new;
    api.with(
        set_secret,
        op("PUT /admin/v1/secrets/{name}", "set_secret", "Store a provider's key").body::<Secret>().empty_response(204),
    )
    .with(
        rotate_admin_key,
        op("POST /admin/v1/admin-key/rotate", "rotate_admin_key", "Replace the admin key").response::<AdminKey>(200),
    )
    .with(
        list_signing_keys,
        op("GET /admin/v1/signing-keys", "list_signing_keys", "Signing keys, newest first")
            .query::<OffsetPaging>()
            .response::<List<PublishedKey>>(200),
    )
    .with(
        rotate_signing_key,
        op("POST /admin/v1/signing-keys/rotate", "rotate_signing_key", "Sign with a new key").response::<Jwk>(200),
    )
    .with(
        revoke_signing_key,
        op(
            "DELETE /admin/v1/signing-keys/{kid}",
            "revoke_signing_key",
            "Revoke a signing key, invalidating its envelopes",
        )
        .empty_response(204),
    )
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Secret {
    #[schemars(with = "String")]
    value: SecretString,
}

#[derive(Serialize, JsonSchema)]
struct AdminKey {
    key: String,
}

/// Adds the signing key's public key to the key set. No function signs with an unpublished key.
pub async fn publish_signing_key(stores: &Stores) -> anyhow::Result<()> {
    stores.signing_keys.publish_key(&stores.secrets.get_signing_key().await?.public).await
}

async fn set_secret(
    State(admin): AdminState,
    auditor: Auditor,
    Ids(name): Ids<String>,
    body: Body,
) -> ApiResult<StatusCode> {
    let Secret { value } = body.json()?;
    if !limits::is_name(&name) {
        return Err(Rejection::new(Code::GateStructure, "a secret's name is 1 to 64 of A-Z a-z 0-9 _ -").into());
    }
    let value = value.expose_secret().trim_start_matches('\u{feff}').trim();
    if !(1..=8192).contains(&value.len()) || value.contains(char::is_control) {
        return Err(Rejection::structure("/value", "expected one line of at most 8 KiB").into());
    }
    auditor.record_action(json!({"secret_name": name})).await?;
    admin.stores.secrets.put_secret(StackSecret::Provider(&name), &value.into()).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn rotate_admin_key(State(admin): AdminState, auditor: Auditor) -> ApiResult<Json<AdminKey>> {
    let old_secret = admin.stores.secrets.get_secret(StackSecret::Admin).await?;
    let mut login: Value =
        old_secret.and_then(|old_secret| serde_json::from_str(old_secret.expose_secret()).ok()).unwrap_or_default();
    let key = random_hex::<24>();
    login["key"] = key.clone().into();
    auditor.record_action(json!({"secret_name": "admin"})).await?;
    admin.stores.secrets.put_secret(StackSecret::Admin, &login.to_string().into()).await?;
    Ok(Json(AdminKey { key }))
}

async fn list_signing_keys(
    State(admin): AdminState,
    Params(paging): Params<OffsetPaging>,
) -> ApiResult<Json<List<PublishedKey>>> {
    let mut keys = admin.stores.signing_keys.list_keys().await?;
    keys.sort_by_key(|key| std::cmp::Reverse(key.created_at));
    paging.select_page(keys)
}

async fn rotate_signing_key(State(admin): AdminState, auditor: Auditor) -> ApiResult<Json<Jwk>> {
    let secret = SecretString::from(random_hex::<32>());
    let public_key = SigningKey::from_secret(&secret).public;
    auditor.record_action(json!({"kid": public_key.kid})).await?;
    // Publish before storing the secret, so that no envelope is signed with a key that is missing from the key set.
    admin.stores.signing_keys.publish_key(&public_key).await?;
    admin.stores.secrets.put_secret(StackSecret::Signing, &secret).await?;
    Ok(Json(public_key))
}

async fn revoke_signing_key(
    State(admin): AdminState,
    auditor: Auditor,
    Ids(kid): Ids<String>,
) -> ApiResult<StatusCode> {
    let (stores, conflict) = (&admin.stores, |detail: String| Err(Rejection::new(Code::Conflict, detail).into()));
    let keys = stores.signing_keys.list_keys().await?;
    let key = keys.iter().find(|key| key.jwk.kid == kid).ok_or_else(|| Rejection::not_found("signing key"))?;
    let retired_at = keys.iter().map(|other| other.created_at).filter(|created_at| *created_at > key.created_at).min();
    let remaining_delay = retired_at.map(|at| (at + stores.settings.cache_ttl * 2).since(stores.clock.now()));
    match remaining_delay {
        Some(remaining_delay) if !remaining_delay.is_zero() => {
            conflict(format!("workers may still sign with this key; try again in {} s", remaining_delay.as_secs() + 1))
        }
        _ if stores.secrets.get_signing_key().await?.public.kid == kid => {
            conflict("this key is in use; rotate it first".to_owned())
        }
        _ => {
            auditor.record_action(json!({"kid": kid})).await?;
            stores.signing_keys.revoke_key(&kid).await?;
            Ok(StatusCode::NO_CONTENT)
        }
    }
}
