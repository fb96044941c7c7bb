//! Runs health checks on a stack, without calling a model.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use http::Method;
use jobspine::model::{JobId, Time};
use serde_json::{Value, json};

use crate::{
    client::Client,
    output::{self, Output},
};

/// Covers two runs of the scheduler, which runs once a minute.
const CHECK_TIMEOUT: Duration = Duration::from_secs(130);

pub async fn run_health_checks(client: &Client, out: Output) -> Result<()> {
    let overview: Value = client.get("/admin/v1/overview").await?;
    let spinner = output::start_spinner("checking");
    let (config, gate, worker, export, scheduler) = tokio::join!(
        check_config(client),
        check_gate(client),
        run_with_timeout(check_worker(client)),
        run_with_timeout(validate_export(client)),
        run_with_timeout(check_scheduler(client))
    );
    drop(spinner);
    let checks = [
        ("admin", Ok(format!("{} accepts the admin key", client.credentials.url))),
        ("config", config),
        ("gate", gate),
        ("worker", worker),
        ("export", export),
        ("scheduler", scheduler),
        ("queues", check_queues(&overview)),
        ("waits", Ok(describe_waits(&overview))),
    ];
    let failure_count = checks.iter().filter(|(_, outcome)| outcome.is_err()).count();
    let row = |(name, outcome): (&str, Result<String>)| json!({"check": name, "ok": outcome.is_ok(), "detail": outcome.unwrap_or_else(|error| format!("{error:#}"))});
    out.print_table(&checks.map(row), "check ok detail")?;
    ensure!(failure_count == 0, "{failure_count} checks failed");
    Ok(())
}

async fn run_with_timeout(check: impl Future<Output = Result<String>>) -> Result<String> {
    tokio::time::timeout(CHECK_TIMEOUT, check)
        .await
        .ok()
        .with_context(|| format!("the check timed out after {} s; read the function's logs", CHECK_TIMEOUT.as_secs()))?
}

async fn check_config(client: &Client) -> Result<String> {
    let config: Value = client.get("/admin/v1/config").await?;
    let job_type_count = config["job_types"].as_array().map_or(0, Vec::len);
    ensure!(job_type_count > 0, "there is no job type; run `jobspine apply`");
    ensure!(config["warnings"] == json!([]), "{}", output::format_value(&config["warnings"]));
    Ok(format!("{job_type_count} job types, with every secret that they need"))
}

async fn check_gate(client: &Client) -> Result<String> {
    ensure!(client.get::<Value>("/.well-known/jwks.json").await?["keys"] != json!([]), "the key set is empty");
    client.get::<Value>("/openapi.json").await?;
    Ok("it serves the key set and the configuration's schemas".to_owned())
}

async fn wait_and_verify(client: &Client, job_id: JobId) -> Result<String> {
    client.verify_job_envelope(&client.wait_for_job("/admin/v1", &job_id).await?).await?;
    Ok(format!("{job_id} ended in a verified envelope"))
}

async fn check_worker(client: &Client) -> Result<String> {
    wait_and_verify(
        client,
        serde_json::from_value(client.send_json(Method::POST, "/admin/v1/probe", &()).await?["job_id"].take())?,
    )
    .await
}

async fn validate_export(client: &Client) -> Result<String> {
    let body = json!({"source": "jobs", "format": "csv", "tenant": "jobspine-doctor"});
    wait_and_verify(client, client.submit_job("/admin/v1/exports", body.to_string(), None).await?).await
}

async fn check_scheduler(client: &Client) -> Result<String> {
    loop {
        let mut overview: Value = client.get("/admin/v1/overview").await?;
        let (now, swept_at): (Time, Option<Time>) =
            serde_json::from_value(json!([overview["now"].take(), overview["last_sweep_at"].take()]))?;
        match swept_at.map(|swept_at| now.since(swept_at)).filter(|age| *age < CHECK_TIMEOUT) {
            Some(age) => return Ok(format!("it swept {} s ago", age.as_secs())),
            None => tokio::time::sleep(Duration::from_secs(2)).await,
        }
    }
}

/// Waiting is how limits work, so it is reported and fails no check.
fn describe_waits(overview: &Value) -> String {
    let waits = overview["waits"].as_array().map_or(&[][..], Vec::as_slice);
    let describe_wait = |wait: &Value| {
        let [tenant, resource, since] = ["tenant", "resource", "since"].map(|key| output::format_value(&wait[key]));
        let target =
            wait["target"].as_str().map_or_default(|target| format!(" ({})", output::format_value(&target.into())));
        format!("{tenant}: {} for {resource}{target} since {since}", wait["count"])
    };
    let oldest = Vec::from_iter(waits.iter().take(3).map(describe_wait)).join("; ");
    match waits.len() {
        0 => "nothing is waiting".to_owned(),
        1..=3 => oldest,
        count => format!("{oldest}; and {} more in the console", count - 3),
    }
}

fn check_queues(overview: &Value) -> Result<String> {
    if let Some(queue) = overview["queues"].as_array().into_iter().flatten().find(|queue| queue["dead_letters"] != 0) {
        bail!(
            "{} has {} dead letters; no job is lost, see docs/operations.md",
            output::format_value(&queue["queue"]),
            queue["dead_letters"]
        );
    }
    let outage = &overview["outages"][0];
    ensure!(
        outage.is_null(),
        "{} is down: {}",
        output::format_value(&outage["model"]),
        output::format_value(&outage["reason"])
    );
    Ok("no dead letters, and no model is down".to_owned())
}
