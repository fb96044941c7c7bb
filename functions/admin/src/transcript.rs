//! A job's attempts, with their prompts and responses.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};
use jobspine::{
    config::{Action, Definition, Schema, Work},
    llm::Request,
    model::{CallOutcome, JobId, Time, Usd},
    pipeline::{RenderedPrompt, replay_requests},
    store::{AttemptState, JobRow, JournalEntry, Outcome, StepKind, StoredText, Stores},
};
use schemars::JsonSchema;
use serde::Serialize;

const MAX_ATTEMPTS: usize = 1000;
/// Divided evenly between the attempts' texts.
const MAX_TEXT_BYTES: usize = 700_000;
const MAX_OBJECTS: usize = 200;
const MAX_LOADED_BYTES: usize = 32 << 20;

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Attempt")]
pub struct AttemptView {
    step: String,
    number: u32,
    /// Null for an attempt that was stored in format 1.
    kind: Option<StepKind>,
    state: AttemptStatus,
    started_at: Time,
    ended_at: Option<Time>,
    /// When a sleep that has not finished ends.
    wake_at: Option<Time>,
    /// Why the attempt failed, or why its output was rejected.
    error: Option<String>,
    retry_at: Option<Time>,
    /// The model's response, or another step's result as JSON.
    output: Option<String>,
    /// The model's verbatim text, if reasoning, a fence or a wrapper was removed from it.
    raw_output: Option<String>,
    system: Option<String>,
    /// Shown only if it is exactly what was sent.
    prompt: Option<String>,
    /// The number of the attempt whose rejected output was sent after `prompt`.
    repair_of: Option<u32>,
    /// The message that followed that output.
    repair_prompt: Option<String>,
    /// The job's code now produces an input for this step that differs from the one that this attempt used.
    input_changed: bool,
    /// A text was truncated or omitted. Pass `step` to see more of one step.
    truncated: bool,
    call_id: Option<String>,
    /// The provider's name for the model that was called.
    model: Option<String>,
    /// The model that the response names.
    response_model: Option<String>,
    /// The `[models]` entry that was called instead of the step's own.
    fallback_model: Option<String>,
    outcome: Option<CallOutcome>,
    cost_usd: Option<Usd>,
    /// The job whose response was reused, at no cost.
    reused_from: Option<JobId>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "AttemptState")]
enum AttemptStatus {
    /// A call or a sleep that has not finished.
    Open,
    Done,
    /// A model response that violates its schema.
    Rejected,
    Failed,
    /// A call whose worker never stored the outcome.
    Abandoned,
}

/// Returns why a stored response was rejected. Format 1 does not record it, so it is derived from the definition, or
/// from the existence of a later attempt.
fn find_rejection(
    entry: &JournalEntry,
    texts: &LoadedTexts,
    definition: Option<&Definition>,
    is_last: bool,
) -> Option<String> {
    let (None, Some(_), Outcome::Succeeded { output }) = (&entry.rejection, &entry.call, &entry.outcome) else {
        return entry.rejection.clone();
    };
    let find_violation = || {
        let Work::Pipeline(pipeline) = &definition.filter(|_| entry.kind.is_none())?.work else { return None };
        let step = pipeline.steps.iter().find(|step| step.has_journal_name(&entry.step))?;
        let Action::Prompt(prompt) = &step.action else { return None };
        Schema::compile(prompt.output_schema.as_ref()?).ok()?.check(texts.get_text(output)?).err()
    };
    let message = "the response violates its schema";
    find_violation().map(|violation| format!("{message}: {violation}")).or_else(|| (!is_last).then(|| message.into()))
}

/// Returns the attempts of `only_step` or of every step, in start order, and the number that did not fit.
pub async fn build_transcript(
    stores: &Stores,
    row: &JobRow,
    definition: Option<&Definition>,
    payload: &[u8],
    entries: &[JournalEntry],
    only_step: Option<&str>,
) -> Result<(Vec<AttemptView>, usize)> {
    let (mut shown, hidden): (Vec<_>, Vec<_>) =
        entries.iter().partition(|entry| only_step.is_none_or(|step| entry.step == step));
    let texts = LoadedTexts::load(stores, shown.iter().chain(&hidden).copied()).await?;
    let omitted_count = shown.len().saturating_sub(MAX_ATTEMPTS);
    shown.sort_by_key(|entry| {
        (entry.outcome.state() == AttemptState::Done && entry.rejection.is_none(), entry.started_at)
    });
    shown.truncate(MAX_ATTEMPTS);
    shown.sort_by_key(|entry| entry.started_at);

    let calls = shown.iter().filter_map(|entry| entry.call.as_ref());
    let extra_count: usize =
        calls.map(|call| usize::from(call.raw_output.is_some()) + usize::from(call.repair.is_some())).sum();
    let max_bytes = MAX_TEXT_BYTES / (2 * shown.len() + extra_count).max(1);
    let prompts = match definition {
        Some(definition) => {
            let step_names: HashSet<&str> = shown.iter().map(|entry| entry.step.as_str()).collect();
            // One more character is rendered, so that `build_view` detects the truncation.
            replay_requests(definition, row, payload, entries, &|text| texts.get_text(text), &step_names, max_bytes + 4)
                .await
                .prompts
        }
        None => HashMap::new(),
    };
    let last_numbers = HashMap::<&str, u32>::from_iter(entries.iter().map(|entry| (entry.step.as_str(), entry.number)));
    let views = shown.into_iter().map(|entry| {
        let rejection = find_rejection(entry, &texts, definition, last_numbers[entry.step.as_str()] == entry.number);
        build_view(entry, &texts, prompts.get(&entry.step), rejection, max_bytes)
    });
    Ok((views.collect(), omitted_count))
}

