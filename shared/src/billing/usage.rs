//! Adds jobs' cost rows and terminal states to the usage totals.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, Result, bail};
use parking_lot::Mutex;
use rust_decimal::Decimal;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use crate::{
    model::{CallOutcome, CostRow, JobId},
    platform::telemetry,
    store::{JobRow, Measure, Stores, UsageDelta, UsageEntry},
};

/// DynamoDB's limit.
const MAX_TRANSACTION_ACTIONS: usize = 100;
/// These keep one job's delta well inside that limit, and a transaction under 4 MB.
const MAX_DELTA_ACTIONS: usize = 60;
const MAX_DELTA_ROWS: usize = 2000;
const MAX_TRANSACTION_ENTRIES: usize = 4000;

/// Buffers usage deltas, so one transaction commits those of many jobs.
#[derive(Default)]
pub struct UsageAggregator {
    pending: Mutex<HashMap<JobId, UsageDelta>>,
    delta_added: Notify,
}

impl UsageAggregator {
    /// Buffers the part of `cost_rows` that the totals lack. Committing the delta of a job that has ended removes the
    /// job from the `due` index, so its webhook deliveries must already exist.
    pub fn add_job(&self, row: JobRow, cost_rows: &[CostRow]) {
        self.pending.lock().insert(row.job_id.clone(), build_delta(row, cost_rows));
        self.delta_added.notify_one();
    }

    /// Commits deltas until `shutdown` is cancelled, and then commits the rest. If a commit fails, its jobs stay due.
    pub async fn run_commit_loop(&self, stores: &Stores, shutdown: CancellationToken) {
        loop {
            let buffering = async {
                self.delta_added.notified().await;
                tokio::time::sleep(stores.settings.usage_linger).await;
            };
            let is_last = shutdown.run_until_cancelled(buffering).await.is_none();
            let deltas: Vec<UsageDelta> = self.pending.lock().drain().map(|(_, delta)| delta).collect();
            for batch in split_into_batches(deltas) {
                if let Err(error) = commit_batch(stores, &batch).await {
                    telemetry::report_error("add jobs to the usage totals", &error);
                }
            }
            if is_last {
                return;
            }
        }
    }
}

fn split_into_batches(deltas: Vec<UsageDelta>) -> Vec<Vec<UsageDelta>> {
    let (mut batches, mut action_count, mut entry_count) = (Vec::<Vec<UsageDelta>>::new(), 0, 0);
    for delta in deltas {
        (action_count, entry_count) = (action_count + delta.count_max_actions(), entry_count + delta.entries.len());
        match batches.last_mut() {
            Some(batch) if action_count <= MAX_TRANSACTION_ACTIONS && entry_count <= MAX_TRANSACTION_ENTRIES => {
                batch.push(delta);
            }
            _ => {
                (action_count, entry_count) = (delta.count_max_actions(), delta.entries.len());
                batches.push(vec![delta]);
            }
        }
    }
    batches
}

async fn commit_batch(stores: &Stores, batch: &[UsageDelta]) -> Result<()> {
    let is_applied = stores.usage.commit_deltas(batch).await?;
    for delta in batch.iter().filter(|delta| !is_applied || (delta.row.status.is_terminal() && !delta.is_final)) {
        reload_and_commit(stores, &delta.row).await?;
    }
    Ok(())
}

/// Commits the usage of a job whose delta was stale, or too large for one transaction.
async fn reload_and_commit(stores: &Stores, stale_row: &JobRow) -> Result<()> {
    for _ in 0..1000 {
        let row = stores.jobs.get_job(&stale_row.job_id).await?.context("the job's row is missing")?;
        // Only a caller that saw the terminal state has created the deliveries, so no other may commit it.
        if row.progress.due_key.is_none() || row.status.is_terminal() != stale_row.status.is_terminal() {
            return Ok(());
        }
        let cost_rows = stores.ledger.list_cost_rows(&row.job_id, 0).await?;
        let delta = build_delta(row, &cost_rows);
        let is_applied = stores.usage.commit_deltas(std::slice::from_ref(&delta)).await?;
        if is_applied && delta.billed_rows as usize >= cost_rows.len() {
            return Ok(());
        }
    }
    bail!("the usage of {} is not committed after 1,000 transactions", stale_row.job_id)
}

