use std::{pin::pin, time::Duration};

use anyhow::Result;
use parking_lot::Mutex;

use crate::{model::Time, platform::Clock, store::Stores};

/// A holder's local view of its lease on a job or a delivery.
pub struct Lease {
    clock: Clock,
    duration: Duration,
    expires_at: Mutex<Time>,
}

impl Lease {
    /// Create it before sending the claim, so it never expires later than the stored lease.
    pub fn start(stores: &Stores) -> Self {
        let (clock, duration) = (stores.clock.clone(), stores.settings.lease);
        Self { expires_at: Mutex::new(clock.now() + duration), clock, duration }
    }

    pub fn expires_at(&self) -> Time {
        *self.expires_at.lock()
    }

    /// Returns whether the lease is held, and renews it first if it is in its last fifth. That margin allows for
    /// clock skew. `write` stores a new expiry time, and returns false if another worker holds the lease.
    pub async fn renew_if_expiring<F>(&self, write: impl FnOnce(Time) -> F) -> Result<bool>
    where
        F: Future<Output = Result<bool>>,
    {
        if self.clock.now() + self.duration / 5 < self.expires_at() { Ok(true) } else { self.renew(write).await }
    }

    async fn renew<F: Future<Output = Result<bool>>>(&self, write: impl FnOnce(Time) -> F) -> Result<bool> {
        let expires_at = self.clock.now() + self.duration;
        let is_held = write(expires_at).await?;
        *self.expires_at.lock() = if is_held { expires_at } else { Time::MIN };
        Ok(is_held)
    }

    /// Runs `work` to completion, and renews the lease meanwhile for as long as it is held.
    pub async fn run_with_renewal<T, F>(&self, write: impl Fn(Time) -> F, work: impl Future<Output = T>) -> T
    where
        F: Future<Output = Result<bool>>,
    {
        let renew_until_lost = async {
            loop {
                self.clock.sleep_until(self.expires_at() - self.duration * 2 / 3).await;
                match self.renew(&write).await {
                    Ok(true) => {}
                    Ok(false) => return,
                    Err(error) => {
                        tracing::warn!(error = format!("{error:#}"), "could not renew a lease");
                        self.clock.sleep(self.duration / 20).await;
                    }
                }
            }
        };
        let mut work = pin!(work);
        tokio::select! {
            output = &mut work => output,
            () = renew_until_lost => work.await,
        }
    }
}
