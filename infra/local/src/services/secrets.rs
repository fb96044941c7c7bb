//! The four calls of Secrets Manager that Jobspine makes, on a private file.

use std::{collections::BTreeMap, path::Path, sync::Arc};

use anyhow::Result;
use axum::Router;
use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use jobspine::{model::random_hex, store::StackSecret};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::SECRET_PREFIX;
use crate::write_private;

type Secrets = BTreeMap<String, String>;

pub fn build_router(data_dir: &Path) -> Result<Router> {
    let path = data_dir.join("secrets.json");
    if !path.exists() {
        let admin = json!({"key": random_hex::<24>()}).to_string();
        let generated = [
            (StackSecret::Signing, random_hex::<32>()),
            (StackSecret::Data, random_hex::<32>()),
            (StackSecret::Admin, admin),
        ];
        let secrets: Secrets = generated.into_iter().map(|(name, value)| (name.to_id(SECRET_PREFIX), value)).collect();
        write_private(&path, &serde_json::to_string(&secrets)?)?;
    }
    let secrets = Arc::new(Mutex::new(serde_json::from_slice::<Secrets>(&std::fs::read(&path)?)?));
    Ok(Router::new().fallback(async move |headers: HeaderMap, body: Bytes| {
        let operation = headers.get("x-amz-target").and_then(|target| target.to_str().ok()?.rsplit('.').next());
        match handle_operation(
            &mut secrets.lock(),
            &path,
            operation.unwrap_or_default(),
            &serde_json::from_slice(&body).unwrap_or_default(),
        ) {
            Ok(response) => (StatusCode::OK, response.to_string()),
            Err(kind) => (StatusCode::BAD_REQUEST, json!({"__type": kind}).to_string()),
        }
    }))
}

fn handle_operation(
    secrets: &mut Secrets,
    path: &Path,
    operation: &str,
    request: &Value,
) -> Result<Value, &'static str> {
    let id = request["SecretId"].as_str().or(request["Name"].as_str()).ok_or("InvalidRequestException")?;
    if let ("PutSecretValue" | "CreateSecret", Some(value)) = (operation, request["SecretString"].as_str()) {
        secrets.insert(id.to_owned(), value.to_owned());
        write_private(path, &json!(secrets).to_string()).map_err(|_| "InternalServiceError")?;
    }
    // A provider's key that was never stored comes from the environment variable of that name.
    let from_environment = || std::env::var(id.strip_prefix(&StackSecret::Provider("").to_id(SECRET_PREFIX))?).ok();
    let value = secrets
        .get(id)
        .cloned()
        .or_else(from_environment)
        .filter(|it| !it.is_empty())
        .ok_or("ResourceNotFoundException")?;
    Ok(if operation == "GetSecretValue" { json!({"Name": id, "SecretString": value}) } else { json!({"Name": id}) })
}
