//! Creates webhook deliveries. The webhook function sends them.

mod events;

pub(crate) use events::publish_job_event;
pub use events::{publish_event, replay_events, replay_undelivered};
