//! A local receiver that verifies and prints deliveries.

use anyhow::{Context, Result};
use axum::Router;
use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use jobspine::signing::webhook;
use serde_json::{Value, json};

use crate::{
    client::{Client, now},
    output::{self, Output},
};

#[derive(clap::Args)]
pub struct Args {
    #[arg(long, default_value_t = 9000)]
    port: u16,
    /// An endpoint's secret [default: the tenant's, which signs webhook_url notifications]
    #[arg(long, env = "JOBSPINE_WEBHOOK_SECRET", hide_env_values = true)]
    secret: Option<String>,
}

pub async fn receive_webhooks(args: Args, out: Output) -> Result<()> {
    let secret = match args.secret {
        Some(secret) => secret,
        None => Client::from_environment()?.get::<Value>("/v1/webhook-secret").await?["secret"]
            .as_str()
            .context("no secret was returned")?
            .to_owned(),
    };
    let listener = tokio::net::TcpListener::bind(("127.0.0.1", args.port)).await;
    let listener = listener.with_context(|| format!("cannot listen on port {}; pass another --port", args.port))?;
    eprintln!(
        "Listening on http://{}/ (`jobspine dev` needs --allow-private-webhooks to reach it)",
        listener.local_addr()?
    );
    let handle_delivery = async move |headers: HeaderMap, body: Bytes| {
        let now = now().seconds();
        let verified = webhook::verify_standard(&secret, &headers, &body, now)
            .and_then(|()| webhook::verify(&secret, &headers, &body, now));
        let get_header = |name: &str| headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or("-");
        let (id, topic, body) =
            (get_header(webhook::STANDARD_ID), get_header(webhook::TOPIC), String::from_utf8_lossy(&body));
        let error = verified.as_ref().err().map(ToString::to_string);
        let _ = output::print_line(match &error {
            _ if out.json => {
                json!({"verified": error.is_none(), "fault": error, "event_id": id, "topic": topic, "body": body})
                    .to_string()
            }
            None => output::sanitize_text(&format!("verified  {topic}  {id}  {body}")),
            Some(error) => output::sanitize_text(&format!("REFUSED   {topic}  {id}  {error}")),
        });
        if verified.is_ok() { StatusCode::NO_CONTENT } else { StatusCode::UNAUTHORIZED }
    };
    Ok(axum::serve(listener, Router::new().fallback(handle_delivery)).await?)
}
