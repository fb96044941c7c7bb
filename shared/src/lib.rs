//! Durable LLM jobs on AWS Lambda.
//!
//! A job is an async function of a [`Job`] and a typed input. The engine stores each step's result once. If the job is
//! interrupted, its function runs again from the top, and completed steps return their stored results.
//!
//! ```
//! use jobspine::{Job, Registry, Result};
//!
//! async fn summarise(job: Job, text: String) -> Result<String> {
//!     job.llm("summarise", "fast").prompt(format!("Summarise: {text}")).max_tokens(400).await
//! }
//!
//! let registry = Registry::new().job("summarise", summarise);
//! ```
//!
//! | To | Start at |
//! |---|---|
//! | Write a job | [`Job`], [`Llm`], [`HttpRequest`], [`Error`], [`Registry`] |
//! | Export, backfill or purge your own data | [`ExportSource`], [`Backfill`], [`PageRequest`] |
//! | Submit a job from your own service | [`Outbox`], [`Store`] |
//! | Verify a webhook | [`webhook`] |
//! | Test a job | [`Bundle`], and `TestStack` in the `jobspine-local` crate |

#![warn(missing_docs)]

// The modules are public for Jobspine's own functions, and have no stability guarantee. Each imports only those that
// are declared before it, which the `layers` test checks.
#[doc(hidden)]
pub mod model;

#[doc(hidden)]
pub mod admission;

#[doc(hidden)]
pub mod platform;

#[doc(hidden)]
pub mod signing;

#[doc(hidden)]
pub mod config;

#[doc(hidden)]
pub mod store;

#[doc(hidden)]
pub mod webhooks;

#[doc(hidden)]
pub mod billing;

#[doc(hidden)]
pub mod submission;

mod journal;

#[doc(hidden)]
pub mod scan;

#[doc(hidden)]
pub mod llm;

#[doc(hidden)]
pub mod executor;

#[doc(hidden)]
pub mod job_api;

#[doc(hidden)]
pub mod pipeline;

#[doc(hidden)]
pub mod api;

#[cfg(test)]
mod test_support;

#[doc(inline)]
pub use crate::{
    config::{Bundle, Definition, OnRerun, ReasoningEffort},
    job_api::{
        Backfill, ExportSource, HttpRequest, Job, Llm, Outbox, PageRequest, Prepared, Record, Registry, Rows, Swept,
    },
    model::{
        Code, CostRow, Digest, Error, JobId, KeyId, OrFatal, Rejection, RequestError, Result, RetryPolicy, Span,
        Status, TenantId, Time, Usd,
    },
    platform::{Clients, Clock, Connection, Settings},
    signing::webhook,
    store::{Item, JobRow, SecretName, Store},
};
