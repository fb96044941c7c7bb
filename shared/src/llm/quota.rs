//! A model's `requests_per_minute` and `tokens_per_minute`, which hold for the whole stack.
//!
//! A container leases a fraction of the quota, and paces its own calls within that. So a call makes no request of its
//! own, and the fraction of a container that dies expires.

use std::{collections::BTreeMap, time::Duration};

use anyhow::Result;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::{
    config::Model,
    model::{Time, random_hex},
    store::{SharedRecord, Stores},
};

const LEASE: Duration = Duration::from_secs(5);
/// A share outlasts its holder's use of it by this much, which allows for clock skew.
const EXPIRY_MARGIN: Duration = Duration::from_secs(1);
/// The demand of a container whose calls do not wait.
const MIN_DEMAND: f64 = 0.25;
/// The unused quota that a container may save, in seconds of its own fraction.
const MAX_BURST_S: f64 = 0.25;

/// By container.
type Shares = BTreeMap<String, Share>;

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Share {
    fraction: f64,
    demand: f64,
    expires_at: Time,
}

/// Returns the max-min fair fraction for `demand`, limited to what the other containers have not leased.
fn compute_fraction(demand: f64, others: &[Share]) -> f64 {
    let mut demands = Vec::from_iter(others.iter().map(|share| share.demand).chain([demand]));
    demands.sort_by(f64::total_cmp);
    let (mut remaining, mut level) = (1.0, 0.0);
    for (index, demand) in demands.iter().enumerate() {
        level = demand.min(remaining / (demands.len() - index) as f64);
        remaining -= level;
    }
    demand.min(level).min(1.0 - others.iter().map(|share| share.fraction).sum::<f64>()).max(0.0)
}

pub(super) struct Quota {
    holder_id: String,
    health_key: String,
    requests_per_minute: Option<u64>,
    tokens_per_minute: Option<u64>,
    state: Mutex<State>,
}

struct State {
    fraction: f64,
    leased_at: Time,
    holder_count: usize,
    /// Like `spent_s`, in seconds of the whole quota. A call starts when it is not negative.
    balance_s: f64,
    updated_at: Time,
    /// Since `leased_at`.
    spent_s: f64,
    has_waited: bool,
    /// The moving average of reported tokens over estimated tokens.
    token_ratio: f64,
}

/// What was charged for one call, until its usage is known.
#[derive(Clone, Copy)]
pub(super) struct QuotaCharge {
    estimated_tokens: f64,
    seconds: f64,
}

impl Quota {
    /// Returns `None` if `model` has no quota.
    pub fn new(model: &Model) -> Option<Self> {
        let Model { requests_per_minute, tokens_per_minute, .. } = *model;
        let state = State {
            fraction: 0.0,
            leased_at: Time::MIN,
            holder_count: 1,
            balance_s: MAX_BURST_S * MIN_DEMAND,
            updated_at: Time::MIN,
            spent_s: 0.0,
            has_waited: false,
            token_ratio: 1.0,
        };
        let (holder_id, health_key, state) = (random_hex::<6>(), model.health_key(), Mutex::new(state));
        requests_per_minute.or(tokens_per_minute).map(|_| Self {
            holder_id,
            health_key,
            requests_per_minute,
            tokens_per_minute,
            state,
        })
    }

    fn convert_to_seconds(&self, tokens: f64) -> f64 {
        let divide =
            |amount: f64, per_minute: Option<u64>| per_minute.map_or(0.0, |limit| 60.0 * amount / limit as f64);
        divide(1.0, self.requests_per_minute).max(divide(tokens, self.tokens_per_minute)).min(60.0)
    }

