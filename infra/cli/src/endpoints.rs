//! `endpoints` and `events`.

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::Result;
use http::Method;
use jobspine::model::{EndpointId, EventId, TenantId, Time, Topic};
use serde_json::{json, value::to_raw_value};

use crate::{client::Client, input::read_json, output::Output};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Create an endpoint. Its secret is shown once
    Create {
        url: String,
        /// job.completed, job.failed, *, or any that the operator publishes
        #[arg(long = "topic", alias = "topics", value_delimiter = ',', default_value = "*")]
        topics: Vec<Topic>,
        #[arg(long = "header", value_name = "NAME: VALUE", value_parser = parse_header)]
        headers: Vec<(String, String)>,
    },
    /// List endpoints
    List {
        /// As the operator, whose endpoints
        #[arg(long)]
        tenant: Option<TenantId>,
    },
    /// Show an endpoint
    Show { id: EndpointId },
    /// Change an endpoint. Topics and headers, if given, replace the old ones
    Update {
        id: EndpointId,
        #[arg(long)]
        url: Option<String>,
        #[arg(long = "topic", value_delimiter = ',')]
        topics: Option<Vec<Topic>>,
        #[arg(long = "header", value_name = "NAME: VALUE", value_parser = parse_header)]
        headers: Option<Vec<(String, String)>>,
    },
    /// Delete an endpoint
    Delete {
        id: EndpointId,
        /// As the operator, whose endpoint
        #[arg(long)]
        tenant: Option<TenantId>,
    },
    /// As the operator, disable a tenant's endpoint
    Disable {
        id: EndpointId,
        #[arg(long)]
        tenant: TenantId,
    },
    /// Print an endpoint's attempt log, newest first
    Attempts {
        id: EndpointId,
        #[arg(long, default_value_t = 50)]
        limit: usize,
    },
    /// Enable an endpoint that was disabled
    Enable { id: EndpointId },
    /// Send a test event
    Test { id: EndpointId },
    /// Send one event again, or all that were missed since a time
    Replay {
        id: EndpointId,
        #[arg(long, conflicts_with = "since", required_unless_present = "since")]
        event_id: Option<EventId>,
        #[arg(long)]
        since: Option<Time>,
    },
    /// Print the secret that signs notifications to a job's webhook_url
    Secret,
    /// Replace an endpoint's secret or, with no id, the webhook_url secret. The old one also signs for 24 hours
    RotateSecret { id: Option<EndpointId> },
}

#[derive(clap::Subcommand)]
pub enum EventsCommand {
    /// Publish an event to a tenant's endpoints
    Publish {
        tenant: TenantId,
        topic: Topic,
        /// A JSON file, or - for standard input
        payload: PathBuf,
        /// Makes the command idempotent
        #[arg(long)]
        event_id: Option<EventId>,
    },
}

pub const COLUMNS: &str = "endpoint_id status consecutive_failures topics url";

/// Returns the operator API's path if `tenant` is given, and otherwise the tenant API's.
fn build_list_path(tenant: Option<TenantId>) -> String {
    tenant.map_or("/v1/endpoints".to_owned(), |tenant| format!("/admin/v1/tenants/{tenant}/endpoints"))
}

fn parse_header(text: &str) -> Result<(String, String), &'static str> {
    text.split_once(':')
        .map(|(name, value)| (name.trim().to_owned(), value.trim().to_owned()))
        .ok_or("expected NAME: VALUE")
}

pub async fn run_endpoints_command(command: Command, client: &Client, out: Output) -> Result<()> {
    let endpoint_path = |id: &EndpointId, suffix: &str| format!("/v1/endpoints/{id}{suffix}");
    let post = async |path: &str| out.print_fields(&client.send_json(Method::POST, path, &()).await?);
    match command {
        Command::Create { url, topics, headers } => {
            let body = json!({"url": url, "topics": topics, "headers": BTreeMap::from_iter(headers)});
            out.print_fields(&client.send_json(Method::POST, "/v1/endpoints", &body).await?)
        }
        Command::List { tenant } => {
            out.print_table(&client.list_rows(&build_list_path(tenant), &(), usize::MAX).await?, COLUMNS)
        }
        Command::Show { id } => out.print_fields(&client.get(&endpoint_path(&id, "")).await?),
        Command::Update { id, url, topics, headers } => {
            let body = json!({"url": url, "topics": topics, "headers": headers.map(BTreeMap::from_iter)});
            out.print_fields(&client.send_json(Method::PATCH, &endpoint_path(&id, ""), &body).await?)
        }
        Command::Disable { id, tenant } => post(&format!("{}/{id}/disable", build_list_path(Some(tenant)))).await,
        Command::Delete { id, tenant } => client
            .send_json(Method::DELETE, &format!("{}/{id}", build_list_path(tenant)), &())
            .await
            .and_then(|_| out.print_success("Deleted.")),
        Command::Attempts { id, limit } => out.print_table(
            &client.list_rows(&endpoint_path(&id, "/attempts"), &(), limit).await?,
            "ts_utc event_id topic attempt status code duration_ms",
        ),
        Command::Enable { id } => post(&endpoint_path(&id, "/enable")).await,
        Command::Test { id } => post(&endpoint_path(&id, "/test")).await,
        Command::Replay { id, event_id, since } => {
            let (mut body, mut replayed_count) = (json!({"event_id": event_id, "since": since}), 0);
            loop {
                let mut page = client.send_json(Method::POST, &endpoint_path(&id, "/replay"), &body).await?;
                (body["cursor"], replayed_count) =
                    (page["next_cursor"].take(), replayed_count + page["replayed"].as_u64().unwrap_or(0));
                if body["cursor"].is_null() {
                    return out.print_fields(&json!({"replayed": replayed_count}));
                }
            }
        }
        Command::Secret => out.print_fields(&client.get("/v1/webhook-secret").await?),
        Command::RotateSecret { id } => {
            post(&id.map_or("/v1/webhook-secret/rotate".to_owned(), |id| endpoint_path(&id, "/rotate-secret"))).await
        }
    }
}

pub async fn run_events_command(command: EventsCommand, client: &Client, out: Output) -> Result<()> {
    let EventsCommand::Publish { tenant, topic, payload, event_id } = command;
    // The payload is delivered byte for byte, and a `Value` would rewrite its numbers.
    let body = BTreeMap::from([
        ("tenant", to_raw_value(&tenant)?),
        ("topic", to_raw_value(&topic)?),
        ("payload", read_json(&payload)?),
        ("event_id", to_raw_value(&event_id)?),
    ]);
    let response = client.send(|| Ok(client.build_request(Method::POST, "/admin/v1/events")?.json(&body))).await?;
    out.print_fields(&response.json().await?)
}
