//! One paid call: reserve its maximum cost, store the intent, send the request, store the response, add the cost row.

use std::sync::Arc;

use futures::future::OptionFuture;
use tokio_util::sync::CancellationToken;

use super::{
    FailureKind, JobLlmClient, LlmClient, Response, client::ModelState, plan::PlannedCall, quota::QuotaCharge,
};
use crate::{
    admission::{Permit, SendRecord},
    billing::{LeaseState, MonthlyDecision, MonthlyReservation, Reservation},
    config::Work,
    journal::{Attempt, Completion, HaltReason, Interrupt, Journal, Suspension, wait_or_suspend},
    model::{CallOutcome, Code, Error, ServiceTier, Span, Time, Usd, limits},
    store::{CallRecord, JournalEntry, Outcome},
};

/// What the step's earlier attempts and its other models mean for this call.
#[derive(Clone, Copy)]
pub(super) struct CallContext {
    /// A later model of the chain is not excluded.
    pub has_fallback: bool,
    /// Any other model of the chain is not excluded, although it may be down.
    pub can_be_excluded: bool,
    pub has_empty_response: bool,
    /// How often this model has throttled the step, and when the last such call was sent.
    pub throttles: Option<(u32, Time)>,
}

/// Builds the record of a call that has not been sent.
pub(super) async fn build_intent(planned: &PlannedCall, journal: &Journal) -> anyhow::Result<CallRecord> {
    let request = match journal.definition.work {
        Work::Pipeline(_) => None,
        _ => {
            let json = serde_json::to_string(&planned.input.request)?;
            Some(journal.stores.content.put_output(&journal.row.job_id, &json).await?)
        }
    };
    Ok(CallRecord {
        provider: planned.model.provider.as_str().to_owned(),
        model: planned.model.model.clone(),
        pricing_ref: planned.model.price.reference.clone(),
        max_cost: planned.max_cost,
        request_sha256: planned.input.sha256.clone(),
        request,
        outcome: CallOutcome::Unknown,
        request_id: None,
        tokens: None,
        cost: None,
        reused_from: None,
        service_tier: Some(ServiceTier::Standard),
        response_model: None,
        fallback_model: planned.fallback_name.clone(),
        repair: planned.repair.as_ref().map(|repair| repair.record.clone()),
        raw_output: None,
        retry_cause: None,
    })
}

/// Returns [`Suspension::Deferral`], and stores nothing, if the model is down.
pub(super) async fn execute_call(
    client: &JobLlmClient,
    attempt: Attempt,
    planned: PlannedCall,
    context: CallContext,
) -> Result<Completion, Interrupt> {
    let (journal, tenant) = (&attempt.journal, &attempt.journal.row.tenant);
    let min_tokens = (planned.input.request.count_text_bytes() / limits::MAX_BYTES_PER_TOKEN) as u64;
    if let Some(quota) = planned.model.tokens_per_minute.filter(|quota| min_tokens > *quota) {
        let message =
            format!("the request has at least {min_tokens} tokens, and can never fit tokens_per_minute={quota}");
        return Err(if context.can_be_excluded {
            Suspension::Deferral { wake_at: Time::MAX }.into()
        } else {
            Error::fatal(message).into()
        });
    }
    let model_state = client.shared.get_model_state(&planned.model);
    let budgets = match reserve_budgets(client, journal, planned.max_cost).await {
        // The model would not have been called, and its fallback may fit the budget.
        Err(Interrupt::Failed(_))
            if context.has_fallback && model_state.circuit_breaker.load_is_down(&journal.stores).await? =>
        {
            return Err(Suspension::Deferral { wake_at: Time::MAX }.into());
        }
        budgets => budgets?,
    };
    let call_slot = {
        let _first_of_job = client.job_lock.lock().await;
        model_state.call_slots.acquire(tenant, 1).await
    };
    journal.lease.ensure_time_for(planned.get_timeout())?;
    if let Some(wake_at) = model_state.circuit_breaker.get_deferral(&journal.stores, &attempt.previous).await? {
        return Err(Suspension::Deferral { wake_at }.into());
    }
    let wait_for_quota = async {
        let permit = model_state.pacer.wait_for_send(tenant).await;
        let charging =
            model_state.quota.as_ref().map(|quota| quota.acquire(&journal.stores, planned.estimate_tokens()));
        let charge = OptionFuture::from(charging).await.transpose()?;
        anyhow::Ok((model_state.pacer.record_send(permit), charge))
    };
    let (sent, quota_charge) = wait_or_suspend(journal, wait_for_quota).await??;
    let socket = client.shared.sockets.acquire(tenant, 1).await;
    journal.lease.ensure_time_for(planned.get_timeout())?;
    let (client, aborted) = (client.shared.clone(), client.aborted.clone());
    attempt
        .run_detached(async move |attempt| {
            let (_reservation, monthly_reservation) = budgets;
            let call = PaidCall { attempt, planned, context, client, model_state, sent, quota_charge, aborted };
            call.run([call_slot, socket], monthly_reservation).await
        })
        .await
}

