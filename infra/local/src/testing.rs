//! Tests an operator's jobs on the real engine and stores.

use std::time::Duration;

use anyhow::{Context, Result};
use jobspine::{
    Outbox, Registry, Store,
    api::JobView,
    config::Bundle,
    executor::Diagnostics,
    model::{Code, CostRow, Time, random_hex},
    signing::Envelope,
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{json, value::RawValue};

use crate::{Options, Stack};

/// An embedded stack whose clock advances past sleeps and long retries.
pub struct TestStack(pub Stack);

/// A job that has ended.
#[derive(Debug)]
pub struct JobOutcome {
    /// The job as its tenant sees it, without the result.
    pub job: JobView,
    /// A failed job's errors, from the outermost to the root cause.
    pub errors: Vec<String>,
    /// The rows of its cost ledger.
    pub costs: Vec<CostRow>,
    result: Option<Box<RawValue>>,
}

impl JobOutcome {
    /// Deserializes the result from the verified envelope. For a failed job, returns its code and errors.
    pub fn result<T: DeserializeOwned>(&self) -> Result<T> {
        let failed = || format!("the job failed as {:?}: {}", self.failure_code(), self.errors.join(": "));
        Ok(serde_json::from_str(self.result.as_ref().with_context(failed)?.get())?)
    }

    /// `None` if the job completed.
    pub fn failure_code(&self) -> Option<Code> {
        self.job.failure.as_ref().map(|failure| failure.code)
    }
}

impl TestStack {
    /// Starts a stack in a temporary directory, and applies `config`.
    pub async fn start(registry: Registry, config: &Bundle) -> Result<Self> {
        let stack = Stack::start(Options { registry, ..Options::default() }).await?;
        stack.stores.config.apply_config(&config.compile()?).await?;
        stack.stores.tenants.update_tenant(&"test".parse()?, &Default::default()).await?;
        Ok(Self(stack))
    }

    /// Runs one job to its end, as the tenant `test`.
    pub async fn run(&self, job_type: &str, schema_version: &str, input: impl Serialize) -> Result<JobOutcome> {
        let (stores, submission) =
            (&self.0.stores, json!({"job_type": job_type, "schema_version": schema_version, "input": input}));
        let job_id = Outbox::new(Store::from_stores(stores.clone()))
            .enqueue(&"test".parse()?, &random_hex::<8>(), &submission)
            .await?;
        let row = loop {
            let row = stores.jobs.get_job(&job_id).await?.context("the job is gone")?;
            let wake_at: Option<Time> = row.progress.due_key.as_ref().and_then(|due| due.parse().ok());
            match wake_at.filter(|_| row.progress.open_claims == 0) {
                _ if row.status.is_terminal() => break row,
                Some(wake_at) if wake_at > stores.clock.now() => {
                    self.0.services.clock.advance(wake_at.since(stores.clock.now()) + Duration::from_secs(1))
                }
                _ => tokio::time::sleep(Duration::from_millis(10)).await,
            }
        };
        let (mut result, mut errors) = (None, Vec::new());
        if let Some(key) = &row.progress.envelope_ref {
            let envelope: Envelope = serde_json::from_slice(&stores.content.get_bytes(key).await?)?;
            result = Some(envelope.verify(&*stores.signing_keys.get_jwks_within(Duration::ZERO).await?)?.result);
        } else {
            errors =
                serde_json::from_slice::<Diagnostics>(&stores.content.get_bytes(&row.diagnostics_key()).await?)?.errors;
        }
        Ok(JobOutcome {
            job: JobView::from_row(&row),
            errors,
            costs: stores.ledger.list_cost_rows(&job_id, 0).await?,
            result,
        })
    }
}
