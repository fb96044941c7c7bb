use futures::future::join_all;
use jobspine::{
    JobId, Usd,
    model::{Code, Spend, Status},
};
use jobspine_tests::{FaultAction, TestApp};
use serde_json::json;

/// An `ask` job's call reserves $0.000166, and costs $0.00002.
async fn start_app(budget: &str) -> TestApp {
    let app = TestApp::start("").await;
    app.advance_clock(&format!("{}s", app.now().start_of_next_month().since(app.now()).as_secs() + 1));
    set_budget(&app, budget).await;
    app
}

async fn set_budget(app: &TestApp, budget: &str) {
    app.call_admin_api("PUT /tenants/acme", json!({"monthly_budget_usd": budget})).await.expect_success();
    app.advance_clock("16s");
}

/// Returns the number of jobs that completed, and their cost including the maximum of unknown calls.
async fn finish_jobs(app: &TestApp, ids: &[JobId]) -> (usize, Usd) {
    let (mut completed_count, mut total) = (0, Usd::ZERO);
    for id in ids {
        let (row, spend) = (app.finish_job(id).await, Spend::of(&app.get_cost_rows(id).await));
        assert!(row.progress.failure_code.is_none_or(|code| code == Code::JobBudgetExhausted), "{row:?}");
        completed_count += usize::from(row.status == Status::Completed);
        total = total + spend.cost_usd + spend.unknown_max_usd;
    }
    (completed_count, total)
}

#[tokio::test]
async fn concurrent_jobs_in_two_containers_use_the_budget_and_do_not_exceed_it() {
    let app = start_app("0.0005").await;
    let (ids, other) = (join_all((0..40).map(|_| app.submit_ask_job("hi"))).await, app.create_container());
    tokio::join!(app.container.drain_queues(), other.drain_queues());
    assert_eq!(finish_jobs(&app, &ids).await, (17, "0.00034".parse().unwrap()));
    let rejection = app.submit_job_as(&app.key, "echo", json!(1)).await;
    assert_eq!(
        (rejection.get_status_and_code(), &rejection.json["detail"]),
        ((429, "GATE_RATE"), &json!("the tenant's monthly budget is exhausted"))
    );
    app.advance_clock("31d");
    assert_eq!(finish_jobs(&app, &[app.submit_ask_job("a new month").await]).await.0, 1);
}

#[tokio::test]
async fn calls_that_were_lost_in_crashes_count_at_their_maximum() {
    let app = start_app("0.001").await;
    let ids = join_all((0..12).map(|_| app.submit_ask_job("hi"))).await;
    for _ in 0..2 {
        let crashing = app.create_container();
        crashing.fault_injector.inject_once(|call| call.is_attempt_put("done"), FaultAction::CrashBefore);
        crashing.drain_queues().await;
        app.advance_clock("62s");
        app.container.tick_scheduler().await;
    }
    let (_, total) = finish_jobs(&app, &ids).await;
    assert!(("0.000166".parse().unwrap()..="0.001".parse().unwrap()).contains(&total), "{total}");
}

#[tokio::test]
async fn spend_from_before_the_budget_counts_and_a_raised_budget_applies() {
    let app = TestApp::start("").await;
    app.advance_clock(&format!("{}s", app.now().start_of_next_month().since(app.now()).as_secs() + 1));
    app.run_job("ask", json!({"prompt": "hi"})).await;
    for (budget, expected_count) in [("0.00018", 0), ("0.00019", 1)] {
        set_budget(&app, budget).await;
        assert_eq!(finish_jobs(&app, &[app.submit_ask_job("hi").await]).await.0, expected_count);
    }
}
