//! The runs of one submission form a doubly linked list of job rows. A run is appended only after the previous one has
//! ended, so each run can rely on the units and side effects of all earlier ones.

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::{
    dynamodb::{Item, Table, build_key},
    job_indexes::JobIndex,
    job_row::{JobRow, build_job_key},
    jobs::JobStore,
    range::Range,
    write::Write,
};
use crate::model::{JobId, Time};

/// The progress of the migration that links format-1 reruns, which have only `rerun_of`.
#[derive(Serialize, Deserialize)]
struct LinkMigration {
    /// Every rerun since this time was created with its links.
    until: Time,
    after: Option<String>,
    is_done: bool,
}

fn build_migration_key() -> Item {
    build_key("migration", "rerun-links")
}

fn build_supersede_write(previous: &JobId, next: &JobId) -> Write {
    let write = Write::update(Table::Jobs, build_job_key(previous)).set("superseded_by", next);
    write.when("attribute_exists(#job_id) AND attribute_not_exists(#superseded_by)")
}

impl JobStore {
    async fn get_linked_job(&self, job_id: &JobId) -> Result<JobRow> {
        self.get_job(job_id).await?.with_context(|| format!("{job_id} is missing from its chain of reruns"))
    }

    /// Returns the runs before `row`, oldest first. It makes no request unless `row` is a rerun.
    pub async fn list_earlier_runs(&self, row: &JobRow) -> Result<Vec<JobRow>> {
        let mut runs = Vec::<JobRow>::new();
        while let Some(job_id) = runs.last().unwrap_or(row).get_previous_run() {
            runs.push(self.get_linked_job(job_id).await?);
        }
        runs.reverse();
        Ok(runs)
    }

    /// Follows `superseded_by` from `job_id` to the latest run, or to `stop_at` if that is in the chain.
    pub async fn find_latest_run(&self, job_id: &JobId, stop_at: &JobId) -> Result<JobRow> {
        let mut row = self.get_linked_job(job_id).await?;
        while let Some(next) = row.progress.superseded_by.as_ref().filter(|_| row.job_id != *stop_at) {
            row = self.get_linked_job(next).await?;
        }
        Ok(row)
    }

    /// Atomically inserts a rerun and supersedes its previous run. Returns false if either was already done.
    pub async fn insert_rerun(&self, row: &JobRow) -> Result<bool> {
        let previous = row.get_previous_run().context("the job is not a rerun")?;
        let insert = Write::insert(Table::Jobs, row.build_insert_keys(), row);
        Ok(self.db.run_transaction(vec![insert, build_supersede_write(previous, &row.job_id)]).await?.is_none())
    }

    /// Records that only jobs created before now can be unlinked reruns. Later calls change nothing.
    pub async fn start_link_migration(&self) -> Result<()> {
        self.load_link_migration().await.map(drop)
    }

    async fn load_link_migration(&self) -> Result<LinkMigration> {
        if let Some(migration) = self.db.get_record(Table::Control, build_migration_key()).await? {
            return Ok(migration);
        }
        let migration = LinkMigration { until: self.db.clock.now(), after: None, is_done: false };
        self.db.write_or_get(Write::insert(Table::Control, build_migration_key(), &migration)).await
    }

    /// Links format-1 reruns, oldest first, until `deadline`. Returns whether all of them are linked.
    pub async fn link_format_1_reruns(&self, deadline: Time) -> Result<bool> {
        let mut migration = self.load_link_migration().await?;
        while !migration.is_done && self.db.clock.now() < deadline {
            let (until, after) = (Some(migration.until), migration.after.take());
            let range = Range { since: None, until, after, oldest_first: true, limit: 1000 };
            let page = self.list_jobs(JobIndex::All, &range).await?;
            for row in &page.items {
                self.link_rerun(row).await?;
            }
            (migration.is_done, migration.after) = (page.next.is_none(), page.next);
            self.db.try_write(Write::put(Table::Control, build_migration_key(), &migration)).await?;
        }
        Ok(migration.is_done)
    }

    async fn link_rerun(&self, row: &JobRow) -> Result<()> {
        let Some(original) = &row.rerun_of else { return Ok(()) };
        loop {
            let latest = self.find_latest_run(original, &row.job_id).await?;
            if latest.job_id == row.job_id {
                return Ok(());
            }
            let link_back = Write::update(Table::Jobs, build_job_key(&row.job_id))
                .set("previous_run", &latest.job_id)
                .set("first_run", latest.get_first_run());
            self.db.run_transaction(vec![build_supersede_write(&latest.job_id, &row.job_id), link_back]).await?;
        }
    }
}
