//! OpenAI's Responses API.

use jobspine::{
    ReasoningEffort,
    config::Model,
    llm::{Api, Part, Request, ToolCall},
};
use serde_json::{Value, json};

use super::{collect_nonempty, get_text, list_items, list_parts, output::RawOutput};

pub fn build_body(model: &Model, request: &Request, effort: Option<ReasoningEffort>) -> Value {
    let input = request.messages.iter().flat_map(|message| {
        list_parts(message, Api::Responses).map(|part| match part {
            Part::Text(text) => json!({"type": "message", "role": message.role, "content": text}),
            Part::ToolCall(ToolCall { id, name, arguments, .. }) => {
                json!({"type": "function_call", "call_id": id, "name": name, "arguments": arguments})
            }
            Part::ToolResult { call_id, content, .. } => {
                json!({"type": "function_call_output", "call_id": call_id, "output": content})
            }
            Part::Opaque { block, .. } => block.clone(),
        })
    });
    let text = request
        .output_schema
        .as_ref()
        .map(|schema| json!({"format": {"type": "json_schema", "name": "output", "strict": true, "schema": schema}}));
    let tools = request.tools.iter().map(|tool| {
        json!({
            "type": "function", "name": tool.name, "description": tool.description, "parameters": tool.parameters,
            "strict": false,
        })
    });
    json!({
        "model": model.model,
        "instructions": request.system,
        "input": Vec::from_iter(input),
        "max_output_tokens": request.max_tokens,
        "temperature": request.temperature,
        "reasoning": effort.map(|effort| json!({"effort": effort})),
        "text": text,
        "tools": collect_nonempty(tools),
        "store": false,
    })
}

pub fn parse_body(body: &Value) -> RawOutput<'_> {
    let (mut parts, mut refusal) = (Vec::new(), None);
    for item in list_items(&body["output"]) {
        match item["type"].as_str() {
            // Commentary is what the model says while it works, and is not a part of its result.
            Some("message") if item["phase"] != "commentary" => {
                for block in list_items(&item["content"]) {
                    let text = block["text"].as_str().filter(|_| block["type"] != "reasoning_text");
                    parts.extend(text.map(|text| Part::Text(text.to_owned())));
                    refusal = block["refusal"].as_str().or(refusal);
                }
            }
            Some("function_call") => parts.push(Part::ToolCall(ToolCall {
                id: get_text(&item["call_id"]),
                name: get_text(&item["name"]),
                arguments: get_text(&item["arguments"]),
                extra_content: None,
            })),
            _ => parts.push(Part::Opaque { api: Api::Responses, block: item.clone() }),
        }
    }
    let stop_reason =
        Some(&body["incomplete_details"]["reason"]).filter(|it| it.is_string()).unwrap_or(&body["status"]);
    RawOutput { parts, refusal, stop_reason, service_tier: &body["service_tier"] }
}