    /// Waits until a call fits this container's fraction. Only one task at a time may call it.
    pub async fn acquire(&self, stores: &Stores, estimated_tokens: u64) -> Result<QuotaCharge> {
        loop {
            let now = stores.clock.now();
            let delay = {
                let mut state = self.state.lock();
                let elapsed = now.min(state.leased_at + LEASE).since(state.updated_at).as_secs_f64();
                state.balance_s =
                    (state.balance_s + elapsed * state.fraction).min(MAX_BURST_S * state.fraction.max(MIN_DEMAND));
                state.updated_at = now;
                // The interval grows with the number of containers, which all write one item.
                let interval = if state.has_waited {
                    Duration::from_millis(100) * state.holder_count.clamp(10, 50) as u32
                } else {
                    LEASE
                };
                let renew_at = state.leased_at + interval;
                if now < renew_at && state.balance_s >= 0.0 && state.fraction > 0.0 {
                    let seconds = self.convert_to_seconds(estimated_tokens as f64 * state.token_ratio);
                    (state.balance_s, state.spent_s) = (state.balance_s - seconds, state.spent_s + seconds);
                    return Ok(QuotaCharge { estimated_tokens: estimated_tokens as f64, seconds });
                }
                let is_first_wait = now < renew_at && !std::mem::replace(&mut state.has_waited, true);
                let refill = Duration::try_from_secs_f64(-state.balance_s / state.fraction).unwrap_or(LEASE);
                (now < renew_at).then(|| if is_first_wait { Duration::ZERO } else { refill.min(renew_at.since(now)) })
            };
            match delay {
                Some(delay) => stores.clock.sleep(delay + Duration::from_millis(1)).await,
                None => self.renew_lease(stores, now).await?,
            }
        }
    }

    async fn renew_lease(&self, stores: &Stores, now: Time) -> Result<()> {
        let (demand, debt_s) = {
            let state = self.state.lock();
            let used_fraction = state.spent_s / now.since(state.leased_at).as_secs_f64();
            (if state.has_waited { 1.0 } else { (2.0 * used_fraction).clamp(MIN_DEMAND, 1.0) }, -state.balance_s)
        };
        let lease_share = |shares: &mut Shares| {
            shares.retain(|holder_id, share| share.expires_at > now && *holder_id != self.holder_id);
            let fraction = compute_fraction(demand, &Vec::from_iter(shares.values().copied()));
            let expires_at = now + LEASE + EXPIRY_MARGIN;
            shares.insert(self.holder_id.clone(), Share { fraction, demand, expires_at });
            (fraction, shares.len())
        };
        let leased = stores.coordination.update_record(SharedRecord::Quota(&self.health_key), lease_share).await?;
        let mut state = self.state.lock();
        // A call that is larger than a lease is repaid while the container is idle, too.
        let idle_s = now.since(state.leased_at + LEASE).as_secs_f64();
        state.balance_s += debt_s.clamp(0.0, idle_s * leased.0);
        ((state.fraction, state.holder_count), state.leased_at) = (leased, now);
        (state.spent_s, state.has_waited) = (0.0, false);
        Ok(())
    }

    /// Corrects `charge` with the tokens that the provider counted.
    pub fn record_usage(&self, charge: QuotaCharge, counted_tokens: u64) {
        let mut state = self.state.lock();
        state.balance_s += charge.seconds - self.convert_to_seconds(counted_tokens as f64);
        state.token_ratio += 0.2 * (counted_tokens as f64 / charge.estimated_tokens.max(1.0) - state.token_ratio);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::test_support::seeded_config())]

        #[test]
        fn fractions_never_exceed_the_quota_and_converge_on_using_it(
            renewals in prop::collection::vec((0..4_usize, MIN_DEMAND..=1.0), 0..30),
        ) {
            let mut shares = [Share { fraction: 0.0, demand: MIN_DEMAND, expires_at: Time::MIN }; 4];
            for (index, demand) in renewals.into_iter().chain((0..12).map(|index| (index % 4, 1.0))) {
                let others = [&shares[..index], &shares[index + 1..]].concat();
                (shares[index].fraction, shares[index].demand) = (compute_fraction(demand, &others), demand);
                prop_assert!(shares.iter().map(|share| share.fraction).sum::<f64>() <= 1.0 + 1e-9);
            }
            prop_assert!(shares.iter().all(|share| (share.fraction - 0.25).abs() < 1e-9));
        }
    }
}
