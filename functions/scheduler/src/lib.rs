//! Runs once a minute: re-enqueues overdue work and fires schedules. Concurrent runs are safe.

mod cron;
mod sweep;

use std::sync::Arc;

use anyhow::Result;
use jobspine::{model::Queue, platform::telemetry, store::Stores, submission::Submitter};

pub struct Scheduler {
    submitter: Submitter,
}

impl Scheduler {
    pub fn new(stores: Arc<Stores>) -> Self {
        Self { submitter: Submitter::new(stores) }
    }

    /// Sweeps the queues and fires the schedules. They fail independently, and the next tick retries a failure.
    pub async fn tick(&self) {
        let stores = &self.submitter.stores;
        let sweeps = futures::future::join_all(Queue::ALL.map(|queue| sweep::sweep_queue(stores, queue)));
        let (sweep_result, cron_result) = futures::join!(sweeps, cron::fire_schedules(&self.submitter));
        let sweep_result = match sweep_result.into_iter().collect::<Result<()>>() {
            Ok(()) => stores.schedules.record_sweep().await,
            failed => failed,
        };
        for error in [sweep_result, cron_result].into_iter().filter_map(Result::err) {
            telemetry::report_error("finish a tick", &error);
        }
        telemetry::flush_metrics(stores.clock.now());
    }

    pub async fn serve(&self) -> Result<()> {
        let handler = lambda_runtime::service_fn(async |_: lambda_runtime::LambdaEvent<serde::de::IgnoredAny>| {
            self.tick().await;
            Ok::<_, std::convert::Infallible>(())
        });
        lambda_runtime::run(handler).await.map_err(|error| anyhow::anyhow!(error))
    }
}
