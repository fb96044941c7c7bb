//! Routes that apply and return the configuration.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use axum::{Json, extract::State};
use futures::future::try_join_all;
use jobspine::{
    api::{ApiResult, Body, Operation, Params},
    config::{Bundle, Compiled, Provider, Work},
    model::{Digest, Rejection, Time},
    store::{StackSecret, Stores},
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{AdminRoutes, AdminState, audit::Auditor};

pub fn add_routes(api: AdminRoutes) -> AdminRoutes {
    let apply_op = Operation::new("PUT /admin/v1/config", "apply_config", "Apply a configuration");
    api.with(apply_config, apply_op.query::<ApplyQuery>().body::<Bundle>().response::<ApplyResult>(200)).with(
        get_config,
        Operation::new("GET /admin/v1/config", "get_config", "The active configuration").response::<Config>(200),
    )
}

#[derive(Deserialize, JsonSchema)]
struct ApplyQuery {
    /// Returns the changes without applying them.
    dry_run: Option<bool>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Applied")]
struct ApplyResult {
    changes: Vec<Change>,
    warnings: Vec<String>,
}

#[derive(Serialize, JsonSchema)]
struct Change {
    path: String,
    from: Option<Value>,
    to: Option<Value>,
}

#[derive(Serialize, JsonSchema)]
struct Config {
    job_types: Vec<JobType>,
    /// Each has `name`, `columns` and `scoped`.
    export_sources: Vec<Value>,
    /// As configured, with `name` and `next_at`.
    schedules: Vec<Value>,
    warnings: Vec<String>,
}

#[derive(Serialize, JsonSchema)]
struct JobType {
    name: String,
    definition_sha256: Digest,
    schemas: BTreeMap<String, Value>,
}

async fn load_active_config(stores: &Stores) -> anyhow::Result<Compiled> {
    let catalog = stores.config.get_catalog_within(Duration::ZERO).await?;
    let definitions =
        try_join_all(catalog.job_types.values().map(|sha256| stores.config.get_definition(sha256))).await?;
    let definitions = definitions.iter().map(|it| (**it).clone()).collect();
    Ok(Compiled { catalog: (*catalog).clone(), definitions, ..Compiled::default() })
}

async fn apply_config(
    State(admin): AdminState,
    auditor: Auditor,
    Params(query): Params<ApplyQuery>,
    body: Body,
) -> ApiResult<Json<ApplyResult>> {
    let new = body.json::<Bundle>()?.compile().map_err(|errors| Rejection::structure("/toml", errors))?;
    let (old, warnings) = futures::try_join!(load_active_config(&admin.stores), collect_warnings(&admin.stores, &new))?;
    let mut changes = Vec::new();
    collect_changes("", Some(&build_config_tree(&old)), Some(&build_config_tree(&new)), &mut changes);
    if query.dry_run != Some(true) {
        // Only the names of the changed entries, because a changed value may be a prompt or a header.
        let entries = changes.iter().map(|change| change.path.split('.').take(2).collect::<Vec<_>>().join("."));
        let entries = Vec::from_iter(entries.collect::<BTreeSet<_>>());
        auditor.record_action(json!({"changed": entries.join(",")})).await?;
        admin.stores.config.apply_config(&new).await?;
    }
    Ok(Json(ApplyResult { changes, warnings }))
}

/// Builds one JSON tree of the configuration. Steps are keyed by name, so that a change's path names its step.
fn build_config_tree(config: &Compiled) -> Value {
    let mut catalog = config.catalog.clone();
    catalog.schedules.values_mut().for_each(|schedule| schedule.starts_at = None);
    let mut tree = json!(catalog);
    for definition in &config.definitions {
        let mut entry = json!(definition);
        if let Work::Pipeline(pipeline) = &definition.work {
            entry["work"] = pipeline.steps.iter().map(|step| step.name.as_str()).collect();
            entry["result"] = json!(pipeline.result);
            pipeline.steps.iter().for_each(|step| entry["steps"][&step.name] = json!(step));
        }
        tree["job_types"][&definition.name] = entry;
    }
    tree
}

fn collect_changes(path: &str, old: Option<&Value>, new: Option<&Value>, changes: &mut Vec<Change>) {
    match (old, new) {
        (Some(Value::Object(old)), Some(Value::Object(new))) => {
            for name in old.keys().chain(new.keys()).collect::<BTreeSet<_>>() {
                collect_changes(
                    format!("{path}.{name}").trim_start_matches('.'),
                    old.get(name),
                    new.get(name),
                    changes,
                );
            }
        }
        _ if old != new => changes.push(Change { path: path.to_owned(), from: old.cloned(), to: new.cloned() }),
        _ => {}
    }
}

/// Returns the warnings of `config`, and one for each secret or model that `config` requires and this stack does not have.
async fn collect_warnings(stores: &Stores, config: &Compiled) -> anyhow::Result<Vec<String>> {
    let mut warnings = config.warnings.clone();
    for name in config.definitions.iter().flat_map(|definition| definition.list_secret_names()).collect::<BTreeSet<_>>()
    {
        if !stores.secrets.has_secret(StackSecret::Provider(name)).await? {
            warnings.push(format!("the secret {name} is not set; run `jobspine secrets set {name}`"));
        }
    }
    for definition in config.definitions.iter().filter(|_| !stores.settings.is_embedded) {
        if definition.models.values().any(|model| model.provider == Provider::Local) {
            warnings
                .push(format!("`{}` names the embedded model, which a deployed stack does not have", definition.name));
        }
    }
    Ok(warnings)
}

async fn get_config(State(admin): AdminState) -> ApiResult<Json<Config>> {
    let config = load_active_config(&admin.stores).await?;
    let (warnings, catalog) = (collect_warnings(&admin.stores, &config).await?, &config.catalog);
    let describe_source =
        |name| catalog.source(name).map(|it| json!({"name": name, "columns": it.columns, "scoped": it.scoped}));
    let schedules = catalog.schedules.iter().map(|(name, schedule)| {
        let next_at: Option<Time> =
            schedule.list_occurrences(admin.stores.clock.now()).ok().and_then(|mut times| times.next());
        let mut entry = json!(schedule);
        (entry["name"], entry["next_at"]) = (json!(name), json!(next_at));
        entry
    });
    let job_types = config.definitions.iter().map(|it| JobType {
        name: it.name.clone(),
        definition_sha256: it.sha256(),
        schemas: it.schemas.clone(),
    });
    let export_sources = catalog.source_names().filter_map(describe_source).collect();
    Ok(Json(Config { job_types: job_types.collect(), export_sources, schedules: schedules.collect(), warnings }))
}
