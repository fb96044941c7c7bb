//! Data that the first release stored. `tests/fixtures/format-1/README.md` describes the fixture.

use std::{fs, path::Path, time::Duration};

use jobspine::{
    Bundle, Definition, Job, JobId, Registry, Result, Status,
    config::Work,
    llm::Request,
    model::{Shard, Spend, verify_chain},
    signing::{ApiKey, Ciphertext, DataKey, SigningKey, webhook},
    store::AttributeValue,
};
use jobspine_local::Services;
use jobspine_tests::TestApp;
use secrecy::ExposeSecret;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tempfile::TempDir;

const FIXTURE_DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/format-1");

fn read_fixture_file(name: &str) -> String {
    fs::read_to_string(Path::new(FIXTURE_DIRECTORY).join(name)).unwrap()
}

fn parse_value<T: DeserializeOwned>(value: &Value) -> T {
    serde_json::from_value(value.clone()).unwrap()
}

fn copy_directory(source: &Path, target: &Path) {
    fs::create_dir_all(target).unwrap();
    for entry in fs::read_dir(source).unwrap().map(Result::unwrap) {
        match entry.path().is_dir() {
            true => copy_directory(&entry.path(), &target.join(entry.file_name())),
            false => drop(fs::copy(entry.path(), target.join(entry.file_name())).unwrap()),
        }
    }
}

/// The handler that ran when the fixture was recorded.
async fn run_handler(job: Job, text: String) -> Result<(usize, String, String)> {
    let length = job.step("measure", || async { Ok(text.len()) }).await?;
    let before = job.llm("before", "small").prompt(format!("before {text}")).await?;
    job.sleep("pause", Duration::from_secs(3 * 86_400)).await?;
    Ok((length, before, job.llm("after", "small").prompt(format!("after {text}")).await?))
}

/// A copy of the data directory, with the clock at the time of recording.
pub struct Fixture {
    pub app: TestApp,
    expected: Value,
    _data_directory: TempDir,
}

impl Fixture {
    pub async fn open() -> Self {
        let expected: Value = serde_json::from_str(&read_fixture_file("expected.json")).unwrap();
        let data_directory = tempfile::tempdir().unwrap();
        copy_directory(&Path::new(FIXTURE_DIRECTORY).join("data"), data_directory.path());
        let services = Services::start(Some(data_directory.path())).await.unwrap();
        services.clock.set_time(parse_value(&expected["recorded_at"]));
        let mut app = TestApp::start_on(services, Registry::new().job("handler", run_handler), &[]).await;
        app.key = parse_value(&expected["key"]);
        Self { app, expected, _data_directory: data_directory }
    }

    pub fn get_job_id(&self, scenario: &str) -> JobId {
        parse_value(&self.expected["jobs"][scenario])
    }
}

/// Objects in `actual` may have additional fields.
fn assert_contains(actual: &Value, expected: &Value, path: &str) {
    match expected {
        Value::Object(fields) => {
            fields.iter().for_each(|(name, value)| assert_contains(&actual[name], value, &format!("{path}.{name}")));
        }
        Value::Array(items) => {
            assert_eq!(actual.as_array().map(Vec::len), Some(items.len()), "{path}");
            (0..items.len())
                .for_each(|index| assert_contains(&actual[index], &items[index], &format!("{path}[{index}]")));
        }
        _ => assert_eq!(actual, expected, "{path}"),
    }
}

