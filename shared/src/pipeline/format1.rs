//! Format 1 does not record which journal entries belong to `http` steps, or what they sent. A rerun needs both, so
//! they are derived by replaying the earlier run's pipeline.

use std::collections::{HashMap, HashSet};

use anyhow::Result;

use super::replay::replay_requests;
use crate::{
    config::{Action, Work},
    job_api::Job,
    journal::{EarlierRun, HaltReason},
    model::Digest,
    store::{StepKind, StoredText, Stores},
};

/// Adds the requests in earlier runs' format-1 entries to the side effects that `job` knows. Call it before any step.
pub async fn load_format_1_requests(job: &Job) {
    let journal = &job.0.journal;
    for mut run in journal.reusable.take_format_1_runs() {
        match Box::pin(identify_requests(&journal.stores, &mut run)).await {
            Ok(()) => journal.reusable.add_side_effects(&run),
            Err(error) => {
                journal.lease.halt(HaltReason::StoreFailed(error));
                return std::future::pending().await;
            }
        }
    }
}

async fn identify_requests(stores: &Stores, run: &mut EarlierRun) -> Result<()> {
    let definition = stores.config.get_definition(&run.row.definition_sha256).await?;
    let Work::Pipeline(pipeline) = &definition.work else { return Ok(()) };
    let http_steps = pipeline.steps.iter().filter(|step| matches!(step.action, Action::Http(_)));
    let http_steps = Vec::from_iter(http_steps);
    if http_steps.is_empty() {
        return Ok(());
    }
    let (payload, mut texts) = (stores.content.get_bytes(&run.row.payload_ref).await?, HashMap::new());
    for output in run.entries.iter().filter_map(|entry| entry.outcome.output()) {
        if let StoredText::Ref(key) = output {
            texts.insert(key.clone(), stores.content.get_output(output).await?);
        }
    }
    let get_output = |output| match output as &StoredText {
        StoredText::Text(text) => Some(text.as_str()),
        StoredText::Ref(key) => texts.get(key).map(String::as_str),
    };
    let no_prompts = HashSet::new();
    let mut hashes =
        replay_requests(&definition, &run.row, &payload, &run.entries, &get_output, &no_prompts, 0).await.http_sha256;
    for entry in run.entries.iter_mut().filter(|entry| entry.kind.is_none()) {
        if http_steps.iter().any(|step| step.has_journal_name(&entry.step)) {
            // A request that cannot be rendered again matches no other, so it counts as changed.
            let hash = hashes.entry(entry.step.clone()).or_insert_with(Digest::zero);
            (entry.kind, entry.input_sha256) = (Some(StepKind::Http), Some(hash.clone()));
        }
    }
    Ok(())
}
