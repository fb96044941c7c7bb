//! Anthropic's Messages API.

use jobspine::{
    ReasoningEffort,
    config::Model,
    llm::{Api, Message, Part, Request, ToolCall},
};
use serde_json::{Value, json};

use super::{collect_nonempty, get_text, list_items, list_parts, output::RawOutput, remove_nulls};

/// The only value that recent models accept. It is omitted, because their API no longer has the parameter.
const DEFAULT_TEMPERATURE: f64 = 1.0;

pub fn build_body(model: &Model, request: &Request, effort: Option<ReasoningEffort>) -> Value {
    let is_reasoning_disabled = effort == Some(ReasoningEffort::None);
    let format = request.output_schema.as_ref().map(|schema| json!({"type": "json_schema", "schema": schema}));
    let tools = (request.tools.iter())
        .map(|tool| json!({"name": tool.name, "description": tool.description, "input_schema": tool.parameters}));
    json!({
        "model": model.model,
        "system": request.system,
        "messages": Vec::from_iter(request.messages.iter().map(encode_message)),
        "max_tokens": request.max_tokens,
        "temperature": request.temperature.filter(|temperature| *temperature != DEFAULT_TEMPERATURE),
        "thinking": is_reasoning_disabled.then(|| json!({"type": "disabled"})),
        "output_config": remove_nulls(json!({"format": format, "effort": effort.filter(|_| !is_reasoning_disabled)})),
        "tools": collect_nonempty(tools),
    })
}

fn encode_message(message: &Message) -> Value {
    if let [Part::Text(text)] = &message.parts[..] {
        return json!({"role": message.role, "content": text});
    }
    let blocks = list_parts(message, Api::Anthropic).map(|part| match part {
        Part::Text(text) => json!({"type": "text", "text": text}),
        Part::ToolCall(call) => {
            json!({"type": "tool_use", "id": call.id, "name": call.name, "input": call.parse_arguments()})
        }
        Part::ToolResult { call_id, content, is_error } => {
            json!({"type": "tool_result", "tool_use_id": call_id, "content": content, "is_error": is_error})
        }
        Part::Opaque { block, .. } => block.clone(),
    });
    json!({"role": message.role, "content": Vec::from_iter(blocks)})
}

pub fn parse_body(body: &Value) -> RawOutput<'_> {
    let parts = list_items(&body["content"]).iter().map(|block| match block["type"].as_str() {
        Some("text") | None if block["text"].is_string() => Part::Text(get_text(&block["text"])),
        Some("tool_use") => Part::ToolCall(ToolCall {
            id: get_text(&block["id"]),
            name: get_text(&block["name"]),
            arguments: block["input"].to_string(),
            extra_content: None,
        }),
        _ => Part::Opaque { api: Api::Anthropic, block: block.clone() },
    });
    let parts = body["content"].as_str().map(|text| Part::Text(text.to_owned())).into_iter().chain(parts).collect();
    // Fast mode is priced as a tier of its own.
    let service_tier = &body["usage"][if body["usage"]["speed"] == "fast" { "speed" } else { "service_tier" }];
    RawOutput { parts, refusal: None, stop_reason: &body["stop_reason"], service_tier }
}
