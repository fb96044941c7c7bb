//! The scheduler's watermarks, in the ops table.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{
    dynamodb::{DynamoDb, Table, build_key},
    write::Write,
};
use crate::model::Time;

/// Not a valid schedule name, so it cannot collide with one.
const SWEEP: &str = "(sweep)";

#[derive(Serialize, Deserialize)]
struct Watermark {
    fired_through: Time,
}

pub struct ScheduleStore {
    pub(super) db: DynamoDb,
}

impl ScheduleStore {
    /// Returns the time up to which `schedule` has fired.
    pub async fn get_watermark(&self, schedule: &str) -> Result<Option<Time>> {
        let watermark = self.db.get_record::<Watermark>(Table::Ops, build_key("schedules", schedule)).await?;
        Ok(watermark.map(|watermark| watermark.fired_through))
    }

    /// Does nothing if the stored watermark is not before `to`.
    pub async fn advance_watermark(&self, schedule: &str, to: Time) -> Result<()> {
        let write = Write::put(Table::Ops, build_key("schedules", schedule), &Watermark { fired_through: to });
        let write = write.when("attribute_not_exists(#fired_through) OR #fired_through < :to").with(":to", to);
        self.db.try_write(write).await.map(drop)
    }

    pub async fn record_sweep(&self) -> Result<()> {
        self.advance_watermark(SWEEP, self.db.clock.now()).await
    }

    pub async fn get_last_sweep_time(&self) -> Result<Option<Time>> {
        self.get_watermark(SWEEP).await
    }
}
