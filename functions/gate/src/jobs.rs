//! Routes that submit, poll and list jobs, including exports.

use std::{sync::Arc, time::Duration};

use axum::{
    Extension, Json,
    extract::State,
    response::{IntoResponse, Redirect},
};
use http::{HeaderMap, StatusCode};
use jobspine::{
    api::{Accepted, ApiResult, Body, IdempotencyKey, Ids, JobView, List, Operation, Paging, Params, Routes},
    model::{Code, JobId, Rejection, limits},
    signing::webhook,
    store::{JobIndex, JobRow},
    submission::{
        NewJob, Submission,
        exports::{self, ExportRequest},
    },
};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::{
    Gate, GateState,
    auth::{AuthenticatedCaller, Caller},
};

pub fn add_submission_routes(routes: Routes<Arc<Gate>>) -> Routes<Arc<Gate>> {
    let op = |route, id, summary| Operation::new(route, id, summary).idempotent().response::<Accepted>(202);
    routes
        .with(submit_job, op("POST /v1/jobs", "submit_job", "Submit a job").body::<Submission>())
        .with(submit_export, op("POST /v1/exports", "create_export", "Start an export").body::<ExportRequest>())
}

pub fn add_read_routes(routes: Routes<Arc<Gate>>) -> Routes<Arc<Gate>> {
    let op = Operation::new;
    let list_op = op("GET /v1/jobs", "list_jobs", "List jobs, newest first").query::<JobQuery>().query::<Paging>();
    let poll_op =
        op("GET /v1/jobs/{job_id}", "get_job", "Poll a job").response::<JobView>(200).response::<JobView>(501);
    routes
        .with(list_jobs, list_op.response::<List<JobView>>(200))
        .with(
            get_job,
            poll_op.header("Prefer", "`wait=N` delays the response until the job ends, for at most 20 seconds."),
        )
        .with(
            get_export_part,
            op("GET /v1/exports/{job_id}/parts/{n}", "get_export_part", "Download one part").empty_response(307),
        )
}

#[derive(Deserialize, JsonSchema)]
struct JobQuery {
    /// Returns only the job that was submitted with this key, if there is one.
    idempotency_key: Option<String>,
}

async fn submit_job(
    State(gate): GateState,
    Extension(caller): AuthenticatedCaller,
    headers: HeaderMap,
    Body(body): Body,
) -> ApiResult {
    accept_submission(&gate, &caller, &headers, &body, |job_id| {
        gate.submitter.validate_job(job_id, caller.tenant().clone(), body.clone())
    })
    .await
}

async fn submit_export(
    State(gate): GateState,
    Extension(caller): AuthenticatedCaller,
    headers: HeaderMap,
    Body(body): Body,
) -> ApiResult {
    let validate = |job_id| exports::validate_export(&gate.stores, job_id, caller.tenant().clone(), body.clone());
    accept_submission(&gate, &caller, &headers, &body, validate).await
}

/// Accepts a submission in four round trips: the concurrent checks, the payload, the job row, and the queue message
/// together with the `queued` status.
async fn accept_submission<F>(
    gate: &Gate,
    caller: &Caller,
    headers: &HeaderMap,
    body: &[u8],
    validate: impl FnOnce(JobId) -> F,
) -> ApiResult
where
    F: Future<Output = ApiResult<NewJob>>,
{
    caller.verify_signature(gate, headers, body).await?;
    let message_id = match caller.key.adapter_secret {
        Some(_) => IdempotencyKey::from_header(headers, webhook::STANDARD_ID)?.0,
        None => None,
    };
    let key = IdempotencyKey(IdempotencyKey::from_header(headers, "idempotency-key")?.0.or(message_id.clone()));
    let (job_id, limits) = (key.job_id("api", caller.tenant()), &caller.limits);
    let existing_job =
        async { if key.0.is_some() { gate.submitter.find_existing_job(&job_id, body).await } else { Ok(None) } };
    // The signature does not cover `Idempotency-Key`, so a replayed request could otherwise create a job for each new
    // key.
    let is_bound_to_job = async {
        match &message_id {
            Some(message_id) => {
                gate.stores.rate_counters.bind_message_id(caller.tenant(), message_id, job_id.as_str()).await
            }
            None => Ok(true),
        }
    };
    let (rate_check, is_bound_to_job, existing_job, budget_check, backlog_refresh) = futures::join!(
        gate.limits.acquire_request_permit(limits),
        is_bound_to_job,
        existing_job,
        gate.limits.check_monthly_budget(limits),
        gate.limits.refresh_backlog_count(limits)
    );
    rate_check?;
    if !is_bound_to_job? {
        return Err(
            Rejection::new(Code::GateIdempotency, "this webhook-id was sent with another idempotency key").into()
        );
    }
    // A duplicate submission creates no job, so only the rate limit applies to it.
    let row = match existing_job? {
        Some(row) => row,
        None => {
            budget_check.and(backlog_refresh)?;
            let job = NewJob { key_id: Some(caller.key.key_id.clone()), ..validate(job_id.clone()).await? };
            gate.limits.reserve_backlog_slot(limits).await?;
            gate.submitter.accept_job(job).await?
        }
    };
    Ok(Accepted::build_response(row, "/v1"))
}

