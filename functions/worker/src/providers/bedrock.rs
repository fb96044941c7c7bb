//! Bedrock's Converse API.

use jobspine::{
    ReasoningEffort,
    llm::{Api, Message, Part, Request, ToolCall},
};
use serde_json::{Value, json};

use super::{collect_nonempty, get_text, list_items, list_parts, output::RawOutput, remove_nulls};

pub fn build_body(request: &Request, effort: Option<ReasoningEffort>) -> Value {
    let format = request.output_schema.as_ref().map(|schema| {
        json!({"type": "json_schema", "structure": {"jsonSchema": {"name": "output", "schema": schema.to_string()}}})
    });
    let tools = request.tools.iter().map(|tool| {
        json!({"toolSpec": {"name": tool.name, "description": tool.description, "inputSchema": {"json": tool.parameters}}})
    });
    json!({
        "system": request.system.as_ref().map(|system| json!([{"text": system}])),
        "messages": Vec::from_iter(request.messages.iter().map(encode_message)),
        "inferenceConfig": remove_nulls(json!({"maxTokens": request.max_tokens, "temperature": request.temperature})),
        "outputConfig": remove_nulls(json!({"textFormat": format, "effort": effort})),
        "toolConfig": remove_nulls(json!({"tools": collect_nonempty(tools)})),
    })
}

fn encode_message(message: &Message) -> Value {
    let blocks = list_parts(message, Api::Bedrock).map(|part| match part {
        Part::Text(text) => json!({"text": text}),
        Part::ToolCall(call) => {
            json!({"toolUse": {"toolUseId": call.id, "name": call.name, "input": call.parse_arguments()}})
        }
        Part::ToolResult { call_id, content, is_error } => {
            let status = if *is_error { "error" } else { "success" };
            json!({"toolResult": {"toolUseId": call_id, "content": [{"text": content}], "status": status}})
        }
        Part::Opaque { block, .. } => block.clone(),
    });
    json!({"role": message.role, "content": Vec::from_iter(blocks)})
}

pub fn parse_body(body: &Value) -> RawOutput<'_> {
    let parts = list_items(&body["output"]["message"]["content"]).iter().map(|block| {
        match (block["text"].as_str(), block.get("toolUse")) {
            (Some(text), _) => Part::Text(text.to_owned()),
            (None, Some(call)) => Part::ToolCall(ToolCall {
                id: get_text(&call["toolUseId"]),
                name: get_text(&call["name"]),
                arguments: call["input"].to_string(),
                extra_content: None,
            }),
            (None, None) => Part::Opaque { api: Api::Bedrock, block: block.clone() },
        }
    });
    let (stop_reason, service_tier) = (&body["stopReason"], &body["serviceTier"]["type"]);
    RawOutput { parts: parts.collect(), refusal: None, stop_reason, service_tier }
}
