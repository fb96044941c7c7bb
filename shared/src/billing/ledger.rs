//! One job's cost rows and budget, during one lease.

use std::{collections::HashMap, sync::Arc};

use anyhow::Result;
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::{
    model::{CallOutcome, CostRow, Digest, Time, Usd},
    platform::telemetry::{self, Metric},
    store::{CallRecord, JobRow, RetryCause, Stores},
};

#[derive(Default)]
pub struct Ledger {
    /// Serializes appends, because each row holds the hash of the previous one.
    append_lock: tokio::sync::Mutex<()>,
    state: Mutex<LedgerState>,
    reservation_released: Notify,
}

#[derive(Default)]
struct LedgerState {
    rows: Vec<CostRow>,
    /// By call id: the maximum cost while the cost is unknown, and `None` once it is known.
    max_costs: HashMap<String, Option<Usd>>,
    /// The known cost plus the maximum cost of unknown calls.
    spent: Usd,
    reserved: Usd,
}

/// Whether the worker that records a call still holds the job.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LeaseState {
    Held,
    Lost,
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("call would exceed budget_usd: max_cost_usd={max_cost}, spent_usd={spent}, budget_usd={budget}")]
pub struct BudgetExceeded {
    max_cost: Usd,
    spent: Usd,
    budget: Usd,
}

/// A call's maximum cost, counted against the budget until the call's row is in the ledger.
pub struct Reservation(Arc<Ledger>, Usd);

impl Drop for Reservation {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.reserved = state.reserved - self.1;
        self.0.reservation_released.notify_waiters();
    }
}

impl LedgerState {
    fn push_row(&mut self, row: CostRow) {
        let superseded = self.max_costs.insert(row.call_id.clone(), row.max_cost_usd).flatten().unwrap_or_default();
        self.spent = self.spent - superseded + row.cost_usd.or(row.max_cost_usd).unwrap_or_default();
        self.rows.push(row);
    }

    fn get_head(&self) -> Digest {
        self.rows.last().map_or_else(Digest::zero, |row| row.hash.clone())
    }

    /// Returns `None` if the call already has a row, unless `call` replaces an unknown cost with a known one.
    fn build_row(&self, job: &JobRow, step: &str, call_id: &str, call: &CallRecord, now: Time) -> Option<CostRow> {
        let is_unknown = call.outcome == CallOutcome::Unknown;
        if self.max_costs.get(call_id).is_some_and(|max_cost| max_cost.is_none() || is_unknown) {
            return None;
        }
        let tokens = (!is_unknown).then(|| call.tokens.unwrap_or_default());
        let cost_usd = (!is_unknown).then(|| call.cost.unwrap_or_default());
        let cumulative_before = self.rows.last().map_or_default(|row| row.cumulative_after_usd);
        let row = CostRow {
            job_id: job.job_id.clone(),
            tenant: job.tenant.clone(),
            seq: self.rows.len() as u32,
            call_id: call_id.to_owned(),
            unit_id: step.to_owned(),
            provider: call.provider.clone(),
            model: call.model.clone(),
            request_id: call.request_id.clone(),
            outcome: call.outcome,
            input_tokens: tokens.map(|tokens| tokens.input),
            cache_read_tokens: tokens.map(|tokens| tokens.cache_read),
            cache_write_tokens: tokens.map(|tokens| tokens.cache_write + tokens.cache_write_extended),
            output_tokens: tokens.map(|tokens| tokens.output),
            pricing_ref: call.pricing_ref.clone(),
            cost_usd,
            max_cost_usd: is_unknown.then_some(call.max_cost),
            cumulative_after_usd: cumulative_before + cost_usd.unwrap_or_default(),
            ts_utc: now,
            prev_hash: self.get_head(),
            hash: Digest::zero(),
            response_model: call.response_model.clone(),
            service_tier: call.service_tier,
            extended_cache_write_tokens: tokens.map(|tokens| tokens.cache_write_extended).filter(|count| *count > 0),
        };
        Some(CostRow { hash: row.compute_hash(), ..row })
    }
}

impl Ledger {
    pub fn get_rows(&self) -> Vec<CostRow> {
        self.state.lock().rows.clone()
    }

    pub fn row_count(&self) -> u32 {
        self.state.lock().rows.len() as u32
    }

    /// Returns the hash of the last row, or zeros.
    pub fn get_head(&self) -> Digest {
        self.state.lock().get_head()
    }

