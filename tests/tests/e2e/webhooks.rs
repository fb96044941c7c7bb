use axum::{body::Body, response::IntoResponse};
use http::StatusCode;
use jobspine::{
    model::Queue,
    platform::address::{self, UrlError},
    signing::webhook,
};
use jobspine_tests::{FaultAction, TestApp, build_status_response, wait_until};
use serde_json::{Value, json};

/// Registers an endpoint at `path` on the mock receiver. Returns the endpoint's API path and its secret.
pub async fn create_endpoint(app: &TestApp, path: &str) -> (String, String) {
    let headers = json!({"X-Own": "own-secret", "Webhook-ID": "forged", "X-ULTIMATE-WEBHOOK-TOPIC": "forged"});
    let created = app
        .call_api(
            "POST /v1/endpoints",
            json!({"url": format!("{}{path}", app.receiver.url), "topics": ["*"], "headers": headers}),
        )
        .await
        .expect_success();
    (
        format!("/v1/endpoints/{}", created["endpoint_id"].as_str().unwrap()),
        created["secret"].as_str().unwrap().to_owned(),
    )
}

pub async fn publish_event(app: &TestApp, event_id: &str) {
    app.call_admin_api(
        "POST /events",
        json!({"tenant": "acme", "topic": "order.paid", "payload": {"n": "Zoë 日本"}, "event_id": event_id}),
    )
    .await
    .expect_success();
}

pub async fn publish_and_drain(app: &TestApp, event_id: &str) {
    publish_event(app, event_id).await;
    app.container.drain_queues().await;
}

/// Returns the codes in the attempt log of `endpoint`, oldest first.
pub async fn get_attempt_codes(app: &TestApp, endpoint: &str) -> Vec<String> {
    let attempts = app.get(&format!("{endpoint}/attempts?limit=200")).await.expect_success();
    attempts["data"]
        .as_array()
        .unwrap()
        .iter()
        .rev()
        .map(|attempt| attempt["code"].as_str().unwrap_or("ok").replace("X_WEBHOOK_", ""))
        .collect()
}

#[tokio::test]
async fn event_is_delivered_once_with_both_signatures_during_rotation() {
    let app = TestApp::start("").await;
    let (endpoint, old_secret) = create_endpoint(&app, "/").await;
    let new_secret =
        app.call_api(&format!("POST {endpoint}/rotate-secret"), Value::Null).await.expect_success()["secret"]
            .as_str()
            .unwrap()
            .to_owned();
    publish_and_drain(&app, "e1").await;
    publish_and_drain(&app, "e1").await;
    let [request] = &app.receiver.get_requests()[..] else {
        panic!("expected 1 delivery, got {}", app.receiver.get_request_count())
    };
    for secret in [&old_secret, &new_secret] {
        standardwebhooks::Webhook::new(secret).unwrap().verify(&request.bytes, &request.headers).unwrap();
    }
    webhook::verify(&new_secret, &request.headers, &request.bytes, app.now().seconds()).unwrap();
    assert_eq!(
        (
            request.headers.get_all("webhook-id").iter().count(),
            request.get_header("webhook-id"),
            request.get_header("x-own")
        ),
        (1, "e1", "own-secret")
    );
    app.advance_clock("24h");
    publish_and_drain(&app, "e2").await;
    let late_request = &app.receiver.get_requests()[1];
    assert!(
        webhook::verify_standard(&old_secret, &late_request.headers, &late_request.bytes, app.now().seconds()).is_err()
    );
    let stored = [app.dump_table("webhooks").await, app.dump_table("webhook_attempts").await].concat().concat();
    assert!([&old_secret, &new_secret, "own-secret"].iter().all(|secret| !stored.contains(secret)));
}

#[tokio::test]
async fn job_notification_is_signed_and_exhausts_retries_without_changing_job() {
    let app = TestApp::start("").await;
    app.receiver.respond_with(|_| build_status_response(500));
    let id = app
        .call_api(
            "POST /v1/jobs",
            json!({"job_type": "echo", "schema_version": "1", "input": 1, "webhook_url": app.receiver.url}),
        )
        .await
        .expect_job_id();
    let updated_at = app.finish_job(&id).await.updated_at;
    let (request, secret) = (&app.receiver.get_requests()[0], app.get("/v1/webhook-secret").await.expect_success());
    webhook::verify(secret["secret"].as_str().unwrap(), &request.headers, &request.bytes, app.now().seconds()).unwrap();
    assert_eq!(request.json, json!({"job_id": id, "status": "completed"}));
    for _ in 0..6 {
        app.advance_and_drain("11m").await;
    }
    assert_eq!((app.receiver.get_request_count(), app.get_row(&id).await.updated_at), (5, updated_at));
    assert_eq!(app.get_job_detail(&id).await["deliveries"][0]["state"], "exhausted");
    assert_eq!(app.stores.queues.count_dead_letters(Queue::Webhooks).await.unwrap(), 0);
}

