//! Backfills: run the operator's Rust handler on every page of a table.

use jobspine::{
    Error, Job, PageRequest, Registry, Result,
    job_api::PageHandler,
    model::{Code, Status},
    scan::{Scan, ScanPage, ScanPosition},
    store::{BackfillRecord, Stores},
    submission::exports::BackfillRequest,
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

const DEFAULT_PAGES_PER_SECOND: f64 = 5.0;
pub const DEFAULT_PAGE_SIZE: u32 = 100;

#[derive(Default, Serialize, Deserialize)]
pub struct ScanCounts {
    pages: u64,
    pub rows: u64,
}

/// A scan whose handler both reads and rewrites each page, so pages cannot be prefetched.
struct RewriteScan<'a> {
    handler: &'a PageHandler<jobspine::Swept>,
    request: PageRequest,
}

impl Scan for RewriteScan<'_> {
    type Content = ();
    type Totals = ScanCounts;

    const STALLED_CODE: Code = Code::BackfillStalled;

    async fn read_pages(&self, _: Option<&str>) -> Result<Vec<ScanPage<()>>> {
        Ok(vec![ScanPage { content: (), next: None }])
    }

    async fn process_page(&self, _: ScanPage<()>, from: &ScanPosition<ScanCounts>) -> Result<ScanPosition<ScanCounts>> {
        let page_result = (self.handler)(PageRequest { cursor: from.cursor.clone(), ..self.request.clone() }).await?;
        Ok(ScanPosition::after_page(
            page_result.next,
            ScanCounts { pages: from.totals.pages + 1, rows: from.totals.rows + page_result.rows },
        ))
    }
}

pub async fn run_rewrite_scan(
    job: &Job,
    handler: &PageHandler<jobspine::Swept>,
    request: PageRequest,
    rate: Option<f64>,
) -> Result<ScanCounts> {
    job.run_scan(&RewriteScan { handler, request }, Some(rate.unwrap_or(DEFAULT_PAGES_PER_SECOND))).await
}

pub async fn run_backfill(job: &Job, stores: &Stores, registry: &Registry, request: BackfillRequest) -> Result<Value> {
    let backfill = registry.find_backfill(&request.name)?;
    let environment = &stores.settings.environment;
    if !backfill.environments.is_empty() && !backfill.environments.contains(environment) {
        let detail = format!(
            "the environment is `{environment}`, and the backfill runs only in: {}",
            backfill.environments.join(", ")
        );
        return Err(Error::public(Code::BackfillEnvironment, detail));
    }
    let record = BackfillRecord {
        name: request.name.clone(),
        job_id: job.id().clone(),
        tenant: request.tenant.clone(),
        crosses_tenants: request.tenant.is_none(),
        started_at: stores.clock.now(),
    };
    let register_backfill = || async {
        let stored = stores.scans.record_backfill(&record, None).await?;
        let has_failed = stores.jobs.get_job(&stored.job_id).await?.is_some_and(|row| row.status == Status::Failed);
        let may_replace = stored.job_id != record.job_id && (request.force || has_failed);
        Ok(if may_replace { stores.scans.record_backfill(&record, Some(&stored.job_id)).await? } else { stored }.job_id)
    };
    let owner_job_id = job.step_within("enrol", std::time::Duration::from_secs(30), register_backfill).await?;
    if owner_job_id != record.job_id {
        return Err(Error::public(Code::BackfillApplied, format!("{owner_job_id} has applied it, or is applying it")));
    }
    if record.crosses_tenants {
        tracing::warn!(backfill = record.name, "a backfill is crossing tenants");
    }
    let limit = request.batch.unwrap_or(DEFAULT_PAGE_SIZE) as usize;
    let first_request = PageRequest {
        tenant: request.tenant,
        cursor: None,
        limit,
        since: None,
        until: None,
        store: job.store().clone(),
    };
    let ScanCounts { pages, rows } = run_rewrite_scan(job, &*backfill.page, first_request, request.rate).await?;
    Ok(
        json!({"backfill": record.name, "tenant": record.tenant, "crosses_tenants": record.crosses_tenants, "pages": pages, "rows": rows}),
    )
}