async fn require_tenant_job(gate: &Gate, caller: &Caller, job_id: &JobId) -> ApiResult<JobRow> {
    let row = gate.stores.jobs.get_job(job_id).await?.filter(|row| row.tenant == *caller.tenant());
    Ok(row.ok_or_else(|| Rejection::not_found("job"))?)
}

fn parse_preferred_wait(headers: &HeaderMap) -> Option<Duration> {
    let mut preferences =
        headers.get_all("prefer").iter().filter_map(|value| value.to_str().ok()).flat_map(|it| it.split([',', ';']));
    let seconds = preferences.find_map(|preference| {
        let (name, value) = preference.split_once('=')?;
        value.trim().trim_matches('"').parse().ok().filter(|_| name.trim().eq_ignore_ascii_case("wait"))
    })?;
    Some(Duration::from_secs(seconds).min(limits::LONG_POLL))
}

async fn get_job(
    State(gate): GateState,
    Extension(caller): AuthenticatedCaller,
    Ids(job_id): Ids<JobId>,
    headers: HeaderMap,
) -> ApiResult {
    let (clock, wait) = (&gate.stores.clock, parse_preferred_wait(&headers));
    let started_at = clock.now();
    let rate_check =
        async { if wait.is_some() { gate.limits.acquire_request_permit(&caller.limits).await } else { Ok(()) } };
    let ((), mut row) = futures::try_join!(rate_check, require_tenant_job(&gate, &caller, &job_id))?;
    let deadline = started_at + wait.unwrap_or_default();
    let mut allowed_until = started_at + Duration::from_secs(1);
    while !row.status.is_terminal() && clock.now() < deadline {
        if clock.now() >= allowed_until {
            if !gate.limits.try_acquire_long_poll_permit(&caller.limits).await {
                break;
            }
            allowed_until = clock.now() + Duration::from_secs(1);
        }
        // The interval grows with the elapsed time: a short job gets a prompt response, and a long wait makes few
        // reads.
        let poll_interval = (clock.now().since(started_at) / 3).clamp(Duration::from_millis(3), Duration::from_secs(1));
        clock.sleep_until(deadline.min(clock.now() + poll_interval)).await;
        row = require_tenant_job(&gate, &caller, &job_id).await?;
    }
    let is_unimplemented = row.progress.failure_code == Some(Code::JobTypeNotImplemented);
    let status = if is_unimplemented { StatusCode::NOT_IMPLEMENTED } else { StatusCode::OK };
    Ok((status, Json(JobView::with_result(&gate.stores, &row).await?)).into_response())
}

async fn list_jobs(
    State(gate): GateState,
    Extension(caller): AuthenticatedCaller,
    Params(query): Params<JobQuery>,
    Params(paging): Params<Paging>,
) -> ApiResult<Json<List<JobView>>> {
    gate.limits.acquire_request_permit(&caller.limits).await?;
    let (jobs, tenant, range) = (&gate.stores.jobs, caller.tenant(), paging.range()?);
    let page = match &query.idempotency_key {
        Some(key) => jobs.find_by_idempotency_key(tenant, key, &["api"], &range).await?,
        None => jobs.list_jobs(JobIndex::Tenant(tenant), &range).await?,
    };
    Ok(List::from_page(page.limit_bytes(), |row| JobView::from_row(&row)))
}

async fn get_export_part(
    State(gate): GateState,
    Extension(caller): AuthenticatedCaller,
    Ids((job_id, part_number)): Ids<(JobId, u32)>,
) -> ApiResult<Redirect> {
    let row = require_tenant_job(&gate, &caller, &job_id).await?;
    Ok(Redirect::temporary(&exports::presign_part_url(&gate.stores, &row, part_number).await?))
}
