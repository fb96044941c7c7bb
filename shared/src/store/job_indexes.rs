//! Reads of the jobs table's indexes. They are eventually consistent, so callers check each result against its row.

use std::collections::BTreeSet;

use anyhow::Result;
use futures::future::try_join_all;

use super::{
    dynamodb::{DynamoDb, Item, Query, Table, decode_item, decode_items, get_string},
    job_row::{JobMessage, JobRow, build_job_key, build_started_partition, build_waiting_partition},
    jobs::JobStore,
    range::{Page, Range, ShardedPartition},
};
use crate::model::{JobId, Queue, Shard, TenantId, Time, limits};

/// Work that has never been claimed.
#[derive(Debug, Clone)]
pub struct Waiting<T> {
    pub message: T,
    pub tenant: TenantId,
    pub created_at: Time,
}

#[derive(Debug, Clone, Copy)]
pub enum JobIndex<'a> {
    All,
    Failed,
    Tenant(&'a TenantId),
    Unfinished(&'a TenantId),
}

/// The numbers of jobs in the `due` index.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct DueCounts {
    pub waiting: usize,
    pub started: usize,
    /// A shard reached the limit, so the counts are lower bounds.
    pub is_capped: bool,
}

pub(super) fn build_due_query(table: Table, partition: String) -> Query {
    Query::new(table, "due_shard", partition).index(Some("due"))
}

/// Returns the `due` index items of started work whose due time is at most `before`, earliest first.
pub(super) async fn query_overdue_items(
    db: &DynamoDb,
    table: Table,
    queue: Queue,
    before: Time,
    limit_per_shard: usize,
) -> Result<Vec<Item>> {
    let shards = Shard::all().map(|shard| {
        let query = build_due_query(table, build_started_partition(queue, shard));
        db.query_items(query.between("due_key", Time::MIN, before), limit_per_shard)
    });
    let mut items: Vec<Item> = try_join_all(shards).await?.into_iter().flatten().collect();
    items.sort_by(|a, b| get_string(a, "due_key").cmp(get_string(b, "due_key")));
    Ok(items)
}

impl JobStore {
    pub async fn list_jobs(&self, index: JobIndex<'_>, range: &Range) -> Result<Page<JobRow>> {
        let (index, partition_key, prefix) = match index {
            JobIndex::All => ("by_time", "time_shard", ""),
            JobIndex::Failed => ("failed", "failed_shard", ""),
            JobIndex::Tenant(tenant) => ("by_tenant", "tenant_shard", tenant.as_str()),
            JobIndex::Unfinished(tenant) => ("open", "open_shard", tenant.as_str()),
        };
        let partition =
            ShardedPartition { table: Table::Jobs, index: Some(index), partition_key, sort_key: "sort_key", prefix };
        let page = partition.read_items(&self.db, range).await?;
        let ids = page.items.iter().map(|item| get_string(item, "job_id").parse());
        let mut rows = self.get_jobs(&ids.collect::<Result<Vec<JobId>, _>>()?).await?;
        if !range.oldest_first {
            rows.reverse();
        }
        Ok(Page { items: rows, next: page.next })
    }

    /// Returns the jobs that exist, oldest first.
    pub async fn get_jobs(&self, ids: &[JobId]) -> Result<Vec<JobRow>> {
        let keys: Vec<Item> = BTreeSet::from_iter(ids).into_iter().map(build_job_key).collect();
        let mut rows: Vec<JobRow> = decode_items(self.db.get_items(Table::Jobs, &keys).await?)?;
        rows.sort_by_cached_key(JobRow::sort_key);
        Ok(rows)
    }

    /// Returns the jobs in `range`'s time window that `tenant` has under `key`, in any of the id `namespaces`.
    pub async fn find_by_idempotency_key(
        &self,
        tenant: &TenantId,
        key: &str,
        namespaces: &[&str],
        range: &Range,
    ) -> Result<Page<JobRow>> {
        let ids = Vec::from_iter(namespaces.iter().map(|namespace| JobId::derive(namespace, tenant, key)));
        let window = range.since.unwrap_or(Time::MIN)..range.until.unwrap_or(Time::MAX);
        let items = self.get_jobs(&ids).await?.into_iter().rev().filter(|row| window.contains(&row.created_at));
        Ok(Page { items: items.collect(), next: None })
    }

    /// The count is exact up to `limit`, and otherwise at least `limit`.
    pub async fn count_unfinished(&self, tenant: &TenantId, limit: usize) -> Result<usize> {
        let counts = Shard::all().map(|shard| {
            self.db.count_items(Query::new(Table::Jobs, "open_shard", shard.key(tenant)).index(Some("open")), limit)
        });
        Ok(try_join_all(counts).await?.into_iter().sum())
    }

