//! Exports, backfills and purges: ordinary jobs, on a dedicated queue, that each run one paginated scan.

mod backfill;
#[doc(hidden)]
pub mod encode;
mod export;
mod pages;
mod purge;
mod sources;
mod table;

use std::sync::Arc;

use bytes::Bytes;
use jobspine::{
    Error, Job, OrFatal, Registry, Result,
    config::Work,
    executor::{Consumer, JobExecutor, JobOutput},
    job_api::JobRunner,
    model::{Code, Queue, parse_body},
    store::Stores,
};
use serde_json::value::to_raw_value;

/// Each scan buffers at most two reads of its source, and all scans together must fit in the function's memory.
const MAX_CONCURRENT_SCANS: usize = 4;

/// The entry point of an export binary.
pub fn main(registry: Registry) -> anyhow::Result<()> {
    jobspine::store::run_function(async |stores| create_consumer(stores, registry).serve().await)
}

/// Creates the queue consumer for one container of the export function.
#[doc(hidden)]
pub fn create_consumer(stores: Arc<Stores>, registry: Registry) -> Consumer<JobExecutor> {
    let runner = ScanRunner { stores: stores.clone(), registry };
    Consumer::new(JobExecutor::new(stores, Queue::Exports, MAX_CONCURRENT_SCANS, runner, None))
}

struct ScanRunner {
    stores: Arc<Stores>,
    registry: Registry,
}

impl JobRunner for ScanRunner {
    async fn run_job(&self, job: Job, payload: Bytes) -> Result<JobOutput> {
        let Self { stores, registry } = self;
        let result = match job.definition().work {
            Work::Export => {
                to_raw_value(&export::run_export(&job, stores, registry, parse_body(&payload).or_fatal()?).await?)
            }
            Work::Backfill => {
                to_raw_value(&backfill::run_backfill(&job, stores, registry, parse_body(&payload).or_fatal()?).await?)
            }
            Work::Purge => to_raw_value(&purge::run_purge(&job, stores, registry).await?),
            _ => return Err(Error::coded(Code::JobInternalError, "this job does not belong on the exports queue")),
        };
        Ok(JobOutput { result: result?, units: None })
    }
}
