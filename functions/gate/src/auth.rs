//! Authenticates the caller.

use axum::{
    Extension, RequestExt,
    extract::{Request, State},
    middleware::Next,
    response::{IntoResponse, Response},
};
use http::HeaderMap;
use jobspine::{
    api::{ApiResult, Body, IdempotencyKey, get_bearer_token},
    model::{Code, Digest, Rejection, TenantId},
    signing::{ApiKey, secrets_match, webhook},
    store::{KeyRecord, Tenant},
};
use secrecy::{ExposeSecret, SecretString};

use crate::{Gate, GateState};

const INVALID_KEY: &str = "the key is missing, unknown or revoked";

#[derive(Clone)]
pub struct Caller {
    pub key: KeyRecord,
    pub limits: Tenant,
}

pub type AuthenticatedCaller = Extension<Caller>;

impl Caller {
    pub fn tenant(&self) -> &TenantId {
        &self.key.tenant
    }

    /// Checks the adapter signature, if the key has an adapter secret.
    pub async fn verify_signature(&self, gate: &Gate, headers: &HeaderMap, body: &[u8]) -> ApiResult<()> {
        let Some(encrypted_secret) = &self.key.adapter_secret else { return Ok(()) };
        let secret: SecretString =
            gate.stores.secrets.get_data_key().await?.decrypt(self.key.key_id.as_str(), encrypted_secret)?;
        let verified =
            webhook::verify_standard(secret.expose_secret(), headers, body, gate.stores.clock.now().seconds());
        Ok(verified.map_err(|error| Rejection::new(Code::GateSignature, error))?)
    }

    /// Reads the key without the cache, which can be 15 seconds old.
    async fn is_revoked(&self, gate: &Gate) -> ApiResult<bool> {
        Ok(gate.stores.api_keys.get_key_uncached(&self.key.key_id).await?.is_none_or(|key| key.revoked_at.is_some()))
    }

    /// Call it after changing an endpoint. A concurrent revocation may have listed the endpoints before the change.
    pub async fn disable_endpoints_if_revoked(&self, gate: &Gate) -> ApiResult<()> {
        if self.is_revoked(gate).await? {
            gate.stores.endpoints.disable_endpoints_of_key(self.tenant(), &self.key.key_id).await?;
            return Err(Rejection::new(Code::GateAuth, INVALID_KEY).into());
        }
        Ok(())
    }
}

/// Middleware for a request that changes something. Its key must be unrevoked at this moment, and sign if required.
pub async fn authorize_change(
    State(gate): GateState,
    Extension(caller): AuthenticatedCaller,
    request: Request,
    next: Next,
) -> ApiResult {
    if request.method().is_safe() {
        return Ok(next.run(request).await);
    } else if caller.is_revoked(&gate).await? {
        return Err(Rejection::new(Code::GateAuth, INVALID_KEY).into());
    } else if caller.key.adapter_secret.is_none() {
        return Ok(next.run(request).await);
    }
    let (parts, body) = request.into_parts();
    let Body(body) = Request::new(body).extract().await?;
    caller.verify_signature(&gate, &parts.headers, &body).await?;
    // The signature covers neither the method nor the path, so a captured one could otherwise authorize another route.
    let message_id = IdempotencyKey::from_header(&parts.headers, webhook::STANDARD_ID)?.0.unwrap_or_default();
    let request_id = Digest::of(format!("{} {} {}", parts.method, parts.uri.path(), Digest::of(&body)));
    if !gate.stores.rate_counters.bind_message_id(caller.tenant(), &message_id, request_id.as_str()).await? {
        return Err(Rejection::new(Code::GateSignature, "this webhook-id was used for another request").into());
    }
    Ok(next.run(Request::from_parts(parts, body.into())).await)
}

/// Middleware that requires an active API key, and records each `GATE_` rejection in the ops log with its source.
pub async fn require_api_key(State(gate): GateState, mut request: Request, next: Next) -> Response {
    let source_ip = jobspine::api::get_source_ip(request.extensions());
    let key = match find_key(&gate, request.headers()).await {
        Ok(key) => key,
        Err(error) => return error.into_response(),
    };
    let response = match authenticate_caller(&gate, key.clone()).await {
        Ok(caller) => {
            request.extensions_mut().insert(caller);
            next.run(request).await
        }
        Err(error) => error.into_response(),
    };
    if let Some(rejection) = response.extensions().get::<Rejection>().filter(|it| it.code.as_str().starts_with("GATE_"))
    {
        gate.ops_log.record_rejection(&gate.stores, rejection, key.as_ref(), source_ip).await;
    }
    response
}

/// Also returns a revoked key, so that the ops log can identify the tenant that still uses it.
async fn find_key(gate: &Gate, headers: &HeaderMap) -> ApiResult<Option<KeyRecord>> {
    let Some(provided_key) = get_bearer_token(headers).and_then(ApiKey::parse) else { return Ok(None) };
    let record = gate.stores.api_keys.get_key(&provided_key.id).await?;
    Ok(record.filter(|record| secrets_match(provided_key.hash().as_str(), record.key_sha256.as_str())))
}

async fn authenticate_caller(gate: &Gate, key: Option<KeyRecord>) -> ApiResult<Caller> {
    let reject = |detail| Rejection::new(Code::GateAuth, detail);
    let key = key.filter(|key| key.revoked_at.is_none()).ok_or_else(|| reject(INVALID_KEY))?;
    let limits = gate.stores.tenants.get_tenant(&key.tenant).await?.filter(|tenant| !tenant.suspended);
    Ok(Caller { key, limits: limits.ok_or_else(|| reject("the tenant is suspended"))? })
}
