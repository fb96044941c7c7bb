//! `exports` and `backfills`.

use std::path::PathBuf;

use anyhow::Result;
use jobspine::{
    config::BuiltinSource,
    model::{JobId, TenantId},
};
use serde::Serialize;
use serde_json::json;

use crate::{
    client::Client,
    download::download_export,
    jobs::{COLUMNS, TimeRange},
    output::{self, Output},
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Start an export and, with --output, download it
    Create(CreateArgs),
    /// Wait for an export, and join its parts into one file that is checked against the signed manifest
    Download {
        job_id: JobId,
        /// [default: the job's id, with .csv or .ndjson]
        #[arg(short, long, alias = "out")]
        output: Option<PathBuf>,
    },
    /// List all tenants' exports (needs the admin key)
    List {
        #[arg(long, default_value_t = 50)]
        limit: usize,
    },
}

#[derive(clap::Args, Serialize)]
pub struct CreateArgs {
    /// jobs, webhook_attempts or a configured source; for the operator also ledger, rejects and audit_log
    source: String,
    #[arg(long, default_value = "csv", value_parser = ["csv", "ndjson"])]
    format: String,
    #[arg(long, value_delimiter = ',')]
    columns: Option<Vec<String>>,
    #[command(flatten)]
    #[serde(flatten)]
    time_range: TimeRange,
    #[command(flatten)]
    #[serde(flatten)]
    scan_options: ScanOptions,
    /// Which parts of a CSV export have the header
    #[arg(long, value_parser = ["first", "every"])]
    header: Option<String>,
    /// Export this tenant's rows, as the operator
    #[arg(long)]
    tenant: Option<TenantId>,
    /// Export a source that has no tenant, as the operator
    #[arg(long, conflicts_with = "tenant")]
    #[serde(skip)]
    no_tenant: bool,
    #[arg(short, long, alias = "out")]
    #[serde(skip)]
    output: Option<PathBuf>,
}

#[derive(clap::Args, Serialize)]
pub struct ScanOptions {
    /// Rows per page
    #[arg(long)]
    batch: Option<u32>,
    /// Pages per second
    #[arg(long)]
    rate: Option<f64>,
}

#[derive(clap::Subcommand)]
pub enum BackfillsCommand {
    /// Run a backfill and wait for it
    Run(BackfillArgs),
    /// List each backfill's latest run
    List,
}

#[derive(clap::Args, Serialize)]
pub struct BackfillArgs {
    name: String,
    /// Without it, the backfill crosses tenants
    #[arg(long)]
    tenant: Option<TenantId>,
    #[command(flatten)]
    #[serde(flatten)]
    scan_options: ScanOptions,
    /// Run it even if it has been applied
    #[arg(long)]
    force: bool,
}

pub async fn run_exports_command(command: Command, client: &Client, out: Output) -> Result<()> {
    match command {
        Command::Create(args) => {
            let needs_operator = client.credentials.key.is_none() || args.source == BuiltinSource::AuditLog.name();
            let as_operator = args.tenant.is_some() || args.no_tenant || (needs_operator && client.is_operator());
            let api_prefix = if as_operator { "/admin/v1" } else { "/v1" };
            let job_id =
                client.submit_job(&format!("{api_prefix}/exports"), serde_json::to_string(&args)?, None).await?;
            match args.output {
                None => out.print_fields(&json!({"job_id": job_id})),
                output => download_export(client, api_prefix, &job_id, output, out).await,
            }
        }
        Command::Download { job_id, output } => {
            download_export(client, client.default_api_prefix(), &job_id, output, out).await
        }
        Command::List { limit } => out.print_table(&client.list_rows("/admin/v1/exports", &(), limit).await?, COLUMNS),
    }
}

pub async fn run_backfills_command(command: BackfillsCommand, client: &Client, out: Output) -> Result<()> {
    let BackfillsCommand::Run(args) = command else {
        return out.print_table(
            &client.list_rows("/admin/v1/backfills", &(), usize::MAX).await?,
            "name tenant crosses_tenants job_id started_at",
        );
    };
    let job_id = client.submit_job("/admin/v1/backfills", serde_json::to_string(&args)?, None).await?;
    eprintln!("{job_id} accepted");
    let spinner = output::start_spinner("running");
    let claims = client.verify_job_envelope(&client.wait_for_job("/admin/v1", &job_id).await?).await?;
    drop(spinner);
    out.print_fields(&serde_json::from_str(claims.result.get())?)
}
