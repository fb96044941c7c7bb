//! OpenAI's Chat Completions API, and compatible servers.

use jobspine::{
    ReasoningEffort,
    config::Model,
    llm::{Api, Message, Part, Request, Role, ToolCall},
};
use serde_json::{Map, Value, json};

use super::{add_missing_members, collect_nonempty, get_text, list_items, list_parts, output::RawOutput, remove_nulls};

/// The members of a message in which compatible servers return reasoning.
const REASONING_FIELDS: [&str; 4] = ["reasoning_content", "reasoning", "reasoning_details", "thinking_blocks"];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TokenLimitField {
    MaxTokens,
    MaxCompletionTokens,
}

pub fn build_body(model: &Model, request: &Request, effort: Option<ReasoningEffort>, field: TokenLimitField) -> Value {
    let system = request.system.iter().map(|system| json!({"role": "system", "content": system}));
    let format = request.output_schema.as_ref().map(
        |schema| json!({"type": "json_schema", "json_schema": {"name": "output", "strict": true, "schema": schema}}),
    );
    let limit_key = match field {
        TokenLimitField::MaxTokens => "max_tokens",
        TokenLimitField::MaxCompletionTokens => "max_completion_tokens",
    };
    json!({
        "model": model.model,
        "messages": Vec::from_iter(system.chain(request.messages.iter().flat_map(encode_message))),
        limit_key: request.max_tokens,
        "temperature": request.temperature,
        "reasoning_effort": effort,
        "response_format": format,
        "tools": collect_nonempty(request.tools.iter().map(|tool| json!({"type": "function", "function": tool}))),
    })
}

/// Each tool result is a message of its own.
fn encode_message(message: &Message) -> Vec<Value> {
    let (mut messages, mut calls, mut echoed) = (Vec::new(), Vec::new(), json!({}));
    for part in list_parts(message, Api::Chat) {
        match part {
            Part::Text(_) => {}
            Part::ToolCall(ToolCall { id, name, arguments, extra_content }) => calls.push(remove_nulls(json!({
                "id": id, "type": "function", "function": {"name": name, "arguments": arguments},
                "extra_content": extra_content,
            }))),
            Part::ToolResult { call_id, content, .. } => {
                messages.push(json!({"role": "tool", "tool_call_id": call_id, "content": content}));
            }
            Part::Opaque { block, .. } => add_missing_members(&mut echoed, block),
        }
    }
    let text = message.parts.iter().any(|part| part.as_text().is_some()).then(|| message.join_text());
    if text.is_some() || message.role == Role::Assistant {
        let calls = collect_nonempty(calls.into_iter());
        let mut encoded = remove_nulls(json!({"role": message.role, "content": text, "tool_calls": calls}));
        add_missing_members(&mut encoded, &echoed);
        messages.push(encoded);
    }
    messages
}

pub fn parse_body(body: &Value) -> RawOutput<'_> {
    let (choice, mut parts) = (&body["choices"][0], Vec::new());
    let (message, mut refusal) = (&choice["message"], choice["message"]["refusal"].as_str());
    let is_present = |value: &&Value| {
        !value.is_null() && value.as_str().is_none_or(|text| !text.trim().is_empty()) && **value != json!([])
    };
    let reasoning =
        REASONING_FIELDS.map(|field| Some((field.to_owned(), message.get(field).filter(is_present)?.clone())));
    let reasoning = Map::from_iter(reasoning.into_iter().flatten());
    parts.extend((!reasoning.is_empty()).then(|| Part::Opaque { api: Api::Chat, block: reasoning.into() }));
    let content = choice.get("text").filter(|_| message.is_null()).unwrap_or(&message["content"]);
    for block in content.as_array().map_or(std::slice::from_ref(content), Vec::as_slice) {
        let is_text = matches!(block["type"].as_str(), None | Some("text" | "output_text")) && block["thought"] != true;
        parts.extend(
            block.as_str().or(block["text"].as_str().filter(|_| is_text)).map(|text| Part::Text(text.to_owned())),
        );
        refusal = block["refusal"].as_str().or(refusal);
    }
    parts.extend(list_items(&message["tool_calls"]).iter().map(|call| {
        let arguments = &call["function"]["arguments"];
        Part::ToolCall(ToolCall {
            id: get_text(&call["id"]),
            name: get_text(&call["function"]["name"]),
            arguments: arguments.as_str().map_or_else(|| arguments.to_string(), str::to_owned),
            extra_content: call.get("extra_content").cloned(),
        })
    }));
    RawOutput { parts, refusal, stop_reason: &choice["finish_reason"], service_tier: &body["service_tier"] }
}
