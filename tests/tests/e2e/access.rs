//! Signed keys, revocation, query parameters and the audit log.

use std::collections::BTreeSet;

use jobspine::{model::random_hex, signing::webhook::Message};
use jobspine_tests::{FaultAction, Latch, TestApp, TestResponse};
use serde_json::{Value, json};
use tower::ServiceExt;

use crate::format1::Fixture;

async fn create_key(app: &TestApp, request: Value) -> Value {
    app.call_admin_api("POST /keys", request).await.expect_success()
}

async fn revoke_key(app: &TestApp, key: &Value) -> TestResponse {
    app.call_admin_api(&format!("DELETE /keys/{}", get_text(key, "key_id")), Value::Null).await
}

fn get_text<'a>(object: &'a Value, name: &str) -> &'a str {
    object[name].as_str().unwrap()
}

async fn create_endpoint(app: &TestApp, key: &str, path: &str) -> String {
    let body = json!({"url": format!("{}{path}", app.receiver.url), "topics": ["*"]}).to_string();
    get_text(&app.send_request("POST /v1/endpoints", key, &[], body).await.expect_success(), "endpoint_id").to_owned()
}

async fn send_signed(app: &TestApp, key: &Value, route: &str, message_id: &str, body: &str) -> TestResponse {
    let message = Message { event_id: message_id, topic: "-", timestamp: app.now().seconds(), body: body.as_bytes() };
    let headers = message.headers(get_text(key, "adapter_secret"), None).unwrap();
    let headers = Vec::from_iter(headers.iter().map(|(name, value)| (name.as_str(), value.to_str().unwrap())));
    app.send_request(route, get_text(key, "key"), &headers, body.to_owned()).await
}

/// Returns each operation of an OpenAPI document, as its route with valid ids and its `operationId`.
async fn list_operations(app: &TestApp, document: &str, endpoint_id: &str) -> Vec<(String, String)> {
    let (document, mut operations) = (app.get(document).await.expect_success(), Vec::new());
    for (path, methods) in document["paths"].as_object().unwrap() {
        let path = path.replace("{endpoint_id}", endpoint_id).replace(['{', '}'], "");
        for (method, operation) in methods.as_object().unwrap() {
            operations.push((format!("{} {path}", method.to_uppercase()), get_text(operation, "operationId").into()));
        }
    }
    operations
}

#[tokio::test]
async fn signed_key_must_sign_every_change_and_a_signature_serves_one_request() {
    let app = TestApp::start("").await;
    let key = create_key(&app, json!({"tenant": "acme", "signed": true})).await;
    let endpoint_id = create_endpoint(&app, &app.key, "/").await;
    let mut operations = list_operations(&app, "/openapi.json", &endpoint_id).await;
    operations.retain(|(route, _)| !route.starts_with("GET"));
    assert!(operations.len() >= 10);
    for (route, _) in &operations {
        let response = app.send_request(route, get_text(&key, "key"), &[], "{}").await;
        assert_eq!(response.get_status_and_code(), (401, "GATE_SIGNATURE"), "{route}");
    }
    app.send_request("GET /v1/endpoints", get_text(&key, "key"), &[], "").await.expect_success();
    let [enable, delete] =
        [format!("POST /v1/endpoints/{endpoint_id}/enable"), format!("DELETE /v1/endpoints/{endpoint_id}")];
    for (route, message_id, expected) in
        [(&enable, "a", 200), (&enable, "a", 200), (&delete, "a", 401), (&delete, "b", 204)]
    {
        assert_eq!(send_signed(&app, &key, route, message_id, "").await.status, expected, "{route} {message_id}");
    }
    let body = json!({"url": app.receiver.url, "topics": ["*"]}).to_string();
    assert_eq!(send_signed(&app, &key, "POST /v1/endpoints", &random_hex::<8>(), &body).await.status, 201);
}

