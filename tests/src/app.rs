use std::{sync::Arc, time::Duration};

use aws_sdk_dynamodb::types::{AttributeDefinition, BillingMode, KeySchemaElement, KeyType, ScalarAttributeType};
use bytes::Bytes;
use http::HeaderMap;
use jobspine::{
    Registry,
    model::{CostRow, JobId, Span, Time},
    signing::{Claims, Envelope},
    store::{AttributeValue, JobRow, Stores},
};
use jobspine_local::{Services, front};
use secrecy::ExposeSecret;
use serde_json::{Value, json};

use crate::{Container, FaultInjector, MockServer};

/// A `schemas` setting that accepts any input.
pub const SCHEMA: &str = r#"schemas = { "1" = {} }"#;

/// A call to `mock` costs $0.00002 with the provider's default response.
const BASE_CONFIG: &str = r#"
[models.mock]
provider = "openai"
model = "mock-1"
base_url = "PROVIDER/v1"
price = { ref = "test", input = "1", output = "2" }

[job_types.ask]
schemas = { "1" = { type = "object", properties = { prompt = { type = "string" } }, required = ["prompt"], additionalProperties = false } }
retry = { attempts = 3, base = "10s" }
steps = [{ name = "answer", model = "mock", prompt = "{{ input.prompt }}", max_tokens = 50 }]

[job_types.echo]
SCHEMA
steps = [{ name = "copy", value = "input" }]
"#;

#[derive(Debug)]
pub struct TestResponse {
    pub status: u16,
    pub headers: HeaderMap,
    pub bytes: Bytes,
    pub json: Value,
}

impl TestResponse {
    #[track_caller]
    pub fn expect_success(self) -> Value {
        assert!(self.status < 300, "{} {}", self.status, self.json);
        self.json
    }

    #[track_caller]
    pub fn expect_job_id(self) -> JobId {
        assert_eq!(self.status, 202, "{}", self.json);
        serde_json::from_value(self.json["job_id"].clone()).expect("`job_id` should be a valid job id")
    }

    pub fn get_status_and_code(&self) -> (u16, &str) {
        (self.status, self.json["code"].as_str().unwrap_or_default())
    }
}

/// A stack with the same lease duration as on AWS. Background handlers run only when a test invokes them.
pub struct TestApp {
    pub services: Services,
    /// The store that the gate and the admin API share.
    pub stores: Arc<Stores>,
    pub fault_injector: FaultInjector,
    pub container: Arc<Container>,
    pub provider: MockServer,
    pub receiver: MockServer,
    pub url: String,
    pub admin_key: String,
    /// The API key of the tenant `acme`.
    pub key: String,
    registry: Registry,
    http_client: reqwest::Client,
}

impl TestApp {
    /// `config` is appended to a base configuration with the model `mock` and the job types `ask` and `echo`.
    pub async fn start(config: &str) -> Self {
        Self::start_with(config, Registry::new(), &[]).await
    }

    pub async fn start_with(config: &str, registry: Registry, variables: &[(&str, &str)]) -> Self {
        let services = Services::start(None).await.expect("the embedded services should start");
        let mut app = Self::start_on(services, registry, variables).await;
        app.apply_config(config).await.expect_success();
        app.key = app.create_tenant_key("acme").await;
        app
    }

    /// Uses the data that `services` already have, and leaves `key` empty. The `local` provider is `provider`.
    pub async fn start_on(mut services: Services, registry: Registry, variables: &[(&str, &str)]) -> Self {
        let provider = MockServer::start().await;
        services.variables.insert("JOBSPINE_LOCAL_MODEL_URL".to_owned(), provider.url.clone());
        let default_variables =
            [("LEASE_SECONDS", "60"), ("TICKET_WAIT_SECONDS", "0"), ("ALLOW_PRIVATE_WEBHOOKS", "true")];
        services.variables.extend(
            default_variables
                .iter()
                .chain(variables)
                .map(|(name, value)| (format!("JOBSPINE_{name}"), (*value).to_owned())),
        );
        let (fault_injector, listener) = (
            FaultInjector::default(),
            tokio::net::TcpListener::bind("127.0.0.1:0").await.expect("a loopback port should be free"),
        );
        let (stores, url) = (
            services.create_stores(fault_injector.create_http_client()).expect("the settings should be valid"),
            format!("http://{}", listener.local_addr().expect("the listener should be bound")),
        );
        tokio::spawn(front::serve(
            listener,
            jobspine_gate::router(stores.clone()),
            jobspine_admin::router(stores.clone()),
        ));
        Self {
            container: Container::new(&services, &registry),
            admin_key: stores
                .secrets
                .get_admin_key()
                .await
                .expect("the admin key should load")
                .expose_secret()
                .to_owned(),
            http_client: jobspine::platform::http::build_client()
                .no_proxy()
                .tls_certs_only([])
                .build()
                .expect("the HTTP client should build"),
            provider,
            receiver: MockServer::start().await,
            key: String::new(),
            services,
            stores,
            fault_injector,
            url,
            registry,
        }
    }

