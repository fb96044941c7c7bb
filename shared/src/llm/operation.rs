//! A model call as a kind of step: which model each attempt calls, and what it is shown of earlier attempts.

use std::{sync::Arc, time::Duration};

use super::{
    JobLlmClient, Request,
    call::{CallContext, build_intent, execute_call},
    plan::{PlannedCall, Repair, StepInput},
};
use crate::{
    config::{Model, Schema},
    journal::{Attempt, Completion, Interrupt, Operation, PastFailure, Suspension},
    model::{Code, Digest, Error, Time, limits},
    store::{CallRecord, JournalEntry, RepairRecord, RetryCause, StepKind},
};

const MAX_SHOWN_VIOLATIONS: usize = 10;
const MAX_REJECTION_BYTES: usize = 2000;

/// One model of the fallback chain, with this step's failures on it.
struct Candidate<'a> {
    name: &'a str,
    model: &'a Model,
    failure_count: u32,
    last_failure: Option<PastFailure>,
    throttles: Option<(u32, Time)>,
    /// It cannot serve this request.
    is_excluded: bool,
}

/// Its state is derived from the step's entries alone, so a replay arrives at the same state.
pub struct LlmCall<'a, P> {
    client: &'a JobLlmClient,
    input: Arc<StepInput>,
    /// The step's own model is first.
    candidates: Vec<Candidate<'a>>,
    parse: P,
    last_number: u32,
    has_empty_response: bool,
    rejected_count: u32,
    /// The latest rejected output, and why it was rejected.
    rejection: Option<(Repair, String)>,
    /// The unused responses of a rerun's original job. `None` until the first new attempt.
    reusable: Option<Vec<JournalEntry>>,
}

impl<'a, P: Fn(&str) -> anyhow::Result<T>, T> LlmCall<'a, P> {
    /// `chain` is not empty. `parse` converts an output that is valid against the request's schema, or rejects it.
    pub fn new(
        client: &'a JobLlmClient,
        chain: Vec<(&'a str, &'a Model)>,
        request: Request,
        timeout: Option<Duration>,
        parse: P,
    ) -> anyhow::Result<Self> {
        let validator = request.output_schema.as_ref().map(Schema::compile).transpose()?;
        let input = Arc::new(StepInput { sha256: request.compute_sha256(chain[0].1), request, validator, timeout });
        let candidates = chain.into_iter().map(|(name, model)| Candidate {
            name,
            model,
            failure_count: 0,
            last_failure: None,
            throttles: None,
            is_excluded: false,
        });
        let (last_number, has_empty_response, rejected_count, rejection, reusable) = Default::default();
        let candidates = candidates.collect();
        Ok(Self {
            client,
            input,
            candidates,
            parse,
            last_number,
            has_empty_response,
            rejected_count,
            rejection,
            reusable,
        })
    }

    fn validate_output(&self, text: &str) -> anyhow::Result<T> {
        let violations = self.input.validator.iter().flat_map(|it| it.list_violations(text, MAX_SHOWN_VIOLATIONS));
        let violations = Vec::from_iter(violations.map(|violation| violation.to_string()));
        anyhow::ensure!(violations.is_empty(), violations.join("; "));
        (self.parse)(text)
    }

    fn plan_call(&self, index: usize, repair: Option<Repair>) -> PlannedCall {
        let Candidate { name, model, .. } = self.candidates[index];
        PlannedCall::new(self.input.clone(), model.clone(), (index > 0).then(|| name.to_owned()), repair)
    }

    /// Returns a valid response of the rerun's original job, if its model is still in the chain.
    async fn take_reusable_response(&mut self, attempt: &Attempt) -> anyhow::Result<Option<(CallRecord, String)>> {
        let journal = &attempt.journal;
        let take_responses = || journal.reusable.take_responses(&attempt.step, &self.input.sha256);
        let mut entries = self.reusable.take().unwrap_or_else(take_responses);
        self.reusable = Some(Vec::new());
        while let Some(JournalEntry { kind, outcome, call: Some(original), .. }) = entries.pop() {
            let index = self.candidates.iter().position(|candidate| candidate.model.model == original.model);
            let Some((output, index)) = outcome.output().zip(index) else { continue };
            // The text is stored again, so this job references none of the original job's objects.
            let (text, planned) = (journal.stores.content.get_output(output).await?, self.plan_call(index, None));
            // A format-1 output was stored without decoding.
            let text = if kind.is_some() { text } else { planned.decode_output(&text, false).into_owned() };
            if self.validate_output(&text).is_ok() {
                let (outcome, response_model) = (original.outcome, original.response_model);
                let intent = build_intent(&planned, journal).await?;
                return Ok(Some((
                    CallRecord { outcome, response_model, reused_from: journal.row.rerun_of.clone(), ..intent },
                    text,
                )));
            }
        }
        Ok(None)
    }
}

