//! Tenants' API keys, in the control table.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{
    dynamodb::{DynamoDb, Query, Table, build_key},
    write::Write,
};
use crate::{
    model::{Digest, KeyId, TenantId, Time},
    platform::Cache,
    signing::Ciphertext,
};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct KeyRecord {
    pub key_id: KeyId,
    pub tenant: TenantId,
    pub key_sha256: Digest,
    /// Present if the key must sign its requests.
    pub adapter_secret: Option<Ciphertext>,
    pub created_at: Time,
    pub revoked_at: Option<Time>,
}

pub struct ApiKeyStore {
    db: DynamoDb,
    cache: Cache<KeyId, Option<KeyRecord>>,
}

impl ApiKeyStore {
    pub(super) fn new(db: DynamoDb) -> Self {
        Self { cache: Cache::new(&db.clock), db }
    }

    /// Cached for `cache_ttl`.
    pub async fn get_key(&self, id: &KeyId) -> Result<Option<KeyRecord>> {
        self.cache.get(id, self.db.settings.cache_ttl, || self.get_key_uncached(id)).await
    }

    pub async fn get_key_uncached(&self, id: &KeyId) -> Result<Option<KeyRecord>> {
        self.db.get_record(Table::Control, build_key("key", id)).await
    }

    pub async fn list_keys(&self) -> Result<Vec<KeyRecord>> {
        self.db.query_records(Query::new(Table::Control, "pk", "key")).await
    }

    pub async fn insert_key(&self, record: &KeyRecord) -> Result<()> {
        self.db.try_write(Write::insert(Table::Control, build_key("key", &record.key_id), record)).await.map(drop)
    }

    /// Sets `revoked_at` once. Returns `None` if the key does not exist.
    pub async fn revoke_key(&self, id: &KeyId) -> Result<Option<KeyRecord>> {
        let written = self.db.write_record(Write::revoke(build_key("key", id), self.db.clock.now())).await?;
        self.cache.invalidate(id);
        Ok(written.into_stored())
    }
}
