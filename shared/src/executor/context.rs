//! The interface between the executor and a job's code.

use std::{collections::HashMap, sync::Arc};

use bytes::Bytes;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use rust_decimal::Decimal;
use serde_json::value::RawValue;

use crate::{
    admission::{AdmissionController, FairSemaphore, JobMemory},
    billing::UsageAggregator,
    journal::Journal,
    llm::{JobLlmClient, LlmClient, Providers},
    model::TenantId,
    model::{Result, random_hex},
    platform::Pacer,
    store::{Store, Stores},
};

/// For model calls and `http` steps. AWS requests and idle connections share the rest of 1,024 file descriptors.
const MAX_SOCKETS: usize = 512;
/// Every item of a `for_each` can include the whole input in its request, so its job's memory does not bound this.
const MAX_REQUEST_BYTES: usize = 48 << 20;
const MAX_MEDIUM_RESPONSE_BYTES: usize = 12 << 20;
const MAX_RESPONSE_BYTES: usize = 16 << 20;
const MAX_SIGNING_BYTES: usize = 16 << 20;
/// Past this count, the pacers that no request is using are dropped.
const MAX_SERVICE_PACERS: usize = 4096;

/// Runs the code of the jobs of one queue.
pub trait JobHandler: Send + Sync {
    fn handle_job(&self, context: Arc<JobContext>, payload: Bytes) -> BoxFuture<'_, Result<JobOutput>>;
}

pub struct JobOutput {
    pub result: Box<RawValue>,
    /// The value of the job type's `units` expression.
    pub units: Option<Decimal>,
}

/// The clients for requests to models and to the operator's services.
pub struct OutboundClients {
    pub providers: Box<dyn Providers>,
    pub http: reqwest::Client,
}

/// The state that the jobs of one container share.
pub(crate) struct Container {
    pub stores: Arc<Stores>,
    pub handler_store: Arc<Store>,
    pub usage: Arc<UsageAggregator>,
    pub admission: AdmissionController,
    /// Like `http`, `None` in a function that makes no outbound requests.
    pub llm: Option<Arc<LlmClient>>,
    pub http: Option<reqwest::Client>,
    pub id: String,
    /// By origin and tenant, because a service may limit each customer separately.
    pub service_pacers: Mutex<HashMap<(String, TenantId), Arc<Pacer>>>,
    /// A task acquires these in this order, and never waits for memory in `admission` while it holds one.
    pub request_bytes: FairSemaphore,
    pub sockets: Arc<FairSemaphore>,
    /// For `http` responses up to `MEDIUM_BODY_BYTES`, which includes the start of one of unknown length.
    pub medium_response_bytes: FairSemaphore,
    pub response_bytes: FairSemaphore,
    pub signing_bytes: FairSemaphore,
}

impl Container {
    pub fn new(stores: Arc<Stores>, max_jobs: usize, clients: Option<OutboundClients>) -> Self {
        let (providers, http) = clients.map(|clients| (clients.providers, clients.http)).unzip();
        let sockets = Arc::new(FairSemaphore::with_limit(MAX_SOCKETS));
        Self {
            handler_store: Store::from_stores(stores.clone()),
            usage: Arc::default(),
            admission: AdmissionController::new(max_jobs),
            llm: providers.map(|providers| Arc::new(LlmClient::new(stores.clone(), providers, sockets.clone()))),
            http,
            id: random_hex::<6>(),
            service_pacers: Mutex::default(),
            request_bytes: FairSemaphore::with_limit(MAX_REQUEST_BYTES),
            sockets,
            response_bytes: FairSemaphore::with_limit(MAX_RESPONSE_BYTES),
            medium_response_bytes: FairSemaphore::with_limit(MAX_MEDIUM_RESPONSE_BYTES),
            signing_bytes: FairSemaphore::with_limit(MAX_SIGNING_BYTES),
            stores,
        }
    }

    pub fn get_service_pacer(&self, url: &str, tenant: &TenantId) -> Arc<Pacer> {
        let origin = url::Url::parse(url).map_or_default(|url| url.origin().ascii_serialization());
        let mut pacers = self.service_pacers.lock();
        if pacers.len() >= MAX_SERVICE_PACERS {
            pacers.retain(|_, pacer| Arc::strong_count(pacer) > 1);
        }
        pacers.entry((origin, tenant.clone())).or_insert_with(|| Arc::new(Pacer::new(&self.stores.clock))).clone()
    }
}

/// What a job's code uses during one lease.
pub struct JobContext {
    pub(crate) container: Arc<Container>,
    pub(crate) journal: Arc<Journal>,
    pub(crate) memory: Arc<JobMemory>,
    pub(crate) llm: Option<JobLlmClient>,
}
