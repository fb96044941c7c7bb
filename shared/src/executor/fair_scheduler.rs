//! Chooses the work that gets a free slot when there is a backlog.
//!
//! SQS delivers messages roughly in order, so one tenant's backlog would delay every other tenant. A busy container
//! therefore also samples the waiting work from an index. Work that it claims from there still has a message, which
//! costs a refused claim later, so it prefers the queue for as long as that is fair.

use std::{
    cmp::Reverse,
    collections::{HashMap, VecDeque},
    time::Duration,
};

use crate::{
    admission::count_reserve_slots,
    model::{TenantId, Time},
    store::{Waiting, WaitingCursor},
};

/// Work that has waited this long indicates a backlog.
const BACKLOG_AGE: Duration = Duration::from_secs(2);
const BACKLOG_SCAN_INTERVAL: Duration = Duration::from_millis(1500);
/// The sweep skips a busy queue, so even without a backlog a container looks for work whose message was lost.
const IDLE_SCAN_INTERVAL: Duration = Duration::from_secs(30);
/// Started work is looked for this often, unless the last scan found some.
const OVERDUE_SCAN_INTERVAL: Duration = Duration::from_secs(4);
/// A tenant with no more waiting work than this is quiet, and goes first.
const MAX_QUIET_BACKLOG: usize = 3;
/// After a partial scan, the quiet tenants' half of the reserve starts only work that is at most this old.
const MAX_NEW_WORK_AGE: Duration = Duration::from_secs(10);

pub(super) struct FairScheduler<T> {
    pub cursor: WaitingCursor,
    reserve: usize,
    scanned_at: Time,
    next_overdue_scan_at: Time,
    has_backlog: bool,
    /// Since the last scan.
    pub has_been_full: bool,
    /// The tenant of the last work that came from the queue, and the creation time of the last such new job.
    queue_head: Option<(TenantId, Time)>,
    quiet: Vec<Waiting<T>>,
    /// Whether a slot of the quiet tenants' half of the reserve was taken since the last scan.
    has_used_quiet_reserve: bool,
    started: VecDeque<T>,
    backlogged: HashMap<TenantId, VecDeque<Waiting<T>>>,
    shares: HashMap<TenantId, Share>,
    start_count: u64,
}

/// The tenant with the lowest share gets the next slot.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Share {
    running_count: usize,
    /// The value of `start_count` when the tenant last started work.
    last_start: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum FreeSlot {
    General { has_queue_message: bool },
    Reserve { used_count: usize },
}

impl<T> FairScheduler<T> {
    pub fn new(capacity: usize, now: Time) -> Self {
        let (cursor, queue_head, quiet, started, backlogged, shares, start_count) = Default::default();
        let (reserve, has_backlog, has_been_full) = (count_reserve_slots(capacity), false, false);
        let (scanned_at, next_overdue_scan_at) = (now, now);
        Self {
            cursor,
            reserve,
            scanned_at,
            next_overdue_scan_at,
            has_backlog,
            has_been_full,
            queue_head,
            quiet,
            has_used_quiet_reserve: false,
            started,
            backlogged,
            shares,
            start_count,
        }
    }

    pub fn record_queue_head(&mut self, tenant: &TenantId, created_at: Option<Time>, now: Time) {
        self.has_backlog |= created_at.is_some_and(|created_at| now.since(created_at) > BACKLOG_AGE);
        let last_created_at = self.queue_head.as_ref().map_or(Time::MIN, |(_, created_at)| *created_at);
        self.queue_head = Some((tenant.clone(), created_at.unwrap_or(last_created_at)));
    }

    pub fn record_start(&mut self, tenant: &TenantId) {
        self.start_count += 1;
        let share = self.shares.entry(tenant.clone()).or_default();
        *share = Share { running_count: share.running_count + 1, last_start: self.start_count };
    }

    pub fn record_finish(&mut self, tenant: &TenantId) {
        if let Some(share) = self.shares.get_mut(tenant) {
            share.running_count = share.running_count.saturating_sub(1);
        }
    }

    /// An invocation starts with nothing running, however the previous one ended.
    pub fn reset_running_counts(&mut self) {
        self.shares.values_mut().for_each(|share| share.running_count = 0);
    }

    pub fn is_scan_due(&self, now: Time) -> bool {
        let is_busy = self.has_backlog || self.has_been_full;
        now.since(self.scanned_at) >= if is_busy { BACKLOG_SCAN_INTERVAL } else { IDLE_SCAN_INTERVAL }
    }

    pub fn is_overdue_scan_due(&self, now: Time) -> bool {
        now >= self.next_overdue_scan_at
    }

