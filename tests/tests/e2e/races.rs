//! One test for each race condition that the design must handle.

use jobspine::model::{Queue, Spend, Status, verify_chain};
use jobspine_tests::{FaultAction, Latch, TestApp, build_status_response};
use serde_json::json;

#[tokio::test]
async fn retried_write_is_recognized_after_dropped_response() {
    let app = TestApp::start("").await;
    for fault_injector in [&app.fault_injector, &app.container.fault_injector] {
        let mut dropped_requests = std::collections::HashSet::new();
        fault_injector.set_hook(move |call| {
            if call.is_write() && dropped_requests.insert(format!("{}{}", call.path, call.body)) {
                FaultAction::DropResponse
            } else {
                FaultAction::Forward
            }
        });
    }
    let id = app.submit_ask_job("hi").await;
    app.container.drain_queues().await;
    let row = app.get_row(&id).await;
    assert_eq!((row.progress.epoch, row.progress.due_key, app.get_result(&id).await), (1, None, json!("HI")));
    assert_eq!(app.get_call_outcomes(&id).await, json!(["ok"]));
    assert_eq!(app.get_admin_json("/usage").await["total"]["cost_usd"], "0.00002");
}

#[tokio::test]
async fn duplicate_message_does_not_wake_sleeping_job() {
    let app = TestApp::start(
        "[job_types.nap]\nSCHEMA\nsteps = [{ name = 'nap', sleep = '3d' }, { name = 'up', value = '1' }]",
    )
    .await;
    let id = app.submit_job("nap", json!({})).await;
    app.container.drain_queues().await;
    app.stores.queues.send_all(&[app.get_row(&id).await.to_message()]).await.unwrap();
    app.advance_and_drain("71h").await;
    let row = app.get_row(&id).await;
    assert_eq!((row.status, row.progress.epoch, row.progress.open_claims), (Status::Running, 1, 0));
    app.advance_and_drain("61m").await;
    assert_eq!(app.get_result(&id).await, 1);
}

#[tokio::test]
async fn stale_worker_cannot_end_job_but_its_cost_row_supersedes_unknown() {
    let app = TestApp::start("").await;
    app.provider
        .respond_with(|request| jobspine_tests::build_completion_response(&format!("answer {}", request.index)));
    let (id, stale_container, latch) = (app.submit_ask_job("hi").await, app.create_container(), Latch::default());
    stale_container.fault_injector.inject_once(|call| call.is_attempt_put("done"), FaultAction::Pause(latch.clone()));
    let worker_task = stale_container.spawn_drain();
    stale_container.fault_injector.paused.cancelled().await;
    app.advance_and_drain("62s").await;
    assert_eq!(app.get_call_outcomes(&id).await, json!(["unknown", "ok"]));
    assert_eq!(app.get_admin_json("/usage").await["total"]["unknown_calls"], 1);
    latch.open();
    worker_task.await.unwrap();
    app.advance_and_drain("2s").await;

    let (costs, claims) = (app.get_cost_rows(&id).await, app.get_verified_claims(&id).await);
    assert_eq!(
        (claims.result.get(), app.get_call_outcomes(&id).await),
        ("\"answer 1\"", json!(["unknown", "ok", "ok"]))
    );
    assert_eq!(verify_chain(&costs, Some(&claims.provenance.ledger_head)), Ok(1));
    let spend = Spend::of(&costs);
    assert_eq!((spend.calls, spend.unknown_calls, spend.cost_usd.to_string()), (2, 0, "0.00004".into()));
    assert_eq!(serde_json::from_value::<Spend>(app.get_admin_json("/usage").await["total"].clone()).unwrap(), spend);
}

#[tokio::test]
async fn stale_worker_cannot_fail_job_claimed_by_another_worker() {
    let app = TestApp::start("").await;
    app.provider.respond_with(|_| build_status_response(400));
    let (id, stale_container, latch) = (app.submit_ask_job("hi").await, app.create_container(), Latch::default());
    stale_container
        .fault_injector
        .inject_once(|call| call.get_new_job_status() == Some("failed"), FaultAction::Pause(latch.clone()));
    let worker_task = stale_container.spawn_drain();
    stale_container.fault_injector.paused.cancelled().await;
    app.advance_clock("61s");
    assert!(app.stores.jobs.claim_job(&id, Queue::Jobs, jobspine::model::Time::MAX).await.unwrap().is_applied());
    latch.open();
    worker_task.await.unwrap();
    assert_eq!(app.get_row(&id).await.status, Status::Running);
}

#[tokio::test]
async fn worker_with_expired_lease_starts_no_call() {
    let app = TestApp::start("").await;
    let (id, stale_container, latch) = (app.submit_ask_job("hi").await, app.create_container(), Latch::default());
    stale_container.fault_injector.inject_once(|call| call.is_attempt_put("open"), FaultAction::Pause(latch.clone()));
    let worker_task = stale_container.spawn_drain();
    stale_container.fault_injector.paused.cancelled().await;
    app.call_admin_api("POST /jobs/stop", json!({"job_ids": [id]})).await.expect_success();
    app.advance_and_drain("62s").await;
    latch.open();
    worker_task.await.unwrap();
    assert_eq!((app.get_row(&id).await.status, app.provider.get_request_count()), (Status::Failed, 0));
}

