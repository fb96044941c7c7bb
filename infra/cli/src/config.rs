//! `init`, `check` and `apply`.

use std::{
    io::{IsTerminal, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use http::Method;
use jobspine::{
    config::{Bundle, Catalog},
    model::Price,
};
use serde_json::{Value, json};

use crate::{
    client::Client,
    confirm::require_confirmation,
    output::{self, Output},
};

pub const DEFAULT_PATH: &str = "jobspine.toml";
const STARTER_CONFIG: &str = include_str!("../starter/jobspine.toml");
const STARTER_SCHEMA: (&str, &str) = ("prompt.schema.json", include_str!("../starter/prompt.schema.json"));

#[derive(clap::Args)]
pub struct FileArgs {
    #[arg(long, default_value = DEFAULT_PATH)]
    config: PathBuf,
    /// The same as --config
    #[arg(conflicts_with = "config")]
    file: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct ApplyArgs {
    #[command(flatten)]
    file: FileArgs,
    /// Show what would change, and change nothing
    #[arg(long)]
    diff: bool,
    /// Do not ask before changing the stack of a saved login
    #[arg(long, short)]
    yes: bool,
}

impl FileArgs {
    fn read_config(&self) -> Result<Bundle> {
        read_config(self.file.as_ref().unwrap_or(&self.config))
    }
}

/// Reads and validates a configuration that will replace the active one.
pub fn read_config(path: &Path) -> Result<Bundle> {
    ensure!(path.exists(), "there is no {}; `jobspine init` writes a starter", path.display());
    let bundle = Bundle::read(path)?;
    // Applying it would remove every job type.
    let is_empty = bundle.compile()?.catalog == Catalog::default();
    ensure!(!is_empty, "{} is empty: it declares no job type or export source", path.display());
    Ok(bundle)
}

/// Reads `explicit_path` if given, otherwise `jobspine.toml` if it exists, otherwise the starter configuration.
pub fn read_config_or_starter(explicit_path: Option<&Path>) -> Result<Bundle> {
    match explicit_path.or(Some(Path::new(DEFAULT_PATH)).filter(|path| path.exists())) {
        Some(path) => Bundle::read(path),
        None => Ok(Bundle {
            toml: STARTER_CONFIG.into(),
            files: [(STARTER_SCHEMA.0.into(), STARTER_SCHEMA.1.into())].into(),
        }),
    }
}

pub fn write_starter_config() -> Result<()> {
    let files = [(DEFAULT_PATH, STARTER_CONFIG), STARTER_SCHEMA];
    for (name, _) in files {
        ensure!(!Path::new(name).exists(), "{name} already exists, and was left as it is");
    }
    for (name, text) in files {
        std::fs::File::create_new(name)
            .and_then(|mut file| file.write_all(text.as_bytes()))
            .with_context(|| format!("writing {name}"))?;
    }
    output::print_line(
        "Wrote jobspine.toml and prompt.schema.json. Next: jobspine run generation --set prompt=\"Hello\"",
    )
}

pub fn check_config(file: &FileArgs, out: Output) -> Result<()> {
    let compiled = file.read_config()?.compile()?;
    let rows = compiled.definitions.iter().map(|definition| {
        json!({
            "job_type": definition.name,
            "versions": Vec::from_iter(definition.schemas.keys()),
            "definition_sha256": definition.sha256(),
            "models": definition.models,
        })
    });
    compiled.warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));
    eprintln!("The configuration is valid.");
    out.print_table(&rows.collect::<Vec<_>>(), "job_type versions definition_sha256")?;
    if out.json || compiled.models.is_empty() {
        return Ok(());
    }
    output::print_line("\nPrices, in USD per million tokens:")?;
    let rows = Vec::from_iter(compiled.models.iter().flat_map(|(name, model)| list_price_rows(name, &model.price)));
    out.print_table(&rows, "model ref above_input_tokens input cache_read cache_write cache_write_extended output")
}

/// One row for the base rates and one for each context tier, with the rates that are really charged.
fn list_price_rows(model_name: &str, price: &Price) -> Vec<Value> {
    let tiers = price.context_tiers.iter().map(|tier| (tier.above_input_tokens, &tier.rates));
    let rows = [(0, &price.rates)].into_iter().chain(tiers).map(|(above_input_tokens, rates)| {
        json!({
            "model": model_name, "ref": price.reference, "above_input_tokens": above_input_tokens,
            "input": rates.input, "output": rates.output, "cache_write_extended": rates.cache_write_extended,
            "cache_read": rates.cache_read.unwrap_or(rates.input), "cache_write": rates.cache_write.unwrap_or(rates.input),
        })
    });
    rows.collect()
}

#[derive(Clone, Copy, PartialEq)]
pub enum PushMode {
    Apply,
    /// Computes the changes without applying them.
    DryRun,
}

/// Returns the changes, and prints the stack's warnings.
pub async fn push_config(client: &Client, bundle: &Bundle, mode: PushMode) -> Result<Value> {
    let dry_run = mode == PushMode::DryRun;
    let applied = client.send_json(Method::PUT, &format!("/admin/v1/config?dry_run={dry_run}"), bundle).await?;
    applied["warnings"]
        .as_array()
        .into_iter()
        .flatten()
        .for_each(|warning| eprintln!("warning: {}", output::format_value(warning)));
    Ok(applied)
}

pub async fn apply_config(args: ApplyArgs, out: Output) -> Result<()> {
    let (bundle, client) = (args.file.read_config()?, Client::from_environment()?);
    let mut is_diff_shown = false;
    if let Some(stack) = client.credentials.implicit_stack.as_ref().filter(|_| !args.diff) {
        eprintln!("This replaces the configuration of {stack}.");
        if !args.yes && std::io::stdin().is_terminal() {
            let changes = format_changes(&push_config(&client, &bundle, PushMode::DryRun).await?);
            changes.iter().for_each(|change| eprintln!("{change}"));
            if !changes.is_empty() {
                require_confirmation("Apply these changes?")?;
            }
            is_diff_shown = true;
        }
    }
    let mode = if args.diff { PushMode::DryRun } else { PushMode::Apply };
    let applied = push_config(&client, &bundle, mode).await?;
    if out.json {
        return out.print_json(&applied);
    }
    let (changes, url) = (format_changes(&applied), &client.credentials.url);
    changes.iter().filter(|_| !is_diff_shown).try_for_each(output::print_line)?;
    match changes.len() {
        0 => output::print_line(format!("No changes: {url} has this configuration.")),
        _ if args.diff => output::print_line(format!("Not applied. Without --diff, this changes {url}.")),
        _ => output::print_line(format!("Applied to {url}. Jobs that were already accepted keep their definitions.")),
    }
}

fn format_changes(applied: &Value) -> Vec<String> {
    let format_change = |change: &Value| {
        let (path, from, to) = (output::format_value(&change["path"]), &change["from"], &change["to"]);
        match (from.is_null(), to.is_null()) {
            (true, _) if to.is_object() => format!("+ {path}"),
            (true, _) => format!("+ {path} = {to}"),
            (_, true) => format!("- {path}"),
            _ => format!("~ {path}: {from} -> {to}"),
        }
    };
    applied["changes"].as_array().into_iter().flatten().map(format_change).collect()
}
