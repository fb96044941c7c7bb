//! The invariants that the simulation checks.

use std::collections::{BTreeMap, HashSet};

use anyhow::{Context, Result, ensure};
use jobspine::{
    model::{CallOutcome, Code, CostRow, Digest, EventId, JobId, Spend, Status, Usd, verify_chain},
    signing::Envelope,
    store::{DeliveryState, JobIndex, JobRow, Range},
};
use serde_json::json;

use super::{
    BUDGET_USD, MAX_BACKLOG, MONTHLY_BUDGET_USD, STABLE_ROWS, Simulation, THROTTLED_PERCENTILES, draw_percentile,
};
use crate::{Container, RecordedRequest};

fn create_full_range() -> Range {
    Range { limit: 100_000, ..Range::default() }
}

impl Simulation {
    pub(super) fn check_process(&mut self, container: &Container) -> Result<()> {
        self.report.crashes += usize::from(container.fault_injector.crashed.is_cancelled());
        for call in container.fault_injector.take_calls() {
            let (held_epoch, stored_epoch) =
                (&call.body["ExpressionAttributeValues"][":epoch"], &call.response_body["Attributes"]["epoch"]);
            ensure!(
                held_epoch.is_null() || stored_epoch.is_null() || held_epoch == stored_epoch,
                "write with a stale epoch was applied: key={}",
                call.body["Key"]
            );
        }
        Ok(())
    }

    pub(super) async fn check_progress(&mut self) -> Result<()> {
        let (stores, ids) = (&self.app.stores, self.jobs.keys().cloned().collect::<Vec<_>>());
        let rows = stores.jobs.get_jobs(&ids).await?;
        ensure!(rows.len() == ids.len(), "a job that was accepted with a 202 has no row");
        for row in rows {
            let terminal_status = self.jobs.get_mut(&row.job_id).expect("the row's `job_id` should be one of `ids`");
            ensure!(terminal_status.is_none_or(|status| status == row.status), "{} left a terminal state", row.job_id);
            *terminal_status = Some(row.status).filter(|status| status.is_terminal());
        }
        let backlog = stores.jobs.count_unfinished(&"limited".parse()?, 100).await?;
        ensure!(backlog <= MAX_BACKLOG, "backlog={backlog} exceeds max_backlog={MAX_BACKLOG}");
        Ok(())
    }

    pub(super) async fn check_final_state(&mut self) -> Result<()> {
        let (stores, calls) = (self.app.stores.clone(), self.app.provider.get_requests());
        let (mut ledgers, mut completed_count) = (BTreeMap::<String, Vec<CostRow>>::new(), 0);
        // The index also lists the jobs whose 202 response was lost.
        for row in stores.jobs.list_jobs(JobIndex::All, &create_full_range()).await?.items {
            let costs = stores.ledger.list_cost_rows(&row.job_id, 0).await?;
            let job_calls: Vec<&RecordedRequest> = calls
                .iter()
                .filter(|call| call.json["messages"][0]["content"].to_string().contains(row.job_id.as_str()))
                .collect();
            // Only a step's first 429 has a cost row.
            let is_throttled =
                |call: &&RecordedRequest| THROTTLED_PERCENTILES.contains(&draw_percentile(self.seed, call.index));
            let job_calls = Vec::from_iter(job_calls.into_iter().filter(|call| !is_throttled(call)));
            check_calls(&costs, &job_calls).with_context(|| row.job_id.to_string())?;
            self.check_job(&row, &costs).await.with_context(|| row.job_id.to_string())?;
            completed_count += usize::from(row.status == Status::Completed);
            ledgers.entry(row.tenant.to_string()).or_default().extend(costs);
        }
        let usage = self.app.get_admin_json("/usage?since=2000-01-01").await;
        ensure!(
            usage["total"]["completed"] == completed_count,
            "usage reports {} completed jobs, expected {completed_count}",
            usage["total"]["completed"]
        );
        for (tenant, costs) in &ledgers {
            let spend = Spend::of(costs);
            let totals = usage["data"]
                .as_array()
                .into_iter()
                .flatten()
                .find(|row| row["tenant"] == *tenant)
                .context("usage has no row for the tenant")?;
            ensure!(
                serde_json::from_value::<Spend>(totals.clone())? == spend,
                "usage differs from the ledger: usage={totals}, ledger={spend:?}"
            );
            let current_month_costs: Vec<CostRow> =
                costs.iter().filter(|row| row.ts_utc >= self.app.now().start_of_month()).cloned().collect();
            let monthly_spend = stores.usage.get_monthly_spend(&tenant.parse()?).await?;
            ensure!(
                current_month_costs.len() < costs.len() || monthly_spend == spend.cost_usd + spend.unknown_max_usd,
                "monthly budget counter differs from the ledger: counter={monthly_spend}, ledger={spend:?}"
            );
            let monthly_budget: Usd = MONTHLY_BUDGET_USD.parse().map_err(anyhow::Error::msg)?;
            ensure!(
                tenant != "limited" || monthly_spend <= monthly_budget,
                "monthly_spend={monthly_spend} exceeds the budget"
            );
            self.report.unknown_calls += spend.unknown_calls;
        }
        self.check_rerun_chains(&usage["total"]["units"]).await?;
        self.check_failure_count().await?;
        self.check_exports(&self.exports[0], &self.exports[1]).await?;
        self.report.completed = self.jobs.values().filter(|status| **status == Some(Status::Completed)).count();
        (self.report.accepted, self.report.calls) = (self.jobs.len(), calls.len());
        Ok(())
    }

