//! Delivers step results to handler code in completion order, so a replay takes the same `select!` branches.
//!
//! A completed attempt has a sequence number. Its result is delivered at once if every lower number has been
//! delivered. A lower number can also be unreachable: its step was nested in a completed step, lost a race, or is in a
//! future that the handler is not polling. So when the handler cannot progress, [`Sequencer::run_handler`] grants the
//! lowest waiter. New attempts start only after the stored results, so the loser of a race does not run again.

use std::{
    collections::{BTreeMap, BTreeSet},
    future::poll_fn,
    mem::DropGuard,
    pin::pin,
    sync::Arc,
    task::{Poll, Waker},
};

use parking_lot::Mutex;

use crate::model::Time;

/// A sequence number and, for an expired sleep, its wake time.
type Position = (u64, Option<Time>);

pub struct Sequencer {
    /// Above the numbers of earlier leases, and below those of this lease.
    replay_end: u64,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    last_sequence: u64,
    undelivered: BTreeSet<u64>,
    /// Results that a background task is storing or loading. They are never skipped.
    in_flight: BTreeSet<u64>,
    /// By position and waiter id.
    waiters: BTreeMap<(Position, u64), Waker>,
    last_waiter_id: u64,
    /// Waiters up to this position may proceed, until the next result is delivered.
    granted_through: Option<Position>,
    /// Changes whenever the handler may be able to progress.
    version: u64,
    handler_waker: Option<Waker>,
}

impl State {
    fn is_next(&self, (sequence, wake_at): Position) -> bool {
        // An expired sleep always waits for a grant, because one that expired earlier may not have been polled yet.
        wake_at.is_none() && self.undelivered.first().is_none_or(|lowest| *lowest >= sequence)
    }

    fn signal_change(&mut self) {
        self.version += 1;
        if let Some(((position, _), waker)) = self.waiters.first_key_value() {
            let waker = if self.is_next(*position) { Some(waker) } else { self.handler_waker.as_ref() };
            waker.into_iter().for_each(Waker::wake_by_ref);
        }
    }

    /// Grants the lowest waiters, unless a lower result is in flight. Returns whether it granted any.
    fn grant_lowest(&mut self) -> bool {
        let Some(&(position, _)) = self.waiters.keys().next() else { return false };
        if self.in_flight.first().is_some_and(|sequence| *sequence < position.0) {
            return false;
        }
        self.granted_through = Some(position);
        self.waiters.extract_if(..=(position, u64::MAX), |_, _| true).for_each(|(_, waker)| waker.wake());
        true
    }
}

/// A result's position in the completion order. Dropping it unblocks later results.
pub struct SequenceSlot {
    sequencer: Arc<Sequencer>,
    pub sequence: u64,
}

impl SequenceSlot {
    /// Resolves when the result may be delivered. The caller must return it without awaiting anything else.
    pub async fn wait_for_delivery(self) {
        self.sequencer.wait_for_position((self.sequence, None)).await;
        self.sequencer.state.lock().granted_through = None;
    }

    /// Blocks later results until [`Sequencer::mark_available`] is called.
    pub fn mark_in_flight(self) -> Self {
        self.sequencer.state.lock().in_flight.insert(self.sequence);
        self
    }
}

impl Drop for SequenceSlot {
    fn drop(&mut self) {
        let mut state = self.sequencer.state.lock();
        state.undelivered.remove(&self.sequence);
        state.in_flight.remove(&self.sequence);
        state.signal_change();
    }
}

impl Sequencer {
    /// The lease's `epoch` is the high half of each number, so a stale worker's numbers cannot collide with these.
    pub fn new(epoch: u32, stored_sequences: impl IntoIterator<Item = u64>) -> Arc<Self> {
        let replay_end = u64::from(epoch) << 32;
        let undelivered = stored_sequences.into_iter().collect();
        let state = State { last_sequence: replay_end, undelivered, ..State::default() };
        Arc::new(Self { replay_end, state: Mutex::new(state) })
    }

    /// Assigns the next number to an attempt that has completed and is about to be stored.
    pub fn assign_slot(self: &Arc<Self>) -> SequenceSlot {
        let mut state = self.state.lock();
        state.last_sequence += 1;
        let sequence = state.last_sequence;
        state.undelivered.insert(sequence);
        state.in_flight.insert(sequence);
        SequenceSlot { sequencer: self.clone(), sequence }
    }

    pub fn get_stored_slot(self: &Arc<Self>, sequence: u64) -> SequenceSlot {
        SequenceSlot { sequencer: self.clone(), sequence }
    }

    /// Call this after the result has been sent to its step, so the step is polled before later results are granted.
    pub fn mark_available(&self, sequence: u64) {
        let mut state = self.state.lock();
        state.in_flight.remove(&sequence);
        state.signal_change();
    }

