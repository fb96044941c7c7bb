use jobspine::model::{JobId, Spend, Status};
use jobspine_tests::{TestApp, build_completion_response, build_status_response};
use serde_json::{Value, json};

fn build_two_step_config(second_prompt: &str) -> String {
    format!(
        "[job_types.two]\nSCHEMA\nsteps = [{{ name = 'a', model = 'mock', prompt = 'first' }}, {{ name = 'b', model = 'mock', prompt = '{second_prompt}' }}]"
    )
}

fn get_first_job_id(response_body: &Value) -> JobId {
    serde_json::from_value(response_body["jobs"][0]["job_id"].clone()).unwrap()
}

#[tokio::test]
async fn stopped_job_makes_no_further_calls_and_settles_ledger() {
    let app = TestApp::start(&build_two_step_config("second")).await;
    let latch = app.provider.hold_requests(|_| true);
    let id = app.submit_job("two", json!({})).await;
    let worker_task = app.container.spawn_drain();
    app.provider.wait_for_requests(1).await;
    app.call_admin_api("POST /jobs/stop", json!({"job_ids": [id]})).await.expect_success();
    latch.open();
    worker_task.await.unwrap();
    assert!(app.get_failure_summary(&id).await.starts_with("JOB_STOPPED"));
    let spend = Spend::of(&app.get_cost_rows(&id).await);
    assert_eq!(
        (app.provider.get_request_count(), spend.unknown_calls, spend.cost_usd.to_string()),
        (1, 0, "0.00002".into())
    );
}

#[tokio::test]
async fn stop_by_filter_matches_queued_and_sleeping_jobs_and_dry_run_changes_nothing() {
    let app = TestApp::start("[job_types.nap]\nSCHEMA\nsteps = [{ name = 'n', sleep = '9d' }]").await;
    let sleeping_job_id = app.submit_job("nap", json!({})).await;
    app.container.drain_queues().await;
    let queued_job_id =
        app.submit_job_as(&app.create_tenant_key("other").await, "nap", json!({})).await.expect_job_id();
    let unmatched_job_id = app.submit_ask_job("hi").await;
    assert_eq!(app.call_admin_api("POST /jobs/stop", json!({})).await.status, 400);
    assert_eq!(
        app.call_admin_api("POST /jobs/stop", json!({"job_type": "nap", "dry_run": true})).await.expect_success()["matched"],
        2
    );
    assert_eq!(app.get_row(&sleeping_job_id).await.progress.stop_requested_at, None);
    app.call_admin_api("POST /jobs/stop", json!({"job_type": "nap"})).await.expect_success();
    app.container.drain_queues().await;
    for id in [sleeping_job_id, queued_job_id] {
        assert!(app.get_failure_summary(&id).await.starts_with("JOB_STOPPED"));
    }
    assert_eq!(app.get_row(&unmatched_job_id).await.status, Status::Completed);
    assert_eq!(
        app.get_admin_json("/jobs?failure_code=JOB_STOPPED&tenant=other").await["data"].as_array().unwrap().len(),
        1
    );
}

#[tokio::test]
async fn timed_out_stop_resumes_from_cursor() {
    let app = TestApp::start("").await;
    let ids = futures::future::join_all((0..230).map(|n| app.submit_job("echo", json!(n)))).await;
    let clock = app.services.clock.clone();
    app.fault_injector.set_hook(move |_| {
        (clock.advance(std::time::Duration::from_millis(100)), jobspine_tests::FaultAction::Forward).1
    });
    let first_page = app.call_admin_api("POST /jobs/stop", json!({"tenant": "acme"})).await.expect_success();
    let second_page = app
        .call_admin_api("POST /jobs/stop", json!({"tenant": "acme", "cursor": first_page["next_cursor"]}))
        .await
        .expect_success();
    assert_eq!(
        json!([first_page["matched"], second_page["matched"], second_page["next_cursor"]]),
        json!([200, 30, null])
    );
    assert!(app.stores.jobs.get_jobs(&ids).await.unwrap().iter().all(|row| row.progress.stop_requested_at.is_some()));
}

