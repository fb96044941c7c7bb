//! The lists of backfills and exports, in the ops table.

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    dynamodb::{DynamoDb, Item, Query, Table, build_key},
    range::{Page, Range, ShardedPartition},
    write::Write,
};
use crate::model::{JobId, Shard, TenantId, Time};

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct BackfillRecord {
    pub name: String,
    pub job_id: JobId,
    /// Absent if the backfill ran across tenants.
    pub tenant: Option<TenantId>,
    pub crosses_tenants: bool,
    pub started_at: Time,
}

/// An export whose parts may still be in the bucket.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ExportRecord {
    pub job_id: JobId,
    pub prefix: String,
    pub created_at: Time,
}

impl ExportRecord {
    fn to_key(&self) -> Item {
        build_key(Shard::of(self.job_id.as_str()).key("exports"), format!("{}#{}", self.created_at, self.job_id))
    }
}

pub struct ScanStore {
    pub(super) db: DynamoDb,
}

impl ScanStore {
    /// Stores `record` if the backfill has none, or has that of the job `replacing`. Returns the stored record.
    pub async fn record_backfill(&self, record: &BackfillRecord, replacing: Option<&JobId>) -> Result<BackfillRecord> {
        let scope = record.tenant.as_ref().map_or("*", TenantId::as_str);
        let write = Write::put(Table::Ops, build_key("backfills", format!("{}#{scope}", record.name)), record)
            .when("attribute_not_exists(#pk) OR #job_id = :replacing")
            .with(":replacing", replacing.unwrap_or(&record.job_id));
        self.db.write_or_get(write).await
    }

    pub async fn list_backfills(&self) -> Result<Vec<BackfillRecord>> {
        self.db.query_records(Query::new(Table::Ops, "pk", "backfills")).await
    }

    pub async fn record_export(&self, record: &ExportRecord) -> Result<()> {
        self.db.try_write(Write::put(Table::Ops, record.to_key(), record)).await.map(drop)
    }

    pub async fn list_exports(&self, range: &Range) -> Result<Page<ExportRecord>> {
        ShardedPartition::in_table(Table::Ops, "exports").read_records(&self.db, range).await
    }

    pub async fn has_export(&self, record: &ExportRecord) -> Result<bool> {
        Ok(self.db.get_record::<ExportRecord>(Table::Ops, record.to_key()).await?.is_some())
    }

    pub async fn delete_export(&self, record: &ExportRecord) -> Result<()> {
        self.db.try_write(Write::delete(Table::Ops, record.to_key())).await.map(drop)
    }
}
