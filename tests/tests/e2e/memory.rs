//! What a job retains in a worker, and what the APIs load and return.

use futures::future::join_all;
use jobspine::model::Status;
use jobspine_tests::{TestApp, build_completion_response};
use serde_json::{Value, json};

fn build_job_type(result: &str, steps: impl Iterator<Item = String>) -> String {
    format!("[job_types.t]\nSCHEMA\nresult = '{result}'\nsteps = [{}]", Vec::from_iter(steps).join(","))
}

/// A map of 100,000 keys counts as about 11 MiB, although its text is under 1 MB.
fn build_wide_map() -> Value {
    (0..100_000).map(|index| (format!("{index:x}"), json!(0))).collect()
}

#[tokio::test]
async fn outputs_that_nothing_reads_are_released_and_a_job_that_needs_too_many_fails_alone() {
    let build_steps = || (0..8).map(|index| format!("{{ name = 's{index}', value = 'input' }}"));
    let keeps_all = build_job_type("steps | length", build_steps()).replace(".t]", ".all]");
    let app = TestApp::start(&format!("{}\n{keeps_all}", build_job_type("steps.s7 | length", build_steps()))).await;
    let (small_id, large_id) =
        (app.submit_job("t", build_wide_map()).await, app.submit_job("all", build_wide_map()).await);
    app.finish_job(&small_id).await;
    app.finish_job(&large_id).await;
    assert_eq!(app.get_result(&small_id).await, 100_000);
    let failure = app.get(&format!("/v1/jobs/{large_id}")).await.json["failure"].take();
    assert!(failure["code"] == "JOB_MEMORY_LIMIT" && failure["detail"].to_string().contains("64 MiB"), "{failure}");
}

#[tokio::test]
async fn jobs_that_outgrow_the_container_are_admitted_again_and_pay_once() {
    let call = "{ name = 'call', model = 'mock', prompt = 'hi' }";
    let app = TestApp::start(&build_job_type("steps.call", [call.to_owned()].into_iter())).await;
    let latch = app.provider.hold_requests(|_| true);
    let (ids, worker) =
        (join_all((0..8).map(|_| app.submit_job("t", build_wide_map()))).await, app.container.spawn_drain());
    app.provider.wait_for_requests(5).await;
    let is_suspended = |row: &jobspine::JobRow| row.progress.memory_bytes > Some(20 << 20);
    jobspine_tests::wait_until(async || app.stores.jobs.get_jobs(&ids).await.unwrap().iter().any(is_suspended)).await;
    assert!(app.provider.get_request_count() < 8);
    latch.open();
    worker.await.unwrap();
    for id in &ids {
        assert_eq!(app.finish_job(id).await.status, Status::Completed);
    }
    assert_eq!(app.provider.get_request_count(), 8);
}

#[tokio::test]
async fn a_resumed_job_fetches_only_the_outputs_that_it_reads() {
    let build_pair =
        |n| format!("{{ name = 'v{n}', value = 'input * 9000 ~ {n}' }}, {{ name = 'nap{n}', sleep = '1h' }}");
    let skipped = "{ name = 'skipped', when = 'not steps.v0', for_each = '[1]', value = '1' }".to_owned();
    let steps = [build_pair(0), skipped].into_iter().chain((1..13).map(build_pair));
    let app = TestApp::start(&build_job_type("[steps.v1[-1], steps.v12[-2:], steps.skipped, steps.nap0]", steps)).await;
    assert_eq!(app.get_result(&app.run_job("t", json!("x")).await).await, json!(["1", "12", null, null]));
    let calls = app.container.fault_injector.take_calls();
    let fetched = Vec::from_iter(calls.iter().filter(|call| call.name == "GET steps").map(|call| &call.path));
    assert_eq!(std::collections::HashSet::<_>::from_iter(&fetched).len(), 3, "{fetched:?}");
}

#[tokio::test]
async fn a_for_each_of_sleeps_waits_once() {
    let step = "{ name = 'naps', for_each = 'range(100)', sleep = '2h' }".to_owned();
    let app = TestApp::start(&build_job_type("steps.naps | length", [step].into_iter())).await;
    let id = app.submit_job("t", json!(1)).await;
    app.container.drain_queues().await;
    app.advance_and_drain("121m").await;
    assert_eq!(app.get_result(&id).await, 100);
}

#[tokio::test]
async fn items_of_a_large_list_behave_as_parsed_values() {
    let expression = r#"[steps.s | sort(attribute="n", reverse=true) | first, steps.s[1] == {"n": 1, "tags": ["a"]}, steps.s[0] | items | length, steps.s | unique | length, "n" in steps.s[2], steps.s | selectattr("n") | map(attribute="tags") | first]"#;
    let step = r#"{ name = 's', for_each = 'range(300)', value = '{"n": item, "tags": ["a"]}' }"#.to_owned();
    let app = TestApp::start(&build_job_type(expression, [step].into_iter())).await;
    let result = app.get_result(&app.run_job("t", json!(1)).await).await;
    assert_eq!(result, json!([{"n": 299, "tags": ["a"]}, true, 2, 300, true, ["a"]]));
}

#[tokio::test]
async fn the_job_detail_loads_and_returns_a_bounded_amount_of_text() {
    let step = |n| format!("{{ name = 's{n}', model = 'mock', system = '{{{{ input }}}}', prompt = '{n}' }}");
    let app = TestApp::start(&build_job_type("1", (0..9).map(step))).await;
    app.provider
        .respond_with(|request| build_completion_response(&(request.get_prompt().to_owned() + &"x".repeat(5 << 20))));
    let id = app.run_job("t", json!("y".repeat(600_000))).await;
    let detail = app.get_job_detail(&id).await;
    let attempts = detail["attempts"].as_array().unwrap();
    assert!(detail.to_string().len() < 1_000_000 && attempts.iter().all(|attempt| attempt["truncated"] == true));
    assert_eq!(attempts.iter().filter(|attempt| attempt["output"].is_string()).count(), 7);
}

#[tokio::test]
async fn pages_end_before_lambda_s_response_limit() {
    let app = TestApp::start("").await;
    let body = json!({"job_type": "echo", "schema_version": "1", "input": 1, "metadata": "\"".repeat(8100)});
    join_all((0..200).map(async |_| app.call_api("POST /v1/jobs", body.clone()).await.expect_job_id())).await;
    let headers = Value::from_iter((0..30).map(|index| (format!("{index}{}", "h".repeat(250)), "v")));
    let endpoint =
        json!({"url": format!("{}/{}", app.receiver.url, "u".repeat(2000)), "topics": ["a"], "headers": headers});
    join_all((0..240).map(async |_| app.call_api("POST /v1/endpoints", endpoint.clone()).await.expect_success())).await;
    for (path, key, expected_count) in [
        ("/v1/jobs?limit=200&", &app.key, 200),
        ("/admin/v1/jobs?limit=200&", &app.admin_key, 200),
        ("/v1/endpoints?", &app.key, 240),
    ] {
        let first = app.send_request(&format!("GET {path}"), key, &[], "").await.expect_success();
        let cursor = first["next_cursor"].as_str().unwrap();
        let second = app.send_request(&format!("GET {path}cursor={cursor}"), key, &[], "").await.expect_success();
        let items = [&first, &second].map(|page| page["data"].as_array().unwrap().iter().map(Value::to_string));
        assert_eq!(
            std::collections::HashSet::<_>::from_iter(items.into_iter().flatten()).len(),
            expected_count,
            "{path}"
        );
    }
}
