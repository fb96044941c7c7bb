use std::{sync::LazyLock, time::Duration};

use futures::{StreamExt, TryStreamExt, stream};
use serde_json::value::RawValue;

use super::liveness::Reads;
use crate::{
    admission::RetainedBytes,
    config::{
        Action, Http, Pipeline, Prompt, Step,
        template::{self, Item, Scope},
    },
    llm::Request,
    model::{Error, OrFatal, Result, limits},
    store::StoredText,
};

/// An estimate of the memory of one item that is in progress.
const ITEM_BYTES: usize = 8 * 1024;
const MAX_ITEMS_IN_PROGRESS: usize = 4096;
/// Below this, keeping every output costs less than finding the unread ones.
const MIN_COLLECTED_BYTES: usize = 256 * 1024;

/// Evaluates part of a step's input on demand, so a backend can skip it or wait for memory first.
pub(super) type Render<'a, T> = &'a (dyn Fn() -> Result<T> + Sync);

/// A step, or one item of a `for_each`.
pub(super) struct StepCall<'a> {
    /// The journal key: the step's name, with the index of an item.
    pub name: &'a str,
    pub timeout: Option<Duration>,
}

/// The result of a step, as text. `None` is null.
pub(super) type StepOutput = Result<Option<String>>;

/// Keeps memory counted against the job. It is `None` for a backend that does not count.
pub(super) type Retained = Option<RetainedBytes>;

/// Produces the outputs of steps. Each method returns JSON, except `call_model` for a prompt without a schema.
pub(super) trait StepBackend: Sync {
    fn compute_value(&self, step: StepCall, value: Render<Box<RawValue>>) -> impl Future<Output = StepOutput> + Send;

    fn sleep(&self, step: StepCall, duration: Duration) -> impl Future<Output = Result<()>> + Send;

    fn send_http(
        &self,
        step: StepCall,
        request: &Http,
        body: Render<Box<RawValue>>,
    ) -> impl Future<Output = StepOutput> + Send;

    fn call_model(
        &self,
        step: StepCall,
        prompt: &Prompt,
        request: Render<Request>,
    ) -> impl Future<Output = StepOutput> + Send;

    /// Counts `bytes` for `value`. If they do not fit now, `value` is dropped and the job is suspended.
    fn retain_value<T: Send>(&self, value: T, _bytes: usize) -> impl Future<Output = Result<(T, Retained)>> + Send {
        async { Ok((value, None)) }
    }

    /// Whether an earlier lease began `step`.
    fn has_begun(&self, _step: &Step) -> bool {
        false
    }

    /// Removes a finished step from the replay, and returns the output of each of its items.
    fn skip_step(&self, _step: &Step) -> Vec<Option<StoredText>> {
        Vec::new()
    }

    fn load_output(&self, _output: Option<StoredText>) -> impl Future<Output = StepOutput> + Send {
        async { Ok(None) }
    }
}

/// Runs the steps in order, and adds each output to `scope` for as long as a later step, the result or `units` can read
/// it. Returns what counts those outputs against the job's memory.
pub(super) async fn run_steps(
    pipeline: &Pipeline,
    units: Option<&str>,
    scope: &mut Scope,
    backend: &impl StepBackend,
) -> Result<Vec<(usize, usize, Retained)>> {
    let (steps, reads) = (&pipeline.steps, LazyLock::new(|| Reads::analyze(pipeline, units)));
    // Steps run in order, so all that precede the last one that was begun have finished.
    let resume_index = steps.iter().rposition(|step| backend.has_begun(step)).unwrap_or(0);
    let mut needed = if resume_index > 0 { reads.list_from(resume_index) } else { Default::default() };
    for index in (0..resume_index).rev() {
        // It was skipped or had no items, which only its expressions can tell apart.
        if needed.contains(&index) && !backend.has_begun(&steps[index]) {
            needed.extend(&reads.0[index]);
        }
    }
    let mut kept = Vec::new();
    for (index, step) in steps.iter().enumerate() {
        let stored = if index < resume_index { backend.skip_step(step) } else { Vec::new() };
        if index < resume_index && !needed.contains(&index) {
            continue;
        }
        let produce_output = async {
            let text = if stored.is_empty() {
                run_step(step, scope, backend).await?
            } else {
                load_step(step, stored, backend).await?
            };
            let (output, bytes) = parse_output(step, text)?;
            backend.retain_value((output, bytes), bytes).await
        };
        let ((output, bytes), retained) = produce_output.await.map_err(|error| error.in_step(&step.name))?;
        scope.add_output(&step.name, output);
        kept.push((index, bytes, retained));
        if kept.iter().map(|(_, bytes, _)| bytes).sum::<usize>() > MIN_COLLECTED_BYTES {
            let live = reads.list_from(index + 1);
            for (index, ..) in kept.extract_if(.., |(index, ..)| !live.contains(index)) {
                scope.remove_output(&steps[index].name);
            }
        }
    }
    Ok(kept)
}

