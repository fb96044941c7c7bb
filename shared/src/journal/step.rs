//! The attempt loop.

use std::{collections::VecDeque, mem::DropGuard, sync::Arc};

use parking_lot::Mutex;
use tokio_util::task::TaskTracker;

use super::{
    Attempt, Completion, Interrupt, Journal, StepAttempts, Suspension, attempt::truncate_error, state::StepState,
};
use crate::{
    model::{Digest, Error, Result, Time, limits},
    store::{JournalEntry, Outcome, StepKind, StoredText},
};

/// One kind of step.
pub trait Operation {
    type Output;

    fn kind(&self) -> StepKind;

    fn input_sha256(&self) -> Option<&Digest>;

    /// Executes one attempt, and stores its outcome.
    fn execute_attempt(&mut self, attempt: Attempt) -> impl Future<Output = Result<Completion, Interrupt>>;

    /// Receives each completed attempt, replayed or new, before its output is parsed.
    fn record_entry(&mut self, _entry: &JournalEntry) {}

    /// Parses a stored output. An error rejects it, which uses an attempt and retries without a delay.
    fn parse_output(&mut self, text: String) -> anyhow::Result<Self::Output>;

    /// Converts a format-1 entry whose meaning depends on the kind of step.
    fn migrate_entry(&self, _entry: &mut JournalEntry) {}
}

tokio::task_local! {
    /// The closure attempt that is being polled.
    static PARENT: Arc<Mutex<NestedSteps>>;
}

/// The steps that were begun inside one attempt of a closure.
#[derive(Default)]
struct NestedSteps {
    begun: Vec<(String, TaskTracker)>,
    running_count: usize,
}

/// Polls a closure's `attempt`. Unless it succeeds, the steps that it began may begin again, and are then replayed.
pub(super) async fn run_as_parent<T>(journal: &Journal, attempt: impl Future<Output = Result<T>>) -> Result<T> {
    let nested = DropGuard::new(Arc::<Mutex<NestedSteps>>::default(), |nested| {
        let begun = std::mem::take(&mut nested.lock().begun);
        journal.steps.lock().extend(begun.into_iter().map(|(name, tasks)| (name, StepState::Restartable(tasks))));
    });
    PARENT.scope(Arc::clone(&nested), attempt).await.inspect(|_| nested.lock().begun.clear())
}

/// A step that has begun in this lease.
pub struct Step<'a> {
    journal: &'a Arc<Journal>,
    name: &'a str,
    attempts: StepAttempts,
    unreplayed: VecDeque<JournalEntry>,
    tasks: TaskTracker,
    /// The step was begun before in this lease, so its entries must be read again.
    needs_reload: bool,
    parent: Option<Arc<Mutex<NestedSteps>>>,
}

impl<'a> Step<'a> {
    /// Fails if `name` is invalid or already in use.
    pub fn begin(journal: &'a Arc<Journal>, name: &'a str) -> Result<Self> {
        if !(1..=limits::STEP_NAME_BYTES).contains(&name.len()) {
            let (max, length) = (limits::STEP_NAME_BYTES, name.len());
            return Err(Error::fatal(format!("a step name must have 1 to {max} bytes, and this one has {length}")));
        }
        let (entries, earlier_tasks) = match journal.steps.lock().insert(name.to_owned(), StepState::Begun) {
            None => (Vec::new(), None),
            Some(StepState::Stored(entries)) => (entries, None),
            Some(StepState::Restartable(tasks)) => (Vec::new(), Some(tasks)),
            Some(StepState::Begun) => {
                let message =
                    format!("the step name `{name}` is used twice; in a loop, add an index, as in `{name}[0]`");
                return Err(Error::fatal(message).in_step(name));
            }
        };
        let (needs_reload, tasks) = (earlier_tasks.is_some(), earlier_tasks.unwrap_or_default());
        let parent = PARENT.try_with(Arc::clone).ok();
        // The first nested step takes over its parent's count, so a job whose nested steps are all suspended is idle.
        let is_first_nested = parent.as_ref().is_some_and(|parent| {
            let mut parent = parent.lock();
            parent.begun.push((name.to_owned(), tasks.clone()));
            parent.running_count += 1;
            parent.running_count == 1
        });
        if !is_first_nested {
            journal.activity.add_step();
        }
        let attempts = StepAttempts::new(journal.definition.retry.attempts);
        Ok(Self { journal, name, attempts, unreplayed: entries.into(), tasks, needs_reload, parent })
    }

