use std::sync::Arc;

use anyhow::Result;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::{
    Invocation, JobHandler, Lease, OutboundClients, QueueHandler, context::Container, execution::JobExecution,
    finalize::publish_terminal_state, job_lease::JobLease, wait_report::run_report_loop,
};
use crate::{
    admission::ContainerLoad,
    model::{Queue, TenantId, Time},
    platform::telemetry::{self, Metric},
    store::{JobMessage, JobRow, Stores, Waiting, WaitingCursor, Written},
};

/// Claims and runs the jobs of one queue in one container.
pub struct JobExecutor {
    container: Arc<Container>,
    queue: Queue,
    max_jobs: usize,
    handler: Box<dyn JobHandler>,
}

impl JobExecutor {
    pub fn new(
        stores: Arc<Stores>,
        queue: Queue,
        max_jobs: usize,
        handler: impl JobHandler + 'static,
        clients: Option<OutboundClients>,
    ) -> Self {
        Self {
            container: Arc::new(Container::new(stores, max_jobs, clients)),
            queue,
            max_jobs,
            handler: Box::new(handler),
        }
    }
}

impl QueueHandler for JobExecutor {
    type Message = JobMessage;
    type Claimed = (JobRow, Lease);

    fn stores(&self) -> &Stores {
        &self.container.stores
    }

    fn queue(&self) -> Queue {
        self.queue
    }

    fn capacity(&self) -> usize {
        self.max_jobs
    }

    fn get_load(&self) -> ContainerLoad {
        self.container.admission.get_load()
    }

    async fn list_overdue(&self, before: Time, limit_per_shard: usize) -> Result<Vec<JobMessage>> {
        self.stores().jobs.list_overdue(self.queue, before, limit_per_shard).await
    }

    async fn scan_waiting(&self, cursor: &mut WaitingCursor, _: bool) -> Result<Vec<Waiting<JobMessage>>> {
        self.stores().jobs.scan_waiting(self.queue, cursor).await
    }

    async fn claim_work(&self, message: &JobMessage) -> Result<Option<Self::Claimed>> {
        let (stores, lease) = (self.stores(), Lease::start(self.stores()));
        match stores.jobs.claim_job(&message.job_id, self.queue, lease.expires_at()).await? {
            Written::Applied(row) => return Ok(Some((row, lease))),
            // The job has ended, but its worker did not create its deliveries or add it to the usage totals.
            Written::Refused(Some(row)) if row.status.is_terminal() && row.is_due(stores.clock.now()) => {
                publish_terminal_state(stores, &self.container.usage, row, None).await?;
            }
            Written::Refused(_) => {}
        }
        Ok(None)
    }

    fn get_origin((row, _): &Self::Claimed) -> (TenantId, Option<Time>) {
        (row.tenant.clone(), (row.progress.epoch == 1).then_some(row.created_at))
    }

    async fn run_work(&self, (row, lease): Self::Claimed, invocation: Invocation) -> Result<()> {
        let span = tracing::info_span!("job", job_id = %row.job_id, tenant = %row.tenant);
        telemetry::increment_metric(Metric::LeasesLost, usize::from(row.progress.open_claims > 1));
        let lease = &Arc::new(JobLease::new(&self.container, &row, lease, invocation));
        let execution = JobExecution { container: &self.container, handler: &*self.handler, row, lease };
        let write_expiry = |expires_at| lease.write_expiry(expires_at);
        lease.lease.run_with_renewal(write_expiry, Box::pin(execution.run())).instrument(span).await
    }

    async fn run_background(&self, shutdown: CancellationToken) {
        let budgets = self.container.llm.as_ref().map(|llm| llm.monthly_budgets.run_renewal_loop(shutdown.clone()));
        tokio::join!(
            self.container.usage.run_commit_loop(self.stores(), shutdown.clone()),
            run_report_loop(&self.container, self.queue, shutdown.clone()),
            futures::future::OptionFuture::from(budgets),
        );
    }
}
