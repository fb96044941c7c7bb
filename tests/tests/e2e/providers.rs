//! Each mock uses its provider's documented request and response formats.

use std::time::Duration;

use axum::{Json, response::IntoResponse};
use http::{HeaderMap, StatusCode};
use jobspine::model::{CostRow, Time, parse_retry_after};
use jobspine_tests::TestApp;
use serde_json::{Value, json};

async fn start_provider_app(name: &str, model: &str) -> TestApp {
    let app = TestApp::start(&format!(r#"
        [models.m]
        provider = "{name}"
        model = "{model}"
        base_url = "PROVIDER"
        api_key_secret = "PROVIDER_KEY"
        price = {{ ref = "r1", input = "3", cache_write = "3.75", cache_read = "0.3", output = "15" }}
        [job_types.p]
        SCHEMA
        steps = [{{ name = "s", model = "m", system = "sys", prompt = "hi", max_tokens = 600, output_schema = {{ type = "integer" }} }}]
    "#).replace("PROVIDER_KEY", "VENDOR_KEY")).await;
    app.call_admin_api("PUT /secrets/VENDOR_KEY", json!({"value": "key-123"})).await.expect_success();
    app
}

async fn run_billed_job(app: &TestApp, id_header: &'static str, response_body: Value) -> (String, CostRow) {
    app.provider.respond_with(move |_| ([(id_header, "req_9")], Json(response_body.clone())));
    let id = app.run_job("p", json!({})).await;
    let mut costs = app.get_cost_rows(&id).await;
    assert_eq!((costs.len(), costs[0].request_id.as_deref(), costs[0].pricing_ref.as_str()), (1, Some("req_9"), "r1"));
    (app.get_failure_summary(&id).await, costs.remove(0))
}

fn get_tokens_and_cost(row: &CostRow) -> Value {
    json!([row.input_tokens, row.cache_read_tokens, row.cache_write_tokens, row.output_tokens, row.cost_usd])
}

#[tokio::test]
async fn anthropic_cost_is_exact_and_incomplete_response_is_billed_and_fails() {
    let app = start_provider_app("anthropic", "claude").await;
    let usage = json!({"input_tokens": 3, "cache_creation_input_tokens": 12_304, "cache_read_input_tokens": null, "output_tokens": 550});
    let build_response = |stop_reason: &str| json!({"content": [{"type": "thinking", "thinking": "…"}, {"type": "text", "text": "7"}], "stop_reason": stop_reason, "usage": usage});
    let (failure, row) = run_billed_job(&app, "request-id", build_response("end_turn")).await;
    assert_eq!((failure.as_str(), get_tokens_and_cost(&row)), ("no failure: ", json!([3, 0, 12_304, 550, "0.054399"])));
    let request = &app.provider.get_requests()[0];
    assert_eq!(
        (request.path.as_str(), request.get_header("x-api-key"), request.get_header("anthropic-version")),
        ("/v1/messages", "key-123", "2023-06-01")
    );
    let format = json!({"format": {"type": "json_schema", "schema": {"type": "integer"}}});
    assert_eq!(
        request.json,
        json!({"model": "claude", "system": "sys", "messages": [{"role": "user", "content": "hi"}], "max_tokens": 600, "output_config": format})
    );
    for stop_reason in ["max_tokens", "refusal", "pause_turn", "model_context_window_exceeded"] {
        let (failure, row) = run_billed_job(&app, "request-id", build_response(stop_reason)).await;
        assert!(
            failure.starts_with("JOB_STEP_FAILED")
                && failure.contains(stop_reason)
                && get_tokens_and_cost(&row)[4] == "0.054399",
            "{failure}"
        );
    }
}

#[tokio::test]
async fn openai_cached_tokens_are_charged_once_and_missing_usage_is_unknown() {
    let app = start_provider_app("openai", "gpt").await;
    let usage = json!({"prompt_tokens": 1000, "completion_tokens": 100, "prompt_tokens_details": {"cached_tokens": 600, "cache_write_tokens": 100}});
    let build_response = |message: Value, finish_reason: &str, usage: &Value| json!({"choices": [{"message": message, "finish_reason": finish_reason}], "usage": usage});
    let (_, row) = run_billed_job(&app, "x-request-id", build_response(json!({"content": "7"}), "stop", &usage)).await;
    assert_eq!(get_tokens_and_cost(&row), json!([300, 600, 100, 100, "0.002955"]));
    assert_eq!(app.provider.get_requests()[0].get_header("authorization"), "Bearer key-123");
    for (message, finish_reason) in [
        (json!({"content": "7"}), "length"),
        (json!({"content": "7"}), "content_filter"),
        (json!({"content": null, "refusal": "no"}), "stop"),
    ] {
        let (failure, row) = run_billed_job(&app, "x-request-id", build_response(message, finish_reason, &usage)).await;
        assert!(failure.starts_with("JOB_STEP_FAILED") && get_tokens_and_cost(&row)[4] == "0.002955", "{failure}");
    }
    let (failure, row) =
        run_billed_job(&app, "x-request-id", build_response(json!({"content": "7"}), "stop", &Value::Null)).await;
    assert_eq!(
        (failure.as_str(), json!(row.outcome), get_tokens_and_cost(&row)),
        ("no failure: ", json!("unknown"), json!([null, null, null, null, null]))
    );
    assert!(row.max_cost_usd > "0.009".parse().ok());
}

#[tokio::test]
async fn bedrock_request_is_signed_and_token_counts_are_disjoint() {
    let app = start_provider_app("bedrock", "arn:aws:bedrock:us-east-1:0:inference-profile/x").await;
    let usage = json!({"inputTokens": 10, "outputTokens": 20, "totalTokens": 999, "cacheReadInputTokens": 100});
    let build_response = |stop_reason: &str| json!({"output": {"message": {"role": "assistant", "content": [{"text": "7"}]}}, "stopReason": stop_reason, "usage": usage});
    assert_eq!(
        get_tokens_and_cost(&run_billed_job(&app, "x-amzn-requestid", build_response("end_turn")).await.1),
        json!([10, 100, 0, 20, "0.00036"])
    );
    let request = &app.provider.get_requests()[0];
    assert_eq!(request.path, "/model/arn%3Aaws%3Abedrock%3Aus-east-1%3A0%3Ainference-profile%2Fx/converse");
    assert!(request.get_header("authorization").contains("/us-east-1/bedrock/aws4_request"));
    let format = json!({"type": "json_schema", "structure": {"jsonSchema": {"name": "output", "schema": r#"{"type":"integer"}"#}}});
    let messages = json!([{"role": "user", "content": [{"text": "hi"}]}]);
    assert_eq!(
        request.json,
        json!({"system": [{"text": "sys"}], "messages": messages, "inferenceConfig": {"maxTokens": 600}, "outputConfig": {"textFormat": format}})
    );
    assert!(
        run_billed_job(&app, "x-amzn-requestid", build_response("guardrail_intervened"))
            .await
            .0
            .contains("guardrail_intervened")
    );
}

#[tokio::test]
async fn terminal_errors_are_not_retried_or_billed_and_redact_key() {
    let app = start_provider_app("openai", "gpt").await;
    for (status, header_name, error) in [
        (400, "x-other", json!({"message": "bad request from key-123"})),
        (424, "x-other", json!({})),
        (500, "x-should-retry", json!({})),
        (429, "x-other", json!({"message": "Request too large for gpt on tokens per min (TPM)"})),
    ] {
        app.provider.respond_with(move |_| {
            (StatusCode::from_u16(status).unwrap(), [(header_name, "false")], Json(json!({"error": error})))
        });
        let id = app.run_job("p", json!({})).await;
        let (failure, costs) = (app.get_failure_summary(&id).await, app.get_cost_rows(&id).await);
        assert!(failure.starts_with("JOB_STEP_FAILED") && !failure.contains("key-123"), "{failure}");
        assert_eq!((costs.len(), get_tokens_and_cost(&costs[0])), (1, json!([0, 0, 0, 0, "0"])));
    }
}

#[tokio::test]
async fn a_gzipped_response_is_used() {
    let app = TestApp::start("").await;
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    serde_json::to_writer(&mut encoder, &json!({"choices": [{"message": {"content": "Hello"}}]})).unwrap();
    let body = encoder.finish().unwrap();
    app.provider.respond_with(move |_| ([("content-encoding", "gzip")], body.clone()));
    assert_eq!(app.get_result(&app.run_job("ask", json!({"prompt": "hi"})).await).await, "Hello");
}

#[tokio::test]
async fn a_server_that_rejects_max_tokens_is_sent_max_completion_tokens() {
    let app = TestApp::start("").await;
    app.provider.respond_with(|request| match request.json["max_completion_tokens"].as_u64() {
        Some(50) if request.json["max_tokens"].is_null() => request.build_echo_response(),
        _ => (StatusCode::BAD_REQUEST, "'max_tokens' is not supported. Use 'max_completion_tokens'.").into_response(),
    });
    for expected in [json!(["error", "ok"]), json!(["ok"])] {
        assert_eq!(app.get_call_outcomes(&app.run_job("ask", json!({"prompt": "hi"})).await).await, expected);
    }
}

#[tokio::test]
async fn a_listed_model_needs_only_its_name_and_is_charged_its_context_tier() {
    let config = r#"
        [models.luna]
        provider = "openai"
        model = "gpt-6-luna"
        base_url = "PROVIDER/d?api-version=1"
        api_key_secret = "KEY"
        headers.x-gateway = { secret = "KEY", prefix = "Token " }
        [job_types.p]
        SCHEMA
        steps = [{ name = "s", model = "luna", prompt = "hi" }]
    "#;
    let app = TestApp::start(config).await;
    app.call_admin_api("PUT /secrets/KEY", json!({"value": "key-123"})).await.expect_success();
    let details = json!({"cached_tokens": 100_000, "cache_write_tokens": 100_000});
    let usage = json!({"prompt_tokens": 300_000, "prompt_tokens_details": details, "completion_tokens": 1000});
    let choice = json!({"message": {"content": "7"}, "finish_reason": "stop"});
    app.provider
        .respond_with(move |_| Json(json!({"model": "gpt-6-luna-2026-09-01", "choices": [choice], "usage": usage})));
    let id = app.run_job("p", json!({})).await;
    let (mut row, request) = (json!(app.get_cost_rows(&id).await[0]), app.provider.get_requests().remove(0));
    assert_eq!(
        json!([row["cost_usd"], row["pricing_ref"], row["response_model"], row["service_tier"]]),
        json!(["0.04775", "genai-prices-0.2.1", "gpt-6-luna-2026-09-01", "standard"])
    );
    let hash = std::mem::replace(&mut row["hash"], json!("0".repeat(64)));
    assert_eq!(json!(jobspine::Digest::of(row.to_string())), hash, "the documented hash covers the new fields");
    assert_eq!(
        (request.path.as_str(), request.get_header("api-key"), request.get_header("x-gateway")),
        ("/d/chat/completions?api-version=1", "key-123", "Token key-123")
    );
    assert_eq!(request.json["max_completion_tokens"], 1024);
}

#[tokio::test]
async fn retry_waits_for_provider_retry_after() {
    let app = TestApp::start("").await;
    app.provider.respond_with(|request| {
        if request.index == 0 {
            (StatusCode::TOO_MANY_REQUESTS, [("retry-after", "120")]).into_response()
        } else {
            request.build_echo_response()
        }
    });
    let id = app.submit_ask_job("hi").await;
    app.container.drain_queues().await;
    app.advance_and_drain("100s").await;
    assert_eq!(app.provider.get_request_count(), 1);
    app.advance_and_drain("22s").await;
    assert_eq!(app.get_call_outcomes(&id).await, json!(["error", "ok"]));
}

#[test]
fn retry_after_parses_all_formats() {
    let now: Time = "2027-01-02T10:00:00Z".parse().unwrap();
    for (name, value, millis) in [
        ("retry-after-ms", "250", Some(250)),
        ("retry-after", "1.5", Some(1500)),
        ("retry-after", "Sat, 02 Jan 2027 10:01:00 GMT", Some(60_000)),
        ("retry-after", "Sat, 02 Jan 2027 09:00:00 GMT", Some(0)),
        ("retry-after", "-1", None),
        ("retry-after", "soon", None),
    ] {
        let headers = HeaderMap::from_iter([(name.parse().unwrap(), value.parse().unwrap())]);
        assert_eq!(parse_retry_after(&headers, now), millis.map(Duration::from_millis), "{value}");
    }
}
