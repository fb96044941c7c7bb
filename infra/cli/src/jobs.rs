use anyhow::{Context, Result};
use http::Method;
use jobspine::model::{Code, JobId, KeyId, Status, TenantId, Time};
use serde::Serialize;
use serde_json::{Value, json};

use crate::{
    client::{Client, read_json_body, remove_nulls},
    output::{self, Output},
    submit,
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Submit each line of a JSON Lines file as a job. Running it again creates no duplicate jobs
    Submit(submit::Args),
    /// List jobs, newest first
    List {
        #[command(flatten)]
        filter: Filter,
        /// Only the job that was submitted with this key
        #[arg(long)]
        idempotency_key: Option<String>,
        #[arg(long, default_value_t = 50)]
        limit: usize,
    },
    /// Show a job; with the admin key, its attempts, errors and costs too
    #[command(alias = "get")]
    Show { job_id: JobId },
    /// Wait for a job, verify its envelope and print its result
    Wait { job_id: JobId },
    /// End unfinished jobs as JOB_STOPPED
    Stop(Selection),
    /// Create new jobs from ended ones. An identical request to a model is not paid for again
    Rerun {
        #[command(flatten)]
        selection: Selection,
        /// Use the definition that each job first ran on, not the current one
        #[arg(long)]
        original: bool,
        /// Repeating a command creates nothing, unless it has a new key
        #[arg(long)]
        idempotency_key: Option<String>,
    },
}

/// Times are UTC, as 2027-01-31 or 2027-01-31T12:00:00Z.
#[derive(clap::Args, Serialize)]
pub struct TimeRange {
    /// From this time (2027-01-31, or 2027-01-31T12:00:00Z)
    #[arg(long)]
    pub since: Option<Time>,
    /// Up to, but not including, this time
    #[arg(long)]
    pub until: Option<Time>,
}

#[derive(clap::Args, Serialize)]
pub struct Filter {
    #[arg(long)]
    tenant: Option<TenantId>,
    #[arg(long)]
    key_id: Option<KeyId>,
    #[arg(long)]
    job_type: Option<String>,
    #[arg(long)]
    status: Option<Status>,
    #[arg(long)]
    failure_code: Option<Code>,
    #[command(flatten)]
    #[serde(flatten)]
    time_range: TimeRange,
}

#[derive(clap::Args, Serialize)]
pub struct Selection {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    job_ids: Vec<JobId>,
    #[command(flatten)]
    #[serde(flatten)]
    filter: Filter,
    /// Only list the jobs
    #[arg(long)]
    pub dry_run: bool,
    /// Resume from the cursor that an interrupted command printed
    #[arg(long)]
    cursor: Option<String>,
}

pub const COLUMNS: &str = "job_id tenant job_type status failure/code created_at";

pub async fn run_jobs_command(command: Command, client: &Client, out: Output) -> Result<()> {
    let api_prefix = client.default_api_prefix();
    match command {
        Command::Submit(args) => submit::submit_jobs(args, client, out).await,
        Command::List { filter, idempotency_key, limit } => {
            let Filter { tenant, key_id, job_type, status, failure_code, .. } = &filter;
            let is_search = tenant.is_some()
                || key_id.is_some()
                || job_type.is_some()
                || status.is_some()
                || failure_code.is_some();
            let is_tenant_lookup = idempotency_key.is_some() && client.credentials.key.is_some();
            let api_prefix = if is_search {
                "/admin/v1"
            } else if is_tenant_lookup {
                "/v1"
            } else {
                api_prefix
            };
            let mut query = json!(filter);
            query["idempotency_key"] = json!(idempotency_key);
            remove_nulls(&mut query);
            out.print_table(&client.list_rows(&format!("{api_prefix}/jobs"), &query, limit).await?, COLUMNS)
        }
        Command::Show { job_id } => print_job(&client.get(&format!("{api_prefix}/jobs/{job_id}")).await?, out),
        Command::Wait { job_id } => {
            let job = client.wait_for_job(api_prefix, &job_id).await?;
            let claims = client.verify_job_envelope(&job).await?;
            if out.json { out.print_json(&job) } else { output::print_line(claims.result) }
        }
        Command::Stop(selection) => run_bulk_action(client, "stop", json!(selection), None, out).await,
        Command::Rerun { selection, original, idempotency_key } => {
            let mut body = json!(selection);
            body["definition"] = if original { "original" } else { "current" }.into();
            run_bulk_action(client, "rerun", body, idempotency_key, out).await
        }
    }
}

