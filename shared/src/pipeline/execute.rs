//! Runs a pipeline as an ordinary user of the job API.

use std::time::Duration;

use rust_decimal::Decimal;
use serde_json::value::RawValue;

use super::interpreter::{Render, Retained, StepBackend, StepCall, StepOutput, run_steps};
use crate::{
    admission::Permit,
    config::{Http, Pipeline, Prompt, Step, template::Scope},
    executor::JobOutput,
    job_api::Job,
    llm::Request,
    model::{Error, OrFatal, Result},
    store::StoredText,
};

/// A request up to this size is covered by the memory of its job or item, so it never waits behind large ones.
const MAX_UNCOUNTED_BYTES: usize = 4 * 1024;

pub async fn run_pipeline(job: &Job, pipeline: &Pipeline, scope: Scope) -> Result<JobOutput> {
    let input_bytes = scope.input_bytes;
    let (mut scope, _retained_input) = job.retain_value(scope, input_bytes).await?;
    let _retained_outputs =
        run_steps(pipeline, job.definition().units.as_deref(), &mut scope, &JobBackend(job)).await?;
    let result = match &pipeline.result {
        Some(expression) => scope.evaluate_json(expression, None),
        None => scope.last_output(),
    };
    let result = result.or_fatal().map_err(|error| error.in_step("(result)"))?;
    Ok(JobOutput { result, units: compute_units(job, &scope)? })
}

/// Evaluates the job type's `units` expression, if it has one.
pub fn compute_units(job: &Job, scope: &Scope) -> Result<Option<Decimal>> {
    let evaluate = |expression: &String| {
        let number = scope.evaluate_json(expression, None).or_fatal()?.get().parse::<Decimal>().ok();
        let units = number.filter(|units| (Decimal::ZERO..Decimal::from(10_u64.pow(15))).contains(units));
        let units = units.ok_or_else(|| Error::fatal("`units` must evaluate to a number from 0 to 10^15"))?;
        Ok(units.round_dp(6).normalize())
    };
    job.definition().units.as_ref().map(evaluate).transpose().map_err(|error: Error| error.in_step("(units)"))
}

struct JobBackend<'a>(&'a Job);

impl JobBackend<'_> {
    /// Renders a request, and counts its size against the container's limit until the permit is dropped.
    async fn render_within_limit<T>(
        &self,
        render: Render<'_, T>,
        get_size: fn(&T) -> usize,
    ) -> Result<(T, Option<Permit>)> {
        let (request, request_bytes) = (render()?, &self.0.0.container.request_bytes);
        // The serialized body is a second copy.
        let size = 2 * get_size(&request);
        if get_size(&request) <= MAX_UNCOUNTED_BYTES {
            return Ok((request, None));
        } else if let Some(permit) = request_bytes.try_acquire(self.0.tenant(), size) {
            return Ok((request, Some(permit)));
        }
        // Holding the request while waiting would use the memory that the limit protects.
        drop(request);
        let permit = request_bytes.acquire(self.0.tenant(), size).await;
        Ok((render()?, Some(permit)))
    }
}

impl StepBackend for JobBackend<'_> {
    async fn retain_value<T: Send>(&self, value: T, bytes: usize) -> Result<(T, Retained)> {
        self.0.retain_value(value, bytes).await.map(|(value, retained)| (value, Some(retained)))
    }

    fn has_begun(&self, step: &Step) -> bool {
        self.0.0.journal.has_stored_step(&step.for_each.as_ref().map_or(step.name.clone(), |_| step.build_item_name(0)))
    }

    fn skip_step(&self, step: &Step) -> Vec<Option<StoredText>> {
        let journal = &self.0.0.journal;
        match step.for_each {
            None => Vec::from_iter(journal.skip_stored_step(&step.name)),
            Some(_) => (0..).map_while(|index| journal.skip_stored_step(&step.build_item_name(index))).collect(),
        }
    }

    async fn load_output(&self, output: Option<StoredText>) -> StepOutput {
        let Some(output) = output else { return Ok(None) };
        match self.0.0.journal.stores.content.get_output(&output).await {
            Ok(text) => Ok(Some(text)),
            Err(error) => self.0.handle_interrupt(error.into()).await.map(|()| None),
        }
    }

    async fn compute_value(&self, step: StepCall<'_>, value: Render<'_, Box<RawValue>>) -> StepOutput {
        Ok(Some(Box::<str>::from(self.0.value(step.name, value).await?).into()))
    }

    async fn sleep(&self, step: StepCall<'_>, duration: Duration) -> Result<()> {
        self.0.sleep(step.name, duration).await
    }

    async fn send_http(&self, step: StepCall<'_>, request: &Http, body: Render<'_, Box<RawValue>>) -> StepOutput {
        let (body, _permit) = self.render_within_limit(body, |body| body.get().len()).await?;
        self.0.run_http_step(step.name, request, &body, step.timeout).await.map(Some)
    }

    async fn call_model(&self, step: StepCall<'_>, prompt: &Prompt, request: Render<'_, Request>) -> StepOutput {
        let (request, _permit) = self.render_within_limit(request, Request::count_text_bytes).await?;
        let mut call = self.0.llm(step.name, &prompt.model);
        (call.request, call.timeout) = (request, step.timeout);
        Ok(Some(match call.request.output_schema.take() {
            Some(schema) => Box::<str>::from(call.json_with::<Box<RawValue>>(schema).await?).into(),
            None => call.await?,
        }))
    }
}
