//! Small records in the ops table through which containers share a limit, and report what they wait for.

use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{
    dynamodb::{DynamoDb, Query, Table, build_key, sleep_with_backoff},
    write::{Write, Written},
};
use crate::model::{Queue, ResourceWait, TenantId, Time, random_hex};

/// Longer than a month, so a monthly budget's record outlasts its month.
const RECORD_RETENTION: Duration = Duration::from_hours(40 * 24);
const MAX_UPDATE_ATTEMPTS: u32 = 12;

#[derive(Clone, Copy)]
pub enum SharedRecord<'a> {
    /// By the model's health key.
    Quota(&'a str),
    /// For the month of this time.
    MonthlyBudget(&'a TenantId, Time),
    Isolation(Queue),
}

#[derive(Serialize, Deserialize)]
struct Revision {
    revision: String,
    json: String,
    expires_at: i64,
}

#[derive(Serialize, Deserialize)]
struct WaitReport {
    waits: Vec<ResourceWait>,
    expires_at: i64,
}

pub struct CoordinationStore {
    pub(super) db: DynamoDb,
}

impl SharedRecord<'_> {
    fn to_key(self) -> super::Item {
        match self {
            Self::Quota(health_key) => build_key(format!("quota#{health_key}"), "-"),
            Self::MonthlyBudget(tenant, time) => build_key(format!("budget#{tenant}"), time.start_of_month().date()),
            Self::Isolation(queue) => build_key("isolation", queue),
        }
    }
}

fn decode_revision<T: DeserializeOwned + Default>(stored: Option<&Revision>) -> Result<T> {
    Ok(stored.map(|stored| serde_json::from_str(&stored.json)).transpose()?.unwrap_or_default())
}

impl CoordinationStore {
    pub async fn get_record<T: DeserializeOwned + Default>(&self, record: SharedRecord<'_>) -> Result<T> {
        decode_revision(self.db.get_record(Table::Ops, record.to_key()).await?.as_ref())
    }

    /// Applies `change` atomically, and returns its result. It writes nothing if the record is unchanged. After a lost
    /// response `change` can see its own effect, so it must be idempotent.
    pub async fn update_record<T, R>(&self, record: SharedRecord<'_>, change: impl Fn(&mut T) -> R) -> Result<R>
    where
        T: Serialize + DeserializeOwned + Default,
    {
        let mut stored: Option<Revision> = self.db.get_record(Table::Ops, record.to_key()).await?;
        for attempt_index in 0..MAX_UPDATE_ATTEMPTS {
            let mut value = decode_revision(stored.as_ref())?;
            let (result, json) = (change(&mut value), serde_json::to_string(&value)?);
            let expires_at = (self.db.clock.now() + RECORD_RETENTION).seconds();
            let new = Revision { revision: random_hex::<8>(), json, expires_at };
            let write = match &stored {
                Some(stored) if stored.json == new.json => return Ok(result),
                Some(stored) => Write::put(Table::Ops, record.to_key(), &new)
                    .when("#revision = :read")
                    .with(":read", &stored.revision),
                None => Write::insert(Table::Ops, record.to_key(), &new),
            };
            match self.db.write_record::<Revision>(write).await?.accept_own_write(|it| it.revision == new.revision) {
                Written::Applied(_) => return Ok(result),
                Written::Refused(current) if attempt_index < 2 => stored = current,
                Written::Refused(_) => {
                    sleep_with_backoff(attempt_index - 2).await;
                    stored = self.db.get_record(Table::Ops, record.to_key()).await?;
                }
            }
        }
        anyhow::bail!("a shared record was changed concurrently {MAX_UPDATE_ATTEMPTS} times")
    }

    /// Replaces the report of one container.
    pub async fn put_waits(&self, container_id: &str, waits: Vec<ResourceWait>, valid_until: Time) -> Result<()> {
        let report = WaitReport { waits, expires_at: valid_until.seconds() };
        self.db.try_write(Write::put(Table::Ops, build_key("waits", container_id), &report)).await.map(drop)
    }

    pub async fn list_waits(&self) -> Result<Vec<ResourceWait>> {
        let reports: Vec<WaitReport> = self.db.query_records(Query::new(Table::Ops, "pk", "waits")).await?;
        let current = reports.into_iter().filter(|report| report.expires_at > self.db.clock.now().seconds());
        Ok(current.flat_map(|report| report.waits).collect())
    }
}
