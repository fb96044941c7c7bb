//! Exports: page n is stored as part n, and the manifest is written last.

use anyhow::Context;
use bytes::Bytes;
use jobspine::{
    Error, Job, OrFatal, PageRequest, Registry, Result,
    config::{Source, SourceKind},
    model::{Code, Digest, TenantId, limits},
    scan::{Scan, ScanPage, ScanPosition},
    signing::Ciphertext,
    store::{ExportRecord, Stores},
    submission::exports::{ExportRequest, Header, Manifest, build_part_key},
};
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256, digest::common::hazmat::SerializableState};

use crate::{
    encode::Encoder,
    pages::{EncodedRows, PageBuffer},
    sources,
};

/// After this many reads a partial page is closed, so that the scan of a sparse source can checkpoint and yield.
const MAX_READS_PER_PAGE: usize = 64;
/// Queries are sequential, because each needs the previous cursor. DynamoDB's 1 MB response limit bounds the memory.
const PAGES_PER_TABLE_READ: usize = 4;
/// S3 allows 2 KB of metadata per object.
const MAX_CHECKPOINT_BYTES: usize = 2000;

/// Fixed by the job's first step, so that applying a configuration cannot change a running export.
#[derive(Serialize, Deserialize)]
struct Plan {
    source: Source,
    tenant: Option<TenantId>,
    columns: Vec<String>,
    prefix: String,
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Totals {
    parts: u32,
    rows: u64,
    bytes: u64,
    /// The SHA-256 state after the parts written so far, in hex.
    #[serde(rename = "hashed")]
    hash_state: Option<String>,
}

impl Totals {
    fn restore_hasher(&self) -> anyhow::Result<Sha256> {
        let Some(state) = &self.hash_state else { return Ok(Sha256::new()) };
        Ok(Sha256::deserialize(hex::decode(state)?.as_slice().try_into()?)?)
    }
}

struct ExportScan<'a> {
    job: &'a Job,
    stores: &'a Stores,
    registry: &'a Registry,
    request: &'a ExportRequest,
    plan: &'a Plan,
}

pub async fn run_export(job: &Job, stores: &Stores, registry: &Registry, request: ExportRequest) -> Result<Manifest> {
    let create_plan = || async {
        let catalog = stores.config.get_catalog_within(std::time::Duration::ZERO).await?;
        let (source, tenant) = request.resolve_source(&catalog, job.tenant()).or_fatal()?;
        let is_selected = |column: &&String| request.columns.as_ref().is_none_or(|selected| selected.contains(column));
        let columns = source.columns.iter().filter(is_selected).cloned().collect();
        let prefix = stores.content.build_export_prefix(tenant.as_ref().unwrap_or(job.tenant()), job.id());
        stores
            .scans
            .record_export(&ExportRecord {
                job_id: job.id().clone(),
                prefix: prefix.clone(),
                created_at: job.row().created_at,
            })
            .await?;
        Ok(Plan { source, tenant, columns, prefix })
    };
    let plan: Plan = job.step_within("plan", std::time::Duration::from_secs(30), create_plan).await?;
    let totals =
        job.run_scan(&ExportScan { job, stores, registry, request: &request, plan: &plan }, request.rate).await?;
    let manifest = Manifest {
        export: request.source,
        run_id: job.id().clone(),
        prefix: plan.prefix,
        format: request.format,
        header: request.header.unwrap_or_default(),
        columns: plan.columns,
        parts: totals.parts,
        rows: totals.rows,
        bytes: totals.bytes,
        completed_at: stores.clock.now(),
        sha256: Digest::finish(totals.restore_hasher()?),
    };
    let key = format!("{}manifest.json", manifest.prefix);
    if stores.content.put_if_absent(&key, serde_json::to_vec(&manifest)?.into(), None).await? {
        Ok(manifest)
    } else {
        Ok(serde_json::from_slice(&stores.content.get_bytes(&key).await?)?)
    }
}

