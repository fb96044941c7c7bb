//! A quiet tenant beside another's load. Each load holds its resources until the quiet tenant has been served.

use futures::{StreamExt, future::join_all, stream};
use jobspine::{
    JobId,
    model::{Queue, Status},
    store::AttributeValue,
};
use jobspine_tests::{TestApp, wait_until};
use serde_json::json;

/// Advances the clock in small steps, so that containers scan, until `condition` holds.
async fn advance_until(app: &TestApp, condition: impl AsyncFn() -> bool) {
    wait_until(async || condition().await || (app.advance_clock("20ms"), false).1).await;
}

async fn run_quiet_job(app: &TestApp, key: &str) {
    let id = app.submit_job_as(key, "ask", json!({"prompt": "quiet"})).await.expect_job_id();
    advance_until(app, async || app.get_row(&id).await.status == Status::Completed).await;
}

/// No call times out, however far a test advances the clock within one invocation.
const SLOW_JOB_TYPE: &str =
    "[job_types.slow]\nSCHEMA\nsteps = [{ name = 's', model = 'mock', prompt = 'slow', timeout = '10m' }]";

#[tokio::test]
async fn large_jobs_and_a_full_container_do_not_delay_a_quiet_tenant() {
    for (slot_count, job_count, input_bytes, running_count) in [("200", 12, 4_000_000, 9), ("8", 30, 1, 8)] {
        let app = TestApp::start_with(SLOW_JOB_TYPE, Default::default(), &[("JOBS_PER_WORKER", slot_count)]).await;
        let latch = app.provider.hold_requests(|request| request.get_prompt() == "slow");
        join_all((0..job_count).map(|_| app.submit_job("slow", json!("x".repeat(input_bytes))))).await;
        let worker = app.container.spawn_drain();
        app.provider.wait_for_requests(running_count).await;
        run_quiet_job(&app, &app.create_tenant_key("quiet").await).await;
        assert_eq!(app.provider.get_request_count(), running_count + 1);
        let resource = if input_bytes > 1 { "memory" } else { "job_slot" };
        let is_reported = async || {
            let wait = app.get_admin_json("/overview").await["waits"].take();
            wait.as_array().unwrap().iter().any(|wait| wait["resource"] == resource && wait["tenant"] == "acme")
        };
        advance_until(&app, is_reported).await;
        latch.open();
        worker.await.unwrap();
    }
}

#[tokio::test]
async fn a_scan_costs_the_same_with_many_backlogged_tenants_and_finds_a_new_one() {
    let app = TestApp::start("").await;
    let template = app.get_row(&app.submit_job("echo", json!(1)).await).await;
    let rows = (0..1200).map(|index| {
        let (job_id, tenant) = (JobId::random(), format!("t{:03}", index % 200).parse().unwrap());
        jobspine::JobRow { job_id, tenant, ..template.clone() }
    });
    stream::iter(rows).for_each_concurrent(16, async |row| drop(app.stores.jobs.insert_job(&row).await.unwrap())).await;
    let (stores, mut cursor) = (&app.container.stores, Default::default());
    app.advance_clock("1m");
    stores.jobs.scan_waiting(Queue::Jobs, &mut cursor).await.unwrap();
    let id = app.submit_job_as(&app.create_tenant_key("zzz").await, "echo", json!(1)).await.expect_job_id();
    app.container.fault_injector.take_calls();
    let waiting = stores.jobs.scan_waiting(Queue::Jobs, &mut cursor).await.unwrap();
    assert_eq!(waiting.last().unwrap().message.job_id, id);
    assert_eq!(
        app.container.fault_injector.take_calls().len(),
        8 + 8 + 1,
        "the rotation, the new jobs, and their rows"
    );
}

