//! Bulk stop and rerun, by job id or by filter. A request that reaches its job or time limit returns a cursor.

use std::time::Duration;

use axum::{Json, extract::State};
use futures::{StreamExt, TryStreamExt, stream};
use jobspine::{
    api::{ApiResult, Body, IdempotencyKey, Operation, decode_cursor, encode_cursor},
    model::{Code, JobId, KeyId, Rejection, Status, TenantId, Time},
    store::{JobIndex, JobRow, Range, Written},
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    Admin, AdminRoutes, AdminState,
    audit::Auditor,
    jobs::Filter,
    rerun::{DefinitionVersion, RerunCommand, RerunOutcome},
};

const MAX_JOB_IDS: usize = 1000;
const MAX_JOBS_PER_REQUEST: usize = 2000;
/// With more started jobs than this, it is faster to query every tenant than to find their tenants.
const MAX_STARTED_JOBS_READ: usize = 10_000;
/// Well below API Gateway's 30-second timeout.
const REQUEST_TIME_LIMIT: Duration = Duration::from_secs(12);

pub fn add_routes(api: AdminRoutes) -> AdminRoutes {
    let op = |route, id, summary| Operation::new(route, id, summary).body::<Selection>().response::<BulkResult>(200);
    let idempotency_description = "A job is rerun once on each definition. A new key reruns it again.";
    api.with(stop_jobs, op("POST /admin/v1/jobs/stop", "stop_jobs", "End unfinished jobs as JOB_STOPPED")).with(
        rerun_jobs,
        op("POST /admin/v1/jobs/rerun", "rerun_jobs", "Make new jobs of ended ones")
            .header("Idempotency-Key", idempotency_description),
    )
}

/// Either `job_ids`, or at least one filter.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Selection {
    job_ids: Option<Vec<JobId>>,
    tenant: Option<TenantId>,
    key_id: Option<KeyId>,
    job_type: Option<String>,
    status: Option<Status>,
    failure_code: Option<Code>,
    since: Option<Time>,
    until: Option<Time>,
    #[serde(default)]
    dry_run: bool,
    /// For a rerun.
    #[serde(default)]
    definition: DefinitionVersion,
    cursor: Option<String>,
}

#[derive(Default, Serialize, JsonSchema)]
#[schemars(rename = "Affected")]
struct BulkResult {
    dry_run: bool,
    matched: usize,
    /// The jobs that a filter skipped, because they were already rerun or this same command created them.
    already_rerun: usize,
    jobs: Vec<AffectedJob>,
    /// Send the request again with this, until it is null.
    next_cursor: Option<String>,
}

#[derive(Serialize, JsonSchema)]
struct AffectedJob {
    /// For a rerun, the new job.
    job_id: JobId,
    #[serde(skip_serializing_if = "Option::is_none")]
    rerun_of: Option<JobId>,
    /// The reason why the job was skipped.
    #[serde(skip_serializing_if = "Option::is_none")]
    skipped: Option<String>,
}

impl AffectedJob {
    fn new(row: &JobRow, skipped: Option<String>) -> Self {
        Self { job_id: row.job_id.clone(), rerun_of: None, skipped }
    }
}

/// The jobs that a bulk action applies to.
#[derive(Clone, Copy)]
enum Scope<'a> {
    Unfinished,
    Rerunnable(&'a RerunCommand<'a>),
}

impl Scope<'_> {
    fn includes(self, status: Status) -> bool {
        status.is_terminal() != self.is_unfinished()
    }

    fn is_unfinished(self) -> bool {
        matches!(self, Self::Unfinished)
    }
}

#[derive(Serialize, Deserialize)]
struct Cursor {
    /// Fixed by the first request, so that a rerun never matches the jobs that it creates.
    until: Time,
    /// The tenant at which a stop resumes. It is used only to skip tenants; the partition key comes from the tenant
    /// list.
    tenant: Option<TenantId>,
    after: Option<String>,
}

