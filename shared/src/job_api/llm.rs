use std::time::Duration;

use futures::future::BoxFuture;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::Job;
use crate::{
    config::{ReasoningEffort, list_fallback_chain},
    llm::{LlmCall, Message, Request, Role},
    model::{Error, OrFatal, Result},
};

/// A model call, built by [`Job::llm`]. It counts against the job's budget and is recorded in the cost ledger. Its
/// response is stored, so a replay does not pay for it again.
///
/// Await it for the response text, or finish with [`json`](Self::json) for a validated value.
///
/// ```
/// use jobspine::{Job, Result};
///
/// #[derive(serde::Deserialize, schemars::JsonSchema)]
/// struct Sentiment {
///     is_positive: bool,
/// }
///
/// async fn classify(job: Job, review: String) -> Result<bool> {
///     let call = job.llm("classify", "fast").system("Classify the review.").prompt(review).max_tokens(50);
///     Ok(call.json::<Sentiment>().await?.is_positive)
/// }
/// # jobspine::Registry::new().job("classify", classify);
/// ```
#[must_use = "a call does nothing until it is awaited"]
pub struct Llm {
    job: Job,
    name: String,
    model: String,
    pub(crate) request: Request,
    pub(crate) timeout: Option<Duration>,
}

impl Job {
    /// Builds a step that calls `model`, an entry of `[models]` in the job's definition.
    pub fn llm(&self, name: impl Into<String>, model: impl Into<String>) -> Llm {
        Llm {
            job: self.clone(),
            name: name.into(),
            model: model.into(),
            request: Request::from_prompt(""),
            timeout: None,
        }
    }
}

impl Llm {
    /// Sets the user message.
    pub fn prompt(mut self, prompt: impl Into<String>) -> Self {
        self.request.messages = vec![Message::from_text(Role::User, prompt)];
        self
    }

    /// Sets the system prompt. There is none by default.
    pub fn system(mut self, system: impl Into<String>) -> Self {
        self.request.system = Some(system.into());
        self
    }

    /// Sets the limit on output tokens, 1,024 by default. Reasoning counts toward it. A truncated response is billed,
    /// and fails the step.
    pub fn max_tokens(mut self, max_tokens: u32) -> Self {
        self.request.max_tokens = max_tokens;
        self
    }

    /// Sets the sampling temperature. By default the provider chooses it.
    pub fn temperature(mut self, temperature: f64) -> Self {
        self.request.temperature = Some(temperature);
        self
    }

    /// Overrides the model's `reasoning_effort`.
    pub fn reasoning_effort(mut self, effort: ReasoningEffort) -> Self {
        self.request.reasoning_effort = Some(effort);
        self
    }

    /// Sets the timeout of one attempt, which is capped at 13 minutes. The default is one minute, plus one second per
    /// 20 of `max_tokens`.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Requests JSON that matches the schema of `T`, in the provider's schema mode where that can express it. A
    /// response that violates the schema uses an attempt, and is shown to the model with its violations.
    pub async fn json<T: DeserializeOwned + JsonSchema>(self) -> Result<T> {
        let mut schema = schemars::schema_for!(T);
        schema.remove("$schema");
        self.json_with(schema.to_value()).await
    }

    /// Like [`json`](Self::json), with an explicit JSON Schema.
    pub async fn json_with<T: DeserializeOwned>(mut self, schema: Value) -> Result<T> {
        self.request.output_schema = Some(schema);
        self.run_call(|text| Ok(serde_json::from_str(text)?)).await
    }

    async fn run_call<T>(self, parse: impl Fn(&str) -> anyhow::Result<T>) -> Result<T> {
        let Self { job, name, model, request, timeout } = self;
        let chain = list_fallback_chain(&job.definition().models, &model);
        let Some(client) = job.0.llm.as_ref().filter(|_| !chain.is_empty()) else {
            return Err(Error::fatal(format!("the job's definition has no model `{model}`")).in_step(&name));
        };
        let call = LlmCall::new(client, chain, request, timeout, parse).or_fatal();
        job.run_step(&name, call.map_err(|error| error.in_step(&name))?).await
    }
}

impl IntoFuture for Llm {
    type Output = Result<String>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.run_call(|text| Ok(text.to_owned())))
    }
}