#[tokio::test]
async fn rerun_keeps_webhook_and_bills_only_changed_steps() {
    let app = TestApp::start(&build_two_step_config("bad")).await;
    app.provider.respond_with(|request| {
        if request.get_prompt() == "bad" { build_status_response(400) } else { request.build_echo_response() }
    });
    let body = json!({"job_type": "two", "schema_version": "1", "input": {}, "webhook_url": app.receiver.url});
    let failed_job_id = app.call_api("POST /v1/jobs", body).await.expect_job_id();
    app.finish_job(&failed_job_id).await;
    app.apply_config(&build_two_step_config("good")).await.expect_success();

    let request = json!({"failure_code": "JOB_STEP_FAILED"});
    let rerun_job_id =
        get_first_job_id(&app.call_admin_api("POST /jobs/rerun", request.clone()).await.expect_success());
    assert_eq!(
        get_first_job_id(&app.call_admin_api("POST /jobs/rerun", request).await.expect_success()),
        rerun_job_id,
        "a repeated rerun request must return the same job"
    );
    app.finish_job(&rerun_job_id).await;
    let job_view = app.get(&format!("/v1/jobs/{rerun_job_id}")).await.expect_success();
    assert_eq!((&job_view["result"], &job_view["rerun_of"]), (&json!("GOOD"), &json!(failed_job_id)));
    assert_eq!(
        app.provider.get_requests().iter().map(|request| request.get_prompt()).collect::<Vec<_>>(),
        ["first", "bad", "good"]
    );
    assert_eq!(
        (app.get_cost_rows(&rerun_job_id).await.len(), &app.receiver.get_requests()[1].json["job_id"]),
        (1, &json!(rerun_job_id))
    );

    let original_definition_job_id = get_first_job_id(
        &app.call_admin_api("POST /jobs/rerun", json!({"job_ids": [failed_job_id], "definition": "original"}))
            .await
            .expect_success(),
    );
    assert_eq!(app.finish_job(&original_definition_job_id).await.status, Status::Failed);
}

#[tokio::test]
async fn usage_matches_ledger_for_any_window_without_reading_cost_rows() {
    let app = TestApp::start("").await;
    let (other_key, started_at, mut costs) = (app.create_tenant_key("other").await, app.now(), Vec::new());
    for n in 0..9 {
        let id = app
            .submit_job_as(if n % 3 == 0 { &other_key } else { &app.key }, "ask", json!({"prompt": "hi"}))
            .await
            .expect_job_id();
        app.finish_job(&id).await;
        costs.extend(app.get_cost_rows(&id).await);
        app.advance_clock("9h");
    }
    app.fault_injector.take_calls();
    let (second_call_at, seventh_call_at) = (costs[1].ts_utc, costs[6].ts_utc);
    for (since, until) in [
        (started_at.start_of_day(), app.now()),
        (second_call_at, seventh_call_at),
        (second_call_at, costs[2].ts_utc),
        (seventh_call_at, seventh_call_at),
    ] {
        let usage = app.get_admin_json(&format!("/usage?since={since}&until={until}&group_by=tenant,day,model")).await;
        let window_rows: Vec<_> = costs.iter().filter(|row| (since..until).contains(&row.ts_utc)).cloned().collect();
        assert_eq!(serde_json::from_value::<Spend>(usage["total"].clone()).unwrap(), Spend::of(&window_rows));
        for group in usage["data"].as_array().unwrap().iter().filter(|group| group["model"] == "mock-1") {
            let group_rows = window_rows
                .iter()
                .filter(|row| group["tenant"] == row.tenant.as_str() && group["day"] == row.ts_utc.date().to_string());
            assert_eq!(
                serde_json::from_value::<Spend>(group.clone()).unwrap(),
                Spend::of(&group_rows.cloned().collect::<Vec<_>>())
            );
        }
    }
    assert!(app.fault_injector.take_calls().iter().all(|call| !call.name.contains("cognitive_cost")));
}

