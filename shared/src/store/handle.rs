use std::sync::Arc;

use anyhow::Result;
use secrecy::SecretString;

use super::{SecretName, Stores};
use crate::platform::{Clients, Clock, Connection, Settings};

/// The part of a stack that your code may use: its clock, the secrets that you stored, and its AWS clients.
///
/// ```
/// use jobspine::{Job, Result, SecretName};
///
/// async fn check_token(job: Job, (): ()) -> Result<bool> {
///     job.step("check", || async { Ok(job.store().secret(SecretName::Provider("CRM_TOKEN")).await?.is_some()) }).await
/// }
/// ```
///
/// It has no method that changes a job, returns the stack's own keys or moves the clock:
///
/// ```compile_fail,E0616
/// fn get_job_store(job: &jobspine::Job) {
///     let _ = &job.store().stores.jobs;
/// }
/// ```
///
/// ```compile_fail,E0599
/// fn advance_clock(job: &jobspine::Job) {
///     job.store().clock.advance(std::time::Duration::ZERO);
/// }
/// ```
///
/// ```compile_fail,E0599
/// let signing_key = jobspine::SecretName::Signing;
/// ```
pub struct Store {
    /// The stack's clock, which a `TestStack` advances over sleeps.
    pub clock: Clock,
    /// The AWS clients, with the function's role.
    pub clients: Arc<Clients>,
    pub(crate) stores: Arc<Stores>,
}

impl Store {
    /// Connects to the stack that `settings` describes. An `SdkConfig` converts to a [`Connection`] with `into`.
    pub fn new(settings: Settings, clock: Clock, connection: Connection) -> Arc<Self> {
        Self::from_stores(Stores::new(settings, clock, connection))
    }

    /// Connects with the variables that the template gives a function, and that `jobspine dev` writes to its `env`
    /// file. The error names a variable that is missing or invalid.
    pub fn from_env() -> Result<Arc<Self>> {
        Ok(Self::new(Settings::from_env()?, Clock::default(), Connection::from_env()?))
    }

    #[doc(hidden)]
    pub fn from_stores(stores: Arc<Stores>) -> Arc<Self> {
        Arc::new(Self { clock: stores.clock.clone(), clients: stores.clients.clone(), stores })
    }

    /// Returns a secret that `jobspine secrets set` stored, or `None` if it is not set. It is cached for 15 seconds.
    pub async fn secret(&self, name: SecretName<'_>) -> Result<Option<SecretString>> {
        self.stores.secrets.get_secret(name.into()).await
    }
}
