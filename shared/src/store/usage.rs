//! Usage totals. A cost row is added in the same transaction that marks it as added, so it counts exactly once.
//!
//! There are totals for each day, and a journal of the same amounts for a window that starts or ends inside a day.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use aws_sdk_dynamodb::types::AttributeValue;
use futures::future::try_join_all;
use rust_decimal::Decimal;
use serde::{Deserialize, Serialize};

use super::{
    dynamodb::{DynamoDb, Item, Query, Table, build_key, get_string},
    job_row::{JobRow, build_job_key},
    write::Write,
};
use crate::model::{Code, Shard, TenantId, Time, Usd, random_hex};

/// A summed quantity. The stored names are short because DynamoDB charges journal writes by the kilobyte.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Measure {
    Completed,
    Units,
    Calls,
    #[serde(rename = "in")]
    InputTokens,
    #[serde(rename = "cache_r")]
    CacheReadTokens,
    #[serde(rename = "cache_w")]
    CacheWriteTokens,
    #[serde(rename = "out")]
    OutputTokens,
    Usd,
    UnknownCalls,
    UnknownUsd,
    #[serde(untagged)]
    Failed(Code),
}

#[derive(Debug, Clone)]
pub struct UsageEntry {
    pub at: Time,
    pub tenant: TenantId,
    pub job_type: String,
    /// Empty for the job counts and units, which belong to no model.
    pub model: String,
    pub amounts: BTreeMap<Measure, Decimal>,
}

/// The amounts that one job adds to the totals.
#[derive(Debug)]
pub struct UsageDelta {
    /// The delta is refused if `billed_rows`, `late_rows` or `counted` has changed since this row was read.
    pub row: JobRow,
    pub billed_rows: u32,
    /// The job has ended and this delta includes its last cost row, so the job leaves the `due` index.
    pub is_final: bool,
    pub entries: Vec<UsageEntry>,
}

type JournalLine = (i64, TenantId, String, String, BTreeMap<Measure, Decimal>);

#[derive(Serialize, Deserialize)]
struct Journal {
    lines: String,
}

const JOURNAL_LINES_PER_ITEM: usize = 400;
const JOURNAL_ITEMS_PER_READ: usize = 500;
const MINUTE_MS: i64 = 60_000;

fn truncate_to_minute(time: Time) -> Time {
    Time::from_millis(time.millis() - time.millis() % MINUTE_MS)
}

fn build_spend_key(tenant: &TenantId, shard: Shard, time: Time) -> Item {
    build_key(shard.key(format_args!("spend#{tenant}")), time.start_of_month().date())
}

fn parse_decimal(value: &AttributeValue) -> Option<Decimal> {
    let digits = value.as_n().ok()?;
    digits.parse().or_else(|_| Decimal::from_scientific(digits)).ok()
}

impl UsageDelta {
    fn build_row_update(&self) -> Write {
        let progress = &self.row.progress;
        let write = Write::update(Table::Jobs, build_job_key(&self.row.job_id)).set("billed_rows", self.billed_rows);
        let write = write.with(":billed", progress.billed_rows);
        if !self.is_final {
            return write.when("#billed_rows = :billed");
        }
        let require_unchanged = |name: &str, is_set: bool| match is_set {
            true => format!("#{name} = :{name}"),
            false => format!("attribute_not_exists(#{name})"),
        };
        let (late, counted) = (
            require_unchanged("late_rows", progress.late_rows.is_some()),
            require_unchanged("counted", progress.counted.is_some()),
        );
        let write = write.set("counted", true).remove(&["due_shard", "due_key"]);
        let write = write.when(format!("#billed_rows = :billed AND {late} AND {counted}"));
        progress.late_rows.into_iter().fold(write, |write, late_rows| write.with(":late_rows", late_rows))
    }

    /// An upper bound on the number of actions that this delta adds to a transaction.
    pub fn count_max_actions(&self) -> usize {
        let minutes: std::collections::BTreeSet<_> =
            self.entries.iter().map(|entry| truncate_to_minute(entry.at)).collect();
        1 + 3 * minutes.len() + self.entries.len() / JOURNAL_LINES_PER_ITEM
    }
}

pub struct UsageStore {
    pub(super) db: DynamoDb,
}

impl UsageStore {
    /// Atomically adds `deltas`, each of a different job. Returns false, and adds none, if one is stale.
    pub async fn commit_deltas(&self, deltas: &[UsageDelta]) -> Result<bool> {
        let shard = Shard::random();
        let mut days: BTreeMap<String, BTreeMap<String, Decimal>> = BTreeMap::new();
        let mut months: BTreeMap<(&TenantId, Time), Decimal> = BTreeMap::new();
        let mut journal: BTreeMap<Time, Vec<JournalLine>> = BTreeMap::new();
        for entry in deltas.iter().flat_map(|delta| &delta.entries) {
            let day = days.entry(format!("{}#{}#{}", entry.at.date(), entry.tenant, entry.job_type)).or_default();
            for (measure, amount) in &entry.amounts {
                let name = serde_json::to_value(measure)?;
                *day.entry(format!("{}|{}", name.as_str().unwrap_or_default(), entry.model)).or_default() += amount;
                if matches!(measure, Measure::Usd | Measure::UnknownUsd) {
                    *months.entry((&entry.tenant, entry.at.start_of_month())).or_default() += amount;
                }
            }
            let UsageEntry { at, tenant, job_type, model, amounts } = entry.clone();
            journal.entry(truncate_to_minute(at)).or_default().push((at.millis(), tenant, job_type, model, amounts));
        }
        let mut writes: Vec<Write> = deltas.iter().map(UsageDelta::build_row_update).collect();
        for (sk, amounts) in days {
            let write = Write::update(Table::Ops, build_key(shard.key("usage"), sk));
            writes.push(amounts.iter().fold(write, |write, (name, amount)| write.add(name, amount)));
        }
        for ((tenant, month), amount) in months {
            writes.push(Write::update(Table::Ops, build_spend_key(tenant, shard, month)).add("usd", amount));
        }
        for (minute, lines) in journal {
            for lines in lines.chunks(JOURNAL_LINES_PER_ITEM) {
                let key = build_key(shard.key("journal"), format!("{minute}#{}", random_hex::<8>()));
                writes.push(Write::put(Table::Ops, key, &Journal { lines: serde_json::to_string(lines)? }));
            }
        }
        Ok(self.db.run_transaction(writes).await?.is_none())
    }

