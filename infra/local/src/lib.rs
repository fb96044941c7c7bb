//! Jobspine in one process: the deployed functions' own handlers, on embedded DynamoDB, S3, SQS and Secrets Manager.

mod data_dir;
#[doc(hidden)]
pub mod event_source;
#[doc(hidden)]
pub mod front;
mod services;
mod stack;
mod template;
mod testing;

#[doc(hidden)]
pub use data_dir::write_private;
#[doc(hidden)]
pub use services::Services;
#[doc(hidden)]
pub use stack::{Options, Stack};
pub use testing::{JobOutcome, TestStack};
