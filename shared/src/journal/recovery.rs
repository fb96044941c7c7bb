//! Reads what earlier leases stored, and settles the calls that they left open.

use anyhow::Result;

use crate::{
    billing::{LeaseState, Ledger},
    store::{JobRow, JournalEntry, Outcome, Stores, UnreadableItem},
};

/// Loads `ledger`, and gives every readable call a cost row. The inner error means that the job cannot be replayed,
/// although it can still be failed.
pub async fn recover_journal(
    stores: &Stores,
    row: &JobRow,
    ledger: &Ledger,
) -> Result<Result<Vec<JournalEntry>, UnreadableItem>> {
    if row.progress.epoch == 1 {
        return Ok(Ok(Vec::new()));
    }
    let (journal, loaded) = futures::join!(stores.journal.get_journal(&row.job_id), ledger.load_new_rows(stores, row));
    if let Err(error) = loaded {
        return error.downcast().map(Err);
    }
    let (journal, mut entries) = (journal?, Vec::new());
    for entry in journal.entries {
        entries.push(settle_inherited_entry(stores, row, ledger, entry).await?);
    }
    for entry in journal.unreadable.iter().filter_map(|entry| entry.call.as_ref()) {
        ledger.record_call(stores, row, &entry.step, &entry.token, &entry.call, LeaseState::Held).await?;
    }
    Ok(journal.unreadable.into_iter().next().map_or(Ok(entries), |entry| Err(entry.error)))
}

/// Abandons another worker's pending intent, and ensures that the entry's call has a cost row.
pub(super) async fn settle_inherited_entry(
    stores: &Stores,
    row: &JobRow,
    ledger: &Ledger,
    mut entry: JournalEntry,
) -> Result<JournalEntry> {
    if entry.outcome == Outcome::Pending {
        let outcome = Outcome::Abandoned { error: "the worker's lease ended before it stored the response".to_owned() };
        let abandoned = JournalEntry { outcome, ended_at: Some(stores.clock.now()), ..entry };
        entry = stores.journal.settle_entry(&row.job_id, &abandoned).await?;
    }
    if let Some(call) = &entry.call {
        ledger.record_call(stores, row, &entry.step, &entry.token, call, LeaseState::Held).await?;
    }
    Ok(entry)
}
