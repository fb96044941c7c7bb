//! Validates and stores new jobs. The gate, the outbox, schedules and reruns all submit through [`Submitter`].

pub mod exports;
mod new_job;
mod submitter;

pub use new_job::{NewJob, Submission};
pub use submitter::Submitter;
