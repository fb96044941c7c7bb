//! OpenAPI 3.1, from the same table that routes requests and the same Rust structs that read and write them.

use http::Method;
use schemars::{JsonSchema, Schema, SchemaGenerator, generate::SchemaSettings, transform::ReplaceBoolSchemas};
use serde_json::{Map, Value, json};

use super::Problem;
use crate::model::{EndpointId, JobId, KeyId, TenantId};

/// Schemas are generated only when the document is requested, so they add nothing to a cold start.
type GenerateSchema = fn(&mut SchemaGenerator) -> Schema;

/// The id of the operation that a request matched, as a request extension.
#[derive(Clone, Copy)]
pub struct OperationId(pub &'static str);

#[derive(Clone)]
pub struct Operation {
    pub(super) method: Method,
    pub(super) path: &'static str,
    pub(super) id: &'static str,
    summary: &'static str,
    body: Option<GenerateSchema>,
    queries: Vec<GenerateSchema>,
    headers: Vec<(&'static str, &'static str)>,
    responses: Vec<(u16, Option<GenerateSchema>)>,
    is_public: bool,
}

impl Operation {
    /// `route` is a method and a path, as in `GET /v1/jobs`.
    pub fn new(route: &'static str, id: &'static str, summary: &'static str) -> Self {
        let (method, path) = route.split_once(' ').expect("`route` is a method and a path");
        let (body, queries, headers, responses, is_public) = Default::default();
        Self {
            method: method.parse().expect("`route` starts with an HTTP method"),
            path,
            id,
            summary,
            body,
            queries,
            headers,
            responses,
            is_public,
        }
    }

    pub fn body<T: JsonSchema>(self) -> Self {
        Self { body: Some(SchemaGenerator::subschema_for::<T>), ..self }
    }

    pub fn query<T: JsonSchema>(mut self) -> Self {
        self.queries.push(T::json_schema);
        self
    }

    pub fn header(mut self, name: &'static str, description: &'static str) -> Self {
        self.headers.push((name, description));
        self
    }

    pub fn idempotent(self) -> Self {
        self.header("Idempotency-Key", "The same key and JSON always return the same job.")
    }

    /// Adds the headers with which a signed key signs, if the operation changes something.
    pub fn with_signature_headers(self) -> Self {
        if self.method.is_safe() {
            return self;
        }
        self.header("webhook-id", "With a signed key: a unique id. It is a submission's default idempotency key.")
            .header("webhook-timestamp", "With a signed key: Unix seconds.")
            .header("webhook-signature", "With a signed key: the Standard Webhooks signature of the body.")
    }

    pub fn response<T: JsonSchema>(mut self, status: u16) -> Self {
        self.responses.push((status, Some(SchemaGenerator::subschema_for::<T>)));
        self
    }

    pub fn empty_response(mut self, status: u16) -> Self {
        self.responses.push((status, None));
        self
    }

    pub fn public(self) -> Self {
        Self { is_public: true, ..self }
    }

    pub(super) fn list_query_names(&self) -> Vec<String> {
        let schemas = self.queries.iter().map(|query| query(&mut SchemaGenerator::default()).to_value());
        let properties = schemas.filter_map(|schema| schema["properties"].as_object().cloned());
        properties.flatten().map(|(name, _)| name).collect()
    }

    pub fn build_document(title: &str, operations: &[Self]) -> Value {
        let settings =
            SchemaSettings::draft2020_12().with(|settings| settings.definitions_path = "/components/schemas".into());
        // Some client generators cannot read `true` as a schema.
        let mut replace_booleans = ReplaceBoolSchemas::default();
        replace_booleans.skip_additional_properties = true;
        let settings = settings.with_transform(replace_booleans);
        let (mut generator, mut paths) = (settings.into_generator(), json!({}));
        for operation in operations {
            paths[operation.path][operation.method.as_str().to_lowercase()] =
                operation.build_operation_object(&mut generator);
        }
        json!({
            "openapi": "3.1.0",
            "info": {"title": title, "version": env!("CARGO_PKG_VERSION")},
            "security": [{"key": []}],
            "paths": paths,
            "components": {
                "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
                "schemas": generator.take_definitions(true),
            },
        })
    }

    fn build_operation_object(&self, generator: &mut SchemaGenerator) -> Value {
        let build_content = |media_type: &str, schema: Schema| json!({media_type: {"schema": schema}});
        let mut responses = Map::new();
        for (status, body) in &self.responses {
            let reason = http::StatusCode::from_u16(*status).ok().and_then(|status| status.canonical_reason());
            let mut response = json!({"description": reason});
            if let Some(body) = body {
                response["content"] = build_content("application/json", body(generator));
            }
            responses.insert(status.to_string(), response);
        }
        for status in ["400", "401", "403", "404", "409", "410", "413", "429", "500", "503"] {
            let problem = build_content("application/problem+json", generator.subschema_for::<Problem>());
            responses.insert(status.into(), json!({"description": "A problem; see its `code`.", "content": problem}));
        }
        let parameters = self.build_parameters(generator);
        let mut operation =
            json!({"operationId": self.id, "summary": self.summary, "parameters": parameters, "responses": responses});
        if let Some(body) = self.body {
            operation["requestBody"] =
                json!({"required": true, "content": build_content("application/json", body(generator))});
        }
        if self.is_public {
            operation["security"] = json!([]);
        }
        operation
    }

    fn build_parameters(&self, generator: &mut SchemaGenerator) -> Vec<Value> {
        let mut parameters = Vec::new();
        for name in self.path.split('/').filter_map(|segment| segment.strip_prefix('{')?.strip_suffix('}')) {
            let schema = match name {
                "job_id" => JobId::json_schema(generator),
                "endpoint_id" => EndpointId::json_schema(generator),
                "key_id" => KeyId::json_schema(generator),
                "tenant" => TenantId::json_schema(generator),
                "n" => u32::json_schema(generator),
                _ => schemars::json_schema!({"type": "string", "pattern": "^[A-Za-z0-9_-]{1,64}$"}),
            };
            parameters.push(json!({"name": name, "in": "path", "required": true, "schema": schema}));
        }
        for query in &self.queries {
            for (name, mut schema) in query(generator).to_value()["properties"].as_object().cloned().unwrap_or_default()
            {
                // An optional parameter is omitted, never null.
                if let Some(kind) = schema["type"].get(0).cloned() {
                    schema["type"] = kind;
                }
                if let Some(Value::Array(values)) = schema.get_mut("enum") {
                    values.retain(|value| !value.is_null());
                }
                parameters.push(json!({"name": name, "in": "query", "schema": schema}));
            }
        }
        for (name, description) in &self.headers {
            let schema = json!({"type": "string"});
            parameters.push(json!({"name": name, "in": "header", "description": description, "schema": schema}));
        }
        parameters
    }
}
