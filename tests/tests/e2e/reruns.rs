//! Chains of reruns: their links, units and side effects.

use std::{
    collections::HashSet,
    sync::atomic::{AtomicI32, Ordering::Relaxed},
};

use jobspine::{Job, JobId, OnRerun, Registry, Result, Status};
use jobspine_tests::{FaultAction, TestApp, build_status_response};
use serde_json::{Value, json};

use crate::format1::Fixture;

/// `options` are further keys of the `refund` step. The model rejects a `prompt` that starts with `fail`.
fn build_config(prompt: &str, options: &str) -> String {
    format!(
        "[job_types.order]\nSCHEMA\nunits = 'input.units'\nretry = {{ attempts = 2 }}\nsteps = [\n\
         {{ name = 'refund', http = 'RECEIVER/refund' {options} }},\n\
         {{ name = 'confirm', model = 'mock', prompt = '{prompt}', max_tokens = 20 }}]"
    )
}

async fn start_app(prompt: &str, options: &str) -> TestApp {
    let app = TestApp::start(&build_config(prompt, options)).await;
    app.provider.respond_with(|request| match request.get_prompt().starts_with("fail") {
        true => build_status_response(400),
        false => request.build_echo_response(),
    });
    app
}

async fn request_reruns(app: &TestApp, selection: &Value, key: &str) -> Value {
    let headers = Vec::from_iter((!key.is_empty()).then_some(("idempotency-key", key)));
    app.send_request("POST /admin/v1/jobs/rerun", &app.admin_key, &headers, selection.to_string())
        .await
        .expect_success()
}

/// Returns the reruns, after they have ended.
async fn run_reruns(app: &TestApp, selection: Value, key: &str) -> Vec<JobId> {
    let response = request_reruns(app, &selection, key).await;
    let reruns = response["jobs"].as_array().unwrap().iter().filter(|job| job["skipped"].is_null());
    let job_ids = Vec::from_iter(reruns.map(|job| job["job_id"].as_str().unwrap().parse().unwrap()));
    for job_id in &job_ids {
        app.finish_job(job_id).await;
    }
    job_ids
}

async fn rerun_on(app: &TestApp, job_id: &JobId, prompt: &str, options: &str) -> JobId {
    app.apply_config(&build_config(prompt, options)).await.expect_success();
    run_reruns(app, json!({"job_ids": [job_id]}), "").await.remove(0)
}

fn list_idempotency_keys(app: &TestApp) -> Vec<String> {
    app.receiver.get_requests().iter().map(|request| request.get_header("idempotency-key").to_owned()).collect()
}

#[tokio::test]
async fn rerun_is_linked_and_adds_model_cost_but_no_units() {
    let app = start_app("first", "").await;
    let first = app.run_job("order", json!({"units": 4.5})).await;
    let second = rerun_on(&app, &first, "second", "").await;
    let total = &app.get_admin_json("/usage").await["total"];
    assert_eq!((&total["units"], &total["calls"], &total["completed"]), (&json!(4.5), &json!(2), &json!(2)));
    assert_eq!(app.get_job_detail(&first).await["units"], 4.5);
    assert_eq!(app.get_job_detail(&second).await["units"], 0);
    assert_eq!(app.get(&format!("/v1/jobs/{first}")).await.json["superseded_by"], second.as_str());
    assert_eq!(app.get_verified_claims(&second).await.rerun_of, Some(first));

    let export = app.call_api("POST /v1/exports", json!({"source": "jobs", "format": "csv"})).await.expect_job_id();
    app.finish_job(&export).await;
    let file = app.get_export_parts(&export).await.concat();
    let last_column = Vec::from_iter(file.lines().map(|line| line.rsplit(',').next().unwrap()));
    assert_eq!(last_column[..3], ["units", "4.5", "0"]);
}

#[tokio::test]
async fn filters_omit_superseded_jobs_and_repeating_a_command_creates_nothing() {
    let app = start_app("fail", "").await;
    app.run_job("order", json!({"units": 1})).await;
    let (failed, recent) = (json!({"failure_code": "JOB_STEP_FAILED"}), json!({"since": "2000-01-01"}));
    for (prompt, selection, key, expected_count) in [
        ("fail again", &failed, "", 1),
        ("fail again", &failed, "", 0),
        ("fail again", &failed, "retry", 1),
        ("fail again", &failed, "retry", 0),
        ("fixed", &failed, "", 1),
        ("changed", &failed, "", 0),
        ("changed", &recent, "", 1),
        ("changed", &recent, "", 0),
    ] {
        app.apply_config(&build_config(prompt, "")).await.expect_success();
        let mut dry_run = selection.clone();
        dry_run["dry_run"] = true.into();
        assert_eq!(request_reruns(&app, &dry_run, key).await["matched"], expected_count);
        assert_eq!(run_reruns(&app, selection.clone(), key).await.len(), expected_count, "{prompt} {selection} {key}");
    }
    assert_eq!(request_reruns(&app, &recent, "").await["already_rerun"], 5);
    assert_eq!(app.receiver.get_request_count(), 1);
}

