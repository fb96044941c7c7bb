//! One lease of one job: recover its journal, run its code, and then release or finalize it.

use std::{
    panic::AssertUnwindSafe,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use anyhow::Result;
use futures::FutureExt;

use super::{
    JobContext, JobHandler, JobOutput,
    context::Container,
    finalize::Finalizer,
    job_admission::{Admission, get_requirements, wait_for_admission, write_isolation},
    job_lease::JobLease,
};
use crate::{
    journal::{HaltReason, HandlerRetry, Interrupt, Journal, ReusableEntries, Step, Suspension, recover_journal},
    llm::JobLlmClient,
    model::{Code, Error, Queue, Span, Time, limits},
    platform::telemetry,
    store::{JobRow, JournalEntry, Outcome, UnreadableItem},
};

/// A job fails after crashing its container this many times in a row while running alone, with no progress between.
const MAX_ISOLATED_CRASHES: u32 = 2;

enum ExecutionOutcome {
    Completed(JobOutput),
    Failed(Error),
    Suspended { wake_at: Time },
    DeadlineExceeded,
    Halted,
}

pub(super) struct JobExecution<'a> {
    pub container: &'a Arc<Container>,
    pub handler: &'a dyn JobHandler,
    /// The row as it was claimed.
    pub row: JobRow,
    pub lease: &'a Arc<JobLease>,
}

