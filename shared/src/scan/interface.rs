use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::model::{Code, Result};

/// How far a scan has progressed. It is encrypted wherever it is stored.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct ScanPosition<T> {
    /// The cursor of the next page.
    pub cursor: Option<String>,
    pub is_done: bool,
    pub totals: T,
}

impl<T> ScanPosition<T> {
    /// The position after a page. `next_cursor` is `None` after the last one.
    pub fn after_page(next_cursor: Option<String>, totals: T) -> Self {
        Self { is_done: next_cursor.is_none(), cursor: next_cursor, totals }
    }
}

pub struct ScanPage<T> {
    pub content: T,
    /// The cursor of the next page, if that page may be prefetched.
    pub next: Option<String>,
}

pub trait Scan: Sync {
    type Content: Send;
    type Totals: Serialize + DeserializeOwned + Default + Send + Sync;

    /// The code with which the job fails if the cursor returns to an earlier page.
    const STALLED_CODE: Code;

    /// Reads one page, or several if the scan is not paced.
    fn read_pages(&self, cursor: Option<&str>) -> impl Future<Output = Result<Vec<ScanPage<Self::Content>>>> + Send;

    /// Must be idempotent, because it can run again for the same page after a crash or on a stale worker.
    fn process_page(
        &self,
        page: ScanPage<Self::Content>,
        from: &ScanPosition<Self::Totals>,
    ) -> impl Future<Output = Result<ScanPosition<Self::Totals>>> + Send;
}
