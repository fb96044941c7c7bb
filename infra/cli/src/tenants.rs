//! Tenants and their keys.

use anyhow::Result;
use http::Method;
use jobspine::model::{KeyId, TenantId};
use serde_json::{Map, Value, json};

use crate::{
    client::Client,
    endpoints,
    output::{self, Output},
};

#[derive(clap::Subcommand)]
pub enum TenantsCommand {
    /// List tenants and their limits
    List,
    /// Create a tenant or change its limits. Omitted options keep their values
    Set {
        tenant: TenantId,
        #[arg(long)]
        rate_per_s: Option<u32>,
        /// The maximum number of unfinished jobs, or `none`
        #[arg(long)]
        max_backlog: Option<String>,
        /// An amount, or `none`
        #[arg(long)]
        monthly_budget_usd: Option<String>,
        #[arg(long, num_args = 0..=1, default_missing_value = "true")]
        suspended: Option<bool>,
    },
}

#[derive(clap::Subcommand)]
pub enum KeysCommand {
    /// Create a key, and the tenant if it is new. The key is shown once
    Create {
        tenant: TenantId,
        /// Require every change to be signed with an adapter secret. It is the default when replacing a signed key
        #[arg(long)]
        signed: bool,
        /// Require no signature, even when replacing a signed key
        #[arg(long, conflicts_with = "signed")]
        unsigned: bool,
    },
    /// List keys
    List,
    /// Revoke a key, and disable the endpoints that it created or changed
    Revoke { key_id: KeyId },
}

pub async fn run_tenants_command(command: TenantsCommand, client: &Client, out: Output) -> Result<()> {
    let TenantsCommand::Set { tenant, rate_per_s, max_backlog, monthly_budget_usd, suspended } = command else {
        return out.print_table(
            &client.list_rows("/admin/v1/tenants", &(), usize::MAX).await?,
            "tenant rate_per_s max_backlog monthly_budget_usd suspended",
        );
    };
    let parse_limit = |text: String, value: fn(String) -> Value| if text == "none" { Value::Null } else { value(text) };
    let options = [
        ("rate_per_s", rate_per_s.map(Value::from)),
        (
            "max_backlog",
            max_backlog.map(|text| parse_limit(text, |text| text.parse::<u32>().map_or(text.into(), Value::from))),
        ),
        ("monthly_budget_usd", monthly_budget_usd.map(|text| parse_limit(text, Value::from))),
        ("suspended", suspended.map(Value::from)),
    ];
    let body: Map<String, Value> =
        options.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))).collect();
    // `send_json` would omit the nulls that remove a limit.
    let response = client
        .send(|| Ok(client.build_request(Method::PUT, &format!("/admin/v1/tenants/{tenant}"))?.json(&body)))
        .await?;
    out.print_fields(&response.json().await?)
}

pub async fn run_keys_command(command: KeysCommand, client: &Client, out: Output) -> Result<()> {
    match command {
        KeysCommand::Create { tenant, signed, unsigned } => out.print_fields(
            &client
                .send_json(
                    Method::POST,
                    "/admin/v1/keys",
                    &json!({"tenant": tenant, "signed": (signed || unsigned).then_some(signed)}),
                )
                .await?,
        ),
        KeysCommand::List => out.print_table(
            &client.list_rows("/admin/v1/keys", &(), usize::MAX).await?,
            "key_id tenant signed created_at revoked_at",
        ),
        KeysCommand::Revoke { key_id } => {
            let revoked = client.send_json(Method::DELETE, &format!("/admin/v1/keys/{key_id}"), &()).await?;
            let disabled = revoked["disabled_endpoints"].as_array().map_or(&[][..], Vec::as_slice);
            let disabled_count = revoked["disabled_count"].as_u64().unwrap_or(0);
            if out.json {
                return out.print_json(&json!({"ok": true, "key_id": key_id, "disabled_endpoints": disabled, "disabled_count": disabled_count}));
            }
            output::print_line("Revoked. It stops working within 15 seconds.")?;
            eprintln!("If the key leaked, the tenant must also run `jobspine endpoints rotate-secret`.");
            if !disabled.is_empty() {
                output::print_line(
                    "It created or changed these endpoints, which are disabled until the tenant enables them:",
                )?;
                out.print_table(disabled, endpoints::COLUMNS)?;
            }
            if disabled_count > disabled.len() as u64 {
                output::print_line(format!(
                    "The table shows {} of {disabled_count} disabled endpoints.",
                    disabled.len()
                ))?;
            }
            Ok(())
        }
    }
}
