//! What a job's author calls. Pipelines and built-in jobs use the same API.

mod http;
mod job;
mod llm;
mod outbox;
mod pages;
mod registry;

pub use http::HttpRequest;
pub use job::{Job, JobRunner};
pub use llm::Llm;
pub use outbox::{Outbox, Prepared};
pub use pages::{Backfill, ExportSource, PageHandler, PageRequest, Record, Rows, Swept};
pub use registry::Registry;