async fn stop_jobs(State(admin): AdminState, auditor: Auditor, body: Body) -> ApiResult<Json<BulkResult>> {
    let stores = &admin.stores;
    let stop_job = |row: JobRow| async move {
        let Written::Applied(row) = stores.jobs.request_stop(&row).await? else {
            return Ok(AffectedJob::new(&row, Some("it has ended".into())));
        };
        // A job that has not started still has its queue message, and a worker that holds a claim reads the stop flag.
        if row.status == Status::Running && row.progress.open_claims == 0 {
            stores.queues.send_at(&row.to_message(), Time::MIN).await?;
        }
        Ok(AffectedJob::new(&row, None))
    };
    apply_to_selection(&admin, &auditor, &body.json()?, Scope::Unfinished, stop_job).await.map(Json)
}

async fn rerun_jobs(
    State(admin): AdminState,
    auditor: Auditor,
    key: IdempotencyKey,
    body: Body,
) -> ApiResult<Json<BulkResult>> {
    let selection: Selection = body.json()?;
    let command = &RerunCommand {
        submitter: &admin.submitter,
        // Bypass the cache, so that the rerun uses a definition that was applied just before this request.
        catalog: admin.stores.config.get_catalog_within(Duration::ZERO).await?,
        definition: selection.definition,
        idempotency_key: key.0.as_deref().unwrap_or_default(),
    };
    let rerun_job = |row: JobRow| async move {
        Ok(match command.rerun_job(&row).await? {
            RerunOutcome::Accepted(job_id) => AffectedJob { job_id, rerun_of: Some(row.job_id), skipped: None },
            RerunOutcome::Skipped(reason) => AffectedJob::new(&row, Some(reason)),
        })
    };
    apply_to_selection(&admin, &auditor, &selection, Scope::Rerunnable(command), rerun_job).await.map(Json)
}

impl Selection {
    async fn record_unless_dry_run(&self, auditor: &Auditor, scope: Scope<'_>) -> ApiResult<()> {
        let mut target = serde_json::json!(self);
        let omitted_names = ["dry_run", "cursor"].into_iter().chain(scope.is_unfinished().then_some("definition"));
        omitted_names.for_each(|name| drop(target[name].take()));
        if self.dry_run { Ok(()) } else { auditor.record_action(target).await }
    }
}

