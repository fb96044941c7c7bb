//! Defers calls to a model that is down, and shares that state between containers.

use std::time::Duration;

use anyhow::Result;
use parking_lot::Mutex;

use super::{
    FailureKind,
    circuit_state::{CallFailure, CircuitState, get_probe_interval},
};
use crate::{
    config::Model,
    journal::StepAttempts,
    model::Time,
    platform::telemetry::{self, Metric},
    store::{ModelHealth, ProbeKind, Stores},
};

const MIN_PROBE_LEASE: Duration = Duration::from_secs(2);

pub(super) struct CircuitBreaker {
    health_key: String,
    model_name: String,
    state: Mutex<CircuitState>,
}

fn get_probe_kind(attempts: &StepAttempts) -> ProbeKind {
    if attempts.failure_count == 0 { ProbeKind::FirstAttempt } else { ProbeKind::Retry }
}

impl CircuitBreaker {
    pub fn new(model: &Model) -> Self {
        Self { health_key: model.health_key(), model_name: model.model.clone(), state: Mutex::default() }
    }

    async fn refresh_health(&self, stores: &Stores) -> Result<()> {
        let now = stores.clock.now();
        let needs_refresh = self.state.lock().begin_refresh(now);
        if needs_refresh {
            let health = stores.model_health.get_health(&self.health_key).await?;
            self.state.lock().set_health(health, now);
        }
        Ok(())
    }

    /// As of the last read or write.
    pub fn is_down(&self) -> bool {
        self.state.lock().health.down_since.is_some()
    }

    pub async fn load_is_down(&self, stores: &Stores) -> Result<bool> {
        self.refresh_health(stores).await.map(|()| self.is_down())
    }

    /// Returns the time until which the call is deferred, or `None` if it may be sent. While the model is down, one
    /// call at a time is sent as a probe.
    pub async fn get_deferral(&self, stores: &Stores, attempts: &StepAttempts) -> Result<Option<Time>> {
        let (now, kind) = (stores.clock.now(), get_probe_kind(attempts));
        self.refresh_health(stores).await?;
        let mut health = self.state.lock().health.clone();
        if health.get_probe_time(kind).is_some_and(|probe_at| probe_at <= now) {
            let next_probe_at = now + get_probe_interval(&health, now).max(MIN_PROBE_LEASE);
            let written = stores.model_health.claim_probe(&self.health_key, next_probe_at, kind).await?;
            let is_probe = written.is_applied();
            health = written.into_stored().unwrap_or_default();
            self.state.lock().set_health(health.clone(), now);
            if is_probe {
                return Ok(None);
            }
        }
        Ok(health.down_since.zip(health.get_probe_time(kind)).map(|(down_since, probe_at)| {
            // Every wake-up costs a claim, so the jitter grows with the length of the outage.
            let max_jitter = (now.since(down_since) / 4).clamp(Duration::from_secs(1), Duration::from_secs(300));
            probe_at + max_jitter.mul_f64(fastrand::f64())
        }))
    }

    pub async fn record_success(&self, stores: &Stores, sent_at: Time) {
        let must_share = self.state.lock().record_success(sent_at);
        if must_share {
            self.apply_write(stores.model_health.record_success(&self.health_key, sent_at).await, stores.clock.now());
        }
    }

    /// Returns whether, since `last_sent_at`, other requests have succeeded and none was throttled.
    pub fn record_throttle(&self, step_id: &str, last_sent_at: Option<Time>, now: Time) -> bool {
        self.state.lock().record_throttle(step_id, last_sent_at, now)
    }

    /// Returns the number of attempts that the failure counts toward `retry.attempts`.
    pub async fn record_failure(&self, stores: &Stores, failure: &CallFailure, reason: &str) -> u32 {
        let now = stores.clock.now();
        if let Ok(health) = stores.model_health.get_health(&self.health_key).await {
            self.state.lock().set_health(health, now);
        }
        let classification = self.state.lock().classify_failure(failure, now);
        if classification.probe_at.is_some() {
            telemetry::increment_metric(Metric::ModelDown, 1);
            telemetry::increment_metric(Metric::ModelOutOfCredit, (failure.kind == FailureKind::OutOfCredit).into());
            tracing::warn!(model = self.model_name, reason, "the model is down; its jobs are deferred");
        }
        let (probe_at, kind) = (classification.probe_at, get_probe_kind(&failure.previous));
        let written = stores.model_health.record_failure(&self.health_key, &self.model_name, reason, probe_at, kind);
        self.apply_write(written.await, now);
        classification.charged_attempts
    }

    /// A failed write is only logged, because it must not lose the response that is being recorded.
    fn apply_write(&self, written: Result<ModelHealth>, now: Time) {
        match written {
            Ok(health) => self.state.lock().set_health(health, now),
            Err(error) => tracing::warn!(error = format!("{error:#}"), "could not store a model's health"),
        }
    }
}
