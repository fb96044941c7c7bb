use std::{future::ready, sync::Arc, time::Duration};

use bytes::Bytes;
use futures::future::BoxFuture;
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    admission::RetainedBytes,
    config::Definition,
    executor::{JobContext, JobHandler, JobOutput},
    journal::{Closure, HaltReason, Interrupt, Operation, Sleep, Step, Suspension},
    model::{Error, JobId, OrFatal, Result, TenantId},
    scan::{Scan, Scanner},
    store::{JobRow, StepKind, Store},
};

/// A running job, through which its code takes durable steps.
///
/// After a sleep, a retry delay or a crash, the job's function runs again from the top. Each step that has a stored
/// result returns it, in the order in which the steps first completed. So:
///
/// - Do all I/O inside steps, and read the time or a random number through [`value`](Self::value).
/// - Give each step a unique name, of at most 200 bytes.
/// - Steps can be joined, raced with `select!`, and nested inside [`step`](Self::step).
///
/// ```
/// use std::time::Duration;
///
/// use jobspine::{Job, Result};
///
/// async fn translate(job: Job, paragraphs: Vec<String>) -> Result<Vec<String>> {
///     let calls = paragraphs.iter().enumerate().map(|(index, paragraph)| {
///         job.llm(format!("french[{index}]"), "fast").prompt(format!("Translate: {paragraph}")).into_future()
///     });
///     let translations = futures::future::try_join_all(calls).await?;
///     job.sleep("embargo", Duration::from_secs(3600)).await?;
///     Ok(translations)
/// }
/// # jobspine::Registry::new().job("translate", translate);
/// ```
#[derive(Clone)]
pub struct Job(pub(crate) Arc<JobContext>);

/// The code of the jobs of one queue.
pub trait JobRunner: Send + Sync {
    fn run_job(&self, job: Job, payload: Bytes) -> impl Future<Output = Result<JobOutput>> + Send;
}

impl<R: JobRunner> JobHandler for R {
    fn handle_job(&self, context: Arc<JobContext>, payload: Bytes) -> BoxFuture<'_, Result<JobOutput>> {
        Box::pin(self.run_job(Job(context), payload))
    }
}

impl Job {
    /// The timeout of one attempt of a [`step`](Self::step).
    pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(120);

    /// The job's id. A rerun has a new one.
    pub fn id(&self) -> &JobId {
        &self.row().job_id
    }

    /// The id of the job that was submitted, which all of its reruns share. With a step's name, it makes an
    /// idempotency key under which neither a retry nor a rerun repeats a side effect.
    pub fn first_run_id(&self) -> &JobId {
        self.row().get_first_run()
    }

    /// The tenant that owns the job.
    pub fn tenant(&self) -> &TenantId {
        &self.row().tenant
    }

    /// The job's row, as it was when this worker claimed it.
    pub fn row(&self) -> &JobRow {
        &self.0.journal.row
    }

    /// The definition that was in force when the job was accepted.
    pub fn definition(&self) -> &Definition {
        &self.0.journal.definition
    }

    /// The stack's clock, secrets and AWS clients.
    pub fn store(&self) -> &Arc<Store> {
        &self.0.container.handler_store
    }

    /// Runs `work` until it succeeds or the retry policy ends, and stores its result as JSON of at most 16 MiB.
    ///
    /// A crash between the work and the write runs it again, so make its effects idempotent. If `work` takes other
    /// steps, a retry replays those that have a stored result.
    ///
    /// ```
    /// use jobspine::{Job, Result};
    ///
    /// async fn measure_file(job: Job, path: String) -> Result<u64> {
    ///     job.step("measure", || async { Ok(tokio::fs::metadata(&path).await?.len()) }).await
    /// }
    /// # jobspine::Registry::new().job("measure", measure_file);
    /// ```
    pub async fn step<T, F>(&self, name: &str, work: impl FnMut() -> F) -> Result<T>
    where
        T: Serialize + DeserializeOwned,
        F: Future<Output = Result<T>>,
    {
        self.step_within(name, Self::DEFAULT_TIMEOUT, work).await
    }

    /// Like [`step`](Self::step), but cancels each attempt after `timeout`, which is capped at 13 minutes.
    pub async fn step_within<T, F>(&self, name: &str, timeout: Duration, mut work: impl FnMut() -> F) -> Result<T>
    where
        T: Serialize + DeserializeOwned,
        F: Future<Output = Result<T>>,
    {
        let work = || serialize_result(work());
        let closure = Closure { kind: StepKind::Closure, timeout: Some(timeout), work };
        deserialize_result(name, &self.run_step(name, closure).await?)
    }