#[tokio::test]
async fn finished_jobs_share_a_subscription_list_until_an_endpoint_changes() {
    let app = TestApp::start("").await;
    let count_queries = async || {
        app.advance_clock("1s");
        app.submit_job("echo", json!(1)).await;
        app.container.drain_queues().await;
        app.container.fault_injector.take_calls().iter().filter(|call| call.name == "Query webhooks").count()
    };
    assert_eq!([count_queries().await, count_queries().await], [1, 0]);
    let endpoint = json!({"url": app.receiver.url, "topics": ["job.completed"]});
    app.call_api("POST /v1/endpoints", endpoint).await.expect_success();
    app.advance_clock("1s");
    app.run_job("echo", json!(1)).await;
    assert_eq!(app.receiver.get_request_count(), 1);
}

#[tokio::test]
async fn calls_to_all_models_share_one_limit_on_sockets() {
    let build_model = |n| {
        format!(
            "[models.m{n}]\nprovider = 'openai'\nmodel = 'm{n}'\nbase_url = 'PROVIDER'\nprice = {{ ref = 'r', input = '0', output = '0' }}\n\
        [job_types.t{n}]\nSCHEMA\nsteps = [{{ name = 's', for_each = 'range(170)', concurrency = 170, model = 'm{n}', prompt = 'slow', timeout = '10m' }}]\n"
        )
    };
    let app = TestApp::start(&String::from_iter((0..3).map(build_model))).await;
    let _latch = app.provider.hold_requests(|request| request.get_prompt() == "slow");
    join_all(["t0", "t1", "t2"].map(|job_type| app.submit_job(job_type, json!(1)))).await;
    let worker = app.container.spawn_drain();
    app.provider.wait_for_requests(480).await;
    run_quiet_job(&app, &app.create_tenant_key("quiet").await).await;
    assert_eq!(app.provider.get_request_count(), 481);
    worker.abort();
}

#[tokio::test]
async fn only_one_container_runs_a_job_in_isolation() {
    let app = TestApp::start(SLOW_JOB_TYPE).await;
    let latch = app.provider.hold_requests(|request| request.get_prompt() == "slow");
    let ids = join_all((0..20).map(|_| app.submit_job("slow", json!(1)))).await;
    for id in &ids {
        app.set_attribute("jobs", [("job_id", id.as_str())], "open_claims", AttributeValue::N("3".into())).await;
    }
    let isolating = app.container.spawn_drain();
    app.provider.wait_for_requests(1).await;
    let (other, quiet_key) = (app.create_container(), app.create_tenant_key("quiet").await);
    let run_other = async {
        loop {
            other.tick_scheduler().await;
            other.drain_queues().await;
        }
    };
    tokio::select! { () = run_other => {} () = run_quiet_job(&app, &quiet_key) => {} }
    assert_eq!(app.provider.get_request_count(), 2);
    latch.open();
    isolating.await.unwrap();
    for id in &ids {
        assert_eq!(app.finish_job(id).await.status, Status::Completed);
    }
}

#[tokio::test]
async fn paced_exports_do_not_delay_another_tenant_s_export() {
    let app = TestApp::start("").await;
    join_all((0..40).map(|_| app.submit_job("echo", json!(1)))).await;
    let request = json!({"source": "jobs", "format": "csv", "batch": 1, "rate": 0.25});
    let ids =
        join_all((0..10).map(async |_| app.call_api("POST /v1/exports", request.clone()).await.expect_job_id())).await;
    let (quiet_key, body) =
        (app.create_tenant_key("quiet").await, json!({"source": "jobs", "format": "csv"}).to_string());
    let run_quiet_export = async {
        let id = app.send_request("POST /v1/exports", &quiet_key, &[], body).await.expect_job_id();
        advance_until(&app, async || app.get_row(&id).await.status == Status::Completed).await;
    };
    tokio::select! { _ = app.container.invoke_handler(Queue::Exports) => panic!("the exports ended"), () = run_quiet_export => {} }
    let rows = app.stores.jobs.get_jobs(&ids).await.unwrap();
    assert_eq!(rows.iter().filter(|row| row.status == Status::Running).count(), 4);
}

