//! The `jobspine` command. An operator with Rust jobs builds their own, by calling [`main`] with their registry.

mod client;
mod config;
mod confirm;
mod dev;
mod doctor;
mod download;
mod embedded;
mod endpoints;
mod exports;
mod input;
mod jobs;
mod listen;
mod login;
mod output;
mod reports;
mod run;
mod secrets;
mod submit;
mod tenants;
mod verify;

use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};
use jobspine::{Registry, platform::telemetry::build_log_filter};
use tracing_subscriber::{Layer, layer::SubscriberExt, util::SubscriberInitExt};

use crate::{client::Client, output::Output};

/// The back end of an asynchronous LLM API.
#[derive(Parser)]
#[command(name = "jobspine", version, after_help = AFTER_HELP)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print JSON, for scripts
    #[arg(long, global = true)]
    json: bool,
}

const AFTER_HELP: &str =
    "Commands reach the stack in JOBSPINE_URL (with JOBSPINE_KEY and JOBSPINE_ADMIN_KEY), or else a \
`jobspine dev` that is running in this directory, or else the stack of `jobspine login`.

Exit codes: 0 done; 1 a job, a check or a file failed; 2 the command or request was rejected; 3 a key is missing or \
wrong; 4 not found; 5 the stack is unavailable.";

#[derive(Subcommand)]
enum Command {
    /// Run one job to a verified result, on the embedded stack unless JOBSPINE_URL is set
    Run(run::Args),
    /// Serve the whole system on 127.0.0.1
    Dev(dev::Args),
    /// Write a starter jobspine.toml
    Init,
    /// Check a configuration
    Check(config::FileArgs),
    /// Push a configuration to a stack
    Apply(config::ApplyArgs),
    /// Find a deployed stack's URL and admin key, with your AWS credentials
    Login(login::Args),
    /// Run health checks on a stack
    Doctor,
    /// Check an envelope's signature
    Verify(verify::Args),
    /// Submit, find, stop and rerun jobs
    #[command(subcommand)]
    Jobs(jobs::Command),
    /// Tenants and their limits
    #[command(subcommand)]
    Tenants(tenants::TenantsCommand),
    /// Tenants' keys
    #[command(subcommand)]
    Keys(tenants::KeysCommand),
    /// A tenant's webhook endpoints
    #[command(subcommand)]
    Endpoints(endpoints::Command),
    /// Events for tenants' endpoints
    #[command(subcommand)]
    Events(endpoints::EventsCommand),
    /// Receive webhooks on 127.0.0.1, verify them and print them
    Listen(listen::Args),
    /// Export rows, and download them
    #[command(subcommand)]
    Exports(exports::Command),
    /// Run the backfills in your registry
    #[command(subcommand)]
    Backfills(exports::BackfillsCommand),
    /// A job's cost rows
    #[command(subcommand)]
    Ledger(verify::LedgerCommand),
    /// Totals for invoicing
    Usage(reports::UsageArgs),
    /// Requests that the gate rejected
    Rejects(reports::RejectsArgs),
    /// Operator actions that changed something, newest first
    AuditLog(reports::AuditLogArgs),
    /// Providers' keys, the signing key and the admin key
    #[command(subcommand)]
    Secrets(secrets::Command),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

pub fn main(registry: Registry) -> ExitCode {
    let Cli { command, json } = Cli::parse();
    let level = if matches!(command, Command::Dev(_)) { tracing::Level::INFO } else { tracing::Level::WARN };
    let log_layer = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false).compact();
    tracing_subscriber::registry().with(log_layer.with_filter(build_log_filter(level))).init();
    let outcome = tokio::runtime::Runtime::new().map_err(Into::into).and_then(|runtime| {
        let outcome = runtime.block_on(execute_command(command, Output { json }, registry));
        // Do not wait for the embedded model, which may still be generating a response that is no longer needed.
        runtime.shutdown_background();
        outcome
    });
    match outcome.or_else(output::ignore_closed_pipe) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {}", output::sanitize_text(&format!("{error:#}")));
            ExitCode::from(error.downcast_ref::<client::ApiError>().map_or(1, client::ApiError::exit_code))
        }
    }
}

async fn execute_command(command: Command, out: Output, registry: Registry) -> Result<()> {
    confirm::confirm_if_dev_is_stopped(&command)?;
    let create_client = Client::from_environment;
    match command {
        Command::Run(args) => run::run_job(args, out, registry).await,
        Command::Dev(args) => dev::run_dev_server(args, registry).await,
        Command::Init => config::write_starter_config(),
        Command::Check(file) => config::check_config(&file, out),
        Command::Apply(args) => config::apply_config(args, out).await,
        Command::Login(args) => login::log_in(args).await,
        Command::Doctor => doctor::run_health_checks(&create_client()?, out).await,
        Command::Verify(args) => verify::verify_envelope(args, out).await,
        Command::Jobs(command) => jobs::run_jobs_command(command, &create_client()?, out).await,
        Command::Tenants(command) => tenants::run_tenants_command(command, &create_client()?, out).await,
        Command::Keys(command) => tenants::run_keys_command(command, &create_client()?, out).await,
        Command::Endpoints(command) => endpoints::run_endpoints_command(command, &create_client()?, out).await,
        Command::Events(command) => endpoints::run_events_command(command, &create_client()?, out).await,
        Command::Listen(args) => listen::receive_webhooks(args, out).await,
        Command::Exports(command) => exports::run_exports_command(command, &create_client()?, out).await,
        Command::Backfills(command) => exports::run_backfills_command(command, &create_client()?, out).await,
        Command::Ledger(command) => verify::run_ledger_command(command, &create_client()?, out).await,
        Command::Usage(args) => reports::print_usage(args, &create_client()?, out).await,
        Command::Rejects(args) => reports::print_rejects(args, &create_client()?, out).await,
        Command::AuditLog(args) => reports::print_audit_log(args, &create_client()?, out).await,
        Command::Secrets(command) => secrets::run_secrets_command(command, &create_client()?, out).await,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "jobspine", &mut script);
            output::print_line(String::from_utf8(script)?)
        }
    }
}
