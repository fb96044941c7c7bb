//! Starts the embedded stack with its model, configuration and API key, for `run` and `dev`.

use std::sync::Arc;

use anyhow::{Context, Result};
use http::Method;
use jobspine::{config::Bundle, signing::ApiKey};
use jobspine_local::{Options, Stack};
use jobspine_local_model::LocalModel;
use secrecy::ExposeSecret;
use serde_json::json;

use crate::{
    client::{Client, build_http_client},
    config,
    login::{Credentials, read_variables},
};

pub struct EmbeddedStack {
    pub stack: Stack,
    pub client: Client,
    pub model: Arc<LocalModel>,
}

pub async fn start_stack(mut options: Options, bundle: &Bundle) -> Result<EmbeddedStack> {
    let (model, listener) =
        (LocalModel::new(build_http_client()?), tokio::net::TcpListener::bind("127.0.0.1:0").await?);
    options.variables.insert("JOBSPINE_LOCAL_MODEL_URL".into(), format!("http://{}/v1", listener.local_addr()?));
    tokio::spawn(axum::serve(listener, model.router()).into_future());
    let stack = Stack::start(options).await?;

    let admin_key = Some(stack.stores.secrets.get_admin_key().await?.expose_secret().to_owned());
    let mut client = Client::new(Credentials {
        url: stack.url.clone(),
        key: None,
        admin_key,
        adapter_secret: None,
        implicit_stack: None,
    })?;
    config::push_config(&client, bundle, config::PushMode::Apply).await?;
    client.credentials.key = Some(get_or_create_demo_key(&stack, &client).await?);
    Ok(EmbeddedStack { stack, client, model })
}

/// Reuses the previous run's key if it is still valid, so that scripts keep working after a restart.
async fn get_or_create_demo_key(stack: &Stack, client: &Client) -> Result<String> {
    let saved_key = read_variables(&stack.services.data_dir().join("env")).remove("JOBSPINE_KEY");
    if let Some(key) = saved_key.as_deref().and_then(ApiKey::parse)
        && stack.stores.api_keys.get_key(&key.id).await?.is_some_and(|record| record.revoked_at.is_none())
    {
        return Ok(key.text.expose_secret().to_owned());
    }
    let created = client.send_json(Method::POST, "/admin/v1/keys", &json!({"tenant": "demo"})).await?;
    Ok(created["key"].as_str().context("no key was returned")?.to_owned())
}