#[tokio::test]
async fn concurrent_reruns_of_one_job_create_one_run() {
    let app = start_app("fail", "").await;
    let selection = json!({"job_ids": [app.run_job("order", json!({"units": 1})).await]});
    let responses =
        futures::future::join_all(["a", "b", "c", "d"].map(|key| request_reruns(&app, &selection, key))).await;
    assert_eq!(responses.iter().filter(|response| response["jobs"][0]["skipped"].is_null()).count(), 1);
    assert_eq!(app.dump_table("jobs").await.len(), 2);
}

#[tokio::test]
async fn any_sequence_of_failures_and_reruns_counts_units_once() {
    for seed in 0..6 {
        let (app, mut rng) = (start_app("fail", "").await, fastrand::Rng::with_seed(seed));
        // Each submission has its own decimal digit of the total.
        let (mut chains, units) = (Vec::new(), [1, 100, 10_000]);
        for units in units {
            chains.push(vec![app.submit_job("order", json!({"units": units})).await]);
        }
        for round in 0..10 {
            let prompt = format!("{} {round}", if rng.u8(..3) == 0 { "succeed" } else { "fail" });
            app.apply_config(&build_config(&prompt, "")).await.expect_success();
            let job_id = rng.choice(chains.concat()).unwrap();
            let selections = [json!({"job_ids": [job_id]}), json!({"status": "failed"}), json!({"job_type": "order"})];
            let response = request_reruns(&app, &rng.choice(selections).unwrap(), rng.choice(["", "a"]).unwrap()).await;
            for job in response["jobs"].as_array().unwrap().iter().filter(|job| job["skipped"].is_null()) {
                let chain = chains.iter_mut().find(|chain| chain.iter().any(|id| job["rerun_of"] == id.as_str()));
                chain.unwrap().push(job["job_id"].as_str().unwrap().parse().unwrap());
            }
            if rng.u8(..4) == 0 {
                let stopped = rng.choice(&chains).unwrap().last();
                app.call_admin_api("POST /jobs/stop", json!({"job_ids": [stopped]})).await.expect_success();
            }
            let (container, crash_index) = (app.create_container(), AtomicI32::new(rng.i32(0..60)));
            let is_crash = move |_: &_| crash_index.fetch_sub(1, Relaxed) == 0;
            container.fault_injector.inject_once(is_crash, FaultAction::CrashAfter);
            container.drain_queues().await;
            if rng.bool() {
                app.advance_and_drain("62s").await;
            }
        }
        let mut expected_total = 0;
        for (mut chain, units) in chains.into_iter().zip(units) {
            chain.sort();
            chain.dedup();
            let (mut has_completed, mut chain_units) = (false, 0);
            for job_id in &chain {
                has_completed |= app.finish_job(job_id).await.status == Status::Completed;
                chain_units += app.get_job_detail(job_id).await["units"].as_u64().unwrap_or(0);
            }
            assert_eq!(chain_units, if has_completed { units } else { 0 }, "seed {seed}");
            expected_total += chain_units;
        }
        assert_eq!(
            app.get_admin_json("/usage?since=2000-01-01").await["total"]["units"],
            expected_total,
            "seed {seed}"
        );
        let keys = HashSet::<String>::from_iter(list_idempotency_keys(&app));
        assert!(keys.len() <= units.len(), "seed {seed}: a submission used several idempotency keys: {keys:?}");
    }
}

#[tokio::test]
async fn side_effect_is_reused_across_the_whole_chain() {
    let app = start_app("fail", ", body = '[job.first_run_id]'").await;
    let first = app.run_job("order", json!({"units": 1})).await;
    // This run never reaches the step, so it has no response of its own.
    let second = rerun_on(&app, &first, "fail", ", when = 'false'").await;
    let third = rerun_on(&app, &second, "fixed", ", body = '[job.first_run_id]'").await;
    assert_eq!(app.get_result(&third).await, "FIXED");
    assert_eq!(app.get_job_detail(&third).await["attempts"][0]["reused_from"], first.as_str());
    assert_eq!((app.receiver.get_request_count(), &app.receiver.get_requests()[0].json), (1, &json!([first])));
}

