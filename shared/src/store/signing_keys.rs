//! The public keys that verify envelopes, in the control table.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    dynamodb::{DynamoDb, Query, Table, build_key},
    write::Write,
};
use crate::{
    model::Time,
    platform::Cache,
    signing::{Jwk, Jwks},
};

/// The public part of a key that has signed envelopes.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct PublishedKey {
    pub jwk: Jwk,
    pub created_at: Time,
    pub revoked_at: Option<Time>,
}

pub struct SigningKeyStore {
    db: DynamoDb,
    cache: Cache<(), Arc<Jwks>>,
}

impl SigningKeyStore {
    pub(super) fn new(db: DynamoDb) -> Self {
        Self { cache: Cache::new(&db.clock), db }
    }

    pub async fn list_keys(&self) -> Result<Vec<PublishedKey>> {
        self.db.query_records(Query::new(Table::Control, "pk", "signing-key")).await
    }

    /// Returns the keys that are not revoked, as read at most `max_age` ago.
    pub async fn get_jwks_within(&self, max_age: Duration) -> Result<Arc<Jwks>> {
        let load = || async {
            let active = self.list_keys().await?.into_iter().filter(|key| key.revoked_at.is_none());
            Ok(Arc::new(Jwks { keys: active.map(|key| key.jwk).collect() }))
        };
        self.cache.get(&(), max_age, load).await
    }

    pub async fn publish_key(&self, jwk: &Jwk) -> Result<()> {
        let record = PublishedKey { jwk: jwk.clone(), created_at: self.db.clock.now(), revoked_at: None };
        self.db.try_write(Write::insert(Table::Control, build_key("signing-key", &jwk.kid), &record)).await?;
        self.cache.invalidate(&());
        Ok(())
    }

    /// Sets `revoked_at` once. Returns `None` if the key does not exist.
    pub async fn revoke_key(&self, kid: &str) -> Result<Option<PublishedKey>> {
        let written = self.db.write_record(Write::revoke(build_key("signing-key", kid), self.db.clock.now())).await?;
        self.cache.invalidate(&());
        Ok(written.into_stored())
    }
}
