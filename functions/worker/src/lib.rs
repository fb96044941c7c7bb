//! Runs jobs: TOML pipelines, and the operator's Rust handlers.

#[cfg(panic = "abort")]
compile_error!(
    "a panic in one job must not abort the others: set `panic = \"unwind\"` under [profile.release] in Cargo.toml"
);

mod providers;

use std::sync::Arc;

use bytes::Bytes;
use jobspine::{
    Code, Error, Job, OrFatal, Registry, Result,
    config::{Work, template::Scope},
    executor::{Consumer, JobExecutor, JobOutput, OutboundClients},
    job_api::JobRunner,
    model::Queue,
    pipeline::{compute_units, load_format_1_requests, run_pipeline},
    platform::http,
    store::Stores,
    submission::Submission,
};
use serde_json::value::to_raw_value;

/// The body of a worker binary's `main`.
pub fn main(registry: Registry) -> anyhow::Result<()> {
    jobspine::store::run_function(async |stores| create_consumer(stores, registry)?.serve().await)
}

/// Creates one container of the worker function.
#[doc(hidden)]
pub fn create_consumer(stores: Arc<Stores>, registry: Registry) -> anyhow::Result<Consumer<JobExecutor>> {
    let http = http::build_client().build()?;
    let providers = Box::new(providers::Clients::new(stores.clone(), http.clone()));
    let (max_jobs, clients) = (stores.settings.jobs_per_worker, OutboundClients { providers, http });
    Ok(Consumer::new(JobExecutor::new(stores, Queue::Jobs, max_jobs, Worker { registry }, Some(clients))))
}

struct Worker {
    registry: Registry,
}

impl JobRunner for Worker {
    async fn run_job(&self, job: Job, payload: Bytes) -> Result<JobOutput> {
        let parse_input = || Submission::from_payload(&payload).map(|submission| submission.input).or_fatal();
        let create_scope = || Scope::new(parse_input()?, job.id(), job.first_run_id(), job.tenant()).or_fatal();
        load_format_1_requests(&job).await;
        match &job.definition().work {
            Work::Pipeline(pipeline) => {
                let scope = create_scope()?;
                drop(payload);
                run_pipeline(&job, pipeline, scope).await
            }
            Work::Handler(name) => {
                let result = self.registry.find_job(name)?(job.clone(), parse_input()?).await?;
                let has_units = job.definition().units.is_some();
                Ok(JobOutput { result, units: if has_units { compute_units(&job, &create_scope()?)? } else { None } })
            }
            Work::Probe => Ok(JobOutput { result: job.value("probe", || Ok(to_raw_value("ok")?)).await?, units: None }),
            Work::Unimplemented | Work::Export | Work::Backfill | Work::Purge => {
                Err(Error::coded(Code::JobTypeNotImplemented, "the job type has neither steps nor a handler"))
            }
        }
    }
}
