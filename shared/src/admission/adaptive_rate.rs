//! Learns how many requests a second a server accepts. Containers that each run it converge on shares of that rate,
//! without coordination.
//!
//! Each 429 lowers the rate by a fixed factor, and each request raises it by a far smaller one. The ratio of the two is
//! the fraction of requests that are rejected at equilibrium, whatever the server's limit is.

use std::time::Duration;

use crate::model::Time;

/// Until the first 429, a burst is sent at once and the rate then grows exponentially.
const BURST: f64 = 6.0;
const INITIAL_RATE: f64 = 40.0;
const RAMP_INCREMENT: f64 = 1.7;
const MIN_RATE: f64 = 1.0 / 60.0;
const DECREASE_FACTOR: f64 = 0.94;
/// For a rejection that extends a streak.
const STREAK_DECREASE_FACTOR: f64 = 0.85;
/// For a first rejection before the rate has doubled, which suggests a limit far below `INITIAL_RATE`.
const INITIAL_DECREASE_FACTOR: f64 = 0.3;
const BASE_INCREASE: f64 = 0.00125;
/// This many rejections in sequence, each of a request sent after the one before was rejected, pause every request.
const PAUSING_REJECTION_COUNT: u32 = 3;
const MAX_PAUSE: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub struct AdaptiveRate {
    per_second: f64,
    tokens: f64,
    updated_at: Time,
    paused_until: Time,
    send_count: u64,
    /// `None` until the first 429, and again when that is long past.
    last_rejection: Option<(u64, Time)>,
    rejection_streak: u32,
    /// `send_count` when the streak last grew. Requests that were in flight then do not extend it.
    streak_send_count: u64,
    /// The pauses of the current streak.
    pause_count: u32,
}

/// Identifies a request for [`AdaptiveRate::record_throttle`].
#[derive(Debug, Clone, Copy)]
pub struct SendRecord {
    index: u64,
    per_second: f64,
}

/// What a 429 says.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Throttle {
    pub retry_after: Option<Duration>,
    /// The limit that its rate-limit headers imply.
    pub max_per_second: Option<f64>,
}

impl Default for AdaptiveRate {
    fn default() -> Self {
        let (send_count, last_rejection, rejection_streak, pause_count) = Default::default();
        let (updated_at, paused_until) = (Time::MIN, Time::MIN);
        Self {
            per_second: INITIAL_RATE,
            tokens: BURST,
            updated_at,
            paused_until,
            send_count,
            last_rejection,
            rejection_streak,
            streak_send_count: 0,
            pause_count,
        }
    }
}

impl AdaptiveRate {
    /// Returns the time to wait before the next request, which is zero if it may be sent now.
    pub fn compute_delay(&mut self, now: Time) -> Duration {
        let (elapsed, memory_s) = (now.since(self.updated_at).as_secs_f64(), (100.0 / self.per_second).max(120.0));
        self.last_rejection = self.last_rejection.filter(|(_, at)| now.since(*at).as_secs_f64() < memory_s);
        if self.last_rejection.is_none() && elapsed > 10.0 {
            self.per_second = INITIAL_RATE;
        }
        let max_tokens = if self.last_rejection.is_some() { 1.0 } else { BURST } + self.per_second / 10.0;
        (self.tokens, self.updated_at) = ((self.tokens + elapsed * self.per_second).min(max_tokens), now);
        Duration::from_secs_f64((1.0 - self.tokens).max(0.0) / self.per_second).max(self.paused_until.since(now))
    }

    pub fn record_send(&mut self) -> SendRecord {
        (self.send_count, self.tokens) = (self.send_count + 1, self.tokens - 1.0);
        // The rate grows only while it is the limit.
        if self.tokens < 1.0 {
            self.per_second += self.last_rejection.map_or(RAMP_INCREMENT, |(index, _)| {
                // A long run without a rejection means that the rate is far too low.
                let run_length = (self.send_count - index) as f64;
                (self.per_second * (BASE_INCREASE * (1.0 + (run_length / 60.0).powi(4))).min(0.15)).min(RAMP_INCREMENT)
            });
        }
        SendRecord { index: self.send_count, per_second: self.per_second }
    }

