use std::{
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
    time::Duration,
};

use aws_sdk_dynamodb::types::{Put, TransactWriteItem};
use jobspine::{Error, Job, OrFatal, Outbox, Registry, Result, config::Bundle, model::Code, store::AttributeValue};
use jobspine_local::TestStack;
use jobspine_tests::{SCHEMA, TestApp, build_completion_response};
use serde::Deserialize;
use serde_json::json;

const HANDLER_CONFIG: &str = "[job_types.j]\nSCHEMA\nhandler = 'j'\nretry = { attempts = 3, base = '1ms' }";

#[tokio::test]
async fn typed_job_retries_sleeps_and_replays_without_repeating_steps() {
    static ATTEMPT_COUNT: AtomicUsize = AtomicUsize::new(0);
    #[derive(Deserialize, schemars::JsonSchema)]
    struct Rating {
        score: u8,
    }
    async fn handle_job(job: Job, text: String) -> Result<(u8, u8)> {
        let number =
            job.step("parse", || async { Ok(["x", "7"][ATTEMPT_COUNT.fetch_add(1, SeqCst)].parse::<u8>()?) }).await?;
        let (rating, ()) = tokio::try_join!(
            job.llm("rate", "mock").prompt(&text).json::<Rating>(),
            job.sleep("nap", Duration::from_secs(86_400))
        )?;
        Ok((number, rating.score))
    }
    let app = TestApp::start_with(HANDLER_CONFIG, Registry::new().job("j", handle_job), &[]).await;
    app.provider.respond_with(|_| build_completion_response(r#"{"score": 9}"#));
    let id = app.run_job("j", json!("text")).await;
    assert_eq!(
        (app.get_result(&id).await, ATTEMPT_COUNT.load(SeqCst), app.provider.get_request_count()),
        (json!([7, 9]), 2, 1)
    );
    assert_eq!(app.get_row(&id).await.progress.epoch, 2);
    assert!(
        app.get_job_detail(&id).await["attempts"].as_array().unwrap().iter().any(|attempt| attempt["prompt"] == "text")
    );
}

#[tokio::test]
async fn each_error_kind_fails_only_its_job_and_reports_cause() {
    async fn handle_job(job: Job, kind: String) -> Result<u8> {
        match kind.as_str() {
            "panic" => panic!("on purpose"),
            "twice" => Ok(job.value("a", || Ok(1)).await? + job.value("a", || Ok(1)).await?),
            "final" => job.step("a", || async { "x".parse::<u8>().or_fatal() }).await,
            "flaky" => job.step("a", || async { Err(Error::retry("again")) }).await,
            "outside" => Ok("x".parse::<u8>()?),
            _ => Ok(1),
        }
    }
    let app = TestApp::start_with(HANDLER_CONFIG, Registry::new().job("j", handle_job), &[]).await;
    let cases = [
        (json!("panic"), "JOB_INTERNAL_ERROR: the job panicked: on purpose"),
        (json!("twice"), "JOB_STEP_FAILED: the step name `a` is used twice"),
        (json!("final"), "JOB_STEP_FAILED: invalid digit"),
        (json!("flaky"), "JOB_STEP_RETRY_EXHAUSTED: all 3 attempts failed, the last with: again"),
        (json!("outside"), "JOB_STEP_RETRY_EXHAUSTED: all 3 attempts failed, the last with: invalid digit"),
        (json!(5), "JOB_STEP_FAILED: cannot deserialize the input as"),
        (json!("fine"), "no failure"),
    ];
    let ids = futures::future::join_all(cases.iter().map(|(input, _)| app.submit_job("j", input.clone()))).await;
    for (id, (_, expected)) in ids.iter().zip(cases) {
        app.finish_job(id).await;
        assert!(app.get_failure_summary(id).await.starts_with(expected), "{}", app.get_failure_summary(id).await);
    }
}

#[tokio::test]
async fn test_stack_runs_job_and_skips_sleeps() {
    let handle_job =
        async |job: Job, days: u64| job.sleep("nap", Duration::from_secs(days * 86_400)).await.map(|()| days);
    let stack =
        TestStack::start(Registry::new().job("j", handle_job), &Bundle::new(HANDLER_CONFIG.replace("SCHEMA", SCHEMA)))
            .await
            .unwrap();
    assert_eq!(stack.run("j", "1", 3).await.unwrap().result::<u64>().unwrap(), 3);
    assert_eq!(stack.run("j", "1", 99).await.unwrap().failure_code(), Some(Code::JobDeadlineExceeded));
}

#[tokio::test]
async fn outbox_job_exists_only_if_transaction_commits() {
    let app = TestApp::start("").await;
    app.create_orders_table().await;
    let (outbox, tenant) = (Outbox::new(jobspine::Store::from_stores(app.stores.clone())), "acme".parse().unwrap());
    let build_submission = |prompt| json!({"job_type": "ask", "schema_version": "1", "input": {"prompt": prompt}});
    let order = Put::builder()
        .table_name("orders")
        .item("org", AttributeValue::S("acme".into()))
        .item("id", AttributeValue::S("1".into()));
    let order = TransactWriteItem::builder()
        .put(order.condition_expression("attribute_not_exists(id)").build().unwrap())
        .build();
    for (key, should_commit) in [("first", true), ("second", false)] {
        let prepared = outbox.prepare(&tenant, key, &build_submission(json!(key))).await.unwrap();
        let transaction =
            app.stores.clients.dynamodb.transact_write_items().set_transact_items(Some(prepared.items.clone()));
        assert_eq!(transaction.transact_items(order.clone()).send().await.is_ok(), should_commit);
        app.advance_and_drain("61s").await;
        outbox.committed(&prepared).await;
        app.container.drain_queues().await;
        assert_eq!(
            app.get(&format!("/v1/jobs/{}", prepared.job_id)).await.json.get("result"),
            should_commit.then_some(&json!("FIRST"))
        );
    }
    assert!(outbox.prepare(&tenant, "first", &build_submission(json!("first"))).await.unwrap().items.is_empty());
    assert!(
        outbox
            .enqueue(&tenant, "bad", &build_submission(json!(1)))
            .await
            .unwrap_err()
            .to_string()
            .contains("/input/prompt")
    );
    let id = outbox.enqueue(&tenant, "plain", &build_submission(json!("plain"))).await.unwrap();
    app.container.drain_queues().await;
    assert_eq!(app.get_result(&id).await, "PLAIN");
}

#[tokio::test]
async fn step_error_keeps_code_and_public_detail() {
    async fn handle_job(job: Job, (): ()) -> Result<()> {
        job.step("check", || async { Err(Error::public(Code::JobBudgetExhausted, "too dear")) }).await
    }
    let app = TestApp::start_with(HANDLER_CONFIG, Registry::new().job("j", handle_job), &[]).await;
    let id = app.run_job("j", json!(null)).await;
    let failure = app.get(&format!("/v1/jobs/{id}")).await.json["failure"].take();
    assert_eq!(failure, json!({"code": "JOB_BUDGET_EXHAUSTED", "step": "check", "detail": "too dear"}));
}