    /// `started` is `None` if this scan did not look for it. `waiting` is oldest first.
    pub fn record_scan(&mut self, started: Option<Vec<T>>, waiting: Vec<Waiting<T>>, now: Time) {
        if let Some(started) = started {
            self.next_overdue_scan_at = if started.is_empty() { now + OVERDUE_SCAN_INTERVAL } else { now };
            self.started = started.into();
        }
        // Without a backlog, the message of recent work is about to arrive.
        let min_age = if self.has_backlog || self.has_been_full { Duration::ZERO } else { BACKLOG_AGE / 2 };
        let is_queue_late = self.cursor.is_partial() && self.has_backlog;
        self.has_backlog = is_queue_late
            || !self.started.is_empty()
            || waiting.iter().any(|it| now.since(it.created_at) > BACKLOG_AGE);
        (self.scanned_at, self.has_been_full, self.has_used_quiet_reserve) = (now, false, false);
        self.backlogged.clear();
        for work in waiting.into_iter().filter(|work| now.since(work.created_at) >= min_age) {
            self.backlogged.entry(work.tenant.clone()).or_default().push_back(work);
        }
        // A partial scan lists new work only once, so work that got no slot is kept.
        self.quiet.retain(|work| self.cursor.is_partial() && !self.backlogged.contains_key(&work.tenant));
        let quiet = self.backlogged.extract_if(|_, backlog| backlog.len() <= MAX_QUIET_BACKLOG);
        self.quiet.extend(quiet.flat_map(|(_, backlog)| backlog));
        // A partial sample can make many tenants look quiet. The newest work is the furthest from its message.
        self.quiet.sort_by_key(|work| Reverse(work.created_at));
        self.quiet.truncate(self.reserve.max(2 * MAX_QUIET_BACKLOG));
    }

    /// Returns work from the index that takes precedence over the queue. If it is new work, its start is recorded and
    /// its tenant is returned too.
    pub fn pick_next(&mut self, slot: FreeSlot) -> Option<(T, Option<TenantId>)> {
        let get_share = |tenant: &TenantId| self.shares.get(tenant).copied().unwrap_or_default();
        let may_use_slot = |tenant: &TenantId| match slot {
            FreeSlot::General { .. } => true,
            FreeSlot::Reserve { used_count } => {
                used_count < self.reserve && get_share(tenant).running_count < self.reserve.div_ceil(4)
            }
        };
        // Half of the reserve is for quiet tenants alone. Those that only look quiet must not exhaust it.
        let is_quiet_reserve = matches!(slot, FreeSlot::Reserve { used_count } if used_count >= self.reserve / 2);
        let is_rate_limited = is_quiet_reserve && self.cursor.is_partial();
        let may_start = |work: &Waiting<T>| {
            let is_new = self.scanned_at.since(work.created_at) <= MAX_NEW_WORK_AGE;
            may_use_slot(&work.tenant) && (!is_rate_limited || (is_new && !self.has_used_quiet_reserve))
        };
        let work = if let Some(index) = self.quiet.iter().position(may_start) {
            self.has_used_quiet_reserve |= is_quiet_reserve;
            self.quiet.remove(index)
        } else if is_quiet_reserve {
            return None;
        } else if let Some(started) = self.started.pop_front() {
            return Some((started, None));
        } else {
            let precedes_queue = |work: &&Waiting<T>| match (slot, &self.queue_head) {
                (FreeSlot::General { has_queue_message: true }, Some((head, head_created_at))) => {
                    let is_message_lost = work.created_at + IDLE_SCAN_INTERVAL < *head_created_at;
                    is_message_lost
                        || get_share(head).running_count > get_share(&work.tenant).running_count + self.reserve
                }
                (FreeSlot::General { has_queue_message }, _) => !has_queue_message,
                (FreeSlot::Reserve { .. }, _) => may_use_slot(&work.tenant),
            };
            let oldest = self.backlogged.values().filter_map(VecDeque::front).filter(precedes_queue);
            let tenant = oldest.min_by_key(|work| get_share(&work.tenant))?.tenant.clone();
            self.backlogged.get_mut(&tenant)?.pop_front()?
        };
        self.record_start(&work.tenant);
        Some((work.message, Some(work.tenant)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A container of 16 slots, of which `busy` has `running_count`.
    fn list_picks(running_count: usize, get_slot: impl Fn(usize) -> FreeSlot) -> Vec<&'static str> {
        let (mut scheduler, now) = (FairScheduler::new(16, Time::MIN), Time::from_millis(10_000));
        let busy: TenantId = "busy".parse().unwrap();
        scheduler.record_queue_head(&busy, Some(Time::MIN), now);
        (0..running_count).for_each(|_| scheduler.record_start(&busy));
        let tenants = [["busy"; 5], ["other"; 5]].concat().into_iter().chain(["quiet"; 2]);
        let waiting = tenants.map(|it| Waiting { message: it, tenant: it.parse().unwrap(), created_at: Time::MIN });
        assert!(scheduler.is_scan_due(now));
        scheduler.record_scan(Some(vec!["started"]), waiting.collect(), now);
        (0..).map_while(|pick_count| Some(scheduler.pick_next(get_slot(pick_count))?.0)).collect()
    }

    #[test]
    fn quiet_tenants_go_first_then_started_work_and_then_tenants_far_below_the_queue_s() {
        let general = |_| FreeSlot::General { has_queue_message: true };
        assert_eq!(list_picks(2, general), ["quiet", "quiet", "started"]);
        assert_eq!(list_picks(4, general), ["quiet", "quiet", "started", "other", "other"]);
        assert_eq!(list_picks(16, |used_count| FreeSlot::Reserve { used_count }), ["quiet"]);
    }
}
