//! Webhook endpoints and signing secrets, in the webhooks table.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};
use schemars::JsonSchema;
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Serialize};

use super::{
    dynamodb::{DynamoDb, Item, Query, Table, build_key},
    secrets::SecretStore,
    subscriptions::SubscriptionCache,
    write::Write,
};
use crate::{
    model::{EndpointId, KeyId, TenantId, Time, Topic, limits},
    signing::{Ciphertext, DataKey, webhook},
};

/// The timeout of the gate.
const MAX_INSERT_DURATION: std::time::Duration = std::time::Duration::from_secs(30);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum EndpointStatus {
    Enabled,
    Disabled,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Endpoint {
    pub endpoint_id: EndpointId,
    pub tenant: TenantId,
    pub key_id: KeyId,
    pub url: String,
    pub topics: Vec<Topic>,
    pub headers: Option<Ciphertext>,
    pub secret: SigningSecret,
    pub status: EndpointStatus,
    /// Incremented when the tenant changes the endpoint, so an attempt that started earlier is not counted against it.
    pub generation: u32,
    /// Changes with every write.
    pub revision: String,
    pub consecutive_failures: u32,
    pub failing_since: Option<Time>,
    pub created_at: Time,
    /// The keys whose revocation disables the endpoint. `None` in format 1.
    pub editors: Option<BTreeSet<Editor>>,
    /// The keys whose revocation has disabled it since it was last enabled.
    #[serde(default)]
    pub revoked_editors: BTreeSet<KeyId>,
}

/// A key that created or changed an endpoint.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Editor {
    /// Format 1 does not record which key made a change, so it may be any of the tenant's.
    Unknown,
    Key(KeyId),
}

impl Endpoint {
    fn get_editors(&mut self) -> &mut BTreeSet<Editor> {
        let unknown = (self.generation > 0).then_some(Editor::Unknown);
        self.editors.get_or_insert_with(|| unknown.into_iter().chain([Editor::Key(self.key_id.clone())]).collect())
    }

    /// Records a change by `key_id`, and resets the failure count.
    pub fn record_change(&mut self, key_id: &KeyId) {
        self.get_editors().insert(Editor::Key(key_id.clone()));
        (self.generation, self.consecutive_failures, self.failing_since) = (self.generation + 1, 0, None);
    }

    pub fn enable(&mut self) {
        self.status = EndpointStatus::Enabled;
        self.revoked_editors.clear();
    }

    /// Disables the endpoint if `key_id` created or changed it. Returns whether the key's revocation applies to it.
    fn revoke_editor(&mut self, key_id: &KeyId) -> bool {
        let editors = self.get_editors();
        if editors.remove(&Editor::Key(key_id.clone())) | editors.remove(&Editor::Unknown) {
            self.status = EndpointStatus::Disabled;
            self.revoked_editors.insert(key_id.clone());
        }
        self.revoked_editors.contains(key_id)
    }

    pub fn decrypt_headers(&self, key: &DataKey) -> Result<BTreeMap<String, String>> {
        self.headers.as_ref().map_or(Ok(BTreeMap::new()), |ciphertext| key.decrypt(self.tenant.as_str(), ciphertext))
    }

    /// Builds a put that is refused if the stored revision is no longer `self.revision`.
    pub(super) fn build_replacement(&self, revision: &str) -> Write {
        let write = Write::put(Table::Webhooks, build_endpoint_key(&self.tenant, &self.endpoint_id), self);
        write.set("revision", revision).when("#revision = :read").with(":read", &self.revision)
    }
}

/// A webhook secret and, for a day after a rotation, the previous secret.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SigningSecret {
    current: Ciphertext,
    previous: Option<(Ciphertext, Time)>,
}

impl SigningSecret {
    pub fn generate(key: &DataKey, tenant: &TenantId) -> Self {
        Self { current: key.encrypt(tenant.as_str(), &webhook::generate_secret().expose_secret()), previous: None }
    }

    pub fn rotated(&self, key: &DataKey, tenant: &TenantId, now: Time) -> Self {
        Self { previous: Some((self.current.clone(), now + limits::SECRET_OVERLAP)), ..Self::generate(key, tenant) }
    }

    pub fn decrypt_current(&self, key: &DataKey, tenant: &TenantId) -> Result<SecretString> {
        key.decrypt(tenant.as_str(), &self.current)
    }

    /// Whether the previous secret still signs.
    pub fn is_rotating(&self, now: Time) -> bool {
        self.previous.as_ref().is_some_and(|(_, until)| now < *until)
    }

    pub fn decrypt_previous(&self, key: &DataKey, tenant: &TenantId, now: Time) -> Result<Option<SecretString>> {
        let unexpired = self.previous.as_ref().filter(|_| self.is_rotating(now));
        unexpired.map(|(ciphertext, _)| key.decrypt(tenant.as_str(), ciphertext)).transpose()
    }
}

fn build_endpoint_key(tenant: &TenantId, id: &EndpointId) -> Item {
    build_key(format!("endpoints#{tenant}"), id)
}

fn build_endpoints_query(tenant: &TenantId) -> Query {
    Query::new(Table::Webhooks, "pk", format!("endpoints#{tenant}"))
}

fn build_counter_key(tenant: &TenantId) -> Item {
    build_key(format!("endpoint-count#{tenant}"), "-")
}

fn build_secret_key(tenant: &TenantId) -> Item {
    build_key(format!("secret#{tenant}"), "-")
}

pub struct EndpointStore {
    db: DynamoDb,
    secrets: Arc<SecretStore>,
    subscriptions: SubscriptionCache,
}

