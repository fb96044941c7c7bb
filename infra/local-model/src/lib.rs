//! SmolLM2-135M-Instruct on candle, behind an OpenAI-compatible route, so that the worker has no special case for it.

mod files;
mod generate;

use std::sync::Arc;

use anyhow::{Context, Result};
use axum::{
    Json, Router,
    extract::{DefaultBodyLimit, State},
    http::StatusCode,
    routing::post,
};
use serde_json::{Value, json};
use tokio::sync::{Mutex, OnceCell};

use crate::generate::{ChatRequest, Generator};

pub const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

const MODEL_UNAVAILABLE_MESSAGE: &str = "the embedded model is unavailable. Either set JOBSPINE_MODEL_DIR to a directory with its \
    config.json, tokenizer.json and model.safetensors, or name another provider: run `jobspine init`, and in \
    jobspine.toml give the model `provider = \"openai\"`, with its `model`, `base_url` and `price`";

/// The embedded model, which is downloaded and loaded on first use.
pub struct LocalModel {
    client: reqwest::Client,
    generator: OnceCell<Arc<Mutex<Generator>>>,
}

impl LocalModel {
    /// `client` must follow redirects.
    pub fn new(client: reqwest::Client) -> Arc<Self> {
        Arc::new(Self { client, generator: OnceCell::new() })
    }

    pub async fn load(&self) -> Result<()> {
        self.get_or_load_generator().await.map(drop)
    }

    async fn get_or_load_generator(&self) -> Result<Arc<Mutex<Generator>>> {
        let load = || async {
            let model_directory = files::fetch_model_files(&self.client).await?;
            let error_message =
                format!("the files in {} are not the model's; delete or replace them", model_directory.display());
            let generator =
                tokio::task::spawn_blocking(move || Generator::load(&model_directory)).await?.context(error_message)?;
            anyhow::Ok(Arc::new(Mutex::new(generator)))
        };
        self.generator.get_or_try_init(load).await.cloned().context(MODEL_UNAVAILABLE_MESSAGE)
    }

    pub fn router(self: &Arc<Self>) -> Router {
        Router::new()
            .route("/v1/chat/completions", post(create_chat_completion))
            .layer(DefaultBodyLimit::disable())
            .with_state(self.clone())
    }
}

async fn create_chat_completion(
    State(model): State<Arc<LocalModel>>,
    Json(request): Json<ChatRequest>,
) -> (StatusCode, Json<Value>) {
    // Spawned, so that a download continues if the request that started it is cancelled.
    let generation_task = tokio::spawn(async move {
        let generator = model.get_or_load_generator().await?.lock_owned().await;
        tokio::task::spawn_blocking(move || generator.generate_completion(&request)).await?
    });
    match generation_task.await.map_err(anyhow::Error::from).flatten() {
        Ok(completion) => (StatusCode::OK, Json(completion)),
        // A 400 is not retried: the same request would fail in the same way.
        Err(error) => (StatusCode::BAD_REQUEST, Json(json!({"error": {"message": format!("{error:#}")}}))),
    }
}
