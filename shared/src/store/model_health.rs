//! The circuit breaker state that containers share, in the ops table.

use std::time::Duration;

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    dynamodb::{DynamoDb, Query, Table, build_key},
    write::{Write, Written},
};
use crate::model::Time;

/// The record expires, so a model that is no longer configured leaves the overview.
const RETENTION: Duration = Duration::from_secs(86_400);

/// The shared circuit breaker state of one model.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(rename = "Outage")]
pub struct ModelHealth {
    pub model: String,
    /// Present while the model is considered down.
    pub down_since: Option<Time>,
    /// When a request that has already failed may probe the model.
    pub probe_at: Option<Time>,
    /// When a request that has not failed may probe the model. Requests that keep failing cannot postpone this.
    pub fresh_probe_at: Option<Time>,
    pub reason: Option<String>,
    pub failed_at: Option<Time>,
    /// Recorded only after a failure, so a healthy model causes no writes.
    pub succeeded_at: Option<Time>,
}

/// Selects which of the two probe times applies to a request.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ProbeKind {
    FirstAttempt,
    Retry,
}

impl ModelHealth {
    pub fn get_probe_time(&self, kind: ProbeKind) -> Option<Time> {
        match kind {
            ProbeKind::FirstAttempt => self.fresh_probe_at,
            ProbeKind::Retry => self.probe_at,
        }
    }
}

pub struct ModelHealthStore {
    pub(super) db: DynamoDb,
}

fn build_update(health_key: &str) -> Write {
    Write::update(Table::Ops, build_key("models", health_key))
}

impl ModelHealthStore {
    pub async fn get_health(&self, health_key: &str) -> Result<ModelHealth> {
        Ok(self.db.get_record(Table::Ops, build_key("models", health_key)).await?.unwrap_or_default())
    }

    /// Returns the models that are down.
    pub async fn list_outages(&self) -> Result<Vec<ModelHealth>> {
        let mut models: Vec<ModelHealth> = self.db.query_records(Query::new(Table::Ops, "pk", "models")).await?;
        models.retain(|health| health.down_since.is_some());
        Ok(models)
    }

    async fn update_health(&self, write: Write) -> Result<ModelHealth> {
        self.db.write_or_get(write.set("expires_at", (self.db.clock.now() + RETENTION).seconds())).await
    }

    pub async fn record_success(&self, health_key: &str, sent_at: Time) -> Result<ModelHealth> {
        let write = build_update(health_key).set("succeeded_at", sent_at);
        self.update_health(write.remove(&["down_since", "probe_at", "fresh_probe_at", "reason"])).await
    }

    /// Records a failed call. If `probe_at` is given, also marks the model as down until a probe succeeds.
    pub async fn record_failure(
        &self,
        health_key: &str,
        model: &str,
        reason: &str,
        probe_at: Option<Time>,
        kind: ProbeKind,
    ) -> Result<ModelHealth> {
        let now = self.db.clock.now();
        let mut write = build_update(health_key).set("failed_at", now).set("model", model);
        if let Some(probe_at) = probe_at {
            write = write.set_if_absent("down_since", now).set("probe_at", probe_at).set("reason", reason);
            write = match kind {
                ProbeKind::FirstAttempt => write.set("fresh_probe_at", probe_at),
                ProbeKind::Retry => write.set_if_absent("fresh_probe_at", probe_at),
            };
        }
        self.update_health(write).await
    }

    /// Postpones a due probe to `next_probe_at`. Of concurrent callers, one gets `Applied` and sends the probe.
    pub async fn claim_probe(
        &self,
        health_key: &str,
        next_probe_at: Time,
        kind: ProbeKind,
    ) -> Result<Written<ModelHealth>> {
        let write = build_update(health_key).set("probe_at", next_probe_at);
        let write = match kind {
            ProbeKind::FirstAttempt => write.set("fresh_probe_at", next_probe_at).when("#fresh_probe_at <= :now"),
            ProbeKind::Retry => write.when("#probe_at <= :now"),
        };
        self.db.write_record(write.with(":now", self.db.clock.now())).await
    }
}
