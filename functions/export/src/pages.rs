//! Buffers the pages that one read of a source produces.

use std::mem::take;

use jobspine::scan::ScanPage;

use crate::encode::Encoder;

pub struct EncodedRows {
    pub bytes: Vec<u8>,
    pub rows: usize,
}

pub struct PageBuffer<'a> {
    pub page_size: usize,
    /// Encodes the current page.
    pub encoder: Encoder<'a>,
    pub closed_pages: Vec<ScanPage<EncodedRows>>,
}

impl PageBuffer<'_> {
    /// Returns the number of rows that can still be added to the current page.
    pub fn remaining_rows(&self) -> usize {
        self.page_size.saturating_sub(self.encoder.rows)
    }

    /// Closes the current page, and starts a new one at the cursor `next`.
    pub fn close_page(&mut self, next: Option<String>) {
        let content = EncodedRows { bytes: take(&mut self.encoder.bytes), rows: take(&mut self.encoder.rows) };
        self.closed_pages.push(ScanPage { content, next });
    }
}
