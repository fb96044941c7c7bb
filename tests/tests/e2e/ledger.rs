use jobspine::model::{ChainError, Spend, Usd, verify_chain};
use jobspine_tests::{FaultAction, TestApp, build_status_response};
use serde_json::json;

fn build_fan_out_config(settings: &str) -> String {
    let step = "{ name = 'each', for_each = 'range(input)', concurrency = 50, model = 'mock', prompt = 'item {{ item }}', max_tokens = 5 }";
    format!("[job_types.fan]\nSCHEMA\n{settings}\nsteps = [{step}]")
}

#[tokio::test]
async fn changed_removed_or_rehashed_cost_row_is_detected() {
    let app = TestApp::start(&build_fan_out_config("")).await;
    let id = app.run_job("fan", json!(3)).await;
    let (rows, head) = (app.get_cost_rows(&id).await, Some(app.get_verified_claims(&id).await.provenance.ledger_head));
    assert_eq!(verify_chain(&rows, head.as_ref()), Ok(0));
    assert_eq!(verify_chain(&rows[..2], head.as_ref()), Err(ChainError::HeadMissing));
    assert_eq!(verify_chain(&rows[1..], head.as_ref()), Err(ChainError::Missing(0)));
    for (seq, fault_after_rehash) in [(1, ChainError::Unlinked(2)), (2, ChainError::HeadMissing)] {
        let mut tampered_rows = rows.clone();
        tampered_rows[seq].output_tokens = Some(1);
        assert_eq!(verify_chain(&tampered_rows, head.as_ref()), Err(ChainError::Changed(seq as u32)));
        tampered_rows[seq].hash = tampered_rows[seq].compute_hash();
        assert_eq!(verify_chain(&tampered_rows, head.as_ref()), Err(fault_after_rehash));
    }
    assert!(
        !app.stores.ledger.append_cost_row(&rows[0]).await.unwrap(),
        "an existing cost row must not be overwritten"
    );
}

#[tokio::test]
async fn parallel_branches_never_exceed_budget() {
    let app = TestApp::start(&build_fan_out_config("budget_usd = '0.0005'")).await;
    let id = app.run_job("fan", json!(50)).await;
    assert!(app.get_failure_summary(&id).await.starts_with("JOB_BUDGET_EXHAUSTED"));
    let spend = Spend::of(&app.get_cost_rows(&id).await);
    assert_eq!(
        spend.cost_usd,
        "0.00002".parse::<Usd>().unwrap().per_million(app.provider.get_request_count() as u64 * 1_000_000)
    );
    assert!(spend.cost_usd <= "0.0005".parse().unwrap() && app.provider.get_request_count() >= 20, "{spend:?}");
}

#[tokio::test]
async fn branches_wait_for_reservations_when_budget_covers_actual_cost() {
    let app = TestApp::start(&build_fan_out_config("budget_usd = '0.0011'")).await;
    assert_eq!(app.get_result(&app.run_job("fan", json!(50)).await).await[49], "ITEM 49");
}

#[tokio::test]
async fn crashed_call_counts_against_budget_at_max_cost() {
    let app = TestApp::start(&build_fan_out_config("budget_usd = '0.00015'")).await;
    let (id, crashing_container) = (app.submit_job("fan", json!(1)).await, app.create_container());
    crashing_container.fault_injector.inject_once(|call| call.is_attempt_put("done"), FaultAction::CrashBefore);
    crashing_container.drain_queues().await;
    app.finish_job(&id).await;
    assert!(app.get_failure_summary(&id).await.starts_with("JOB_BUDGET_EXHAUSTED"));
    assert_eq!(app.provider.get_request_count(), 1);
}

#[tokio::test]
async fn failing_branch_waits_for_sibling_calls() {
    let app = TestApp::start(&build_fan_out_config("")).await;
    app.provider.respond_with(|request| {
        if request.get_prompt() == "item 0" { build_status_response(400) } else { request.build_echo_response() }
    });
    let (failing_latch, sibling_latch) = (
        app.provider.hold_requests(|request| request.get_prompt() == "item 0"),
        app.provider.hold_requests(|request| request.get_prompt() != "item 0"),
    );
    let id = app.submit_job("fan", json!(4)).await;
    let worker_task = app.container.spawn_drain();
    app.provider.wait_for_requests(4).await;
    failing_latch.open();
    jobspine_tests::wait_until(async || app.get_cost_rows(&id).await.len() == 1).await;
    // Completing a later job gives the first job time to become terminal, if it does not wait for its other branches.
    let later_job_id = app.submit_job("echo", json!(1)).await;
    jobspine_tests::wait_until(async || app.get_row(&later_job_id).await.status.is_terminal()).await;
    assert!(!app.get_row(&id).await.status.is_terminal());
    sibling_latch.open();
    worker_task.await.unwrap();
    assert_eq!(app.get_call_outcomes(&id).await, json!(["error", "ok", "ok", "ok"]));
}

#[tokio::test]
async fn repeated_crashes_never_repeat_call_with_stored_response() {
    let app = TestApp::start(&build_fan_out_config("")).await;
    let (id, mut crash_count) = (app.submit_job("fan", json!(1000)).await, 0);
    while !app.get_row(&id).await.status.is_terminal() {
        let attempts = app.stores.journal.get_journal(&id).await.unwrap();
        let stored_prompts: Vec<String> = attempts
            .entries
            .iter()
            .filter(|attempt| attempt.outcome.output().is_some())
            .map(|attempt| attempt.step.replace("each[", "item ").replace(']', ""))
            .collect();
        let (container, initial_request_count, mut done_count) =
            (app.create_container(), app.provider.get_request_count(), 0);
        container.fault_injector.set_hook(move |call| {
            done_count += usize::from(call.is_attempt_put("done"));
            if done_count == 150 { FaultAction::CrashAfter } else { FaultAction::Forward }
        });
        container.drain_queues().await;
        crash_count += usize::from(container.fault_injector.crashed.is_cancelled());
        assert!(
            app.provider.get_requests()[initial_request_count..]
                .iter()
                .all(|request| !stored_prompts.iter().any(|prompt| prompt == request.get_prompt()))
        );
        app.advance_clock("62s");
        app.container.tick_scheduler().await;
    }
    assert!(crash_count >= 6);
    assert_eq!(app.get_result(&id).await, json!((0..1000).map(|n| format!("ITEM {n}")).collect::<Vec<_>>()));
    assert!(Spend::of(&app.get_cost_rows(&id).await).calls >= app.provider.get_request_count() as u64);
}