    pub async fn count_due(&self, queue: Queue, limit_per_shard: usize) -> Result<DueCounts> {
        let count_shards = |build_partition: fn(Queue, Shard) -> String| {
            try_join_all(Shard::all().map(move |shard| {
                self.db.count_items(build_due_query(Table::Jobs, build_partition(queue, shard)), limit_per_shard)
            }))
        };
        let (waiting, started) =
            futures::try_join!(count_shards(build_waiting_partition), count_shards(build_started_partition))?;
        let is_capped = waiting.contains(&limit_per_shard) || started.contains(&limit_per_shard);
        Ok(DueCounts { waiting: waiting.iter().sum(), started: started.iter().sum(), is_capped })
    }

    /// Returns started jobs whose due time is at most `before`, earliest first.
    pub async fn list_overdue(&self, queue: Queue, before: Time, limit_per_shard: usize) -> Result<Vec<JobMessage>> {
        decode_items(query_overdue_items(&self.db, Table::Jobs, queue, before, limit_per_shard).await?)
    }

    /// Returns each tenant's oldest unclaimed jobs, oldest first: at most `limit_per_shard` per tenant and shard.
    pub async fn list_waiting(&self, queue: Queue, limit_per_shard: usize) -> Result<Vec<Waiting<JobMessage>>> {
        let shards = Shard::all().map(|shard| async move {
            let (mut jobs, mut start_key) = self.query_waiting(queue, shard, None, limit_per_shard).await?;
            while start_key.is_some() {
                let page;
                (page, start_key) = self.query_waiting(queue, shard, start_key.as_deref(), limit_per_shard).await?;
                jobs.extend(page);
            }
            anyhow::Ok(jobs)
        });
        let mut jobs: Vec<_> = try_join_all(shards).await?.into_iter().flatten().collect();
        jobs.sort_by_key(|job| job.created_at);
        Ok(jobs)
    }

    /// Returns one page of unclaimed jobs, by tenant and then oldest first, and the key of the next tenant's page.
    pub(super) async fn query_waiting(
        &self,
        queue: Queue,
        shard: Shard,
        start_key: Option<&str>,
        limit: usize,
    ) -> Result<(Vec<Waiting<JobMessage>>, Option<String>)> {
        let query = build_due_query(Table::Jobs, build_waiting_partition(queue, shard));
        let mut jobs = Vec::new();
        for item in self.db.query_items(query.between("due_key", start_key.unwrap_or(" "), "\u{7f}"), limit).await? {
            let (tenant, created_at) = get_string(&item, "due_key").split_once('#').unwrap_or_default();
            let (tenant, created_at) = (tenant.parse()?, created_at.parse().map_err(anyhow::Error::msg)?);
            jobs.push(Waiting { tenant, created_at, message: decode_item(item)? });
        }
        // `$` sorts after `#`, so the next query skips the rest of the last tenant's keys.
        let next_key = jobs.last().filter(|_| jobs.len() >= limit).map(|last| format!("{}$", last.tenant));
        Ok((jobs, next_key))
    }

    /// Returns the tenants that have unfinished jobs, or `None` if a queue has `max_started` started jobs or more.
    pub async fn list_active_tenants(&self, max_started: usize) -> Result<Option<BTreeSet<TenantId>>> {
        let mut tenants = BTreeSet::new();
        for queue in [Queue::Jobs, Queue::Exports] {
            // In this order, a job that starts between the two reads is in the second.
            tenants.extend(self.list_waiting(queue, 100).await?.into_iter().map(|job| job.tenant));
            let started = self.list_overdue(queue, Time::MAX, max_started).await?;
            if started.len() >= max_started {
                return Ok(None);
            }
            let rows = self.get_jobs(&Vec::from_iter(started.into_iter().map(|message| message.job_id))).await?;
            tenants.extend(rows.into_iter().map(|row| row.tenant));
        }
        Ok(Some(tenants))
    }
}

impl Page<JobRow> {
    /// Ends the page early if the jobs' metadata would not fit one response.
    pub fn limit_bytes(mut self) -> Self {
        let mut bytes = 0;
        let is_past_limit = |row: &JobRow| {
            bytes += row.metadata.as_ref().map_or(0, String::len);
            bytes > limits::PAGE_BYTES
        };
        if let Some(count) = self.items.iter().position(is_past_limit) {
            self.items.truncate(count);
            self.next = self.items.last().map(JobRow::sort_key);
        }
        self
    }
}
