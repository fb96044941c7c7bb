//! The DynamoDB helper under every store: keys, item encoding and reads. `write.rs` has its writes.

use std::{collections::HashMap, sync::Arc, time::Duration};

use anyhow::{Context, Result, bail};
use aws_sdk_dynamodb::types::{AttributeValue, KeysAndAttributes, Select};
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    model::{Span, Time},
    platform::{Clients, Clock, Settings},
};

/// A DynamoDB item.
pub type Item = HashMap<String, AttributeValue>;

/// The newest format that this build reads. Every item that is put whole stores its format as `v`.
const MAX_FORMAT_VERSION: u32 = 2;

/// Stored data that is missing, corrupt or from a newer release. Unlike other store errors, a retry does not fix it.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{0}")]
pub struct UnreadableItem(pub String);

#[derive(Debug, Clone, Copy)]
pub(super) enum Table {
    Jobs,
    Steps,
    Ledger,
    Control,
    Webhooks,
    Attempts,
    Ops,
    Audit,
}

impl Table {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Jobs => "jobs",
            Self::Steps => "steps",
            Self::Ledger => "cognitive_cost",
            Self::Control => "control",
            Self::Webhooks => "webhooks",
            Self::Attempts => "webhook_attempts",
            Self::Ops => "ops",
            Self::Audit => "audit_log",
        }
    }
}

pub(super) fn to_attribute(value: impl Serialize) -> AttributeValue {
    serde_dynamo::to_attribute_value(value).expect("the value has no non-string map keys")
}

pub(super) fn build_key(pk: impl ToString, sk: impl ToString) -> Item {
    Item::from([("pk".into(), AttributeValue::S(pk.to_string())), ("sk".into(), AttributeValue::S(sk.to_string()))])
}

/// Encodes `record` as format 1. Null fields are omitted, which saves bytes and keeps the item out of sparse indexes.
pub(super) fn encode_item(key: Item, record: &impl Serialize) -> Item {
    let mut item: Item = serde_dynamo::to_item(record).expect("a record serializes to a map");
    item.retain(|_, value| !value.is_null());
    item.insert("v".into(), to_attribute(1));
    item.extend(key);
    item
}

pub(super) fn decode_item<T: DeserializeOwned>(item: Item) -> Result<T, UnreadableItem> {
    if let Some(AttributeValue::N(version)) = item.get("v")
        && !version.parse().is_ok_and(|version: u32| version <= MAX_FORMAT_VERSION)
    {
        return Err(UnreadableItem(format!(
            "a stored item has format {version}, from a newer release; this build reads up to {MAX_FORMAT_VERSION}"
        )));
    }
    serde_dynamo::from_item(item).map_err(|error| UnreadableItem(format!("cannot deserialize a stored item: {error}")))
}

pub(super) fn decode_items<T: DeserializeOwned>(items: Vec<Item>) -> Result<Vec<T>> {
    Ok(items.into_iter().map(decode_item).collect::<Result<_, _>>()?)
}

/// Returns the string attribute `name`, or an empty string.
pub(super) fn get_string<'a>(item: &'a Item, name: &str) -> &'a str {
    item.get(name).and_then(|value| value.as_s().ok()).map_or("", String::as_str)
}

/// Returns the value for a table's TTL attribute, `expires_at`.
pub(super) fn compute_expiry(from: Time, retention: Option<Span>) -> Option<i64> {
    retention.map(|span| (from + span.0).seconds())
}

/// DynamoDB may keep an expired item readable for days, so every read filters on this.
pub(super) fn is_unexpired(item: &Item, now: Time) -> bool {
    let expires_at = item.get("expires_at").and_then(|value| value.as_n().ok()?.parse::<i64>().ok());
    expires_at.is_none_or(|expires_at| expires_at > now.seconds())
}

/// Maps each `#name` in `expressions` to the attribute `name`.
pub(super) fn collect_attribute_names<'a>(expressions: impl IntoIterator<Item = &'a str>) -> HashMap<String, String> {
    let is_separator = |character: char| !(character.is_alphanumeric() || matches!(character, '_' | '#'));
    let words = expressions.into_iter().flat_map(|expression| expression.split(is_separator));
    words.filter_map(|word| Some((word.to_owned(), word.strip_prefix('#')?.to_owned()))).collect()
}

/// Sleeps for a jittered, exponentially growing delay of at most 512 ms.
pub(super) async fn sleep_with_backoff(attempt_index: u32) {
    tokio::time::sleep(Duration::from_millis(fastrand::u64(..=4 << attempt_index.min(7)))).await;
}

#[derive(Clone)]
pub(super) struct Query {
    table: Table,
    index: Option<&'static str>,
    condition: String,
    values: Item,
    is_descending: bool,
}