#[tokio::test]
async fn every_recorded_response_is_returned_again() {
    let fixture = Fixture::open().await;
    let (app, mut expected) = (&fixture.app, fixture.expected.clone());
    // The first release showed a response that violated its schema as `done`, without an error.
    let path = format!("/admin/v1/jobs/{}", fixture.get_job_id("sleeping_after_invalid_response"));
    let attempt = &mut expected["responses"][path]["attempts"][0];
    (attempt["state"], attempt["error"]) =
        (json!("rejected"), json!("the response violates its schema: not JSON: expected ident at line 1 column 2"));
    for (path, response) in expected["responses"].as_object().unwrap() {
        let key = if path.starts_with("/admin") { &app.admin_key } else { &app.key };
        assert_contains(&app.send_request(&format!("GET {path}"), key, &[], "").await.expect_success(), response, path);
    }
    assert_eq!(json!(app.get_export_parts(&fixture.get_job_id("export")).await), expected["parts"]);
    let secret = app.stores.secrets.get_secret(jobspine::SecretName::Provider("TOKEN").into()).await.unwrap();
    assert_eq!(secret.unwrap().expose_secret(), "provider-secret");
}

#[tokio::test]
async fn idempotency_keys_and_signed_keys_still_work() {
    let fixture = Fixture::open().await;
    let (app, expected) = (&fixture.app, &fixture.expected);
    let body = expected["submission"].to_string();
    let repeated = app.send_request("POST /v1/jobs", &app.key, &[("idempotency-key", "order-17")], body.clone()).await;
    assert_eq!(repeated.expect_job_id(), fixture.get_job_id("completed"));

    let [key, secret] = ["key", "adapter_secret"].map(|name| expected["signed_key"][name].as_str().unwrap());
    let message =
        webhook::Message { event_id: "order-17", topic: "-", timestamp: app.now().seconds(), body: body.as_bytes() };
    let headers = message.headers(secret, None).unwrap();
    let headers = Vec::from_iter(headers.iter().map(|(name, value)| (name.as_str(), value.to_str().unwrap())));
    assert_eq!(app.send_request("POST /v1/jobs", key, &[], body.clone()).await.status, 401);
    assert_eq!(
        app.send_request("POST /v1/jobs", key, &headers, body).await.expect_job_id(),
        fixture.get_job_id("completed")
    );
}

#[tokio::test]
async fn the_pending_delivery_is_sent_with_its_stored_secret_and_headers() {
    let Fixture { app, expected, _data_directory } = Fixture::open().await;
    let route = format!("PATCH /v1/endpoints/{}", expected["endpoint"]["endpoint_id"].as_str().unwrap());
    app.call_api(&route, json!({"url": app.receiver.url})).await.expect_success();
    app.advance_and_drain("10s").await;
    let [request] = &app.receiver.get_requests()[..] else { panic!("expected one delivery") };
    assert_eq!((&request.json, request.get_header("x-token")), (&expected["event"]["payload"], "header-secret"));
    let secret = expected["endpoint"]["secret"].as_str().unwrap();
    assert_eq!(webhook::verify(secret, &request.headers, &request.bytes, app.now().seconds()), Ok(()));
}

