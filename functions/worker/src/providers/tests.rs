use jobspine::llm::{Role, StopReason, Tool};

use super::*;

/// An OpenAI model, with `fields` replacing its defaults.
pub fn build_model(fields: Value) -> Model {
    let mut model = fields;
    let price = json!({"ref": "test", "input": "1", "output": "2"});
    add_missing_members(&mut model, &json!({"provider": "openai", "model": "m", "max_concurrency": 1, "price": price}));
    serde_json::from_value(model).unwrap()
}

#[test]
fn extra_body_is_merged_at_every_depth_and_overrides_nothing() {
    let extra_body = json!({"top_p": 0.9, "temperature": 2, "reasoning": {"summary": "auto", "effort": "max"}});
    let model = build_model(json!({"api_type": "responses", "reasoning_effort": "high", "extra_body": extra_body}));
    let effort = Some(jobspine::ReasoningEffort::XHigh);
    let request = Request { temperature: Some(1.0), reasoning_effort: effort, ..Request::from_prompt("hi") };
    assert_eq!(
        build_body(&model, &request, TokenLimitField::MaxTokens),
        json!({
            "model": "m", "input": [{"type": "message", "role": "user", "content": "hi"}], "max_output_tokens": 1024, "temperature": 1.0,
            "reasoning": {"effort": "xhigh", "summary": "auto"}, "store": false, "top_p": 0.9,
        })
    );
}

#[test]
fn a_tool_call_and_its_reasoning_are_echoed_unchanged_and_only_to_their_own_api() {
    let chat_call = json!({"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}, "extra_content": {"k": "signed"}});
    let chat = json!({"role": "assistant", "tool_calls": [chat_call], "reasoning_details": ["signed"]});
    let items = json!([
        {"type": "reasoning", "encrypted_content": "signed"},
        {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
    ]);
    let blocks =
        json!([{"type": "thinking", "signature": "signed"}, {"type": "tool_use", "id": "c", "name": "f", "input": {}}]);
    let converse = json!({"role": "assistant", "content": [
        {"reasoningContent": {"redactedContent": "signed"}}, {"toolUse": {"toolUseId": "c", "name": "f", "input": {}}},
    ]});
    let tool = Tool { name: "f".into(), description: "d".into(), parameters: json!({"type": "object"}) };
    for (fields, body, expected_turns) in [
        (
            json!({"api_type": "chat"}),
            json!({"choices": [{"message": chat, "finish_reason": "tool_calls"}]}),
            json!([chat, {"role": "tool", "tool_call_id": "c", "content": "r"}]),
        ),
        (
            json!({}),
            json!({"output": items, "status": "completed"}),
            json!([items[0], items[1], {"type": "function_call_output", "call_id": "c", "output": "r"}]),
        ),
        (
            json!({"provider": "anthropic"}),
            json!({"content": blocks, "stop_reason": "tool_use"}),
            json!([
                {"role": "assistant", "content": blocks},
                {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "r", "is_error": false}]},
            ]),
        ),
        (
            json!({"provider": "bedrock"}),
            json!({"output": {"message": converse}, "stopReason": "tool_use"}),
            json!([
                converse,
                {"role": "user", "content": [{"toolResult": {"toolUseId": "c", "content": [{"text": "r"}], "status": "success"}}]},
            ]),
        ),
    ] {
        let (model, mut request) =
            (build_model(fields), Request { tools: vec![tool.clone()], ..Request::from_prompt("hi") });
        let api = request.select_api(&model);
        let output::Parsed::Output(output) = output::parse_output(api, &body, None) else { panic!("{body}") };
        assert_eq!(output.stop_reason, StopReason::ToolUse);
        let result = Part::ToolResult { call_id: "c".into(), content: "r".into(), is_error: false };
        request.messages.extend([output.message, Message { role: Role::User, parts: vec![result] }]);
        let sent = build_body(&model, &request, TokenLimitField::MaxTokens);
        assert_eq!(
            json!(list_items(&sent[if api == Api::Responses { "input" } else { "messages" }])[1..]),
            expected_turns
        );
        assert!(sent.to_string().contains(r#""name":"f","description":"d""#), "{sent}");
        let other = build_model(json!({"provider": if api == Api::Bedrock { "anthropic" } else { "bedrock" }}));
        assert!(!build_body(&other, &request, TokenLimitField::MaxTokens).to_string().contains("signed"));
    }
}
