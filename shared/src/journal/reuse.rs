//! What a rerun takes from earlier runs: model responses, and the side effects of `http` steps.

use std::collections::HashMap;

use anyhow::Result;
use parking_lot::Mutex;

use super::side_effects::{RequestPlan, SideEffects};
use crate::{
    model::{Digest, JobId},
    store::{JobRow, JournalEntry, Outcome, Stores},
};

pub struct EarlierRun {
    /// Its position in the chain of reruns.
    index: usize,
    pub row: JobRow,
    pub entries: Vec<JournalEntry>,
}

#[derive(Default)]
pub struct ReusableEntries {
    by_request: Mutex<HashMap<Digest, Vec<JournalEntry>>>,
    /// `None` unless the job is a rerun.
    first_run: Option<JobId>,
    side_effects: Mutex<SideEffects>,
    format_1_runs: Mutex<Vec<EarlierRun>>,
}

impl ReusableEntries {
    /// Makes no request unless `row` is a rerun. `own_entries` is its journal.
    pub async fn load(stores: &Stores, row: &JobRow, own_entries: &[JournalEntry]) -> Result<Self> {
        let rows = stores.jobs.list_earlier_runs(row).await?;
        let Some(first_run) = rows.first().map(|first| first.job_id.clone()) else { return Ok(Self::default()) };
        let side_effects = Mutex::new(SideEffects::new(own_entries));
        let mut reusable = Self { first_run: Some(first_run), side_effects, ..Self::default() };
        for (index, earlier) in rows.into_iter().enumerate() {
            let entries = stores.journal.get_journal(&earlier.job_id).await?.into_entries()?;
            for entry in entries.iter().filter(|_| row.rerun_of.as_ref() == Some(&earlier.job_id)) {
                if let (Some(call), Outcome::Succeeded { .. }) = (&entry.call, &entry.outcome) {
                    reusable.by_request.get_mut().entry(call.request_sha256.clone()).or_default().push(entry.clone());
                }
            }
            let run = EarlierRun { index, row: earlier, entries };
            if run.entries.iter().any(|entry| entry.kind.is_none()) {
                reusable.format_1_runs.get_mut().push(run);
            } else {
                reusable.add_side_effects(&run);
            }
        }
        Ok(reusable)
    }

    /// Removes the runs that have format-1 entries. The caller identifies their requests, and adds their side effects.
    pub fn take_format_1_runs(&self) -> Vec<EarlierRun> {
        std::mem::take(&mut self.format_1_runs.lock())
    }

    pub fn add_side_effects(&self, run: &EarlierRun) {
        self.side_effects.lock().add_run(run.index, &run.row.job_id, &run.entries);
    }

    /// Returns `None` unless the job is a rerun.
    pub fn plan_http_request(&self, step: &str, input_sha256: &Digest) -> Option<RequestPlan> {
        self.first_run.as_ref().map(|first_run| self.side_effects.lock().plan_request(first_run, step, input_sha256))
    }

    /// Removes and returns one step's responses to this request, preferring the step with the same name. Each is
    /// returned once, so repeated samples of one prompt do not become copies of one response.
    pub fn take_responses(&self, step: &str, request_sha256: &Digest) -> Vec<JournalEntry> {
        let mut by_request = self.by_request.lock();
        let Some(entries) = by_request.get_mut(request_sha256) else { return Vec::new() };
        let source = entries.iter().find(|entry| entry.step == step).or(entries.first()).map(|it| it.step.clone());
        entries.extract_if(.., |entry| Some(&entry.step) == source.as_ref()).collect()
    }
}
