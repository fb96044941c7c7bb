//! Time-ordered pages from a partition that is split into shards.

use anyhow::Result;
use futures::future::try_join_all;

use super::dynamodb::{DynamoDb, Item, Query, Table, decode_items, get_string, is_unexpired};
use crate::model::{Shard, Time};

/// The time window `[since, until)`, and a position in it.
#[derive(Debug, Clone, Default)]
pub struct Range {
    pub since: Option<Time>,
    pub until: Option<Time>,
    /// A sort key, from [`Page::next`]. It comes from a client, so it never selects a partition.
    pub after: Option<String>,
    pub oldest_first: bool,
    pub limit: usize,
}

#[derive(Debug)]
pub struct Page<T> {
    pub items: Vec<T>,
    pub next: Option<String>,
}

/// Partitions named by [`Shard::key`], whose sort keys are unique and start with a time.
pub(super) struct ShardedPartition<'a> {
    pub table: Table,
    pub index: Option<&'static str>,
    pub partition_key: &'static str,
    pub sort_key: &'static str,
    pub prefix: &'a str,
}

impl<'a> ShardedPartition<'a> {
    /// The partitions `{prefix}#n` of a table whose key is `pk` and `sk`.
    pub fn in_table(table: Table, prefix: &'a str) -> Self {
        Self { table, index: None, partition_key: "pk", sort_key: "sk", prefix }
    }

    /// Merges the shards into one page.
    pub async fn read_items(&self, db: &DynamoDb, range: &Range) -> Result<Page<Item>> {
        let get_sort_key = |item: &Item| get_string(item, self.sort_key).to_owned();
        let compare_keys = |a: &String, b: &String| if range.oldest_first { a.cmp(b) } else { b.cmp(a) };
        let (mut items, mut after) = (Vec::new(), range.after.clone());
        // Expired items can fill whole rounds. After 8 rounds, a short page with a cursor is returned.
        for _ in 0..8 {
            let mut low = range.since.unwrap_or(Time::MIN).to_string();
            let mut high = range.until.unwrap_or(Time::MAX).to_string();
            match after.clone() {
                Some(after) if range.oldest_first => low = low.max(after),
                Some(after) => high = high.min(after),
                None => {}
            }
            if low > high {
                return Ok(Page { items, next: None });
            }
            // A shard holds about an eighth of a page, so each query reads only a little more than that.
            let remaining_count = range.limit - items.len();
            let shard_limit = remaining_count / 6 + 10;
            let shards = Shard::all().map(|shard| {
                let query = Query::new(self.table, self.partition_key, shard.key(self.prefix)).index(self.index);
                db.query_items(query.between(self.sort_key, &low, &high).descending(!range.oldest_first), shard_limit)
            });
            let shards = try_join_all(shards).await?;
            // Items may be missing after the first key at which a shard reached `shard_limit`.
            let frontier =
                shards.iter().filter_map(|found| found.get(shard_limit - 1)).map(get_sort_key).min_by(compare_keys);
            let mut found: Vec<(String, Item)> =
                shards.into_iter().flatten().map(|it| (get_sort_key(&it), it)).collect();
            found.retain(|(at, item)| {
                let is_before_frontier = frontier.as_ref().is_none_or(|frontier| compare_keys(at, frontier).is_le());
                is_before_frontier && Some(at) != after.as_ref() && is_unexpired(item, db.clock.now())
            });
            found.sort_by(|(a, _), (b, _)| compare_keys(a, b));
            after = if found.len() > remaining_count { Some(found[remaining_count - 1].0.clone()) } else { frontier };
            items.extend(found.into_iter().take(remaining_count).map(|(_, item)| item));
            if after.is_none() || items.len() == range.limit {
                break;
            }
        }
        Ok(Page { items, next: after })
    }

    pub async fn read_records<T: serde::de::DeserializeOwned>(&self, db: &DynamoDb, range: &Range) -> Result<Page<T>> {
        let page = self.read_items(db, range).await?;
        Ok(Page { items: decode_items(page.items)?, next: page.next })
    }
}