#[tokio::test]
async fn response_status_determines_delivery_outcome() {
    let app = TestApp::start("").await;
    let redirect_url = app.provider.url.clone();
    app.receiver.respond_with(move |request| {
        ([("location", redirect_url.clone())], build_status_response(request.path[1..].parse().unwrap()))
    });
    let mut endpoints = Vec::new();
    for code in [200, 204, 408, 409, 425, 429, 500, 503, 301, 307, 400, 404, 410] {
        endpoints.push((code, create_endpoint(&app, &format!("/{code}")).await.0));
    }
    publish_and_drain(&app, "e").await;
    app.advance_and_drain("7s").await;
    for (code, endpoint) in endpoints {
        let expected: &[&str] = match code {
            200 | 204 => &["ok"],
            301 | 307 | 400 | 404 | 410 => &["DELIVERY_REJECTED"],
            _ => &["DELIVERY_FAILED"; 2],
        };
        assert_eq!(get_attempt_codes(&app, &endpoint).await, expected, "{code}");
        assert_eq!(app.get(&endpoint).await.json["status"], if code == 410 { "disabled" } else { "enabled" });
    }
    assert_eq!(app.provider.get_request_count(), 0, "redirects must not be followed");
}

#[tokio::test]
async fn retry_after_is_capped_at_longest_schedule_delay() {
    let app = TestApp::start("[webhooks]\nretry = ['5s', '5s', '1h']").await;
    app.receiver.respond_with(|request| {
        (
            StatusCode::TOO_MANY_REQUESTS,
            [("retry-after", ["600", "Fri, 01 Jan 2100 00:00:00 GMT"][request.index.min(1)])],
        )
    });
    let (endpoint, _) = create_endpoint(&app, "/").await;
    publish_and_drain(&app, "e").await;
    for (span, attempt_count) in [("9m", 1), ("62s", 2), ("59m", 2), ("62s", 3)] {
        app.advance_and_drain(span).await;
        assert_eq!(get_attempt_codes(&app, &endpoint).await, vec!["DELIVERY_THROTTLED"; attempt_count]);
    }
}

#[tokio::test]
async fn errors_before_sending_are_terminal() {
    let app = TestApp::start("[retention]\nevents = '1h'").await;
    let (path, _) = create_endpoint(&app, "/").await;
    publish_event(&app, "expired").await;
    app.advance_and_drain("2h").await;
    publish_event(&app, "corrupt").await;
    let to_attribute = |text: &str| jobspine::store::AttributeValue::S(text.into());
    let corrupting_update = app
        .stores
        .clients
        .dynamodb
        .update_item()
        .table_name("webhooks")
        .key("pk", to_attribute("event#acme#corrupt"))
        .key("sk", to_attribute("event"));
    corrupting_update
        .update_expression("SET body = :b")
        .expression_attribute_values(":b", to_attribute("{"))
        .send()
        .await
        .unwrap();
    app.advance_and_drain("1s").await;
    publish_event(&app, "guarded").await;
    let mut app = app;
    app.services.variables.insert("JOBSPINE_ALLOW_PRIVATE_WEBHOOKS".into(), "false".into());
    app.create_container().drain_queues().await;
    assert_eq!(get_attempt_codes(&app, &path).await, ["EVENT_UNKNOWN", "EVENT_INVALID", "ENDPOINT_INVALID"]);
    publish_event(&app, "orphan").await;
    app.call_api(&format!("DELETE {path}"), Value::Null).await.expect_success();
    app.advance_and_drain("1m").await;
    assert!(app.dump_table("webhook_attempts").await.concat().contains("X_WEBHOOK_ENDPOINT_UNKNOWN"));
    assert_eq!(app.receiver.get_request_count(), 0);
}

