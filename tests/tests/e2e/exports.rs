use jobspine::{
    ExportSource, PageRequest, Record, Registry, Rows,
    model::{Digest, JobId},
    store::AttributeValue::{self, Bool, L, M, N, S},
    submission::exports::Format,
};
use jobspine_export::encode::Encoder;
use jobspine_tests::{FaultAction, Latch, TestApp};
use serde_json::{Value, json};

pub const ORDERS_CONFIG: &str = "[export_sources.orders]\ntable = 'orders'\ntenant_key = 'org'\ntime_key = 'at'\ncolumns = ['id', 'total', 'note']\n";

fn encode_records(
    format: Format,
    columns: &[String],
    records: &[Record],
    has_header: bool,
) -> jobspine::Result<String> {
    let mut encoder = Encoder::new(format, columns);
    records.iter().try_for_each(|record| encoder.record(record, columns))?;
    Ok(String::from_utf8(
        [if has_header { Encoder::header(format, columns) } else { Vec::new() }, encoder.bytes].concat(),
    )
    .unwrap())
}

pub async fn start_orders_app(config: &str, row_count: usize) -> TestApp {
    let app = TestApp::start(&format!("{ORDERS_CONFIG}{config}")).await;
    app.create_orders_table().await;
    for id in 0..row_count {
        app.put_order("acme", &format!("{id:03}"), &[("at", N(id.to_string()))]).await;
    }
    app.put_order("other", "theirs", &[]).await;
    app
}

pub async fn run_export(app: &TestApp, request: Value) -> JobId {
    let id = app.call_api("POST /v1/exports", request).await.expect_job_id();
    app.finish_job(&id).await;
    id
}

#[test]
fn encoder_output_matches_test_vectors() {
    for case in serde_json::from_str::<Vec<Value>>(include_str!("../../vectors/exports.json")).unwrap() {
        let (columns, records): (Vec<String>, Vec<Record>) =
            serde_json::from_value(json!([case["columns"], case["records"]])).unwrap();
        for (format, name) in [(Format::Csv, "csv"), (Format::Ndjson, "ndjson")] {
            match encode_records(format, &columns, &records, case["header"] == true) {
                Ok(text) => assert_eq!(text, case[name], "{}", case["name"]),
                Err(error) => {
                    assert!(error.to_string().contains(&format!("`{}`", case["error"]["column"].as_str().unwrap())))
                }
            }
        }
    }
}

#[test]
fn random_tables_round_trip_through_independent_parsers() {
    let mut rng = fastrand::Rng::with_seed(7);
    for _ in 0..300 {
        let columns: Vec<String> = (0..rng.usize(1..5)).map(|n| format!("c{n}")).collect();
        let generate_cell = |rng: &mut fastrand::Rng| match rng.u8(..6) {
            0 => Value::Null,
            1 => rng.bool().into(),
            2 => rng.i64(..).into(),
            3 => (rng.f64() * 1e6 - 5e5).into(),
            _ => (0..rng.usize(..6))
                .map(|_| rng.choice("a,\"\n\r\t=+-@'\\ é日😀\0\u{85}\u{2028}".chars().collect::<Vec<_>>()).unwrap())
                .collect::<String>()
                .into(),
        };
        let records: Vec<Record> = (0..rng.usize(..8))
            .map(|_| columns.iter().map(|name| (name.clone(), generate_cell(&mut rng))).collect())
            .collect();
        let ndjson = encode_records(Format::Ndjson, &columns, &records, true).unwrap();
        assert_eq!(
            ndjson
                .split_terminator(['\n', '\u{85}', '\u{2028}'])
                .map(|line| serde_json::from_str(line).unwrap())
                .collect::<Vec<Record>>(),
            records
        );
        let format_expected_cell = |value: &Value| match value {
            Value::Null => String::new(),
            Value::String(text) if text.starts_with(['=', '+', '-', '@', '\t', '\r']) => format!("'{text}"),
            Value::String(text) => text.clone(),
            other => other.to_string(),
        };
        let csv = encode_records(Format::Csv, &columns, &records, true).unwrap();
        let parsed_rows: Vec<Vec<String>> =
            csv::Reader::from_reader(csv.as_bytes()).deserialize().map(Result::unwrap).collect();
        assert_eq!(
            parsed_rows,
            records
                .iter()
                .map(|record| record.values().map(format_expected_cell).collect::<Vec<_>>())
                .collect::<Vec<_>>()
        );
    }
}

