use futures::future::join_all;
use jobspine::{
    model::{Digest, limits},
    signing::webhook::Message,
};
use jobspine_tests::{AwsCall, FaultAction, TestApp};
use serde_json::{Value, json};

const ECHO_BODY: &str = r#"{"job_type":"echo","schema_version":"1","input":{"a":1,"b":2}}"#;

fn build_echo_body(input: &str) -> String {
    format!(r#"{{"job_type":"echo","schema_version":"1","input":{input}}}"#)
}

#[tokio::test]
async fn accepted_job_completes_with_signed_envelope() {
    let app = TestApp::start("").await;
    let body = r#"{"job_type": "ask", "schema_version": "1", "input": {"prompt": "hi"}, "metadata": {"n": 1}}"#;
    let response = app.send_request("POST /v1/jobs", &app.key, &[], body).await;
    let location = response.headers["location"].to_str().unwrap().to_owned();
    let id = response.expect_job_id();
    assert_eq!(app.get(&location).await.json["status"], "queued");
    app.container.drain_queues().await;
    let (job, claims) = (app.get(&location).await.expect_success(), app.get_verified_claims(&id).await);
    assert_eq!((&job["result"], &job["metadata"]), (&json!("HI"), &json!({"n": 1})));
    assert_eq!((claims.payload_sha256, claims.provenance.calls), (Digest::of(body), 1));
    assert_eq!(claims.provenance.ledger_head, app.get_cost_rows(&id).await[0].hash);
    assert!(!job.to_string().contains("usd"));
}

#[tokio::test]
async fn rejected_request_reports_location_is_logged_and_creates_no_job() {
    let app = TestApp::start_with("", Default::default(), &[("ALLOW_PRIVATE_WEBHOOKS", "false")]).await;
    let build_ask_body = |fields: &str| format!(r#"{{"job_type":"ask","schema_version":"1",{fields}}}"#);
    let cases = [
        ("{\n  \"job_type\": SECRET}".to_owned(), "GATE_STRUCTURE", json!([null, 2, 15])),
        (build_echo_body(&"[".repeat(5000)), "GATE_STRUCTURE", json!([null, 1, 112])),
        ("[]".to_owned(), "GATE_STRUCTURE", json!(["", null, null])),
        (build_ask_body(r#""input":{},"extra":"SECRET""#), "GATE_STRUCTURE", json!(["/extra", null, null])),
        (build_ask_body(r#""input":{"prompt":["SECRET"]}"#), "GATE_STRUCTURE", json!(["/input/prompt", null, null])),
        (
            build_ask_body(r#""input":{"prompt":"x","a/b":"SECRET"}"#),
            "GATE_STRUCTURE",
            json!(["/input/a~1b", null, null]),
        ),
        (build_ask_body(r#""metadata":1"#), "GATE_STRUCTURE", json!(["/input", null, null])),
        (
            build_ask_body(r#""input":{"prompt":"x"},"webhook_url":"https://10.0.0.1/SECRET""#),
            "GATE_STRUCTURE",
            json!(["/webhook_url", null, null]),
        ),
        (ECHO_BODY.replace("echo", "SECRET"), "GATE_STRUCTURE", json!(["/job_type", null, null])),
        (ECHO_BODY.replace("\"1\"", "\"SECRET\""), "GATE_SCHEMA_VERSION", json!(["/schema_version", null, null])),
        (" ".repeat(limits::BODY_BYTES + 1), "GATE_SIZE", json!([null, null, null])),
    ];
    for (body, code, expected_location) in &cases {
        let response = app.send_request("POST /v1/jobs", &app.key, &[], body.clone()).await;
        assert_eq!(response.get_status_and_code(), (if *code == "GATE_SIZE" { 413 } else { 400 }, *code));
        assert_eq!(
            json!([response.json["pointer"], response.json["line"], response.json["column"]]),
            *expected_location,
            "{}",
            response.json
        );
        assert_eq!(response.headers["content-type"], "application/problem+json");
        assert!(!response.json.to_string().contains("SECRET"), "{}", response.json);
    }
    for key in ["", "nonsense", &format!("{}0", app.key), &app.admin_key] {
        assert_eq!(
            app.send_request("POST /v1/jobs", key, &[], ECHO_BODY).await.get_status_and_code(),
            (401, "GATE_AUTH")
        );
    }
    let reject_log = app.get_admin_json("/rejects?grouped=true").await;
    assert_eq!((&reject_log["data"][0]["code"], &reject_log["data"][0]["count"]), (&json!("GATE_AUTH"), &json!(4)));
    assert_eq!(reject_log["data"].as_array().unwrap().len(), cases.len() + 1);
    assert!(!reject_log.to_string().contains("SECRET"));
    assert!(app.dump_table("jobs").await.is_empty());
    assert!(app.fault_injector.take_calls().iter().all(|call| !call.name.starts_with("PUT")));
}

#[tokio::test]
async fn body_at_size_and_depth_limits_is_accepted() {
    let app = TestApp::start("").await;
    let text = "x".repeat(limits::BODY_BYTES - build_echo_body("\"\"").len());
    let nested = format!("{}{}", "[".repeat(63), "]".repeat(63));
    for (body, input) in [
        (build_echo_body(&format!("\"{text}\"")), json!(text)),
        (format!("\u{feff}{}\r\n", build_echo_body(&nested)), nested.parse().unwrap()),
    ] {
        let id = app.send_request("POST /v1/jobs", &app.key, &[], body).await.expect_job_id();
        app.finish_job(&id).await;
        assert!(app.get_result(&id).await == input);
    }
}

#[tokio::test]
async fn concurrent_submits_with_same_idempotency_key_create_one_job() {
    let app = TestApp::start("").await;
    let submit = async |key: &str, body: &str| {
        app.send_request("POST /v1/jobs", key, &[("idempotency-key", "k")], body.to_owned()).await
    };
    let reordered = build_echo_body(r#"{ "b": 2, "a": 1 }"#);
    let mut ids: Vec<_> = join_all((0..16).map(|n| submit(&app.key, if n % 2 == 0 { ECHO_BODY } else { &reordered })))
        .await
        .into_iter()
        .map(|response| response.expect_job_id())
        .collect();
    ids.dedup();
    assert_eq!((ids.len(), app.dump_table("jobs").await.len()), (1, 1));
    let row = app.get_row(&ids[0]).await;
    assert_eq!(row.payload_sha256, Digest::of(app.stores.content.get_bytes(&row.payload_ref).await.unwrap()));
    assert_eq!(submit(&app.key, &build_echo_body("3")).await.get_status_and_code(), (409, "GATE_IDEMPOTENCY"));
    assert_ne!(submit(&app.create_tenant_key("other").await, ECHO_BODY).await.expect_job_id(), ids[0]);

    app.call_admin_api("PUT /config", json!({"toml": ""})).await.expect_success();
    assert_eq!(
        submit(&app.key, ECHO_BODY).await.expect_job_id(),
        ids[0],
        "an idempotent retry must succeed after its job type is removed"
    );
}

#[tokio::test]
async fn signed_key_requires_recent_signature_and_replay_creates_no_duplicate() {
    let app = TestApp::start("").await;
    let created = app.call_admin_api("POST /keys", json!({"tenant": "acme", "signed": true})).await.expect_success();
    let (key, secret) = (created["key"].as_str().unwrap(), created["adapter_secret"].as_str().unwrap());
    let signed = Message { event_id: "m1", topic: "t", timestamp: app.now().seconds(), body: ECHO_BODY.as_bytes() }
        .headers(secret, None)
        .unwrap();
    let headers: Vec<(&str, &str)> =
        signed.iter().map(|(name, value)| (name.as_str(), value.to_str().unwrap())).collect();
    let id = app.send_request("POST /v1/jobs", key, &headers, ECHO_BODY).await.expect_job_id();
    assert_eq!(app.send_request("POST /v1/jobs", key, &headers, ECHO_BODY).await.expect_job_id(), id);
    let rekeyed_headers = [&headers[..], &[("idempotency-key", "another")]].concat();
    assert_eq!(
        app.send_request("POST /v1/jobs", key, &rekeyed_headers, ECHO_BODY).await.get_status_and_code(),
        (409, "GATE_IDEMPOTENCY")
    );
    assert_eq!(
        app.send_request("POST /v1/jobs", key, &[], ECHO_BODY).await.get_status_and_code(),
        (401, "GATE_SIGNATURE")
    );
    assert_eq!(
        app.send_request("POST /v1/jobs", key, &headers, build_echo_body("1")).await.get_status_and_code(),
        (401, "GATE_SIGNATURE")
    );
    app.advance_clock("302s");
    assert_eq!(
        app.send_request("POST /v1/jobs", key, &headers, ECHO_BODY).await.get_status_and_code(),
        (401, "GATE_SIGNATURE")
    );
    let control = app.dump_table("control").await.concat();
    assert!(!control.contains(key) && !control.contains(secret));
}

#[tokio::test]
async fn tenant_cannot_read_other_tenants_job() {
    let app = TestApp::start("").await;
    let (id, other_key) = (app.run_job("echo", json!(1)).await, app.create_tenant_key("other").await);
    assert_eq!(app.send_request(&format!("GET /v1/jobs/{id}"), &other_key, &[], "").await.status, 404);
    assert_eq!(app.send_request("GET /v1/jobs", &other_key, &[], "").await.json["data"], json!([]));
    assert_eq!(app.send_request("GET /admin/v1/jobs", &other_key, &[], "").await.status, 401);
    let probe = app.call_admin_api("POST /probe", Value::Null).await.expect_job_id();
    assert_eq!(app.get(&format!("/v1/jobs/{probe}")).await.status, 404);
}

#[tokio::test]
async fn job_list_paginates_newest_first_without_gaps_or_duplicates() {
    let app = TestApp::start("").await;
    let mut expected = Vec::new();
    for n in 0..130 {
        expected.insert(0, json!(app.submit_job("echo", json!(n)).await));
        app.advance_clock("1ms");
    }
    let (mut pages, mut query) = (Vec::new(), Some(String::new()));
    while let Some(cursor) = query {
        let page = app.get(&format!("/v1/jobs?limit=60{cursor}")).await.expect_success();
        pages.push(page["data"].as_array().unwrap().iter().map(|job| job["job_id"].clone()).collect::<Vec<_>>());
        query = page["next_cursor"].as_str().map(|cursor| format!("&cursor={cursor}"));
    }
    assert_eq!(pages, expected.chunks(60).collect::<Vec<_>>());
}

#[tokio::test]
async fn prefer_wait_delays_response_until_job_ends_or_timeout() {
    let app = TestApp::start("").await;
    let route = format!("GET /v1/jobs/{}", app.submit_ask_job("hi").await);
    let long_poll = || app.send_request(&route, &app.key, &[("prefer", "wait=999")], "");
    let wait_for_poll = || {
        jobspine_tests::wait_until(async || {
            app.fault_injector.take_calls().iter().any(|call| call.name == "GetItem jobs")
        })
    };
    app.fault_injector.take_calls();
    let (timed_out_response, ()) =
        tokio::join!(long_poll(), async { (wait_for_poll().await, app.advance_clock("21s")).1 });
    assert_eq!(timed_out_response.json["status"], "queued");
    app.fault_injector.take_calls();
    let (completed_response, ()) =
        tokio::join!(long_poll(), async { (wait_for_poll().await, app.container.drain_queues().await).1 });
    assert_eq!(completed_response.json["result"], "HI");
}

#[tokio::test]
async fn job_is_accepted_and_completes_when_message_send_fails() {
    let app = TestApp::start("").await;
    app.fault_injector
        .inject_once(|call| call.name == "SendMessage jobs", FaultAction::respond_with_error("AccessDenied"));
    let id = app.submit_ask_job("hi").await;
    app.advance_and_drain("30s").await;
    assert_eq!(app.provider.get_request_count(), 0);
    app.advance_and_drain("31s").await;
    assert_eq!(app.get_result(&id).await, "HI");
}

#[tokio::test]
async fn concurrent_long_polls_are_limited_to_tenant_rate() {
    let app = TestApp::start("").await;
    let route = format!("GET /v1/jobs/{}", app.submit_ask_job("hi").await);
    app.call_admin_api("PUT /tenants/acme", json!({"rate_per_s": 1})).await.expect_success();
    app.services.clock.stop();
    let long_poll = || Box::pin(app.send_request(&route, &app.key, &[("prefer", "wait=20")], ""));
    let wait_for_write = |partition_key: &'static str| {
        let is_counter_write = move |call: &AwsCall| call.body["Key"]["pk"]["S"] == partition_key;
        let fault_injector = &app.fault_injector;
        jobspine_tests::wait_until(async move || fault_injector.take_calls().iter().any(is_counter_write))
    };
    app.advance_clock("1s");
    app.fault_injector.take_calls();
    let second_poll = async {
        wait_for_write("rate#acme#0").await;
        app.advance_clock("1s");
        wait_for_write("rate#acme#wait0").await;
        let advance_after_write = async {
            wait_for_write("rate#acme#0").await;
            app.advance_clock("1s");
        };
        tokio::join!(long_poll(), advance_after_write).0
    };
    let first_response = tokio::select! { first = long_poll() => first, second = second_poll => second };
    assert_eq!(first_response.expect_success()["status"], "queued");
}

#[tokio::test]
async fn idempotency_check_distinguishes_numbers_beyond_f64_precision() {
    let app = TestApp::start("").await;
    let submit = |key, number| {
        let app = &app;
        async move {
            app.send_request("POST /v1/jobs", &app.key, &[("idempotency-key", key)], build_echo_body(number))
                .await
                .status
        }
    };
    assert_eq!([submit("a", "1.5").await, submit("a", "1.50").await], [202, 202]);
    assert_eq!([submit("b", "100000000000000000001").await, submit("b", "100000000000000000002").await], [202, 409]);
}