/// Builds the largest delta, starting at the row's `billed_rows`, that fits one transaction.
fn build_delta(row: JobRow, cost_rows: &[CostRow]) -> UsageDelta {
    let start = row.progress.billed_rows as usize;
    let mut row_count = cost_rows.len().saturating_sub(start).min(MAX_DELTA_ROWS);
    loop {
        let end = start + row_count;
        let is_final = row.status.is_terminal() && end >= cost_rows.len();
        let mut entries = build_cost_entries(&row, &cost_rows[..cost_rows.len().min(end)], start);
        if is_final && row.progress.counted.is_none() && !row.tenant.is_operator() {
            entries.push(build_job_entry(&row));
        }
        let delta = UsageDelta { row: row.clone(), billed_rows: end as u32, is_final, entries };
        if delta.count_max_actions() <= MAX_DELTA_ACTIONS {
            return delta;
        }
        row_count /= 2;
    }
}

fn collect_nonzero(amounts: impl IntoIterator<Item = (Measure, Decimal)>) -> BTreeMap<Measure, Decimal> {
    amounts.into_iter().filter(|(_, amount)| !amount.is_zero()).collect()
}

fn build_job_entry(row: &JobRow) -> UsageEntry {
    let outcome = row.progress.failure_code.map_or(Measure::Completed, Measure::Failed);
    UsageEntry {
        at: row.progress.completed_at.unwrap_or(row.updated_at),
        tenant: row.tenant.clone(),
        job_type: row.job_type.clone(),
        model: String::new(),
        amounts: collect_nonzero([(outcome, Decimal::ONE), (Measure::Units, row.progress.units.unwrap_or_default())]),
    }
}

/// Builds the entries of `cost_rows[start..]`. A row that supersedes an `unknown` row also subtracts that row.
fn build_cost_entries(row: &JobRow, cost_rows: &[CostRow], start: usize) -> Vec<UsageEntry> {
    let build_entry = |cost: &CostRow, sign: Decimal| {
        let to_decimal = |count: Option<u64>| Decimal::from(count.unwrap_or(0));
        let amounts = [
            (Measure::Calls, Decimal::ONE),
            (Measure::InputTokens, to_decimal(cost.input_tokens)),
            (Measure::CacheReadTokens, to_decimal(cost.cache_read_tokens)),
            (Measure::CacheWriteTokens, to_decimal(cost.cache_write_tokens)),
            (Measure::OutputTokens, to_decimal(cost.output_tokens)),
            (Measure::Usd, cost.cost_usd.unwrap_or_default().into()),
            (Measure::UnknownCalls, u8::from(cost.outcome == CallOutcome::Unknown).into()),
            (Measure::UnknownUsd, cost.max_cost_usd.unwrap_or_default().into()),
        ];
        UsageEntry {
            at: cost.ts_utc,
            tenant: row.tenant.clone(),
            job_type: row.job_type.clone(),
            model: cost.model.clone(),
            amounts: collect_nonzero(amounts.map(|(measure, amount)| (measure, amount * sign))),
        }
    };
    let (mut entries, mut unknown_rows) = (Vec::new(), HashMap::new());
    for (seq, cost) in cost_rows.iter().enumerate() {
        let superseded = unknown_rows.remove(&cost.call_id);
        if cost.outcome == CallOutcome::Unknown {
            unknown_rows.insert(&cost.call_id, cost);
        }
        if seq >= start {
            entries.extend(superseded.map(|superseded| build_entry(superseded, Decimal::NEGATIVE_ONE)));
            entries.push(build_entry(cost, Decimal::ONE));
        }
    }
    entries
}