fn build_view(
    entry: &JournalEntry,
    texts: &LoadedTexts,
    rendered: Option<&RenderedPrompt>,
    rejection: Option<String>,
    max_bytes: usize,
) -> AttemptView {
    let call = entry.call.as_ref();
    let stored_request: Option<Request> =
        call.and_then(|call| serde_json::from_str(texts.get_text(call.request.as_ref()?)?).ok());
    let is_sent = |rendered: &RenderedPrompt| entry.input_sha256.as_ref() == Some(&rendered.request_sha256);
    let renders_differently = rendered.is_some_and(|rendered| rendered.has_all_inputs && !is_sent(rendered));
    let request = match &stored_request {
        Some(request) => Some((&request.system, request.get_prompt().unwrap_or_default())),
        None => rendered.filter(|rendered| is_sent(rendered)).map(|rendered| (&rendered.system, &*rendered.prompt)),
    };
    let output = entry.outcome.output().map(|output| texts.get_text(output));
    let raw_output = call.and_then(|call| call.raw_output.as_ref()).map(|text| texts.get_text(text));
    let repair = call.and_then(|call| call.repair.as_ref());
    let mut truncated =
        [output, raw_output].contains(&Some(None)) || (call.is_some() && request.is_none() && !renders_differently);
    let mut truncate = |text: &str| {
        truncated |= text.len() > max_bytes;
        text[..text.floor_char_boundary(max_bytes)].to_owned()
    };
    AttemptView {
        step: entry.step.clone(),
        number: entry.number,
        kind: entry.kind,
        state: match entry.outcome.state() {
            AttemptState::Open => AttemptStatus::Open,
            AttemptState::Done if rejection.is_some() => AttemptStatus::Rejected,
            AttemptState::Done => AttemptStatus::Done,
            AttemptState::Failed => AttemptStatus::Failed,
            AttemptState::Abandoned => AttemptStatus::Abandoned,
        },
        started_at: entry.started_at,
        ended_at: entry.ended_at,
        wake_at: if let Outcome::Sleeping { wake_at } = entry.outcome { Some(wake_at) } else { None },
        error: entry.outcome.error().map(str::to_owned).or(rejection),
        retry_at: entry.outcome.retry().map(|(at, _)| at),
        output: output.flatten().map(&mut truncate),
        raw_output: raw_output.flatten().map(&mut truncate),
        system: request.and_then(|(system, _)| system.as_deref()).map(&mut truncate),
        prompt: request.map(|(_, prompt)| truncate(prompt)),
        repair_of: repair.map(|repair| repair.attempt),
        repair_prompt: repair.map(|repair| truncate(&repair.prompt)),
        input_changed: entry.has_changed_input || renders_differently,
        truncated,
        call_id: call.map(|_| entry.token.clone()),
        model: call.map(|call| call.model.clone()),
        response_model: call.and_then(|call| call.response_model.clone()),
        fallback_model: call.and_then(|call| call.fallback_model.clone()),
        outcome: call.map(|call| call.outcome),
        cost_usd: call.and_then(|call| call.cost),
        reused_from: call
            .and_then(|call| call.reused_from.clone())
            .or_else(|| entry.http.as_ref()?.reused_from.clone()),
    }
}

/// The texts that were read from S3, by key.
struct LoadedTexts(HashMap<String, String>);

impl LoadedTexts {
    /// Reads the first `MAX_OBJECTS` objects that `entries` reference, until it has `MAX_LOADED_BYTES`.
    async fn load(stores: &Stores, entries: impl Iterator<Item = &JournalEntry>) -> Result<Self> {
        let mut reads = Vec::new();
        for entry in entries {
            let call_texts = entry.call.iter().flat_map(|call| call.request.iter().chain(&call.raw_output));
            for text in entry.outcome.output().into_iter().chain(call_texts) {
                if let StoredText::Ref(key) = text
                    && reads.len() < MAX_OBJECTS
                {
                    reads.push(async move { anyhow::Ok((key.clone(), stores.content.get_output(text).await?)) });
                }
            }
        }
        let (mut texts, mut bytes, mut reads) = (HashMap::new(), 0, stream::iter(reads).buffered(4));
        while bytes < MAX_LOADED_BYTES
            && let Some((key, text)) = reads.try_next().await?
        {
            bytes += text.len();
            texts.insert(key, text);
        }
        Ok(Self(texts))
    }

    fn get_text<'a>(&'a self, stored: &'a StoredText) -> Option<&'a str> {
        match stored {
            StoredText::Text(text) => Some(text),
            StoredText::Ref(key) => self.0.get(key).map(String::as_str),
        }
    }
}
