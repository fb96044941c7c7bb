//! The applied configuration and every job definition, in the control table.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use futures::future::try_join_all;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{
    dynamodb::{DynamoDb, Item, Table, UnreadableItem, build_key},
    tenants::TenantStore,
    write::Write,
};
use crate::{
    config::{Catalog, Compiled, Definition, Work},
    model::{Digest, Span, Time},
    platform::Cache,
};

/// Configuration is stored as JSON text, because DynamoDB would reorder its maps and limit their depth.
#[derive(Serialize, Deserialize)]
struct Document {
    json: String,
    applied_at: Time,
}

pub struct ConfigStore {
    db: DynamoDb,
    tenants: Arc<TenantStore>,
    catalog: Cache<(), Arc<Catalog>>,
    definitions: Cache<Digest, Arc<Definition>>,
}

impl ConfigStore {
    pub(super) fn new(db: DynamoDb, tenants: Arc<TenantStore>) -> Self {
        Self { catalog: Cache::new(&db.clock), definitions: Cache::new(&db.clock), db, tenants }
    }

    /// Cached for `cache_ttl`.
    pub async fn get_catalog(&self) -> Result<Arc<Catalog>> {
        self.get_catalog_within(self.db.settings.cache_ttl).await
    }

    /// Returns a catalog that was read at most `max_age` ago.
    pub async fn get_catalog_within(&self, max_age: Duration) -> Result<Arc<Catalog>> {
        let load =
            || async { Ok(Arc::new(self.get_document(build_key("config", "current")).await?.unwrap_or_default())) };
        self.catalog.get(&(), max_age, load).await
    }

    /// Fails with [`UnreadableItem`] if the definition is missing or cannot be deserialized.
    pub async fn get_definition(&self, sha256: &Digest) -> Result<Arc<Definition>> {
        let load = || async {
            let builtin = Work::BUILTIN.into_iter().map(Definition::builtin).find(|it| it.sha256() == *sha256);
            let definition = match builtin {
                None => self.get_document(build_key("definition", sha256)).await?,
                builtin => builtin,
            };
            Ok(Arc::new(definition.ok_or_else(|| UnreadableItem(format!("the definition {sha256} is missing")))?))
        };
        self.definitions.get(sha256, Duration::MAX, load).await
    }

    /// Reads only `timeout`, for a definition whose other fields cannot be deserialized.
    pub async fn get_definition_timeout(&self, sha256: &Digest) -> Result<Option<Span>> {
        #[derive(Deserialize)]
        struct Timeout {
            timeout: Span,
        }
        Ok(self.get_document::<Timeout>(build_key("definition", sha256)).await?.map(|definition| definition.timeout))
    }

    async fn get_document<T: DeserializeOwned>(&self, key: Item) -> Result<Option<T>> {
        let document: Option<Document> = self.db.get_record(Table::Control, key).await?;
        let parsed = document.map(|document| serde_json::from_str(&document.json)).transpose();
        Ok(parsed.map_err(|error| UnreadableItem(format!("cannot deserialize the stored configuration: {error}")))?)
    }

    /// Writes the definitions before the catalog, so the catalog never references a missing definition.
    pub async fn apply_config(&self, config: &Compiled) -> Result<()> {
        let to_document = |json| Document { json, applied_at: self.db.clock.now() };
        let inserts = config.definitions.iter().map(|definition| {
            let key = build_key("definition", definition.sha256());
            self.db.try_write(Write::insert(Table::Control, key, &to_document(definition.to_json())))
        });
        try_join_all(inserts).await?;
        let (previous, mut catalog) = (self.get_catalog_within(Duration::ZERO).await?, config.catalog.clone());
        for (name, schedule) in &mut catalog.schedules {
            let unchanged =
                previous.schedules.get(name).filter(|old| (&old.cron, &old.tz) == (&schedule.cron, &schedule.tz));
            schedule.starts_at = unchanged.and_then(|old| old.starts_at).or(Some(self.db.clock.now()));
            self.tenants.update_tenant(&schedule.tenant, &Default::default()).await?;
        }
        let document = to_document(serde_json::to_string(&catalog)?);
        self.db.try_write(Write::put(Table::Control, build_key("config", "current"), &document)).await?;
        self.catalog.invalidate(&());
        Ok(())
    }
}
