//! Routes that require no API key.

use std::{sync::Arc, time::Duration};

use axum::{Json, extract::State};
use jobspine::{
    api::{ApiResult, Operation, Routes},
    signing::Jwks,
};
use serde_json::{Value, json};

use crate::{Gate, GateState};

pub fn add_routes(routes: Routes<Arc<Gate>>) -> Routes<Arc<Gate>> {
    let operation = Operation::new("GET /.well-known/jwks.json", "get_jwks", "The keys that sign envelopes");
    routes.with(get_jwks, operation.public().response::<Jwks>(200))
}

async fn get_jwks(State(gate): GateState) -> ApiResult<Json<Arc<Jwks>>> {
    // The cache age is short because a new key must be served by the time its first envelope is.
    Ok(Json(gate.stores.signing_keys.get_jwks_within(Duration::from_millis(200)).await?))
}

/// Returns the OpenAPI document. Each input schema is a component, and `x-job-types` maps job types to components.
pub async fn get_openapi(State(gate): GateState) -> ApiResult<Json<Value>> {
    let mut document = Operation::build_document("Jobspine", gate.operations.get().map_or(&[], Vec::as_slice));
    let catalog = gate.stores.config.get_catalog().await?;
    let definitions = futures::future::try_join_all(
        catalog.job_types.values().map(|sha256| gate.stores.config.get_definition(sha256)),
    );
    for definition in definitions.await? {
        for (version, schema) in &definition.schemas {
            let sanitized_version: String =
                version.chars().map(|c| if c.is_ascii_alphanumeric() { c } else { '_' }).collect();
            let name = format!("Input_{}_{sanitized_version}", definition.name);
            let base_ref = format!("#/components/schemas/{name}");
            document["components"]["schemas"][&name] = rebase_schema_refs(schema.clone(), &base_ref);
            document["x-job-types"][&definition.name][version] = json!({"$ref": base_ref});
        }
    }
    Ok(Json(document))
}

/// Rewrites the schema's local `$ref` values to be relative to `base_ref`, and removes `$id`.
fn rebase_schema_refs(schema: Value, base_ref: &str) -> Value {
    match schema {
        Value::Array(items) => items.into_iter().map(|item| rebase_schema_refs(item, base_ref)).collect(),
        Value::Object(members) => Value::Object(
            (members.into_iter().filter(|(name, value)| !(name == "$id" && value.is_string())))
                .map(|(name, value)| {
                    match value.as_str().and_then(|it| it.strip_prefix('#')).filter(|_| name == "$ref") {
                        Some(pointer) => (name, format!("{base_ref}{pointer}").into()),
                        None => (name, rebase_schema_refs(value, base_ref)),
                    }
                })
                .collect(),
        ),
        other => other,
    }
}