#[tokio::test]
async fn unfinished_jobs_complete_without_paying_for_a_stored_response() {
    let fixture = Fixture::open().await;
    let app = &fixture.app;
    app.advance_and_drain("62s").await;
    // A claim before the wake time, as after a crash, must not end a format-1 sleep.
    let sleeping = fixture.get_job_id("sleeping");
    app.set_attribute("jobs", [("job_id", sleeping.as_str())], "due_key", AttributeValue::S(app.now().to_string()))
        .await;
    app.advance_and_drain("2s").await;
    let row = app.get_row(&sleeping).await;
    assert_eq!((row.status, row.progress.epoch), (Status::Running, 2));

    for (scenario, new_prompts) in [
        ("with_envelope", vec![]),
        ("without_cost_row", vec!["merge 2"]),
        ("mid_call", vec!["b", "merge 2"]),
        ("queued", vec!["a", "b", "merge 2"]),
        ("retrying", vec!["unavailable", "merge 2"]),
        ("sleeping", vec!["merge 2"]),
    ] {
        let id = fixture.get_job_id(scenario);
        assert_eq!(app.finish_job(&id).await.status, Status::Completed, "{scenario}");
        assert_eq!(app.get_result(&id).await["merge"], format!("{id} merge 2").to_uppercase(), "{scenario}");
        let requests = app.provider.get_requests();
        let prompts = requests.iter().filter_map(|request| request.get_prompt().strip_prefix(&format!("{id} ")));
        assert_eq!(Vec::from_iter(prompts), new_prompts, "{scenario}");
    }
    for (scenario, result) in
        [("sleeping_handler", json!([4, "BEFORE TEXT", "AFTER TEXT"])), ("sleeping_after_invalid_response", json!(7))]
    {
        app.finish_job(&fixture.get_job_id(scenario)).await;
        assert_eq!(app.get_result(&fixture.get_job_id(scenario)).await, result);
    }
    assert_eq!(app.provider.get_request_count(), 9 + 1);
    assert_eq!(app.get_call_outcomes(&fixture.get_job_id("mid_call")).await, json!(["ok", "unknown", "ok", "ok"]));

    let [export, resumed_export] = ["export", "export_in_progress"].map(|scenario| fixture.get_job_id(scenario));
    app.finish_job(&resumed_export).await;
    assert_eq!(app.get_export_parts(&resumed_export).await, app.get_export_parts(&export).await);

    let mut cost_rows = Vec::new();
    for id in fixture.expected["jobs"].as_object().unwrap().values().map(parse_value::<JobId>) {
        let (rows, detail) = (app.get_cost_rows(&id).await, app.get_job_detail(&id).await);
        assert_eq!(verify_chain(&rows, Some(&parse_value(&detail["ledger_head"]))), Ok(0));
        cost_rows.extend(rows);
    }
    let total = app.get_admin_json("/usage?since=2000-01-01").await["total"].take();
    assert_eq!(parse_value::<Spend>(&total), Spend::of(&cost_rows));
    assert_eq!((&total["jobs"], &total["units"]), (&json!(14), &json!(5 + 6 * 2)));
}

#[test]
fn hashes_ids_and_encrypted_values_match_the_golden_values() {
    let golden: Value = serde_json::from_str(&read_fixture_file("golden.json")).unwrap();
    let get_list = |name: &str| golden[name].as_array().unwrap();
    let compiled = Bundle::new(read_fixture_file("golden.toml")).compile().unwrap();
    let definitions = [compiled.definitions.clone(), Work::BUILTIN.map(Definition::builtin).into()].concat();
    let actual = definitions.iter().map(|it| json!({"name": it.name, "sha256": it.sha256(), "json": it.to_json()}));
    assert_eq!(&Vec::from_iter(actual), get_list("definitions"));
    for (definition, stored) in definitions.iter().zip(get_list("definitions")) {
        assert_eq!(&serde_json::from_str::<Definition>(stored["json"].as_str().unwrap()).unwrap(), definition);
    }

    for expected in get_list("requests") {
        let model = &compiled.definitions[0].models[expected["model"].as_str().unwrap()];
        let request: Request = serde_json::from_str(expected["request"].as_str().unwrap()).unwrap();
        assert_eq!(
            json!([request.compute_sha256(model), request.compute_max_cost(model), model.health_key()]),
            json!([expected["sha256"], expected["max_cost_usd"], expected["health_key"]])
        );
    }
    for expected in get_list("job_ids") {
        let id = JobId::derive(expected["namespace"].as_str().unwrap(), &"acme".parse().unwrap(), "key é");
        assert_eq!(json!([id, Shard::of(id.as_str()).key("")]), json!([expected["job_id"], expected["shard"]]));
    }

    let (secret, ciphertext) = ("golden secret".into(), parse_value::<Ciphertext>(&golden["encrypted"]));
    assert_eq!(DataKey::from_secret(&secret).decrypt::<Value>("acme", &ciphertext).unwrap(), json!({"x-token": "é"}));
    assert_eq!(json!(SigningKey::from_secret(&secret).public), golden["public_key"]);
    let key = ApiKey::parse(golden["api_key"]["key"].as_str().unwrap()).unwrap();
    assert_eq!(json!([key.id, key.hash()]), json!([golden["api_key"]["key_id"], golden["api_key"]["sha256"]]));
}
