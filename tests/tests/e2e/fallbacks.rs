use axum::{
    Json,
    response::{IntoResponse, Response},
};
use http::StatusCode;
use jobspine::{JobId, model::Status};
use jobspine_tests::{FaultAction, Latch, TestApp, build_status_response};
use serde_json::{Value, json};

/// A call to `first` can cost $0.1 or more, and one to `mock` $0.001 at most.
async fn start_app(job_keys: &str) -> TestApp {
    TestApp::start(&format!(
        r#"
        [models.first]
        provider = "openai"
        model = "first-1"
        base_url = "PROVIDER/first"
        price = {{ ref = "first", input = "1000", output = "2000" }}
        fallback_model = "mock"
        [job_types.t]
        SCHEMA
        {job_keys}
        steps = [{{ name = "s", model = "first", prompt = "hi", max_tokens = 50, timeout = "1m" }}]
        [job_types.small]
        SCHEMA
        budget_usd = "0.001"
        steps = [{{ name = "s", model = "first", prompt = "hi", max_tokens = 50 }}]
        "#
    ))
    .await
}

fn fail_first_model(app: &TestApp, build_response: impl Fn() -> Response + Send + Sync + 'static) {
    app.provider.respond_with(move |request| {
        if request.path.starts_with("/first") { build_response() } else { request.build_echo_response() }
    });
}

fn build_error(status: u16, code: &str) -> Response {
    (StatusCode::from_u16(status).unwrap(), [("retry-after", "100")], Json(json!({"error": {"code": code}})))
        .into_response()
}

async fn list_calls(app: &TestApp, id: &JobId) -> Value {
    app.get_cost_rows(id).await.iter().map(|row| json!([row.model, row.outcome, row.cost_usd])).collect()
}

#[tokio::test]
async fn the_fallback_responds_at_once_and_is_the_model_on_record() {
    for (status, code, expected_next_call_count) in
        [(400, "context_length_exceeded", 2), (429, "insufficient_quota", 1), (401, "invalid_api_key", 1)]
    {
        let app = start_app("retry.attempts = 1").await;
        fail_first_model(&app, move || build_error(status, code));
        let id = app.submit_job("t", json!({})).await;
        app.container.drain_queues().await;
        assert_eq!(list_calls(&app, &id).await, json!([["first-1", "error", "0"], ["mock-1", "ok", "0.00002"]]));
        assert_eq!(app.get_verified_claims(&id).await.provenance.models, ["mock-1"]);
        let attempt = app.get_job_detail(&id).await["attempts"][1].take();
        assert_eq!(
            json!([attempt["model"], attempt["fallback_model"], attempt["prompt"], attempt["input_changed"]]),
            json!(["mock-1", "mock", "hi", false])
        );
        assert_eq!(app.get_cost_rows(&app.run_job("t", json!({})).await).await.len(), expected_next_call_count);

        app.provider.respond_with(|request| request.build_echo_response());
        app.advance_clock("5m");
        assert_eq!(app.get_verified_claims(&app.run_job("t", json!({})).await).await.provenance.models, ["first-1"]);
    }
}

#[tokio::test]
async fn a_safety_refusal_is_never_sent_to_the_fallback() {
    let app = start_app("").await;
    let refusal =
        json!({"choices": [{"message": {"refusal": "no"}}], "usage": {"prompt_tokens": 1, "completion_tokens": 1}});
    for (status, body) in [(200, refusal), (400, json!({"error": {"code": "content_policy_violation"}}))] {
        fail_first_model(&app, move || (StatusCode::from_u16(status).unwrap(), Json(body.clone())).into_response());
        let id = app.run_job("t", json!({})).await;
        assert!(app.get_failure_summary(&id).await.starts_with("JOB_STEP_FAILED"));
        assert_eq!(app.get_cost_rows(&id).await.len(), 1);
    }
}

#[tokio::test]
async fn one_transient_error_is_retried_and_persistent_errors_fall_back() {
    let app = start_app("").await;
    app.provider.respond_with(|it| if it.index == 0 { build_status_response(500) } else { it.build_echo_response() });
    assert_eq!(app.get_verified_claims(&app.run_job("t", json!({})).await).await.provenance.models, ["first-1"]);
    for status in [504, 503] {
        fail_first_model(&app, move || build_status_response(status));
        let id = app.run_job("t", json!({})).await;
        assert_eq!(app.get_verified_claims(&id).await.provenance.models, ["mock-1"], "{status}");
    }
}

#[tokio::test]
async fn the_job_fails_only_when_every_model_rejects_it_and_is_deferred_while_one_is_down() {
    let app = start_app("").await;
    app.provider.respond_with(|_| build_status_response(400));
    let id = app.run_job("t", json!({})).await;
    assert_eq!(
        (app.get_row(&id).await.status, app.get_call_outcomes(&id).await),
        (Status::Failed, json!(["error", "error"]))
    );

    app.provider
        .respond_with(|request| build_status_response(if request.path.starts_with("/first") { 402 } else { 400 }));
    let id = app.submit_job("t", json!({})).await;
    app.advance_and_drain("1s").await;
    assert_eq!(app.get_row(&id).await.status, Status::Running);
    let reason = app.get_admin_json("/overview").await["outages"][0]["reason"].to_string();
    assert!(reason.contains("the account is out of credit"), "{reason}");
    app.provider.respond_with(|request| request.build_echo_response());
    assert_eq!(app.finish_job(&id).await.status, Status::Completed);
}

#[tokio::test]
async fn the_budget_reserves_for_the_model_that_is_called() {
    let app = start_app("").await;
    assert!(app.get_failure_summary(&app.run_job("small", json!({})).await).await.starts_with("JOB_BUDGET_EXHAUSTED"));
    fail_first_model(&app, || build_error(402, ""));
    app.run_job("t", json!({})).await;
    assert_eq!(list_calls(&app, &app.run_job("small", json!({})).await).await, json!([["mock-1", "ok", "0.00002"]]));
}

#[tokio::test]
async fn a_late_response_of_the_first_model_is_billed_and_the_step_keeps_the_fallback_s() {
    let app = start_app("").await;
    app.provider.respond_with(|request| match request.index {
        0 => jobspine_tests::build_completion_response("late"),
        1 => build_error(402, ""),
        _ => request.build_echo_response(),
    });
    let (id, stale_container, latch) = (app.submit_job("t", json!({})).await, app.create_container(), Latch::default());
    stale_container.fault_injector.inject_once(|call| call.is_attempt_put("done"), FaultAction::Pause(latch.clone()));
    let worker_task = stale_container.spawn_drain();
    stale_container.fault_injector.paused.cancelled().await;
    app.advance_and_drain("62s").await;
    latch.open();
    worker_task.await.unwrap();
    assert_eq!(
        list_calls(&app, &id).await,
        json!([
            ["first-1", "unknown", null],
            ["first-1", "error", "0"],
            ["mock-1", "ok", "0.00002"],
            ["first-1", "ok", "0.02"]
        ])
    );
    assert_eq!(app.get_result(&id).await, "HI");
    assert_eq!(app.get_verified_claims(&id).await.provenance.models, ["mock-1"]);
}
