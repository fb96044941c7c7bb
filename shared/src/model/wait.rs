use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{TenantId, Time};

/// Something limited that tenants share.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Resource {
    JobSlot,
    Memory,
    Socket,
    /// A model's `max_concurrency`.
    CallSlot,
    /// A model's configured or learned rate.
    ProviderQuota,
    /// The learned rate of an `http` step's service.
    ServiceRate,
    MonthlyBudget,
}

/// One tenant's jobs or requests that wait for one resource.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ResourceWait {
    pub resource: Resource,
    /// The queue, the model or the service's origin.
    pub target: Option<String>,
    pub tenant: TenantId,
    pub count: usize,
    /// When the oldest began to wait.
    pub since: Time,
}
