//! Applies the retry policy to a step's attempts.

use std::fmt::Display;

use crate::{
    model::{CallOutcome, Code, Error, ErrorKind, Result, Time},
    store::{FailureHandling, JournalEntry, Outcome, RetryCause},
};

/// Calls of unknown cost are normally not charged to `retry.attempts`. After this many per allowed attempt, they are.
const UNKNOWN_COST_CALLS_PER_ATTEMPT: u32 = 4;

/// A summary of a step's attempts so far. It depends only on their entries, so no crash can reset a limit.
#[derive(Debug, Clone, Copy)]
pub struct StepAttempts {
    /// `retry.attempts`.
    pub max_attempts: u32,
    pub last_number: u32,
    pub charged_count: u32,
    /// Retryable failures, whether or not they were charged.
    pub failure_count: u32,
    /// Failed or abandoned calls that the provider may have billed.
    pub unknown_cost_count: u32,
    pub last_failure: Option<PastFailure>,
    pub retry_at: Time,
}

#[derive(Debug, Clone, Copy)]
pub struct PastFailure {
    pub started_at: Time,
    pub is_charged: bool,
}

impl StepAttempts {
    pub fn new(max_attempts: u32) -> Self {
        let (last_number, charged_count, failure_count, unknown_cost_count, last_failure) = Default::default();
        let retry_at = Time::MIN;
        Self { max_attempts, last_number, charged_count, failure_count, unknown_cost_count, last_failure, retry_at }
    }

    /// Whether the next call of unknown cost must be charged, whatever caused it.
    pub fn is_at_unknown_cost_limit(&self) -> bool {
        self.unknown_cost_count >= self.max_attempts.saturating_mul(UNKNOWN_COST_CALLS_PER_ATTEMPT)
    }

    /// Adds a completed attempt. Returns the step's error if no further attempt is allowed.
    pub fn record_entry(&mut self, entry: &JournalEntry) -> Result<()> {
        self.last_number = entry.number;
        let (error, charged_attempts) = match &entry.outcome {
            Outcome::Pending | Outcome::Sleeping { .. } | Outcome::Succeeded { .. } => return Ok(()),
            Outcome::Failed { error, handling: FailureHandling::Final { code, detail }, .. } => {
                let kind = ErrorKind::Final { code: *code, detail: detail.clone() };
                return Err(Error { kind, ..Error::fatal(error) });
            }
            Outcome::Failed { error, handling: FailureHandling::Retry { at, charged_attempts }, .. } => {
                self.retry_at = *at;
                self.failure_count += 1;
                self.last_failure =
                    Some(PastFailure { started_at: entry.started_at, is_charged: *charged_attempts > 0 });
                (error, *charged_attempts)
            }
            Outcome::Abandoned { error } => (error, u32::from(self.is_at_unknown_cost_limit())),
        };
        self.unknown_cost_count += u32::from(entry.call.as_ref().is_some_and(|it| it.outcome == CallOutcome::Unknown));
        // A fallback gets the whole retry policy. Each model of a chain is excluded at most once.
        if entry.call.as_ref().is_some_and(|call| call.retry_cause == Some(RetryCause::ModelExcluded)) {
            self.charged_count = 0;
        }
        self.charge_attempts(charged_attempts, error)
    }

    pub fn charge_attempts(&mut self, count: u32, last_error: impl Display) -> Result<()> {
        self.charged_count += count;
        (self.charged_count < self.max_attempts).ok_or_else(|| {
            let message = format!("all {} attempts failed, the last with: {last_error}", self.charged_count);
            Error::coded(Code::JobStepRetryExhausted, message)
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;
    use crate::test_support::build_call;

    fn build_entry(state: &str, charged_attempts: Option<u32>, call: CallOutcome) -> JournalEntry {
        let retry_at = charged_attempts.map_or(Value::Null, |_| json!(Time::MIN));
        let entry = json!({
            "step": "a", "number": 1, "token": "t", "started_at": Time::MIN, "state": state, "error": "e",
            "retry_at": retry_at, "spends": charged_attempts, "call": build_call(call),
        });
        serde_json::from_value(entry).unwrap()
    }

    #[test]
    fn each_kind_of_failure_has_its_own_limit() {
        for (entry, expected) in [
            (build_entry("failed", None, CallOutcome::Error), Some((1, "e"))),
            (build_entry("failed", Some(1), CallOutcome::Error), Some((3, "all 3 attempts failed, the last with: e"))),
            (
                build_entry("abandoned", None, CallOutcome::Unknown),
                Some((15, "all 3 attempts failed, the last with: e")),
            ),
            (build_entry("failed", Some(0), CallOutcome::Error), None),
        ] {
            let mut attempts = StepAttempts::new(3);
            let failure = (1..1000).find_map(|count| Some((count, attempts.record_entry(&entry).err()?.to_string())));
            assert_eq!(failure.as_ref().map(|(count, error)| (*count, error.as_str())), expected);
        }
    }

    proptest! {
        #![proptest_config(crate::test_support::seeded_config())]

        #[test]
        fn outage_failures_neither_use_nor_reset_the_limit_on_abandoned_calls(
            max_attempts in 1..5_u32,
            outage_lengths in prop::collection::vec(0..4_usize, 20),
        ) {
            let (mut attempts, free) = (StepAttempts::new(max_attempts), build_entry("failed", Some(0), CallOutcome::Error));
            let last_index = outage_lengths.iter().position(|length| {
                (0..*length).for_each(|_| attempts.record_entry(&free).unwrap());
                attempts.record_entry(&build_entry("abandoned", None, CallOutcome::Unknown)).is_err()
            });
            prop_assert_eq!(last_index, Some(5 * max_attempts as usize - 1));
        }
    }
}