    async fn check_job(&self, row: &JobRow, costs: &[CostRow]) -> Result<()> {
        ensure!(row.status.is_terminal() && row.progress.due_key.is_none(), "job is not closed: status={}", row.status);
        let (stores, job_view) = (&self.app.stores, self.poll_job(&row.job_id, row.tenant.as_str()).await);
        let head = if row.status == Status::Completed {
            ensure!(row.progress.stop_requested_at.is_none(), "job completed after a stop request");
            let keys = stores.signing_keys.get_jwks_within(stores.settings.cache_ttl).await?;
            let claims = serde_json::from_value::<Envelope>(job_view["envelope"].clone())?.verify(&keys)?;
            ensure!(
                claims.job_id == row.job_id && claims.payload_sha256 == row.payload_sha256,
                "envelope's job_id or payload_sha256 differs from the job row"
            );
            ensure!(
                row.job_type != "work" || claims.result.get() == "7",
                "job signed a response that was not decoded: {}",
                claims.result
            );
            Some(claims.provenance.ledger_head)
        } else {
            ensure!(
                ["result", "envelope", "envelope_url"].iter().all(|name| job_view.get(name).is_none()),
                "failed job exposes a result or an envelope"
            );
            stores.content.get_bytes(&row.diagnostics_key()).await?;
            row.progress.ledger_head.clone()
        };
        verify_chain(costs, head.as_ref())?;
        let deliveries = stores.deliveries.list_deliveries(&row.tenant, &EventId::of_job(&row.job_id)).await?;
        let expected_count = usize::from(row.webhook_url.is_some())
            + usize::from(row.status == Status::Failed && row.tenant.as_str() == "acme");
        ensure!(
            deliveries.len() == expected_count,
            "job has {} deliveries, expected {expected_count}",
            deliveries.len()
        );
        let notification = json!({"job_id": row.job_id, "status": row.status});
        for delivery in deliveries {
            ensure!(
                matches!(delivery.state, DeliveryState::Delivered | DeliveryState::Exhausted),
                "delivery is not terminal: state={:?}",
                delivery.state
            );
            ensure!(
                self.app.receiver.get_requests().iter().any(|request| request.json == notification),
                "receiver has no notification for the job"
            );
        }
        Ok(())
    }

