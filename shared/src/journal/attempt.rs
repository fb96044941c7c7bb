//! One new attempt of a step, and the writes that store its outcome.

use std::sync::Arc;

use anyhow::anyhow;
use tokio::sync::oneshot;
use tokio_util::task::TaskTracker;
use tracing::Instrument;

use super::{
    HaltReason, Interrupt, Journal, StepAttempts, Suspension, recovery::settle_inherited_entry, sequencer::SequenceSlot,
};
use crate::{
    model::{Digest, Error, ErrorKind, Result, random_hex},
    store::{FailureHandling, JournalEntry, Outcome, StepKind},
};

/// Keeps a failed attempt's item small.
const MAX_ERROR_BYTES: usize = 2000;

pub(super) fn truncate_error(text: &str) -> String {
    text[..text.floor_char_boundary(MAX_ERROR_BYTES)].to_owned()
}

/// A stored attempt, ready for the attempt loop.
pub struct Completion {
    pub(super) entry: JournalEntry,
    /// The text of the entry's output, if the attempt succeeded.
    pub(super) output: Option<String>,
    pub(super) slot: Option<SequenceSlot>,
}

/// The context in which an operation executes one attempt.
#[derive(Clone)]
pub struct Attempt {
    pub journal: Arc<Journal>,
    pub step: String,
    pub previous: StepAttempts,
    pub(super) kind: StepKind,
    pub(super) input_sha256: Option<Digest>,
    pub(super) step_tasks: TaskTracker,
}

impl Attempt {
    /// Creates the attempt's entry, as pending and starting now.
    pub fn create_entry(&self) -> JournalEntry {
        JournalEntry {
            step: self.step.clone(),
            number: self.previous.last_number + 1,
            token: random_hex::<8>(),
            kind: Some(self.kind),
            input_sha256: self.input_sha256.clone(),
            has_changed_input: false,
            started_at: self.journal.now(),
            ended_at: None,
            sequence: None,
            outcome: Outcome::Pending,
            call: None,
            http: None,
            rejection: None,
        }
    }

    /// Converts `error` to an outcome. If it is retryable, it counts `charged_attempts` toward `retry.attempts`.
    pub fn build_failure(&self, error: &Error, charged_attempts: u32) -> Outcome {
        let handling = match &error.kind {
            ErrorKind::Retryable { min_delay, is_throttled } => {
                let backoff = self.journal.definition.retry.compute_delay(self.previous.failure_count + 1);
                let at = self.journal.now() + backoff.max(min_delay.unwrap_or_default());
                FailureHandling::Retry { at, charged_attempts: if *is_throttled { 0 } else { charged_attempts } }
            }
            ErrorKind::Final { code, detail } => {
                FailureHandling::Final { code: *code, detail: detail.as_deref().map(truncate_error) }
            }
        };
        Outcome::Failed { error: truncate_error(&error.to_string()), output: None, handling }
    }

    /// Sets the final `outcome` of `entry`, and assigns its position in the completion order.
    pub fn complete_entry(&self, entry: &mut JournalEntry, outcome: Outcome) -> SequenceSlot {
        let slot = self.journal.sequencer.assign_slot();
        (entry.outcome, entry.ended_at, entry.sequence) = (outcome, Some(self.journal.now()), Some(slot.sequence));
        slot
    }

    /// Stores the `result` of an attempt that has no stored intent.
    pub async fn commit_result(self, mut entry: JournalEntry, result: Result<String>) -> Result<Completion, Interrupt> {
        self.run_detached(async move |attempt| {
            let (journal, job_id) = (&attempt.journal, &attempt.journal.row.job_id);
            let outcome = match &result {
                Ok(text) => {
                    let output = journal.retry_write(|| journal.stores.content.put_output(job_id, text)).await?;
                    Outcome::Succeeded { output }
                }
                Err(error) => attempt.build_failure(error, 1),
            };
            let slot = attempt.complete_entry(&mut entry, outcome);
            let stored = journal.retry_write(|| journal.stores.journal.insert_entry(job_id, &entry)).await?;
            match stored.token == entry.token {
                true => attempt.build_completion(stored, result.ok(), Some(slot)).await,
                false => attempt.adopt_entry(stored).await,
            }
        })
        .await
    }

    /// Uses the entry that another worker stored for this attempt.
    pub async fn adopt_entry(&self, entry: JournalEntry) -> Result<Completion, Interrupt> {
        let journal = &self.journal;
        if entry.outcome == Outcome::Pending {
            // Only the job's current holder may abandon an intent.
            journal.lease.refresh_from_row().await?;
            journal.lease.ensure_lease_held().await?;
        }
        let entry = settle_inherited_entry(&journal.stores, &journal.row, &journal.ledger, entry).await?;
        self.build_completion(entry, None, Some(journal.sequencer.assign_slot())).await
    }

    /// Loads the output of a successful `entry`, unless the caller has it as `output`.
    pub async fn build_completion(
        &self,
        entry: JournalEntry,
        output: Option<String>,
        slot: Option<SequenceSlot>,
    ) -> Result<Completion, Interrupt> {
        let output = match (&entry.outcome, output) {
            (Outcome::Succeeded { output }, None) => Some(self.journal.stores.content.get_output(output).await?),
            (Outcome::Succeeded { .. }, output) => output,
            _ => None,
        };
        Ok(Completion { entry, output, slot })
    }

    /// Runs `work` in a task that finishes even if the step's future is dropped or no longer polled. The lease is not
    /// released until it has.
    pub async fn run_detached<F>(self, work: impl FnOnce(Self) -> F) -> Result<Completion, Interrupt>
    where
        F: Future<Output = Result<Completion, Interrupt>> + Send + 'static,
    {
        let (journal, step_token, (sender, receiver)) =
            (self.journal.clone(), self.step_tasks.token(), oneshot::channel());
        let (tasks, work) = (journal.tasks.clone(), Box::pin(work(self)));
        let task = async move {
            let _step_token = step_token;
            let result = match journal.invocation_dropped.run_until_cancelled(work).await {
                // The step may not be listening, so the task itself halts the lease.
                Some(Err(Interrupt::StoreFailed(error))) => {
                    journal.lease.halt(HaltReason::StoreFailed(error));
                    Err(Suspension::Halted.into())
                }
                result => result.unwrap_or(Err(Suspension::Halted.into())),
            };
            let sequence = result.as_ref().ok().and_then(|completion| Some(completion.slot.as_ref()?.sequence));
            drop(sender.send(result));
            sequence.into_iter().for_each(|sequence| journal.sequencer.mark_available(sequence));
        };
        tasks.spawn(task.in_current_span());
        receiver.await.map_err(|_| anyhow!("the task that stores an attempt panicked"))?
    }
}
