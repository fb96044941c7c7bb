use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use super::{Code, text_serde};

/// A job's status. It never returns to an earlier variant; retries and sleeps happen within `Running`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Status {
    /// The job is stored, and is not yet recorded as enqueued.
    Accepted,
    /// The job's message is enqueued, and no worker has claimed the job yet.
    Queued,
    /// A worker has claimed the job at least once. It may be executing, sleeping or waiting for a retry.
    Running,
    /// The job succeeded, and its result is stored. This status is terminal.
    Completed,
    /// The job failed, and has a failure [`Code`]. This status is terminal.
    Failed,
}

impl Status {
    /// Every status, in lifecycle order.
    pub const ALL: [Self; 5] = [Self::Accepted, Self::Queued, Self::Running, Self::Completed, Self::Failed];

    /// Returns whether the status is `Completed` or `Failed`, after which it never changes.
    pub fn is_terminal(self) -> bool {
        matches!(self, Self::Completed | Self::Failed)
    }

    /// Returns the serialized form, which is the variant's name in lower case.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Accepted => "accepted",
            Self::Queued => "queued",
            Self::Running => "running",
            Self::Completed => "completed",
            Self::Failed => "failed",
        }
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

impl FromStr for Status {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Self::ALL.into_iter().find(|status| status.as_str() == text).ok_or_else(|| {
            format!("{}: expected accepted, queued, running, completed or failed", Code::JobRowStatusUnknown)
        })
    }
}

text_serde!(Status, { "type": "string", "enum": ["accepted", "queued", "running", "completed", "failed"] });

/// A message queue. Each is consumed by one Lambda function.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Queue {
    Jobs,
    Exports,
    Webhooks,
}

impl Queue {
    pub const ALL: [Self; 3] = [Self::Jobs, Self::Exports, Self::Webhooks];
    pub const OF_JOBS: [Self; 2] = [Self::Jobs, Self::Exports];
}

impl fmt::Display for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Jobs => "jobs",
            Self::Exports => "exports",
            Self::Webhooks => "webhooks",
        })
    }
}