    /// Each submission that completed has one unit, and all of a submission's requests have one idempotency key.
    async fn check_rerun_chains(&self, total_units: &serde_json::Value) -> Result<()> {
        let rows = self.app.stores.jobs.list_jobs(JobIndex::All, &create_full_range()).await?.items;
        let completed = rows.iter().filter(|row| row.status == Status::Completed && row.job_type == "work");
        let submission_count = completed.map(JobRow::get_first_run).collect::<HashSet<_>>().len();
        ensure!(*total_units == submission_count, "usage has {total_units} units for {submission_count} submissions");
        for request in self.app.receiver.get_requests().iter().filter(|request| request.path == "/charge") {
            let (key, first_run) = (request.get_header("idempotency-key"), request.json.as_str().unwrap_or_default());
            ensure!(key == format!("{first_run}:charge"), "a run of {first_run} used the idempotency key {key}");
        }
        Ok(())
    }

    async fn check_failure_count(&self) -> Result<()> {
        let endpoint = self.app.stores.endpoints.list_endpoints(&"acme".parse()?).await?.remove(0);
        let logged_count =
            self.app.stores.attempt_log.list_for_endpoint(&endpoint, &create_full_range()).await?.items.len();
        let received_count =
            self.app.receiver.get_requests().iter().filter(|request| request.path == "/broken").count();
        let failure_count = endpoint.consecutive_failures as usize;
        ensure!(
            failure_count == logged_count && logged_count <= received_count,
            "endpoint failure counts differ: received={received_count}, logged={logged_count}, consecutive_failures={failure_count}"
        );
        Ok(())
    }

    async fn check_exports(&self, valid_export: &JobId, oversized_export: &JobId) -> Result<()> {
        for job_id in [valid_export, oversized_export] {
            if let Some(code) = self.app.get_row(job_id).await.progress.failure_code {
                // A job that reaches the limit of isolated crashes fails, which is also a valid terminal state.
                ensure!(
                    code == Code::JobInternalError || (job_id == oversized_export && code == Code::ExportPartTooLarge),
                    "export failed with unexpected code {code}"
                );
                ensure!(
                    self.app.get(&format!("/v1/exports/{job_id}/parts/0")).await.status == 404,
                    "failed export exposes a part"
                );
                continue;
            }
            let file = self.app.get_export_parts(job_id).await.concat();
            ensure!(
                job_id == valid_export && self.app.get_result(job_id).await["sha256"] == Digest::of(&file).as_str(),
                "oversized export completed, or manifest sha256 differs from the parts"
            );
            let stable_ids: Vec<&str> = file.lines().skip(1).filter(|id| id.len() == 3).collect();
            ensure!(
                stable_ids == (0..STABLE_ROWS).map(|id| format!("{id:03}")).collect::<Vec<_>>(),
                "export has unexpected stable row ids: {stable_ids:?}"
            );
        }
        Ok(())
    }
}

/// Checks that each of the provider's `calls` has its own cost row, matched by request id or recorded as `unknown`,
/// and that the total cost is within the budget.
fn check_calls(costs: &[CostRow], calls: &[&RecordedRequest]) -> Result<()> {
    let spend = Spend::of(costs);
    let request_ids: Vec<&str> = costs.iter().filter_map(|row| row.request_id.as_deref()).collect();
    ensure!(request_ids.iter().collect::<HashSet<_>>().len() == request_ids.len(), "ledger has a duplicate request_id");
    ensure!(
        request_ids.iter().all(|id| calls.iter().any(|call| *id == format!("req-{}", call.index))),
        "a cost row's request_id matches no provider call"
    );
    for (row, call) in costs.iter().flat_map(|row| calls.iter().map(move |call| (row, call))) {
        let is_other_call = row.request_id != Some(format!("req-{}", call.index));
        ensure!(is_other_call || call.json["model"] == row.model, "cost row names a model that was not called");
    }
    let error_count = costs.iter().filter(|row| row.outcome == CallOutcome::Error).count();
    let ledger_call_count = request_ids.len() + error_count + spend.unknown_calls as usize;
    ensure!(
        calls.len() <= ledger_call_count,
        "ledger is missing calls: provider_calls={}, ledger_calls={ledger_call_count}",
        calls.len()
    );
    let budget: Usd = BUDGET_USD.parse().map_err(anyhow::Error::msg)?;
    ensure!(spend.cost_usd + spend.unknown_max_usd <= budget, "spend exceeds budget_usd={BUDGET_USD}: {spend:?}");
    Ok(())
}