#[tokio::test]
async fn table_export_has_one_tenants_declared_columns_and_matches_manifest() {
    let app = start_orders_app("", 4).await;
    let nested =
        M([("z".into(), L(vec![Bool(true), N("1.5".into())])), ("a".into(), AttributeValue::Null(true))].into());
    app.put_order(
        "acme",
        "big",
        &[
            ("total", N("12345678901234567890123456789012345678".into())),
            ("note", nested),
            ("secret", S("x".into())),
            ("at", N("9".into())),
        ],
    )
    .await;
    let id = run_export(&app, json!({"source": "orders", "format": "csv", "batch": 2})).await;
    let last_part = "big,12345678901234567890123456789012345678,\"{\"\"a\"\":null,\"\"z\"\":[true,1.5]}\"\n";
    let (parts, manifest) = (app.get_export_parts(&id).await, app.get_result(&id).await);
    assert_eq!(parts, ["id,total,note\n000,,\n001,,\n", "002,,\n003,,\n", last_part]);
    assert_eq!(
        json!([manifest["rows"], manifest["bytes"], manifest["sha256"]]),
        json!([5, parts.concat().len(), Digest::of(parts.concat())])
    );
    assert_eq!(
        app.send_request(&format!("GET /v1/exports/{id}/parts/0"), &app.create_tenant_key("other").await, &[], "")
            .await
            .status,
        404
    );
    assert_eq!(app.get(&format!("/v1/exports/{id}/parts/3")).await.status, 404);

    let window_request = json!({"source": "orders", "format": "csv", "batch": 1, "header": "every", "columns": ["note", "id"], "since": "1970-01-01T00:00:01Z", "until": "1970-01-01T00:00:03Z"});
    assert_eq!(
        app.get_export_parts(&run_export(&app, window_request).await).await,
        ["id,note\n001,\n", "id,note\n002,\n"]
    );
    assert_eq!(
        app.get_export_parts(
            &run_export(&app, json!({"source": "webhook_attempts", "format": "csv", "columns": ["code"]})).await
        )
        .await,
        ["code\n"]
    );
}

#[tokio::test]
async fn page_spans_one_megabyte_reads_and_oversized_page_is_terminal() {
    let app = start_orders_app("max_part_bytes = 1500000", 0).await;
    for id in 0..6 {
        app.put_order("acme", &id.to_string(), &[("note", S("x".repeat(350_000)))]).await;
    }
    let id = run_export(&app, json!({"source": "orders", "format": "ndjson", "batch": 4})).await;
    assert_eq!(app.get_export_parts(&id).await.iter().map(|part| part.lines().count()).collect::<Vec<_>>(), [4, 2]);
    let id = run_export(&app, json!({"source": "orders", "format": "ndjson", "batch": 5})).await;
    let failure = app.get(&format!("/v1/jobs/{id}")).await.json["failure"].take();
    assert!(
        failure["code"] == "X_EXPORT_PART_TOO_LARGE" && failure["detail"].as_str().unwrap().contains("`batch` below 5")
    );
}

#[tokio::test]
async fn parts_are_written_and_checkpointed_with_bounded_read_ahead() {
    let app = start_orders_app("", 79).await;
    run_export(&app, json!({"source": "orders", "format": "csv", "batch": 2})).await;
    let (mut pages_read, mut writes) = (0, String::new());
    for call in app.container.fault_injector.take_calls() {
        match call.name.as_str() {
            "Query orders" => pages_read += call.body["Limit"].as_u64().unwrap() as usize / 2,
            "PUT exports" => writes.push(if call.path.contains("manifest") { 'M' } else { 'P' }),
            "PutItem steps" if call.body["Item"]["sk"]["S"] == "#checkpoint" => writes.push('C'),
            _ => {}
        }
        // The read-ahead limit is two queries of four pages each.
        assert!(pages_read <= writes.matches('P').count() + 8, "{pages_read} pages read after {writes}");
    }
    assert_eq!(writes, format!("{}M", "PC".repeat(40)));
}

