//! Fires schedules. A job's id is derived from its schedule and instant, so firing is idempotent.

use anyhow::{Context, Result};
use jobspine::{
    config::{Definition, Retention, Schedule, Work},
    model::{Code, JobId, RequestError, TenantId},
    submission::{NewJob, Submitter},
};
use serde_json::json;

pub async fn fire_schedules(submitter: &Submitter) -> Result<()> {
    let catalog = submitter.stores.config.get_catalog().await?;
    let schedules = catalog.schedules.iter().map(|(name, schedule)| async move {
        fire_schedule(submitter, name, schedule).await.with_context(|| format!("firing the schedule {name}"))
    });
    let (schedule_results, purge_result) =
        futures::join!(futures::future::join_all(schedules), submit_purge_job(submitter, &catalog.retention));
    schedule_results.into_iter().chain([purge_result]).collect()
}

async fn fire_schedule(submitter: &Submitter, name: &str, schedule: &Schedule) -> Result<()> {
    let (stores, now) = (&submitter.stores, submitter.stores.clock.now());
    let due_instants = schedule.list_due_occurrences(
        stores.schedules.get_watermark(name).await?.max(schedule.starts_at).unwrap_or(now),
        now,
    )?;
    if due_instants.is_empty() {
        return Ok(());
    }
    let is_suspended = stores.tenants.get_tenant(&schedule.tenant).await?.is_some_and(|tenant| tenant.suspended);
    for instant in due_instants.into_iter().filter(|_| !is_suspended) {
        let job_id = JobId::derive("cron", &schedule.tenant, &format!("{name}\n{instant}"));
        let body = json!({
            "job_type": schedule.job_type,
            "schema_version": schedule.schema_version,
            "input": schedule.input,
            "metadata": {"schedule": name, "scheduled_at": instant},
        });
        match submitter.submit_job(job_id, schedule.tenant.clone(), body.to_string().into()).await {
            // This instant already fired, before the schedule's input was changed.
            Err(RequestError::Rejected(rejection)) if rejection.code == Code::GateIdempotency => {}
            result => drop(result?),
        }
    }
    // Advance the watermark last, so that after a crash the instants fire again and none is lost.
    stores.schedules.advance_watermark(name, now).await
}

/// Submits one purge job per hour, if retention is configured for data that no TTL covers.
async fn submit_purge_job(submitter: &Submitter, retention: &Retention) -> Result<()> {
    if retention.export_parts.is_none() && retention.targets.is_empty() {
        return Ok(());
    }
    let (operator, hour) = (TenantId::operator(), submitter.stores.clock.now().seconds() / 3600);
    let job_id = JobId::derive("purge", &operator, &hour.to_string());
    if submitter.stores.jobs.get_job(&job_id).await?.is_none() {
        submitter.accept_job(NewJob::builtin(&Definition::builtin(Work::Purge), job_id, operator, "{}".into())).await?;
    }
    Ok(())
}
