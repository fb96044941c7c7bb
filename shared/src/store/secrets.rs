//! Secrets Manager.

use std::sync::Arc;

use anyhow::{Context, Result};
use aws_sdk_secretsmanager::error::SdkError;
use http::{HeaderMap, HeaderName, HeaderValue};
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use tokio::sync::OnceCell;

use crate::{
    config::HeaderSource,
    model::{Error, OrFatal},
    platform::{Cache, Clients, Clock, Settings},
    signing::{DataKey, SigningKey},
};

/// Names a secret for [`Store::secret`](crate::Store::secret).
#[derive(Debug, Clone, Copy)]
pub enum SecretName<'a> {
    /// The secret that `jobspine secrets set NAME` stored.
    Provider(&'a str),
}

/// Any secret of a stack, including those that handler code cannot name.
#[derive(Debug, Clone, Copy)]
pub enum StackSecret<'a> {
    Signing,
    /// JSON with the stack's `url` and the admin `key`, which is all that `jobspine login` needs.
    Admin,
    Data,
    Provider(&'a str),
}

impl<'a> From<SecretName<'a>> for StackSecret<'a> {
    fn from(SecretName::Provider(name): SecretName<'a>) -> Self {
        Self::Provider(name)
    }
}

impl StackSecret<'_> {
    pub fn to_id(self, prefix: &str) -> String {
        match self {
            Self::Signing => format!("{prefix}signing"),
            Self::Admin => format!("{prefix}admin"),
            Self::Data => format!("{prefix}data"),
            Self::Provider(name) => format!("{prefix}provider/{name}"),
        }
    }
}

pub struct SecretStore {
    clients: Arc<Clients>,
    settings: Arc<Settings>,
    values: Cache<String, Option<SecretString>>,
    signing_key: Cache<String, Arc<SigningKey>>,
    data_key: OnceCell<DataKey>,
}

impl SecretStore {
    pub(super) fn new(clients: Arc<Clients>, settings: Arc<Settings>, clock: &Clock) -> Self {
        Self { clients, settings, values: Cache::new(clock), signing_key: Cache::new(clock), data_key: OnceCell::new() }
    }

    /// Cached for `cache_ttl`.
    pub async fn get_secret(&self, name: StackSecret<'_>) -> Result<Option<SecretString>> {
        let id = name.to_id(&self.settings.secret_prefix);
        self.values.get(&id, self.settings.cache_ttl, || self.read_secret(&id)).await
    }

    /// Returns the headers, and the secrets that they contain. A secret that is not set is a retryable error.
    pub async fn resolve_headers(
        &self,
        sources: impl IntoIterator<Item = (String, HeaderSource)>,
    ) -> Result<(HeaderMap, Vec<SecretString>), Error> {
        let (mut headers, mut secrets) = (HeaderMap::new(), Vec::new());
        for (name, source) in sources {
            let text = match source {
                HeaderSource::Text(text) => text,
                HeaderSource::Secret { secret, prefix } => {
                    let value = self.get_secret(StackSecret::Provider(&secret)).await?.ok_or_else(|| {
                        Error::retry(format!(
                            "the secret {secret} is not set; run `jobspine secrets set {secret}`, or locally export it"
                        ))
                    })?;
                    prefix + secrets.push_mut(value).expose_secret().trim()
                }
            };
            let mut value = HeaderValue::try_from(text)
                .map_err(|_| Error::fatal(format!("the value of the header {name} has a control character")))?;
            value.set_sensitive(true);
            headers.insert(HeaderName::try_from(name).or_fatal()?, value);
        }
        Ok((headers, secrets))
    }

    async fn read_secret(&self, id: &str) -> Result<Option<SecretString>> {
        let output = Box::pin(self.clients.secrets.get_secret_value().secret_id(id).send()).await;
        match output.map_err(SdkError::into_service_error) {
            Ok(output) => Ok(output.secret_string.map(SecretString::from)),
            Err(error) if error.is_resource_not_found_exception() => Ok(None),
            Err(error) => Err(error).with_context(|| format!("reading the secret {id}")),
        }
    }

    /// Needs no permission to read the value.
    pub async fn has_secret(&self, name: StackSecret<'_>) -> Result<bool> {
        let id = name.to_id(&self.settings.secret_prefix);
        let output = Box::pin(self.clients.secrets.describe_secret().secret_id(&id).send()).await;
        match output.map_err(SdkError::into_service_error) {
            Ok(_) => Ok(true),
            Err(error) if error.is_resource_not_found_exception() => Ok(false),
            Err(error) => Err(error).with_context(|| format!("describing the secret {id}")),
        }
    }

    pub async fn put_secret(&self, name: StackSecret<'_>, value: &SecretString) -> Result<()> {
        let (id, client) = (name.to_id(&self.settings.secret_prefix), &self.clients.secrets);
        let put = Box::pin(client.put_secret_value().secret_id(&id).secret_string(value.expose_secret()).send()).await;
        match put.map_err(SdkError::into_service_error) {
            Ok(_) => {}
            Err(error) if error.is_resource_not_found_exception() => {
                let create = client.create_secret().name(&id).secret_string(value.expose_secret());
                Box::pin(create.send()).await.with_context(|| format!("creating the secret {id}"))?;
            }
            Err(error) => return Err(error).with_context(|| format!("writing the secret {id}")),
        }
        self.values.invalidate(&id);
        self.signing_key.invalidate(&id);
        Ok(())
    }

    pub async fn get_signing_key(&self) -> Result<Arc<SigningKey>> {
        let id = StackSecret::Signing.to_id(&self.settings.secret_prefix);
        let load = || async {
            Ok(Arc::new(SigningKey::from_secret(&self.read_secret(&id).await?.context("the signing key is missing")?)))
        };
        self.signing_key.get(&id, self.settings.cache_ttl, load).await
    }

    pub async fn get_data_key(&self) -> Result<&DataKey> {
        let load = || async {
            Ok(DataKey::from_secret(&self.get_secret(StackSecret::Data).await?.context("the data key is missing")?))
        };
        self.data_key.get_or_try_init(load).await
    }

    pub async fn get_admin_key(&self) -> Result<SecretString> {
        #[derive(Deserialize)]
        struct Login {
            key: SecretString,
        }
        let secret = self.get_secret(StackSecret::Admin).await?.context("the admin key is missing")?;
        // The parser's error is dropped because it may quote the secret.
        let login = serde_json::from_str::<Login>(secret.expose_secret()).ok();
        Ok(login.context("the admin secret is not JSON with a `key`")?.key)
    }
}