#[tokio::test]
async fn rerunning_a_superseded_job_sees_the_side_effects_of_its_reruns() {
    let app = start_app("fail", ", when = 'false'").await;
    let first = app.run_job("order", json!({"units": 1})).await;
    let second = rerun_on(&app, &first, "second", "").await;
    let third = rerun_on(&app, &first, "third", "").await;
    assert_eq!(app.get_job_detail(&second).await["superseded_by"], third.as_str());
    assert_eq!(list_idempotency_keys(&app), [format!("{first}:refund")]);
    assert_eq!(app.get_admin_json("/usage").await["total"]["units"], 1);
}

#[tokio::test]
async fn changed_request_fails_until_the_step_opts_in() {
    let app = start_app("fail", "").await;
    let mut job_id = app.run_job("order", json!({"units": 1})).await;
    for prompt in ["second", "third"] {
        job_id = rerun_on(&app, &job_id, prompt, ", body = '[input]'").await;
        let summary = app.get_failure_summary(&job_id).await;
        assert!(summary.starts_with("JOB_STEP_FAILED") && summary.contains("on_rerun = \"execute\""), "{summary}");
        assert_eq!(app.receiver.get_request_count(), 1);
    }
    let job_id = rerun_on(&app, &job_id, "fixed", ", body = '[input]', on_rerun = 'execute'").await;
    assert_eq!(app.get_result(&job_id).await, "FIXED");
    assert_eq!(list_idempotency_keys(&app)[1..], [format!("{job_id}:refund")]);
}

#[tokio::test]
async fn unanswered_request_is_resent_under_its_original_key() {
    let app = start_app("ok", "").await;
    app.receiver.respond_with(|request| build_status_response(if request.index < 5 { 503 } else { 200 }));
    let first = app.run_job("order", json!({"units": 1})).await;
    let second = rerun_on(&app, &first, "second", "").await;
    assert_eq!(app.get_result(&rerun_on(&app, &second, "third", "").await).await, "THIRD");
    assert_eq!(list_idempotency_keys(&app), vec![format!("{first}:refund"); 6]);
}

#[tokio::test]
async fn rust_job_chooses_what_a_rerun_sends() {
    async fn notify(job: Job, url: String) -> Result<Vec<Value>> {
        let refund = job.http("refund", &url, &"refund").secret_header("authorization", "Bearer ", "BILLING").await?;
        Ok(vec![refund, job.http("log", &url, &"log").header("x-kind", "log").on_rerun(OnRerun::Execute).await?])
    }
    let config = "[job_types.notify]\nSCHEMA\nhandler = 'notify'";
    let app = TestApp::start_with(config, Registry::new().job("notify", notify), &[]).await;
    app.call_admin_api("PUT /secrets/BILLING", json!({"value": "token"})).await.expect_success();
    app.receiver.respond_with(|request| {
        axum::Json(json!([request.index, request.get_header("authorization"), request.get_header("x-kind")]))
    });
    let first = app.run_job("notify", json!(app.receiver.url)).await;
    let second = run_reruns(&app, json!({"job_ids": [first]}), "").await.remove(0);
    assert_eq!(app.get_result(&second).await, json!([[0, "Bearer token", ""], [2, "", "log"]]));
}

#[tokio::test]
async fn format_1_reruns_are_linked_and_keep_their_units_and_side_effects() {
    let fixture = Fixture::open().await;
    let (app, [failed, rerun]) = (&fixture.app, ["failed", "rerun"].map(|scenario| fixture.get_job_id(scenario)));
    let selection = json!({"job_type": "refund", "status": "failed"});
    assert_eq!(run_reruns(app, selection, "").await, []);
    assert_eq!(app.get(&format!("/v1/jobs/{failed}")).await.json["superseded_by"], rerun.as_str());

    // The step's URL no longer has a listener, so the job completes only if it sends nothing.
    let third = run_reruns(app, json!({"job_ids": [rerun]}), "").await.remove(0);
    assert_eq!(app.get_result(&third).await, "CONFIRM");
    let (detail, first_run) = (app.get_job_detail(&third).await, app.get_row(&third).await.progress.first_run);
    assert_eq!((&detail["units"], first_run), (&json!(0), Some(failed)));
    assert_eq!(detail["attempts"][1]["reused_from"], rerun.as_str());
}
