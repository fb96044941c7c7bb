//! The audit log of operator actions. No role can update or delete its items.

use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    dynamodb::{DynamoDb, Table, build_key},
    range::{Page, Range, ShardedPartition},
    write::Write,
};
use crate::model::{Shard, Time, random_hex};

/// One operator action. It holds no secret and no job content.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct AuditRecord {
    pub ts_utc: Time,
    /// The `operationId` of the route.
    pub action: String,
    /// `name=value` pairs, separated by spaces.
    pub target: String,
    pub source_ip: Option<String>,
}

/// Orders the records that one process writes within a millisecond.
static RECORD_COUNT: AtomicU32 = AtomicU32::new(0);

pub struct AuditLogStore {
    pub(super) db: DynamoDb,
}

impl AuditLogStore {
    pub async fn insert_record(&self, record: &AuditRecord) -> Result<()> {
        let index = RECORD_COUNT.fetch_add(1, Ordering::Relaxed);
        let key =
            build_key(Shard::random().key("audit"), format!("{}#{index:08x}{}", record.ts_utc, random_hex::<6>()));
        self.db.try_write(Write::insert(Table::Audit, key, record)).await.map(drop)
    }

    pub async fn list_records(&self, range: &Range) -> Result<Page<AuditRecord>> {
        ShardedPartition::in_table(Table::Audit, "audit").read_records(&self.db, range).await
    }
}
