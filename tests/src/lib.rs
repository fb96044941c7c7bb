//! The test harness: runs the real handlers on the embedded services, with a fault injector below the AWS SDK and a
//! clock that tests can advance.

mod app;
mod container;
mod fault_injector;
mod mock;
pub mod simulation;

pub use app::{SCHEMA, TestApp, TestResponse};
pub use container::Container;
pub use fault_injector::{AwsCall, FaultAction, FaultInjector};
pub use mock::{Latch, MockServer, RecordedRequest, build_completion_response, build_status_response, wait_until};