#[tokio::test]
async fn stored_part_and_cursor_are_reused_after_table_changes() {
    for is_paused in [false, true] {
        let app = start_orders_app("", 6).await;
        let id = app
            .call_api("POST /v1/exports", json!({"source": "orders", "format": "csv", "batch": 2, "columns": ["id"]}))
            .await
            .expect_job_id();
        let (stale_container, latch) = (app.create_container(), Latch::default());
        stale_container.fault_injector.inject_once(
            |call| call.path.contains("part-00001"),
            if is_paused { FaultAction::Pause(latch.clone()) } else { FaultAction::CrashAfter },
        );
        let worker_task = stale_container.spawn_drain();
        jobspine_tests::wait_until(async || {
            stale_container.fault_injector.paused.is_cancelled()
                || stale_container.fault_injector.crashed.is_cancelled()
        })
        .await;
        app.put_order("acme", "002-new", &[]).await;
        app.finish_job(&id).await;
        latch.open();
        worker_task.await.unwrap();
        let file = app.get_export_parts(&id).await.concat();
        assert_eq!(file.replace("002-new\n", ""), "id\n000\n001\n002\n003\n004\n005\n");
        assert_eq!(app.get_result(&id).await["sha256"], Digest::of(file).as_str());
        let build_part_key = format!("default/exports/acme/{id}/part-00000.csv");
        let sealed_metadata = jobspine::signing::Ciphertext(
            app.stores.content.get_object(&build_part_key).await.unwrap().unwrap().metadata.unwrap(),
        );
        let metadata: Value =
            app.stores.secrets.get_data_key().await.unwrap().decrypt(&build_part_key, &sealed_metadata).unwrap();
        assert!(metadata["cursor"].as_str().unwrap().contains("acme") && !sealed_metadata.0.contains("acme"));
    }
}

#[tokio::test]
async fn export_resumes_from_any_page_when_key_is_not_exported() {
    for part in 1..7 {
        let app = start_orders_app("", 0).await;
        for id in 0..15 {
            let at = if id % 5 == 4 { "0" } else { "9" };
            app.put_order("acme", &format!("{id:02}"), &[("at", N(at.into())), ("total", N(id.to_string()))]).await;
        }
        let request = json!({"source": "orders", "format": "csv", "batch": 2, "columns": ["total"], "since": "1970-01-01T00:00:01Z"});
        let (id, crashing_container) =
            (app.call_api("POST /v1/exports", request).await.expect_job_id(), app.create_container());
        crashing_container
            .fault_injector
            .inject_once(move |call| call.path.contains(&format!("part-{:05}", part - 1)), FaultAction::CrashAfter);
        crashing_container.spawn_drain().await.unwrap();
        assert!(crashing_container.fault_injector.crashed.is_cancelled());
        app.finish_job(&id).await;
        assert_eq!(
            app.get_export_parts(&id).await,
            ["total\n0\n1\n", "2\n3\n", "5\n6\n", "7\n8\n", "10\n11\n", "12\n13\n"]
        );
    }
}

#[tokio::test]
async fn rate_limited_export_spans_multiple_invocations() {
    let app = start_orders_app("", 20).await;
    let id = run_export(&app, json!({"source": "orders", "format": "ndjson", "batch": 1, "rate": 0.1})).await;
    let row = app.get_row(&id).await;
    assert!(row.progress.epoch >= 20 && row.updated_at.since(row.created_at).as_secs() >= 190);
    assert_eq!(app.get_result(&id).await["rows"], 20);
}

#[tokio::test]
async fn rust_source_may_return_empty_pages_and_invalid_row_error_omits_data() {
    struct SparseSource;
    impl ExportSource for SparseSource {
        async fn read(&self, page: PageRequest) -> jobspine::Result<Rows> {
            let n: u32 = page.cursor.map_or(0, |cursor| cursor.parse().unwrap());
            let record = if n == 200 && page.since.is_some() { json!({"n": ["PRIVATE"]}) } else { json!({"n": n}) };
            let records = serde_json::from_value(if n.is_multiple_of(100) { json!([record]) } else { json!([]) })?;
            Ok(Rows { records, next: (n < 250).then(|| (n + 1).to_string()) })
        }
    }
    let app = TestApp::start_with(
        "[export_sources.sparse]\nhandler = 'sparse'\ncolumns = ['n']",
        Registry::new().source("sparse", SparseSource),
        &[],
    )
    .await;
    assert_eq!(
        app.get_export_parts(&run_export(&app, json!({"source": "sparse", "format": "csv"})).await).await.concat(),
        "n\n0\n100\n200\n"
    );
    let id = run_export(&app, json!({"source": "sparse", "format": "csv", "since": "2020-01-01"})).await;
    assert_eq!(
        app.get(&format!("/v1/jobs/{id}")).await.json["failure"],
        json!({"code": "X_EXPORT_ROW_INVALID", "step": "page 3", "detail": "the column `n` holds a list or a map"})
    );
    assert_eq!(app.get(&format!("/v1/exports/{id}/parts/0")).await.status, 404);
}

