//! Reserves each call's maximum cost from this container's block of its tenant's `monthly_budget_usd`.

use std::{collections::HashMap, sync::Arc, time::Duration};

use anyhow::Result;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::budget_record::{BLOCK_LEASE, BlockRequest, BudgetRecord};
use crate::{
    admission::{FairSemaphore, TenantWait},
    model::{TenantId, Time, Usd, random_hex},
    platform::telemetry,
    store::{SharedRecord, Stores},
};

const RETRY_INTERVAL: Duration = Duration::from_millis(250);
/// A block that no call has used for this long returns its surplus.
const IDLE_TIMEOUT: Duration = Duration::from_secs(1);

pub struct MonthlyBudgets {
    stores: Arc<Stores>,
    /// By tenant and the start of the month.
    blocks: Mutex<HashMap<(TenantId, Time), Arc<LocalBlock>>>,
}

struct LocalBlock {
    tenant: TenantId,
    month: Time,
    holder_id: String,
    /// Its holder may reserve, and write the shared record.
    writer: FairSemaphore,
    state: Mutex<BlockState>,
}

#[derive(Default, Clone, Copy)]
struct BlockState {
    budget: Usd,
    spent: Usd,
    reported_spent: Usd,
    in_flight: Usd,
    /// `spent` and `in_flight` together stay within it.
    limit: Usd,
    written_at: Option<Time>,
    used_at: Option<Time>,
}

/// A call's maximum cost, counted against the monthly budget until it is dropped.
pub struct MonthlyReservation {
    block: Arc<LocalBlock>,
    max_cost: Usd,
    /// What the call counts as when the reservation is dropped.
    pub cost: Usd,
}

impl Drop for MonthlyReservation {
    fn drop(&mut self) {
        let mut state = self.block.state.lock();
        (state.in_flight, state.spent) = (state.in_flight - self.max_cost, state.spent + self.cost);
    }
}

pub enum MonthlyDecision {
    NoBudget,
    Reserved(MonthlyReservation),
    Exhausted,
}

/// Returns for how long the gate rejects `tenant`'s submissions, if too little of `budget` is left.
pub async fn find_budget_rejection(stores: &Stores, tenant: &TenantId, budget: Usd) -> Result<Option<Duration>> {
    let record = stores.coordination.get_record(SharedRecord::MonthlyBudget(tenant, stores.clock.now()));
    let (spent, record): (_, BudgetRecord) = futures::try_join!(stores.usage.get_monthly_spend(tenant), record)?;
    Ok(record.find_rejection_period(budget, spent, stores.clock.now()))
}

impl MonthlyBudgets {
    pub fn new(stores: Arc<Stores>) -> Self {
        Self { stores, blocks: Mutex::default() }
    }

    /// If only other calls in flight prevent the reservation, this waits for them.
    pub async fn reserve(&self, tenant: &TenantId, max_cost: Usd) -> Result<MonthlyDecision> {
        let budget = self.stores.tenants.get_tenant(tenant).await?.and_then(|tenant| tenant.monthly_budget_usd);
        let Some(budget) = budget else { return Ok(MonthlyDecision::NoBudget) };
        let (clock, month) = (&self.stores.clock, self.stores.clock.now().start_of_month());
        let create_block = || {
            let (holder_id, writer) = (random_hex::<6>(), FairSemaphore::new(1));
            Arc::new(LocalBlock { tenant: tenant.clone(), month, holder_id, writer, state: Mutex::default() })
        };
        let block = self.blocks.lock().entry((tenant.clone(), month)).or_insert_with(create_block).clone();
        let _writer = block.writer.acquire(tenant, 1).await;
        let try_reserve = || {
            let (mut state, now) = (block.state.lock(), clock.now());
            let is_valid = state.budget == budget && state.written_at.is_some_and(|at| now < at + BLOCK_LEASE * 2 / 3);
            (is_valid && state.spent + state.in_flight + max_cost <= state.limit).then(|| {
                (state.in_flight, state.used_at) = (state.in_flight + max_cost, Some(now));
                MonthlyDecision::Reserved(MonthlyReservation { block: block.clone(), max_cost, cost: Usd::ZERO })
            })
        };
        let mut may_fit_later = None;
        loop {
            match (try_reserve(), may_fit_later) {
                (Some(reserved), _) => return Ok(reserved),
                (None, Some(false)) => return Ok(MonthlyDecision::Exhausted),
                (None, Some(true)) => clock.sleep(RETRY_INTERVAL).await,
                (None, None) => {}
            }
            may_fit_later = Some(self.write_block(&block, budget, Some(max_cost)).await?);
        }
    }

    /// Reports what was spent, and reserves for the calls in flight and for one of `call_cost`.
    async fn write_block(&self, block: &LocalBlock, budget: Usd, call_cost: Option<Usd>) -> Result<bool> {
        let LocalBlock { tenant, month, holder_id, .. } = block;
        let usage_total = self.stores.usage.get_spend_in_month(tenant, *month).await?;
        let BlockState { spent, reported_spent, in_flight, .. } = {
            let mut state = block.state.lock();
            // The write can shrink the block even if it then fails or is cancelled.
            state.limit = state.spent + state.in_flight;
            *state
        };
        let request = BlockRequest { holder_id, budget, usage_total, spent, reported_spent, in_flight, call_cost };
        let now = self.stores.clock.now();
        let apply = |record: &mut BudgetRecord| record.apply_request(&request, now);
        let grant = self.stores.coordination.update_record(SharedRecord::MonthlyBudget(tenant, *month), apply).await?;
        let mut state = block.state.lock();
        state.reported_spent = spent;
        (state.budget, state.limit, state.written_at) = (budget, state.reported_spent + grant.reserved, Some(now));
        Ok(grant.may_fit_later)
    }

    /// Renews the blocks that are in use and returns the others, until `shutdown` is cancelled and once more then.
    pub async fn run_renewal_loop(&self, shutdown: CancellationToken) {
        loop {
            let is_last = shutdown.run_until_cancelled(self.stores.clock.sleep(IDLE_TIMEOUT)).await.is_none();
            let blocks = Vec::from_iter(self.blocks.lock().values().cloned());
            let renewals = blocks.iter().map(async |block| {
                let Some(_writer) = block.writer.try_acquire(&block.tenant, 1) else { return };
                let (state, now) = (*block.state.lock(), self.stores.clock.now());
                let is_older = |time: Option<Time>, age| time.is_some_and(|time| now.since(time) >= age);
                let has_surplus = state.limit > state.spent + state.in_flight || state.spent != state.reported_spent;
                let must_renew = state.in_flight > Usd::ZERO && is_older(state.written_at, BLOCK_LEASE / 3);
                if (must_renew || (has_surplus && (is_last || is_older(state.used_at, IDLE_TIMEOUT))))
                    && let Err(error) = self.write_block(block, state.budget, None).await
                {
                    telemetry::report_error("renew a block of a monthly budget", &error);
                }
            });
            futures::future::join_all(renewals).await;
            if is_last {
                return;
            }
        }
    }

    pub fn list_waits(&self) -> Vec<TenantWait> {
        self.blocks.lock().values().flat_map(|block| block.writer.list_waits()).collect()
    }
}