#[tokio::test]
async fn open_intent_is_settled_before_job_fails() {
    let app = TestApp::start("").await;
    let (id, crashing_container) = (app.submit_ask_job("hi").await, app.create_container());
    crashing_container.fault_injector.inject_once(|call| call.is_attempt_put("done"), FaultAction::CrashBefore);
    crashing_container.drain_queues().await;
    app.advance_and_drain("25h").await;
    assert!(app.get_failure_summary(&id).await.starts_with("JOB_DEADLINE_EXCEEDED"));
    let row = &app.get_cost_rows(&id).await[0];
    assert_eq!(
        (json!(row.outcome), row.cost_usd, row.input_tokens, json!(row.max_cost_usd)),
        (json!("unknown"), None, None, json!("0.000166"))
    );
}

#[tokio::test]
async fn envelope_written_before_crash_is_reused_after_deadline() {
    let app = TestApp::start("[job_types.counted]\nSCHEMA\nunits = '7'\nsteps = [{ name = 'a', value = '1' }]").await;
    let (id, crashing_container) = (app.submit_job("counted", json!({})).await, app.create_container());
    crashing_container.fault_injector.inject_once(|call| call.name == "PUT envelopes", FaultAction::CrashAfter);
    crashing_container.drain_queues().await;
    assert!(app.get(&format!("/v1/jobs/{id}")).await.json.get("envelope").is_none());
    app.advance_and_drain("25h").await;
    assert_eq!(Some(app.get_verified_claims(&id).await.completed_at), app.get_row(&id).await.progress.completed_at);
    assert_eq!(app.get_admin_json("/usage?since=2000-01-01").await["total"]["units"], 7);
}

#[tokio::test]
async fn notification_is_sent_after_crash_following_terminal_write() {
    let app = TestApp::start("").await;
    let body = json!({"job_type": "echo", "schema_version": "1", "input": 1, "webhook_url": app.receiver.url});
    let (id, crashing_container) = (app.call_api("POST /v1/jobs", body).await.expect_job_id(), app.create_container());
    crashing_container
        .fault_injector
        .inject_once(|call| call.get_new_job_status() == Some("completed"), FaultAction::CrashAfter);
    crashing_container.drain_queues().await;
    app.advance_and_drain("62s").await;
    assert_eq!(
        app.receiver.get_requests().iter().map(|request| &request.json).collect::<Vec<_>>(),
        [&json!({"job_id": id, "status": "completed"})]
    );
}

#[tokio::test]
async fn job_is_not_closed_until_delivery_is_stored() {
    let app = TestApp::start("").await;
    let body =
        json!({"job_type": "ask", "schema_version": "1", "input": {"prompt": "hi"}, "webhook_url": app.receiver.url});
    let id = app.call_api("POST /v1/jobs", body).await.expect_job_id();
    app.container
        .fault_injector
        .inject_once(|call| call.name == "PutItem webhooks", FaultAction::respond_with_error("AccessDeniedException"));
    app.finish_job(&id).await;
    assert_eq!(app.receiver.get_request_count(), 1);
}

#[tokio::test]
async fn job_that_crashes_container_fails_and_other_jobs_complete() {
    let app = TestApp::start("").await;
    let mut ids = Vec::new();
    for n in 0..8 {
        ids.push(app.submit_ask_job(&n.to_string()).await);
    }
    let crashing_job_id = ids.remove(3);
    for _ in 0..12 {
        let (container, payload_key) = (app.create_container(), app.stores.content.build_payload_key(&crashing_job_id));
        container.fault_injector.inject_once(move |call| call.path.contains(&payload_key), FaultAction::CrashAfter);
        container.drain_queues().await;
        app.advance_clock("62s");
        app.container.tick_scheduler().await;
    }
    assert_eq!(
        app.get_failure_summary(&crashing_job_id).await,
        "JOB_INTERNAL_ERROR: the job's container died 2 times while running nothing else"
    );
    for id in ids {
        app.get_verified_claims(&id).await;
    }
}

#[tokio::test]
async fn sweep_sends_no_duplicates_for_backlog_and_recovers_purged_queue() {
    let app = TestApp::start("").await;
    let mut ids = Vec::new();
    for n in 0..30 {
        ids.push(app.submit_job("echo", json!(n)).await);
    }
    app.advance_clock("1h");
    let other_container = app.create_container();
    tokio::join!(app.container.tick_scheduler(), other_container.tick_scheduler());
    assert_eq!(app.stores.queues.count_messages(Queue::Jobs).await.unwrap(), 30);
    app.stores
        .clients
        .sqs
        .purge_queue()
        .queue_url(app.stores.settings.build_queue_url(Queue::Jobs))
        .send()
        .await
        .unwrap();
    tokio::join!(app.container.tick_scheduler(), other_container.tick_scheduler());
    app.container.drain_queues().await;
    for row in app.stores.jobs.get_jobs(&ids).await.unwrap() {
        assert_eq!((row.status, row.progress.epoch), (Status::Completed, 1));
    }
}

#[tokio::test]
async fn dead_lettered_message_is_reported_and_job_completes() {
    let app = TestApp::start("").await;
    let id = app.submit_ask_job("hi").await;
    let receive_request = app
        .stores
        .clients
        .sqs
        .receive_message()
        .queue_url(app.stores.settings.build_queue_url(Queue::Jobs))
        .visibility_timeout(0);
    let has_dead_letter = async || app.get_admin_json("/overview").await["queues"][0]["dead_letters"] == 1;
    jobspine_tests::wait_until(async || receive_request.clone().send().await.is_ok() && has_dead_letter().await).await;
    app.advance_and_drain("61s").await;
    assert_eq!(app.get_result(&id).await, "HI");
}
