//! Decides whether a failed call was caused by its request or by the model.
//!
//! A failure counts toward `retry.attempts` only if the request caused it. The evidence is that the model responded
//! to another request that was sent after this request's previous failure.

use std::{collections::HashSet, time::Duration};

use super::FailureKind;
use crate::{journal::StepAttempts, model::Time, store::ModelHealth};

/// The model is down when this many different steps fail with no success between them.
const OUTAGE_STEP_COUNT: usize = 3;
const HEALTH_CACHE_TTL: Duration = Duration::from_secs(2);
/// The longest that one response's `Retry-After` defers other requests.
const MAX_SHARED_DELAY: Duration = Duration::from_secs(300);

/// One container's view of one model.
#[derive(Default)]
pub(super) struct CircuitState {
    pub health: ModelHealth,
    health_read_at: Option<Time>,
    /// When the latest successful request was sent.
    succeeded_at: Option<Time>,
    /// The steps that have failed since the last success.
    failing_steps: HashSet<String>,
    /// The last two different steps that were throttled, most recent first.
    throttled_steps: [Option<(String, Time)>; 2],
}

pub(super) struct CallFailure {
    /// The job id and the step name.
    pub step_id: String,
    pub kind: FailureKind,
    pub retry_after: Option<Duration>,
    pub may_be_billed: bool,
    pub previous: StepAttempts,
}

#[derive(Debug, PartialEq)]
pub(super) struct Classification {
    pub charged_attempts: u32,
    /// Set if the model is considered down.
    pub probe_at: Option<Time>,
}

/// The interval grows with the length of the outage.
pub(super) fn get_probe_interval(health: &ModelHealth, now: Time) -> Duration {
    (now.since(health.down_since.unwrap_or(now)) / 10).clamp(Duration::from_secs(1), Duration::from_secs(30))
}

impl CircuitState {
    /// Returns whether the caller must read `health` again. After the first read, only one of concurrent callers does.
    pub fn begin_refresh(&mut self, now: Time) -> bool {
        let is_stale = self.health_read_at.is_none_or(|read_at| now.since(read_at) >= HEALTH_CACHE_TTL);
        if is_stale && self.health_read_at.is_some() {
            self.health_read_at = Some(now);
        }
        is_stale
    }

    pub fn set_health(&mut self, health: ModelHealth, now: Time) {
        (self.health, self.health_read_at) = (health, Some(now));
    }

    /// Returns whether other containers need to know of this success.
    pub fn record_success(&mut self, sent_at: Time) -> bool {
        self.succeeded_at = self.succeeded_at.max(Some(sent_at));
        self.failing_steps.clear();
        let ModelHealth { down_since, failed_at, succeeded_at, .. } = self.health;
        down_since.is_some()
            || failed_at.is_some_and(|failed_at| sent_at >= failed_at && succeeded_at < Some(failed_at))
    }

    pub fn classify_failure(&mut self, failure: &CallFailure, now: Time) -> Classification {
        let StepAttempts { failure_count, max_attempts, last_failure, .. } = failure.previous;
        self.failing_steps.insert(failure.step_id.clone());
        let affects_all = matches!(failure.kind, FailureKind::Outage | FailureKind::OutOfCredit)
            || self.health.down_since.is_some()
            || self.failing_steps.len() >= OUTAGE_STEP_COUNT;
        let last_failed_at = last_failure.map(|failure| failure.started_at);
        let others_succeed =
            last_failed_at.is_some() && self.succeeded_at.max(self.health.succeeded_at) >= last_failed_at;
        // A step that was already charged stays charged for as long as no other step fails.
        let still_fails_alone = self.failing_steps.len() == 1 && last_failure.is_some_and(|failure| failure.is_charged);
        let is_caused_by_request = match failure.kind {
            FailureKind::Outage | FailureKind::OutOfCredit => false,
            _ if failure.may_be_billed && failure.previous.is_at_unknown_cost_limit() => true,
            kind => others_succeed || (!affects_all && (still_fails_alone || kind == FailureKind::TimedOut)),
        };
        let is_down = affects_all || (!is_caused_by_request && failure_count >= max_attempts.max(3));
        let requested_delay = failure.retry_after.unwrap_or_default().min(MAX_SHARED_DELAY);
        // There was no evidence at the first failure, so it is charged together with the second.
        let includes_first = !affects_all && failure_count == 1 && last_failure.is_some_and(|it| !it.is_charged);
        Classification {
            charged_attempts: if is_caused_by_request { 1 + u32::from(includes_first) } else { 0 },
            probe_at: is_down.then(|| now + get_probe_interval(&self.health, now).max(requested_delay)),
        }
    }

    /// Records that `step_id` was throttled. Returns whether, since `since`, another step has succeeded and none was throttled.
    pub fn record_throttle(&mut self, step_id: &str, since: Option<Time>, now: Time) -> bool {
        if self.throttled_steps[0].as_ref().is_none_or(|(latest, _)| latest != step_id) {
            self.throttled_steps.swap(0, 1);
        }
        self.throttled_steps[0] = Some((step_id.to_owned(), now));
        self.succeeded_at >= since && self.throttled_steps[1].as_ref().is_none_or(|(_, at)| Some(*at) < since)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::{FailureKind::*, *};
    use crate::journal::PastFailure;

    /// In `events`, a letter is a failure of that step and `+` is a success. Each failure is rendered as its number
    /// of charged attempts, followed by `!` if the model is considered down.
    fn classify_events(kind: FailureKind, events: &str) -> String {
        let (mut state, mut attempts_by_step) = (CircuitState::default(), HashMap::new());
        let results = (1..).zip(events.chars()).filter_map(|(second, step)| {
            let now = Time::from_millis(second * 1000);
            if step == '+' {
                state.record_success(now);
                return None;
            }
            let previous = attempts_by_step.entry(step).or_insert(StepAttempts::new(4));
            let (step_id, may_be_billed) = (step.to_string(), kind == TimedOut);
            let failure = CallFailure { step_id, kind, retry_after: None, may_be_billed, previous: *previous };
            let Classification { charged_attempts, probe_at } = state.classify_failure(&failure, now);
            previous.failure_count += 1;
            previous.last_failure = Some(PastFailure { started_at: now, is_charged: charged_attempts > 0 });
            Some(format!("{charged_attempts}{}", probe_at.map_or("", |_| "!")))
        });
        Vec::from_iter(results).join(" ")
    }

    #[test]
    fn a_step_is_throttled_alone_only_while_others_succeed_and_are_not_throttled() {
        let (mut state, at) = (CircuitState::default(), Time::from_millis);
        assert!(!state.record_throttle("a", Some(at(1)), at(2)));
        state.record_success(at(3));
        assert!(state.record_throttle("a", Some(at(2)), at(4)));
        state.record_throttle("b", None, at(5));
        state.record_success(at(6));
        assert!(!state.record_throttle("a", Some(at(4)), at(7)));
    }

    #[test]
    fn a_failure_is_charged_only_with_evidence_that_its_request_caused_it() {
        for (kind, events, expected) in [
            (Ambiguous, "a+aa", "0 2 1"),
            (Ambiguous, "aaaaa", "0 0 0 0 0!"),
            (Ambiguous, "abc", "0 0 0!"),
            (Outage, "a+a", "0! 0!"),
            (TimedOut, "aabc", "1 1 1 0!"),
        ] {
            assert_eq!(classify_events(kind, events), expected, "{kind:?} {events}");
        }
    }
}
