use std::{
    collections::{BTreeMap, HashMap},
    future::poll_fn,
    mem::DropGuard,
    sync::Arc,
    task::{Poll, Waker},
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use crate::model::TenantId;

/// A weighted semaphore that serves the tenant that holds the least, and each tenant's requests in FIFO order.
///
/// A permit can be held for minutes, so order alone cannot bound a wait. The reserve does: it is granted only to
/// tenants that hold at most a quarter of it.
#[derive(Debug)]
pub struct FairSemaphore(Arc<Mutex<State>>);

#[derive(Debug, Default)]
struct State {
    /// By [`Pool`].
    capacity: [usize; 2],
    used: [usize; 2],
    /// Has an entry only for tenants that hold or wait.
    tenants: HashMap<TenantId, TenantState>,
    waiter_count: usize,
    /// The grants that their waiters have not collected yet, by waiter id.
    grants: HashMap<u64, (Pool, usize)>,
    /// Numbers both waiters and grants.
    last_id: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Pool {
    General,
    Reserve,
}

#[derive(Debug, Default)]
struct TenantState {
    held: usize,
    last_grant_id: u64,
    waiters: BTreeMap<u64, Waiter>,
}

#[derive(Debug)]
struct Waiter {
    weight: usize,
    waker: Option<Waker>,
    started_at: Instant,
}

/// One tenant's waiting requests.
pub struct TenantWait {
    pub tenant: TenantId,
    pub count: usize,
    pub max_duration: Duration,
}

/// Releases its weight when it is dropped.
#[derive(Debug)]
pub struct Permit {
    state: Arc<Mutex<State>>,
    tenant: TenantId,
    pool: Pool,
    weight: usize,
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.state.lock().release(&self.tenant, self.pool, self.weight);
    }
}

impl State {
    /// A weight above the general capacity takes all of it.
    fn fit_request(&self, pool: Pool, held: usize, weight: usize) -> Option<(Pool, usize)> {
        let (capacity, used) = (self.capacity[pool as usize], self.used[pool as usize]);
        let weight = if pool == Pool::General { weight.min(capacity) } else { weight };
        let is_eligible = pool == Pool::General || held + weight <= capacity.div_ceil(4);
        (is_eligible && used + weight <= capacity).then_some((pool, weight))
    }

    fn record_grant(&mut self, tenant: &TenantId, (pool, weight): (Pool, usize)) {
        self.last_id += 1;
        self.used[pool as usize] += weight;
        let state = self.tenants.entry(tenant.clone()).or_default();
        (state.held, state.last_grant_id) = (state.held + weight, self.last_id);
    }

    fn release(&mut self, tenant: &TenantId, pool: Pool, weight: usize) {
        self.used[pool as usize] -= weight;
        self.tenants.get_mut(tenant).into_iter().for_each(|state| state.held -= weight);
        self.serve_waiters();
        if self.tenants.get(tenant).is_some_and(|state| state.held == 0 && state.waiters.is_empty()) {
            self.tenants.remove(tenant);
        }
    }

    /// In the general pool no request overtakes the next one, so a large request is not starved.
    fn find_next_grant(&self) -> Option<(TenantId, (Pool, usize))> {
        let heads = self.tenants.iter().filter_map(|(tenant, state)| {
            let (id, waiter) = state.waiters.first_key_value()?;
            Some(((state.held, state.last_grant_id, *id), tenant, waiter.weight))
        });
        let (order, tenant, weight) = heads.clone().min()?;
        let general = self.fit_request(Pool::General, order.0, weight).map(|grant| (tenant.clone(), grant));
        general.or_else(|| {
            let fitting =
                heads.filter(|(order, _, weight)| self.fit_request(Pool::Reserve, order.0, *weight).is_some());
            fitting.min().map(|(_, tenant, weight)| (tenant.clone(), (Pool::Reserve, weight)))
        })
    }

    fn serve_waiters(&mut self) {
        while self.waiter_count > 0
            && let Some((tenant, grant)) = self.find_next_grant()
        {
            let waiters = &mut self.tenants.get_mut(&tenant).expect("the tenant has a waiter").waiters;
            let (id, waiter) = waiters.pop_first().expect("the tenant has a waiter");
            self.waiter_count -= 1;
            self.record_grant(&tenant, grant);
            self.grants.insert(id, grant);
            waiter.waker.into_iter().for_each(Waker::wake);
        }
    }
}

impl FairSemaphore {
    pub fn new(capacity: usize) -> Self {
        Self::with_reserve(capacity, 0)
    }

    /// `reserve` is in addition to `capacity`.
    pub fn with_reserve(capacity: usize, reserve: usize) -> Self {
        Self(Arc::new(Mutex::new(State { capacity: [capacity, reserve], ..State::default() })))
    }

    /// The reserve is a sixteenth of `limit`, and inside it.
    pub fn with_limit(limit: usize) -> Self {
        Self::with_reserve(limit - limit / 16, limit / 16)
    }

    pub fn capacity(&self) -> usize {
        self.0.lock().capacity[Pool::General as usize]
    }

    /// Permits that are held stay valid. After a reduction, none is granted until the total is below `capacity`.
    pub fn set_capacity(&self, capacity: usize) {
        let mut state = self.0.lock();
        state.capacity[Pool::General as usize] = capacity;
        state.serve_waiters();
    }

    pub fn has_waiters(&self) -> bool {
        self.0.lock().waiter_count > 0
    }

    pub fn list_waits(&self) -> Vec<TenantWait> {
        let state = self.0.lock();
        let waits = state.tenants.iter().filter_map(|(tenant, TenantState { waiters, .. })| {
            let max_duration = waiters.first_key_value()?.1.started_at.elapsed();
            Some(TenantWait { tenant: tenant.clone(), count: waiters.len(), max_duration })
        });
        waits.collect()
    }

    /// Returns `None` if the request would have to wait, or to overtake a waiter.
    pub fn try_acquire(&self, tenant: &TenantId, weight: usize) -> Option<Permit> {
        if self.has_waiters() { None } else { self.try_extend(tenant, weight) }
    }

    /// Like [`Self::try_acquire`], but overtakes waiters. It is for work that already holds a permit.
    pub fn try_extend(&self, tenant: &TenantId, weight: usize) -> Option<Permit> {
        let mut state = self.0.lock();
        let held = state.tenants.get(tenant).map_or(0, |tenant| tenant.held);
        let grant =
            [Pool::General, Pool::Reserve].into_iter().find_map(|pool| state.fit_request(pool, held, weight))?;
        state.record_grant(tenant, grant);
        Some(self.create_permit(tenant, grant))
    }

    fn create_permit(&self, tenant: &TenantId, (pool, weight): (Pool, usize)) -> Permit {
        Permit { state: self.0.clone(), tenant: tenant.clone(), pool, weight }
    }

    /// Waits for `weight` permits. Cancellation is safe.
    pub async fn acquire(&self, tenant: &TenantId, weight: usize) -> Permit {
        if let Some(permit) = self.try_acquire(tenant, weight) {
            return permit;
        }
        let id = {
            let mut state = self.0.lock();
            (state.last_id, state.waiter_count) = (state.last_id + 1, state.waiter_count + 1);
            let (id, waiter) = (state.last_id, Waiter { weight, waker: None, started_at: Instant::now() });
            state.tenants.entry(tenant.clone()).or_default().waiters.insert(id, waiter);
            state.serve_waiters();
            id
        };
        let _cancels_on_drop = DropGuard::new(id, |id| {
            let mut state = self.0.lock();
            let waiter = state.tenants.get_mut(tenant).and_then(|tenant| tenant.waiters.remove(&id));
            state.waiter_count -= usize::from(waiter.is_some());
            if let Some((pool, weight)) = state.grants.remove(&id).or(waiter.map(|_| (Pool::General, 0))) {
                state.release(tenant, pool, weight);
            }
        });
        poll_fn(|context| {
            let mut state = self.0.lock();
            if let Some(waiter) = state.tenants.get_mut(tenant).and_then(|tenant| tenant.waiters.get_mut(&id)) {
                waiter.waker = Some(context.waker().clone());
            }
            state.grants.remove(&id).map_or(Poll::Pending, |grant| Poll::Ready(self.create_permit(tenant, grant)))
        })
        .await
    }
}

#[cfg(test)]
mod tests {
    use futures::{FutureExt, StreamExt, future::LocalBoxFuture, stream::FuturesUnordered};
    use proptest::prelude::*;

    use super::*;

    async fn acquire_as(semaphore: &FairSemaphore, tenant: &'static str, weight: usize) -> (&'static str, Permit) {
        (tenant, semaphore.acquire(&tenant.parse().unwrap(), weight).await)
    }

    #[tokio::test]
    async fn permits_alternate_between_tenants() {
        let semaphore = FairSemaphore::new(1);
        let held = semaphore.try_acquire(&TenantId::operator(), 1).unwrap();
        let tenants = ["a", "a", "a", "a", "b", "b", "c"];
        let mut waiters: FuturesUnordered<_> = tenants.map(|it| acquire_as(&semaphore, it, 1)).into_iter().collect();
        assert!(futures::poll!(waiters.next()).is_pending());
        drop(held);
        assert_eq!(waiters.map(|(tenant, _)| tenant).collect::<String>().await, "abcabaa");
        assert!(semaphore.0.lock().tenants.is_empty());
    }

    #[test]
    fn a_small_request_does_not_overtake_a_large_one() {
        let semaphore = FairSemaphore::new(10);
        let held = semaphore.try_acquire(&TenantId::operator(), 4).unwrap();
        let mut oversized = acquire_as(&semaphore, "a", 99).boxed_local();
        assert!((&mut oversized).now_or_never().is_none());
        assert!(semaphore.try_acquire(&TenantId::operator(), 1).is_none());
        drop(held);
        assert_eq!(oversized.now_or_never().unwrap().1.weight, 10);
    }

    #[test]
    fn only_a_tenant_that_holds_little_gets_the_reserve_and_the_one_that_holds_least_is_next() {
        let semaphore = FairSemaphore::with_reserve(10, 8);
        let try_acquire = |tenant, weight| acquire_as(&semaphore, tenant, weight).now_or_never();
        let (_first, second) = (try_acquire("greedy", 5).unwrap(), try_acquire("greedy", 5).unwrap());
        let (mut greedy, mut large) =
            (acquire_as(&semaphore, "greedy", 1).boxed(), acquire_as(&semaphore, "large", 5).boxed());
        assert!((&mut greedy).now_or_never().is_none() && (&mut large).now_or_never().is_none());
        let _quiet = try_acquire("quiet", 2).unwrap();
        assert!(try_acquire("quiet", 1).is_none());
        drop(second);
        assert!((&mut greedy).now_or_never().is_none() && large.now_or_never().is_some());
    }

    proptest! {
        #![proptest_config(crate::test_support::seeded_config())]

        #[test]
        fn no_grant_exceeds_the_capacity_and_no_permit_leaks(
            actions in prop::collection::vec((0..5_u8, 1..8_usize), 0..80),
            reserve in prop::sample::select(vec![0, 8]),
        ) {
            let semaphore = FairSemaphore::with_reserve(6, reserve);
            let (mut waiters, mut held) = (Vec::<LocalBoxFuture<_>>::new(), Vec::<Permit>::new());
            for (action, number) in actions {
                match action {
                    0 | 1 => waiters.push(acquire_as(&semaphore, ["a", "b"][number % 2], number).boxed_local()),
                    2 if !held.is_empty() => drop(held.remove(number % held.len())),
                    3 if !waiters.is_empty() => drop(waiters.remove(number % waiters.len())),
                    _ => semaphore.set_capacity(number),
                }
                waiters.retain_mut(|waiter| {
                    let Some((_, permit)) = waiter.now_or_never() else { return true };
                    let (pool, capacity) = (permit.pool, semaphore.0.lock().capacity[permit.pool as usize]);
                    held.push(permit);
                    assert!(held.iter().filter(|it| it.pool == pool).map(|it| it.weight).sum::<usize>() <= capacity);
                    false
                });
            }
            drop((waiters, held));
            let state = semaphore.0.lock();
            prop_assert!(state.used == [0, 0] && state.waiter_count == 0 && state.tenants.is_empty() && state.grants.is_empty());
        }
    }
}
