//! The only interpreter of TOML pipelines.
//!
//! The worker runs it with steps that execute. The admin function runs it with steps that return their stored
//! outputs, to render the prompts that were sent.

mod execute;
mod format1;
mod interpreter;
mod liveness;
mod replay;

pub use execute::{compute_units, run_pipeline};
pub use format1::load_format_1_requests;
pub use replay::{RenderedPrompt, replay_requests};
