use std::collections::HashMap;

use axum::{Router, body::Body};
use futures::future::join_all;
use jobspine::model::Status;
use jobspine_tests::{TestApp, wait_until};
use serde_json::json;
use tower::ServiceExt;

/// Creates a gate instance that shares only the backing services with `app`.
fn create_gate(app: &TestApp) -> Router {
    jobspine_gate::router(app.services.create_stores(app.fault_injector.create_http_client()).unwrap())
}

async fn submit_echo_job(app: &TestApp, gate: &Router) -> u16 {
    let request = http::Request::post("/v1/jobs").header("authorization", format!("Bearer {}", app.key));
    let body = Body::from(r#"{"job_type":"echo","schema_version":"1","input":1}"#);
    gate.clone().oneshot(request.body(body).unwrap()).await.unwrap().status().as_u16()
}

#[tokio::test]
async fn rate_limit_applies_across_gate_instances() {
    let app = TestApp::start("").await;
    app.call_admin_api("PUT /tenants/acme", json!({"rate_per_s": 10})).await.expect_success();
    let gates: Vec<Router> = (0..4).map(|_| create_gate(&app)).collect();
    app.services.clock.stop();
    for _ in 0..2 {
        let statuses = join_all((0..40).map(|n| submit_echo_job(&app, &gates[n % 4]))).await;
        assert_eq!(statuses.iter().filter(|status| **status == 202).count(), 10);
        let rejection = app.submit_job_as(&app.key, "echo", json!(1)).await;
        assert_eq!(
            (rejection.get_status_and_code(), rejection.headers["retry-after"].to_str().unwrap()),
            ((429, "GATE_RATE"), "1")
        );
        app.advance_clock("1s");
    }
}

#[tokio::test]
async fn thousand_submits_per_second_create_no_hot_partition_key() {
    let app = TestApp::start("").await;
    app.call_admin_api("PUT /tenants/acme", json!({"rate_per_s": 1500})).await.expect_success();
    let gates: Vec<Router> = (0..25).map(|_| create_gate(&app)).collect();
    app.services.clock.stop();
    app.fault_injector.take_calls();
    for _ in 0..40 {
        assert_eq!(join_all(gates.iter().map(|gate| submit_echo_job(&app, gate))).await, [202; 25]);
    }
    let mut write_counts: HashMap<String, usize> = HashMap::new();
    for call in app.fault_injector.take_calls().iter().filter(|call| call.is_write()) {
        for name in ["pk", "job_id", "due_shard", "tenant_shard", "open_shard", "time_shard"] {
            if let Some(key) = call.body["Item"].get(name).or(call.body["Key"].get(name)) {
                *write_counts.entry(format!("{name} {key}")).or_default() += 1;
            }
        }
    }
    // Each job is later removed from two of these indexes, so a partition key needs capacity for twice these writes.
    let (key, max_write_count) = write_counts.iter().max_by_key(|(_, count)| **count).unwrap();
    assert!(*max_write_count < 250, "partition key {key} received {max_write_count} writes");
}

#[tokio::test]
async fn backlog_overshoot_is_bounded_per_instance_and_lasts_one_second() {
    let app = TestApp::start("").await;
    app.call_admin_api("PUT /tenants/acme", json!({"max_backlog": 5})).await.expect_success();
    let gates = [create_gate(&app), create_gate(&app)];
    app.services.clock.stop();
    let count_accepted = async || {
        join_all((0..30).map(|n| submit_echo_job(&app, &gates[n % 2])))
            .await
            .iter()
            .filter(|status| **status == 202)
            .count()
    };
    assert!((5..=10).contains(&count_accepted().await));
    app.advance_clock("1s");
    assert_eq!(count_accepted().await, 0);
    app.container.drain_queues().await;
    app.advance_clock("1s");
    assert!(count_accepted().await >= 5);
}

#[tokio::test]
async fn suspension_and_revocation_propagate_within_fifteen_seconds() {
    let app = TestApp::start("").await;
    let gate = create_gate(&app);
    for (suspended, expected) in [(false, 202), (true, 401), (false, 202)] {
        assert_eq!(
            app.call_admin_api("PUT /tenants/acme", json!({"suspended": suspended})).await.expect_success()["rate_per_s"],
            10_000
        );
        app.advance_clock("15s");
        assert_eq!(submit_echo_job(&app, &gate).await, expected);
    }
    let key_id = app.get_admin_json("/keys").await["data"][0]["key_id"].take();
    app.call_admin_api(&format!("DELETE /keys/{}", key_id.as_str().unwrap()), json!(null)).await.expect_success();
    app.advance_clock("15s");
    assert_eq!(submit_echo_job(&app, &gate).await, 401);
    assert_eq!(app.get_admin_json("/rejects").await["data"][0]["key_id"], key_id);
}

#[tokio::test]
async fn other_tenants_job_and_resumed_job_run_before_backlog() {
    let config = "[job_types.nap]\nSCHEMA\nsteps = [{ name = 'n', sleep = '6s' }, { name = 'a', model = 'mock', prompt = 'woken' }]";
    let app = TestApp::start_with(config, Default::default(), &[("JOBS_PER_WORKER", "4")]).await;
    app.submit_job("nap", json!({})).await;
    app.container.drain_queues().await;
    let latch = app.provider.hold_requests(|_| true);
    join_all((0..80).map(|_| app.submit_ask_job("backlog"))).await;
    app.submit_job_as(&app.create_tenant_key("other").await, "ask", json!({"prompt": "other"})).await.expect_job_id();
    let worker_task = app.container.spawn_drain();
    app.provider.wait_for_requests(4).await;
    app.advance_clock("8s");
    latch.open();
    worker_task.await.unwrap();
    app.container.drain_queues().await;
    let find_request_index =
        |prompt: &str| app.provider.get_requests().iter().position(|request| request.get_prompt() == prompt).unwrap();
    assert!(
        find_request_index("woken") < 10 && find_request_index("other") < 10,
        "request indexes: woken={}, other={}",
        find_request_index("woken"),
        find_request_index("other")
    );
    assert_eq!(app.provider.get_request_count(), 82);
}

#[tokio::test]
async fn fan_out_does_not_starve_other_job_of_model_slots() {
    let app = TestApp::start(r#"
        [models.narrow]
        provider = "openai"
        model = "narrow"
        base_url = "PROVIDER"
        max_concurrency = 2
        price = { ref = "r", input = "0", output = "0" }
        [job_types.fan]
        SCHEMA
        steps = [{ name = "e", for_each = "range(input)", concurrency = 1000, model = "narrow", prompt = "{{ job.tenant }}" }]
    "#).await;
    let latch = app.provider.hold_requests(|_| true);
    app.submit_job("fan", json!(200)).await;
    let worker_task = app.container.spawn_drain();
    app.provider.wait_for_requests(2).await;
    let other_job_id = app.submit_job_as(&app.create_tenant_key("other").await, "fan", json!(1)).await.expect_job_id();
    wait_until(async || {
        app.container.fault_injector.take_calls().iter().any(|call| call.body["Key"]["sk"]["S"] == "other")
    })
    .await;
    assert_eq!(app.provider.get_request_count(), 2);
    latch.open();
    worker_task.await.unwrap();
    assert!(app.provider.get_requests().iter().position(|request| request.get_prompt() == "other").unwrap() < 10);
    assert_eq!(app.get_row(&other_job_id).await.status, Status::Completed);
}
