//! Provider quotas, and services that throttle.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use axum::response::{IntoResponse, Response};
use futures::future::join_all;
use http::StatusCode;
use jobspine::model::Status;
use jobspine_tests::{TestApp, wait_until};
use serde_json::json;

fn build_throttled_response() -> Response {
    (StatusCode::TOO_MANY_REQUESTS, [("retry-after", "1")]).into_response()
}

async fn start_app(quota: &str) -> TestApp {
    TestApp::start(&format!(
        r#"
        [models.limited]
        provider = "openai"
        model = "limited"
        base_url = "PROVIDER"
        price = {{ ref = "r", input = "1", output = "2" }}
        {quota}
        [job_types.t]
        SCHEMA
        steps = [{{ name = "s", model = "limited", prompt = "{{{{ input }}}}", max_tokens = 14 }}]
        "#
    ))
    .await
}

/// Advances a stopped clock in steps of 250 ms until `condition` holds, and returns the elapsed seconds.
async fn advance_until(app: &TestApp, condition: impl AsyncFn() -> bool) -> u64 {
    let started_at = app.now();
    wait_until(async || condition().await || (app.advance_clock("250ms"), false).1).await;
    app.now().since(started_at).as_secs()
}

#[tokio::test]
async fn a_configured_quota_holds_across_containers_and_a_quiet_tenant_goes_next() {
    for quota in ["requests_per_minute = 30", "tokens_per_minute = 450"] {
        let app = start_app(quota).await;
        app.services.clock.stop();
        join_all((0..30).map(|_| app.submit_job("t", json!("busy")))).await;
        let (workers, quiet_key) =
            ([app.container.spawn_drain(), app.create_container().spawn_drain()], app.create_tenant_key("quiet").await);
        let elapsed_s = advance_until(&app, async || app.provider.get_request_count() >= 12).await;
        assert!(elapsed_s >= 2 * (12 - 3), "{quota}: 12 calls in {elapsed_s} s");
        let overview = app.get_admin_json("/overview").await;
        let is_quota_wait =
            |wait: &serde_json::Value| wait["resource"] == "provider_quota" && wait["target"] == "limited";
        assert_eq!(overview["outages"], json!([]));
        assert!(overview["waits"].as_array().unwrap().iter().all(|wait| wait["tenant"] == "acme"), "{overview}");

        let quiet_id = app.submit_job_as(&quiet_key, "t", json!("quiet")).await.expect_job_id();
        wait_until(async || app.get_row(&quiet_id).await.status == Status::Running).await;
        advance_until(&app, async || {
            app.get_admin_json("/overview").await["waits"].as_array().unwrap().iter().any(is_quota_wait)
        })
        .await;
        advance_until(&app, async || app.get_row(&quiet_id).await.status == Status::Completed).await;
        let quiet_index = app.provider.get_requests().iter().position(|request| request.get_prompt() == "quiet");
        assert!(quiet_index < Some(26), "{quota}: {quiet_index:?}");
        workers.iter().for_each(tokio::task::JoinHandle::abort);
    }
}

#[tokio::test]
async fn a_quota_costs_a_job_no_request_of_its_own() {
    let app = start_app("requests_per_minute = 600000").await;
    app.services.clock.stop();
    join_all((0..10).map(|_| app.submit_job("t", json!("hi")))).await;
    app.container.drain_queues().await;
    let calls = app.container.fault_injector.take_calls();
    let quota_request_count = calls.iter().filter(|call| call.body.to_string().contains("quota#")).count();
    assert_eq!((app.provider.get_request_count(), quota_request_count), (10, 2));
}

#[tokio::test]
async fn a_request_larger_than_tokens_per_minute_fails_without_a_call() {
    let app = start_app("tokens_per_minute = 100").await;
    let failure = app.get_failure_summary(&app.run_job("t", json!("a".repeat(1000))).await).await;
    assert!(
        failure.contains("can never fit tokens_per_minute=100") && app.provider.get_request_count() == 0,
        "{failure}"
    );
}

#[tokio::test]
async fn throttling_is_no_outage_uses_no_attempt_and_adds_one_cost_row() {
    let app = TestApp::start("").await;
    app.services.clock.stop();
    app.provider.respond_with(|it| if it.index < 18 { build_throttled_response() } else { it.build_echo_response() });
    let ids = join_all((0..3).map(|_| app.submit_ask_job("hi"))).await;
    let run_worker = async {
        loop {
            app.container.tick_scheduler().await;
            app.container.drain_queues().await;
            assert_eq!(app.get_admin_json("/overview").await["outages"], json!([]));
        }
    };
    let is_finished = async || {
        app.advance_clock("2s");
        app.stores.jobs.get_jobs(&ids).await.unwrap().iter().all(|row| row.status.is_terminal())
    };
    tokio::select! { () = run_worker => {} () = wait_until(is_finished) => {} }
    for id in &ids {
        assert_eq!(app.get_result(id).await, "HI");
        let outcomes = app.get_call_outcomes(id).await;
        assert_eq!(outcomes.as_array().unwrap().iter().filter(|outcome| *outcome == "error").count(), 1, "{outcomes}");
    }
}

#[tokio::test]
async fn a_service_that_throttles_fails_no_job_and_its_requests_are_paced() {
    let step = "steps = [{ name = 's', http = 'RECEIVER' }]";
    let app = TestApp::start(&format!("[job_types.t]\nSCHEMA\nretry.attempts = 1\n{step}")).await;
    let (clock, accepted_counts) = (app.stores.clock.clone(), [const { AtomicUsize::new(0) }; 4096]);
    app.receiver.respond_with(move |_| {
        match accepted_counts[clock.now().seconds() as usize % 4096].fetch_add(1, Relaxed) {
            ..10 => StatusCode::OK.into_response(),
            _ => build_throttled_response(),
        }
    });
    app.services.clock.stop();
    let ids = join_all((0..100).map(|_| app.submit_job("t", json!(1)))).await;
    let _worker = app.container.spawn_drain();
    wait_until(async || app.receiver.get_request_count() >= 10).await;
    let is_finished = async || {
        app.container.tick_scheduler().await;
        app.stores.jobs.get_jobs(&ids).await.unwrap().iter().all(|row| row.status.is_terminal())
    };
    let run_worker = async {
        loop {
            app.container.drain_queues().await;
        }
    };
    tokio::select! { () = run_worker => {} _ = advance_until(&app, is_finished) => {} }
    assert!(app.stores.jobs.get_jobs(&ids).await.unwrap().iter().all(|row| row.status == Status::Completed));
    assert!(app.receiver.get_request_count() < 150, "{} requests", app.receiver.get_request_count());
}
