//! JSON logs and CloudWatch metrics, both as lines on standard output.

use std::{collections::BTreeMap, sync::OnceLock};

use parking_lot::Mutex;
use serde_json::{Value, json};
use tracing::Level;
use tracing_subscriber::{Layer, filter::Targets, layer::SubscriberExt, util::SubscriberInitExt};

use crate::model::{Resource, Time};

/// The only dimension is the stack, so the number of metrics does not grow with tenants.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Metric {
    JobsCompleted,
    JobsFailed,
    Rejects,
    UnknownCalls,
    ModelDown,
    ModelOutOfCredit,
    LeasesLost,
    MessagesResent,
    WebhookFailures,
    Errors,
    Throttled,
    /// Sampled, and not counted per event.
    Waiting(Resource),
}

impl Metric {
    /// The CloudWatch metric name, which alarms and dashboards reference.
    fn as_str(self) -> &'static str {
        match self {
            Self::JobsCompleted => "JobsCompleted",
            Self::JobsFailed => "JobsFailed",
            Self::Rejects => "Rejects",
            Self::UnknownCalls => "UnknownCalls",
            Self::ModelDown => "ModelDown",
            Self::ModelOutOfCredit => "ModelOutOfCredit",
            Self::LeasesLost => "LeasesLost",
            Self::MessagesResent => "Reticketed",
            Self::WebhookFailures => "WebhookFailures",
            Self::Errors => "Errors",
            Self::Throttled => "Throttled",
            Self::Waiting(Resource::JobSlot) => "WaitingForJobSlot",
            Self::Waiting(Resource::Memory) => "WaitingForMemory",
            Self::Waiting(Resource::Socket) => "WaitingForSocket",
            Self::Waiting(Resource::CallSlot) => "WaitingForCallSlot",
            Self::Waiting(Resource::ProviderQuota) => "WaitingForProviderQuota",
            Self::Waiting(Resource::ServiceRate) => "WaitingForServiceRate",
            Self::Waiting(Resource::MonthlyBudget) => "WaitingForMonthlyBudget",
        }
    }
}

static STACK: OnceLock<String> = OnceLock::new();
static COUNTS: Mutex<BTreeMap<Metric, u64>> = Mutex::new(BTreeMap::new());

/// Libraries are limited to warnings, because their debug lines can hold headers and bodies.
pub fn build_log_filter(jobspine_level: Level) -> Targets {
    // The embedded DynamoDB warns of every failed condition, which is expected here.
    Targets::new()
        .with_default(Level::WARN)
        .with_target("dynoxide", Level::ERROR)
        .with_target("jobspine", jobspine_level)
}

/// Initializes logging for a deployed function. Without it, metrics are not written.
pub fn init() {
    let lines = tracing_subscriber::fmt::layer().json().flatten_event(true).with_span_list(false).with_target(false);
    tracing_subscriber::registry().with(lines.with_filter(build_log_filter(Level::INFO))).init();
    STACK.get_or_init(|| std::env::var("JOBSPINE_STACK").unwrap_or_else(|_| "local".to_owned()));
}

pub fn increment_metric(metric: Metric, amount: usize) {
    if amount > 0 {
        *COUNTS.lock().entry(metric).or_default() += amount as u64;
    }
}

/// Logs an error that is not returned to any caller, and counts it toward the errors alarm.
pub fn report_error(action: &str, error: &anyhow::Error) {
    tracing::error!(error = format!("{error:#}"), "could not {action}");
    increment_metric(Metric::Errors, 1);
}

/// Writes what was counted since the last flush, as one line of embedded metric format.
pub fn flush_metrics(now: Time) {
    let counts = std::mem::take(&mut *COUNTS.lock());
    let Some(stack) = STACK.get().filter(|_| !counts.is_empty()) else { return };
    let names: Vec<Value> = counts.keys().map(|metric| json!({"Name": metric.as_str(), "Unit": "Count"})).collect();
    let directive = json!({"Namespace": "Jobspine", "Dimensions": [["Stack"]], "Metrics": names});
    let mut line = json!({"_aws": {"Timestamp": now.millis(), "CloudWatchMetrics": [directive]}, "Stack": stack});
    for (metric, amount) in counts {
        line[metric.as_str()] = amount.into();
    }
    println!("{line}");
}
