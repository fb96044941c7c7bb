use std::{collections::BTreeMap, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use jobspine::{
    Registry,
    model::Queue,
    platform::https_client,
    store::{Claim, Release, Stores},
};
use jobspine_scheduler::Scheduler;
use tokio::{net::TcpListener, task::JoinSet};

use crate::{Services, event_source::poll_queue, front};

/// As the template's default.
const CONTAINER_COUNT: usize = 2;
const SCHEDULER_INTERVAL: Duration = Duration::from_secs(1);
const SCHEDULER_TIMEOUT: Duration = Duration::from_secs(55);

#[derive(Default)]
pub struct Options {
    /// `None` uses a temporary directory.
    pub data_dir: Option<PathBuf>,
    /// Zero selects a free port.
    pub port: u16,
    pub registry: Registry,
    /// Settings for the functions, which override the embedded stack's defaults.
    pub variables: BTreeMap<String, String>,
    /// Leaves the queues and the sweep to functions that run elsewhere.
    pub services_only: bool,
}

/// The whole system on 127.0.0.1. It stops when it is dropped.
pub struct Stack {
    pub url: String,
    /// The functions share them, so a change by the operator reaches every cache at once.
    pub stores: Arc<Stores>,
    functions: JoinSet<()>,
    services_only: bool,
    pub services: Services,
}

impl Stack {
    pub async fn start(options: Options) -> Result<Self> {
        let Options { data_dir, port, registry, variables, services_only } = options;
        let mut services = Services::start(data_dir.as_deref()).await?;
        services.variables.extend(variables);
        let listener = TcpListener::bind(("127.0.0.1", port)).await;
        let listener = listener.with_context(|| format!("cannot listen on port {port}; pass another --port"))?;
        let (url, stores) = (format!("http://{}", listener.local_addr()?), services.create_stores(https_client())?);
        jobspine_admin::publish_signing_key(&stores).await?;

        let mut functions = JoinSet::new();
        functions.spawn(front::serve(
            listener,
            jobspine_gate::router(stores.clone()),
            jobspine_admin::router(stores.clone()),
        ));
        if services_only {
            return Ok(Self { url, stores, functions, services_only, services });
        }
        for _ in 0..CONTAINER_COUNT {
            functions.spawn(poll_queue(
                stores.clone(),
                Queue::Jobs,
                jobspine_worker::create_consumer(stores.clone(), registry.clone())?,
            ));
            functions.spawn(poll_queue(
                stores.clone(),
                Queue::Exports,
                jobspine_export::create_consumer(stores.clone(), registry.clone()),
            ));
            functions.spawn(poll_queue(
                stores.clone(),
                Queue::Webhooks,
                jobspine_webhook::create_consumer(stores.clone())?,
            ));
        }
        let (scheduler, clock) = (Scheduler::new(stores.clone()), stores.clock.clone());
        functions.spawn(async move {
            loop {
                if tokio::time::timeout(SCHEDULER_TIMEOUT, scheduler.tick()).await.is_err() {
                    tracing::error!("the scheduler timed out, and was ended as on Lambda");
                }
                clock.sleep(SCHEDULER_INTERVAL).await;
            }
        });
        Ok(Self { url, stores, functions, services_only, services })
    }

    /// Ends the functions, and releases their leases so that no job counts as having crashed its container.
    pub async fn stop(mut self) -> Result<()> {
        self.functions.shutdown().await;
        let (jobs, now) = (&self.stores.jobs, self.stores.clock.now());
        for queue in [Queue::Jobs, Queue::Exports].into_iter().filter(|_| !self.services_only) {
            let leased = jobs.list_overdue(queue, now + self.stores.settings.lease, usize::MAX).await?;
            let rows = jobs.get_jobs(&Vec::from_iter(leased.into_iter().map(|message| message.job_id))).await?;
            for row in rows.into_iter().filter(|row| row.progress.open_claims > 0) {
                let release = Release::Ran { memory_bytes: row.progress.memory_bytes };
                jobs.release_job(&Claim { job_id: row.job_id, epoch: row.progress.epoch }, now, release).await?;
            }
        }
        Ok(())
    }
}
