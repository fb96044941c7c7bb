//! Tenants and their limits, in the control table.

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{
    dynamodb::{DynamoDb, Query, Table, build_key},
    write::Write,
};
use crate::{
    model::{TenantId, Time, Usd, limits},
    platform::Cache,
};

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Tenant {
    pub tenant: TenantId,
    pub rate_per_s: u32,
    pub max_backlog: Option<u32>,
    pub monthly_budget_usd: Option<Usd>,
    pub suspended: bool,
    pub created_at: Time,
}

impl Tenant {
    pub fn new(tenant: TenantId, created_at: Time) -> Self {
        let rate_per_s = limits::DEFAULT_RATE_PER_S;
        Self { tenant, rate_per_s, max_backlog: None, monthly_budget_usd: None, suspended: false, created_at }
    }
}

pub struct TenantStore {
    db: DynamoDb,
    cache: Cache<TenantId, Option<Tenant>>,
}

impl TenantStore {
    pub(super) fn new(db: DynamoDb) -> Self {
        Self { cache: Cache::new(&db.clock), db }
    }

    /// Cached for `cache_ttl`.
    pub async fn get_tenant(&self, id: &TenantId) -> Result<Option<Tenant>> {
        self.cache.get(id, self.db.settings.cache_ttl, || self.get_tenant_uncached(id)).await
    }

    pub async fn get_tenant_uncached(&self, id: &TenantId) -> Result<Option<Tenant>> {
        self.db.get_record(Table::Control, build_key("tenant", id)).await
    }

    pub async fn list_tenants(&self) -> Result<Vec<Tenant>> {
        self.db.query_records(Query::new(Table::Control, "pk", "tenant")).await
    }

    /// Creates the tenant if it is new, and sets only the fields in `changes`, so concurrent updates both apply.
    pub async fn update_tenant(&self, id: &TenantId, changes: &Map<String, Value>) -> Result<Tenant> {
        let (key, defaults) = (build_key("tenant", id), Tenant::new(id.clone(), self.db.clock.now()));
        let mut tenant = self.db.write_or_get(Write::insert(Table::Control, key.clone(), &defaults)).await?;
        if !changes.is_empty() {
            let update = Write::update(Table::Control, key);
            let update = changes.iter().fold(update, |update, (name, value)| update.set(name, value));
            tenant = self.db.write_or_get(update).await?;
        }
        self.cache.invalidate(id);
        Ok(tenant)
    }
}
