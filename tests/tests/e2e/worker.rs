use jobspine::{
    executor::SqsEvent,
    model::{Code, Digest, Queue, Status, Time},
    store::{AttributeValue, Claim, Failure, TerminalState},
};
use jobspine_tests::{TestApp, build_status_response};
use serde_json::json;

#[tokio::test]
async fn legal_status_transitions_apply_and_others_are_rejected() {
    let app = TestApp::start("").await;
    let stores = &app.stores;
    for from in Status::ALL {
        for to in [Status::Queued, Status::Running, Status::Completed, Status::Failed] {
            let id = app.submit_job("echo", json!(1)).await;
            let update = stores
                .clients
                .dynamodb
                .update_item()
                .table_name("jobs")
                .key("job_id", AttributeValue::S(id.to_string()));
            let update = update
                .update_expression("SET #s = :s, open_claims = :one, epoch = :one, due_key = :far")
                .expression_attribute_names("#s", "status");
            let values = [
                (":s", AttributeValue::S(from.to_string())),
                (":one", AttributeValue::N("1".into())),
                (":far", AttributeValue::S(Time::MAX.to_string())),
            ];
            update
                .set_expression_attribute_values(Some(values.map(|(name, value)| (name.to_owned(), value)).into()))
                .send()
                .await
                .unwrap();
            let claim = Claim { job_id: id.clone(), epoch: 1 };
            let completed =
                TerminalState::Completed { at: app.now(), envelope_ref: "e".into(), envelope_bytes: 1, units: None };
            let failed = TerminalState::Failed {
                failure: Failure { code: Code::JobStopped, step: None, detail: None },
                ledger_head: Digest::zero(),
            };
            match to {
                Status::Queued => drop(stores.jobs.mark_queued(&id).await.unwrap()),
                Status::Running => drop(stores.jobs.claim_job(&id, Queue::Jobs, Time::MAX).await.unwrap()),
                _ => drop(
                    stores
                        .jobs
                        .finalize_job(&claim, if to == Status::Completed { completed } else { failed })
                        .await
                        .unwrap(),
                ),
            }
            use Status::*;
            let is_legal =
                matches!((from, to), (Accepted, Queued) | (Accepted | Queued, Running) | (Running, Completed | Failed));
            assert_eq!(app.get_row(&id).await.status, if is_legal { to } else { from }, "{from} to {to}");
            let duplicate_row = jobspine::store::JobRow { status: Accepted, ..app.get_row(&id).await };
            assert!(!stores.jobs.insert_job(&duplicate_row).await.unwrap().is_applied());
        }
    }
}

#[tokio::test]
async fn unknown_stored_status_is_an_error() {
    let app = TestApp::start("").await;
    let id = app.submit_ask_job("hi").await;
    let update =
        app.stores.clients.dynamodb.update_item().table_name("jobs").key("job_id", AttributeValue::S(id.to_string()));
    let update = update.update_expression("SET #s = :s").expression_attribute_names("#s", "status");
    update.expression_attribute_values(":s", AttributeValue::S("paused".into())).send().await.unwrap();
    assert_eq!(app.get(&format!("/v1/jobs/{id}")).await.get_status_and_code(), (500, "X_JOB_ROW_STATUS_UNKNOWN"));
    app.container.drain_queues().await;
    assert_eq!(app.provider.get_request_count(), 0);
}

#[tokio::test]
async fn duplicate_message_does_not_repeat_steps() {
    let app = TestApp::start("").await;
    let id = app.submit_ask_job("hi").await;
    let message = app.get_row(&id).await.to_message();
    app.stores.queues.send_all(&vec![message.clone(); 15]).await.unwrap();
    let other_container = app.create_container();
    tokio::join!(app.container.drain_queues(), other_container.drain_queues());
    app.stores.queues.send_all(&[message]).await.unwrap();
    app.container.drain_queues().await;
    assert_eq!(
        (app.get_result(&id).await, app.provider.get_request_count(), app.get_row(&id).await.progress.epoch),
        (json!("HI"), 1, 1)
    );
}

#[tokio::test]
async fn message_has_only_job_id_and_payload_ref_and_invalid_record_fails_independently() {
    let app = TestApp::start("").await;
    let id = app.submit_ask_job("hi").await;
    let body = app.stores.queues.receive_messages(Queue::Jobs, 1, Default::default()).await.unwrap().remove(0).body;
    assert_eq!(body, json!({"job_id": id, "payload_ref": format!("default/payloads/{id}.json")}).to_string());
    let records = vec![json!({"messageId": "bad", "body": "{"}), json!(7), json!({"messageId": "good", "body": body})];
    let response = app.container.get_worker().await.handle_event(SqsEvent { records }, Time::MAX).await;
    assert_eq!(json!(response), json!({"batchItemFailures": [{"itemIdentifier": "bad"}]}));
    assert_eq!(app.get_result(&id).await, "HI");
}