async fn reserve_budgets(
    client: &JobLlmClient,
    journal: &Journal,
    max_cost: Usd,
) -> Result<(Reservation, Option<MonthlyReservation>), Interrupt> {
    let reservation = journal.ledger.reserve(max_cost, journal.definition.budget_usd).await;
    let reservation = reservation.map_err(|error| Error::coded(Code::JobBudgetExhausted, error))?;
    match wait_or_suspend(journal, client.shared.monthly_budgets.reserve(&journal.row.tenant, max_cost)).await?? {
        MonthlyDecision::NoBudget => Ok((reservation, None)),
        MonthlyDecision::Reserved(monthly) => Ok((reservation, Some(monthly))),
        MonthlyDecision::Exhausted => {
            let message = format!("call would exceed the tenant's monthly_budget_usd: max_cost_usd={max_cost}");
            Err(Error::coded(Code::JobBudgetExhausted, message).into())
        }
    }
}

pub(super) struct PaidCall {
    pub attempt: Attempt,
    pub planned: PlannedCall,
    pub context: CallContext,
    pub model_state: Arc<ModelState>,
    pub sent: SendRecord,
    pub quota_charge: Option<QuotaCharge>,
    client: Arc<LlmClient>,
    aborted: CancellationToken,
}

impl PaidCall {
    async fn run(self, permits: [Permit; 2], mut monthly: Option<MonthlyReservation>) -> Result<Completion, Interrupt> {
        let (attempt, journal) = (&self.attempt, &*self.attempt.journal);
        let (stores, job_id) = (&*journal.stores, &journal.row.job_id);
        journal.lease.ensure_lease_held().await?;
        let mut call = build_intent(&self.planned, journal).await?;
        let mut entry = JournalEntry { call: Some(call.clone()), ..attempt.create_entry() };
        let mut set_monthly_cost = |cost| monthly.iter_mut().for_each(|reservation| reservation.cost = cost);
        // From here on, another worker could find the intent and record its maximum cost.
        set_monthly_cost(call.max_cost);
        let (stored, refreshed) =
            futures::join!(stores.journal.insert_entry(job_id, &entry), journal.lease.refresh_from_row());
        let stored = stored?;
        if stored.token != entry.token {
            set_monthly_cost(Usd::ZERO);
            return attempt.adopt_entry(stored).await;
        }

        // The lease is checked after the intent is stored, so any worker that claims the job later sees the intent.
        let lease_check = async { refreshed.map(|()| journal.lease.ensure_lease_held())?.await }.await;
        let is_sent = lease_check.is_ok() && stored.outcome == Outcome::Pending;
        if let Err(Interrupt::StoreFailed(error)) = lease_check {
            journal.lease.halt(HaltReason::StoreFailed(error));
        }
        let (outcome, text) = if is_sent {
            let response = self.send_request().await;
            drop(permits);
            self.settle_response(response, &mut call, &entry).await?
        } else {
            call.outcome = CallOutcome::Error;
            (attempt.build_failure(&Error::retry("the request was not sent, because the lease ended"), 0), None)
        };

        entry.call = Some(call.clone());
        let slot = attempt.complete_entry(&mut entry, outcome);
        let stored = journal.retry_write(|| stores.journal.settle_entry(job_id, &entry)).await?;
        let is_abandoned = matches!(stored.outcome, Outcome::Abandoned { .. });
        // An abandoned intent has an `unknown` row, which must be superseded even by a repeated 429.
        call.retry_cause.take_if(|_| is_abandoned);
        self.record_cost(&entry, &call, if is_abandoned || !is_sent { LeaseState::Lost } else { LeaseState::Held })
            .await?;
        if is_abandoned {
            journal.lease.halt(HaltReason::LeaseLost);
            return Err(Suspension::Halted.into());
        }
        set_monthly_cost(if call.outcome == CallOutcome::Unknown {
            call.max_cost
        } else {
            call.cost.unwrap_or_default()
        });
        attempt.build_completion(stored, text, Some(slot)).await
    }

    pub async fn record_cost(&self, entry: &JournalEntry, call: &CallRecord, lease: LeaseState) -> anyhow::Result<()> {
        let Journal { stores, row, ledger, .. } = &*self.attempt.journal;
        self.attempt
            .journal
            .retry_write(|| ledger.record_call(stores, row, &entry.step, &entry.token, call, lease))
            .await
    }

    /// A request that times out or is aborted is dropped before anything is recorded.
    async fn send_request(&self) -> Response {
        let (request, timeout) = (self.planned.build_request(), self.planned.get_timeout());
        let sending = self.client.providers.send_request(&self.planned.model, &request);
        match self.aborted.run_until_cancelled(self.attempt.journal.stores.clock.timeout(timeout, sending)).await {
            Some(Some(response)) => response,
            Some(None) => Response::from_failure(
                FailureKind::TimedOut,
                format!("the call timed out after {}", Span(timeout)),
                true,
            ),
            None => Response::from_failure(FailureKind::Refused, "the call was aborted at the job's deadline", true),
        }
    }
}