    /// Reads the rows that other workers have appended.
    pub async fn load_new_rows(&self, stores: &Stores, job: &JobRow) -> Result<()> {
        let rows = stores.ledger.list_cost_rows(&job.job_id, self.row_count()).await?;
        let mut state = self.state.lock();
        rows.into_iter().for_each(|row| state.push_row(row));
        Ok(())
    }

    /// Ensures that `call` has a cost row. It is idempotent.
    pub async fn record_call(
        &self,
        stores: &Stores,
        job: &JobRow,
        step: &str,
        call_id: &str,
        call: &CallRecord,
        lease: LeaseState,
    ) -> Result<()> {
        if call.reused_from.is_some() || call.retry_cause == Some(RetryCause::ThrottledAgain) {
            return Ok(());
        }
        let _appending = self.append_lock.lock().await;
        loop {
            let Some(row) = self.state.lock().build_row(job, step, call_id, call, stores.clock.now()) else {
                return Ok(());
            };
            let is_appended = match lease {
                LeaseState::Held => stores.ledger.append_cost_row(&row).await?,
                LeaseState::Lost => stores.ledger.append_late_cost_row(job, &row).await?,
            };
            if is_appended {
                telemetry::increment_metric(Metric::UnknownCalls, usize::from(row.outcome == CallOutcome::Unknown));
                self.state.lock().push_row(row);
            } else {
                self.load_new_rows(stores, job).await?;
            }
        }
    }

    /// Reserves `max_cost`. Calls in flight usually cost less than their reservations, so if only those prevent it,
    /// this waits for them.
    pub async fn reserve(self: &Arc<Self>, max_cost: Usd, budget: Option<Usd>) -> Result<Reservation, BudgetExceeded> {
        loop {
            let reservation_released = self.reservation_released.notified();
            {
                let mut state = self.state.lock();
                match budget {
                    Some(budget) if state.spent + max_cost > budget => {
                        return Err(BudgetExceeded { max_cost, spent: state.spent, budget });
                    }
                    Some(budget) if state.spent + state.reserved + max_cost > budget => {}
                    _ => {
                        state.reserved = state.reserved + max_cost;
                        return Ok(Reservation(self.clone(), max_cost));
                    }
                }
            }
            reservation_released.await;
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use proptest::prelude::*;

    use super::*;
    use crate::{
        model::{Spend, verify_chain},
        test_support::{build_call, build_job_row, parse_usd},
    };

    #[test]
    fn a_reservation_waits_for_calls_in_flight_and_fails_only_on_spent_money() {
        let (ledger, budget) = (Arc::new(Ledger::default()), Some(parse_usd("0.5")));
        let in_flight = ledger.reserve(parse_usd("0.3"), budget).now_or_never().unwrap().unwrap();
        let mut waiting = ledger.reserve(parse_usd("0.3"), budget).boxed();
        assert!((&mut waiting).now_or_never().is_none());
        ledger.state.lock().spent = parse_usd("0.2");
        drop(in_flight);
        assert!(waiting.now_or_never().unwrap().is_ok());
        let error = ledger.reserve(parse_usd("0.31"), budget).now_or_never().unwrap().err().unwrap();
        assert_eq!(error.to_string(), "call would exceed budget_usd: max_cost_usd=0.31, spent_usd=0.2, budget_usd=0.5");
    }

    proptest! {
        #![proptest_config(crate::test_support::seeded_config())]

        #[test]
        fn each_call_counts_once_in_any_order_of_reports(
            reports in prop::collection::vec((0..5_u8, any::<bool>()), 0..20),
        ) {
            let (job, mut state) = (build_job_row(), LedgerState::default());
            let mut is_known_by_call = HashMap::new();
            for (call_id, is_known) in reports {
                let call = build_call(if is_known { CallOutcome::Ok } else { CallOutcome::Unknown });
                if let Some(row) = state.build_row(&job, "step", &call_id.to_string(), &call, Time::MIN) {
                    state.push_row(row);
                }
                *is_known_by_call.entry(call_id).or_insert(false) |= is_known;
            }
            let call = build_call(CallOutcome::Ok);
            let costs = is_known_by_call.values().map(|is_known| call.cost.filter(|_| *is_known).unwrap_or(call.max_cost));
            let spend = Spend::of(&state.rows);
            prop_assert_eq!(state.spent, costs.sum::<Usd>());
            prop_assert_eq!(state.spent, spend.cost_usd + spend.unknown_max_usd);
            prop_assert_eq!(verify_chain(&state.rows, Some(&state.get_head())), Ok(0));
        }
    }
}