    /// Resolves when every stored result that the handler can reach has been delivered. Expired sleeps pass their
    /// `wake_at`, and proceed in that order.
    pub async fn wait_for_replay(&self, wake_at: Option<Time>) {
        self.wait_for_position((self.replay_end, wake_at)).await;
    }

    async fn wait_for_position(&self, position: Position) {
        let key = {
            let mut state = self.state.lock();
            if state.is_next(position) {
                return;
            }
            state.last_waiter_id += 1;
            (position, state.last_waiter_id)
        };
        let _registration = DropGuard::new(key, |key| {
            let mut state = self.state.lock();
            state.waiters.remove(&key);
            state.signal_change();
        });
        poll_fn(|context| {
            let mut state = self.state.lock();
            if state.is_next(position) || Some(position) <= state.granted_through {
                return Poll::Ready(());
            }
            if state.waiters.insert(key, context.waker().clone()).is_none() {
                state.signal_change();
            }
            Poll::Pending
        })
        .await;
    }

    /// Polls `handler`, and grants the lowest waiter whenever a complete poll changes nothing.
    pub async fn run_handler<T>(&self, handler: impl Future<Output = T>) -> T {
        let mut handler = pin!(handler);
        poll_fn(|context| {
            let version = {
                let mut state = self.state.lock();
                state.handler_waker = Some(context.waker().clone());
                state.version
            };
            let poll = handler.as_mut().poll(context);
            let mut state = self.state.lock();
            if poll.is_pending() && !state.waiters.is_empty() && (state.version != version || state.grant_lowest()) {
                context.waker().wake_by_ref();
            }
            poll
        })
        .await
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use futures::{FutureExt, executor::block_on, future::join_all};
    use proptest::prelude::*;

    use super::*;

    async fn replay_result(sequencer: &Arc<Sequencer>, sequence: u64) -> u64 {
        sequencer.get_stored_slot(sequence).wait_for_delivery().await;
        sequence
    }

    #[test]
    fn a_new_attempt_loses_to_a_stored_result() {
        let sequencer = Sequencer::new(2, [1, 2]);
        let race = async {
            tokio::select! {
                biased;
                () = sequencer.wait_for_replay(None) => None,
                sequence = replay_result(&sequencer, 2) => Some(sequence),
            }
        };
        assert_eq!(block_on(sequencer.run_handler(race)), Some(2));
    }

    #[test]
    fn a_result_in_flight_blocks_later_ones() {
        let sequencer = Sequencer::new(1, []);
        let (first, second) = (sequencer.assign_slot(), sequencer.assign_slot());
        let mut handler = sequencer.run_handler(second.wait_for_delivery()).boxed_local();
        assert!((0..10).all(|_| (&mut handler).now_or_never().is_none()));
        sequencer.mark_available(first.sequence);
        block_on(handler);
    }

    #[test]
    fn unpolled_results_do_not_block_and_keep_their_order() {
        let sequencer = Sequencer::new(2, [1, 2, 3, 4]);
        let handler = async {
            let (mut second, mut third) = (pin!(replay_result(&sequencer, 2)), pin!(replay_result(&sequencer, 3)));
            assert!(futures::poll!(&mut second).is_pending() && futures::poll!(&mut third).is_pending());
            replay_result(&sequencer, 4).await;
            tokio::select! { biased; sequence = third => sequence, sequence = second => sequence }
        };
        assert_eq!(block_on(sequencer.run_handler(handler)), 2);
    }

    #[test]
    fn expired_sleeps_proceed_in_order_of_wake_time() {
        let sequencer = Sequencer::new(2, []);
        let wake = async |millis| (sequencer.wait_for_replay(Some(Time::from_millis(millis))).await, millis).1;
        let race = async {
            tokio::select! { biased; millis = wake(9) => millis, millis = wake(8) => millis }
        };
        assert_eq!(block_on(sequencer.run_handler(race)), 8);
    }

    proptest! {
        #![proptest_config(crate::test_support::seeded_config())]

        /// Each stored result belongs to one of four concurrent branches, or to a step that replay never reaches.
        #[test]
        fn concurrent_branches_receive_results_in_sequence(branch_of in prop::collection::vec(0..6_u8, 0..40)) {
            let results = || (1_u64..).zip(branch_of.iter().copied());
            let (sequencer, delivered) = (Sequencer::new(2, results().map(|it| it.0)), RefCell::new(Vec::new()));
            let run_branch = async |branch| {
                for (sequence, _) in results().filter(|it| it.1 == branch) {
                    replay_result(&sequencer, sequence).await;
                    delivered.borrow_mut().push(sequence);
                }
            };
            block_on(sequencer.run_handler(join_all((0..4).map(run_branch))));
            prop_assert_eq!(delivered.into_inner(), Vec::from_iter(results().filter(|it| it.1 < 4).map(|it| it.0)));
        }
    }
}