#[tokio::test]
async fn replacement_of_a_signed_key_is_signed() {
    let app = TestApp::start("").await;
    let is_next_signed = async |tenant| create_key(&app, json!({"tenant": tenant})).await["adapter_secret"].is_string();
    let key = create_key(&app, json!({"tenant": "acme", "signed": true})).await;
    assert!(!is_next_signed("acme").await, "the tenant also has an unsigned key");
    revoke_key(&app, &key).await.expect_success();
    assert!(is_next_signed("acme").await);

    create_key(&app, json!({"tenant": "strict", "signed": true})).await;
    assert!(is_next_signed("strict").await, "the replacement is created before the revocation");
    assert_eq!(create_key(&app, json!({"tenant": "strict", "signed": false})).await["signed"], false);
    assert!(!is_next_signed("new").await);
}

#[tokio::test]
async fn revocation_disables_the_endpoints_that_the_key_created_or_changed() {
    let app = TestApp::start("").await;
    let leaked = create_key(&app, json!({"tenant": "acme"})).await;
    let created = create_endpoint(&app, get_text(&leaked, "key"), "/created").await;
    let (changed, _) =
        (create_endpoint(&app, &app.key, "/").await, create_endpoint(&app, &app.key, "/untouched").await);
    let (route, body) =
        (format!("PATCH /v1/endpoints/{changed}"), json!({"url": format!("{}/changed", app.receiver.url)}));
    app.send_request(&route, get_text(&leaked, "key"), &[], body.to_string()).await.expect_success();
    app.call_api(&route, json!({"topics": ["*"]})).await.expect_success();
    let publish = async || {
        app.call_admin_api("POST /events", json!({"tenant": "acme", "topic": "t", "payload": 1})).await.expect_success()
    };
    publish().await;

    let list_disabled = async || {
        let response = revoke_key(&app, &leaked).await.expect_success();
        let endpoints = response["disabled_endpoints"].as_array().unwrap().iter();
        BTreeSet::from_iter(endpoints.map(|endpoint| get_text(endpoint, "endpoint_id").to_owned()))
    };
    for _ in 0..2 {
        assert_eq!(list_disabled().await, BTreeSet::from([created.clone(), changed.clone()]));
    }
    app.container.drain_queues().await;
    assert_eq!(Vec::from_iter(app.receiver.get_requests().into_iter().map(|request| request.path)), ["/untouched"]);

    app.call_api(&format!("POST /v1/endpoints/{changed}/enable"), Value::Null).await.expect_success();
    assert_eq!(list_disabled().await, BTreeSet::from([created]), "a repeated revocation keeps the tenant's decision");
    publish().await;
    app.container.drain_queues().await;
    assert_eq!(app.receiver.get_request_count(), 3);
}

#[tokio::test]
async fn revoked_key_leaves_no_enabled_endpoint_in_a_race_or_through_a_cache() {
    let app = TestApp::start("").await;
    let (key, gate, latch) =
        (create_key(&app, json!({"tenant": "acme"})).await, app.create_container(), Latch::default());
    gate.fault_injector.inject_once(|call| call.name == "PutItem webhooks", FaultAction::Pause(latch.clone()));
    let send_request = || {
        let request =
            http::Request::post("/v1/endpoints").header("authorization", format!("Bearer {}", get_text(&key, "key")));
        let request = request.body(json!({"url": app.receiver.url, "topics": ["*"]}).to_string()).unwrap();
        tokio::spawn(jobspine_gate::router(gate.stores.clone()).oneshot(request))
    };
    let racing_request = send_request();
    gate.fault_injector.paused.cancelled().await;
    assert_eq!(revoke_key(&app, &key).await.status, 204);
    latch.open();
    assert_eq!(racing_request.await.unwrap().unwrap().status(), 401);
    assert_eq!(send_request().await.unwrap().unwrap().status(), 401);
    let endpoints = app.get("/v1/endpoints").await.json["data"].take();
    assert_eq!((endpoints.as_array().unwrap().len(), get_text(&endpoints[0], "status")), (1, "disabled"));
}