    /// Replaces the APIs and the container with new instances, whose caches are empty.
    pub async fn restart_apis(self) -> Self {
        let Self { services, registry, key, provider, receiver, .. } = self;
        Self { key, provider, receiver, ..Self::start_on(services, registry, &[]).await }
    }

    /// Overwrites one attribute of a stored item, bypassing the product's stores.
    pub async fn set_attribute<const N: usize>(
        &self,
        table: &str,
        key: [(&str, &str); N],
        name: &str,
        value: AttributeValue,
    ) {
        let key = key.map(|(name, value)| (name.to_owned(), AttributeValue::S(value.to_owned())));
        let update = self.stores.clients.dynamodb.update_item().table_name(table).set_key(Some(key.into()));
        let update = update.update_expression("SET #name = :value").expression_attribute_names("#name", name);
        update.expression_attribute_values(":value", value).send().await.expect("the update should succeed");
    }

    /// Substitutes the placeholders `PROVIDER`, `RECEIVER` and `SCHEMA` in `config`.
    pub async fn apply_config(&self, config: &str) -> TestResponse {
        let toml = format!("{BASE_CONFIG}\n{config}")
            .replace("PROVIDER", &self.provider.url)
            .replace("RECEIVER", &self.receiver.url);
        self.call_admin_api("PUT /config", json!({"toml": toml.replace("SCHEMA", SCHEMA)})).await
    }

    pub async fn create_tenant_key(&self, tenant: &str) -> String {
        self.call_admin_api(&format!("PUT /tenants/{tenant}"), json!({"rate_per_s": 10_000})).await.expect_success();
        self.call_admin_api("POST /keys", json!({"tenant": tenant})).await.expect_success()["key"]
            .as_str()
            .expect("`key` should be a string")
            .to_owned()
    }

    /// `route` is a method and a path, or a method and a URL.
    pub async fn send_request(
        &self,
        route: &str,
        key: &str,
        headers: &[(&str, &str)],
        body: impl Into<reqwest::Body>,
    ) -> TestResponse {
        let (method, path) = route.split_once(' ').expect("`route` should be a method and a path");
        let url = if path.starts_with('/') { format!("{}{path}", self.url) } else { path.to_owned() };
        let request =
            self.http_client.request(method.parse().expect("`route` should start with a method"), url).body(body);
        let request = if key.is_empty() { request } else { request.bearer_auth(key) };
        let response = headers
            .iter()
            .fold(request, |request, (name, value)| request.header(*name, *value))
            .send()
            .await
            .expect("the server should respond");
        let (status, headers) = (response.status().as_u16(), response.headers().clone());
        let bytes = response.bytes().await.expect("the response body should be readable");
        TestResponse { status, headers, json: serde_json::from_slice(&bytes).unwrap_or_default(), bytes }
    }

    /// Sends `body` to `route` with the API key of the tenant `acme`.
    pub async fn call_api(&self, route: &str, body: Value) -> TestResponse {
        self.send_request(route, &self.key, &[], body.to_string()).await
    }

    pub async fn get(&self, path: &str) -> TestResponse {
        self.send_request(&format!("GET {path}"), &self.key, &[], "").await
    }

    /// The path in `route` is relative to `/admin/v1`.
    pub async fn call_admin_api(&self, route: &str, body: Value) -> TestResponse {
        self.send_request(&route.replacen(' ', " /admin/v1", 1), &self.admin_key, &[], body.to_string()).await
    }

    pub async fn get_admin_json(&self, path: &str) -> Value {
        self.call_admin_api(&format!("GET {path}"), Value::Null).await.expect_success()
    }

    pub async fn submit_job_as(&self, key: &str, job_type: &str, input: Value) -> TestResponse {
        self.send_request(
            "POST /v1/jobs",
            key,
            &[],
            json!({"job_type": job_type, "schema_version": "1", "input": input}).to_string(),
        )
        .await
    }

    pub async fn submit_job(&self, job_type: &str, input: Value) -> JobId {
        self.submit_job_as(&self.key, job_type, input).await.expect_job_id()
    }

    pub async fn submit_ask_job(&self, prompt: &str) -> JobId {
        self.submit_job("ask", json!({"prompt": prompt})).await
    }

    /// Submits a job and runs the handlers until it is closed.
    pub async fn run_job(&self, job_type: &str, input: Value) -> JobId {
        let job_id = self.submit_job(job_type, input).await;
        self.finish_job(&job_id).await;
        job_id
    }

    pub fn create_container(&self) -> Arc<Container> {
        Container::new(&self.services, &self.registry)
    }

    pub fn now(&self) -> Time {
        self.stores.clock.now()
    }

    pub fn advance_clock(&self, span: &str) {
        self.services.clock.advance(span.parse::<Span>().expect("`span` should be a valid duration").0);
    }

    /// Advances the clock by `span`, runs one scheduler tick, and drains every queue.
    pub async fn advance_and_drain(&self, span: &str) {
        self.advance_clock(span);
        self.container.tick_scheduler().await;
        self.container.drain_queues().await;
    }

