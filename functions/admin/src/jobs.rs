//! Searching for jobs, and submitting them as the operator.

use axum::{Json, extract::State};
use jobspine::{
    api::{Accepted, ApiResult, Body, IdempotencyKey, Ids, JobView, List, OffsetPaging, Operation, Paging, Params},
    config::{Definition, Work},
    model::{Code, JobId, KeyId, Rejection, Status, TenantId, Time},
    store::{JobIndex, JobRow, Page, Range, Stores},
    submission::{NewJob, Submission},
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::{API_PREFIX, Admin, AdminRoutes, AdminState, audit::Auditor, job_detail, tenants};

/// The maximum number of rows that one search reads. At this limit it returns a partial page and a cursor.
const MAX_ROWS_PER_SEARCH: usize = 600;

pub fn add_routes(api: AdminRoutes) -> AdminRoutes {
    let op = Operation::new;
    let submit_op =
        op("POST /admin/v1/tenants/{tenant}/jobs", "submit_job", "Submit a job for a tenant, bypassing its limits");
    let get_op = op("GET /admin/v1/jobs/{job_id}", "get_job", "A job's detail").query::<job_detail::JobDetailQuery>();
    let ledger_op = op("GET /admin/v1/jobs/{job_id}/ledger", "get_ledger", "A job's cost rows").query::<OffsetPaging>();
    api.with(
        search_jobs,
        op("GET /admin/v1/jobs", "search_jobs", "Search, newest first")
            .query::<Filter>()
            .query::<KeyLookup>()
            .query::<Paging>()
            .response::<List<JobSummary>>(200),
    )
    .with(job_detail::get_job, get_op.response::<job_detail::JobDetail>(200))
    .with(job_detail::get_ledger, ledger_op.response::<List<jobspine::model::CostRow>>(200))
    .with(submit_job, submit_op.idempotent().body::<Submission>().response::<Accepted>(202))
    .with(
        submit_probe,
        op("POST /admin/v1/probe", "probe", "Submit a job that only tests the worker").response::<Accepted>(202),
    )
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize, JsonSchema)]
pub struct Filter {
    /// The operator's own jobs are listed only under `~operator`.
    pub tenant: Option<TenantId>,
    pub key_id: Option<KeyId>,
    pub job_type: Option<String>,
    pub status: Option<Status>,
    pub failure_code: Option<Code>,
}

#[derive(Deserialize, JsonSchema)]
struct KeyLookup {
    /// Returns only the job that was submitted with this key. It requires `tenant` or `key_id`.
    idempotency_key: Option<String>,
}

impl Filter {
    pub fn matches(&self, row: &JobRow) -> bool {
        self.tenant.as_ref().map_or(!row.tenant.is_operator(), |tenant| *tenant == row.tenant)
            && (self.key_id.is_none() || self.key_id == row.key_id)
            && self.job_type.as_ref().is_none_or(|job_type| *job_type == row.job_type)
            && self.status.is_none_or(|status| status == row.status)
            && (self.failure_code.is_none() || self.failure_code == row.progress.failure_code)
    }

    /// Sets `tenant` from `key_id`, so that the search can use the tenant index. A key belongs to exactly one tenant.
    pub async fn resolve_tenant(mut self, stores: &Stores) -> anyhow::Result<Self> {
        if let (None, Some(key_id)) = (&self.tenant, &self.key_id) {
            self.tenant = stores.api_keys.get_key(key_id).await?.map(|key| key.tenant);
        }
        Ok(self)
    }

    pub fn select_index(&self) -> JobIndex<'_> {
        match (&self.tenant, self.status) {
            (_, status) if status == Some(Status::Failed) || self.failure_code.is_some() => JobIndex::Failed,
            (Some(tenant), Some(status)) if !status.is_terminal() => JobIndex::Unfinished(tenant),
            (Some(tenant), _) => JobIndex::Tenant(tenant),
            (None, _) => JobIndex::All,
        }
    }
}