#[tokio::test]
async fn console_session_requires_admin_key_and_csrf_token_and_ends_on_key_rotation() {
    let app = TestApp::start("").await;
    let sign_in =
        async |key: &str| app.send_request("POST /admin/session", "", &[], json!({"key": key}).to_string()).await;
    assert_eq!(sign_in(&app.key).await.status, 401);
    let revoked_session = sign_in(&app.admin_key).await;
    let cookie = ("cookie", revoked_session.headers["set-cookie"].to_str().unwrap().split(';').next().unwrap());
    app.send_request(
        "DELETE /admin/session",
        "",
        &[cookie, ("x-csrf-token", revoked_session.json["csrf_token"].as_str().unwrap())],
        "",
    )
    .await
    .expect_success();
    assert_eq!(app.send_request("GET /admin/v1/jobs", "", &[cookie], "").await.status, 401);
    let session = sign_in(&app.admin_key).await;
    let cookie = session.headers["set-cookie"].to_str().unwrap();
    assert!(cookie.contains("HttpOnly; SameSite=Strict"));
    let (cookie, token) =
        (("cookie", cookie.split(';').next().unwrap()), ("x-csrf-token", session.json["csrf_token"].as_str().unwrap()));
    assert_eq!(app.send_request("GET /admin/v1/jobs", "", &[cookie], "").await.status, 200);
    assert_eq!(app.send_request("POST /admin/v1/admin-key/rotate", "", &[cookie], "").await.status, 403);
    let new_key = app.send_request("POST /admin/v1/admin-key/rotate", "", &[cookie, token], "").await.expect_success()
        ["key"]
        .take();
    assert_eq!(app.send_request("GET /admin/v1/jobs", "", &[cookie], "").await.status, 401);
    assert_eq!((sign_in(&app.admin_key).await.status, sign_in(new_key.as_str().unwrap()).await.status), (401, 200));
}

#[tokio::test]
async fn rerun_does_not_reuse_one_result_for_identical_prompts() {
    let step = "name = 'vote', for_each = 'range(3)', concurrency = 1, model = 'mock', prompt = 'same'";
    let app = TestApp::start(&format!("[job_types.p]\nSCHEMA\nsteps = [{{ {step} }}]")).await;
    app.provider.respond_with(|request| {
        if request.index == 1 {
            build_status_response(400)
        } else {
            build_completion_response(&request.index.to_string())
        }
    });
    let failed_job_id = app.run_job("p", json!({})).await;
    let rerun_job_id = get_first_job_id(
        &app.call_admin_api("POST /jobs/rerun", json!({"job_ids": [failed_job_id]})).await.expect_success(),
    );
    app.finish_job(&rerun_job_id).await;
    assert_eq!(app.get_result(&rerun_job_id).await, json!(["0", "2", "3"]));
}

#[tokio::test]
async fn response_that_violates_its_schema_is_shown_as_rejected() {
    let step = "{ name = 'a', model = 'mock', prompt = 'rate', output_schema = { required = ['score'] } }";
    let app = TestApp::start(&format!("[job_types.rate]\nSCHEMA\nretry = {{ attempts = 2 }}\nsteps = [{step}]")).await;
    let responses = ["{}", r#"{"score": 1}"#, "not JSON", "{}"];
    app.provider.respond_with(move |request| jobspine_tests::build_completion_response(responses[request.index]));
    for last_state in ["done", "rejected"] {
        let attempts = app.get_job_detail(&app.run_job("rate", json!(1)).await).await["attempts"].take();
        assert_eq!((&attempts[0]["state"], &attempts[1]["state"]), (&json!("rejected"), &json!(last_state)));
        let violation = attempts[usize::from(last_state == "rejected")]["error"].as_str().unwrap();
        assert!(violation.contains("violates its schema") && violation.contains("score"), "{violation}");
    }
}
