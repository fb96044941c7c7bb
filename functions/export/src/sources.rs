//! Reads each kind of source directly into the page's encoder.

use std::collections::BTreeSet;

use anyhow::Context;
use futures::future::try_join_all;
use jobspine::{
    Error, PageRequest, Registry, Result,
    config::{BuiltinSource, Source, SourceKind},
    model::{JobId, TenantId, Time},
    store::{JobIndex, Page, Range, Stores, TableKey, TableRead},
};
use serde::Serialize;
use serde_json::Value;

use crate::{
    encode::{Cell, Encoder, invalid_row},
    pages::PageBuffer,
    table,
};

/// Adds at most `request.limit` rows, possibly none. Returns the next cursor, or `None` at the end of the source. The
/// limit may exceed the current page's remaining rows only for a table that is read from a cursor.
pub async fn read_source(
    stores: &Stores,
    source: &Source,
    registry: &Registry,
    request: PageRequest,
    pages: &mut PageBuffer<'_>,
) -> Result<Option<String>> {
    if source.scoped && request.tenant.is_none() {
        return Err(Error::fatal("this source is scoped by tenant, and no tenant was given"));
    }
    match &source.kind {
        SourceKind::Handler(name) => {
            let rows = registry.find_source(name)?(request).await?;
            rows.records.iter().try_for_each(|record| pages.encoder.record(record, &source.columns))?;
            Ok(rows.next)
        }
        SourceKind::Table { table, index, tenant_key, time_key } => {
            let time_key = time_key.as_deref().filter(|_| request.since.or(request.until).is_some());
            let read_ahead_cursor = request.cursor.as_deref().filter(|_| request.limit > pages.remaining_rows());
            let (key, columns) = (read_ahead_cursor.map(TableKey::from_cursor).transpose()?, pages.encoder.columns());
            let names = columns.iter().chain(key.iter().flat_map(|key| &key.0)).map(String::as_str).chain(time_key);
            let attributes = Vec::from_iter(names.collect::<BTreeSet<_>>());
            if let (Some(index), None) = (index, &request.cursor)
                && let Some(projected) = stores.user_tables.get_projected_attributes(table, index).await?
                && let Some(column) = attributes.iter().find(|name| !projected.iter().any(|it| it == *name))
            {
                return Err(invalid_row(column, "is not projected into the source's index"));
            }
            let partition = tenant_key.as_deref().zip(request.tenant.as_ref().map(TenantId::as_str));
            let (index, cursor, limit) = (index.as_deref(), request.cursor.as_deref(), request.limit);
            let (items, next) =
                stores.user_tables.read_page(TableRead { table, index, partition, attributes, cursor, limit }).await?;
            for (item_index, item) in items.iter().enumerate() {
                if let Some(key) = time_key {
                    let time = item
                        .get(key)
                        .and_then(table::parse_time)
                        .ok_or_else(|| invalid_row(key, "is not a time in some row"))?;
                    if !is_in_time_range(&request, time) {
                        continue;
                    }
                }
                if let Some(key) = key.as_ref().filter(|_| pages.remaining_rows() == 0) {
                    pages.close_page(Some(key.build_cursor_after(&items[item_index - 1])?));
                }
                pages.encoder.write_row(columns.iter().map(|column| table::convert_to_cell(item.get(column))));
            }
            Ok(next)
        }
        SourceKind::Builtin(builtin) => read_builtin(stores, *builtin, &request, &mut pages.encoder).await,
    }
}

fn is_in_time_range(request: &PageRequest, time: Time) -> bool {
    request.since.is_none_or(|since| since <= time) && request.until.is_none_or(|until| time < until)
}

