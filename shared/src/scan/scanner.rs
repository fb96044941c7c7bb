use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Scan, ScanPage, ScanPosition};
use crate::{
    journal::{Interrupt, Journal, Suspension},
    model::{Digest, Error, Result, Time},
    store::Checkpoint,
};

/// After this long a scan yields its job slot, so a few long scans cannot hold every slot.
const TIME_SLICE: Duration = Duration::from_secs(120);
const YIELD_DELAY: Duration = Duration::from_secs(2);
/// The limit on reading and processing one page.
const PAGE_TIMEOUT: Duration = Duration::from_secs(120);

/// The content of a checkpoint.
#[derive(Default, Serialize, Deserialize)]
struct ScanState<T> {
    #[serde(rename = "mark")]
    position: ScanPosition<T>,
    next_page_at: Option<Time>,
    /// The hash of the cursor at the last power-of-two page count, which detects a cycle of any length (Brent's
    /// algorithm).
    anchor: Option<Digest>,
}

/// Runs a scan during one lease. The job counts as active while it exists.
pub struct Scanner<'a, S: Scan> {
    journal: &'a Journal,
    scan: &'a S,
    page_interval: Option<Duration>,
    time_slice_ends_at: Time,
    is_checkpoint_loaded: bool,
    state: ScanState<S::Totals>,
    page_count: u64,
    /// The number of pages that the stored checkpoint covers: `page_count`, or one less.
    saved_page_count: u64,
    prefetched: Option<Result<Vec<ScanPage<S::Content>>>>,
}

impl<'a, S: Scan> Scanner<'a, S> {
    pub fn new(journal: &'a Journal, scan: &'a S, pages_per_second: Option<f64>) -> Self {
        journal.activity.add_step();
        Self {
            journal,
            scan,
            page_interval: pages_per_second
                .map(|rate| Duration::try_from_secs_f64(1.0 / rate).unwrap_or(Duration::MAX)),
            time_slice_ends_at: journal.now() + TIME_SLICE,
            is_checkpoint_loaded: false,
            state: ScanState::default(),
            page_count: 0,
            saved_page_count: 0,
            prefetched: None,
        }
    }

    /// Processes pages until the scan ends, and returns its totals. After a suspension, call it again to resume.
    pub async fn advance(&mut self) -> Result<S::Totals, Interrupt> {
        let journal = self.journal;
        if !self.is_checkpoint_loaded {
            self.load_checkpoint().await?;
        }
        while !self.state.position.is_done {
            let now = journal.now();
            if let Some(wake_at) = self.state.next_page_at.filter(|next_page_at| *next_page_at > now) {
                return Err(Suspension::Sleep { wake_at }.into());
            } else if now > self.time_slice_ends_at {
                self.save_checkpoint().await?;
                return Err(Suspension::Yield { wake_at: now + YIELD_DELAY }.into());
            }
            journal.lease.ensure_lease_held().await?;
            let result = journal.stores.clock.timeout(PAGE_TIMEOUT, self.process_next_pages()).await;
            let result = result.unwrap_or_else(|| Err(Error::retry("the page timed out after 2m").into()));
            // An error or a pacing delay may end this lease.
            if result.is_err() || self.page_interval.is_some() {
                self.save_checkpoint().await?;
            }
            result.map_err(|interrupt| interrupt.in_step(&format!("page {}", self.page_count)))?;
        }
        self.save_checkpoint().await?;
        Ok(std::mem::take(&mut self.state.position.totals))
    }

    async fn process_next_pages(&mut self) -> Result<(), Interrupt> {
        let (scan, next_page_at) = (self.scan, self.page_interval.map(|interval| self.journal.now() + interval));
        let pages = match self.prefetched.take() {
            Some(pages) => pages,
            None => scan.read_pages(self.state.position.cursor.as_deref()).await,
        }?;
        let next_cursor = pages.last().and_then(|page| page.next.clone());
        let prefetch = async { Some(scan.read_pages(Some(next_cursor.as_deref()?)).await) };
        let (processed, prefetched) = futures::join!(self.process_pages(pages, next_page_at), prefetch);
        self.prefetched = prefetched.filter(|_| self.state.position.cursor == next_cursor);
        processed
    }

    async fn process_pages(
        &mut self,
        pages: Vec<ScanPage<S::Content>>,
        next_page_at: Option<Time>,
    ) -> Result<(), Interrupt> {
        for page in pages {
            let next_cursor = page.next.clone();
            // The previous page's checkpoint is written concurrently, which halves the sequential round trips.
            let (saved, position) =
                futures::join!(self.write_checkpoint(), self.scan.process_page(page, &self.state.position));
            saved?;
            self.saved_page_count = self.page_count;
            self.record_page(position?, next_page_at)?;
            // If another worker's part was adopted, the remaining pages start at the wrong cursor.
            if self.state.position.cursor != next_cursor {
                break;
            }
        }
        Ok(())
    }

    fn record_page(&mut self, position: ScanPosition<S::Totals>, next_page_at: Option<Time>) -> Result<()> {
        let cursor_hash = position.cursor.as_ref().map(Digest::of);
        if !position.is_done && (position.cursor == self.state.position.cursor || cursor_hash == self.state.anchor) {
            return Err(Error::public(S::STALLED_CODE, "the cursor returned to a page that was already processed"));
        }
        self.page_count += 1;
        let anchor = if self.page_count.is_power_of_two() { cursor_hash } else { self.state.anchor.take() };
        self.state = ScanState { position, next_page_at, anchor };
        Ok(())
    }

    async fn load_checkpoint(&mut self) -> Result<(), Interrupt> {
        let (stores, job_id) = (&self.journal.stores, &self.journal.row.job_id);
        let key = stores.secrets.get_data_key().await?;
        if let Some(Checkpoint { page_count, state }) = stores.journal.get_checkpoint(job_id).await? {
            self.state = key.decrypt(job_id.as_str(), &state).map_err(Error::from)?;
            (self.page_count, self.saved_page_count) = (page_count, page_count);
        }
        self.is_checkpoint_loaded = true;
        Ok(())
    }

    async fn save_checkpoint(&mut self) -> anyhow::Result<()> {
        self.write_checkpoint().await?;
        self.saved_page_count = self.page_count;
        Ok(())
    }

    fn write_checkpoint(&self) -> impl Future<Output = anyhow::Result<()>> + Send {
        let (stores, job_id, state) = (&self.journal.stores, &self.journal.row.job_id, &self.state);
        let unsaved_page_count = Some(self.page_count).filter(|count| *count > self.saved_page_count);
        async move {
            let Some(page_count) = unsaved_page_count else { return Ok(()) };
            let state = stores.secrets.get_data_key().await?.encrypt(job_id.as_str(), state);
            stores.journal.advance_checkpoint(job_id, &Checkpoint { page_count, state }).await
        }
    }
}

impl<S: Scan> Drop for Scanner<'_, S> {
    fn drop(&mut self) {
        self.journal.activity.remove_step();
    }
}
