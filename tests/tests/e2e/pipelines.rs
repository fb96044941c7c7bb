use axum::response::IntoResponse;
use jobspine::model::Status;
use jobspine_tests::{FaultAction, TestApp, build_completion_response, build_status_response};
use serde_json::json;

async fn start_pipeline_app(body: &str) -> TestApp {
    TestApp::start(&format!("[job_types.p]\nSCHEMA\nretry = {{ attempts = 3, base = '10s' }}\n{body}")).await
}

#[tokio::test]
async fn steps_use_earlier_outputs_and_apply_when_result_and_units() {
    let app = start_pipeline_app(r#"
        result = "{'all': steps.merge, 'skipped': steps.never, 'who': job.tenant}"
        units = "input.parts | length"
        steps = [
          { name = "parts", for_each = "input.parts", model = "mock", prompt = "{{ item }}" },
          { name = "never", when = "input.parts | length > 5", value = "1" },
          { name = "merge", model = "mock", system = "be brief", prompt = "{{ steps.parts | join('+') }} {{ input.more }}" },
        ]"#).await;
    let id = app.run_job("p", json!({"parts": ["a", "{{ 7*7 }}", "{% for"], "more": {"k": [1, null]}})).await;
    assert_eq!(
        app.get_result(&id).await,
        json!({"all": r#"A+{{ 7*7 }}+{% FOR {"K":[1,NULL]}"#, "skipped": null, "who": "acme"})
    );
    assert_eq!(app.get_admin_json("/usage").await["total"]["units"], 3);
    let last_attempt = &app.get_job_detail(&id).await["attempts"][3];
    assert_eq!(
        (&last_attempt["system"], last_attempt["prompt"].as_str()),
        (&json!("be brief"), Some(app.provider.get_requests()[3].get_prompt()))
    );
}

#[tokio::test]
async fn for_each_is_bounded_preserves_order_and_retries_items_independently() {
    let app = start_pipeline_app(
        "steps = [{ name = 'e', for_each = 'input', concurrency = 2, max_items = 5, http = 'RECEIVER' }]",
    )
    .await;
    app.receiver.respond_with(|request| {
        if request.index == 0 { build_status_response(503) } else { request.bytes.clone().into_response() }
    });
    let latch = app.receiver.hold_requests(|_| true);
    let id = app.submit_job("p", json!([0, 1, 2, 3, 4])).await;
    let worker_task = app.container.spawn_drain();
    app.receiver.wait_for_requests(2).await;
    app.get_admin_json("/overview").await;
    assert_eq!(app.receiver.get_request_count(), 2);
    latch.open();
    worker_task.await.unwrap();
    app.finish_job(&id).await;
    assert_eq!((app.get_result(&id).await, app.receiver.get_request_count()), (json!([0, 1, 2, 3, 4]), 6));
    let requests = app.receiver.get_requests();
    assert_eq!(requests[0].get_header("idempotency-key"), requests[5].get_header("idempotency-key"));
    assert_ne!(requests[0].get_header("idempotency-key"), requests[1].get_header("idempotency-key"));
    assert!(
        app.get_failure_summary(&app.run_job("p", json!([0, 1, 2, 3, 4, 5])).await)
            .await
            .contains("more than max_items (5)")
    );
}

#[tokio::test]
async fn http_step_sends_secret_without_storing_it() {
    let app = start_pipeline_app("steps = [{ name = 'h', http = 'RECEIVER', headers = { authorization = { secret = 'TOKEN', prefix = 'Bearer ' } } }]").await;
    app.call_admin_api("PUT /secrets/TOKEN", json!({"value": "hunter2\n"})).await.expect_success();
    app.receiver.respond_with(|request| (http::StatusCode::FORBIDDEN, request.get_header("authorization").to_owned()));
    let id = app.run_job("p", json!({})).await;
    assert_eq!(
        (app.receiver.get_request_count(), app.receiver.get_requests()[0].get_header("authorization")),
        (1, "Bearer hunter2")
    );
    assert_eq!(app.get_failure_summary(&id).await, "JOB_STEP_FAILED: the service responded with 403 Forbidden");
    assert!(!app.get_job_detail(&id).await.to_string().contains("hunter2"));
}

#[tokio::test]
async fn response_violating_output_schema_is_billed_and_retried() {
    let app = start_pipeline_app("steps = [{ name = 'x', model = 'mock', prompt = 'go', output_schema = { type = 'object', properties = { n = { type = 'integer' } }, required = ['n'] } }]").await;
    app.provider.respond_with(|request| {
        build_completion_response(["not json", r#"{"n": "1"}"#, r#"{"n": 1}"#, "{}"][request.index.min(3)])
    });
    let id = app.run_job("p", json!({})).await;
    assert_eq!(
        (app.get_result(&id).await, app.get_call_outcomes(&id).await),
        (json!({"n": 1}), json!(["ok", "ok", "ok"]))
    );
    assert_eq!(app.provider.get_requests()[0].json["response_format"]["json_schema"]["strict"], true);
    assert!(app.get_failure_summary(&app.run_job("p", json!({})).await).await.starts_with("JOB_STEP_RETRY_EXHAUSTED"));
}

#[tokio::test]
async fn template_fails_on_resource_limit_or_undefined_name() {
    for (step, error) in [
        ("prompt = '{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}'", "fuel"),
        ("prompt = '{% for a in range(9999) %}{{ input.text }}{% endfor %}'", "larger than"),
        ("prompt = '{{ input.text | replace(\"x\", input.text) }}'", "larger than"),
        ("prompt = '{{ range(9999) | join(input.text) }}'", "larger than"),
        ("prompt = '{{ input.absent }}'", "undefined"),
        ("prompt = '{{ [input.absent] | tojson }}'", "undefined"),
        ("value = '{\"a\": {\"b\": input.absent}}'", "undefined under `b` under `a`"),
    ] {
        let model = if step.starts_with("prompt") { "model = 'mock'," } else { "" };
        let app = start_pipeline_app(&format!("steps = [{{ name = 's', {model} {step} }}]")).await;
        let failure = app.get_failure_summary(&app.run_job("p", json!({"text": "x".repeat(100_000)})).await).await;
        assert!(failure.starts_with("JOB_STEP_FAILED") && failure.contains(error), "{step}: {failure}");
    }
}

#[tokio::test]
async fn step_timeout_fails_attempt_and_job_timeout_aborts_call() {
    let app =
        start_pipeline_app("timeout = '58s'\nsteps = [{ name = 's', model = 'mock', prompt = 'go', timeout = '30s' }]")
            .await;
    app.provider.hold_requests(|_| true);
    let id = app.submit_job("p", json!({})).await;
    for (call_count, span) in [(1, "31s"), (2, "16s")] {
        let worker_task = app.container.spawn_drain();
        app.provider.wait_for_requests(call_count).await;
        app.advance_clock(span);
        worker_task.await.unwrap();
        app.advance_clock("12s");
        app.container.tick_scheduler().await;
    }
    assert!(app.get_failure_summary(&id).await.starts_with("JOB_DEADLINE_EXCEEDED"));
    assert_eq!(app.get_call_outcomes(&id).await, json!(["unknown", "unknown"]));
    assert_eq!(app.get_job_detail(&id).await["attempts"][0]["error"], "the call timed out after 30s");
}

#[tokio::test]
async fn job_yields_across_invocations_without_consuming_attempts() {
    let app = TestApp::start_with("[job_types.p]\nSCHEMA\nretry = { attempts = 1 }\nsteps = [{ name = 's', for_each = 'range(4)', concurrency = 1, model = 'mock', prompt = 'go', timeout = '12m' }]", Default::default(), &[("LEASE_SECONDS", "3600")]).await;
    let clock = app.services.clock.clone();
    app.provider.respond_with(move |request| {
        (clock.advance(std::time::Duration::from_secs(600)), request.build_echo_response()).1
    });
    let id = app.run_job("p", json!({})).await;
    let row = app.get_row(&id).await;
    assert_eq!((row.status, row.progress.epoch, app.provider.get_request_count()), (Status::Completed, 4, 4));
}

#[tokio::test]
async fn in_flight_job_keeps_definition_after_config_apply() {
    let build_config = |value: u8| {
        format!(
            "[job_types.p]\nSCHEMA\nsteps = [{{ name = 'nap', sleep = '1h' }}, {{ name = 'v', value = '{value}' }}]"
        )
    };
    let app = TestApp::start(&build_config(1)).await;
    let old_job_id = app.submit_job("p", json!({})).await;
    app.container.drain_queues().await;
    let changes = app.apply_config(&build_config(2)).await.expect_success()["changes"].take();
    assert_eq!(changes, json!([{"path": "job_types.p.steps.v.action.value", "from": "1", "to": "2"}]));
    let new_job_id = app.run_job("p", json!({})).await;
    assert_eq!((app.get_result(&old_job_id).await, app.get_result(&new_job_id).await), (json!(1), json!(2)));
}

#[tokio::test]
async fn five_megabyte_step_output_and_ten_megabyte_envelope_are_supported() {
    let app = start_pipeline_app("result = '[steps.big, steps.big]'\nsteps = [{ name = 'big', value = 'input * 5000000' }, { name = 'nap', sleep = '1m' }]").await;
    let id = app.run_job("p", json!("x")).await;
    let job_view = app.get(&format!("/v1/jobs/{id}")).await.expect_success();
    assert!(job_view["envelope_url"].is_string() && job_view.get("result").is_none());
    assert_eq!(app.get_verified_claims(&id).await.result.get().len(), 10_000_007);
    assert_eq!(app.get_job_detail(&id).await["signature"]["ok"], true);
}

#[tokio::test]
async fn large_and_small_inputs_evaluate_identically() {
    let app = start_pipeline_app(
        r#"steps = [{ name = 'v', value = "[input, input.rows[-1].n, input.rows | map(attribute='n') | sum, input.rows[1:3], input | list, 'z' in input, input.nothing is defined]" }]"#,
    )
    .await;
    for row_count in [3, 5000] {
        let rows: Vec<_> = (0..row_count)
            .map(|n| json!({"n": n, "text": "é\"\n".repeat(if n == 2 { row_count } else { 1 })}))
            .collect();
        let input = json!({"z": null, "rows": rows, "a\"": 1.5});
        let expected = json!([
            input,
            row_count - 1,
            row_count * (row_count - 1) / 2,
            rows[1..3],
            ["z", "rows", "a\""],
            true,
            false
        ]);
        assert_eq!(app.get_result(&app.run_job("p", input).await).await.to_string(), expected.to_string());
    }
}

#[tokio::test]
async fn large_prompts_are_throttled_without_blocking_small_prompt() {
    let step = "name = 'e', for_each = 'range(6)', model = 'mock', prompt = '{{ input.text * 10 }}', max_tokens = 1";
    let app = start_pipeline_app(&format!("steps = [{{ {step} }}]")).await;
    app.provider.respond_with(|_| build_completion_response("ok"));
    let latch = app.provider.hold_requests(|request| request.get_prompt() != "small");
    let large_job_id = app.submit_job("p", json!({"text": "x".repeat(1_000_000)})).await;
    let worker_task = app.container.spawn_drain();
    app.provider.wait_for_requests(2).await;
    let small_job_id = app.submit_ask_job("small").await;
    jobspine_tests::wait_until(async || app.get_row(&small_job_id).await.status == Status::Completed).await;
    assert_eq!(app.provider.get_request_count(), 2 + 1);
    latch.open();
    worker_task.await.unwrap();
    assert_eq!(app.get_result(&large_job_id).await, json!(vec!["ok"; 6]));
}

#[tokio::test]
async fn already_stored_large_result_needs_no_second_claim_if_s3_drops_response() {
    let app = start_pipeline_app("steps = [{ name = 'a', value = 'input * 5000000' }, { name = 'b', value = 'steps.a' }, { name = 'c', value = '1' }]").await;
    for drops_response in [false, true] {
        let mut put_count = 0;
        app.container.fault_injector.set_hook(move |call| {
            put_count += usize::from(call.name == "PUT steps");
            if drops_response && put_count > 1 && call.name == "PUT steps" {
                FaultAction::DropResponse
            } else {
                FaultAction::Forward
            }
        });
        let row = app.get_row(&app.run_job("p", json!("x")).await).await;
        assert_eq!((row.status, row.progress.epoch), (Status::Completed, 1));
    }
}

#[tokio::test]
async fn undecodable_service_response_fails_job_at_any_size() {
    let app = start_pipeline_app("steps = [{ name = 'h', http = 'RECEIVER' }]").await;
    for padding in [1, 5000] {
        for body_template in [r#"["PAD", "\ud83d"]"#, r#"{"a": "PAD", "b": 1e999}"#] {
            app.receiver.respond_with(move |_| body_template.replace("PAD", &"x".repeat(padding)));
            let id = app.run_job("p", json!({})).await;
            assert_eq!(app.get_row(&id).await.status, Status::Failed, "{body_template} with {padding}");
        }
    }
}