/// Applies `action` to the jobs in `selection` that are in `scope`.
async fn apply_to_selection<F>(
    admin: &Admin,
    auditor: &Auditor,
    selection: &Selection,
    scope: Scope<'_>,
    action: impl Fn(JobRow) -> F + Sync,
) -> ApiResult<BulkResult>
where
    F: Future<Output = ApiResult<AffectedJob>> + Send,
{
    let (stores, Selection { tenant, key_id, job_type, status, failure_code, since, until, dry_run, .. }) =
        (&admin.stores, selection);
    let filter = Filter {
        tenant: tenant.clone(),
        key_id: key_id.clone(),
        job_type: job_type.clone(),
        status: *status,
        failure_code: *failure_code,
    };
    if selection.job_ids.is_some() == (filter != Filter::default() || since.or(*until).is_some()) {
        return Err(Rejection::structure("", "give either `job_ids` or at least one filter").into());
    }
    let mut result = BulkResult { dry_run: *dry_run, ..BulkResult::default() };
    let started_at = stores.clock.now();
    let initial_cursor = || Cursor {
        until: until.unwrap_or(Time::MAX).min(started_at + Duration::from_millis(1)),
        tenant: None,
        after: None,
    };
    let mut cursor = selection.cursor.as_deref().map(decode_cursor).transpose()?.unwrap_or_else(initial_cursor);
    if !scope.is_unfinished() && !stores.jobs.link_format_1_reruns(started_at + REQUEST_TIME_LIMIT).await? {
        return Ok(BulkResult { next_cursor: Some(encode_cursor(cursor)), ..result });
    }
    if let Some(ids) = &selection.job_ids {
        let (eligible, ineligible): (Vec<_>, Vec<_>) =
            get_jobs_by_id(admin, ids).await?.into_iter().partition(|row| scope.includes(row.status));
        selection.record_unless_dry_run(auditor, scope).await?;
        result.apply_action(eligible, &action).await?;
        result.jobs.extend(ineligible.iter().map(|row| AffectedJob::new(row, Some(format!("it is {}", row.status)))));
        return Ok(result);
    }

    let filter = filter.resolve_tenant(stores).await?;
    selection.record_unless_dry_run(auditor, scope).await?;
    // Unfinished jobs are indexed by tenant only.
    let mut tenants: Vec<Option<TenantId>> = match &filter.tenant {
        None if scope.is_unfinished() => match stores.jobs.list_active_tenants(MAX_STARTED_JOBS_READ).await? {
            Some(active) => active.into_iter().filter(|tenant| !tenant.is_operator()).map(Some).collect(),
            None => stores.tenants.list_tenants().await?.into_iter().map(|it| Some(it.tenant)).collect(),
        },
        single_tenant => vec![single_tenant.clone()],
    };
    tenants.retain(|tenant| *tenant >= cursor.tenant);
    for tenant in tenants {
        let index =
            tenant.as_ref().filter(|_| scope.is_unfinished()).map_or(filter.select_index(), JobIndex::Unfinished);
        cursor.tenant.clone_from(&tenant);
        loop {
            if result.jobs.len() >= MAX_JOBS_PER_REQUEST || stores.clock.now().since(started_at) > REQUEST_TIME_LIMIT {
                return Ok(BulkResult { next_cursor: Some(encode_cursor(cursor)), ..result });
            }
            let range = Range {
                since: *since,
                until: Some(cursor.until),
                after: cursor.after.take(),
                oldest_first: true,
                limit: 200,
            };
            let mut page = stores.jobs.list_jobs(index, &range).await?;
            page.items.retain(|row| filter.matches(row) && scope.includes(row.status));
            if let Scope::Rerunnable(command) = scope {
                result.omit_already_rerun(&mut page.items, command);
            }
            result.apply_action(page.items, &action).await?;
            cursor.after = page.next;
            if cursor.after.is_none() {
                break;
            }
        }
    }
    Ok(result)
}

async fn get_jobs_by_id(admin: &Admin, ids: &[JobId]) -> ApiResult<Vec<JobRow>> {
    if ids.len() > MAX_JOB_IDS {
        return Err(
            Rejection::structure("/job_ids", format!("expected at most {MAX_JOB_IDS} ids, got {}", ids.len())).into()
        );
    }
    let rows = admin.stores.jobs.get_jobs(ids).await?;
    match ids.iter().position(|id| rows.iter().all(|row| row.job_id != *id)) {
        Some(index) => Err(Rejection::not_found("job").at(format!("/job_ids/{index}")).into()),
        None => Ok(rows),
    }
}

impl BulkResult {
    fn omit_already_rerun(&mut self, rows: &mut Vec<JobRow>, command: &RerunCommand) {
        for row in rows.extract_if(.., |row| command.is_already_rerun(row)) {
            self.already_rerun += 1;
            if let Some(job_id) = command.find_own_rerun(&row).filter(|_| !self.dry_run) {
                let skipped = Some("an identical request already created this rerun".to_owned());
                self.jobs.push(AffectedJob { job_id, rerun_of: Some(row.job_id), skipped });
            }
        }
    }

    async fn apply_action<F: Future<Output = ApiResult<AffectedJob>>>(
        &mut self,
        rows: Vec<JobRow>,
        action: impl Fn(JobRow) -> F,
    ) -> ApiResult<()> {
        self.matched += rows.len();
        let jobs: Vec<AffectedJob> = match self.dry_run {
            true => rows.iter().map(|row| AffectedJob::new(row, None)).collect(),
            false => stream::iter(rows.into_iter().map(action).collect::<Vec<_>>()).buffered(16).try_collect().await?,
        };
        self.jobs.extend(jobs);
        Ok(())
    }
}
