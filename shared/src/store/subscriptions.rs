//! Finds the endpoints that subscribe to an event, without a query for each event.
//!
//! An event must reach every endpoint that existed when it happened, so a cached list is valid only if no subscription
//! has changed since. One item tells that for all tenants, so concurrent events of any tenants share one read of it.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use serde::Deserialize;

use super::{
    dynamodb::{DynamoDb, Item, Query, Table, build_key},
    write::Write,
};
use crate::{
    model::{EndpointId, TenantId, Time, Topic},
    platform::Cache,
};

const MAX_CACHE_AGE: Duration = Duration::from_mins(1);
/// Covers the retries of the announcement and of the change itself, and clock skew.
const MAX_CHANGE_DURATION: Duration = Duration::from_secs(90);

#[derive(Deserialize)]
struct Subscription {
    endpoint_id: EndpointId,
    topics: Vec<Topic>,
    created_at: Time,
}

#[derive(Deserialize)]
struct ChangeRecord {
    changing_until: Time,
}

fn build_change_key() -> Item {
    build_key("subscription-change", "-")
}

pub(super) struct SubscriptionCache {
    db: DynamoDb,
    lists: Cache<TenantId, Arc<[Subscription]>>,
    changing_until: Cache<(), Time>,
}

impl SubscriptionCache {
    pub fn new(db: DynamoDb) -> Self {
        Self { lists: Cache::new(&db.clock), changing_until: Cache::new(&db.clock), db }
    }

    /// Must precede each write that changes a subscription, so that a crash cannot hide the change.
    pub async fn announce_change(&self) -> Result<()> {
        let write = Write::update(Table::Webhooks, build_change_key());
        self.db.try_write(write.set("changing_until", self.db.clock.now() + MAX_CHANGE_DURATION)).await.map(drop)
    }

    /// `query` lists the endpoints of `tenant`.
    pub async fn list_subscribers(
        &self,
        tenant: &TenantId,
        topic: &Topic,
        at: Time,
        query: Query,
    ) -> Result<Vec<EndpointId>> {
        let load_change = async || {
            let record: Option<ChangeRecord> = self.db.get_record(Table::Webhooks, build_change_key()).await?;
            anyhow::Ok(record.map_or(Time::MIN, |record| record.changing_until))
        };
        let loaded_after = match self.lists.get_load_time(tenant) {
            Some(loaded_at) if loaded_at <= at && at.since(loaded_at) < MAX_CACHE_AGE => {
                at.min(self.changing_until.get_newer(&(), at, load_change).await?)
            }
            _ => at,
        };
        let load_list = async || anyhow::Ok(self.db.query_records(query).await?.into());
        let all = self.lists.get_newer(tenant, loaded_after, load_list).await?;
        let subscribed =
            all.iter().filter(|it| it.created_at <= at && it.topics.iter().any(|pattern| pattern.covers(topic)));
        Ok(subscribed.map(|it| it.endpoint_id.clone()).collect())
    }
}
