//! The ops log of rejected requests.

use std::{cmp::Reverse, collections::HashMap, sync::Arc};

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    config::ConfigStore,
    dynamodb::{DynamoDb, Table, build_key, compute_expiry},
    range::{Page, Range, ShardedPartition},
    write::Write,
};
use crate::model::{Code, Digest, KeyId, Shard, TenantId, Time};

/// The rejects of one minute that share a code, a source and a location.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Reject {
    /// The time of the first reject.
    pub ts_utc: Time,
    pub code: Code,
    pub tenant: Option<TenantId>,
    pub key_id: Option<KeyId>,
    pub source_ip: Option<String>,
    pub pointer: Option<String>,
    pub line: Option<usize>,
    pub column: Option<usize>,
    pub detail: String,
    pub count: u64,
}

impl Reject {
    /// The request's key id or, without one, its source address.
    pub fn source(&self) -> String {
        self.key_id.as_ref().map(KeyId::to_string).or(self.source_ip.clone()).unwrap_or_default()
    }

    /// Sums `rejects`, which are newest first, by code, source and location. The most frequent group comes first.
    pub fn sum_by_group(rejects: Vec<Self>) -> Vec<Self> {
        let mut groups = HashMap::new();
        for reject in rejects {
            groups
                .entry(reject.group_hash())
                .and_modify(|group: &mut Self| group.count += reject.count)
                .or_insert(reject);
        }
        let mut groups: Vec<Self> = groups.into_values().collect();
        groups.sort_by_key(|group| Reverse((group.count, group.ts_utc)));
        groups
    }

    pub fn group_hash(&self) -> Digest {
        Digest::of(format!("{:?}", (self.code, self.source(), &self.pointer, self.line, self.column)))
    }
}

pub struct RejectStore {
    pub(super) db: DynamoDb,
    pub(super) config: Arc<ConfigStore>,
}

impl RejectStore {
    /// Adds `reject.count` to the record that started at `reject.ts_utc`.
    pub async fn record_reject(&self, reject: &Reject, shard: Shard) -> Result<()> {
        let sk = format!("{}#{}", reject.ts_utc, shard.key(&reject.group_hash().as_str()[..16]));
        let write = Write::update(Table::Ops, build_key(shard.key("rejects"), sk))
            .add("count", reject.count)
            .set("ts_utc", reject.ts_utc)
            .set("code", reject.code)
            .set("tenant", &reject.tenant)
            .set("key_id", &reject.key_id)
            .set("source_ip", &reject.source_ip)
            .set("pointer", &reject.pointer)
            .set("line", reject.line)
            .set("column", reject.column)
            .set("detail", &reject.detail)
            .set("expires_at", compute_expiry(reject.ts_utc, self.config.get_catalog().await?.retention.rejects));
        self.db.try_write(write).await.map(drop)
    }

    pub async fn list_rejects(&self, range: &Range) -> Result<Page<Reject>> {
        ShardedPartition::in_table(Table::Ops, "rejects").read_records(&self.db, range).await
    }
}