    /// Replays the stored attempts, and then executes new ones until one succeeds or the retry policy ends the step.
    /// After a suspension, call it again to resume.
    pub async fn advance<O: Operation>(&mut self, operation: &mut O) -> Result<O::Output, Interrupt> {
        if self.needs_reload {
            Box::pin(self.reload_entries()).await?;
        }
        loop {
            let attempt = self.create_next_attempt(operation);
            let Completion { entry, output, slot } = match self.unreplayed.pop_front() {
                Some(mut entry) => {
                    if entry.kind.is_none() {
                        operation.migrate_entry(&mut entry);
                    }
                    self.replay_entry(attempt, entry).await?
                }
                None if self.attempts.retry_at > self.journal.now() => {
                    return Err(Suspension::Sleep { wake_at: self.attempts.retry_at }.into());
                }
                None => {
                    self.journal.sequencer.wait_for_replay(None).await;
                    operation.execute_attempt(attempt).await?
                }
            };
            if let Outcome::Sleeping { wake_at } = entry.outcome {
                self.unreplayed.push_front(entry);
                return Err(Suspension::Sleep { wake_at }.into());
            }
            if let Some(slot) = slot {
                slot.wait_for_delivery().await;
            }
            self.journal.record_response(&entry);
            operation.record_entry(&entry);
            self.attempts.record_entry(&entry)?;
            match output.map(|text| operation.parse_output(text)) {
                Some(Ok(output)) => return Ok(output),
                Some(Err(error)) => {
                    let reason = format!("{error:#}");
                    self.record_rejection(entry, &reason);
                    self.attempts.charge_attempts(1, reason)?;
                }
                None => {}
            }
        }
    }

    /// Stores why an output was rejected, for the operator. It runs as a task, so it cannot change the completion order.
    fn record_rejection(&self, entry: JournalEntry, reason: &str) {
        if entry.rejection.is_some() {
            return;
        }
        let (journal, entry) =
            (self.journal.clone(), JournalEntry { rejection: Some(truncate_error(reason)), ..entry });
        self.journal.tasks.spawn(async move {
            let write = journal.stores.journal.annotate_entry(&journal.row.job_id, &entry);
            if let Some(Err(error)) = journal.invocation_dropped.run_until_cancelled(write).await {
                tracing::warn!(
                    error = format!("{error:#}"),
                    step = entry.step,
                    "could not store an output's rejection"
                );
            }
        });
    }

    fn create_next_attempt(&self, operation: &impl Operation) -> Attempt {
        Attempt {
            journal: self.journal.clone(),
            step: self.name.to_owned(),
            previous: self.attempts,
            kind: operation.kind(),
            input_sha256: operation.input_sha256().cloned(),
            step_tasks: self.tasks.clone(),
        }
    }

    async fn reload_entries(&mut self) -> anyhow::Result<()> {
        self.tasks.close();
        self.tasks.wait().await;
        self.unreplayed =
            self.journal.stores.journal.list_step_entries(&self.journal.row.job_id, self.name).await?.into();
        self.needs_reload = false;
        Ok(())
    }

    async fn replay_entry(&self, attempt: Attempt, mut entry: JournalEntry) -> Result<Completion, Interrupt> {
        let stored_input = entry.input_sha256.as_ref();
        let has_new_input = !entry.has_changed_input
            && (entry.kind.is_some_and(|kind| kind != attempt.kind)
                || stored_input.is_some_and(|input| Some(input) != attempt.input_sha256.as_ref()));
        entry.has_changed_input |= has_new_input;
        if let Outcome::Sleeping { wake_at } = entry.outcome
            && wake_at <= self.journal.now()
        {
            return finish_sleep(attempt, entry, wake_at).await;
        }
        let slot = entry.sequence.map(|sequence| self.journal.sequencer.get_stored_slot(sequence));
        if !has_new_input && !matches!(entry.outcome, Outcome::Succeeded { output: StoredText::Ref(_) }) {
            return attempt.build_completion(entry, None, slot).await;
        }
        let slot = slot.map(|slot| slot.mark_in_flight());
        attempt
            .run_detached(async move |attempt| {
                if has_new_input {
                    attempt.journal.stores.journal.annotate_entry(&attempt.journal.row.job_id, &entry).await?;
                }
                attempt.build_completion(entry, None, slot).await
            })
            .await
    }
}

/// Stores the end of a sleep, which gives it a position in the completion order.
async fn finish_sleep(attempt: Attempt, mut entry: JournalEntry, wake_at: Time) -> Result<Completion, Interrupt> {
    attempt.journal.sequencer.wait_for_replay(Some(wake_at)).await;
    let output = StoredText::Text(format!("\"{wake_at}\""));
    let slot = attempt.complete_entry(&mut entry, Outcome::Succeeded { output });
    attempt
        .run_detached(async move |attempt| {
            attempt.journal.lease.ensure_lease_held().await?;
            let stored = attempt.journal.stores.journal.settle_entry(&attempt.journal.row.job_id, &entry).await?;
            attempt.build_completion(stored, None, Some(slot)).await
        })
        .await
}

impl Drop for Step<'_> {
    fn drop(&mut self) {
        let is_last_nested = self.parent.as_ref().is_some_and(|parent| {
            let mut parent = parent.lock();
            parent.running_count -= 1;
            parent.running_count == 0
        });
        if !is_last_nested {
            self.journal.activity.remove_step();
        }
    }
}