impl JobExecution<'_> {
    pub async fn run(&self) -> Result<()> {
        let finalizer = Finalizer { row: &self.row, lease: self.lease };
        // Admission comes first, because the journal takes memory too.
        let (result, _admission) = match wait_for_admission(self.container, &self.row, self.lease).await {
            Ok(Admission::Deferred { wake_at }) => (finalizer.defer_job(wake_at).await, None),
            Ok(admission) => (self.recover_and_execute(&finalizer).await, Some(admission)),
            Err(error) => (Err(error), None),
        };
        if let Err(error) = result {
            telemetry::report_error("continue a job", &error);
            // A clean release keeps a store failure from counting as a lost lease.
            let backoff = Duration::from_secs(1 << self.row.progress.epoch.min(7));
            finalizer.release_lease(self.container.stores.clock.now() + backoff).await?;
        }
        if self.lease.is_isolated.swap(false, Relaxed) {
            write_isolation(&self.container.stores, &self.row, Time::MIN).await?;
        }
        Ok(())
    }

    async fn recover_and_execute(&self, finalizer: &Finalizer<'_>) -> Result<()> {
        let (stores, row) = (&self.container.stores, &self.row);
        let entries = recover_journal(stores, row, &self.lease.ledger).await?;
        // These checks need neither the definition nor the journal, so a job with unreadable data can still end.
        if row.progress.stop_requested_at.is_some() {
            return finalizer.stop_job().await;
        }
        if row.progress.epoch > 1 && finalizer.adopt_envelope().await? {
            return Ok(());
        }
        // A slowly paced scan is claimed once per page.
        let max_claims =
            limits::CLAIMS_PER_JOB + if row.queue == Queue::Exports { 2 * limits::EXPORT_PARTS } else { 0 };
        if row.progress.epoch > max_claims {
            let message = format!("the job was claimed more than {max_claims} times");
            return finalizer.fail_job(Error::coded(Code::JobInternalError, message)).await;
        }
        let is_success = |entry: &&JournalEntry| matches!(entry.outcome, Outcome::Succeeded { .. });
        let result_count = entries.iter().flatten().filter(is_success).count() as u64;
        match self.create_context(entries).await {
            Ok(context) => self.execute(&context, result_count, finalizer).await,
            Err(error) if error.is::<UnreadableItem>() => match self.find_expired_timeout().await {
                Some(timeout) => {
                    let message = format!("the job's timeout of {timeout} expired while it could not be run: {error}");
                    finalizer.fail_job(Error::coded(Code::JobDeadlineExceeded, message)).await
                }
                None => Err(error),
            },
            Err(error) => Err(error),
        }
    }

    async fn create_context(&self, entries: Result<Vec<JournalEntry>, UnreadableItem>) -> Result<Arc<JobContext>> {
        let (entries, container, row) = (entries?, self.container, &self.row);
        let definition = container.stores.config.get_definition(&row.definition_sha256).await?;
        let reusable = ReusableEntries::load(&container.stores, row, &entries).await?;
        let (stores, ledger, lease) = (container.stores.clone(), self.lease.ledger.clone(), self.lease.clone());
        let journal = Journal::new(stores, row.clone(), definition, ledger, lease, entries, reusable);
        Ok(Arc::new(JobContext {
            container: container.clone(),
            journal,
            memory: self.lease.memory.clone(),
            llm: container.llm.clone().map(JobLlmClient::new),
        }))
    }

    fn compute_deadline(&self, timeout: Span) -> Time {
        self.row.progress.started_at.unwrap_or(self.row.created_at) + timeout.0
    }

    /// Returns the job's timeout if it can be read and has expired.
    async fn find_expired_timeout(&self) -> Option<Span> {
        let stores = &self.container.stores;
        let timeout = stores.config.get_definition_timeout(&self.row.definition_sha256).await.ok()?;
        timeout.filter(|timeout| self.compute_deadline(*timeout) <= stores.clock.now())
    }

    async fn execute(&self, context: &Arc<JobContext>, result_count: u64, finalizer: &Finalizer<'_>) -> Result<()> {
        let (journal, lease, clock) = (&context.journal, self.lease, &self.container.stores.clock);
        let _cancels_tasks_on_drop = journal.invocation_dropped.drop_guard_ref();
        let deadline = self.compute_deadline(journal.definition.timeout);
        let outcome = tokio::select! {
            biased;
            () = lease.halted.cancelled() => Ok(ExecutionOutcome::Halted),
            () = clock.sleep_until(deadline) => Ok(ExecutionOutcome::DeadlineExceeded),
            outcome = journal.sequencer.run_handler(self.run_handler_code(context, result_count)) => outcome,
            () = clock.sleep_until(lease.invocation.work_until) => Ok(ExecutionOutcome::Suspended { wake_at: clock.now() }),
            wake_at = journal.activity.wait_until_idle(clock) => Ok(ExecutionOutcome::Suspended { wake_at }),
        };
        // No attempt starts from here on, and those in flight are stored before the job's row changes.
        lease.halted.cancel();
        if let (Ok(ExecutionOutcome::DeadlineExceeded), Some(llm)) = (&outcome, &context.llm) {
            llm.abort_calls();
        }
        journal.tasks.close();
        journal.tasks.wait().await;
        match (lease.take_halt_reason(), outcome?) {
            (Some(HaltReason::StoreFailed(error)), _) => Err(error),
            (Some(HaltReason::Stopped), _) => finalizer.stop_job().await,
            (Some(HaltReason::LeaseLost), _) | (None, ExecutionOutcome::Halted) => Ok(()),
            (None, ExecutionOutcome::Suspended { wake_at }) => finalizer.suspend_job(wake_at.min(deadline)).await,
            (None, ExecutionOutcome::DeadlineExceeded) => {
                finalizer.fail_job(build_deadline_error(journal).await?).await
            }
            (None, ExecutionOutcome::Failed(error)) => finalizer.fail_job(error).await,
            (None, ExecutionOutcome::Completed(output)) => {
                // The result is copied into the claims, their base64 form, and the envelope.
                let _signing =
                    self.container.signing_bytes.acquire(&self.row.tenant, 5 * output.result.get().len()).await;
                finalizer.complete_job(output, journal.get_responding_models()).await
            }
        }
    }

    async fn run_handler_code(&self, context: &Arc<JobContext>, result_count: u64) -> Result<ExecutionOutcome> {
        let (stores, row) = (&self.container.stores, &self.row);
        if get_requirements(row).must_run_alone()
            && self.record_isolated_claim(result_count).await? >= MAX_ISOLATED_CRASHES
        {
            let message = format!("the job's container died {MAX_ISOLATED_CRASHES} times while running nothing else");
            return Ok(ExecutionOutcome::Failed(Error::coded(Code::JobInternalError, message)));
        }
        let payload = stores.content.get_bytes(&row.payload_ref).await?;
        match AssertUnwindSafe(async { self.handler.handle_job(context.clone(), payload).await }).catch_unwind().await {
            Ok(Ok(output)) => Ok(ExecutionOutcome::Completed(output)),
            Ok(Err(error)) if error.is_retryable() => retry_handler(&context.journal, error).await,
            Ok(Err(error)) => Ok(ExecutionOutcome::Failed(error)),
            Err(panic) => {
                let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
                let message = format!("the job panicked: {}", message.unwrap_or("(no message)"));
                Ok(ExecutionOutcome::Failed(Error::coded(Code::JobInternalError, message)))
            }
        }
    }

    /// Records that this claim runs alone. Returns the number of consecutive earlier claims that crashed alone. A job
    /// that stored a result since then was only interrupted, so its count restarts.
    async fn record_isolated_claim(&self, step_result_count: u64) -> Result<u32> {
        let (stores, progress) = (&self.container.stores, &self.row.progress);
        let checkpoint = match self.row.queue {
            Queue::Exports => stores.journal.get_checkpoint(&self.row.job_id).await?,
            _ => None,
        };
        let result_count = step_result_count + checkpoint.map_or(0, |checkpoint| checkpoint.page_count);
        let has_progressed = progress.isolated_result_count < Some(result_count);
        let crash_count = progress.isolated_claim_count.filter(|_| !has_progressed).unwrap_or(0);
        stores.jobs.mark_isolated(&self.lease.claim, crash_count + 1, result_count).await?;
        Ok(crash_count)
    }
}

