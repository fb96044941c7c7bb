//! Decides whether and when a delivery is attempted again.

use std::time::Duration;

use jobspine::{
    config::WebhookPolicy,
    model::{Code, RetryClass, Span, Time, apply_jitter},
    store::{Delivery, DeliveryState},
};

use crate::send::AttemptOutcome;

const MIN_THROTTLED_DELAY: Duration = Duration::from_secs(1);
/// For this long, each throttled attempt restarts the retry period if the receiver is accepting other deliveries.
const BACKLOG_PERIOD: Duration = Duration::from_hours(72);

fn select_schedule<'a>(delivery: &Delivery, policy: &'a WebhookPolicy) -> &'a [Span] {
    if delivery.key.endpoint_id.is_some() { &policy.retry } else { &policy.job_retry }
}

pub fn has_retry_left(delivery: &Delivery, policy: &WebhookPolicy) -> bool {
    (delivery.schedule_index as usize) < select_schedule(delivery, policy).len()
}

/// Returns the delivery after `outcome`. `is_accepting` is true if the receiver has recently accepted a delivery.
pub fn compute_next_state(
    delivery: &Delivery,
    outcome: &AttemptOutcome,
    is_accepting: bool,
    policy: &WebhookPolicy,
    now: Time,
) -> Delivery {
    let schedule = select_schedule(delivery, policy);
    let throttled_at = delivery.throttled_at.or(outcome.is_throttled().then_some(now));
    let is_backlogged =
        is_accepting && outcome.is_throttled() && throttled_at.is_some_and(|since| now.since(since) < BACKLOG_PERIOD);
    let backlogged_at = if is_backlogged { Some(now) } else { delivery.backlogged_at };
    let scheduled_delay = schedule.get(delivery.schedule_index as usize).map(|span| apply_jitter(span.0));
    // Throttled attempts come sooner than the schedule's, so they end after its period instead of its length.
    let delay = match throttled_at.filter(|_| !schedule.is_empty()) {
        Some(since) if outcome.is_throttled() || scheduled_delay.is_none() => {
            let (period, elapsed) = (schedule.iter().map(|span| span.0).sum::<Duration>(), now.since(since));
            (now.since(backlogged_at.unwrap_or(since)) < period || scheduled_delay.is_some())
                .then(|| compute_throttled_delay(schedule, outcome.retry_after, elapsed))
        }
        _ => scheduled_delay,
    };
    let (state, next_at) = match (outcome.code.map(Code::retry), delay) {
        (None, _) => (DeliveryState::Delivered, now),
        (Some(RetryClass::Automatic), Some(delay)) => (DeliveryState::Pending, now + delay),
        (Some(RetryClass::Automatic), None) => (DeliveryState::Exhausted, now),
        (Some(_), _) => (DeliveryState::Refused, now),
    };
    let (attempts, schedule_index) = (delivery.attempts + 1, delivery.schedule_index + 1);
    Delivery {
        state,
        next_at,
        code: outcome.code,
        attempts,
        schedule_index,
        throttled_at,
        backlogged_at,
        ..delivery.clone()
    }
}

/// The delay grows with `elapsed`, so the number of attempts is logarithmic in the period. Its jitter spreads the
/// retries of a burst, and only lengthens it, so `retry_after` is respected.
fn compute_throttled_delay(schedule: &[Span], retry_after: Option<Duration>, elapsed: Duration) -> Duration {
    let max_delay = schedule.iter().map(|span| span.0).max().unwrap_or_default();
    let backoff = (elapsed / 4).max(MIN_THROTTLED_DELAY).mul_f64(1.0 + 0.5 * fastrand::f64());
    backoff.max(retry_after.unwrap_or_default()).min(max_delay)
}

#[cfg(test)]
mod tests {
    use http::StatusCode;
    use jobspine::{
        model::{EndpointId, EventId, Status, Topic},
        store::DeliveryKey,
    };

    use super::*;

    /// Returns the seconds from the first attempt to the last, and the number of attempts.
    fn retry_until_exhausted(
        is_endpoint: bool,
        is_accepting: bool,
        respond: impl Fn(u32) -> (u16, Option<u64>),
    ) -> (u64, u32) {
        let (endpoint_id, start) = (is_endpoint.then(EndpointId::random), Time::from_millis(1_000_000));
        let key = DeliveryKey { tenant: "acme".parse().unwrap(), event_id: EventId::random(), endpoint_id };
        let mut delivery = Delivery::new(key, Topic::of_job(Status::Completed), None, None, start);
        while delivery.state == DeliveryState::Pending {
            let ((status, retry_after), now) = (respond(delivery.attempts), delivery.next_at);
            let outcome = AttemptOutcome {
                status: StatusCode::from_u16(status).ok(),
                retry_after: retry_after.map(Duration::from_secs),
                ..AttemptOutcome::unsent(Code::WebhookDeliveryFailed, now)
            };
            delivery = compute_next_state(&delivery, &outcome, is_accepting, &WebhookPolicy::default(), now);
        }
        (delivery.next_at.since(start).as_secs(), delivery.attempts)
    }

    #[test]
    fn throttling_never_shortens_the_retry_period_and_makes_few_attempts() {
        fastrand::seed(1);
        let policy = WebhookPolicy::default();
        for (is_endpoint, schedule) in [(true, &policy.retry), (false, &policy.job_retry)] {
            let period: u64 = schedule.iter().map(|span| span.0.as_secs()).sum();
            for response in [(429, None), (429, Some(0)), (503, Some(1)), (429, Some(60)), (503, Some(u64::MAX))] {
                // The receiver throttles a number of attempts, and then fails without `Retry-After`.
                for throttled_count in [3, 12, u32::MAX] {
                    let respond = |attempt| if attempt < throttled_count { response } else { (500, None) };
                    let (seconds, attempts) = retry_until_exhausted(is_endpoint, false, respond);
                    assert!(seconds >= period && attempts < 70, "{response:?}: {seconds} s, {attempts} attempts");
                }
            }
        }
    }

    #[test]
    fn only_a_throttled_backlog_outlasts_the_schedule() {
        assert!(retry_until_exhausted(false, true, |_| (429, Some(1))).0 >= BACKLOG_PERIOD.as_secs());
        let fail_sometimes = |attempt| if attempt % 40 == 39 { (500, None) } else { (429, Some(1)) };
        assert!(retry_until_exhausted(false, true, fail_sometimes).0 > 3 * 3600);
        assert_eq!(retry_until_exhausted(false, true, |_| (500, None)).1, 5);
    }
}
