//! The SQS consumer, fair scheduling, leases, and one lease of one job: recover, execute, then release or finalize.

mod consumer;
mod context;
mod execution;
mod fair_scheduler;
mod finalize;
mod invocation;
mod job_admission;
mod job_executor;
mod job_lease;
mod lease;
mod queue_handler;
mod receive_loop;
mod wait_report;

pub use consumer::{BatchResponse, Consumer, SqsEvent};
pub use context::{JobContext, JobHandler, JobOutput, OutboundClients};
pub use finalize::Diagnostics;
pub use invocation::Invocation;
pub use job_executor::JobExecutor;
pub use lease::Lease;
pub use queue_handler::QueueHandler;
