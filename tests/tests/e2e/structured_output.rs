use jobspine::{Job, ReasoningEffort, Registry};
use jobspine_tests::{TestApp, build_completion_response};
use serde_json::{Value, json};

const ANSWER_SCHEMA: &str = r#"{ type = "object", required = ["reasoning", "answer"], properties = { reasoning.type = "string", answer = { type = "integer", maximum = 9 } } }"#;

async fn start_app(schema: &str, job_keys: &str) -> TestApp {
    let step =
        format!("{{ name = 's', model = 'mock', system = '{{{{ \"\" }}}}', prompt = 'p', output_schema = {schema} }}");
    TestApp::start(&format!("[job_types.t]\nSCHEMA\n{job_keys}\nsteps = [{step}]")).await
}

#[tokio::test]
async fn json_in_a_fence_after_reasoning_or_with_a_raw_newline_takes_one_call() {
    let app = start_app(ANSWER_SCHEMA, "").await;
    for text in [
        "```json\n{\"reasoning\": \"a\\nb\", \"answer\": 1}\n```",
        "<think>{\"reasoning\": \"draft\", \"answer\": 2}</think>\n{\"reasoning\": \"a\\nb\", \"answer\": 1}",
        "{\"reasoning\": \"a\nb\", \"answer\": 1}",
    ] {
        app.provider.respond_with(move |_| build_completion_response(text));
        let id = app.run_job("t", json!({})).await;
        assert_eq!(app.get_result(&id).await, json!({"reasoning": "a\nb", "answer": 1}));
        assert_eq!(app.get_call_outcomes(&id).await, json!(["ok"]));
        assert_eq!(app.get_job_detail(&id).await["attempts"][0]["raw_output"], text);
    }
    let request = &app.provider.get_requests()[0].json;
    let properties = request["response_format"]["json_schema"]["schema"]["properties"].as_object().unwrap();
    assert_eq!(Vec::from_iter(properties.keys()), ["reasoning", "answer"]);
    assert_eq!(request["messages"], json!([{"role": "user", "content": "p"}]), "an empty `system` is omitted");
}

#[tokio::test]
async fn a_violation_is_shown_to_the_model_also_after_a_crash() {
    let app = start_app(ANSWER_SCHEMA, "").await;
    let rejected = r#"{"reasoning": "r", "answer": 10}"#;
    app.provider.respond_with(move |request| {
        build_completion_response(if request.index == 0 { rejected } else { r#"{"reasoning": "r", "answer": 9}"# })
    });
    let latch = app.provider.hold_requests(|request| request.index == 1);
    let (id, crashing) = (app.submit_job("t", json!({})).await, app.create_container());
    tokio::select! {
        () = crashing.drain_queues() => panic!("the repair call should be held"),
        () = app.provider.wait_for_requests(2) => latch.open(),
    }
    app.finish_job(&id).await;
    assert_eq!(app.get_result(&id).await["answer"], 9);
    let (requests, attempts) = (app.provider.get_requests(), app.get_job_detail(&id).await["attempts"].take());
    let messages = &requests[2].json["messages"];
    assert_eq!(
        (messages, &messages[1]),
        (&requests[1].json["messages"], &json!({"role": "assistant", "content": rejected}))
    );
    assert!(requests[2].get_prompt().contains("greater than the maximum of 9 at `/answer`"), "{messages}");
    assert_eq!(
        json!([
            attempts[2]["prompt"],
            attempts[2]["repair_of"],
            attempts[2]["repair_prompt"],
            attempts[2]["input_changed"]
        ]),
        json!(["p", 1, requests[2].get_prompt(), false])
    );
}

#[tokio::test]
async fn rejected_responses_are_limited_whatever_attempts_is() {
    for (attempts, expected_call_count) in [(1000, 4), (2, 2)] {
        let app = start_app(ANSWER_SCHEMA, &format!("retry.attempts = {attempts}")).await;
        let failure = app.get_failure_summary(&app.run_job("t", json!({})).await).await;
        assert!(failure.starts_with("JOB_STEP_RETRY_EXHAUSTED") && failure.contains("not JSON"), "{failure}");
        assert_eq!(app.provider.get_request_count(), expected_call_count);
    }
}

#[tokio::test]
async fn a_second_empty_response_is_accepted() {
    let app = TestApp::start("").await;
    app.provider.respond_with(|_| build_completion_response(""));
    let id = app.run_job("ask", json!({"prompt": "p"})).await;
    assert_eq!((app.get_result(&id).await, app.get_call_outcomes(&id).await), (json!(""), json!(["ok", "ok"])));
}

#[derive(Debug, serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
#[serde(tag = "kind")]
enum Finding {
    Risk(Risk),
    Clear,
}

#[derive(Debug, serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
struct Risk {
    score: u8,
    #[serde(default)]
    tags: Vec<String>,
}

#[tokio::test]
async fn rust_types_use_the_schema_mode_or_else_the_prompt() {
    let registry = Registry::new().job("h", async |job: Job, _: Value| {
        let findings: Vec<Finding> = job.llm("list", "mock").reasoning_effort(ReasoningEffort::Low).json().await?;
        let pair: (String, u8) = job.llm("pair", "mock").system("Be brief.").json().await?;
        Ok(json!([findings, pair]))
    });
    let app = TestApp::start_with("[job_types.t]\nSCHEMA\nhandler = 'h'", registry, &[]).await;
    let responses = [r#"{"value": [{"kind": "Risk", "score": 1, "tags": null}, {"kind": "Clear"}]}"#, r#"["a", 2]"#];
    app.provider.respond_with(move |request| build_completion_response(responses[request.index]));
    let result = app.get_result(&app.run_job("t", json!({})).await).await;
    assert_eq!(result, json!([[{"kind": "Risk", "score": 1, "tags": []}, {"kind": "Clear"}], ["a", 2]]));
    let [list, pair] = [0, 1].map(|index| app.provider.get_requests()[index].json.clone());
    assert_eq!(
        json!([list["response_format"]["json_schema"]["strict"], list["reasoning_effort"]]),
        json!([true, "low"])
    );
    let system = pair["messages"][0]["content"].as_str().unwrap();
    assert!(pair["response_format"].is_null() && system.starts_with("Be brief.") && system.contains("prefixItems"));
}
