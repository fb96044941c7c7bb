//! Jobs whose store rejects writes, or holds data that cannot be read.

use std::time::Duration;

use aws_smithy_types::retry::RetryConfig;
use jobspine::{JobId, Status, model::limits, store::AttributeValue};
use jobspine_tests::{FaultAction, TestApp, build_completion_response};
use serde_json::json;

#[tokio::test]
async fn responses_that_s3_rejects_are_paid_for_a_limited_number_of_times() {
    let step = "{ name = 's', model = 'mock', prompt = 'go' }";
    let app = TestApp::start(&format!("[job_types.p]\nSCHEMA\nretry = {{ attempts = 1 }}\nsteps = [{step}]")).await;
    app.provider.respond_with(|_| build_completion_response(&"x".repeat(9000)));
    let clock = app.services.clock.clone();
    app.container.fault_injector.set_hook(move |call| match call.name.as_str() {
        "PUT steps" => (clock.advance(Duration::from_secs(300)), FaultAction::Respond(403, json!({}))).1,
        _ => FaultAction::Forward,
    });
    let id = app.run_job("p", json!({})).await;
    assert!(app.get_failure_summary(&id).await.starts_with("JOB_STEP_RETRY_EXHAUSTED"));
    assert_eq!((app.provider.get_request_count(), app.get_call_outcomes(&id).await), (5, json!(vec!["ok"; 5])));
    assert_eq!(app.get_admin_json("/usage?since=2000-01-01").await["total"]["cost_usd"], "0.0001");
}

#[tokio::test]
async fn the_write_of_a_paid_response_is_retried_while_the_lease_is_held() {
    let app = TestApp::start("").await;
    let sdk_backoff = app.stores.clients.config.retry_config().unwrap().initial_backoff();
    assert_eq!(sdk_backoff, RetryConfig::standard().initial_backoff());
    let mut failure_count = 0;
    // The SDK does not retry this error, so each one is a write that the SDK gave up on.
    app.container.fault_injector.set_hook(move |call| {
        failure_count += usize::from(call.is_attempt_put("done"));
        match call.is_attempt_put("done") && failure_count <= 4 {
            true => FaultAction::respond_with_error("AccessDeniedException"),
            false => FaultAction::Forward,
        }
    });
    let id = app.run_job("ask", json!({"prompt": "hi"})).await;
    assert_eq!((app.get_call_outcomes(&id).await, app.get_row(&id).await.progress.epoch), (json!(["ok"]), 1));
}

/// Submits a job whose worker crashes during its call, and then corrupts one of its items.
async fn start_corrupted_job(corruption: &str) -> (TestApp, JobId) {
    let app = TestApp::start("").await;
    let (id, crashing_container) = (app.submit_ask_job("hi").await, app.create_container());
    crashing_container.fault_injector.inject_once(|call| call.is_attempt_put("done"), FaultAction::CrashBefore);
    crashing_container.drain_queues().await;
    let sha256 = app.get_row(&id).await.definition_sha256;
    let entry_key = [("job_id", id.as_str()), ("sk", "a#answer#00001")];
    match corruption {
        "entry" => app.set_attribute("steps", entry_key, "state", AttributeValue::S("unheard-of".into())).await,
        "newer entry" => app.set_attribute("steps", entry_key, "v", AttributeValue::N("3".into())).await,
        _ => {
            let json = AttributeValue::S(r#"{"timeout": "1d", "work": "unheard-of"}"#.into());
            app.set_attribute("control", [("pk", "definition"), ("sk", sha256.as_str())], "json", json).await;
        }
    }
    let app = app.restart_apis().await;
    app.advance_and_drain("62s").await;
    let row = app.get_row(&id).await;
    assert_eq!((row.status, row.progress.open_claims), (Status::Running, 0), "{corruption}: released, not failed");
    assert_eq!(app.get_job_detail(&id).await["errors"].as_array().unwrap().len(), 1, "{corruption}");
    (app, id)
}

#[tokio::test]
async fn a_job_with_unreadable_data_ends_by_stop_deadline_or_claim_limit_with_its_call_in_the_ledger() {
    for corruption in ["entry", "newer entry", "definition"] {
        for code in ["JOB_STOPPED", "JOB_DEADLINE_EXCEEDED", "JOB_INTERNAL_ERROR"] {
            let (app, id) = start_corrupted_job(corruption).await;
            match code {
                "JOB_STOPPED" => drop(app.call_admin_api("POST /jobs/stop", json!({"job_ids": [id]})).await),
                "JOB_DEADLINE_EXCEEDED" => app.advance_clock("1d"),
                _ => {
                    let epoch = AttributeValue::N(limits::CLAIMS_PER_JOB.to_string());
                    app.set_attribute("jobs", [("job_id", id.as_str())], "epoch", epoch).await;
                }
            }
            app.advance_and_drain("10s").await;
            let summary = app.get_failure_summary(&id).await;
            assert!(summary.starts_with(code), "{corruption}: {summary}");
            assert_eq!((app.get_call_outcomes(&id).await, app.provider.get_request_count()), (json!(["unknown"]), 1));
        }
    }
}

#[tokio::test]
async fn a_rerun_references_none_of_the_original_jobs_objects() {
    let app = TestApp::start("").await;
    let original = app.run_job("ask", json!({"prompt": "x".repeat(9000)})).await;
    let rerun = app.call_admin_api("POST /jobs/rerun", json!({"job_ids": [original]})).await.expect_success();
    let rerun: JobId = serde_json::from_value(rerun["jobs"][0]["job_id"].clone()).unwrap();
    app.finish_job(&rerun).await;
    assert_eq!((app.get_result(&rerun).await, app.provider.get_request_count()), (json!("X".repeat(9000)), 1));
    let items = app.dump_table("steps").await;
    let count_references = |id: &JobId| items.iter().filter(|item| item.contains(&format!("steps/{id}/"))).count();
    assert_eq!([&original, &rerun].map(count_references), [1, 1]);
}

#[tokio::test]
async fn a_repeated_event_is_compared_by_every_digit() {
    let app = TestApp::start("").await;
    for (number, status) in
        [("89000000000000000001", 202), (" 89000000000000000001", 202), ("89000000000000000002", 409)]
    {
        let body = format!(r#"{{"tenant": "acme", "topic": "t", "event_id": "e", "payload": {{"id":{number}}}}}"#);
        assert_eq!(app.send_request("POST /admin/v1/events", &app.admin_key, &[], body).await.status, status);
    }
}