    pub fn record_throttle(&mut self, sent: SendRecord, throttle: Throttle, now: Time) {
        let last_index = self.last_rejection.map(|(index, _)| index);
        if last_index.is_none_or(|index| sent.index > index + 1) {
            (self.rejection_streak, self.pause_count) = (0, 0);
        }
        let is_initial_rate_rejected = last_index.is_none() && sent.per_second < 2.0 * INITIAL_RATE;
        let mut factor = if is_initial_rate_rejected { INITIAL_DECREASE_FACTOR } else { DECREASE_FACTOR };
        if sent.index > self.streak_send_count {
            factor = if self.rejection_streak > 0 { STREAK_DECREASE_FACTOR } else { factor };
            (self.rejection_streak, self.streak_send_count) = (self.rejection_streak + 1, self.send_count);
        }
        self.last_rejection = Some((last_index.unwrap_or(0).max(sent.index), now));
        // A server that rejects even single probes says nothing about its rate.
        if self.pause_count < 2 {
            let lowered = (self.per_second * factor).max(self.per_second.min(sent.per_second / 50.0));
            self.per_second = lowered.min(throttle.max_per_second.unwrap_or(f64::MAX)).max(MIN_RATE);
        }
        self.tokens = self.tokens.min(0.0);
        if self.rejection_streak >= PAUSING_REJECTION_COUNT && self.paused_until <= now {
            let backoff = Duration::from_secs(1 << self.pause_count.saturating_sub(1).min(5));
            self.paused_until = now + backoff.max(throttle.retry_after.unwrap_or_default()).min(MAX_PAUSE);
            self.pause_count += 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    #[derive(Debug, Clone, Copy)]
    enum Server {
        FixedWindow,
        SlidingWindow,
        /// It holds a minute of requests.
        TokenBucket,
    }

    /// Returns the fraction of the limit that backlogged containers use, and their rejections per success.
    fn simulate(server: Server, limit: usize, container_count: usize, latency_ms: i64) -> (f64, f64) {
        let (mut rates, seconds) = (Vec::from_iter((0..container_count).map(|_| AdaptiveRate::default())), 120);
        let (mut accepted, mut rejected_count, mut rejections) = (Vec::<i64>::new(), 0, VecDeque::new());
        for millis in 0..seconds * 1000 {
            let now = Time::from_millis(1_000_000 + millis);
            while let Some((_, index, sent)) = rejections.pop_front_if(|(at, ..): &mut (i64, usize, _)| *at <= millis) {
                rates[index].record_throttle(
                    sent,
                    Throttle { retry_after: Some(Duration::from_secs(1)), max_per_second: None },
                    now,
                );
            }
            for (index, rate) in rates.iter_mut().enumerate() {
                while rate.compute_delay(now).is_zero() {
                    let (sent, oldest) = (rate.record_send(), accepted.len().checked_sub(limit).map(|it| accepted[it]));
                    let is_accepted = match server {
                        Server::FixedWindow => oldest.is_none_or(|at| at / 1000 < millis / 1000),
                        Server::SlidingWindow => oldest.is_none_or(|at| at + 1000 <= millis),
                        Server::TokenBucket => accepted.len() < limit * (60_000 + millis as usize) / 1000,
                    };
                    if is_accepted {
                        accepted.push(millis);
                    } else {
                        rejected_count += 1;
                        rejections.push_back((millis + latency_ms, index, sent));
                    }
                }
            }
        }
        let available = limit as i64 * (seconds + if matches!(server, Server::TokenBucket) { 60 } else { 0 });
        (accepted.len() as f64 / available as f64, f64::from(rejected_count) / accepted.len() as f64)
    }

    #[test]
    fn backlogged_containers_use_the_limit_with_few_rejections() {
        let mut failures = Vec::new();
        for server in [Server::FixedWindow, Server::SlidingWindow, Server::TokenBucket] {
            for (limit, container_count, latency_ms) in
                [(10, 1, 5), (10, 2, 5), (10, 2, 60), (100, 2, 50), (100, 8, 50)]
            {
                let (used, rejections) = simulate(server, limit, container_count, latency_ms);
                if used < 0.9 || rejections > 0.1 {
                    failures
                        .push(format!("{server:?} {limit} {container_count} {latency_ms}: {used:.3} {rejections:.3}"));
                }
            }
        }
        assert!(failures.is_empty(), "{failures:#?}");
    }
}
