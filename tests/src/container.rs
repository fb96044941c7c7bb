use std::{sync::Arc, time::Duration};

use jobspine::{
    Registry,
    executor::{Consumer, JobExecutor},
    model::Queue,
    store::Stores,
};
use jobspine_local::{Services, event_source::invoke_once};
use jobspine_scheduler::Scheduler;
use jobspine_webhook::Sender;
use tokio::{sync::OnceCell, task::JoinHandle};

use crate::FaultInjector;

/// A simulated process that can run any background handler: worker, export, webhook or scheduler.
pub struct Container {
    pub fault_injector: FaultInjector,
    pub stores: Arc<Stores>,
    registry: Registry,
    worker: OnceCell<Consumer<JobExecutor>>,
    export: Consumer<JobExecutor>,
    webhook: OnceCell<Consumer<Sender>>,
}

impl Container {
    pub fn new(services: &Services, registry: &Registry) -> Arc<Self> {
        let fault_injector = FaultInjector::default();
        let stores = services.create_stores(fault_injector.create_http_client()).expect("the settings should be valid");
        let export = jobspine_export::create_consumer(stores.clone(), registry.clone());
        Arc::new(Self {
            fault_injector,
            stores,
            registry: registry.clone(),
            worker: OnceCell::new(),
            export,
            webhook: OnceCell::new(),
        })
    }

    pub async fn get_worker(&self) -> &Consumer<JobExecutor> {
        self.worker
            .get_or_init(async || {
                jobspine_worker::create_consumer(self.stores.clone(), self.registry.clone())
                    .expect("the HTTP client should build")
            })
            .await
    }

    /// Invokes the handler of `queue` once. Returns `false` if the queue has no message, or if the invocation fails
    /// or is aborted by an injected crash.
    pub async fn invoke_handler(&self, queue: Queue) -> bool {
        let (stores, receive_wait) = (&self.stores, Duration::ZERO);
        let invocation = async {
            match queue {
                Queue::Jobs => invoke_once(stores, queue, self.get_worker().await, receive_wait).await,
                Queue::Exports => invoke_once(stores, queue, &self.export, receive_wait).await,
                Queue::Webhooks => {
                    let sender = self.webhook.get_or_init(async || {
                        jobspine_webhook::create_consumer(stores.clone()).expect("the HTTP client should build")
                    });
                    invoke_once(stores, queue, sender.await, receive_wait).await
                }
            }
        };
        self.fault_injector
            .crashed
            .run_until_cancelled(Box::pin(invocation))
            .await
            .is_some_and(|invoked| invoked.unwrap_or(false))
    }

    /// Invokes the handlers until every queue is empty.
    pub async fn drain_queues(&self) {
        while self.invoke_handler(Queue::Jobs).await
            | self.invoke_handler(Queue::Exports).await
            | self.invoke_handler(Queue::Webhooks).await
        {}
    }

    pub fn spawn_drain(self: &Arc<Self>) -> JoinHandle<()> {
        let container = self.clone();
        tokio::spawn(async move { container.drain_queues().await })
    }

    pub async fn tick_scheduler(&self) {
        self.fault_injector.crashed.run_until_cancelled(Box::pin(Scheduler::new(self.stores.clone()).tick())).await;
    }
}
