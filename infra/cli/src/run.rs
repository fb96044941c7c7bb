//! Runs one job and prints its verified result.

use std::{io::IsTerminal, path::PathBuf};

use anyhow::{Result, bail};
use jobspine::{
    Registry,
    api::JobView,
    config::Provider,
    model::{JobId, Spend},
    store::StackSecret,
};
use jobspine_local::Options;
use serde_json::{
    Value,
    value::{RawValue, to_raw_value},
};

use crate::{
    client::Client,
    config,
    embedded::{self, EmbeddedStack},
    input::{SubmissionArgs, read_json},
    login,
    output::{self, Output},
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: SubmissionArgs,
    /// A JSON file with the job's input, or - for standard input
    input: Option<PathBuf>,
    /// Set one field of the input
    #[arg(long, value_name = "NAME=VALUE")]
    set: Vec<String>,
    /// For the embedded stack [default: jobspine.toml, or without one the starter]
    #[arg(long)]
    config: Option<PathBuf>,
}

pub async fn run_job(args: Args, out: Output, registry: Registry) -> Result<()> {
    let input: Box<RawValue> =
        args.input.as_deref().map_or_else(|| Ok(RawValue::from_string("{}".into())?), read_json)?;
    let embedded = match login::read_env_variable("JOBSPINE_URL") {
        Some(url) if args.config.is_some() => bail!(
            "--config is for the embedded stack, but JOBSPINE_URL sends the job to {url}; unset it, or leave out --config"
        ),
        Some(_) => None,
        None => Some(
            embedded::start_stack(
                Options { registry, ..Options::default() },
                &config::read_config_or_starter(args.config.as_deref())?,
            )
            .await?,
        ),
    };
    // Handle Ctrl-C by returning, so that destructors run and remove the temporary directory.
    tokio::select! {
        outcome = submit_and_print_result(&args, input, embedded.as_ref(), out) => outcome,
        _ = tokio::signal::ctrl_c() => bail!("interrupted"),
    }
}

async fn submit_and_print_result(
    args: &Args,
    mut input: Box<RawValue>,
    embedded: Option<&EmbeddedStack>,
    out: Output,
) -> Result<()> {
    let client = embedded.map_or_else(Client::from_environment, |embedded| Ok(embedded.client.clone()))?;
    let input_schema = args.target.fetch_input_schema(&client).await?;
    if !args.set.is_empty() {
        let mut fields: Value = serde_json::from_str(input.get())?;
        args.set.iter().try_for_each(|assignment| input_schema.apply_assignment(&mut fields, assignment))?;
        input = to_raw_value(&fields)?;
    }
    let body = input_schema.build_submission(&input)?;
    if let Some(embedded) = embedded {
        prepare_embedded_stack(embedded, &args.target.job_type, &body).await?;
    }
    let job_id = client.submit_job("/v1/jobs", body, None).await?;
    eprintln!("{job_id} accepted");
    let job = poll_until_terminal(&client, &job_id, embedded).await?;
    report_spend(&client, &job_id).await;
    let claims = client.verify_job_envelope(&job).await?;
    eprintln!("envelope verified (Ed25519)");
    match serde_json::from_str::<String>(claims.result.get()) {
        _ if out.json => out.print_json(&job),
        Ok(text) if std::io::stdout().is_terminal() => output::print_line(output::sanitize_text(&text)),
        Ok(text) => output::print_line(text),
        Err(_) => output::print_line(claims.result),
    }
}

/// Loads the embedded model if the job needs it. Fails if a required secret is missing, since the job could not finish.
async fn prepare_embedded_stack(embedded: &EmbeddedStack, job_type: &str, body: &str) -> Result<()> {
    let stores = &embedded.stack.stores;
    let submitter = jobspine::submission::Submitter::new(stores.clone());
    // Skip the model download if the gate will reject the job.
    let Ok(job) = submitter.validate_job(JobId::random(), "demo".parse()?, body.to_owned().into()).await else {
        return Ok(());
    };
    let definition = stores.config.get_definition(&job.definition_sha256).await?;
    for name in definition.list_secret_names() {
        if !stores.secrets.has_secret(StackSecret::Provider(name)).await? {
            bail!("`{job_type}` needs the secret {name}; set the environment variable of that name");
        }
    }
    if definition.models.values().any(|model| model.provider == Provider::Local) {
        embedded.model.load().await?;
    }
    Ok(())
}

async fn poll_until_terminal(client: &Client, job_id: &JobId, embedded: Option<&EmbeddedStack>) -> Result<JobView> {
    let spinner = output::start_spinner("queued");
    loop {
        let job = client.poll_job("/v1", job_id, 1).await?;
        if job.status.is_terminal() {
            return Ok(job);
        }
        spinner.set_message(job.status.as_str());
        let Some(stores) = embedded.map(|embedded| &embedded.stack.stores) else { continue };
        // A deployed stack defers the job until the outage ends, but the embedded stack exits with the command.
        if let Some(outage) = stores
            .model_health
            .list_outages()
            .await?
            .into_iter()
            .find(|it| it.down_since < Some(stores.clock.now() - MODEL_OUTAGE_TIMEOUT))
        {
            bail!("the model {} is unavailable: {}", outage.model, outage.reason.unwrap_or_default());
        }
    }
}

/// How long a model may be unavailable before `run` fails on the embedded stack.
const MODEL_OUTAGE_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(10);

/// Prints the job's cost. Prints nothing without the admin key, because only the operator can read costs.
async fn report_spend(client: &Client, job_id: &JobId) {
    let Ok(rows) = crate::verify::list_cost_rows(client, job_id).await else { return };
    let spend = Spend::of(&rows);
    let input = spend.input_tokens + spend.cache_read_tokens + spend.cache_write_tokens;
    let unknown = match spend.unknown_calls {
        0 => String::new(),
        calls => format!(", and at most ${} for {calls} of unknown cost", spend.unknown_max_usd),
    };
    let plural = if spend.calls == 1 { "" } else { "s" };
    eprintln!(
        "{} call{plural}, {input} tokens in, {} out, cost ${}{unknown}",
        spend.calls, spend.output_tokens, spend.cost_usd
    );
}
