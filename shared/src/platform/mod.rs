//! The runtime environment: settings, the clock, clients, logs and metrics.

pub mod address;
mod cache;
mod clients;
mod clock;
pub mod http;
mod pacer;
mod settings;
pub mod telemetry;

pub use cache::Cache;
pub use clients::{Clients, Connection, https_client};
pub use clock::{Clock, TestClock};
pub(crate) use pacer::Pacer;
pub use settings::Settings;