fn print_job(job: &Value, out: Output) -> Result<()> {
    if out.json {
        return out.print_json(job);
    }
    let field_names = "job_id tenant job_type status created_at completed_at rerun_of superseded_by units metadata failure errors spend chain signature result envelope_url";
    out.print_fields(
        &field_names.split(' ').filter(|name| job[name] != json!([])).map(|name| (name, job[name].clone())).collect(),
    )?;
    match job["attempts"].as_array() {
        Some(attempts) => {
            let has_changed_input = attempts.iter().any(|attempt| attempt["input_changed"] == true);
            let extra_column = if has_changed_input { "input_changed " } else { "" };
            let has_fallback = attempts.iter().any(|attempt| attempt["fallback_model"].is_string());
            let model_column = if has_fallback { "model " } else { "" };
            output::print_line("")?;
            out.print_table(
                attempts,
                &format!("step number state started_at {model_column}cost_usd {extra_column}error"),
            )
        }
        None => Ok(()),
    }
}

async fn run_bulk_action(
    client: &Client,
    action: &str,
    mut body: Value,
    idempotency_key: Option<String>,
    out: Output,
) -> Result<()> {
    let (spinner, mut jobs, mut omitted_count) = (output::start_spinner(action), Vec::new(), 0);
    let path = format!("/admin/v1/jobs/{action}");
    loop {
        let resume_hint =
            body["cursor"].as_str().map(|cursor| format!("; to resume, add --cursor {cursor}")).unwrap_or_default();
        remove_nulls(&mut body);
        let request = || {
            let request = client.build_request(Method::POST, &path)?.json(&body);
            Ok(idempotency_key.iter().fold(request, |request, key| request.header("idempotency-key", key)))
        };
        let page = async { read_json_body::<Value>(client.send(request).await?).await }.await;
        let mut page = page.with_context(|| format!("after {} jobs{resume_hint}", jobs.len()))?;
        jobs.append(page["jobs"].as_array_mut().context("the response has no `jobs` array")?);
        omitted_count += page["already_rerun"].as_u64().unwrap_or(0);
        body["cursor"] = page["next_cursor"].take();
        match body["cursor"].as_str() {
            Some(cursor) => spinner.suspend(|| eprintln!("{} jobs so far (--cursor {cursor})", jobs.len())),
            None => break,
        }
    }
    drop(spinner);
    // The reruns that an identical command created are reported only in `omitted_count`.
    jobs.retain(|job| job["skipped"].is_null() || job["rerun_of"].is_null());
    match action {
        "rerun" if out.json => out.print_json(&json!({"data": jobs, "already_rerun": omitted_count}))?,
        "rerun" => out.print_table(&jobs, "job_id rerun_of skipped")?,
        _ => out.print_table(&jobs, "job_id skipped")?,
    }
    let count = jobs.iter().filter(|job| job["skipped"].is_null()).count();
    eprintln!("{} {action} {count} jobs", if body["dry_run"] == true { "This would" } else { "Asked to" });
    if omitted_count > 0 {
        eprintln!(
            "Skipped {omitted_count} jobs that were already rerun, or are reruns on this definition. To rerun the \
             latest runs again, name their ids or pass a new --idempotency-key."
        );
    }
    Ok(())
}