#[tokio::test]
async fn hanging_endpoints_do_not_delay_another_tenant_s_webhook() {
    let app = TestApp::start("").await;
    let _latch = app.receiver.hold_requests(|request| request.path == "/hanging");
    let endpoint = json!({"url": format!("{}/hanging", app.receiver.url), "topics": ["a"]});
    join_all((0..100).map(async |_| app.call_api("POST /v1/endpoints", endpoint.clone()).await.expect_success())).await;
    let (quiet_key, endpoint) =
        (app.create_tenant_key("quiet").await, json!({"url": app.receiver.url, "topics": ["a"]}));
    app.send_request("POST /v1/endpoints", &quiet_key, &[], endpoint.to_string()).await.expect_success();
    let publish = async |tenant| {
        app.call_admin_api("POST /events", json!({"tenant": tenant, "topic": "a", "payload": 1})).await.expect_success()
    };
    app.services.clock.stop();
    for _ in 0..6 {
        publish("acme").await;
    }
    let deliver_quiet_event = async {
        app.receiver.wait_for_requests(350).await;
        app.advance_clock("10ms");
        publish("quiet").await;
        app.advance_clock("1600ms");
        wait_until(async || app.receiver.get_requests().iter().any(|request| request.path == "/")).await;
    };
    tokio::select! { _ = app.container.invoke_handler(Queue::Webhooks) => panic!("the deliveries ended"), () = deliver_quiet_event => {} }
}

#[tokio::test]
async fn concurrent_creations_stop_exactly_at_the_endpoint_limit() {
    let app = TestApp::start("").await;
    let create = async || app.call_api("POST /v1/endpoints", json!({"url": app.receiver.url, "topics": ["a"]})).await;
    let responses: Vec<_> = stream::iter(0..1010).map(|_| create()).buffer_unordered(50).collect().await;
    let created = Vec::from_iter(responses.iter().filter_map(|response| response.json["endpoint_id"].as_str()));
    assert_eq!(created.len(), 1000);
    app.call_api(&format!("DELETE /v1/endpoints/{}", created[0]), json!(null)).await.expect_success();
    assert_eq!([create().await.status, create().await.status], [201, 409]);
}

#[tokio::test]
async fn a_stop_by_job_type_does_not_query_idle_tenants() {
    let app = TestApp::start("[job_types.nap]\nSCHEMA\nsteps = [{ name = 'n', sleep = '3d' }]").await;
    let started_id = app.submit_job("nap", json!(1)).await;
    app.container.drain_queues().await;
    let waiting_id = app.submit_job_as(&app.create_tenant_key("other").await, "nap", json!(1)).await.expect_job_id();
    let mut request_counts = Vec::new();
    for idle_count in [0, 50] {
        join_all((0..idle_count).map(async |index| app.create_tenant_key(&format!("idle{index}")).await)).await;
        app.fault_injector.take_calls();
        let result =
            app.call_admin_api("POST /jobs/stop", json!({"job_type": "nap", "dry_run": true})).await.expect_success();
        assert_eq!(result["jobs"], json!([{"job_id": started_id}, {"job_id": waiting_id}]));
        request_counts
            .push(app.fault_injector.take_calls().iter().filter(|call| call.name.starts_with("Query")).count());
    }
    assert_eq!(request_counts[0], request_counts[1]);
}

#[tokio::test]
async fn the_gate_rejects_bodies_that_are_costly_to_validate() {
    let union = "{ anyOf = [{ type = 'array', maxItems = 100, items.type = 'string' }, { type = 'null' }] }";
    let app = TestApp::start(&format!(
        "[job_types.union]\nschemas.1 = {union}\n[job_types.pattern]\nschemas.1.pattern = '(?=.*\\d)[a-z]'"
    ))
    .await;
    for (job_type, input) in [("union", json!(vec![1; 1_900_000])), ("pattern", json!("a".repeat(200_000)))] {
        assert_eq!(app.submit_job_as(&app.key, job_type, input).await.get_status_and_code(), (400, "GATE_STRUCTURE"));
    }
}
