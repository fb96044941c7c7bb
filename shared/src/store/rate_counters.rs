//! The gate's short-lived records in the ops table: request counters, and the ids of signed requests.

use std::time::Duration;

use anyhow::Result;
use serde::Deserialize;

use super::{
    dynamodb::{DynamoDb, Table, build_key},
    write::Write,
};
use crate::model::{Digest, TenantId};

/// Much longer than a request's signature is valid.
const MESSAGE_ID_RETENTION: Duration = Duration::from_secs(3600);

pub struct RateCounterStore {
    pub(super) db: DynamoDb,
}

impl RateCounterStore {
    /// Adds `amount` to a tenant's `counter` for one Unix `second`, and returns the new value.
    pub async fn increment_counter(&self, tenant: &TenantId, counter: &str, second: i64, amount: u32) -> Result<u32> {
        #[derive(Deserialize)]
        struct Counter {
            taken: u32,
        }
        let write = Write::update(Table::Ops, build_key(format!("rate#{tenant}#{counter}"), second));
        Ok(self.db.write_or_get::<Counter>(write.add("taken", amount).set("expires_at", second + 60)).await?.taken)
    }

    /// Binds a signed request's `message_id` to one job or request, identified by `use_id`. Returns false if it is
    /// already bound to another.
    pub async fn bind_message_id(&self, tenant: &TenantId, message_id: &str, use_id: &str) -> Result<bool> {
        let key = build_key(format!("signed#{}", Digest::of(format!("{tenant}\n{message_id}"))), "job");
        let write = Write::update(Table::Ops, key)
            .set("job_id", use_id)
            .set("expires_at", (self.db.clock.now() + MESSAGE_ID_RETENTION).seconds());
        self.db.try_write(write.when("attribute_not_exists(#job_id) OR #job_id = :own").with(":own", use_id)).await
    }
}