/// Applies the retry policy to an error that the job's code returned outside any step.
async fn retry_handler(journal: &Arc<Journal>, error: Error) -> Result<ExecutionOutcome> {
    let name = format!("({})", error.step.as_deref().unwrap_or("job"));
    let Err(interrupt) = async { Step::begin(journal, &name)?.advance(&mut HandlerRetry(Some(error))).await }.await;
    Ok(match interrupt {
        Interrupt::Failed(error) => ExecutionOutcome::Failed(error.in_step(&name)),
        Interrupt::Suspended(Suspension::Halted) => ExecutionOutcome::Halted,
        Interrupt::Suspended(
            Suspension::Sleep { wake_at } | Suspension::Deferral { wake_at } | Suspension::Yield { wake_at },
        ) => ExecutionOutcome::Suspended { wake_at },
        Interrupt::StoreFailed(error) => return Err(error),
    })
}

/// Distinguishes a job that timed out while a model was down from one that was only slow.
async fn build_deadline_error(journal: &Journal) -> Result<Error> {
    let Journal { stores, row, definition, .. } = journal;
    let entries = stores.journal.get_journal(&row.job_id).await?.entries;
    let mut last_entries = entries.chunk_by(|a, b| a.step == b.step).filter_map(<[_]>::last);
    if let Some(deferred) =
        last_entries.find(|entry| entry.call.is_some() && matches!(entry.outcome.retry(), Some((_, 0))))
    {
        let reason = deferred.outcome.error().unwrap_or_default();
        return Ok(Error::coded(Code::JobLlmUnreachable, reason).in_step(&deferred.step));
    }
    for model in definition.models.values() {
        if let Some(reason) = stores.model_health.get_health(&model.health_key()).await?.reason {
            return Ok(Error::coded(Code::JobLlmUnreachable, format!("{} is down: {reason}", model.model)));
        }
    }
    Ok(Error::coded(Code::JobDeadlineExceeded, format!("the job's timeout of {} expired", definition.timeout)))
}