#[tokio::test]
async fn three_days_of_failures_disable_endpoint_and_missed_events_can_be_replayed() {
    let app = TestApp::start("").await;
    app.receiver.respond_with(|_| build_status_response(500));
    let ((endpoint, _), started_at) = (create_endpoint(&app, "/").await, app.now());
    publish_and_drain(&app, "first").await;
    for (attempt_count, span) in (2..).zip(["7s", "302s", "31m", "121m", "301m", "601m", "841m", "1201m", "1441m"]) {
        app.advance_and_drain(span).await;
        assert_eq!(app.receiver.get_request_count(), attempt_count);
    }
    assert!(app.now().since(started_at).as_secs() > 3 * 86_400);
    publish_and_drain(&app, "missed").await;
    assert_eq!(
        (app.receiver.get_request_count(), get_attempt_codes(&app, &endpoint).await.pop().unwrap()),
        (10, "ENDPOINT_DISABLED".into())
    );

    app.receiver.respond_with(|_| build_status_response(200));
    let replay_events = async |body: Value| {
        (app.call_api(&format!("POST {endpoint}/replay"), body).await, app.container.drain_queues().await).0
    };
    assert_eq!(replay_events(json!({"since": started_at})).await.status, 409);
    app.call_api(&format!("POST {endpoint}/enable"), Value::Null).await.expect_success();
    assert_eq!(replay_events(json!({"since": started_at})).await.json["replayed"], 2);
    assert_eq!(replay_events(json!({"since": started_at})).await.json["replayed"], 0);
    assert_eq!(replay_events(json!({"event_id": "missed"})).await.json["replayed"], 1);
    assert_eq!(app.receiver.get_request_count(), 13);
}

#[tokio::test]
async fn short_outage_keeps_endpoint_enabled_and_counts_each_failure_once() {
    let app = TestApp::start("").await;
    app.receiver.respond_with(|_| build_status_response(503));
    let (endpoint, _) = create_endpoint(&app, "/").await;
    let mut dropped_requests = std::collections::HashSet::new();
    app.container.fault_injector.set_hook(move |call| {
        match call.name.as_str() {
            "TransactWriteItems" if dropped_requests.insert(call.body.to_string()) => FaultAction::DropResponse,
            // Without the SDK's idempotency token, only the attempt id distinguishes a retry from a new failure.
            "TransactWriteItems" => FaultAction::ReplaceBody(json!({"TransactItems": call.body["TransactItems"]})),
            _ => FaultAction::Forward,
        }
    });
    app.services.clock.stop();
    for n in 0..15 {
        publish_and_drain(&app, &format!("e{n}")).await;
    }
    let get_endpoint = async || app.get(&endpoint).await.json;
    assert_eq!(
        (&get_endpoint().await["status"], &get_endpoint().await["consecutive_failures"]),
        (&json!("enabled"), &json!(15))
    );
    app.receiver.respond_with(|_| build_status_response(200));
    app.advance_and_drain("7s").await;
    assert_eq!(get_endpoint().await["consecutive_failures"], 0);
}

#[tokio::test]
async fn stale_410_does_not_disable_updated_endpoint() {
    let app = TestApp::start("").await;
    app.receiver.respond_with(|_| build_status_response(410));
    let (latch, (endpoint, _)) = (app.receiver.hold_requests(|_| true), create_endpoint(&app, "/old").await);
    publish_event(&app, "e").await;
    let sender_task = app.container.spawn_drain();
    app.receiver.wait_for_requests(1).await;
    app.call_api(&format!("PATCH {endpoint}"), json!({"url": format!("{}/new", app.receiver.url)}))
        .await
        .expect_success();
    latch.open();
    sender_task.await.unwrap();
    assert_eq!(
        (&app.get(&endpoint).await.json["status"], get_attempt_codes(&app, &endpoint).await.len()),
        (&json!("enabled"), 1)
    );
}

#[tokio::test]
async fn hanging_or_streaming_receiver_does_not_block_other_deliveries() {
    let app = TestApp::start("").await;
    app.receiver.respond_with(|request| match request.path.as_str() {
        "/drip" => Body::from_stream(futures::stream::pending::<Result<Vec<u8>, std::io::Error>>()).into_response(),
        "/flood" => {
            Body::from_stream(futures::stream::repeat_with(|| Ok::<_, std::io::Error>(vec![0; 65_536]))).into_response()
        }
        _ => build_status_response(200),
    });
    app.receiver.hold_requests(|request| request.path == "/hang");
    let (hanging_endpoint, mut other_endpoints) = (create_endpoint(&app, "/hang").await.0, Vec::new());
    for path in ["/drip", "/flood", "/fine"] {
        other_endpoints.push(create_endpoint(&app, path).await.0);
    }
    publish_event(&app, "e").await;
    let _sender_task = app.container.spawn_drain();
    for other_endpoint in &other_endpoints {
        wait_until(async || get_attempt_codes(&app, other_endpoint).await == ["ok"]).await;
    }
    app.receiver.wait_for_requests(4).await;
    app.advance_clock("15s");
    wait_until(async || get_attempt_codes(&app, &hanging_endpoint).await == ["DELIVERY_FAILED"]).await;
}

