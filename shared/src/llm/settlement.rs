//! Decides what a provider's response means for the attempt and for its cost row.

use std::borrow::Cow;

use super::{FailureKind, ModelOutput, Part, Response, StopReason, call::PaidCall, circuit_state::CallFailure};
use crate::{
    admission::Throttle,
    billing::LeaseState,
    model::{CallOutcome, Error, limits},
    store::{CallRecord, FailureHandling, JournalEntry, Outcome, RetryCause, StoredText},
};

/// Returns why `output` cannot be used, if its stop reason or size says so.
fn find_output_error(output: &ModelOutput, text: &str, max_tokens: u32) -> Option<Error> {
    let ModelOutput { stop_reason, stop_detail, usage, .. } = output;
    let is_at_limit = usage.is_some_and(|usage| usage.tokens.output == u64::from(max_tokens));
    // Some servers give no stop reason, or report every Responses call as completed.
    let is_truncated =
        *stop_reason == StopReason::Truncated || (["", "completed"].contains(&stop_detail.as_str()) && is_at_limit);
    Some(match stop_reason {
        _ if is_truncated => {
            let reasoning_tokens = usage.map(|usage| usage.reasoning_tokens).filter(|count| *count > 0);
            let reasoning = reasoning_tokens.map_or_default(|count| format!(", of which reasoning used {count}"));
            Error::fatal(format!(
                "the response was truncated (stop reason `{stop_detail}`) with max_tokens={max_tokens}{reasoning}; \
                 reasoning counts toward max_tokens, so increase max_tokens or lower reasoning_effort"
            ))
        }
        StopReason::Finished if text.len() <= limits::OUTPUT_BYTES => return None,
        StopReason::Finished => Error::fatal(format!("the response is larger than {} bytes", limits::OUTPUT_BYTES)),
        StopReason::Interrupted => Error::retry(format!("the provider failed during the response: {stop_detail}")),
        StopReason::Refused => {
            Error::fatal(format!("the response was refused or filtered (stop reason `{stop_detail}`)"))
        }
        _ => Error::fatal(format!("the response is incomplete (stop reason `{stop_detail}`)")),
    })
}

fn build_immediate_retry(call: &PaidCall, error: String, charged_attempts: u32) -> Outcome {
    let handling = FailureHandling::Retry { at: call.attempt.journal.now(), charged_attempts };
    Outcome::Failed { error, output: None, handling }
}

impl PaidCall {
    /// Updates `call` with what was billed. Returns the attempt's outcome and its output.
    pub async fn settle_response(
        &self,
        response: Response,
        call: &mut CallRecord,
        entry: &JournalEntry,
    ) -> anyhow::Result<(Outcome, Option<String>)> {
        match response {
            Response::Completed { output, request_id } => {
                if let Some(((quota, charge), usage)) =
                    self.model_state.quota.as_ref().zip(self.quota_charge).zip(output.usage)
                {
                    // OpenAI's quota counts `max_tokens`, whatever the response uses.
                    let counts_limit = self.planned.model.is_on_openai_host() || self.planned.model.is_on_azure();
                    let output_tokens =
                        if counts_limit { self.planned.input.request.max_tokens.into() } else { usage.tokens.output };
                    quota.record_usage(charge, usage.tokens.sum_input() + output_tokens);
                }
                let tokens = output.usage.map(|usage| usage.tokens).filter(|_| output.service_tier.is_some());
                call.cost = tokens.and_then(|tokens| self.planned.model.price.compute_cost(tokens));
                call.outcome = if call.cost.is_some() { CallOutcome::Ok } else { CallOutcome::Unknown };
                (call.request_id, call.tokens, call.service_tier) = (request_id, tokens, output.service_tier);
                call.response_model.clone_from(&output.response_model);
                self.settle_output(output, call, entry).await
            }
            Response::Failed { kind, reason, may_be_billed, request_id, throttle } => {
                call.outcome = if may_be_billed { CallOutcome::Unknown } else { CallOutcome::Error };
                call.request_id = request_id;
                Ok((self.settle_failure(kind, reason, throttle, call).await, None))
            }
        }
    }