fn has_text_output(step: &Step) -> bool {
    matches!(step.action, Action::Prompt(Prompt { output_schema: None, .. }))
}

/// Returns the output, and an estimate of its memory.
fn parse_output(step: &Step, text: Option<String>) -> Result<(Item, usize)> {
    match text {
        None => Ok((Item::from(()), 0)),
        Some(text) if has_text_output(step) && step.for_each.is_none() => Ok((Item::from(text.as_str()), text.len())),
        Some(json) => template::from_json(serde_json::from_str(&json).or_fatal()?).or_fatal(),
    }
}

async fn run_step(step: &Step, scope: &Scope, backend: &impl StepBackend) -> StepOutput {
    if !step.when.as_ref().map_or(Ok(true), |when| scope.is_true(when)).or_fatal()? {
        return Ok(None);
    }
    let Some(for_each) = &step.for_each else { return run_action(&step.name, step, scope, None, backend).await };
    let items = scope.evaluate_items(&for_each.items, for_each.max_items).or_fatal()?;
    let concurrency = for_each.concurrency.min(MAX_ITEMS_IN_PROGRESS);
    let bytes = concurrency.min(items.len()) * ITEM_BYTES;
    let (items, _retained) = backend.retain_value(items, bytes).await?;
    let run_item = |name: String, item: Item| async move { run_action(&name, step, scope, Some(&item), backend).await };
    collect_items(step, items, concurrency, run_item, backend).await
}

async fn load_step(step: &Step, mut outputs: Vec<Option<StoredText>>, backend: &impl StepBackend) -> StepOutput {
    if matches!(step.action, Action::Sleep(_)) {
        outputs.fill(None);
    }
    match step.for_each {
        None => backend.load_output(outputs.pop().flatten()).await,
        Some(_) => collect_items(step, outputs, 8, |_, output| backend.load_output(output), backend).await,
    }
}

/// Returns the outputs of `items` as one JSON array. Text takes a fraction of the memory of parsed values.
async fn collect_items<I: Send, F: Future<Output = StepOutput> + Send>(
    step: &Step,
    items: Vec<I>,
    concurrency: usize,
    produce_output: impl Fn(String, I) -> F + Sync,
    backend: &impl StepBackend,
) -> StepOutput {
    let branches = items.into_iter().enumerate().map(|(index, item)| {
        let producing = produce_output(step.build_item_name(index), item);
        async move {
            let retain_output = async {
                let json = match producing.await? {
                    Some(text) if has_text_output(step) => serde_json::to_string(&text).or_fatal()?,
                    json => json.unwrap_or_else(|| "null".to_owned()),
                };
                // It is copied when the array is joined and parsed.
                let bytes = 2 * json.len() + size_of::<(usize, String, Retained)>();
                backend.retain_value(json, bytes).await
            };
            Ok::<_, Error>((index, retain_output.await.map_err(|error| error.in_step(&step.build_item_name(index)))?))
        }
    });
    // Unordered, so one slow item does not delay the start of later items.
    let mut outputs: Vec<_> = stream::iter(branches).buffer_unordered(concurrency).boxed().try_collect().await?;
    outputs.sort_by_key(|(index, _)| *index);
    let mut array = String::with_capacity(outputs.iter().map(|(_, (json, _))| json.len() + 1).sum::<usize>() + 2);
    for (index, (json, _)) in outputs {
        array.extend([if index == 0 { "[" } else { "," }, &json]);
    }
    Ok(Some(if array.is_empty() { "[]".to_owned() } else { array + "]" }))
}

async fn run_action(
    name: &str,
    step: &Step,
    scope: &Scope,
    item: Option<&Item>,
    backend: &impl StepBackend,
) -> StepOutput {
    let call = StepCall { name, timeout: step.timeout.map(|timeout| timeout.0) };
    match &step.action {
        Action::Value(expression) => {
            backend.compute_value(call, &|| scope.evaluate_json(expression, item).or_fatal()).await
        }
        Action::Sleep(duration) => backend.sleep(call, duration.0).await.map(|()| None),
        Action::Http(request) => {
            backend.send_http(call, request, &|| scope.evaluate_json(&request.body, item).or_fatal()).await
        }
        Action::Prompt(prompt) => {
            backend.call_model(call, prompt, &|| render_request(prompt, scope, item).or_fatal()).await
        }
    }
}

fn render_request(prompt: &Prompt, scope: &Scope, item: Option<&Item>) -> anyhow::Result<Request> {
    Ok(Request {
        system: prompt.system.as_ref().map(|system| scope.render(system, item)).transpose()?,
        max_tokens: prompt.max_tokens.unwrap_or(limits::DEFAULT_MAX_TOKENS),
        temperature: prompt.temperature,
        output_schema: prompt.output_schema.clone(),
        reasoning_effort: prompt.reasoning_effort,
        ..Request::from_prompt(scope.render(&prompt.prompt, item)?)
    })
}
