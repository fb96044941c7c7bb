//! Snapshot tests of the reference job's AWS requests and of the error code page.

use std::collections::BTreeMap;

use jobspine::model::{Code, RetryClass};
use jobspine_tests::TestApp;
use serde_json::json;

#[tokio::test]
async fn reference_job_makes_expected_aws_requests() {
    let build_step = |name: &str| format!("{{ name = '{name}', model = 'mock', prompt = '{{{{ input }}}}' }}");
    let app = TestApp::start(&format!(
        "[job_types.reference]\nSCHEMA\nsteps = [{}]",
        ["a", "b", "c"].map(build_step).join(",")
    ))
    .await;
    app.services.clock.stop();
    let body = json!({"job_type": "reference", "schema_version": "1", "input": "x".repeat(2048), "webhook_url": app.receiver.url});
    let mut call_counts = BTreeMap::<String, usize>::new();
    // The first job fills the caches.
    for _ in 0..2 {
        let id = app.call_api("POST /v1/jobs", body.clone()).await.expect_job_id();
        app.container.drain_queues().await;
        app.get(&format!("/v1/jobs/{id}")).await.expect_success();
        call_counts.clear();
        // The number of `Receive` calls depends on elapsed time, not on the number of jobs.
        for call in [app.fault_injector.take_calls(), app.container.fault_injector.take_calls()]
            .concat()
            .into_iter()
            .filter(|call| !call.name.starts_with("Receive"))
        {
            *call_counts.entry(call.name).or_default() += 1;
        }
    }
    let expected = json!({
        "UpdateItem ops": 1, "PUT payloads": 1, "PutItem jobs": 1, "SendMessage jobs": 1, "UpdateItem jobs": 3,
        "GET payloads": 1, "PutItem steps": 6, "PutItem cognitive_cost": 3, "GetItem jobs": 4, "PUT envelopes": 1,
        "DeleteMessageBatch jobs": 1, "TransactWriteItems": 1, "PutItem webhooks": 1,
        "SendMessageBatch webhooks": 1, "UpdateItem webhooks": 2, "GetItem webhooks": 2, "PutItem webhook_attempts": 1,
        "DeleteMessageBatch webhooks": 1, "GET envelopes": 1,
    });
    assert_eq!(json!(call_counts), expected);
}

/// `JOBSPINE_BLESS=1 cargo test error_codes` regenerates `docs/errors.md`.
#[test]
fn error_codes_page_matches_code_table() {
    let mut page = "# Error codes\n\nA code with an HTTP status is the `code` of a problem, or for 501 of a job's `failure`. The others are in a \
                    job's `failure` or a webhook's attempt log. This page is generated from `shared/src/model/codes.rs`.\n\n\
                    | code | HTTP | meaning | try again? | what to do |\n|---|---|---|---|---|\n".to_owned();
    for code in Code::ALL {
        let status = code.http_status().map(|status| status.as_u16().to_string()).unwrap_or_default();
        let retry = match code.retry() {
            RetryClass::Never => "no",
            RetryClass::Later => "later",
            RetryClass::Automatic => "automatic",
        };
        page += &format!("| `{code}` | {status} | {}. | {retry} | {} |\n", code.title(), code.fix());
    }
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/errors.md");
    if std::env::var_os("JOBSPINE_BLESS").is_some() {
        std::fs::write(path, &page).unwrap();
    }
    assert_eq!(std::fs::read_to_string(path).unwrap(), page);
}