    async fn settle_output(
        &self,
        output: ModelOutput,
        call: &mut CallRecord,
        entry: &JournalEntry,
    ) -> anyhow::Result<(Outcome, Option<String>)> {
        let verbatim = output.message.join_text();
        let error = find_output_error(&output, &verbatim, self.planned.input.request.max_tokens);
        let has_reasoning = output.message.parts.iter().any(|part| matches!(part, Part::Opaque { .. }));
        let text =
            if error.is_some() { Cow::from(&verbatim) } else { self.planned.decode_output(&verbatim, has_reasoning) };
        let stored = self.store_text(&text, call, entry).await?;
        if text != verbatim.trim() && text != verbatim {
            call.raw_output = Some(self.store_text(&verbatim, call, entry).await?);
        }
        self.model_state.circuit_breaker.record_success(&self.attempt.journal.stores, entry.started_at).await;
        let mut outcome = match error {
            Some(error) if error.is_retryable() && self.context.has_fallback && self.is_last_attempt(1) => {
                call.retry_cause = Some(RetryCause::ModelExcluded);
                build_immediate_retry(self, error.to_string(), 0)
            }
            Some(error) => self.attempt.build_failure(&error, 1),
            None if text.trim().is_empty() && !self.context.has_empty_response => {
                call.retry_cause = Some(RetryCause::EmptyResponse);
                build_immediate_retry(self, "the response is empty".to_owned(), 0)
            }
            None => return Ok((Outcome::Succeeded { output: stored }, Some(text.into_owned()))),
        };
        if let Outcome::Failed { output, .. } = &mut outcome {
            *output = Some(stored);
        }
        Ok((outcome, None))
    }

    fn is_last_attempt(&self, charged_attempts: u32) -> bool {
        self.attempt.previous.charged_count + charged_attempts >= self.attempt.previous.max_attempts
    }

    async fn store_text(&self, text: &str, call: &CallRecord, entry: &JournalEntry) -> anyhow::Result<StoredText> {
        let journal = &self.attempt.journal;
        let stored = journal.retry_write(|| journal.stores.content.put_output(&journal.row.job_id, text)).await;
        if stored.is_err() {
            // The response is lost and the intent will be abandoned, but the cost is known.
            self.record_cost(entry, call, LeaseState::Lost).await?;
        }
        stored
    }

    /// A 429 uses an attempt only if this request alone keeps getting it, which means that it can never fit the quota.
    fn settle_throttle(&self, step_id: &str, reason: String, throttle: Throttle, call: &mut CallRecord) -> Outcome {
        let (mut attempt, (count, last_sent_at)) = (self.attempt.clone(), self.context.throttles.unzip());
        self.model_state.pacer.record_throttle(self.sent, throttle);
        let is_alone = self.model_state.circuit_breaker.record_throttle(step_id, last_sent_at, attempt.journal.now());
        call.retry_cause = Some(count.map_or(RetryCause::Throttled, |_| RetryCause::ThrottledAgain));
        attempt.previous.failure_count = count.unwrap_or(0);
        attempt.build_failure(&Error::retry(reason).after(throttle.retry_after), (is_alone && count >= Some(3)).into())
    }

    async fn settle_failure(
        &self,
        kind: FailureKind,
        reason: String,
        throttle: Throttle,
        call: &mut CallRecord,
    ) -> Outcome {
        let (attempt, context) = (&self.attempt, self.context);
        let (step_id, retry_after) = (format!("{}/{}", attempt.journal.row.job_id, attempt.step), throttle.retry_after);
        let retry_cause = match kind {
            FailureKind::Throttled => return self.settle_throttle(&step_id, reason, throttle, call),
            FailureKind::Renegotiated => RetryCause::Renegotiated,
            FailureKind::Final if context.can_be_excluded => RetryCause::ModelExcluded,
            FailureKind::Final | FailureKind::Refused => return attempt.build_failure(&Error::fatal(reason), 0),
            _ => {
                let failure = CallFailure {
                    step_id,
                    kind,
                    retry_after,
                    may_be_billed: call.outcome == CallOutcome::Unknown,
                    previous: attempt.previous,
                };
                let breaker = &self.model_state.circuit_breaker;
                let charged_attempts = breaker.record_failure(&attempt.journal.stores, &failure, &reason).await;
                match context.has_fallback {
                    true if self.is_last_attempt(charged_attempts) => RetryCause::ModelExcluded,
                    true if breaker.is_down() => return build_immediate_retry(self, reason, charged_attempts),
                    _ => return attempt.build_failure(&Error::retry(reason).after(retry_after), charged_attempts),
                }
            }
        };
        call.retry_cause = Some(retry_cause);
        build_immediate_retry(self, reason, 0)
    }
}
