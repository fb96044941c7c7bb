//! Enforces a tenant's rate limit, backlog limit and monthly budget across all instances. Rejections do not disclose
//! amounts.

use std::{collections::HashMap, sync::Arc, time::Duration};

use jobspine::{
    api::ApiResult,
    billing::find_budget_rejection,
    model::{Code, Rejection, RequestError, TenantId, Time},
    store::{Stores, Tenant},
};
use parking_lot::Mutex;

/// A higher rate is split over several counters, to stay well below a partition's 1,000 writes a second.
const MAX_RATE_PER_COUNTER: u32 = 250;
const BACKLOG_COUNT_TTL: Duration = Duration::from_secs(1);

type TenantState<T> = Arc<tokio::sync::Mutex<T>>;

type RateWindows = Mutex<HashMap<TenantId, TenantState<RateWindow>>>;

pub struct Limits {
    stores: Arc<Stores>,
    request_windows: RateWindows,
    long_poll_windows: RateWindows,
    backlogs: Mutex<HashMap<TenantId, TenantState<Backlog>>>,
}

/// This instance's rate limit state for one second. Permits are reserved from the shared counters in blocks, so most
/// requests need no write.
#[derive(Default)]
struct RateWindow {
    second: i64,
    rate: u32,
    available_permits: u32,
    used_permits: u32,
    /// The permits remaining in each shared counter when it was last read.
    remaining_permits: Vec<u32>,
}

#[derive(Default)]
struct Backlog {
    counted_at: Option<Time>,
    limit: u32,
    unfinished_count: usize,
    /// The admission times of jobs that may not be in the index yet.
    admitted_at: Vec<Time>,
}

fn rate_limit_error(detail: &str, retry_after: Duration) -> RequestError {
    Rejection { retry_after: Some(retry_after), ..Rejection::new(Code::GateRate, detail) }.into()
}

fn get_tenant_state<T: Default>(states: &Mutex<HashMap<TenantId, TenantState<T>>>, tenant: &Tenant) -> TenantState<T> {
    states.lock().entry(tenant.tenant.clone()).or_default().clone()
}

impl Limits {
    pub fn new(stores: &Arc<Stores>) -> Self {
        Self {
            stores: stores.clone(),
            request_windows: Mutex::default(),
            long_poll_windows: Mutex::default(),
            backlogs: Mutex::default(),
        }
    }

    pub async fn acquire_request_permit(&self, tenant: &Tenant) -> ApiResult<()> {
        self.acquire_permit(&self.request_windows, "", tenant).await
    }

    /// Acquires a permit for one second of long polling. A long poll occupies one of the account's containers, so a
    /// tenant's concurrent long polls are limited to its `rate_per_s`.
    pub async fn try_acquire_long_poll_permit(&self, tenant: &Tenant) -> bool {
        self.acquire_permit(&self.long_poll_windows, "wait", tenant).await.is_ok()
    }

    async fn acquire_permit(&self, windows: &RateWindows, counter_prefix: &str, tenant: &Tenant) -> ApiResult<()> {
        let state = get_tenant_state(windows, tenant);
        let mut window = state.lock().await;
        let (second, rate) = (self.stores.clock.now().seconds(), tenant.rate_per_s);
        let counter_count = rate.div_ceil(MAX_RATE_PER_COUNTER).clamp(1, 64);
        let counter_limit = |counter: usize| rate / counter_count + u32::from((counter as u32) < rate % counter_count);
        if (window.second, window.rate) != (second, rate) {
            *window = RateWindow {
                second,
                rate,
                remaining_permits: (0..counter_count as usize).map(counter_limit).collect(),
                ..RateWindow::default()
            };
        }
        while window.available_permits == 0 {
            let available_counters =
                (0..window.remaining_permits.len()).filter(|counter| window.remaining_permits[*counter] > 0);
            let counter = fastrand::choice(available_counters.collect::<Vec<_>>());
            let counter =
                counter.ok_or_else(|| rate_limit_error("the tenant is over its rate", Duration::from_secs(1)))?;
            // The block size doubles with use and shrinks near the limit, where unused permits would starve other
            // instances.
            let block_size = (window.used_permits + 1).min(window.remaining_permits[counter] / 10 + 1);
            let reserved_total = self
                .stores
                .rate_counters
                .increment_counter(&tenant.tenant, &format!("{counter_prefix}{counter}"), second, block_size)
                .await?;
            window.available_permits =
                block_size.min(counter_limit(counter).saturating_sub(reserved_total - block_size));
            window.remaining_permits[counter] = counter_limit(counter).saturating_sub(reserved_total);
        }
        (window.available_permits, window.used_permits) = (window.available_permits - 1, window.used_permits + 1);
        Ok(())
    }

    pub async fn check_monthly_budget(&self, tenant: &Tenant) -> ApiResult<()> {
        let Some(budget) = tenant.monthly_budget_usd else { return Ok(()) };
        match find_budget_rejection(&self.stores, &tenant.tenant, budget).await? {
            // The operator may raise the budget, so `retry_after` is at most one hour.
            Some(period) => {
                Err(rate_limit_error("the tenant's monthly budget is exhausted", period.min(Duration::from_hours(1))))
            }
            _ => Ok(()),
        }
    }

    /// Recounts the backlog if the count is stale, so that [`Self::reserve_backlog_slot`] needs no round trip.
    pub async fn refresh_backlog_count(&self, tenant: &Tenant) -> ApiResult<()> {
        let Some(limit) = tenant.max_backlog else { return Ok(()) };
        let state = get_tenant_state(&self.backlogs, tenant);
        let mut backlog = state.lock().await;
        let now = self.stores.clock.now();
        if backlog.limit != limit || backlog.counted_at.is_none_or(|at| now.since(at) >= BACKLOG_COUNT_TTL) {
            backlog.unfinished_count = self.stores.jobs.count_unfinished(&tenant.tenant, limit as usize).await?;
            backlog.admitted_at.retain(|at| now.since(*at) < BACKLOG_COUNT_TTL / 10);
            (backlog.counted_at, backlog.limit) = (Some(now), limit);
        }
        Ok(())
    }

    pub async fn reserve_backlog_slot(&self, tenant: &Tenant) -> ApiResult<()> {
        let Some(limit) = tenant.max_backlog else { return Ok(()) };
        let state = get_tenant_state(&self.backlogs, tenant);
        let mut backlog = state.lock().await;
        if backlog.unfinished_count + backlog.admitted_at.len() >= limit as usize {
            return Err(rate_limit_error("the tenant has too many unfinished jobs", BACKLOG_COUNT_TTL * 2));
        }
        backlog.admitted_at.push(self.stores.clock.now());
        Ok(())
    }
}
