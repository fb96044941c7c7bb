//! A job's steps: the attempt loop, replay order, recovery, and reuse on rerun.
//!
//! [`Step::advance`] is the one attempt loop. Each kind of step is an [`Operation`] that executes a single attempt.
//! Nothing here blocks on a timer: a step that must wait returns a [`Suspension`].

mod activity;
mod attempt;
mod attempts;
mod operations;
mod recovery;
mod reuse;
mod sequencer;
mod side_effects;
mod state;
mod step;
mod suspension;

pub use attempt::{Attempt, Completion};
pub use attempts::{PastFailure, StepAttempts};
pub use operations::{Closure, HandlerRetry, Sleep, run_closure};
pub use recovery::recover_journal;
pub use reuse::{EarlierRun, ReusableEntries};
pub use side_effects::{RequestPlan, build_idempotency_key};
pub use state::{HaltReason, Journal, LeaseControl};
pub use step::{Operation, Step};
pub use suspension::{Interrupt, Suspension, wait_or_suspend};
