//! Receivers that are slow, rate-limited or in the middle of a secret's rotation.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use axum::response::IntoResponse;
use http::StatusCode;
use jobspine::model::{EventId, JobId};
use jobspine_tests::{TestApp, build_status_response};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::webhooks::{create_endpoint, get_attempt_codes, publish_and_drain, publish_event};

async fn submit_with_webhook(app: &TestApp) -> JobId {
    let body = json!({"job_type": "echo", "schema_version": "1", "input": 1, "webhook_url": app.receiver.url});
    app.call_api("POST /v1/jobs", body).await.expect_job_id()
}

#[tokio::test]
async fn short_retry_after_does_not_shorten_the_retry_period() {
    for status in [StatusCode::TOO_MANY_REQUESTS, StatusCode::SERVICE_UNAVAILABLE] {
        let app = TestApp::start("").await;
        app.receiver.respond_with(move |_| (status, [("retry-after", "1")]));
        create_endpoint(&app, "/").await;
        let job_id = submit_with_webhook(&app).await;
        for _ in 0..15 {
            app.advance_and_drain("4s").await;
        }
        app.receiver.respond_with(|_| build_status_response(200));
        app.advance_and_drain("30s").await;
        let deliveries = app.get_job_detail(&job_id).await["deliveries"].take();
        assert_eq!((&deliveries[0]["state"], &deliveries[1]["state"]), (&json!("delivered"), &json!("delivered")));
    }
}

#[tokio::test]
async fn all_of_300_events_reach_a_receiver_that_accepts_10_per_second() {
    let app = TestApp::start("").await;
    let (clock, accepted) = (app.stores.clock.clone(), Arc::new(Mutex::new(HashMap::<i64, Vec<String>>::new())));
    let accepted_by_second = accepted.clone();
    app.receiver.respond_with(move |request| {
        let mut accepted = accepted_by_second.lock();
        let ids = accepted.entry(clock.now().seconds()).or_default();
        if ids.len() >= 10 {
            return (StatusCode::TOO_MANY_REQUESTS, [("retry-after", "1")]).into_response();
        }
        ids.push(request.get_header("webhook-id").to_owned());
        build_status_response(200)
    });
    // A `webhook_url` has the shorter retry schedule.
    let mut expected = HashSet::new();
    for _ in 0..300 {
        expected.insert(EventId::of_job(&submit_with_webhook(&app).await).to_string());
    }
    let count_accepted = || accepted.lock().values().map(Vec::len).sum::<usize>();
    let sender_task = app.container.spawn_drain();
    // Each second passes as soon as the receiver has rejected a request in it.
    let mut seen_rejection_count = 0;
    while count_accepted() < 300 {
        let has_progress = async || {
            let rejection_count = app.receiver.get_request_count().saturating_sub(count_accepted());
            rejection_count > seen_rejection_count || sender_task.is_finished()
        };
        jobspine_tests::wait_until(has_progress).await;
        seen_rejection_count = app.receiver.get_request_count().saturating_sub(count_accepted());
        app.advance_clock("1s");
        if sender_task.is_finished() {
            app.advance_and_drain("0s").await;
            let pending = app.stores.deliveries.list_overdue(jobspine::Time::MAX, 1).await.unwrap();
            assert!(!pending.is_empty() || count_accepted() >= 300, "only {} events arrived", count_accepted());
        }
    }
    assert_eq!(HashSet::from_iter(accepted.lock().values().flatten().cloned()), expected);
}

#[tokio::test]
async fn signature_errors_are_retried_only_during_a_rotation() {
    let app = TestApp::start("").await;
    let mut endpoints = Vec::new();
    for status in [400, 401, 403, 404] {
        let (endpoint, _) = create_endpoint(&app, &format!("/{status}")).await;
        app.call_api(&format!("POST {endpoint}/rotate-secret"), Value::Null).await.expect_success();
        endpoints.push((status, endpoint));
    }
    app.receiver.respond_with(|request| build_status_response(request.path[1..].parse().unwrap()));
    publish_and_drain(&app, "during").await;
    app.advance_and_drain("25h").await;
    for (status, endpoint) in endpoints {
        let expected = ["DELIVERY_FAILED", "DELIVERY_REJECTED"];
        assert_eq!(get_attempt_codes(&app, &endpoint).await, expected[usize::from(status == 404)..], "{status}");
    }
}

#[tokio::test]
async fn notification_is_retried_if_the_secret_is_rotated_while_it_is_in_flight() {
    let app = TestApp::start("").await;
    app.receiver.respond_with(|request| build_status_response(if request.index == 0 { 401 } else { 200 }));
    let (latch, job_id) = (app.receiver.hold_requests(|_| true), submit_with_webhook(&app).await);
    let sender_task = app.container.spawn_drain();
    app.receiver.wait_for_requests(1).await;
    app.call_api("POST /v1/webhook-secret/rotate", Value::Null).await.expect_success();
    latch.open();
    sender_task.await.unwrap();
    app.advance_and_drain("6s").await;
    assert_eq!(app.get_job_detail(&job_id).await["deliveries"][0]["state"], "delivered");
}

#[tokio::test]
async fn deliveries_to_a_slow_receiver_wait_for_a_slot_instead_of_being_deferred() {
    let app = TestApp::start("").await;
    let (latch, _) = (app.receiver.hold_requests(|_| true), create_endpoint(&app, "/").await);
    for index in 0..100 {
        publish_event(&app, &format!("e{index}")).await;
    }
    let sender_task = app.container.spawn_drain();
    app.receiver.wait_for_requests(4).await;
    for _ in 0..3 {
        app.advance_clock("1s");
        app.get("/v1/endpoints").await.expect_success();
    }
    latch.open();
    sender_task.await.unwrap();
    assert_eq!(app.receiver.get_request_count(), 100);
}
