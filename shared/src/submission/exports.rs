//! The requests for exports and backfills, and access to an export's parts. The export function runs them.

use std::collections::HashSet;

use anyhow::Context;
use bytes::Bytes;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{NewJob, submitter::RELOAD_AFTER_MISS};
use crate::{
    config::{Catalog, Definition, Source, Work},
    model::{Code, Digest, JobId, Queue, Rejection, RequestError, TenantId, Time, limits, parse_body},
    signing::Envelope,
    store::{ExportRecord, JobRow, Stores},
};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Format {
    Csv,
    Ndjson,
}

/// Which parts of a CSV export start with the header.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Header {
    #[default]
    First,
    Every,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ExportRequest {
    pub source: String,
    pub format: Format,
    /// Some of the source's columns. They keep the source's order.
    pub columns: Option<Vec<String>>,
    pub since: Option<Time>,
    pub until: Option<Time>,
    /// Rows in a part, 1,000 by default.
    #[schemars(range(min = 1, max = 100_000))]
    pub batch: Option<u32>,
    /// Pages a second.
    #[schemars(range(min = 0.001))]
    pub rate: Option<f64>,
    pub header: Option<Header>,
    /// In the operator API only. A tenant's key decides whose rows it gets.
    pub tenant: Option<TenantId>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct BackfillRequest {
    pub name: String,
    /// Without it, the backfill crosses tenants.
    pub tenant: Option<TenantId>,
    #[schemars(range(min = 1, max = 100_000))]
    pub batch: Option<u32>,
    /// Pages a second, 5 by default.
    #[schemars(range(min = 0.001))]
    pub rate: Option<f64>,
    /// Runs it even if it has been applied.
    #[serde(default)]
    pub force: bool,
}

/// The result of an export.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Manifest {
    pub export: String,
    pub run_id: JobId,
    pub prefix: String,
    pub format: Format,
    pub header: Header,
    pub columns: Vec<String>,
    pub parts: u32,
    pub rows: u64,
    pub bytes: u64,
    pub completed_at: Time,
    /// Of all the parts, joined in order.
    pub sha256: Digest,
}

pub fn build_part_key(prefix: &str, format: Format, number: u32) -> String {
    format!("{prefix}part-{number:05}.{}", if format == Format::Csv { "csv" } else { "ndjson" })
}

fn validate_pacing(batch: Option<u32>, rate: Option<f64>) -> Result<(), RequestError> {
    if batch.is_some_and(|batch| !(1..=limits::EXPORT_BATCH_ROWS).contains(&batch)) {
        Err(Rejection::structure("/batch", format!("expected 1 to {}", limits::EXPORT_BATCH_ROWS)).into())
    } else if rate.is_some_and(|rate| rate < 0.001) {
        Err(Rejection::structure("/rate", "expected at least 0.001 pages a second").into())
    } else {
        Ok(())
    }
}

impl ExportRequest {
    /// Validates the request for `owner`. Returns the source, and the tenant whose rows are exported.
    pub fn resolve_source(
        &self,
        catalog: &Catalog,
        owner: &TenantId,
    ) -> Result<(Source, Option<TenantId>), RequestError> {
        let reject = |pointer: &str, detail: &str| Err(Rejection::structure(pointer, detail).into());
        let get_readable_source =
            |name: &str| catalog.source(name).filter(|source| owner.is_operator() || !source.is_operator_only());
        let Some(source) = get_readable_source(&self.source) else {
            let accepted = Some(
                catalog.source_names().filter(|name| get_readable_source(name).is_some()).map(str::to_owned).collect(),
            );
            return Err(Rejection { accepted, ..Rejection::structure("/source", "there is no such source") }.into());
        };
        let tenant = match (owner.is_operator(), &self.tenant, source.scoped) {
            (false, Some(_), _) => return reject("/tenant", "unknown field; the key decides whose rows are exported"),
            (false, None, _) => Some(owner.clone()),
            (true, None, true) => return reject("/tenant", "`tenant` is required: an export reads one tenant's rows"),
            (true, Some(_), false) => return reject("/tenant", "this source has no tenant"),
            (true, tenant, _) => tenant.clone(),
        };
        let mut seen = HashSet::new();
        for (index, column) in self.columns.iter().flatten().enumerate() {
            if !source.columns.contains(column) || !seen.insert(column) {
                let rejection =
                    Rejection::structure(format!("/columns/{index}"), "expected one of the source's columns, once");
                return Err(Rejection { accepted: Some(source.columns), ..rejection }.into());
            }
        }
        match (self.since, self.until) {
            _ if self.columns.is_some() && seen.is_empty() => reject("/columns", "expected at least one column"),
            (Some(since), Some(until)) if since > until => reject("/until", "expected a time after `since`"),
            (Some(_), _) if !source.has_time() => reject("/since", "this source has no time to filter by"),
            (_, Some(_)) if !source.has_time() => reject("/until", "this source has no time to filter by"),
            _ => validate_pacing(self.batch, self.rate).map(|()| (source, tenant)),
        }
    }
}

pub async fn validate_export(
    stores: &Stores,
    job_id: JobId,
    owner: TenantId,
    body: Bytes,
) -> Result<NewJob, RequestError> {
    let request: ExportRequest = parse_body(&body)?;
    request.resolve_source(&*stores.config.get_catalog_within(RELOAD_AFTER_MISS).await?, &owner)?;
    Ok(NewJob::builtin(&Definition::builtin(Work::Export), job_id, owner, body))
}

pub fn validate_backfill(job_id: JobId, body: Bytes) -> Result<NewJob, RequestError> {
    let request: BackfillRequest = parse_body(&body)?;
    validate_pacing(request.batch, request.rate)?;
    Ok(NewJob::builtin(&Definition::builtin(Work::Backfill), job_id, TenantId::operator(), body))
}

/// Returns a short-lived URL of one part. Only the parts in a completed job's manifest are accessible.
pub async fn presign_part_url(stores: &Stores, row: &JobRow, number: u32) -> Result<String, RequestError> {
    let is_export = row.queue == Queue::Exports && row.job_type == Definition::builtin(Work::Export).name;
    let envelope_ref = row.progress.envelope_ref.as_ref().filter(|_| is_export);
    let envelope =
        stores.content.get_bytes(envelope_ref.ok_or_else(|| Rejection::not_found("completed export"))?).await?;
    let parse_manifest = || {
        anyhow::Ok(serde_json::from_str(
            serde_json::from_slice::<Envelope>(&envelope)?.decode_unverified_claims()?.result.get(),
        )?)
    };
    let manifest: Manifest = parse_manifest().context("reading a manifest")?;
    if number >= manifest.parts {
        return Err(Rejection::not_found("part").into());
    }
    let retention = stores.config.get_catalog().await?.retention.export_parts;
    let record = ExportRecord { job_id: row.job_id.clone(), prefix: manifest.prefix, created_at: row.created_at };
    if retention.is_some_and(|retention| manifest.completed_at + retention.0 <= stores.clock.now())
        || !stores.scans.has_export(&record).await?
    {
        return Err(
            Rejection::new(Code::ExportExpired, "this export has expired, and its parts are no longer kept").into()
        );
    }
    Ok(stores.content.presign_download_url(&build_part_key(&record.prefix, manifest.format, number)).await?)
}
