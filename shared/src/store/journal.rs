//! The steps table: one journal entry per attempt, whose outcome is written once, and a scan's checkpoint.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{
    dynamodb::{DynamoDb, Item, Query, Table, UnreadableItem, decode_item, get_string, to_attribute},
    journal_entry::{AttemptState, CallRecord, JournalEntry},
    write::Write,
};
use crate::{model::JobId, signing::Ciphertext};

/// A format-1 build rejects an entry of this format, and releases the job to a newer build.
const ENTRY_FORMAT_VERSION: u32 = 2;
/// Sorts before every entry.
const CHECKPOINT_KEY: &str = "#checkpoint";

/// A job's stored entries. One corrupt entry does not hide the others.
#[derive(Debug, Default)]
pub struct JobJournal {
    /// Each step's entries are in attempt order.
    pub entries: Vec<JournalEntry>,
    pub unreadable: Vec<UnreadableEntry>,
}

#[derive(Debug)]
pub struct UnreadableEntry {
    pub error: UnreadableItem,
    /// Present if the attributes that the ledger needs are intact.
    pub call: Option<EntryCall>,
}

#[derive(Debug, Deserialize)]
pub struct EntryCall {
    pub step: String,
    pub token: String,
    pub call: CallRecord,
}

impl JobJournal {
    /// Fails if any entry is unreadable.
    pub fn into_entries(self) -> Result<Vec<JournalEntry>> {
        self.unreadable.into_iter().next().map_or(Ok(self.entries), |entry| Err(entry.error.into()))
    }
}

/// The progress of a paginated scan.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Checkpoint {
    #[serde(rename = "position")]
    pub page_count: u64,
    #[serde(rename = "mark")]
    pub state: Ciphertext,
}

fn build_step_key(job_id: &JobId, sort_key: impl Serialize) -> Item {
    Item::from([("job_id".into(), to_attribute(job_id)), ("sk".into(), to_attribute(sort_key))])
}

fn build_entry_key(job_id: &JobId, entry: &JournalEntry) -> Item {
    build_step_key(job_id, format!("a#{}#{:05}", entry.step, entry.number))
}

fn build_entry_put(job_id: &JobId, entry: &JournalEntry) -> Write {
    Write::put(Table::Steps, build_entry_key(job_id, entry), entry).set("v", ENTRY_FORMAT_VERSION)
}

pub struct JournalStore {
    pub(super) db: DynamoDb,
}

impl JournalStore {
    pub async fn get_journal(&self, job_id: &JobId) -> Result<JobJournal> {
        self.query_entries(job_id, "a").await
    }

    pub async fn list_step_entries(&self, job_id: &JobId, step: &str) -> Result<Vec<JournalEntry>> {
        let mut entries = self.query_entries(job_id, &format!("a#{step}")).await?.into_entries()?;
        // A step name may contain `#`, so the key range can include other steps.
        entries.retain(|entry| entry.step == step);
        Ok(entries)
    }

    async fn query_entries(&self, job_id: &JobId, prefix: &str) -> Result<JobJournal> {
        let query =
            Query::new(Table::Steps, "job_id", job_id).between("sk", format!("{prefix}#"), format!("{prefix}$"));
        let mut journal = JobJournal::default();
        for item in self.db.query_items(query, usize::MAX).await? {
            match decode_item(item.clone()) {
                Ok(entry) => journal.entries.push(entry),
                Err(error) => journal.unreadable.push(UnreadableEntry {
                    error: UnreadableItem(format!("journal entry `{}` of {job_id}: {error}", get_string(&item, "sk"))),
                    call: serde_dynamo::from_item(item).ok(),
                }),
            }
        }
        Ok(journal)
    }

    /// Returns the stored entry, which is another worker's if that worker wrote first.
    pub async fn insert_entry(&self, job_id: &JobId, entry: &JournalEntry) -> Result<JournalEntry> {
        self.db.write_or_get(build_entry_put(job_id, entry).when("attribute_not_exists(#job_id)")).await
    }

    /// Replaces an open entry. Returns the stored entry, as [`Self::insert_entry`] does.
    pub async fn settle_entry(&self, job_id: &JobId, entry: &JournalEntry) -> Result<JournalEntry> {
        let write = build_entry_put(job_id, entry).when("attribute_not_exists(#state) OR #state = :open");
        self.db.write_or_get(write.with(":open", AttemptState::Open)).await
    }

    /// Rewrites an entry with its diagnostic fields set. It does nothing if the stored attempt or state differs.
    pub async fn annotate_entry(&self, job_id: &JobId, entry: &JournalEntry) -> Result<()> {
        let write = build_entry_put(job_id, entry).when("#token = :token AND #state = :state");
        self.db.try_write(write.with(":token", &entry.token).with(":state", entry.outcome.state())).await.map(drop)
    }

    pub async fn get_checkpoint(&self, job_id: &JobId) -> Result<Option<Checkpoint>> {
        self.db.get_record(Table::Steps, build_step_key(job_id, CHECKPOINT_KEY)).await
    }

    /// Does nothing if the stored checkpoint covers as many pages, so a stale worker cannot move it back.
    pub async fn advance_checkpoint(&self, job_id: &JobId, checkpoint: &Checkpoint) -> Result<()> {
        let write = Write::put(Table::Steps, build_step_key(job_id, CHECKPOINT_KEY), checkpoint);
        let write = write.when("attribute_not_exists(#position) OR #position < :new");
        self.db.try_write(write.with(":new", checkpoint.page_count)).await.map(drop)
    }
}