#[tokio::test]
async fn format_1_endpoint_is_disabled_by_its_creator_or_after_a_change_by_any_key() {
    for (generation, expected_status) in [(0, 204), (1, 200)] {
        let fixture = Fixture::open().await;
        let (app, keys) = (&fixture.app, fixture.app.get_admin_json("/keys").await["data"].take());
        let endpoint = app.get("/v1/endpoints").await.json["data"][0].take();
        let item_key = [("pk", "endpoints#acme"), ("sk", get_text(&endpoint, "endpoint_id"))];
        let generation = jobspine::store::AttributeValue::N(generation.to_string());
        app.set_attribute("webhooks", item_key, "generation", generation).await;
        assert_ne!(keys[0]["key_id"], endpoint["key_id"]);
        assert_eq!(revoke_key(app, &keys[0]).await.status, expected_status);
        assert_eq!(revoke_key(app, &endpoint).await.json["disabled_endpoints"][0]["status"], "disabled");
    }
}

#[tokio::test]
async fn every_route_rejects_an_unknown_query_parameter() {
    let app = TestApp::start("").await;
    for (document, key) in [("/openapi.json", &app.key), ("/admin/v1/openapi.json", &app.admin_key)] {
        let routes = list_operations(&app, document, "id").await.into_iter().map(|(route, _)| route);
        for route in routes.chain([format!("GET {document}")]) {
            let response = app.send_request(&format!("{route}?tenant_id=acme"), key, &[], "").await;
            assert_eq!(response.get_status_and_code(), (400, "GATE_STRUCTURE"), "{route}");
            assert_eq!(response.json["detail"], "unknown query parameter `tenant_id`");
        }
    }
    let accepted = app.call_admin_api("GET /usage?tenant_id=acme", Value::Null).await.json["accepted"].take();
    assert!(accepted.as_array().unwrap().contains(&json!("tenant")));

    app.create_tenant_key("other").await;
    let first_page = app.get_admin_json("/tenants?limit=1").await;
    let last_page = app.get_admin_json(&format!("/tenants?cursor={}", get_text(&first_page, "next_cursor"))).await;
    assert_eq!((&last_page["data"][0]["tenant"], &last_page["next_cursor"]), (&json!("other"), &Value::Null));
}

#[tokio::test]
async fn job_is_found_by_idempotency_key_only_within_its_tenant() {
    let app = TestApp::start("").await;
    let (other_key, query) = (app.create_tenant_key("other").await, "idempotency_key=order%2017%26");
    let body = json!({"job_type": "echo", "schema_version": "1", "input": 1}).to_string();
    let job_id =
        app.send_request("POST /v1/jobs", &app.key, &[("idempotency-key", "order 17&")], body).await.expect_job_id();
    app.submit_job("echo", json!(2)).await;
    for (path, key, expected) in [
        (format!("/v1/jobs?{query}"), &app.key, json!([job_id])),
        (format!("/v1/jobs?{query}x"), &app.key, json!([])),
        (format!("/v1/jobs?{query}"), &other_key, json!([])),
        (format!("/admin/v1/jobs?tenant=acme&{query}"), &app.admin_key, json!([job_id])),
        (format!("/admin/v1/jobs?tenant=other&{query}"), &app.admin_key, json!([])),
    ] {
        let list = app.send_request(&format!("GET {path}"), key, &[], "").await.expect_success();
        assert_eq!(
            list["data"].as_array().unwrap().iter().map(|job| job["job_id"].clone()).collect::<Value>(),
            expected
        );
    }
    assert_eq!(app.call_admin_api(&format!("GET /jobs?{query}"), Value::Null).await.status, 400);
}

