//! Samples the jobs that have never been claimed, with a number of queries that does not depend on the number of tenants.

use std::{collections::HashSet, time::Duration};

use anyhow::Result;
use futures::future::try_join_all;

use super::{
    dynamodb::{Query, Table, get_string},
    job_indexes::Waiting,
    job_row::JobMessage,
    jobs::JobStore,
};
use crate::model::{JobId, Queue, Shard, Status, Time};

const ROTATION_ITEMS_PER_QUERY: usize = 16;
/// A shard that needs more queries than this has many tenants, and is read with one query for each scan.
const MAX_QUERIES_PER_SCAN: usize = 2;
const MAX_NEW_JOBS_PER_SHARD: usize = 100;
/// Covers the index's replication delay, and clock skew.
const NEW_JOB_OVERLAP: Duration = Duration::from_secs(1);
const MAX_NEW_JOB_AGE: Duration = Duration::from_secs(10);

/// Where one container's scans continue.
#[derive(Default)]
pub struct WaitingCursor {
    shards: Vec<ShardCursor>,
    scanned_at: Option<Time>,
}

#[derive(Default, Clone)]
struct ShardCursor {
    /// `None` at the start of a rotation.
    start_key: Option<String>,
    query_count: usize,
    has_many_tenants: bool,
}

impl WaitingCursor {
    /// Whether the last scan covered only some of the tenants.
    pub fn is_partial(&self) -> bool {
        self.shards.iter().any(|shard| shard.has_many_tenants)
    }
}

impl JobStore {
    /// Returns a few of the oldest jobs of the next tenants in a rotation, oldest first. A rotation through many
    /// tenants is slow, so the result then also has the jobs that were accepted since the last scan.
    pub async fn scan_waiting(&self, queue: Queue, cursor: &mut WaitingCursor) -> Result<Vec<Waiting<JobMessage>>> {
        cursor.shards.resize(Shard::all().count(), ShardCursor::default());
        let shards =
            Shard::all().zip(&mut cursor.shards).map(|(shard, cursor)| self.advance_rotation(queue, shard, cursor));
        let mut jobs: Vec<_> = try_join_all(shards).await?.into_iter().flatten().collect();
        let now = self.db.clock.now();
        let last_scanned_at = cursor.scanned_at.replace(now).unwrap_or(Time::MIN);
        if cursor.is_partial() {
            let listed = HashSet::from_iter(jobs.iter().map(|job| job.message.job_id.clone()));
            jobs.extend(
                self.list_new_jobs(queue, (last_scanned_at - NEW_JOB_OVERLAP).max(now - MAX_NEW_JOB_AGE), listed)
                    .await?,
            );
        }
        jobs.sort_by_key(|job| job.created_at);
        Ok(jobs)
    }

    async fn advance_rotation(
        &self,
        queue: Queue,
        shard: Shard,
        cursor: &mut ShardCursor,
    ) -> Result<Vec<Waiting<JobMessage>>> {
        let mut jobs = Vec::new();
        for _ in 0..if cursor.has_many_tenants { 1 } else { MAX_QUERIES_PER_SCAN } {
            let (page, next_key) =
                self.query_waiting(queue, shard, cursor.start_key.as_deref(), ROTATION_ITEMS_PER_QUERY).await?;
            jobs.extend(page);
            (cursor.start_key, cursor.query_count) = (next_key, cursor.query_count + 1);
            if cursor.start_key.is_none() {
                cursor.has_many_tenants = std::mem::take(&mut cursor.query_count) > MAX_QUERIES_PER_SCAN;
                return Ok(jobs);
            }
        }
        cursor.has_many_tenants = true;
        Ok(jobs)
    }

    async fn list_new_jobs(
        &self,
        queue: Queue,
        since: Time,
        listed: HashSet<JobId>,
    ) -> Result<Vec<Waiting<JobMessage>>> {
        let shards = Shard::all().map(|shard| {
            let query = Query::new(Table::Jobs, "time_shard", shard.key("")).index(Some("by_time"));
            self.db.query_items(query.between("sort_key", since, Time::MAX).descending(true), MAX_NEW_JOBS_PER_SHARD)
        });
        let items = try_join_all(shards).await?;
        let ids = items.iter().flatten().filter_map(|item| get_string(item, "job_id").parse().ok());
        let rows = self.get_jobs(&Vec::from_iter(ids.filter(|id| !listed.contains(id)))).await?.into_iter();
        let unclaimed =
            rows.filter(|row| row.queue == queue && matches!(row.status, Status::Accepted | Status::Queued));
        let jobs = unclaimed.map(|row| Waiting {
            message: JobMessage { job_id: row.job_id, payload_ref: row.payload_ref },
            tenant: row.tenant,
            created_at: row.created_at,
        });
        Ok(jobs.collect())
    }
}