    /// Runs the handlers, advancing the clock to each of the job's due times, until the job is terminal and closed.
    pub async fn finish_job(&self, job_id: &JobId) -> JobRow {
        for _ in 0..500 {
            self.container.drain_queues().await;
            let row = self.get_row(job_id).await;
            let Some(due_key) = &row.progress.due_key else { return row };
            let due_at = due_key.parse().unwrap_or(self.now() + self.stores.settings.lease);
            self.services.clock.advance(due_at.since(self.now()) + Duration::from_millis(1100));
            self.container.tick_scheduler().await;
        }
        panic!("job {job_id} is not closed after 500 scheduler ticks");
    }

    pub async fn get_row(&self, job_id: &JobId) -> JobRow {
        self.stores.jobs.get_job(job_id).await.expect("the store read should succeed").expect("the job should exist")
    }

    pub async fn get_cost_rows(&self, job_id: &JobId) -> Vec<CostRow> {
        self.stores.ledger.list_cost_rows(job_id, 0).await.expect("the store read should succeed")
    }

    /// Returns the `outcome` of each cost row, as a JSON array.
    pub async fn get_call_outcomes(&self, job_id: &JobId) -> Value {
        self.get_cost_rows(job_id).await.iter().map(|row| json!(row.outcome)).collect()
    }

    pub async fn get_job_detail(&self, job_id: &JobId) -> Value {
        self.get_admin_json(&format!("/jobs/{job_id}")).await
    }

    /// Returns the failure code and the errors from the admin API's job detail, joined by `: `.
    pub async fn get_failure_summary(&self, job_id: &JobId) -> String {
        let job_detail = self.get_job_detail(job_id).await;
        let errors: Vec<&str> =
            job_detail["errors"].as_array().into_iter().flatten().filter_map(Value::as_str).collect();
        format!("{}: {}", job_detail["failure"]["code"].as_str().unwrap_or("no failure"), errors.join(": "))
    }

    /// Fetches the job's envelope as the tenant `acme`, verifies it with the published keys, and returns its claims.
    pub async fn get_verified_claims(&self, job_id: &JobId) -> Claims {
        let job = self.get(&format!("/v1/jobs/{job_id}")).await.expect_success();
        assert_eq!(job["status"], "completed", "{}", self.get_failure_summary(job_id).await);
        let envelope = match job["envelope_url"].as_str() {
            Some(url) => self.send_request(&format!("GET {url}"), "", &[], "").await.expect_success(),
            None => job["envelope"].clone(),
        };
        let keys = serde_json::from_value(self.get("/.well-known/jwks.json").await.expect_success())
            .expect("the response should be a JWKS");
        serde_json::from_value::<Envelope>(envelope)
            .expect("the envelope should deserialize")
            .verify(&keys)
            .expect("the envelope should verify")
    }

    pub async fn get_result(&self, job_id: &JobId) -> Value {
        serde_json::from_str(self.get_verified_claims(job_id).await.result.get()).expect("the result should be JSON")
    }

    /// Downloads every part of an export that belongs to the tenant `acme`.
    pub async fn get_export_parts(&self, job_id: &JobId) -> Vec<String> {
        let mut parts = Vec::new();
        for part_index in 0..self.get_result(job_id).await["parts"].as_u64().expect("`parts` should be an integer") {
            let redirect = self.get(&format!("/v1/exports/{job_id}/parts/{part_index}")).await;
            let part = self
                .send_request(
                    &format!("GET {}", redirect.headers["location"].to_str().expect("`location` should be ASCII")),
                    "",
                    &[],
                    "",
                )
                .await;
            parts.push(String::from_utf8(part.bytes.into()).expect("the part should be UTF-8"));
        }
        parts
    }

    /// Returns the `Debug` text of every item in `table`.
    pub async fn dump_table(&self, table: &str) -> Vec<String> {
        let items =
            self.stores.clients.dynamodb.scan().table_name(table).into_paginator().items().send().try_collect().await;
        items.expect("the scan should succeed").iter().map(|item| format!("{item:?}")).collect()
    }

    /// Creates the operator-owned table `orders`, keyed by `org` and `id`.
    pub async fn create_orders_table(&self) {
        let mut request =
            self.stores.clients.dynamodb.create_table().table_name("orders").billing_mode(BillingMode::PayPerRequest);
        for (name, key_type) in [("org", KeyType::Hash), ("id", KeyType::Range)] {
            let attribute = AttributeDefinition::builder().attribute_name(name).attribute_type(ScalarAttributeType::S);
            let key = KeySchemaElement::builder().attribute_name(name).key_type(key_type);
            request = request
                .attribute_definitions(attribute.build().expect("all required fields should be set"))
                .key_schema(key.build().expect("all required fields should be set"));
        }
        request.send().await.expect("CreateTable should succeed");
    }

    pub async fn put_order(&self, org: &str, id: &str, attributes: &[(&str, AttributeValue)]) {
        let request = self.stores.clients.dynamodb.put_item().table_name("orders");
        let request = request.item("org", AttributeValue::S(org.into())).item("id", AttributeValue::S(id.into()));
        attributes
            .iter()
            .fold(request, |request, (name, value)| request.item(*name, value.clone()))
            .send()
            .await
            .expect("PutItem should succeed");
    }
}
