use std::{collections::HashMap, sync::Arc};

use futures::future::BoxFuture;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::value::RawValue;

use super::{Backfill, ExportSource, Job, PageHandler, PageRequest, Rows, Swept};
use crate::model::{Code, Error, Result};

type Handler = dyn Fn(Job, &RawValue) -> BoxFuture<'static, Result<Box<RawValue>>> + Send + Sync;

/// Your Rust code, by name. Pass the same registry to `jobspine_worker::main`, `jobspine_export::main` and
/// `jobspine_cli::main`, so the code that runs locally is the code that is deployed.
///
/// ```
/// use jobspine::{Job, Registry};
///
/// let registry = Registry::new().job("double", async |_: Job, number: u32| Ok(number * 2));
/// ```
#[derive(Clone, Default)]
pub struct Registry {
    jobs: HashMap<String, Arc<Handler>>,
    sources: HashMap<String, Arc<PageHandler<Rows>>>,
    backfills: HashMap<String, Backfill>,
    purge_targets: HashMap<String, Arc<PageHandler<Swept>>>,
}

impl Registry {
    /// Creates an empty registry.
    pub fn new() -> Self {
        Self::default()
    }

    /// Registers `handler` for the job types with `handler = "name"`. Input that passes the schema but does not
    /// deserialize as `I` fails the job as `JOB_STEP_FAILED`.
    pub fn job<I, O, F>(mut self, name: &str, handler: impl Fn(Job, I) -> F + Send + Sync + 'static) -> Self
    where
        I: DeserializeOwned,
        O: Serialize,
        F: Future<Output = Result<O>> + Send + 'static,
    {
        let erased = move |job: Job, input: &RawValue| -> BoxFuture<'static, Result<Box<RawValue>>> {
            let running = serde_json::from_str(input.get()).map(|input| handler(job, input));
            Box::pin(async move {
                let running = running.map_err(|error| {
                    Error::fatal(format!("cannot deserialize the input as `{}`: {error}", std::any::type_name::<I>()))
                });
                let output = running?.await?;
                serde_json::value::to_raw_value(&output)
                    .map_err(|error| Error::coded(Code::JobEnvelopeAssemblyError, error))
            })
        };
        self.jobs.insert(name.to_owned(), Arc::new(erased));
        self
    }

    /// Registers `source` for the `[export_sources]` entries with `handler = "name"`.
    pub fn source(mut self, name: &str, source: impl ExportSource) -> Self {
        let source = Arc::new(source);
        let read = move |page| -> BoxFuture<'static, Result<Rows>> {
            let source = source.clone();
            Box::pin(async move { source.read(page).await })
        };
        self.sources.insert(name.to_owned(), Arc::new(read));
        self
    }

    /// Registers `backfill` for `jobspine backfills run NAME`.
    pub fn backfill(mut self, name: &str, backfill: Backfill) -> Self {
        self.backfills.insert(name.to_owned(), backfill);
        self
    }

    /// Registers `page` for `name` in `[retention.targets]`. It must delete what is older than `PageRequest::until`.
    pub fn purge_target<F>(mut self, name: &str, page: impl Fn(PageRequest) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<Swept>> + Send + 'static,
    {
        self.purge_targets.insert(name.to_owned(), Backfill::new(page).page);
        self
    }
}

#[doc(hidden)]
impl Registry {
    pub fn find_job(&self, name: &str) -> Result<&Handler> {
        find_entry(&self.jobs, "handler", name).map(Arc::as_ref)
    }

    pub fn find_source(&self, name: &str) -> Result<&PageHandler<Rows>> {
        find_entry(&self.sources, "export source", name).map(Arc::as_ref)
    }

    pub fn find_backfill(&self, name: &str) -> Result<&Backfill> {
        find_entry(&self.backfills, "backfill", name)
    }

    pub fn find_purge_target(&self, name: &str) -> Result<&PageHandler<Swept>> {
        find_entry(&self.purge_targets, "purge target", name).map(Arc::as_ref)
    }
}

fn find_entry<'a, T>(entries: &'a HashMap<String, T>, kind: &str, name: &str) -> Result<&'a T> {
    entries.get(name).ok_or_else(|| {
        let names: Vec<&str> = entries.keys().map(String::as_str).collect();
        Error::coded(
            Code::JobInternalError,
            format!("this build's registry has no {kind} `{name}`; it has [{}]", names.join(", ")),
        )
    })
}
