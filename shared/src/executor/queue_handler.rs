use anyhow::Result;
use serde::de::DeserializeOwned;
use tokio_util::sync::CancellationToken;

use super::Invocation;
use crate::{
    admission::ContainerLoad,
    model::{Queue, TenantId, Time},
    store::{Stores, Waiting, WaitingCursor},
};

/// The work behind one queue: jobs, or webhook deliveries.
pub trait QueueHandler: Send + Sync + 'static {
    type Message: DeserializeOwned + Send + Sync + 'static;
    type Claimed: Send + 'static;

    fn stores(&self) -> &Stores;

    fn queue(&self) -> Queue;

    /// The most items that may be in flight, apart from the reserve for quiet tenants.
    fn capacity(&self) -> usize;

    fn get_load(&self) -> ContainerLoad {
        ContainerLoad::Normal
    }

    /// Reads started work that was due at or before `before` from the `due` index.
    fn list_overdue(
        &self,
        before: Time,
        limit_per_shard: usize,
    ) -> impl Future<Output = Result<Vec<Self::Message>>> + Send;

    /// Samples the unclaimed work from an index, oldest first. `has_been_full` covers the time since the last scan.
    fn scan_waiting(
        &self,
        cursor: &mut WaitingCursor,
        has_been_full: bool,
    ) -> impl Future<Output = Result<Vec<Waiting<Self::Message>>>> + Send;

    /// Returns `None` if the work is leased, not due, or finished.
    fn claim_work(&self, message: &Self::Message) -> impl Future<Output = Result<Option<Self::Claimed>>> + Send;

    /// Returns the work's tenant and, if this is its first claim, its creation time.
    fn get_origin(claimed: &Self::Claimed) -> (TenantId, Option<Time>);

    fn run_work(&self, claimed: Self::Claimed, invocation: Invocation) -> impl Future<Output = Result<()>> + Send;

    /// Runs concurrently with an invocation, which cancels `shutdown` when its work has ended and then awaits this.
    fn run_background(&self, _shutdown: CancellationToken) -> impl Future<Output = ()> + Send {
        async {}
    }
}
