//! Replay of Rust jobs: races, nested steps and changed inputs.

use std::{
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
    time::Duration,
};

use futures::{StreamExt, stream};
use jobspine::{Error, Job, JobId, Registry, Result, Status, store::AttributeValue};
use jobspine_tests::{FaultAction, TestApp, wait_until};
use serde_json::{Value, json};

const CONFIG: &str = "[job_types.j]\nSCHEMA\nhandler = 'j'\nretry = { attempts = 3, base = '1ms' }";
const DAY: Duration = Duration::from_secs(86_400);

async fn start_app<I, O, F>(handler: impl Fn(Job, I) -> F + Send + Sync + 'static) -> TestApp
where
    I: serde::de::DeserializeOwned,
    O: serde::Serialize,
    F: Future<Output = Result<O>> + Send + 'static,
{
    TestApp::start_with(CONFIG, Registry::new().job("j", handler), &[]).await
}

async fn has_attempt(app: &TestApp, id: &JobId, step: &str, state: &str) -> bool {
    let detail = app.get_job_detail(id).await;
    detail["attempts"].as_array().unwrap().iter().any(|attempt| attempt["step"] == step && attempt["state"] == state)
}

/// Races a call against a sleep, and then replays the race in five more leases. Returns the winner of the first run
/// and of the last.
async fn race_call_and_sleep(job: Job, (): ()) -> Result<(String, String)> {
    let winner = tokio::select! {
        response = job.llm("call", "mock").prompt("call").into_future() => response?,
        slept = job.sleep("timer", Duration::from_secs(10)) => slept.map(|()| "SLEEP".to_owned())?,
    };
    let mut first_winner = String::new();
    for index in 0..5 {
        first_winner = job.value(&format!("winner[{index}]"), || Ok(winner.clone())).await?;
        job.sleep(&format!("pause[{index}]"), DAY).await?;
        (first_winner == winner).ok_or_else(|| Error::fatal("replay took the other branch"))?;
    }
    Ok((first_winner, winner))
}

#[tokio::test]
async fn replay_takes_the_call_branch_after_the_sleep_has_expired() {
    let app = start_app(race_call_and_sleep).await;
    let id = app.run_job("j", json!(null)).await;
    assert_eq!((app.get_result(&id).await, app.provider.get_request_count()), (json!(["CALL", "CALL"]), 1));
}

#[tokio::test]
async fn replay_takes_the_sleep_branch_whether_or_not_the_losing_call_was_stored() {
    for (is_response_stored, outcomes) in [(true, json!(["ok"])), (false, json!(["unknown"]))] {
        let app = start_app(race_call_and_sleep).await;
        let (held, container) = (app.provider.hold_requests(|_| true), app.create_container());
        let id = app.submit_job("j", json!(null)).await;
        let draining = container.spawn_drain();
        app.provider.wait_for_requests(1).await;
        wait_until(async || has_attempt(&app, &id, "timer", "open").await).await;
        app.advance_clock("11s");
        wait_until(async || has_attempt(&app, &id, "pause[0]", "open").await).await;
        if !is_response_stored {
            container.fault_injector.inject_once(|call| call.is_attempt_put("done"), FaultAction::CrashBefore);
        }
        held.open();
        draining.await.unwrap();
        app.finish_job(&id).await;
        assert_eq!(
            (app.get_result(&id).await, app.get_call_outcomes(&id).await),
            (json!(["SLEEP", "SLEEP"]), outcomes)
        );
    }
}

#[tokio::test]
async fn replay_yields_concurrent_results_in_their_original_order() {
    async fn collect_in_completion_order(job: Job, (): ()) -> Result<(Vec<String>, Vec<String>)> {
        let call =
            |index: usize| job.llm(format!("call[{index}]"), "mock").prompt(index.to_string().repeat(index * 5000 + 1));
        let mut responses = stream::iter(0..4).map(|index| call(index).into_future()).buffer_unordered(4).boxed();
        let mut order = Vec::new();
        while let Some(response) = responses.next().await {
            // The other calls are not polled during this step.
            let digit = response?[..1].to_owned();
            order.push(job.step(&format!("save[{digit}]"), || async { Ok(digit.clone()) }).await?);
        }
        let first_order = job.value("order", || Ok(order.clone())).await?;
        job.sleep("pause", DAY).await?;
        Ok((first_order, order))
    }
    let app = start_app(collect_in_completion_order).await;
    let digits = ["2", "3", "0", "1"];
    let latches =
        digits.map(|digit| app.provider.hold_requests(move |request| request.get_prompt().starts_with(digit)));
    let id = app.submit_job("j", json!(null)).await;
    let draining = app.container.spawn_drain();
    app.provider.wait_for_requests(4).await;
    for (digit, latch) in digits.iter().zip(latches) {
        latch.open();
        wait_until(async || has_attempt(&app, &id, &format!("call[{digit}]"), "done").await).await;
    }
    draining.await.unwrap();
    app.finish_job(&id).await;
    assert_eq!(app.get_result(&id).await, json!([digits, digits]));
}

#[tokio::test]
async fn a_retried_step_replays_the_steps_nested_in_it() {
    static ATTEMPT_COUNT: AtomicUsize = AtomicUsize::new(0);
    async fn run_nested_steps(job: Job, (): ()) -> Result<String> {
        let outer = || async {
            let text: String = job.step("middle", || job.llm("inner", "mock").prompt("hi").into_future()).await?;
            job.sleep("nested-sleep", DAY).await?;
            (ATTEMPT_COUNT.fetch_add(1, SeqCst) == 2).ok_or_else(|| Error::retry("again"))?;
            Ok(text)
        };
        let text = job.step("outer", outer).await?;
        job.sleep("pause", DAY).await?;
        Ok(text)
    }
    let app = start_app(run_nested_steps).await;
    let id = app.run_job("j", json!(null)).await;
    assert_eq!((app.get_result(&id).await, app.provider.get_request_count()), (json!("HI"), 1));
    assert_eq!((ATTEMPT_COUNT.load(SeqCst), app.get_row(&id).await.progress.epoch), (3, 3));
}

#[tokio::test]
async fn a_step_that_times_out_reuses_its_nested_call_in_flight() {
    async fn call_with_timeout(job: Job, (): ()) -> Result<String> {
        let call = || job.llm("inner", "mock").prompt("hi").into_future();
        job.step_within("outer", Duration::from_secs(10), call).await
    }
    let app = start_app(call_with_timeout).await;
    let held = app.provider.hold_requests(|_| true);
    let id = app.submit_job("j", json!(null)).await;
    let draining = app.container.spawn_drain();
    app.provider.wait_for_requests(1).await;
    app.advance_clock("11s");
    wait_until(async || has_attempt(&app, &id, "outer", "failed").await).await;
    held.open();
    draining.await.unwrap();
    assert_eq!((app.get_result(&id).await, app.get_call_outcomes(&id).await), (json!("HI"), json!(["ok"])));
}

fn get_prompt_fields(detail: &Value) -> Value {
    json!([detail["attempts"][0]["prompt"], detail["attempts"][0]["input_changed"]])
}

#[tokio::test]
async fn a_changed_prompt_keeps_the_stored_response_and_is_reported() {
    static RUN_COUNT: AtomicUsize = AtomicUsize::new(0);
    async fn send_changing_prompt(job: Job, (): ()) -> Result<String> {
        let response = job.llm("call", "mock").prompt(format!("run {}", RUN_COUNT.fetch_add(1, SeqCst))).await?;
        job.sleep("pause", DAY).await?;
        Ok(response)
    }
    let app = start_app(send_changing_prompt).await;
    let id = app.submit_job("j", json!(null)).await;
    app.container.drain_queues().await;
    assert_eq!(get_prompt_fields(&app.get_job_detail(&id).await), json!(["run 0", false]));
    assert_eq!(app.finish_job(&id).await.status, Status::Completed);
    assert_eq!(get_prompt_fields(&app.get_job_detail(&id).await), json!(["run 0", true]));
    assert_eq!(app.get_result(&id).await, "RUN 0");
}

#[tokio::test]
async fn the_job_detail_omits_a_rendered_prompt_that_was_not_sent() {
    let app = TestApp::start("").await;
    let id = app.run_job("ask", json!({"prompt": "hi"})).await;
    assert_eq!(get_prompt_fields(&app.get_job_detail(&id).await), json!(["hi", false]));
    // This has the same effect as a template engine that renders the same definition differently.
    let sha256 = app.get_row(&id).await.definition_sha256;
    let changed = app.stores.config.get_definition(&sha256).await.unwrap().to_json().replace("input.prompt", "job.id");
    app.set_attribute("control", [("pk", "definition"), ("sk", sha256.as_str())], "json", AttributeValue::S(changed))
        .await;
    assert_eq!(get_prompt_fields(&app.restart_apis().await.get_job_detail(&id).await), json!([null, true]));
}
