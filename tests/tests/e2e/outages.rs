use jobspine::model::Status;
use jobspine_tests::{TestApp, build_status_response};
use serde_json::json;

#[tokio::test]
async fn all_jobs_complete_after_forty_minute_outage() {
    for (error_status, job_count) in [(503, 12), (529, 4), (401, 4), (403, 4), (403, 1), (500, 1)] {
        let app = TestApp::start("").await;
        app.run_job("ask", json!({"prompt": "before"})).await;
        app.provider.respond_with(move |_| build_status_response(error_status));
        let mut ids = Vec::new();
        for n in 0..job_count {
            ids.push(app.submit_ask_job(&n.to_string()).await);
        }
        for _ in 0..20 {
            app.advance_and_drain("2m").await;
        }
        assert!(
            app.provider.get_request_count() <= 1 + job_count + 20,
            "status {error_status}: expected one probe at a time, got {} calls",
            app.provider.get_request_count()
        );
        assert_eq!(app.get_admin_json("/overview").await["outages"][0]["model"], "mock-1");
        for row in app.stores.jobs.get_jobs(&ids).await.unwrap() {
            assert_eq!(
                (row.status, row.progress.open_claims),
                (Status::Running, 0),
                "the job must be deferred, with no open claim"
            );
        }
        app.provider.respond_with(|request| request.build_echo_response());
        for id in &ids {
            assert_eq!(app.finish_job(id).await.status, Status::Completed);
        }
        assert_eq!(app.get_admin_json("/overview").await["outages"], json!([]));
    }
}

#[tokio::test]
async fn deferred_job_fails_only_at_its_deadline() {
    let app = TestApp::start(
        "[job_types.p]\nSCHEMA\ntimeout = '10m'\nsteps = [{ name = 's', model = 'mock', prompt = 'go' }]",
    )
    .await;
    app.provider.respond_with(|_| build_status_response(401));
    let id = app.run_job("p", json!({})).await;
    let row = app.get_row(&id).await;
    assert_eq!(
        app.get_failure_summary(&id).await,
        "JOB_LLM_UNREACHABLE: the provider responded with 401: the API key was rejected"
    );
    assert!(row.updated_at.since(row.created_at).as_secs() >= 600);
}

#[tokio::test]
async fn request_that_fails_while_others_succeed_exhausts_retries() {
    for (poison_count, error_status) in [(1, 500), (5, 500), (1, 403)] {
        let app = TestApp::start("").await;
        app.provider.respond_with(move |request| {
            if request.get_prompt() == "poison" {
                build_status_response(error_status)
            } else {
                request.build_echo_response()
            }
        });
        let mut ids = Vec::new();
        for _ in 0..poison_count {
            ids.push(app.submit_ask_job("poison").await);
        }
        for _ in 0..12 {
            app.container.drain_queues().await;
            app.run_job("ask", json!({"prompt": "fine"})).await;
            app.advance_and_drain("1m").await;
        }
        for id in &ids {
            assert!(
                app.get_failure_summary(id).await.starts_with("JOB_STEP_RETRY_EXHAUSTED"),
                "{poison_count}: {}",
                app.get_call_outcomes(id).await
            );
        }
        assert!(poison_count > 1 || app.get_call_outcomes(&ids[0]).await == json!(["error", "error", "error"]));
    }
}
