//! The limits on what one container holds at a time. Each is a [`FairSemaphore`].

mod adaptive_rate;
mod controller;
mod fair_semaphore;
mod job_memory;

pub use adaptive_rate::{AdaptiveRate, SendRecord, Throttle};
pub(crate) use controller::{AdmissionController, AdmissionPermit, JobRequirements};
pub use controller::{ContainerLoad, count_reserve_slots};
pub use fair_semaphore::{FairSemaphore, Permit, TenantWait};
pub(crate) use job_memory::{JobMemory, RetainedBytes};
