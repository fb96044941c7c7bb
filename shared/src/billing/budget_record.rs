//! The shared record of one tenant's monthly budget: what is spent, and the block that each container has reserved.
//!
//! The usage totals lag behind the ledger, so they cannot enforce a limit. They only raise `settled` to include what
//! was spent before the budget was set, or by a container that died.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};

use crate::model::{Time, Usd};

pub(super) const BLOCK_LEASE: Duration = Duration::from_secs(45);
/// By this time, other workers have recorded the calls of a dead container in the usage totals.
const ABANDONED_BLOCK_RETENTION: Duration = Duration::from_hours(1);
const REFUSAL_PERIOD: Duration = Duration::from_mins(1);

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct BudgetRecord {
    /// What was spent outside `blocks`.
    settled: Usd,
    /// The smallest maximum cost of the calls that were allowed.
    min_call_cost: Option<Usd>,
    /// When a call last failed because it could never fit.
    refused_at: Option<Time>,
    blocks: BTreeMap<String, Block>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
struct Block {
    /// Cumulative, so that writing it twice is harmless.
    spent: Usd,
    /// What the holder spent before this block, which is in `settled`.
    earlier_spent: Usd,
    reserved: Usd,
    expires_at: Time,
    /// When another container found it expired.
    abandoned_at: Option<Time>,
}

/// One container's report, and its request for a further call.
pub(super) struct BlockRequest<'a> {
    pub holder_id: &'a str,
    pub budget: Usd,
    /// The month's usage total, read before `spent`.
    pub usage_total: Usd,
    pub spent: Usd,
    /// The part of `spent` that was reported before.
    pub reported_spent: Usd,
    pub in_flight: Usd,
    /// The maximum cost of the further call.
    pub call_cost: Option<Usd>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct BlockGrant {
    /// Includes `in_flight`.
    pub reserved: Usd,
    /// The call would fit if calls in flight cost nothing.
    pub may_fit_later: bool,
}

impl BudgetRecord {
    pub(super) fn apply_request(&mut self, request: &BlockRequest, now: Time) -> BlockGrant {
        let BlockRequest { holder_id, budget, usage_total, in_flight, call_cost, .. } = *request;
        let earlier_spent = self.blocks.remove(holder_id).map_or(request.reported_spent, |block| block.earlier_spent);
        let spent = request.spent - earlier_spent;
        self.expire_blocks(now);
        let sum_blocks = |get_amount: fn(&Block) -> Usd| self.blocks.values().map(get_amount).sum::<Usd>();
        let (all_spent, reserved) = (spent + sum_blocks(|it| it.spent), sum_blocks(|it| it.reserved));
        let abandoned = sum_blocks(|it| it.abandoned_at.map_or(Usd::ZERO, |_| it.reserved));
        self.settled = self.settled.max(usage_total - all_spent - reserved);
        let unspent = budget - self.settled - all_spent;
        let granted_cost = call_cost.filter(|cost| *cost <= unspent - reserved - in_flight);
        self.min_call_cost = self.min_call_cost.into_iter().chain(granted_cost).min();
        // The surplus doubles with use and shrinks near the limit, where it would block other containers.
        let addition = granted_cost.map_or(Usd::ZERO, |cost| {
            cost + (in_flight + cost + cost + cost).min((unspent - reserved - in_flight - cost).divide(16))
        });
        let block = Block {
            spent,
            earlier_spent,
            reserved: in_flight + addition,
            expires_at: now + BLOCK_LEASE,
            abandoned_at: None,
        };
        self.blocks.insert(holder_id.to_owned(), block);
        let may_fit_later = call_cost.is_some_and(|cost| cost <= (unspent - abandoned).min(budget - usage_total));
        if call_cost.is_some() && granted_cost.is_none() && !may_fit_later {
            self.refused_at = Some(now);
        }
        BlockGrant { reserved: block.reserved, may_fit_later }
    }

    /// Returns for how long submissions are rejected, if they are. A remainder that fits none of the month's calls
    /// may still fit a smaller one, so unless it is negligible, only a refused call causes rejections, and briefly.
    pub(super) fn find_rejection_period(&self, budget: Usd, spent: Usd, now: Time) -> Option<Duration> {
        let fits_no_call = self.min_call_cost.is_some_and(|cost| spent + cost > budget);
        if spent >= budget || (fits_no_call && budget - spent <= budget.divide(20)) {
            return Some(now.start_of_next_month().since(now));
        }
        let period = (self.refused_at? + REFUSAL_PERIOD).since(now);
        (fits_no_call && !period.is_zero()).then_some(period)
    }

    fn expire_blocks(&mut self, now: Time) {
        // While another block is in use, the usage total cannot show how much of an abandoned one was spent.
        let is_idle = self.blocks.values().all(|block| block.expires_at <= now || block.reserved == Usd::ZERO);
        let is_removable = |_: &String, block: &mut Block| {
            block.expires_at <= now && {
                let abandoned_at = *block.abandoned_at.get_or_insert(now);
                block.reserved == Usd::ZERO || (is_idle && now.since(abandoned_at) >= ABANDONED_BLOCK_RETENTION)
            }
        };
        self.settled = self.settled + self.blocks.extract_if(.., is_removable).map(|(_, block)| block.spent).sum();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::test_support::parse_usd;

    fn request_block(
        record: &mut BudgetRecord,
        holder_id: &str,
        usage_total: &str,
        cost: &str,
        minutes: i64,
    ) -> (String, bool) {
        let (budget, usage_total, call_cost) = (parse_usd("100"), parse_usd(usage_total), Some(parse_usd(cost)));
        let [spent, reported_spent, in_flight] = [Usd::ZERO; 3];
        let request = BlockRequest { holder_id, budget, usage_total, spent, reported_spent, in_flight, call_cost };
        let grant = record.apply_request(&request, Time::from_millis(minutes * 60_000));
        (grant.reserved.to_string(), grant.may_fit_later)
    }

    #[test]
    fn a_repeated_request_counts_an_expired_block_s_spend_once() {
        let (mut record, budget, spent) = (BudgetRecord::default(), parse_usd("100"), parse_usd("40"));
        let [usage_total, reported_spent, in_flight] = [Usd::ZERO; 3];
        let first =
            BlockRequest { holder_id: "a", budget, usage_total, spent, reported_spent, in_flight, call_cost: None };
        record.apply_request(&first, Time::from_millis(0));
        request_block(&mut record, "b", "40", "99", 2);
        for _ in 0..2 {
            record.apply_request(&BlockRequest { reported_spent: spent, ..first }, Time::from_millis(120_000));
        }
        assert_eq!(request_block(&mut record, "b", "40", "60", 2), ("60".into(), true));
    }

    #[test]
    fn large_calls_do_not_block_smaller_ones_for_the_month() {
        let mut record = BudgetRecord::default();
        let is_rejected = |record: &BudgetRecord, spent, minutes: i64| {
            record
                .find_rejection_period(parse_usd("100"), parse_usd(spent), Time::from_millis(minutes * 60_000))
                .is_some()
        };
        request_block(&mut record, "a", "0", "60", 0);
        assert_eq!(["45", "96"].map(|spent| is_rejected(&record, spent, 0)), [false, true]);
        request_block(&mut record, "a", "45", "60", 0);
        assert_eq!([0, 1].map(|minutes| is_rejected(&record, "45", minutes)), [true, false]);
    }

    #[test]
    fn a_dead_container_s_block_counts_until_the_usage_total_has_its_calls() {
        let record = &mut BudgetRecord::default();
        assert_eq!(request_block(record, "dead", "20", "48", 0), ("50".into(), true));
        assert_eq!(request_block(record, "b", "20", "40", 0), ("0".into(), true));
        assert_eq!(request_block(record, "b", "20", "40", 1), ("0".into(), false));
        assert_eq!(request_block(record, "b", "61", "40", 61), ("0".into(), false));
        assert_eq!(request_block(record, "b", "61", "39", 61), ("39".into(), true));
    }
}
