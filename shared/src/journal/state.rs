//! The state that a job's steps share during one lease.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{Interrupt, ReusableEntries, Suspension, activity::Activity, sequencer::Sequencer};
use crate::{
    billing::Ledger,
    config::Definition,
    model::Time,
    store::{JobRow, JournalEntry, Outcome, StoredText, Stores, UnreadableItem},
};

/// Why a lease ends before the job's code returns.
#[derive(Debug)]
pub enum HaltReason {
    LeaseLost,
    Stopped,
    StoreFailed(anyhow::Error),
}

/// The job's lease, as its steps use it. The executor implements it.
pub trait LeaseControl: Send + Sync {
    /// Reads the job's row, and halts if the job was stopped or another worker has claimed it.
    fn refresh_from_row(&self) -> BoxFuture<'_, anyhow::Result<()>>;

    /// Returns `Ok` if work may start. A lease that is about to expire is renewed first.
    fn ensure_lease_held(&self) -> BoxFuture<'_, Result<(), Interrupt>>;

    /// False once the lease is known to be lost, or the invocation is out of time.
    fn is_lease_held(&self) -> bool;

    /// Returns [`Suspension::Yield`] if an attempt with this `timeout` does not fit the rest of the invocation.
    fn ensure_time_for(&self, timeout: Duration) -> Result<(), Suspension>;

    fn halt(&self, reason: HaltReason);
}

pub struct Journal {
    pub stores: Arc<Stores>,
    /// The row as it was claimed.
    pub row: JobRow,
    pub definition: Arc<Definition>,
    pub ledger: Arc<Ledger>,
    pub lease: Arc<dyn LeaseControl>,
    pub activity: Activity,
    pub sequencer: Arc<Sequencer>,
    pub reusable: ReusableEntries,
    /// Calls and journal writes run as tasks, so dropping a step's future cannot lose a paid response.
    pub tasks: TaskTracker,
    /// Cancels `tasks` when the invocation itself is dropped.
    pub invocation_dropped: CancellationToken,
    pub(super) steps: Mutex<HashMap<String, StepState>>,
    responding_models: Mutex<BTreeSet<String>>,
}

/// Returns the model whose response is the output of `entry`.
fn get_responding_model(entry: &JournalEntry) -> Option<String> {
    let call = entry.call.as_ref().filter(|_| matches!(entry.outcome, Outcome::Succeeded { .. }));
    call.map(|call| call.model.clone())
}

pub(super) enum StepState {
    /// Not begun in this lease. It has these entries from earlier leases.
    Stored(Vec<JournalEntry>),
    Begun,
    /// Begun inside an attempt of another step that did not succeed. It may begin again, after these tasks end.
    Restartable(TaskTracker),
}

impl Journal {
    pub fn new(
        stores: Arc<Stores>,
        row: JobRow,
        definition: Arc<Definition>,
        ledger: Arc<Ledger>,
        lease: Arc<dyn LeaseControl>,
        entries: Vec<JournalEntry>,
        reusable: ReusableEntries,
    ) -> Arc<Self> {
        let sequencer = Sequencer::new(row.progress.epoch, entries.iter().filter_map(|entry| entry.sequence));
        let responding_models = Mutex::new(entries.iter().filter_map(get_responding_model).collect());
        let mut entries_by_step = HashMap::<String, Vec<JournalEntry>>::new();
        for entry in entries {
            entries_by_step.entry(entry.step.clone()).or_default().push(entry);
        }
        let steps = entries_by_step.into_iter().map(|(name, entries)| (name, StepState::Stored(entries)));
        Arc::new(Self {
            stores,
            row,
            definition,
            ledger,
            lease,
            activity: Activity::default(),
            sequencer,
            reusable,
            tasks: TaskTracker::new(),
            invocation_dropped: CancellationToken::new(),
            steps: Mutex::new(steps.collect()),
            responding_models,
        })
    }

    pub(super) fn record_response(&self, entry: &JournalEntry) {
        self.responding_models.lock().extend(get_responding_model(entry));
    }

    /// The models whose responses are stored as outputs, including responses that a rerun reused.
    pub fn get_responding_models(&self) -> BTreeSet<String> {
        self.responding_models.lock().clone()
    }

    /// Whether an earlier lease stored an attempt of `step`, which this lease has not begun.
    pub fn has_stored_step(&self, step: &str) -> bool {
        matches!(self.steps.lock().get(step), Some(StepState::Stored(_)))
    }

    /// Removes a finished step from the replay. Returns its output, or `None` if it has no stored attempt.
    pub fn skip_stored_step(&self, step: &str) -> Option<Option<StoredText>> {
        let StepState::Stored(entries) = self.steps.lock().remove(step)? else { return None };
        // Dropping a slot unblocks the results after it.
        entries.iter().filter_map(|entry| entry.sequence).for_each(|it| drop(self.sequencer.get_stored_slot(it)));
        Some(entries.last()?.outcome.output().cloned())
    }

    pub fn now(&self) -> Time {
        self.stores.clock.now()
    }

    /// Retries the write of a result that would be costly to produce again. It makes at least three attempts, and
    /// continues for as long as the lease is held.
    pub async fn retry_write<T, F>(&self, write: impl Fn() -> F) -> anyhow::Result<T>
    where
        F: Future<Output = anyhow::Result<T>>,
    {
        let mut failure_count = 0;
        loop {
            let error = match write().await {
                Ok(written) => return Ok(written),
                Err(error) => error,
            };
            failure_count += 1;
            if error.is::<UnreadableItem>() || (failure_count >= 3 && !self.lease.is_lease_held()) {
                return Err(error);
            }
            tracing::warn!(error = format!("{error:#}"), failure_count, "retrying the write of a step's result");
            tokio::time::sleep(Duration::from_millis(50 << failure_count.min(6))).await;
        }
    }
}
