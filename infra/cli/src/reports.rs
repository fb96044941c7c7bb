//! `usage`, `rejects` and `audit-log`.

use std::io::Write;

use anyhow::Result;
use http::Method;
use jobspine::{
    model::{Code, TenantId},
    store::Reject,
    submission::exports::Format as ExportFormat,
};
use jobspine_export::encode::{Cell, Encoder};
use serde::Serialize;
use serde_json::Value;

use crate::{client::Client, jobs::TimeRange, output::Output};

#[derive(clap::Args, Serialize)]
pub struct UsageArgs {
    /// By default, this month
    #[command(flatten)]
    #[serde(flatten)]
    time_range: TimeRange,
    /// Any of tenant, job_type, model and day, with commas
    #[arg(long, default_value = "tenant")]
    group_by: String,
    #[arg(long)]
    tenant: Option<TenantId>,
    #[arg(long, value_enum, default_value_t = Format::Table)]
    #[serde(skip)]
    format: Format,
    /// The same as --format csv
    #[arg(long, conflicts_with = "format")]
    #[serde(skip)]
    csv: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    Table,
    Csv,
    Json,
}

#[derive(clap::Args, Serialize)]
pub struct RejectsArgs {
    #[command(flatten)]
    #[serde(flatten)]
    time_range: TimeRange,
    #[arg(long)]
    tenant: Option<TenantId>,
    #[arg(long)]
    code: Option<Code>,
    /// Sum by code, source and location
    #[arg(long)]
    grouped: bool,
    #[arg(long, default_value_t = 50)]
    #[serde(skip)]
    limit: usize,
}

#[derive(clap::Args)]
pub struct AuditLogArgs {
    #[command(flatten)]
    time_range: TimeRange,
    #[arg(long, default_value_t = 50)]
    limit: usize,
}

const MEASURE_COLUMNS: &str = "jobs completed failed units calls input_tokens cache_read_tokens cache_write_tokens output_tokens \
                        cost_usd unknown_calls unknown_max_usd";

pub async fn print_usage(args: UsageArgs, client: &Client, out: Output) -> Result<()> {
    let mut usage: Value =
        client.send(|| Ok(client.build_request(Method::GET, "/admin/v1/usage")?.query(&args))).await?.json().await?;
    if !usage["next_cursor"].take().is_null() {
        usage["data"] = client.list_rows("/admin/v1/usage", &args, usize::MAX).await?.into();
    }
    let rows = usage["data"].as_array().map_or(&[][..], Vec::as_slice);
    let groups = args.group_by.split(',').map(str::trim).filter(|name| !name.is_empty());
    let columns: Vec<String> = groups.chain(MEASURE_COLUMNS.split_whitespace()).map(str::to_owned).collect();
    if out.json || args.format == Format::Json {
        out.print_json(&usage)
    } else if args.csv || args.format == Format::Csv {
        let mut encoder = Encoder::new(ExportFormat::Csv, &columns);
        rows.iter().for_each(|row| {
            encoder.write_row(columns.iter().map(|name| Cell::from_json(&row[name]).unwrap_or(Cell::Null)))
        });
        Ok(std::io::stdout().write_all(&[Encoder::header(ExportFormat::Csv, &columns), encoder.bytes].concat())?)
    } else {
        eprintln!(
            "From {} until {}",
            crate::output::format_value(&usage["since"]),
            crate::output::format_value(&usage["until"])
        );
        let mut total = usage["total"].clone();
        if args.group_by.contains(columns[0].as_str()) {
            total[&columns[0]] = "(total)".into();
        }
        out.print_table(
            &rows.iter().cloned().chain((rows.len() > 1).then_some(total)).collect::<Vec<_>>(),
            &columns.join(" "),
        )
    }
}

pub async fn print_audit_log(args: AuditLogArgs, client: &Client, out: Output) -> Result<()> {
    let rows = client.list_rows("/admin/v1/audit-log", &args.time_range, args.limit).await?;
    out.print_table(&rows, "ts_utc action source_ip target")
}

pub async fn print_rejects(args: RejectsArgs, client: &Client, out: Output) -> Result<()> {
    let mut rows =
        client.list_rows("/admin/v1/rejects", &args, if args.grouped { usize::MAX } else { args.limit }).await?;
    if args.grouped {
        // The API groups each page separately, so merge the groups across pages.
        let groups = Reject::sum_by_group(serde_json::from_value(rows.into())?);
        rows = groups.iter().take(args.limit).map(serde_json::to_value).collect::<Result<_, _>>()?;
    }
    out.print_table(&rows, "ts_utc count code tenant key_id source_ip pointer line column detail")
}
