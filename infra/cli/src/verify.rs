//! `verify` and `ledger`. Both verify locally instead of trusting the API's verification result.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use jobspine::{
    api::JobView,
    model::{CostRow, Digest, JobId, Spend, Status, verify_chain},
    signing::{Envelope, Jwks},
};
use serde_json::{Value, json};

use crate::{
    client::{Client, build_http_client},
    input::read_json,
    output::Output,
};

#[derive(clap::Args)]
pub struct Args {
    /// An envelope, or a job response that contains one; - for standard input
    envelope: PathBuf,
    #[arg(long, value_name = "FILE_OR_URL")]
    jwks: String,
}

#[derive(clap::Subcommand)]
pub enum LedgerCommand {
    /// Print a job's cost rows
    Show { job_id: JobId },
    /// Check a job's chain of cost rows against its envelope
    Verify { job_id: JobId },
}

pub async fn verify_envelope(args: Args, out: Output) -> Result<()> {
    let file: Value = read_json(&args.envelope)?;
    if let (Some(status), None) = (file["status"].as_str(), file.get("envelope")) {
        anyhow::ensure!(
            file.get("envelope_url").is_none(),
            "this envelope is too large to come with its job; download `envelope_url`, and verify that"
        );
        anyhow::bail!("the job is {status}, and only a completed job has an envelope");
    }
    let envelope: Envelope =
        serde_json::from_value(file.get("envelope").unwrap_or(&file).clone()).context("this is not an envelope")?;
    let keys: Jwks = if args.jwks.starts_with("http://") || args.jwks.starts_with("https://") {
        let fetch =
            async { anyhow::Ok(build_http_client()?.get(&args.jwks).send().await?.error_for_status()?.json().await?) };
        fetch.await.context("cannot fetch the key set")?
    } else {
        read_json(Path::new(&args.jwks))?
    };
    let claims = envelope.verify(&keys)?;
    anyhow::ensure!(
        file.get("job_id").is_none_or(|it| *it == json!(claims.job_id)),
        "the envelope belongs to another job"
    );
    if let Some(unsigned_result) = file.get("result") {
        anyhow::ensure!(
            *unsigned_result == serde_json::from_str::<Value>(claims.result.get())?,
            "the result beside the envelope is not the signed one"
        );
    }
    eprintln!("envelope verified (Ed25519)");
    out.print_json(&claims)
}

pub async fn list_cost_rows(client: &Client, job_id: &JobId) -> Result<Vec<CostRow>> {
    Ok(serde_json::from_value(
        client.list_rows(&format!("/admin/v1/jobs/{job_id}/ledger"), &(), usize::MAX).await?.into(),
    )?)
}

pub async fn run_ledger_command(command: LedgerCommand, client: &Client, out: Output) -> Result<()> {
    match command {
        LedgerCommand::Show { job_id } => {
            let rows: Vec<Value> = list_cost_rows(client, &job_id).await?.iter().map(|row| json!(row)).collect();
            out.print_table(&rows, "seq unit_id model outcome input_tokens cache_read_tokens cache_write_tokens output_tokens cost_usd max_cost_usd")
        }
        LedgerCommand::Verify { job_id } => {
            let job_detail: Value = client.get(&format!("/admin/v1/jobs/{job_id}")).await?;
            let job: JobView = serde_json::from_str(&job_detail.to_string())?;
            let (head, anchor): (Option<Digest>, _) = match job.status {
                Status::Completed => {
                    (Some(client.verify_job_envelope(&job).await?.provenance.ledger_head), "the signed envelope")
                }
                Status::Failed => (
                    serde_json::from_value(job_detail["ledger_head"].clone())?,
                    "the failed job's row, which is not signed",
                ),
                _ => (None, "nothing, because the job has not ended"),
            };
            let rows = list_cost_rows(client, &job_id).await?;
            let rows_after_head = verify_chain(&rows, head.as_ref())?;
            let spend = Spend::of(&rows);
            out.print_fields(&json!({
                "chain": "verified",
                "against": anchor,
                "rows": rows.len(),
                "rows_after_head": rows_after_head,
                "cost_usd": spend.cost_usd,
                "unknown_max_usd": spend.unknown_max_usd,
            }))
        }
    }
}