impl EndpointStore {
    pub(super) fn new(db: DynamoDb, secrets: Arc<SecretStore>) -> Self {
        Self { subscriptions: SubscriptionCache::new(db.clone()), db, secrets }
    }

    pub async fn get_endpoint(&self, tenant: &TenantId, id: &EndpointId) -> Result<Option<Endpoint>> {
        self.db.get_record(Table::Webhooks, build_endpoint_key(tenant, id)).await
    }

    pub async fn list_endpoints(&self, tenant: &TenantId) -> Result<Vec<Endpoint>> {
        self.db.query_records(build_endpoints_query(tenant)).await
    }

    /// Returns the endpoints, including disabled ones, that existed at `at` and subscribe to `topic`.
    pub async fn list_subscribers(&self, tenant: &TenantId, topic: &Topic, at: Time) -> Result<Vec<EndpointId>> {
        self.subscriptions.list_subscribers(tenant, topic, at, build_endpoints_query(tenant)).await
    }

    /// Returns false if the tenant has its maximum number of endpoints.
    pub async fn insert_endpoint(&self, endpoint: &Endpoint) -> Result<bool> {
        if !self.reserve_endpoint(&endpoint.tenant).await? {
            return Ok(false);
        }
        self.subscriptions.announce_change().await?;
        let key = build_endpoint_key(&endpoint.tenant, &endpoint.endpoint_id);
        self.db.try_write(Write::insert(Table::Webhooks, key, endpoint)).await.map(|_| true)
    }

    /// Increments the tenant's endpoint counter within the limit. A crash can leave the counter too high, and format 1
    /// has none, so a refusal recounts the endpoints once no insert can still be in flight.
    async fn reserve_endpoint(&self, tenant: &TenantId) -> Result<bool> {
        let (now, limit) = (self.db.clock.now(), limits::ENDPOINTS_PER_TENANT);
        let update = Write::update(Table::Webhooks, build_counter_key(tenant)).set("changed_at", now);
        let increment = update.clone().add("endpoint_count", 1).when("#endpoint_count < :limit").with(":limit", limit);
        if self.db.try_write(increment.clone()).await? {
            return Ok(true);
        }
        let recount = update.set("endpoint_count", self.db.count_items(build_endpoints_query(tenant), limit).await?);
        let recount = recount.when("attribute_not_exists(#changed_at) OR #changed_at < :settled");
        self.db.try_write(recount.with(":settled", now - MAX_INSERT_DURATION)).await?;
        self.db.try_write(increment).await
    }

    /// Applies `change` with optimistic concurrency. Returns `None` if the endpoint does not exist.
    pub async fn update_endpoint(
        &self,
        tenant: &TenantId,
        id: &EndpointId,
        change: impl Fn(&mut Endpoint),
    ) -> Result<Option<Endpoint>> {
        let revision = crate::model::random_hex::<8>();
        let mut stored = self.get_endpoint(tenant, id).await?;
        while let Some(mut endpoint) = stored.take_if(|endpoint| endpoint.revision != revision) {
            let old_topics = endpoint.topics.clone();
            change(&mut endpoint);
            if endpoint.topics != old_topics {
                self.subscriptions.announce_change().await?;
            }
            stored = self.db.write_record(endpoint.build_replacement(&revision)).await?.into_stored();
        }
        Ok(stored)
    }

    /// Disables and returns the endpoints that the revoked key `key_id` created or changed. It is idempotent.
    pub async fn disable_endpoints_of_key(&self, tenant: &TenantId, key_id: &KeyId) -> Result<Vec<Endpoint>> {
        let mut endpoints = self.list_endpoints(tenant).await?;
        endpoints.retain_mut(|endpoint| endpoint.revoke_editor(key_id));
        let updates = endpoints.iter().map(|endpoint| {
            self.update_endpoint(tenant, &endpoint.endpoint_id, |endpoint| _ = endpoint.revoke_editor(key_id))
        });
        let updated: Vec<_> = stream::iter(Vec::from_iter(updates)).buffered(32).try_collect().await?;
        Ok(updated.into_iter().flatten().collect())
    }

    pub async fn delete_endpoint(&self, tenant: &TenantId, id: &EndpointId) -> Result<()> {
        self.subscriptions.announce_change().await?;
        let delete = Write::delete(Table::Webhooks, build_endpoint_key(tenant, id)).when("attribute_exists(#pk)");
        if self.db.try_write(delete).await? {
            let decrement = Write::update(Table::Webhooks, build_counter_key(tenant)).add("endpoint_count", -1);
            self.db.try_write(decrement.when("#endpoint_count > :none").with(":none", 0)).await?;
        }
        Ok(())
    }

    /// Returns the secret that signs a tenant's `webhook_url` notifications. It is generated on first use.
    pub async fn get_tenant_secret(&self, tenant: &TenantId) -> Result<SigningSecret> {
        if let Some(secret) = self.db.get_record(Table::Webhooks, build_secret_key(tenant)).await? {
            return Ok(secret);
        }
        let generated = SigningSecret::generate(self.secrets.get_data_key().await?, tenant);
        self.db.write_or_get(Write::insert(Table::Webhooks, build_secret_key(tenant), &generated)).await
    }

    /// Of two concurrent rotations, one is applied, and both return its secret.
    pub async fn rotate_tenant_secret(&self, tenant: &TenantId) -> Result<SigningSecret> {
        let old = self.get_tenant_secret(tenant).await?;
        let new = old.rotated(self.secrets.get_data_key().await?, tenant, self.db.clock.now());
        let write = Write::put(Table::Webhooks, build_secret_key(tenant), &new)
            .when("#current = :old")
            .with(":old", old.current);
        self.db.write_or_get(write).await
    }
}
