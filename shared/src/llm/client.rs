//! The state that model calls share: in a container, and in a job.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::{Providers, circuit_breaker::CircuitBreaker, quota::Quota};
use crate::{
    admission::{FairSemaphore, TenantWait},
    billing::MonthlyBudgets,
    config::Model,
    model::Resource,
    platform::{Clock, Pacer},
    store::Stores,
};

/// A model's health key, `max_concurrency`, `requests_per_minute` and `tokens_per_minute`.
type ModelKey = (String, usize, Option<u64>, Option<u64>);

pub struct LlmClient {
    pub monthly_budgets: MonthlyBudgets,
    pub(super) providers: Box<dyn Providers>,
    pub(super) sockets: Arc<FairSemaphore>,
    clock: Clock,
    models: Mutex<HashMap<ModelKey, Arc<ModelState>>>,
}

pub(super) struct ModelState {
    name: String,
    pub call_slots: FairSemaphore,
    pub circuit_breaker: CircuitBreaker,
    pub pacer: Pacer,
    pub quota: Option<Quota>,
}

impl LlmClient {
    pub fn new(stores: Arc<Stores>, providers: Box<dyn Providers>, sockets: Arc<FairSemaphore>) -> Self {
        let (clock, models) = (stores.clock.clone(), Mutex::default());
        Self { providers, sockets, monthly_budgets: MonthlyBudgets::new(stores), clock, models }
    }

    pub(super) fn get_model_state(&self, model: &Model) -> Arc<ModelState> {
        let create_state = || {
            Arc::new(ModelState {
                name: model.model.clone(),
                call_slots: FairSemaphore::with_limit(model.max_concurrency),
                circuit_breaker: CircuitBreaker::new(model),
                pacer: Pacer::new(&self.clock),
                quota: Quota::new(model),
            })
        };
        let key = (model.health_key(), model.max_concurrency, model.requests_per_minute, model.tokens_per_minute);
        self.models.lock().entry(key).or_insert_with(create_state).clone()
    }

    /// Each resource, with its model's name.
    pub fn list_waits(&self) -> Vec<(Resource, Option<String>, Vec<TenantWait>)> {
        let models = self.models.lock();
        let by_model = models.values().flat_map(|state| {
            let semaphores =
                [(Resource::CallSlot, &state.call_slots), (Resource::ProviderQuota, &state.pacer.next_sender)];
            semaphores.map(|(resource, semaphore)| (resource, Some(state.name.clone()), semaphore.list_waits()))
        });
        by_model.chain([(Resource::MonthlyBudget, None, self.monthly_budgets.list_waits())]).collect()
    }
}

pub struct JobLlmClient {
    pub(super) shared: Arc<LlmClient>,
    /// At most one of a job's calls waits for a call slot, so a tenant's jobs get slots round-robin.
    pub(super) job_lock: tokio::sync::Mutex<()>,
    pub(super) aborted: CancellationToken,
}

impl JobLlmClient {
    pub fn new(shared: Arc<LlmClient>) -> Self {
        Self { shared, job_lock: tokio::sync::Mutex::default(), aborted: CancellationToken::new() }
    }

    /// Drops the job's requests in flight. Their cost is recorded as unknown.
    pub fn abort_calls(&self) {
        self.aborted.cancel();
    }
}
