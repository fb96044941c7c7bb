//! Provider API keys, the admin key and the signing key.

use std::{io::IsTerminal, path::Path};

use anyhow::{Context, Result};
use http::Method;
use jobspine::model::limits;
use serde_json::json;

use crate::{client::Client, input::read_text, login, output::Output};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Store a provider's key, read from standard input or a prompt
    Set {
        #[arg(value_parser = parse_name)]
        name: String,
    },
    /// Replace the admin key
    RotateAdminKey,
    /// Sign new envelopes with a new key. Old ones still verify
    RotateSigningKey,
    /// List the signing keys
    SigningKeys,
    /// Remove a retired signing key from the key set, so that its envelopes no longer verify
    RevokeSigningKey {
        #[arg(value_parser = parse_name, allow_hyphen_values = true)]
        kid: String,
    },
}

fn parse_name(text: &str) -> Result<String, &'static str> {
    limits::is_name(text).then(|| text.to_owned()).ok_or("expected 1 to 64 of A-Z a-z 0-9 _ -")
}

pub async fn run_secrets_command(command: Command, client: &Client, out: Output) -> Result<()> {
    match command {
        Command::Set { name } => {
            // The value is never a command-line argument, which would be saved in the shell's history.
            let value = if std::io::stdin().is_terminal() {
                eprint!("{name}: ");
                console::Term::stderr().read_secure_line()?
            } else {
                read_text(Path::new("-"))?
            };
            client.send_json(Method::PUT, &format!("/admin/v1/secrets/{name}"), &json!({"value": value})).await?;
            out.print_success("Stored. Workers use it within 15 seconds.")
        }
        Command::RotateAdminKey => {
            let rotated = client.send_json(Method::POST, "/admin/v1/admin-key/rotate", &()).await?;
            out.print_fields(&rotated)?;
            login::replace_admin_key(&client.credentials.url, rotated["key"].as_str().context("no key was returned")?)
        }
        Command::RotateSigningKey => {
            out.print_fields(&client.send_json(Method::POST, "/admin/v1/signing-keys/rotate", &()).await?)
        }
        Command::SigningKeys => out.print_table(
            &client.list_rows("/admin/v1/signing-keys", &(), usize::MAX).await?,
            "jwk/kid created_at revoked_at",
        ),
        Command::RevokeSigningKey { kid } => {
            client.send_json(Method::DELETE, &format!("/admin/v1/signing-keys/{kid}"), &()).await?;
            out.print_success("Revoked. Its envelopes no longer verify.")
        }
    }
}