impl<P: Fn(&str) -> anyhow::Result<T>, T> Operation for LlmCall<'_, P> {
    type Output = T;

    fn kind(&self) -> StepKind {
        StepKind::Llm
    }

    fn input_sha256(&self) -> Option<&Digest> {
        Some(&self.input.sha256)
    }

    async fn execute_attempt(&mut self, attempt: Attempt) -> Result<Completion, Interrupt> {
        if let Some((_, reason)) = self.rejection.as_ref().filter(|_| self.rejected_count >= limits::REJECTED_RESPONSES)
        {
            let message = format!("{} responses were rejected, the last because {reason}", self.rejected_count);
            return Err(Error::coded(Code::JobStepRetryExhausted, message).into());
        }
        if let Some((call, text)) = self.take_reusable_response(&attempt).await? {
            let entry = JournalEntry { call: Some(call), ..attempt.create_entry() };
            return attempt.commit_result(entry, Ok(text)).await;
        }
        let (repair, mut wake_at) = (self.rejection.as_ref().map(|(repair, _)| repair), Time::MAX);
        let is_available = |candidate: &Candidate| !candidate.is_excluded;
        for (index, candidate) in self.candidates.iter().enumerate().filter(|(_, candidate)| is_available(candidate)) {
            let context = CallContext {
                has_fallback: self.candidates[index + 1..].iter().any(is_available),
                throttles: candidate.throttles,
                has_empty_response: self.has_empty_response,
                can_be_excluded: self.candidates.iter().filter(|it| is_available(it)).count() > 1,
            };
            // One model's failures are no evidence about another.
            let mut attempt = attempt.clone();
            attempt.previous.failure_count = candidate.failure_count;
            attempt.previous.last_failure = candidate.last_failure;
            match execute_call(self.client, attempt, self.plan_call(index, repair.cloned()), context).await {
                Err(Interrupt::Suspended(Suspension::Deferral { wake_at: at })) => wake_at = wake_at.min(at),
                result => return result,
            }
        }
        if wake_at == Time::MAX {
            return Err(Error::fatal(
                "the request can never fit tokens_per_minute, or the budget, with any of the step's models",
            )
            .into());
        }
        Err(Suspension::Deferral { wake_at }.into())
    }

    fn record_entry(&mut self, entry: &JournalEntry) {
        self.last_number = entry.number;
        let Some((call, (_, charged_attempts))) = entry.call.as_ref().zip(entry.outcome.retry()) else { return };
        let is_called = |candidate: &Candidate| call.fallback_model.as_deref() == Some(candidate.name);
        let index = self.candidates.iter().position(is_called).unwrap_or(0);
        let candidate = &mut self.candidates[index];
        match call.retry_cause {
            Some(RetryCause::EmptyResponse) => self.has_empty_response = true,
            Some(RetryCause::ModelExcluded) => candidate.is_excluded = true,
            Some(RetryCause::Renegotiated) => {}
            Some(RetryCause::Throttled | RetryCause::ThrottledAgain) => {
                candidate.throttles = Some((candidate.throttles.map_or(1, |(count, _)| count + 1), entry.started_at));
            }
            None => {
                candidate.failure_count += 1;
                candidate.last_failure =
                    Some(PastFailure { started_at: entry.started_at, is_charged: charged_attempts > 0 });
            }
        }
    }

    fn parse_output(&mut self, text: String) -> anyhow::Result<T> {
        self.validate_output(&text).map_err(|error| {
            let violations = format!("{error:#}");
            let violations = &violations[..violations.floor_char_boundary(MAX_REJECTION_BYTES)];
            let prompt = format!(
                "That response is not valid against the JSON Schema: {violations}\nRespond again with the whole corrected JSON, and no other text."
            );
            let repair = Repair { output: text.into(), record: RepairRecord { attempt: self.last_number, prompt } };
            let reason = format!("the response violates its schema: {violations}");
            self.rejected_count += 1;
            self.rejection = Some((repair, reason.clone()));
            anyhow::anyhow!(reason)
        })
    }
}