/// The operator's view of a job.
#[derive(Serialize, JsonSchema)]
pub struct JobSummary {
    #[serde(flatten)]
    pub job: JobView,
    tenant: TenantId,
    key_id: Option<KeyId>,
    schema_version: String,
    webhook_url: Option<String>,
    started_at: Option<Time>,
    stop_requested_at: Option<Time>,
    /// What the job adds to usage. It is 0 if an earlier run of the same submission has the units.
    units: Option<serde_json::Number>,
}

impl JobSummary {
    pub fn new(row: JobRow, job: JobView) -> Self {
        let units = row.get_units();
        let JobRow { tenant, key_id, schema_version, webhook_url, progress, .. } = row;
        Self {
            job,
            tenant,
            key_id,
            schema_version,
            webhook_url,
            started_at: progress.started_at,
            stop_requested_at: progress.stop_requested_at,
            units,
        }
    }

    pub fn from_row(row: JobRow) -> Self {
        let job = JobView::from_row(&row);
        Self::new(row, job)
    }
}

pub async fn require_job(admin: &Admin, job_id: &JobId) -> ApiResult<JobRow> {
    Ok(admin.stores.jobs.get_job(job_id).await?.ok_or_else(|| Rejection::not_found("job"))?)
}

async fn search_jobs(
    State(admin): AdminState,
    Params(filter): Params<Filter>,
    Params(lookup): Params<KeyLookup>,
    Params(paging): Params<Paging>,
) -> ApiResult<Json<List<JobSummary>>> {
    let (filter, mut range) = (filter.resolve_tenant(&admin.stores).await?, paging.range()?);
    if let Some(key) = &lookup.idempotency_key {
        let missing_tenant = || Rejection::new(Code::GateStructure, "`idempotency_key` requires `tenant` or `key_id`");
        let (tenant, namespaces) =
            (filter.tenant.as_ref().ok_or_else(missing_tenant)?, ["api", "admin", "export", "backfill"]);
        let mut page = admin.stores.jobs.find_by_idempotency_key(tenant, key, &namespaces, &range).await?;
        page.items.retain(|row| filter.matches(row));
        return Ok(List::from_page(page, JobSummary::from_row));
    }
    let (page_size, mut matching_rows, mut scanned_count) = (range.limit, Vec::new(), 0);
    loop {
        let page = admin.stores.jobs.list_jobs(filter.select_index(), &range).await?;
        scanned_count += range.limit;
        matching_rows.extend(page.items.into_iter().filter(|row| filter.matches(row)));
        let next =
            if matching_rows.len() > page_size { Some(matching_rows[page_size - 1].sort_key()) } else { page.next };
        if matching_rows.len() >= page_size || next.is_none() || scanned_count >= MAX_ROWS_PER_SEARCH {
            matching_rows.truncate(page_size);
            return Ok(List::from_page(Page { items: matching_rows, next }.limit_bytes(), JobSummary::from_row));
        }
        range = Range { after: next, limit: 200, ..range };
    }
}

async fn submit_job(
    State(admin): AdminState,
    Ids(tenant): Ids<TenantId>,
    auditor: Auditor,
    key: IdempotencyKey,
    Body(body): Body,
) -> ApiResult {
    tenants::require_tenant(&admin, &tenant).await?;
    let (submitter, job_id) = (&admin.submitter, key.job_id("admin", &tenant));
    if let Some(row) = submitter.find_existing_job(&job_id, &body).await? {
        return Ok(Accepted::build_response(row, API_PREFIX));
    }
    let job = submitter.validate_job(job_id, tenant, body).await?;
    auditor.record_action(json!({"tenant": job.tenant, "job_id": job.job_id})).await?;
    Ok(Accepted::build_response(submitter.accept_job(job).await?, API_PREFIX))
}

async fn submit_probe(State(admin): AdminState, auditor: Auditor) -> ApiResult {
    crate::publish_signing_key(&admin.stores).await?;
    let job = NewJob::builtin(&Definition::builtin(Work::Probe), JobId::random(), TenantId::operator(), "{}".into());
    auditor.record_action(json!({"job_id": job.job_id})).await?;
    Ok(Accepted::build_response(admin.submitter.accept_job(job).await?, API_PREFIX))
}