#[tokio::test]
async fn endpoint_rejects_unsafe_headers_and_is_isolated_by_tenant() {
    let app = TestApp::start("").await;
    for headers in
        [json!({"HOST": "x"}), json!({"Transfer-Encoding": "chunked"}), json!({"a": "b\r\nc: d"}), json!({"a b": "c"})]
    {
        let response = app
            .call_api("POST /v1/endpoints", json!({"url": app.receiver.url, "topics": ["*"], "headers": headers}))
            .await;
        assert_eq!(response.get_status_and_code(), (400, "GATE_STRUCTURE"));
    }
    let (endpoint, other_key) = (create_endpoint(&app, "/").await.0, app.create_tenant_key("other").await);
    for route in [
        format!("GET {endpoint}"),
        format!("DELETE {endpoint}"),
        format!("GET {endpoint}/attempts"),
        format!("POST {endpoint}/rotate-secret"),
    ] {
        assert_eq!(app.send_request(&route, &other_key, &[], "").await.status, 404);
    }
    app.submit_job_as(&other_key, "echo", json!(1)).await.expect_job_id();
    app.container.drain_queues().await;
    assert_eq!(app.receiver.get_request_count(), 0);
}

#[test]
fn url_check_rejects_all_non_public_address_forms() {
    let hosts = "127.0.0.1 127.1 2130706433 0x7f000001 0177.0.0.1 0 10.0.0.1 172.31.0.1 192.168.0.1 169.254.169.254 100.64.0.1 198.18.0.1 \
                 224.0.0.1 255.255.255.255 [::1] [::] [fe80::1] [fd00::1] [ff02::1] [::ffff:127.0.0.1] [::10.0.0.1] [64:ff9b::a00:1] \
                 [2002:7f00:1::] [2001::1] localhost LOCALHOST. a.localhost intranet a.internal ①②⑦.0.0.1";
    for host in hosts.split_whitespace() {
        assert_eq!(address::check_url(&format!("https://{host}/"), false), Err(UrlError::NotPublic), "{host}");
    }
    assert_eq!(address::check_url("http://example.com/", false), Err(UrlError::NotHttps));
    assert_eq!(address::check_url("https://a:b@example.com/", false), Err(UrlError::Credentials));
    for host in ["example.com", "172.32.0.1", "[2606:4700::1]", "[::ffff:8.8.8.8]"] {
        assert!(address::check_url(&format!("https://{host}/"), false).is_ok(), "{host}");
    }
}

#[tokio::test]
async fn resolver_rejects_non_public_address_at_connect_time() {
    let receiver = jobspine_tests::MockServer::start().await;
    let client =
        jobspine::platform::http::build_client().no_proxy().dns_resolver(address::PublicResolver).build().unwrap();
    let error = client.post(receiver.url.replace("127.0.0.1", "localhost")).send().await.unwrap_err();
    assert!(address::is_blocked_address(&error) && receiver.get_request_count() == 0);
}

#[tokio::test]
async fn success_resets_failures_counted_while_in_flight() {
    let app = TestApp::start("").await;
    app.receiver.respond_with(|request| build_status_response(if request.index == 0 { 200 } else { 503 }));
    let (latch, (endpoint, _)) =
        (app.receiver.hold_requests(|request| request.index == 0), create_endpoint(&app, "/").await);
    app.services.clock.stop();
    publish_event(&app, "slow").await;
    let sender_task = app.container.spawn_drain();
    app.receiver.wait_for_requests(1).await;
    publish_event(&app, "fails").await;
    let get_failure_count = async || app.get(&endpoint).await.json["consecutive_failures"].take();
    wait_until(async || get_failure_count().await == 1).await;
    latch.open();
    sender_task.await.unwrap();
    assert_eq!(get_failure_count().await, 0);
}

#[tokio::test]
async fn expired_event_is_delivered_again_when_republished() {
    let app = TestApp::start("[retention]\nevents = '1d'").await;
    create_endpoint(&app, "/").await;
    for (span, expected_count) in [("1s", 1), ("1h", 1), ("2d", 2), ("1h", 2)] {
        app.advance_clock(span);
        publish_and_drain(&app, "e").await;
        assert_eq!(app.receiver.get_request_count(), expected_count);
    }
}
