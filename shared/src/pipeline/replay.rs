//! Renders a pipeline's past requests. They are not stored, because that would double the write cost of every call.

use std::{
    collections::{HashMap, HashSet},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use parking_lot::Mutex;
use serde_json::value::RawValue;

use super::interpreter::{Render, StepBackend, StepCall, StepOutput, run_steps};
use crate::{
    config::{Definition, Http, Prompt, Work, template::Scope},
    llm::Request,
    model::{Digest, Result},
    store::{JobRow, JournalEntry, Outcome, StoredText},
    submission::Submission,
};

/// A request as the definition renders it now. It was sent only if `request_sha256` equals the stored hash.
pub struct RenderedPrompt {
    pub request_sha256: Digest,
    /// False if an earlier output was not loaded. A different hash then does not mean that the request has changed.
    pub has_all_inputs: bool,
    pub system: Option<String>,
    pub prompt: String,
}

#[derive(Default)]
pub struct PastRequests {
    pub prompts: HashMap<String, RenderedPrompt>,
    /// The hash of each `http` step's request.
    pub http_sha256: HashMap<String, Digest>,
}

/// Renders the prompts of the steps in `step_names`, keeping at most `max_text_bytes` of each text.
///
/// `get_output` returns `None` for an output that the caller has not loaded. Rendering stops at the first error,
/// so later steps are absent from the result.
pub async fn replay_requests<'a>(
    definition: &Definition,
    row: &JobRow,
    payload: &[u8],
    entries: &'a [JournalEntry],
    get_output: &(dyn Fn(&'a StoredText) -> Option<&'a str> + Sync),
    step_names: &HashSet<&str>,
    max_text_bytes: usize,
) -> PastRequests {
    let Work::Pipeline(pipeline) = &definition.work else { return PastRequests::default() };
    let outputs = entries.iter().filter_map(|entry| match &entry.outcome {
        Outcome::Succeeded { output } => Some((entry.step.as_str(), get_output(output))),
        _ => None,
    });
    let backend = ReplayBackend {
        definition,
        outputs: outputs.collect(),
        step_names,
        max_text_bytes,
        has_unloaded_output: AtomicBool::default(),
        requests: Mutex::default(),
    };
    let replay = async {
        let mut scope =
            Scope::new(Submission::from_payload(payload)?.input, &row.job_id, row.get_first_run(), &row.tenant)?;
        run_steps(pipeline, None, &mut scope, &backend).await.map(drop)
    };
    // An error marks the point where the job itself stopped.
    let _ = replay.await;
    backend.requests.into_inner()
}

struct ReplayBackend<'a> {
    definition: &'a Definition,
    /// The last output of each step. The inner `None` is an output that was not loaded.
    outputs: HashMap<&'a str, Option<&'a str>>,
    step_names: &'a HashSet<&'a str>,
    max_text_bytes: usize,
    has_unloaded_output: AtomicBool,
    requests: Mutex<PastRequests>,
}

impl ReplayBackend<'_> {
    /// A step without an output is null, so the other items of its `for_each` are still rendered.
    fn get_output(&self, step: &str) -> StepOutput {
        let output = self.outputs.get(step).copied();
        self.has_unloaded_output.fetch_or(output == Some(None), Relaxed);
        Ok(output.flatten().map(str::to_owned))
    }
}

impl StepBackend for ReplayBackend<'_> {
    async fn compute_value(&self, step: StepCall<'_>, _: Render<'_, Box<RawValue>>) -> StepOutput {
        self.get_output(step.name)
    }

    async fn sleep(&self, _: StepCall<'_>, _: Duration) -> Result<()> {
        Ok(())
    }

    async fn send_http(&self, step: StepCall<'_>, request: &Http, body: Render<'_, Box<RawValue>>) -> StepOutput {
        if let Ok(body) = body() {
            self.requests.lock().http_sha256.insert(step.name.to_owned(), request.compute_sha256(body.get()));
        }
        self.get_output(step.name)
    }

    async fn call_model(&self, step: StepCall<'_>, prompt: &Prompt, request: Render<'_, Request>) -> StepOutput {
        if let Some(model) = self.definition.models.get(&prompt.model).filter(|_| self.step_names.contains(step.name)) {
            let request = request()?;
            let truncate = |text: &str| text[..text.floor_char_boundary(self.max_text_bytes)].to_owned();
            let (system, prompt) =
                (request.system.as_deref().map(truncate), truncate(request.get_prompt().unwrap_or_default()));
            let rendered = RenderedPrompt {
                request_sha256: request.compute_sha256(model),
                has_all_inputs: !self.has_unloaded_output.load(Relaxed),
                system,
                prompt,
            };
            self.requests.lock().prompts.insert(step.name.to_owned(), rendered);
        }
        // The last response of a step that is still retrying may not be JSON.
        let is_usable =
            |text: &String| prompt.output_schema.is_none() || serde_json::from_str::<&RawValue>(text).is_ok();
        Ok(self.get_output(step.name)?.filter(is_usable))
    }
}
