//! The operator's exports and backfills.

use axum::{Json, extract::State, response::Redirect};
use jobspine::{
    api::{Accepted, ApiResult, Body, IdempotencyKey, Ids, List, OffsetPaging, Operation, Paging, Params},
    model::{JobId, TenantId},
    store::{BackfillRecord, Page},
    submission::exports::{self, BackfillRequest, ExportRequest},
};
use serde_json::json;

use crate::{
    API_PREFIX, AdminRoutes, AdminState,
    audit::Auditor,
    jobs::{self, JobSummary},
};

pub fn add_routes(api: AdminRoutes) -> AdminRoutes {
    let op = Operation::new;
    let submission_op = |route, id, summary| op(route, id, summary).idempotent().response::<Accepted>(202);
    let list_op =
        op("GET /admin/v1/exports", "list_exports", "Everyone's exports that have started and are not purged");
    api.with(
        create_export,
        submission_op("POST /admin/v1/exports", "create_export", "Start an export").body::<ExportRequest>(),
    )
    .with(list_exports, list_op.query::<Paging>().response::<List<JobSummary>>(200))
    .with(
        get_export_part,
        op("GET /admin/v1/exports/{job_id}/parts/{n}", "get_export_part", "Download one part").empty_response(307),
    )
    .with(
        create_backfill,
        submission_op("POST /admin/v1/backfills", "create_backfill", "Start a backfill").body::<BackfillRequest>(),
    )
    .with(
        list_backfills,
        op("GET /admin/v1/backfills", "list_backfills", "Each backfill's latest run")
            .query::<OffsetPaging>()
            .response::<List<BackfillRecord>>(200),
    )
}

async fn create_export(State(admin): AdminState, auditor: Auditor, key: IdempotencyKey, body: Body) -> ApiResult {
    let operator = TenantId::operator();
    let job =
        exports::validate_export(&admin.stores, key.job_id("export", &operator), operator, body.0.clone()).await?;
    let ExportRequest { source, tenant, .. } = body.json()?;
    auditor.record_action(json!({"job_id": job.job_id, "source": source, "tenant": tenant})).await?;
    Ok(Accepted::build_response(admin.submitter.accept_job(job).await?, API_PREFIX))
}

async fn list_exports(State(admin): AdminState, Params(paging): Params<Paging>) -> ApiResult<Json<List<JobSummary>>> {
    let page = admin.stores.scans.list_exports(&paging.range()?).await?;
    let mut items =
        admin.stores.jobs.get_jobs(&page.items.into_iter().map(|export| export.job_id).collect::<Vec<_>>()).await?;
    items.reverse();
    Ok(List::from_page(Page { items, next: page.next }, JobSummary::from_row))
}

async fn get_export_part(
    State(admin): AdminState,
    Ids((job_id, part_number)): Ids<(JobId, u32)>,
) -> ApiResult<Redirect> {
    Ok(Redirect::temporary(
        &exports::presign_part_url(&admin.stores, &jobs::require_job(&admin, &job_id).await?, part_number).await?,
    ))
}

async fn create_backfill(State(admin): AdminState, auditor: Auditor, key: IdempotencyKey, body: Body) -> ApiResult {
    let job = exports::validate_backfill(key.job_id("backfill", &TenantId::operator()), body.0.clone())?;
    let BackfillRequest { name, tenant, .. } = body.json()?;
    auditor.record_action(json!({"job_id": job.job_id, "name": name, "tenant": tenant})).await?;
    Ok(Accepted::build_response(admin.submitter.accept_job(job).await?, API_PREFIX))
}

async fn list_backfills(
    State(admin): AdminState,
    Params(paging): Params<OffsetPaging>,
) -> ApiResult<Json<List<BackfillRecord>>> {
    paging.select_page(admin.stores.scans.list_backfills().await?)
}
