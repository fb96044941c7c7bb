//! Authentication for the operator API: the admin key, or a console session that was created with it.

use std::time::Duration;

use axum::{
    Json,
    extract::{Request, State},
    middleware::Next,
    response::IntoResponse,
};
use http::{HeaderMap, Method, StatusCode, header};
use jobspine::{
    api::{ApiResult, Body, get_bearer_token},
    model::{Code, Digest, Rejection, RequestError, Time, random_hex},
    signing::{Ciphertext, secrets_match},
};
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::{Admin, AdminState};

const COOKIE_NAME: &str = "jobspine_session";
const SESSION_LIFETIME: Duration = Duration::from_secs(12 * 3600);

#[derive(Serialize, Deserialize)]
struct Session {
    expires_at: Time,
    csrf_token: String,
}

fn unauthorized_error() -> RequestError {
    Rejection::new(Code::GateAuth, "this needs the admin key").into()
}

/// Returns the encryption owner of session cookies. It includes the admin key's digest, so rotating the key invalidates
/// every session.
async fn get_encryption_owner(admin: &Admin) -> ApiResult<String> {
    Ok(format!("session {}", Digest::of(admin.stores.secrets.get_admin_key().await?.expose_secret())))
}

async fn verify_admin_key(admin: &Admin, provided_key: &str) -> ApiResult<()> {
    if secrets_match(provided_key, admin.stores.secrets.get_admin_key().await?.expose_secret()) {
        Ok(())
    } else {
        Err(unauthorized_error())
    }
}

async fn authenticate_session(admin: &Admin, headers: &HeaderMap) -> ApiResult<Session> {
    let mut cookies =
        headers.get_all(header::COOKIE).iter().filter_map(|it| it.to_str().ok()).flat_map(|it| it.split(';'));
    let encrypted_session = cookies
        .find_map(|cookie| cookie.trim().strip_prefix(COOKIE_NAME)?.strip_prefix('='))
        .ok_or_else(unauthorized_error)?;
    let session = admin
        .stores
        .secrets
        .get_data_key()
        .await?
        .decrypt::<Session>(&get_encryption_owner(admin).await?, &Ciphertext(encrypted_session.to_owned()))
        .ok();
    let session =
        session.filter(|session| admin.stores.clock.now() < session.expires_at).ok_or_else(unauthorized_error)?;
    if admin.stores.sessions.is_revoked(&Digest::of(&session.csrf_token)).await? {
        Err(unauthorized_error())
    } else {
        Ok(session)
    }
}

async fn authorize_request(admin: &Admin, method: &Method, headers: &HeaderMap) -> ApiResult<()> {
    if let Some(key) = get_bearer_token(headers) {
        return verify_admin_key(admin, key).await;
    }
    let session = authenticate_session(admin, headers).await?;
    let token = headers.get("x-csrf-token").and_then(|token| token.to_str().ok()).unwrap_or_default();
    if method.is_safe() || secrets_match(token, &session.csrf_token) {
        Ok(())
    } else {
        Err(Rejection::new(Code::Forbidden, "the x-csrf-token header is missing or wrong").into())
    }
}

/// Middleware that requires the admin key or a valid session.
pub async fn require_admin(State(admin): AdminState, request: Request, next: Next) -> ApiResult {
    let (parts, body) = request.into_parts();
    authorize_request(&admin, &parts.method, &parts.headers).await?;
    // No job can exist before the operator's first request, so the key is published before any envelope is signed.
    let initialize = async || {
        futures::try_join!(crate::publish_signing_key(&admin.stores), admin.stores.jobs.start_link_migration())
            .map(drop)
    };
    admin.stack_initialized.get_or_try_init(initialize).await?;
    Ok(next.run(Request::from_parts(parts, body)).await)
}

fn build_cookie_header(admin: &Admin, value: &str, lifetime: Duration) -> [(header::HeaderName, String); 1] {
    // Some browsers discard a Secure cookie that is set over the embedded stack's plain HTTP.
    let secure = if admin.stores.settings.is_embedded { "" } else { "; Secure" };
    let cookie = format!(
        "{COOKIE_NAME}={value}; Path=/admin; HttpOnly; SameSite=Strict; Max-Age={}{secure}",
        lifetime.as_secs()
    );
    [(header::SET_COOKIE, cookie)]
}

pub async fn sign_in(State(admin): AdminState, body: Body) -> ApiResult {
    #[derive(Deserialize)]
    struct SignIn {
        key: SecretString,
    }
    verify_admin_key(&admin, body.json::<SignIn>()?.key.expose_secret().trim()).await?;
    let session = Session { expires_at: admin.stores.clock.now() + SESSION_LIFETIME, csrf_token: random_hex::<16>() };
    let encrypted_session =
        admin.stores.secrets.get_data_key().await?.encrypt(&get_encryption_owner(&admin).await?, &session);
    Ok((
        build_cookie_header(&admin, &encrypted_session.0, SESSION_LIFETIME),
        Json(json!({"csrf_token": session.csrf_token})),
    )
        .into_response())
}

pub async fn get_session(State(admin): AdminState, headers: HeaderMap) -> ApiResult {
    Ok(Json(json!({"csrf_token": authenticate_session(&admin, &headers).await?.csrf_token})).into_response())
}

pub async fn sign_out(State(admin): AdminState, headers: HeaderMap) -> ApiResult {
    authorize_request(&admin, &Method::DELETE, &headers).await?;
    admin.stores.sessions.revoke_session(&Digest::of(authenticate_session(&admin, &headers).await?.csrf_token)).await?;
    Ok((StatusCode::NO_CONTENT, build_cookie_header(&admin, "", Duration::ZERO)).into_response())
}
