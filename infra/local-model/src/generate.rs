use std::path::Path;

use anyhow::{Context, Error, Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::{
    generation::LogitsProcessor,
    models::llama::{Cache, Config, Llama, LlamaConfig},
    utils::apply_repeat_penalty,
};
use serde::Deserialize;
use serde_json::{Value, json};
use tokenizers::{DecodeOptions, EncodeOptions, Tokenizer};

const DEFAULT_SYSTEM: &str = "You are a helpful assistant.";
/// Attention's memory grows with the square of the prompt's length.
const PROMPT_TOKENS: usize = 4096;
/// Without a penalty, a model this small repeats itself until it reaches `max_tokens`.
const REPEAT_PENALTY: f32 = 1.15;

#[derive(Deserialize)]
pub struct ChatRequest {
    messages: Vec<Message>,
    max_tokens: usize,
    temperature: Option<f64>,
    response_format: Option<Value>,
}

impl ChatRequest {
    /// The model has no JSON mode, so the response is prefilled up to the schema's first property. Generation stops
    /// when the object is complete.
    fn get_json_prefix(&self) -> Option<String> {
        let first = self.response_format.as_ref()?["json_schema"]["schema"]["properties"].as_object()?.keys().next()?;
        Some(format!("{{{}:", json!(first)))
    }
}

fn parse_leading_json(text: &str) -> Option<String> {
    Some(serde_json::Deserializer::from_str(text).into_iter::<Value>().next()?.ok()?.to_string())
}

#[derive(Deserialize)]
struct Message {
    role: String,
    content: String,
}

pub struct Generator {
    model: Llama,
    config: Config,
    tokenizer: Tokenizer,
    turn_start: u32,
    turn_end: u32,
}

impl Generator {
    pub fn load(directory: &Path) -> Result<Self> {
        let read = |name: &str| {
            std::fs::read(directory.join(name)).with_context(|| format!("reading {name} in {}", directory.display()))
        };
        let config = serde_json::from_slice::<LlamaConfig>(&read("config.json")?)
            .context("reading config.json")?
            .into_config(false);
        let tokenizer =
            tokenizers::from_bytes(read("tokenizer.json")?).map_err(Error::msg).context("reading tokenizer.json")?;
        let token = |text| tokenizer.token_to_id(text).context("the tokenizer has no chat tokens");
        let (turn_start, turn_end) = (token("<|im_start|>")?, token("<|im_end|>")?);
        let weights = VarBuilder::from_buffered_safetensors(read("model.safetensors")?, DType::F32, &Device::Cpu);
        let model = Llama::load(weights.context("reading model.safetensors")?, &config)?;
        Ok(Self { model, config, tokenizer, turn_start, turn_end })
    }

    fn encode(&self, text: &str) -> Result<Vec<u32>> {
        // Tenant text that spells a control token is encoded as ordinary text.
        let options = EncodeOptions::no_specials().with_encode_special_tokens(true);
        let encodings = self.tokenizer.encode(text, &options).wait().map_err(Error::msg)?;
        Ok(encodings.iter().flat_map(|encoding| encoding.ids()).copied().collect())
    }

    /// The conversation in the model's ChatML form, up to the start of the response.
    fn encode_prompt(&self, request: &ChatRequest) -> Result<Vec<u32>> {
        let (system, turns): (Vec<_>, Vec<_>) = request.messages.iter().partition(|message| message.role == "system");
        let mut system = system.first().map_or(DEFAULT_SYSTEM, |message| &message.content).to_owned();
        if let Some(format) = &request.response_format {
            system += &format!("\nAnswer with JSON only, that fits this schema: {}", format["json_schema"]["schema"]);
        }
        let mut tokens = Vec::new();
        for (role, content) in
            [("system", &system)].into_iter().chain(turns.iter().map(|it| (it.role.as_str(), &it.content)))
        {
            ensure!(
                content.len() <= PROMPT_TOKENS * 32,
                "the prompt is over the embedded model's {PROMPT_TOKENS} tokens"
            );
            tokens.extend(
                [
                    vec![self.turn_start],
                    self.encode(&format!("{role}\n{content}"))?,
                    vec![self.turn_end],
                    self.encode("\n")?,
                ]
                .concat(),
            );
        }
        tokens.extend([vec![self.turn_start], self.encode("assistant\n")?].concat());
        ensure!(tokens.len() <= PROMPT_TOKENS, "the prompt is over the embedded model's {PROMPT_TOKENS} tokens");
        Ok(tokens)
    }

    /// Generates a chat completion.
    pub fn generate_completion(&self, request: &ChatRequest) -> Result<Value> {
        let prefix = request.get_json_prefix();
        let prompt = [self.encode_prompt(request)?, self.encode(prefix.as_deref().unwrap_or_default())?].concat();
        let options = DecodeOptions::default().with_skip_special_tokens(true);
        let decode = |tokens: &[u32]| self.tokenizer.decode(tokens, &options).map_err(Error::msg);
        let mut json = None;
        let limit = request.max_tokens.min(self.config.max_position_embeddings.saturating_sub(prompt.len()));
        let config = Config { max_position_embeddings: prompt.len() + limit, ..self.config.clone() };
        let mut cache = Cache::new(true, DType::F32, &config, &Device::Cpu)?;
        let mut sampler = LogitsProcessor::new(fastrand::u64(..), request.temperature, None);
        let (mut output, mut input, mut position) = (Vec::new(), prompt.clone(), 0);
        while json.is_none() && output.len() < limit && output.last() != Some(&self.turn_end) {
            let logits =
                self.model.forward(&Tensor::new(&input[..], &Device::Cpu)?.unsqueeze(0)?, position, &mut cache)?;
            let recent = &output[output.len().saturating_sub(64)..];
            let token = sampler.sample(&apply_repeat_penalty(&logits.squeeze(0)?, REPEAT_PENALTY, recent)?)?;
            output.push(token);
            if let Some(prefix) = &prefix {
                json = parse_leading_json(&format!("{prefix}{}", decode(&output)?));
            }
            (position, input) = (position + input.len(), vec![token]);
        }
        let is_complete = json.is_some() || output.last() == Some(&self.turn_end);
        let text = json.unwrap_or(prefix.unwrap_or_default() + &decode(&output)?);
        let finish_reason = if is_complete { "stop" } else { "length" };
        Ok(json!({
            "choices": [{"message": {"role": "assistant", "content": text.trim()}, "finish_reason": finish_reason}],
            "usage": {"prompt_tokens": prompt.len(), "completion_tokens": output.len()},
        }))
    }
}