#[tokio::test]
async fn export_reads_one_tenant_and_admin_exports_are_hidden_from_tenants() {
    let config = "[export_sources.all]\ntable = 'orders'\nno_tenant = true\ncolumns = ['id']\n[job_types.fan]\nSCHEMA\nsteps = [{ name = 'e', for_each = 'range(3)', model = 'mock', prompt = 'x' }]";
    let app = start_orders_app(config, 1).await;
    for _ in 0..3 {
        app.run_job("fan", json!({})).await;
    }
    app.submit_job_as(&app.create_tenant_key("other").await, "fan", json!({})).await.expect_job_id();
    app.services.clock.stop();
    app.submit_job_as(&app.key, "nothing", json!({})).await;
    for request in [
        json!({"source": "ledger"}),
        json!({"source": "rejects"}),
        json!({"source": "all"}),
        json!({"source": "jobs", "tenant": "other"}),
        json!({"source": "jobs", "columns": ["key_id"]}),
    ] {
        let mut request = request;
        request["format"] = "csv".into();
        assert_eq!(app.call_api("POST /v1/exports", request).await.get_status_and_code(), (400, "GATE_STRUCTURE"));
    }
    assert_eq!(
        app.call_admin_api("POST /exports", json!({"source": "ledger", "format": "csv"})).await.json["pointer"],
        "/tenant"
    );
    for (source, tenant, row_count, part_count) in [
        ("ledger", Some("acme"), 9, 5),
        ("jobs", Some("acme"), 3, 2),
        ("rejects", Some("other"), 0, 1),
        ("rejects", Some("acme"), 4, 2),
        ("all", None, 2, 1),
    ] {
        let id = app
            .call_admin_api("POST /exports", json!({"source": source, "format": "csv", "tenant": tenant, "batch": 2}))
            .await
            .expect_job_id();
        app.finish_job(&id).await;
        let manifest = app.get_job_detail(&id).await["result"].take();
        assert_eq!(json!([manifest["rows"], manifest["parts"]]), json!([row_count, part_count]), "{source}");
        assert_eq!(
            (
                app.get(&format!("/v1/jobs/{id}")).await.status,
                app.get(&format!("/v1/exports/{id}/parts/0")).await.status
            ),
            (404, 404)
        );
    }
}

#[tokio::test]
async fn export_is_limited_to_99_999_parts() {
    for (row_count, expected_code) in [(1, Value::Null), (2, json!("X_EXPORT_TOO_MANY_PARTS"))] {
        let app = start_orders_app("", row_count).await;
        let id = app
            .call_api("POST /v1/exports", json!({"source": "orders", "format": "csv", "batch": 1}))
            .await
            .expect_job_id();
        let checkpoint_state =
            json!({"mark": {"is_done": false, "totals": {"parts": 99_998, "rows": 99_998, "bytes": 0}}});
        let mark = app.stores.secrets.get_data_key().await.unwrap().encrypt(id.as_str(), &checkpoint_state);
        app.stores
            .journal
            .advance_checkpoint(&id, &jobspine::store::Checkpoint { page_count: 99_998, state: mark })
            .await
            .unwrap();
        app.finish_job(&id).await;
        assert_eq!(app.get(&format!("/v1/jobs/{id}")).await.json["failure"]["code"], expected_code);
    }
}

#[tokio::test]
async fn export_from_an_index_fails_if_a_column_is_not_projected() {
    use aws_sdk_dynamodb::types::{
        AttributeDefinition, BillingMode, GlobalSecondaryIndex, KeySchemaElement, KeyType, Projection, ProjectionType,
    };

    let source = "table = 'invoices'\nindex = 'by_org'\ntenant_key = 'org'\ncolumns = ['id', 'total', 'note']";
    let app = TestApp::start(&format!("[export_sources.invoices]\n{source}")).await;
    let build_key = |name| KeySchemaElement::builder().attribute_name(name).key_type(KeyType::Hash).build().unwrap();
    let define = |name| AttributeDefinition::builder().attribute_name(name).attribute_type("S".into()).build().unwrap();
    let projection = Projection::builder().projection_type(ProjectionType::Include).non_key_attributes("total").build();
    let index =
        GlobalSecondaryIndex::builder().index_name("by_org").key_schema(build_key("org")).projection(projection);
    let table = app.stores.clients.dynamodb.create_table().table_name("invoices").key_schema(build_key("id"));
    let table = table.set_attribute_definitions(Some(vec![define("id"), define("org")]));
    table
        .global_secondary_indexes(index.build().unwrap())
        .billing_mode(BillingMode::PayPerRequest)
        .send()
        .await
        .unwrap();
    for (columns, expected) in [
        (json!(["id", "total"]), "no failure"),
        (Value::Null, "X_EXPORT_ROW_INVALID: the column `note` is not projected into the source's index"),
    ] {
        let request = json!({"source": "invoices", "format": "csv", "columns": columns});
        let job_id = app.call_api("POST /v1/exports", request).await.expect_job_id();
        app.finish_job(&job_id).await;
        let summary = app.get_failure_summary(&job_id).await;
        assert!(summary.starts_with(expected), "{summary}");
    }
}
