use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Schedule;
use crate::model::{Digest, Span, limits};

/// The active configuration: the hash of each job type's current definition, and all other settings.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Catalog {
    pub job_types: BTreeMap<String, Digest>,
    pub export_sources: BTreeMap<String, Source>,
    pub schedules: BTreeMap<String, Schedule>,
    pub webhooks: WebhookPolicy,
    pub retention: Retention,
}

impl Catalog {
    pub fn source(&self, name: &str) -> Option<Source> {
        let builtin = BuiltinSource::ALL.into_iter().find(|source| source.name() == name);
        self.export_sources.get(name).cloned().or_else(|| builtin.map(BuiltinSource::to_source))
    }

    pub fn source_names(&self) -> impl Iterator<Item = &str> {
        BuiltinSource::ALL
            .into_iter()
            .map(|source| -> &str { source.name() })
            .chain(self.export_sources.keys().map(String::as_str))
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct WebhookPolicy {
    pub retry: Vec<Span>,
    pub job_retry: Vec<Span>,
    pub disable_after: u32,
    pub disable_window: Span,
}

impl Default for WebhookPolicy {
    fn default() -> Self {
        const HOUR: u64 = 3600;
        let retry = [5, 300, 1800, 2 * HOUR, 5 * HOUR, 10 * HOUR, 14 * HOUR, 20 * HOUR, 24 * HOUR];
        Self {
            retry: retry.map(Span::seconds).into(),
            job_retry: [5, 30, 120, 600].map(Span::seconds).into(),
            disable_after: 10,
            disable_window: Span::seconds(24 * HOUR),
        }
    }
}

/// Retention periods. Data with no period is kept indefinitely, as are jobs, cost rows, envelopes and diagnostics.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Retention {
    pub webhook_attempts: Option<Span>,
    pub events: Option<Span>,
    pub rejects: Option<Span>,
    pub export_parts: Option<Span>,
    /// Keyed by the name of a purge target in the registry.
    pub targets: BTreeMap<String, Span>,
}

/// An export source.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Source {
    pub kind: SourceKind,
    pub columns: Vec<String>,
    pub max_part_bytes: usize,
    /// False for a source that has no tenant at all.
    pub scoped: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SourceKind {
    Builtin(BuiltinSource),
    Table { table: String, index: Option<String>, tenant_key: Option<String>, time_key: Option<String> },
    Handler(String),
}

impl Source {
    pub fn is_operator_only(&self) -> bool {
        !self.scoped || matches!(self.kind, SourceKind::Builtin(BuiltinSource::Ledger | BuiltinSource::Rejects))
    }

    /// Whether the source supports the `since` and `until` filters.
    pub fn has_time(&self) -> bool {
        !matches!(self.kind, SourceKind::Table { time_key: None, .. })
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BuiltinSource {
    Jobs,
    WebhookAttempts,
    Ledger,
    Rejects,
    AuditLog,
}

impl BuiltinSource {
    pub const ALL: [Self; 5] = [Self::Jobs, Self::WebhookAttempts, Self::Ledger, Self::Rejects, Self::AuditLog];

    pub fn name(self) -> &'static str {
        match self {
            Self::Jobs => "jobs",
            Self::WebhookAttempts => "webhook_attempts",
            Self::Ledger => "ledger",
            Self::Rejects => "rejects",
            Self::AuditLog => "audit_log",
        }
    }

    fn to_source(self) -> Source {
        let columns = match self {
            Self::Jobs => {
                "job_id job_type schema_version status failure_code created_at updated_at completed_at rerun_of metadata \
                 units"
            }
            Self::WebhookAttempts => "endpoint_id event_id topic attempt status code ts_utc duration_ms",
            Self::Ledger => {
                "job_id tenant seq call_id unit_id provider model request_id outcome input_tokens cache_read_tokens \
                 cache_write_tokens output_tokens pricing_ref cost_usd max_cost_usd cumulative_after_usd ts_utc \
                 prev_hash hash response_model service_tier extended_cache_write_tokens"
            }
            Self::Rejects => "ts_utc code tenant key_id source_ip pointer line column detail count",
            Self::AuditLog => "ts_utc action target source_ip",
        };
        Source {
            kind: SourceKind::Builtin(self),
            columns: columns.split_whitespace().map(str::to_owned).collect(),
            max_part_bytes: limits::PART_BYTES,
            scoped: self != Self::AuditLog,
        }
    }
}
