//! Backfills and purges.

use jobspine::{Backfill, PageRequest, Registry, Swept, store::AttributeValue};
use jobspine_tests::TestApp;
use serde_json::{Value, json};

use crate::exports::{ORDERS_CONFIG, run_export};

async fn stamp_orders(page: PageRequest) -> jobspine::Result<Swept> {
    let (items, next) = page.read_table("orders", "org").await?;
    for item in &items {
        let put = page.store.clients.dynamodb.put_item().table_name("orders").set_item(Some(item.clone()));
        put.item("stamped", AttributeValue::Bool(true)).send().await?;
    }
    Ok(Swept { rows: items.len() as u64, next })
}

async fn run_backfill(app: &TestApp, request: Value) -> Value {
    let id = app.call_admin_api("POST /backfills", request).await.expect_job_id();
    app.finish_job(&id).await;
    let mut job_detail = app.get_job_detail(&id).await;
    job_detail.get("result").cloned().unwrap_or_else(|| job_detail["failure"]["code"].take())
}

#[tokio::test]
async fn backfill_runs_once_in_allowed_environment_and_fails_on_stalled_cursor() {
    let cycle_cursor = async |page: PageRequest| {
        Ok(Swept { rows: 0, next: Some(if page.cursor.as_deref() == Some("a") { "b" } else { "a" }.into()) })
    };
    let registry = Registry::new()
        .backfill("stamp", Backfill::new(stamp_orders).only_in(&["dev"]))
        .backfill("elsewhere", Backfill::new(stamp_orders).only_in(&["staging"]))
        .backfill("cycle", Backfill::new(cycle_cursor));
    let app = TestApp::start_with("", registry, &[]).await;
    app.create_orders_table().await;
    for (org, id) in [("acme", "1"), ("acme", "2"), ("other", "3")] {
        app.put_order(org, id, &[]).await;
    }
    assert_eq!(run_backfill(&app, json!({"name": "elsewhere"})).await, "X_BACKFILL_ENVIRONMENT");
    assert_eq!(run_backfill(&app, json!({"name": "stamp", "tenant": "other"})).await["rows"], 1);
    let started_at = app.now();
    let cross_tenant_result = run_backfill(&app, json!({"name": "stamp", "batch": 1})).await;
    assert_eq!((&cross_tenant_result["rows"], &cross_tenant_result["crosses_tenants"]), (&json!(3), &json!(true)));
    assert!(app.now().since(started_at).as_millis() >= 400, "the default rate is 5 pages per second");
    assert!(app.dump_table("orders").await.iter().all(|item| item.contains("stamped")));
    assert_eq!(run_backfill(&app, json!({"name": "stamp"})).await, "X_BACKFILL_APPLIED");
    assert_eq!(run_backfill(&app, json!({"name": "stamp", "force": true})).await["rows"], 3);
    assert_eq!(run_backfill(&app, json!({"name": "cycle", "rate": 1000})).await, "X_BACKFILL_STALLED");
    assert_eq!(app.send_request("POST /admin/v1/backfills", &app.key, &[], "{}").await.status, 401);
}

#[tokio::test]
async fn retention_purges_configured_data_and_keeps_job_history() {
    let cutoffs = std::sync::Arc::new(parking_lot::Mutex::new(Vec::new()));
    let recorded_cutoffs = cutoffs.clone();
    let purge_target = move |page: PageRequest| {
        (recorded_cutoffs.lock().extend(page.until), std::future::ready(Ok(Swept { rows: 1, next: None }))).1
    };
    let retention =
        "[retention]\nexport_parts = '1d'\nrejects = '1d'\nwebhook_attempts = '1d'\ntargets = { carts = '2h' }";
    let app = TestApp::start_with(
        &format!("{ORDERS_CONFIG}{retention}"),
        Registry::new().purge_target("carts", purge_target),
        &[],
    )
    .await;
    app.create_orders_table().await;
    let endpoint = app
        .call_api("POST /v1/endpoints", json!({"url": app.receiver.url, "topics": ["job.completed"]}))
        .await
        .expect_success();
    let attempts_path = format!("/v1/endpoints/{}/attempts", endpoint["endpoint_id"].as_str().unwrap());
    let id = run_export(&app, json!({"source": "orders", "format": "csv"})).await;
    app.submit_job_as(&app.key, "nothing", json!({})).await;
    let build_part_key = format!("default/exports/acme/{id}/part-00000.csv");
    for (span, expected_count) in [("23h", 1), ("2h", 0)] {
        app.advance_and_drain(span).await;
        let lists = [app.get(&attempts_path).await.expect_success(), app.get_admin_json("/rejects").await];
        assert_eq!(lists.map(|list| list["data"].as_array().unwrap().len()), [expected_count; 2]);
        assert_eq!(app.stores.content.get_object(&build_part_key).await.unwrap().iter().count(), expected_count);
        assert_eq!(app.now().since(cutoffs.lock().pop().unwrap()).as_secs() / 600, 12);
    }
    app.apply_config(ORDERS_CONFIG).await.expect_success();
    assert_eq!(app.get(&format!("/v1/exports/{id}/parts/0")).await.get_status_and_code(), (410, "X_EXPORT_EXPIRED"));
    assert_eq!(app.get_result(&id).await["parts"], 1);
}