#[tokio::test]
async fn failed_job_stores_diagnostics_and_cost_rows_and_exposes_only_code() {
    let steps = r#"steps = [{ name = "first", model = "mock", prompt = "partial" }, { name = "second", model = "mock", prompt = "{{ steps.first }}!" }]"#;
    let app = TestApp::start(&format!("[job_types.two]\nSCHEMA\n{steps}")).await;
    app.provider.respond_with(|request| {
        if request.index == 0 { request.build_echo_response() } else { build_status_response(400) }
    });
    let id = app.run_job("two", json!({})).await;
    let job_view = app.get(&format!("/v1/jobs/{id}")).await.expect_success();
    assert_eq!(job_view["failure"], json!({"code": "JOB_STEP_FAILED", "step": "second"}));
    assert_eq!(
        job_view.as_object().unwrap().keys().collect::<Vec<_>>(),
        ["job_id", "job_type", "status", "metadata", "created_at", "updated_at", "completed_at", "failure"]
    );
    assert_eq!(app.get_call_outcomes(&id).await, json!(["ok", "error"]));
    let job_detail = app.get_job_detail(&id).await;
    assert_eq!(
        (&job_detail["failure"]["step"], &job_detail["attempts"][1]["prompt"]),
        (&json!("second"), &json!("PARTIAL!"))
    );
    let diagnostics: serde_json::Value = serde_json::from_slice(
        &app.stores.content.get_bytes(job_detail["diagnostics_ref"].as_str().unwrap()).await.unwrap(),
    )
    .unwrap();
    assert_eq!(
        (&diagnostics["attempts"][0]["output"]["text"], &diagnostics["cost_rows"][0]["cost_usd"]),
        (&json!("PARTIAL"), &json!("0.00002"))
    );
    assert!(!app.dump_table("cognitive_cost").await.concat().to_lowercase().contains("partial"));
}

#[tokio::test]
async fn unimplemented_job_type_is_accepted_and_poll_returns_501() {
    let app = TestApp::start("[job_types.diagnosis]\nSCHEMA").await;
    let response = app.get(&format!("/v1/jobs/{}", app.run_job("diagnosis", json!({})).await)).await;
    assert_eq!((response.status, &response.json["failure"]["code"]), (501, &json!("JOB_TYPE_NOT_IMPLEMENTED")));
}

#[tokio::test]
async fn slow_jobs_do_not_block_fast_job_in_same_container() {
    let app = TestApp::start("").await;
    let latch = app.provider.hold_requests(|request| request.get_prompt() == "slow");
    app.submit_ask_job("slow").await;
    let worker_task = app.container.spawn_drain();
    app.provider.wait_for_requests(1).await;
    app.submit_ask_job("slow").await;
    let fast_job_id = app.submit_ask_job("quick").await;
    jobspine_tests::wait_until(async || app.get_row(&fast_job_id).await.status == Status::Completed).await;
    assert!(!worker_task.is_finished());
    latch.open();
    worker_task.await.unwrap();
}

#[tokio::test]
async fn data_persists_across_restart_and_directory_lock_rejects_second_process() {
    use jobspine_local::Services;
    let data_directory = tempfile::tempdir().unwrap();
    let open_store = |services: &Services| services.create_stores(jobspine::platform::https_client()).unwrap();
    let first_services = Services::start(Some(data_directory.path())).await.unwrap();
    open_store(&first_services).tenants.update_tenant(&"kept".parse().unwrap(), &Default::default()).await.unwrap();
    open_store(&first_services).content.put_if_absent("a/b.json", "1".into(), None).await.unwrap();
    let error_message = Services::start(Some(data_directory.path())).await.err().unwrap().to_string();
    assert!(error_message.starts_with("another jobspine is using the data directory"), "{error_message}");
    drop(first_services);
    let second_services = Services::start(Some(data_directory.path())).await.unwrap();
    assert_eq!(
        (
            open_store(&second_services).tenants.list_tenants().await.unwrap().len(),
            open_store(&second_services).content.get_bytes("a/b.json").await.unwrap()
        ),
        (1, "1".into())
    );
}