impl Query {
    pub fn new(table: Table, partition_key: &str, partition: impl Serialize) -> Self {
        let values = Item::from([(":partition".into(), to_attribute(partition))]);
        Self { table, index: None, condition: format!("#{partition_key} = :partition"), values, is_descending: false }
    }

    pub fn index(self, index: Option<&'static str>) -> Self {
        Self { index, ..self }
    }

    pub fn descending(self, is_descending: bool) -> Self {
        Self { is_descending, ..self }
    }

    /// Restricts `sort_key` to `low..=high`.
    pub fn between(mut self, sort_key: &str, low: impl Serialize, high: impl Serialize) -> Self {
        self.condition += &format!(" AND #{sort_key} BETWEEN :low AND :high");
        self.values.extend([(":low".into(), to_attribute(low)), (":high".into(), to_attribute(high))]);
        self
    }
}

/// Table reads are strongly consistent. Index reads are eventually consistent.
#[derive(Clone)]
pub(super) struct DynamoDb {
    pub clients: Arc<Clients>,
    pub settings: Arc<Settings>,
    pub clock: Clock,
}

impl DynamoDb {
    pub fn get_table_name(&self, table: Table) -> String {
        format!("{}{}", self.settings.table_prefix, table.as_str())
    }

    pub async fn get_record<T: DeserializeOwned>(&self, table: Table, key: Item) -> Result<Option<T>> {
        Ok(self.get_item(table, key).await?.map(decode_item).transpose()?)
    }

    async fn get_item(&self, table: Table, key: Item) -> Result<Option<Item>> {
        let request = self.clients.dynamodb.get_item().table_name(self.get_table_name(table)).set_key(Some(key));
        let output = Box::pin(request.consistent_read(true).send()).await;
        let item = output.with_context(|| format!("reading the table {}", table.as_str()))?.item;
        Ok(item.filter(|item| is_unexpired(item, self.clock.now())))
    }

    /// Returns the items that exist, in any order. `keys` must be distinct.
    pub async fn get_items(&self, table: Table, keys: &[Item]) -> Result<Vec<Item>> {
        let name = &self.get_table_name(table);
        let batches = keys.chunks(100).map(|keys| async move {
            let mut items = Vec::new();
            let mut unread = KeysAndAttributes::builder().set_keys(Some(keys.into())).consistent_read(true).build()?;
            for attempt_index in 0..8 {
                let output =
                    Box::pin(self.clients.dynamodb.batch_get_item().request_items(name, unread).send()).await?;
                items.extend(output.responses.into_iter().flatten().flat_map(|(_, items)| items));
                match output.unprocessed_keys.and_then(|mut unprocessed| unprocessed.remove(name)) {
                    Some(unprocessed) if !unprocessed.keys.is_empty() => unread = unprocessed,
                    _ => return Ok(items),
                }
                sleep_with_backoff(attempt_index).await;
            }
            bail!("a batch read of the table {} is still throttled after 8 attempts", table.as_str())
        });
        Ok(futures::future::try_join_all(batches).await?.into_iter().flatten().collect())
    }

    /// Returns up to `limit` items, and reads as many pages as that takes.
    pub async fn query_items(&self, query: Query, limit: usize) -> Result<Vec<Item>> {
        Ok(self.read_pages(query, limit, None).await?.0)
    }

    /// Returns every unexpired record that matches.
    pub async fn query_records<T: DeserializeOwned>(&self, query: Query) -> Result<Vec<T>> {
        let mut items = self.query_items(query, usize::MAX).await?;
        items.retain(|item| is_unexpired(item, self.clock.now()));
        decode_items(items)
    }

    pub async fn count_items(&self, query: Query, limit: usize) -> Result<usize> {
        Ok(self.read_pages(query, limit, Some(Select::Count)).await?.1)
    }

    async fn read_pages(&self, query: Query, limit: usize, select: Option<Select>) -> Result<(Vec<Item>, usize)> {
        let request = (self.clients.dynamodb.query().table_name(self.get_table_name(query.table)))
            .set_index_name(query.index.map(str::to_owned))
            .consistent_read(query.index.is_none())
            .set_expression_attribute_names(Some(collect_attribute_names([query.condition.as_str()])))
            .set_expression_attribute_values(Some(query.values))
            .key_condition_expression(query.condition)
            .scan_index_forward(!query.is_descending)
            .set_select(select);
        let (mut items, mut count, mut start_key) = (Vec::new(), 0, None);
        while count < limit {
            let page = request.clone().set_exclusive_start_key(start_key).set_limit((limit - count).try_into().ok());
            let page =
                Box::pin(page.send()).await.with_context(|| format!("querying the table {}", query.table.as_str()))?;
            count += page.count as usize;
            items.extend(page.items.into_iter().flatten());
            start_key = page.last_evaluated_key;
            if start_key.is_none() {
                break;
            }
        }
        Ok((items, count))
    }
}
