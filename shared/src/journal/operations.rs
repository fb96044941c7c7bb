//! The operations that need nothing but the journal. `llm/` has the model call.

use std::time::Duration;

use super::{Attempt, Completion, Interrupt, Operation, Suspension, step::run_as_parent};
use crate::{
    model::{Digest, Error, Result, Span, Time, limits},
    store::{JournalEntry, Outcome, StepKind, StoredText},
};

/// Runs code that returns JSON text.
pub struct Closure<W> {
    pub kind: StepKind,
    /// `None` for a computation without effects, which needs no timeout and no check for a stop.
    pub timeout: Option<Duration>,
    pub work: W,
}

impl<W: FnMut() -> F, F: Future<Output = Result<String>>> Operation for Closure<W> {
    type Output = String;

    fn kind(&self) -> StepKind {
        self.kind
    }

    fn input_sha256(&self) -> Option<&Digest> {
        None
    }

    async fn execute_attempt(&mut self, attempt: Attempt) -> Result<Completion, Interrupt> {
        let (entry, result) = run_closure(&attempt, self.timeout, &mut self.work).await?;
        attempt.commit_result(entry, result).await
    }

    fn parse_output(&mut self, text: String) -> anyhow::Result<String> {
        Ok(text)
    }
}

/// Runs `work` once, within `timeout`. Returns the attempt's entry and result, which are not stored yet.
pub async fn run_closure<F: Future<Output = Result<String>>>(
    attempt: &Attempt,
    timeout: Option<Duration>,
    work: impl FnOnce() -> F,
) -> Result<(JournalEntry, Result<String>), Interrupt> {
    let (journal, timeout) = (&attempt.journal, timeout.map(|timeout| timeout.min(limits::STEP_TIMEOUT)));
    if let Some(timeout) = timeout {
        journal.lease.ensure_time_for(timeout)?;
        journal.lease.refresh_from_row().await?;
    }
    journal.lease.ensure_lease_held().await?;
    // Boxed, or the size of the future would multiply with each level of nested steps.
    let (entry, running) = (attempt.create_entry(), run_as_parent(journal, Box::pin(work())));
    let result = match timeout {
        Some(timeout) => (journal.stores.clock.timeout(timeout, running).await)
            .unwrap_or_else(|| Err(Error::retry(format!("the attempt timed out after {}", Span(timeout))))),
        None => running.await,
    };
    Ok((entry, result.and_then(check_output_size)))
}

fn check_output_size(json: String) -> Result<String> {
    let (size, limit) = (json.len(), limits::OUTPUT_BYTES);
    (size <= limit).ok_or_else(|| Error::fatal(format!("the step's result of {size} bytes is larger than {limit}")))?;
    Ok(json)
}

/// Stores a wake time. The attempt loop suspends until then.
pub struct Sleep {
    duration: Duration,
    input_sha256: Digest,
}

impl Sleep {
    pub fn new(duration: Duration) -> Self {
        Self { duration, input_sha256: Digest::of(duration.as_millis().to_string()) }
    }
}

impl Operation for Sleep {
    type Output = ();

    fn kind(&self) -> StepKind {
        StepKind::Sleep
    }

    fn input_sha256(&self) -> Option<&Digest> {
        Some(&self.input_sha256)
    }

    async fn execute_attempt(&mut self, attempt: Attempt) -> Result<Completion, Interrupt> {
        let outcome = Outcome::Sleeping { wake_at: attempt.journal.now() + self.duration };
        let entry = JournalEntry { outcome, ..attempt.create_entry() };
        attempt
            .run_detached(async move |attempt| {
                attempt.journal.lease.ensure_lease_held().await?;
                let stored = attempt.journal.stores.journal.insert_entry(&attempt.journal.row.job_id, &entry).await?;
                attempt.build_completion(stored, None, None).await
            })
            .await
    }

    fn parse_output(&mut self, _: String) -> anyhow::Result<()> {
        Ok(())
    }

    /// Format 1 stores a sleep, when it starts, as a successful attempt whose output is the wake time.
    fn migrate_entry(&self, entry: &mut JournalEntry) {
        if let Outcome::Succeeded { output: StoredText::Text(json) } = &entry.outcome
            && let Ok(wake_at) = serde_json::from_str::<Time>(json)
        {
            entry.outcome = Outcome::Sleeping { wake_at };
        }
    }
}

/// Records a retryable error that the job's code returned outside any step. It never succeeds: the next attempt is
/// the job's next lease.
pub struct HandlerRetry(pub Option<Error>);

impl Operation for HandlerRetry {
    type Output = !;

    fn kind(&self) -> StepKind {
        StepKind::Handler
    }

    fn input_sha256(&self) -> Option<&Digest> {
        None
    }

    async fn execute_attempt(&mut self, attempt: Attempt) -> Result<Completion, Interrupt> {
        let error = self.0.take().ok_or(Suspension::Yield { wake_at: attempt.journal.now() })?;
        let entry = attempt.create_entry();
        attempt.commit_result(entry, Err(error)).await
    }

    fn parse_output(&mut self, _: String) -> anyhow::Result<!> {
        anyhow::bail!("a step has the name that is reserved for the job's own retries")
    }
}