async fn read_builtin(
    stores: &Stores,
    source: BuiltinSource,
    request: &PageRequest,
    page: &mut Encoder<'_>,
) -> Result<Option<String>> {
    let tenant = request.tenant.as_ref().context("no tenant");
    let (since, until, after) = (request.since, request.until, request.cursor.clone());
    let range = Range { since, until, after, oldest_first: true, limit: request.limit.min(1000) };
    match source {
        BuiltinSource::Jobs => {
            let Page { items, next } = stores.jobs.list_jobs(JobIndex::Tenant(tenant?), &range).await?;
            for row in &items {
                let record: Value = serde_json::to_value(row)?;
                page.write_row(page.columns().iter().map(|column| match (column.as_str(), row.progress.units) {
                    ("units", Some(units)) => Cell::Number(units.to_string().into()),
                    _ => Cell::from_json(&record[column]).unwrap_or(Cell::Null),
                }));
            }
            Ok(next)
        }
        BuiltinSource::AuditLog => write_records(page, stores.audit_log.list_records(&range).await?),
        BuiltinSource::WebhookAttempts => {
            write_records(page, stores.attempt_log.list_for_tenant(tenant?, &range).await?)
        }
        BuiltinSource::Rejects => {
            let (tenant, mut rejects) = (tenant?, stores.rejects.list_rejects(&range).await?);
            rejects.items.retain(|reject| reject.tenant.as_ref() == Some(tenant));
            write_records(page, rejects)
        }
        BuiltinSource::Ledger => read_ledger(stores, request, tenant?, page).await,
    }
}

/// Writes only the declared columns of each record, and returns the next cursor.
fn write_records(page: &mut Encoder<'_>, records: Page<impl Serialize>) -> Result<Option<String>> {
    for record in &records.items {
        let record: Value = serde_json::to_value(record)?;
        page.write_row(page.columns().iter().map(|column| Cell::from_json(&record[column]).unwrap_or(Cell::Null)));
    }
    Ok(records.next)
}

/// The ledger has no index by tenant, which would add a write to every call, so it is read job by job.
/// The cursor is a position in the tenant's job list and, if a page ended within a job, that job's id and next `seq`.
async fn read_ledger(
    stores: &Stores,
    request: &PageRequest,
    tenant: &TenantId,
    page: &mut Encoder<'_>,
) -> Result<Option<String>> {
    type Cursor = (Option<String>, Option<(JobId, u32)>);
    let (after, partial_job): Cursor =
        request.cursor.as_deref().map(serde_json::from_str).transpose()?.unwrap_or_default();
    let range = Range { since: None, until: request.until, after: after.clone(), oldest_first: true, limit: 32 };
    let job_page = stores.jobs.list_jobs(JobIndex::Tenant(tenant), &range).await?;
    // Only a late cost row can be written after its job has ended.
    let may_have_rows = |job: &&jobspine::store::JobRow| {
        job.progress.late_rows.is_some() || !job.status.is_terminal() || request.since <= Some(job.updated_at)
    };
    let unread_jobs =
        job_page.items.iter().filter(may_have_rows).map(|job| (Some(job.sort_key()), job.job_id.clone(), 0));
    let jobs: Vec<_> = partial_job.map(|(job_id, seq)| (after, job_id, seq)).into_iter().chain(unread_jobs).collect();
    let ledgers = try_join_all(jobs.iter().map(|(_, job_id, seq)| stores.ledger.list_cost_rows(job_id, *seq))).await?;
    let max_row_count = page.rows + request.limit;
    for ((job_cursor, job_id, _), mut rows) in jobs.into_iter().zip(ledgers) {
        rows.retain(|row| is_in_time_range(request, row.ts_utc));
        let remaining_rows = rows.split_off(rows.len().min(max_row_count - page.rows));
        write_records(page, Page { items: rows, next: None })?;
        if let Some(next) = remaining_rows.first() {
            return Ok(Some(serde_json::to_string(&(job_cursor, Some((job_id, next.seq))))?));
        }
    }
    Ok(job_page.next.map(|after| serde_json::to_string::<Cursor>(&(Some(after), None))).transpose()?)
}
