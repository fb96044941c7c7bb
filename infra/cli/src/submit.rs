//! `jobs submit`.

use std::{collections::HashMap, path::PathBuf};

use anyhow::{Result, anyhow, bail, ensure};
use futures::{StreamExt, stream};
use jobspine::model::{Code, Digest};
use serde_json::{Value, json, value::RawValue};

use crate::{
    client::{ApiError, Client},
    input::{SubmissionArgs, read_text},
    output::{self, Output},
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: SubmissionArgs,
    /// One input on each line; - for standard input
    file: PathBuf,
    /// A batch name. The same lines under a different name create new jobs
    #[arg(long, default_value = "")]
    batch: String,
    #[arg(long, default_value_t = 16, value_parser = clap::value_parser!(u16).range(1..=256))]
    concurrency: u16,
}

pub async fn submit_jobs(args: Args, client: &Client, out: Output) -> Result<()> {
    let (text, input_schema) = (read_text(&args.file)?, args.target.fetch_input_schema(client).await?);
    let (mut lines, mut duplicate_counts) = (Vec::new(), HashMap::<Digest, u32>::new());
    // Parse the whole file first, so that nothing is submitted if a line is invalid.
    for (line_number, line) in (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty()) {
        let to_parse_error = |error: serde_json::Error| {
            let reason = error.to_string().replace(" at line 1 column", " at column");
            anyhow!("line {line_number} of {} is not JSON: {reason}; nothing was submitted", args.file.display())
        };
        let input: &RawValue = serde_json::from_str(line).map_err(to_parse_error)?;
        let mut canonical: Value = serde_json::from_str(line).map_err(to_parse_error)?;
        canonical.sort_all_objects();
        // The idempotency key depends on the content, not the line number, so lines can be added or fixed between runs.
        // It excludes the schema version, so that applying a configuration between runs cannot duplicate jobs.
        let content_digest = Digest::of(format!("{}\n{}\n{canonical}", args.batch, args.target.job_type));
        let duplicate_index =
            *duplicate_counts.entry(content_digest.clone()).and_modify(|count| *count += 1).or_default();
        lines.push((line_number, input, format!("{content_digest}-{duplicate_index}")));
    }
    let (bar, input_schema, mut rejected_count) =
        (output::create_progress_bar(lines.len() as u64, "{pos}/{len}")?, &input_schema, 0);
    let submit_line = |(line_number, input, key): (usize, &RawValue, String)| {
        let body = input_schema.build_submission(input);
        async move { (line_number, async { client.submit_job("/v1/jobs", body?, Some(key)).await }.await) }
    };
    let line_count = lines.len();
    let mut outcomes = stream::iter(lines).map(submit_line).buffered(args.concurrency.into());
    while let Some((line_number, outcome)) = outcomes.next().await {
        match outcome {
            Ok(job_id) => {
                let line = if out.json {
                    json!({"line": line_number, "job_id": job_id}).to_string()
                } else {
                    format!("{line_number}\t{job_id}")
                };
                // A reader such as `head` may close the pipe; the remaining lines must still be submitted.
                bar.suspend(|| output::print_line(line)).or_else(output::ignore_closed_pipe)?;
            }
            Err(error) if matches!(error.downcast_ref(), Some(ApiError::Rejected(it)) if it.code == Code::GateIdempotency) =>
            {
                bail!(
                    "line {line_number} is already a job, with another schema version or webhook URL; give the same --schema-version and --webhook-url to resume, or another --batch to make new jobs"
                );
            }
            Err(error) if matches!(error.downcast_ref(), Some(ApiError::Rejected(it)) if it.status == 413 || (it.status == 400 && it.accepted.is_none())) =>
            {
                rejected_count += 1;
                bar.suspend(|| eprintln!("line {line_number}: {}", output::sanitize_text(&error.to_string())));
            }
            Err(error) => {
                return Err(
                    error.context(format!("stopped at line {line_number}; it is safe to run the command again"))
                );
            }
        }
        bar.inc(1);
    }
    bar.finish_and_clear();
    eprintln!("{} of {line_count} jobs accepted", line_count - rejected_count);
    ensure!(rejected_count == 0, "the gate rejected {rejected_count} of the lines; fix them and run the command again");
    Ok(())
}
