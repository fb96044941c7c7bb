use std::time::Duration;

use super::Journal;
use crate::model::{Error, Time, apply_jitter};

const MAX_SHARED_LIMIT_WAIT: Duration = Duration::from_secs(60);
const SHARED_LIMIT_SUSPENSION: Duration = Duration::from_secs(30);

/// The reason that a step or a scan cannot continue now. It is not an error, and handler code never sees it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Suspension {
    /// A sleep or a retry delay. The lease is released only if the wait is long.
    Sleep { wake_at: Time },
    /// A model outage. The lease is released however short the wait is.
    Deferral { wake_at: Time },
    /// The step needs a new lease, and never resumes in this one.
    Yield { wake_at: Time },
    /// The lease has ended: it was lost, the job was stopped, or a store failed.
    Halted,
}

/// Every way in which engine code returns without a result.
#[derive(Debug)]
pub enum Interrupt {
    /// The step has failed. Handler code receives the error.
    Failed(Error),
    Suspended(Suspension),
    /// A store failed. This is not the job's failure, so it ends the lease and uses no attempt.
    StoreFailed(anyhow::Error),
}

impl From<Error> for Interrupt {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl From<Suspension> for Interrupt {
    fn from(suspension: Suspension) -> Self {
        Self::Suspended(suspension)
    }
}

impl From<anyhow::Error> for Interrupt {
    fn from(error: anyhow::Error) -> Self {
        Self::StoreFailed(error)
    }
}

impl Interrupt {
    /// Sets the step name of a failure, unless it is already set.
    pub fn in_step(self, step: &str) -> Self {
        match self {
            Self::Failed(error) => Self::Failed(error.in_step(step)),
            other => other,
        }
    }
}

/// Awaits a limit that is shared beyond the container, such as a quota. A long wait suspends the step, so that its job
/// does not occupy a slot indefinitely.
pub async fn wait_or_suspend<T>(journal: &Journal, waiting: impl Future<Output = T>) -> Result<T, Suspension> {
    let result = journal.stores.clock.timeout(MAX_SHARED_LIMIT_WAIT, waiting).await;
    result.ok_or_else(|| Suspension::Sleep { wake_at: journal.now() + apply_jitter(SHARED_LIMIT_SUSPENSION) })
}