    /// Stores the result of a quick computation that has no effects, such as the time or a random choice.
    ///
    /// ```
    /// use jobspine::{Job, Result, Time};
    ///
    /// async fn get_start_time(job: Job, (): ()) -> Result<Time> {
    ///     job.value("start", || Ok(job.store().clock.now())).await
    /// }
    /// # jobspine::Registry::new().job("start", get_start_time);
    /// ```
    pub async fn value<T>(&self, name: &str, mut compute: impl FnMut() -> Result<T>) -> Result<T>
    where
        T: Serialize + DeserializeOwned,
    {
        let work = || ready(compute().and_then(|value| serde_json::to_string(&value).or_fatal()));
        let closure = Closure { kind: StepKind::Value, timeout: None, work };
        deserialize_result(name, &self.run_step(name, closure).await?)
    }

    /// Waits for `duration`, which counts toward the job's timeout. Once no other step is running, a sleep of over
    /// five seconds holds no container.
    pub async fn sleep(&self, name: &str, duration: Duration) -> Result<()> {
        self.run_step(name, Sleep::new(duration)).await
    }

    /// Runs `scan` to its end, from its last checkpoint.
    #[doc(hidden)]
    pub async fn run_scan<S: Scan>(&self, scan: &S, pages_per_second: Option<f64>) -> Result<S::Totals> {
        let mut scanner = Scanner::new(&self.0.journal, scan, pages_per_second);
        loop {
            match scanner.advance().await {
                Ok(totals) => return Ok(totals),
                Err(interrupt) => self.handle_interrupt(interrupt).await?,
            }
        }
    }

    pub(super) async fn run_step<O: Operation>(&self, name: &str, mut operation: O) -> Result<O::Output> {
        let mut step = Step::begin(&self.0.journal, name)?;
        loop {
            let interrupt = match step.advance(&mut operation).await {
                Ok(output) => return Ok(output),
                Err(interrupt) => interrupt.in_step(name),
            };
            self.handle_interrupt(interrupt).await?;
        }
    }

    /// Counts `bytes` for `value` against the job's memory. If the container has too little free, it drops `value`
    /// and never returns: the job is admitted again with more memory.
    pub(crate) async fn retain_value<T>(&self, value: T, bytes: usize) -> Result<(T, RetainedBytes)> {
        if let Some(retained) = self.0.memory.try_retain(bytes)? {
            return Ok((value, retained));
        }
        drop(value);
        let journal = &self.0.journal;
        // It counts as a step, so the job's other steps finish before the lease is released.
        journal.activity.add_step();
        self.handle_interrupt(Suspension::Yield { wake_at: journal.now() }.into()).await?;
        unreachable!("a step that yields never resumes")
    }

    /// Returns a failure, or waits until a suspended step can resume. This is the only place where a suspension
    /// becomes a future that never resolves, so handler code cannot catch it. The executor drops that future.
    pub(crate) async fn handle_interrupt(&self, interrupt: Interrupt) -> Result<()> {
        let journal = &self.0.journal;
        let suspension = match interrupt {
            Interrupt::Failed(error) => return Err(error),
            Interrupt::Suspended(suspension) => suspension,
            Interrupt::StoreFailed(error) => {
                journal.lease.halt(HaltReason::StoreFailed(error));
                Suspension::Halted
            }
        };
        let _suspended = journal.activity.track_suspension(suspension);
        match suspension {
            Suspension::Sleep { wake_at } | Suspension::Deferral { wake_at } => {
                journal.stores.clock.sleep_until(wake_at).await;
                Ok(())
            }
            Suspension::Yield { .. } | Suspension::Halted => std::future::pending().await,
        }
    }
}

async fn serialize_result<T: Serialize>(work: impl Future<Output = Result<T>>) -> Result<String> {
    serde_json::to_string(&work.await?).or_fatal()
}

/// A new result is deserialized too, so the first run and a replay see the same value.
fn deserialize_result<T: DeserializeOwned>(step: &str, json: &str) -> Result<T> {
    serde_json::from_str(json).map_err(|error| {
        let type_name = std::any::type_name::<T>();
        Error::fatal(format!("cannot deserialize the stored result of step `{step}` as `{type_name}`: {error}"))
            .in_step(step)
    })
}
