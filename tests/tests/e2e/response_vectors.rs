//! Runs a job against each response in `tests/vectors/responses`.

use axum::response::IntoResponse;
use http::{HeaderMap, StatusCode};
use jobspine::model::Status;
use jobspine_tests::TestApp;
use serde_json::{Value, json};

const PRICE: &str = r#"{ ref = "r", input = "3", cache_read = "0.3", cache_write = "3.75", cache_write_extended = "6", output = "15", context_tiers = [{ above_input_tokens = 100000, input = "6", cache_read = "0.6", output = "22.5" }] }"#;

/// Each case has its own model, so that no case's outage defers another.
fn build_config(api: &str, index: usize) -> String {
    let provider = match api {
        "chat" | "responses" => format!("provider = 'openai'\napi_type = '{api}'"),
        provider => format!("provider = '{provider}'"),
    };
    format!(
        "[models.m{index}]\n{provider}\nmodel = 'm{index}'\nbase_url = 'PROVIDER/{index}'\napi_key_secret = 'KEY'\nprice = {PRICE}\n\
         [job_types.t{index}]\nSCHEMA\nretry.base = '1h'\nretry.max_delay = '1h'\n\
         steps = [{{ name = 's', model = 'm{index}', prompt = 'hi', max_tokens = 1000 }}]\n"
    )
}

/// Returns what followed the first call of the job of case `index`, in the form of a case's `expected`.
async fn run_case(app: &TestApp, index: usize) -> Value {
    let id = app.submit_job(&format!("t{index}"), json!({})).await;
    app.container.drain_queues().await;
    let (attempt, row) = (app.get_job_detail(&id).await["attempts"][0].take(), app.get_cost_rows(&id).await.remove(0));
    let outages = app.stores.model_health.list_outages().await.unwrap();
    let handling = match app.get_row(&id).await.status {
        _ if outages.iter().any(|outage| outage.model == row.model) => "deferred",
        _ if attempt["retry_at"].is_string() => "retried",
        Status::Completed => "used",
        _ => "failed",
    };
    json!({
        "handling": handling, "outcome": row.outcome, "cost_usd": row.cost_usd, "error": attempt["error"],
        "text": if handling == "used" { app.get_result(&id).await } else { Value::Null },
        "tokens": [row.input_tokens, row.cache_read_tokens, row.cache_write_tokens, row.output_tokens],
        "response_model": row.response_model, "service_tier": row.service_tier,
    })
}

async fn check_file(name: &str) -> Vec<String> {
    let file: Value = serde_json::from_slice(&std::fs::read(format!("vectors/responses/{name}")).unwrap()).unwrap();
    let (api, cases) = (file["api"].as_str().unwrap(), file["cases"].as_array().unwrap().clone());
    let app = TestApp::start(&String::from_iter((0..cases.len()).map(|index| build_config(api, index)))).await;
    app.call_admin_api("PUT /secrets/KEY", json!({"value": "key-123"})).await.expect_success();
    let responses = cases.clone();
    app.provider.respond_with(move |request| {
        let case = &responses[request.path.split('/').nth(1).unwrap().parse::<usize>().unwrap()];
        let headers = case["headers"].as_object().into_iter().flatten();
        let headers = headers.map(|(name, value)| (name.parse().unwrap(), value.as_str().unwrap().parse().unwrap()));
        let status = StatusCode::from_u16(case["status"].as_u64().unwrap_or(200) as u16).unwrap();
        let body = case["body_text"].as_str().map_or_else(|| case["body"].to_string(), str::to_owned);
        (status, HeaderMap::from_iter(headers), body).into_response()
    });
    let mut differences = Vec::new();
    for (index, case) in cases.iter().enumerate() {
        let actual = run_case(&app, index).await;
        let is_expected = |(key, expected): (&String, &Value)| match key.as_str() {
            "error" => actual[key].as_str().is_some_and(|error| error.contains(expected.as_str().unwrap())),
            _ => actual[key] == *expected,
        };
        if !case["expected"].as_object().unwrap().iter().all(is_expected) || actual.to_string().contains("key-123") {
            differences.push(format!("{name}: {}\n  expected {}\n  actual {actual}", case["name"], case["expected"]));
        }
    }
    differences
}

#[tokio::test]
async fn each_response_has_its_expected_text_tokens_cost_and_outcome() {
    let files = std::fs::read_dir("vectors/responses").unwrap();
    let names = Vec::from_iter(files.map(|file| file.unwrap().file_name().into_string().unwrap()));
    let differences = futures::future::join_all(names.iter().map(|name| check_file(name))).await.concat();
    assert!(names.len() >= 11 && differences.is_empty(), "{}", differences.join("\n"));
}