    /// Returns the known cost plus the maximum cost of unknown calls, in the current UTC month.
    pub async fn get_monthly_spend(&self, tenant: &TenantId) -> Result<Usd> {
        self.get_spend_in_month(tenant, self.db.clock.now()).await
    }

    pub async fn get_spend_in_month(&self, tenant: &TenantId, month: Time) -> Result<Usd> {
        let keys: Vec<Item> = Shard::all().map(|shard| build_spend_key(tenant, shard, month)).collect();
        let shards = self.db.get_items(Table::Ops, &keys).await?;
        Ok(shards.iter().filter_map(|item| parse_decimal(item.get("usd")?)).sum::<Decimal>().into())
    }

    /// Returns the usage in `[since, until)`. Each entry is a sum, dated at the start of its day.
    pub async fn list_usage(&self, since: Time, until: Time) -> Result<Vec<UsageEntry>> {
        let first_day = if since == since.start_of_day() { since } else { since.start_of_next_day() };
        // No usage is dated in the future, so a window that ends after now can use the daily totals for today.
        let until = if until > self.db.clock.now() { until.start_of_next_day() } else { until };
        let end_of_days = until.start_of_day();
        if first_day >= end_of_days {
            return self.sum_journal(since, until).await;
        }
        let parts = futures::try_join!(
            self.sum_journal(since, first_day),
            self.read_daily_totals(first_day, end_of_days),
            self.sum_journal(end_of_days, until)
        )?;
        Ok([parts.0, parts.1, parts.2].concat())
    }

    async fn query_all_shards(&self, prefix: &str, low: String, high: String) -> Result<Vec<Item>> {
        let query = |shard: Shard| Query::new(Table::Ops, "pk", shard.key(prefix)).between("sk", &low, &high);
        Ok(try_join_all(Shard::all().map(|shard| self.db.query_items(query(shard), usize::MAX))).await?.concat())
    }

    async fn read_daily_totals(&self, since: Time, until: Time) -> Result<Vec<UsageEntry>> {
        let mut entries = Vec::new();
        for item in self.query_all_shards("usage", since.date().to_string(), until.date().to_string()).await? {
            let parts: Vec<&str> = get_string(&item, "sk").split('#').collect();
            let [day, tenant, job_type] = parts[..] else { anyhow::bail!("a usage key is malformed") };
            let mut models: BTreeMap<&str, BTreeMap<Measure, Decimal>> = BTreeMap::new();
            for (name, value) in &item {
                if let Some((measure, model)) = name.split_once('|') {
                    let amount = parse_decimal(value).context("a usage total is not a number")?;
                    models.entry(model).or_default().insert(serde_json::from_value(measure.into())?, amount);
                }
            }
            let (at, tenant): (Time, TenantId) = (day.parse().map_err(anyhow::Error::msg)?, tenant.parse()?);
            entries.extend(models.into_iter().map(|(model, amounts)| UsageEntry {
                at,
                tenant: tenant.clone(),
                job_type: job_type.to_owned(),
                model: model.to_owned(),
                amounts,
            }));
        }
        Ok(entries)
    }

    /// Sums as it reads, so that a busy day does not have to fit in memory.
    async fn sum_journal(&self, since: Time, until: Time) -> Result<Vec<UsageEntry>> {
        let mut sums: BTreeMap<(Time, TenantId, String, String), BTreeMap<Measure, Decimal>> = BTreeMap::new();
        let shards =
            Shard::all().filter(|_| since < until).map(|shard| Query::new(Table::Ops, "pk", shard.key("journal")));
        let mut unread: Vec<(Query, String)> =
            shards.map(|query| (query, truncate_to_minute(since).to_string())).collect();
        while !unread.is_empty() {
            let reads = unread.iter().map(|(query, from)| {
                self.db.query_items(query.clone().between("sk", from, format!("{until}$")), JOURNAL_ITEMS_PER_READ)
            });
            let pages = try_join_all(reads).await?;
            for item in pages.iter().flatten() {
                for (at, tenant, job_type, model, amounts) in
                    serde_json::from_str::<Vec<JournalLine>>(get_string(item, "lines"))?
                {
                    let at = Time::from_millis(at);
                    if (since..until).contains(&at) {
                        let sum = sums.entry((at.start_of_day(), tenant, job_type, model)).or_default();
                        amounts.into_iter().for_each(|(measure, amount)| *sum.entry(measure).or_default() += amount);
                    }
                }
            }
            let rest = |((query, _), page): ((Query, String), Vec<Item>)| {
                Some((query, format!("{} ", get_string(page.get(JOURNAL_ITEMS_PER_READ - 1)?, "sk"))))
            };
            unread = unread.into_iter().zip(pages).filter_map(rest).collect();
        }
        Ok(sums
            .into_iter()
            .map(|((at, tenant, job_type, model), amounts)| UsageEntry { at, tenant, job_type, model, amounts })
            .collect())
    }
}
