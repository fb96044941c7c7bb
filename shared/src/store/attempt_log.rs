//! The log of webhook attempts, which is insert-only.

use std::sync::Arc;

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    config::ConfigStore,
    deliveries::Delivery,
    dynamodb::{DynamoDb, Table, build_key, compute_expiry},
    endpoints::Endpoint,
    range::{Page, Range, ShardedPartition},
    write::Write,
};
use crate::model::{Code, EndpointId, EventId, Shard, TenantId, Time, Topic, random_hex};

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct DeliveryAttempt {
    /// Absent for a job's own `webhook_url`.
    pub endpoint_id: Option<EndpointId>,
    pub event_id: EventId,
    pub topic: Topic,
    pub attempt: u32,
    /// The receiver's HTTP status, if it responded.
    pub status: Option<u16>,
    /// Absent on success.
    pub code: Option<Code>,
    pub ts_utc: Time,
    pub duration_ms: u64,
}

pub struct AttemptLogStore {
    pub(super) db: DynamoDb,
    pub(super) config: Arc<ConfigStore>,
}

impl AttemptLogStore {
    /// Logs `attempt`, and atomically stores `endpoint` with its new failure count. The attempt's key includes the
    /// claim token, so a repeated call counts nothing twice.
    ///
    /// Returns false, and writes nothing, if the endpoint has changed since it was read.
    pub async fn log_attempt(
        &self,
        delivery: &Delivery,
        attempt: &DeliveryAttempt,
        endpoint: Option<&Endpoint>,
    ) -> Result<bool> {
        let token = delivery.holder.as_deref().unwrap_or_default();
        let (shard, tenant) = (Shard::of(token), &delivery.key.tenant);
        let log = Write::insert(
            Table::Attempts,
            build_key(shard.key(tenant), format!("{}#{token}", attempt.ts_utc)),
            attempt,
        )
        .set("endpoint_shard", attempt.endpoint_id.as_ref().map(|id| shard.key(id)))
        .set("expires_at", compute_expiry(attempt.ts_utc, self.config.get_catalog().await?.retention.webhook_attempts));
        match endpoint {
            None => self.db.try_write(log).await.map(|_| true),
            Some(endpoint) => {
                Ok(self.db.run_transaction(vec![log, endpoint.build_replacement(&random_hex::<8>())]).await? != Some(1))
            }
        }
    }

    pub async fn list_for_tenant(&self, tenant: &TenantId, range: &Range) -> Result<Page<DeliveryAttempt>> {
        ShardedPartition::in_table(Table::Attempts, tenant.as_str()).read_records(&self.db, range).await
    }

    pub async fn list_for_endpoint(&self, endpoint: &Endpoint, range: &Range) -> Result<Page<DeliveryAttempt>> {
        let partition = ShardedPartition {
            index: Some("by_endpoint"),
            partition_key: "endpoint_shard",
            ..ShardedPartition::in_table(Table::Attempts, endpoint.endpoint_id.as_str())
        };
        partition.read_records(&self.db, range).await
    }
}
