use jobspine::{config::Schedule, model::JobId};
use jobspine_tests::{FaultAction, TestApp};
use serde_json::json;

fn build_hourly_schedule(name: &str, policy: &str) -> String {
    format!(
        "[schedules.{name}]\ncron = '0 * * * *'\ntz = 'UTC'\n{policy}\ntenant = 'acme'\njob_type = 'echo'\nschema_version = '1'\ninput = 1\n"
    )
}

/// Advances the clock to 00:30 UTC, then applies `config`.
async fn start_app_at_0030(config: &str) -> TestApp {
    let app = TestApp::start("").await;
    app.advance_clock(&format!("{}s", app.now().start_of_next_day().since(app.now()).as_secs() + 1800));
    app.apply_config(config).await.expect_success();
    app
}

async fn get_fired_occurrences(app: &TestApp) -> Vec<String> {
    let jobs = app.get("/v1/jobs").await.expect_success();
    let format_occurrence = |job: &serde_json::Value| {
        format!(
            "{} {}",
            job["metadata"]["schedule"].as_str().unwrap(),
            &job["metadata"]["scheduled_at"].as_str().unwrap()[11..16]
        )
    };
    let mut occurrences: Vec<String> = jobs["data"].as_array().unwrap().iter().map(format_occurrence).collect();
    occurrences.sort();
    occurrences
}

#[tokio::test]
async fn catch_up_policies_fire_each_occurrence_once_with_two_schedulers() {
    let app = start_app_at_0030(
        &[
            build_hourly_schedule("skip", ""),
            build_hourly_schedule("once", "catch_up = 'run-once'"),
            build_hourly_schedule("all", "catch_up = 'run-all'\nmax_catch_up = 3"),
        ]
        .concat(),
    )
    .await;
    app.advance_clock("4h");
    let other_container = app.create_container();
    tokio::join!(app.container.tick_scheduler(), other_container.tick_scheduler());
    app.advance_and_drain("1m").await;
    assert_eq!(get_fired_occurrences(&app).await, ["all 01:00", "all 02:00", "all 03:00", "once 01:00", "skip 04:00"]);
}

#[tokio::test]
async fn crash_before_watermark_write_neither_loses_nor_duplicates_occurrence() {
    let app = start_app_at_0030(&build_hourly_schedule("s", "")).await;
    app.advance_clock("1h");
    for call_name in ["PutItem jobs", "PutItem ops"] {
        let crashing_container = app.create_container();
        crashing_container.fault_injector.inject_once(
            move |call| call.name == call_name && call.body["Item"]["sk"]["S"] != "(sweep)",
            FaultAction::CrashBefore,
        );
        crashing_container.tick_scheduler().await;
        assert!(crashing_container.fault_injector.crashed.is_cancelled());
    }
    app.advance_and_drain("1m").await;
    assert_eq!(get_fired_occurrences(&app).await, ["s 01:00"]);
}

#[test]
fn dst_repeated_hour_fires_once_and_skipped_hour_moves_forward() {
    for (cron, after, expected) in [
        ("30 2 * * *", "2027-03-27T12:00:00Z", ["03-28T01:00", "03-29T00:30", "03-30T00:30"]),
        ("30 2 * * *", "2027-10-30T12:00:00Z", ["10-31T00:30", "11-01T01:30", "11-02T01:30"]),
        ("30 2 * * *", "2027-10-31T01:10:00Z", ["11-01T01:30", "11-02T01:30", "11-03T01:30"]),
        ("0,30 2 * * *", "2027-10-30T12:00:00Z", ["10-31T00:00", "10-31T00:30", "11-01T01:00"]),
    ] {
        let schedule = json!({"cron": cron, "tz": "Europe/Berlin", "tenant": "t", "job_type": "j", "schema_version": "1", "input": 1});
        let times =
            serde_json::from_value::<Schedule>(schedule).unwrap().list_occurrences(after.parse().unwrap()).unwrap();
        assert_eq!(
            times.take(3).map(|time| time.to_string()[5..16].to_owned()).collect::<Vec<_>>(),
            expected,
            "{cron} after {after}"
        );
    }
}

#[tokio::test]
async fn schedule_requires_iana_time_zone() {
    let app = TestApp::start("").await;
    for (zone, error) in [("", "missing field `tz`"), ("tz = 'Berlin'", "not an IANA time zone")] {
        assert!(
            app.apply_config(&build_hourly_schedule("s", "").replace("tz = 'UTC'", zone)).await.json["detail"]
                .as_str()
                .unwrap()
                .contains(error)
        );
    }
}

#[tokio::test]
async fn idempotency_key_cannot_collide_with_cron_job_id() {
    let app = start_app_at_0030(&build_hourly_schedule("h", "")).await;
    let derive_id = |namespace| JobId::derive(namespace, &"acme".parse().unwrap(), "key");
    let body = r#"{"job_type": "echo", "schema_version": "1", "input": 1}"#;
    assert_eq!(
        app.send_request("POST /v1/jobs", &app.key, &[("idempotency-key", "key")], body).await.expect_job_id(),
        derive_id("api")
    );
    assert_ne!(derive_id("api"), derive_id("cron"));
}