impl ExportScan<'_> {
    fn check_part_size(&self, bytes: usize) -> Result<()> {
        let limit = self.plan.source.max_part_bytes;
        if bytes <= limit {
            return Ok(());
        }
        let message = format!("a page is over {limit} bytes; export again with a `batch` below {}", self.page_size());
        Err(Error::public(Code::ExportPartTooLarge, message))
    }

    fn page_size(&self) -> usize {
        self.request.batch.unwrap_or(1000) as usize
    }
}

impl Scan for ExportScan<'_> {
    type Content = EncodedRows;
    type Totals = Totals;

    const STALLED_CODE: Code = Code::JobStepFailed;

    async fn read_pages(&self, cursor: Option<&str>) -> Result<Vec<ScanPage<EncodedRows>>> {
        let encoder = Encoder::new(self.request.format, &self.plan.columns);
        let mut pages = PageBuffer { page_size: self.page_size(), encoder, closed_pages: Vec::new() };
        let is_table = matches!(self.plan.source.kind, SourceKind::Table { .. });
        let may_read_ahead = is_table && cursor.is_some() && self.request.rate.is_none();
        let mut cursor = cursor.map(str::to_owned);
        for read_index in 0..MAX_READS_PER_PAGE {
            let request = PageRequest {
                tenant: self.plan.tenant.clone(),
                cursor: cursor.clone(),
                limit: if may_read_ahead && read_index == 0 {
                    PAGES_PER_TABLE_READ * pages.page_size
                } else {
                    pages.remaining_rows()
                },
                since: self.request.since,
                until: self.request.until,
                store: self.job.store().clone(),
            };
            let next = sources::read_source(self.stores, &self.plan.source, self.registry, request, &mut pages).await?;
            if next.is_some() && next == cursor {
                return Err(Error::fatal("the source returned the cursor that it was given"));
            }
            cursor = next;
            self.check_part_size(pages.encoder.bytes.len())?;
            if cursor.is_none() || pages.remaining_rows() == 0 {
                break;
            }
        }
        pages.close_page(cursor);
        Ok(pages.closed_pages)
    }

    async fn process_page(
        &self,
        ScanPage { content: page, next }: ScanPage<EncodedRows>,
        from: &ScanPosition<Totals>,
    ) -> Result<ScanPosition<Totals>> {
        let (stores, previous) = (self.stores, &from.totals);
        // An empty page produces no part, except that an empty export has one part for its header.
        if page.rows == 0 && (previous.parts > 0 || next.is_some()) {
            return Ok(ScanPosition::after_page(next, previous.clone()));
        }
        if previous.parts >= limits::EXPORT_PARTS {
            return Err(Error::public(Code::ExportTooManyParts, Code::ExportTooManyParts.fix()));
        }
        let has_header = previous.parts == 0 || self.request.header == Some(Header::Every);
        let part = match has_header {
            true => Bytes::from([Encoder::header(self.request.format, &self.plan.columns), page.bytes].concat()),
            false => Bytes::from(page.bytes),
        };
        self.check_part_size(part.len())?;
        let totals = Totals {
            parts: previous.parts + 1,
            rows: previous.rows + page.rows as u64,
            bytes: previous.bytes + part.len() as u64,
            hash_state: Some(hex::encode(previous.restore_hasher()?.chain_update(&part).serialize())),
        };
        let (checkpoint, data_key) = (ScanPosition::after_page(next, totals), stores.secrets.get_data_key().await?);
        let key = build_part_key(&self.plan.prefix, self.request.format, previous.parts);
        let encrypted_checkpoint = data_key.encrypt(&key, &checkpoint).0;
        if encrypted_checkpoint.len() > MAX_CHECKPOINT_BYTES {
            return Err(Error::fatal("the source's cursor is too long; keep it under 1,000 bytes"));
        }
        if stores.content.put_if_absent(&key, part, Some(&encrypted_checkpoint)).await? {
            return Ok(checkpoint);
        }
        // The existing part may have been read from an earlier state of the source, so use its checkpoint.
        let stored_checkpoint = stores
            .content
            .get_object(&key)
            .await?
            .and_then(|object| object.metadata)
            .context("a stored part has no checkpoint in its metadata")?;
        Ok(data_key.decrypt(&key, &Ciphertext(stored_checkpoint))?)
    }
}
