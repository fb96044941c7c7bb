//! The `cognitive_cost` table, which is insert-only.

use anyhow::Result;

use super::{
    dynamodb::{DynamoDb, Query, Table},
    job_row::{JobRow, build_job_key, build_started_partition},
    write::Write,
};
use crate::model::{CostRow, JobId};

fn build_insert(row: &CostRow) -> Write {
    Write::insert(Table::Ledger, build_job_key(&row.job_id), row)
}

pub struct LedgerStore {
    pub(super) db: DynamoDb,
}

impl LedgerStore {
    pub async fn list_cost_rows(&self, job_id: &JobId, from_seq: u32) -> Result<Vec<CostRow>> {
        self.db.query_records(Query::new(Table::Ledger, "job_id", job_id).between("seq", from_seq, u32::MAX)).await
    }

    /// Returns false if a row with this `seq` exists.
    pub async fn append_cost_row(&self, row: &CostRow) -> Result<bool> {
        self.db.try_write(build_insert(row)).await
    }

    /// Appends a row for a worker that has lost its lease. The job may have left the `due` index, so the same
    /// transaction makes it due again, which adds the row to the usage totals.
    pub async fn append_late_cost_row(&self, job: &JobRow, row: &CostRow) -> Result<bool> {
        let make_due = Write::update(Table::Jobs, build_job_key(&job.job_id))
            .add("late_rows", 1)
            .set_if_absent("due_shard", build_started_partition(job.queue, job.shard()))
            .set_if_absent("due_key", self.db.clock.now());
        Ok(self.db.run_transaction(vec![build_insert(row), make_due]).await?.is_none())
    }
}