#[tokio::test]
async fn every_operator_change_is_audited_without_secrets_or_content() {
    let app = TestApp::start("[job_types.private]\nSCHEMA\nsteps = [{ name = 'a', value = '\"CONFIDENTIAL\"' }]").await;
    let endpoint = format!("/tenants/acme/endpoints/{}", create_endpoint(&app, &app.key, "/").await);
    let key = create_key(&app, json!({"tenant": "acme", "signed": true})).await;
    let kid = get_text(&app.get_admin_json("/signing-keys").await["data"][0]["jwk"], "kid").to_owned();
    for (route, body) in [
        ("POST /signing-keys/rotate", Value::Null),
        ("POST /tenants/acme/jobs", json!({"job_type": "echo", "schema_version": "1", "input": "CONFIDENTIAL"})),
        ("POST /probe", Value::Null),
        ("POST /jobs/stop", json!({"tenant": "acme"})),
        ("POST /jobs/rerun", json!({"job_type": "two words"})),
        ("POST /events", json!({"tenant": "acme", "topic": "t", "payload": "CONFIDENTIAL"})),
        (&format!("POST {endpoint}/replay"), json!({"since": "2000-01-01"})),
        (&format!("POST {endpoint}/disable"), Value::Null),
        (&format!("DELETE {endpoint}"), Value::Null),
        ("POST /backfills", json!({"name": "fill"})),
        ("PUT /secrets/TOKEN", json!({"value": "CONFIDENTIAL"})),
        (&format!("DELETE /keys/{}", get_text(&key, "key_id")), Value::Null),
        (&format!("DELETE /signing-keys/{kid}"), Value::Null),
    ] {
        app.advance_clock("1m");
        app.call_admin_api(route, body).await.expect_success();
    }
    assert_eq!(app.get("/v1/endpoints").await.json["data"], json!([]));
    let export_request = json!({"source": "audit_log", "format": "ndjson"});
    assert_eq!(app.call_api("POST /v1/exports", export_request.clone()).await.status, 400);
    let export = app.call_admin_api("POST /exports", export_request).await.expect_job_id();
    app.finish_job(&export).await;
    let record_count = app.dump_table("audit_log").await.len();
    assert_eq!(app.get_job_detail(&export).await["result"]["rows"], record_count);

    app.call_admin_api("POST /jobs/stop", json!({"tenant": "acme", "dry_run": true})).await.expect_success();
    assert_eq!(app.call_admin_api(&format!("DELETE {endpoint}"), Value::Null).await.status, 404);
    let admin_key = get_text(&app.call_admin_api("POST /admin-key/rotate", Value::Null).await.json, "key").to_owned();
    let log = app.send_request("GET /admin/v1/audit-log", &admin_key, &[], "").await.expect_success();
    let records = log["data"].as_array().unwrap();
    assert_eq!((records.len(), get_text(&records[0], "action")), (record_count + 1, "rotate_admin_key"));
    assert!(records.iter().all(|record| record["source_ip"] == "127.0.0.1"));
    assert!(records.iter().any(|record| record["target"] == r#"job_type="two words" definition=current"#), "{log}");

    let operations = list_operations(&app, "/admin/v1/openapi.json", "id").await;
    let changes = operations.iter().filter(|(route, _)| !route.starts_with("GET")).map(|(_, id)| id.as_str());
    assert_eq!(BTreeSet::from_iter(records.iter().map(|it| get_text(it, "action"))), BTreeSet::from_iter(changes));
    let stored = app.dump_table("audit_log").await.concat();
    for secret in ["CONFIDENTIAL", &admin_key, get_text(&key, "key"), get_text(&key, "adapter_secret")] {
        assert!(!stored.contains(secret));
    }
}

#[tokio::test]
async fn change_is_not_made_if_it_cannot_be_audited() {
    let app = TestApp::start("").await;
    let error = FaultAction::respond_with_error("AccessDeniedException");
    app.fault_injector.inject_once(|call| call.name == "PutItem audit_log", error);
    assert_eq!(app.call_admin_api("PUT /tenants/acme", json!({"suspended": true})).await.status, 503);
    assert_eq!(app.get_admin_json("/tenants/acme").await["suspended"], false);
}
