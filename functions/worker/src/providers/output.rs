//! Interprets a 2xx body. Every spelling of a stop reason and of a service tier is listed here.

use jobspine::{
    llm::{Api, Message, ModelOutput, Part, Role, StopReason},
    model::ServiceTier,
};
use serde_json::Value;

use super::{anthropic, bedrock, chat, errors::ErrorResponse, responses, usage::parse_usage};

const STOP_REASONS: [(StopReason, &str); 5] = [
    (
        StopReason::Finished,
        "stop eos eos_token end end_turn end_of_turn endoftext stop_sequence complete completed finished normal",
    ),
    (StopReason::ToolUse, "tool_calls tool_call tool_use function_call"),
    (
        StopReason::Truncated,
        "length max_tokens max_output_tokens max_length model_length token_limit model_context_window_exceeded",
    ),
    (
        StopReason::Refused,
        "refusal content_filter content_filtered guardrail_intervened safety recitation prohibited_content blocklist \
         spii sensitive",
    ),
    (
        StopReason::Interrupted,
        "error failed abort aborted cancelled canceled timeout network_error server_error engine_overloaded \
         insufficient_system_resource malformed_model_output malformed_tool_use malformed_function_call \
         schema_enforcement_failed",
    ),
];
/// Anthropic does not bill a refusal in these categories, or in none, if it precedes all output.
const UNBILLED_REFUSAL_CATEGORIES: [&str; 3] = ["cyber", "cryptanalysis", "general_harms"];
const BILLED_REFUSAL_CATEGORIES: [&str; 3] = ["bio", "frontier_llm", "reasoning_extraction"];

/// What an API's module finds in a body.
pub struct RawOutput<'a> {
    pub parts: Vec<Part>,
    pub refusal: Option<&'a str>,
    pub stop_reason: &'a Value,
    pub service_tier: &'a Value,
}

pub enum Parsed {
    Output(ModelOutput),
    UnbilledRefusal(String),
    /// The body has no content, and either no usage or an error about the account.
    Nothing,
}

/// `error` is an error that the body has beside its content.
pub fn parse_output(api: Api, body: &Value, error: Option<&ErrorResponse>) -> Parsed {
    let RawOutput { mut parts, refusal, stop_reason, service_tier } = match api {
        Api::Chat => chat::parse_body(body),
        Api::Responses => responses::parse_body(body),
        Api::Anthropic => anthropic::parse_body(body),
        Api::Bedrock => bedrock::parse_body(body),
    };
    let refusal = refusal.filter(|refusal| !refusal.is_empty());
    parts.extend(refusal.map(|refusal| Part::Text(refusal.to_owned())));
    let has_content = parts.iter().any(|part| part.as_text() != Some(""));
    let mut usage = parse_usage(api, &body["usage"]).filter(|usage| usage.tokens.output > 0 || !has_content);
    let reason = stop_reason.as_str().unwrap_or_default();
    let has_account_error = error.is_some_and(ErrorResponse::is_about_account);
    if !has_content
        && (usage.is_none() || has_account_error)
        && (error.is_some() || (parts.is_empty() && reason.is_empty()))
    {
        return Parsed::Nothing;
    }
    if reason == "refusal" && !has_content && usage.is_none_or(|usage| usage.tokens.output == 0) {
        let category = body["stop_details"]["category"].as_str();
        if api == Api::Anthropic && category.is_none_or(|category| UNBILLED_REFUSAL_CATEGORIES.contains(&category)) {
            let category = category.unwrap_or("none");
            return Parsed::UnbilledRefusal(format!(
                "the request was refused (stop reason `refusal`, category `{category}`)"
            ));
        }
        usage = usage.filter(|_| category.is_some_and(|category| BILLED_REFUSAL_CATEGORIES.contains(&category)));
    }
    let has_tool_call = parts.iter().any(|part| matches!(part, Part::ToolCall(_)));
    let (stop_reason, stop_detail) = match (error, parse_stop_reason(reason)) {
        (Some(error), _) if error.is_refusal() => (StopReason::Refused, error.message.as_str()),
        (Some(error), _) => (StopReason::Interrupted, error.message.as_str()),
        (None, _) if parts.is_empty() && reason.is_empty() => (StopReason::Interrupted, "it has no message"),
        (None, _) if refusal.is_some() => (StopReason::Refused, "refusal"),
        (None, StopReason::Finished) if has_tool_call => (StopReason::ToolUse, reason),
        (None, stop_reason) => (stop_reason, reason),
    };
    Parsed::Output(ModelOutput {
        message: Message { role: Role::Assistant, parts },
        stop_reason,
        stop_detail: stop_detail.to_owned(),
        usage,
        service_tier: parse_service_tier(service_tier),
        response_model: body["model"].as_str().filter(|name| !name.is_empty()).map(|it| it.chars().take(200).collect()),
    })
}

fn parse_stop_reason(reason: &str) -> StopReason {
    // Gemini appends a cause, as in `content_filter: PROHIBITED_CONTENT`.
    let name = reason.split(':').next().unwrap_or_default().trim().to_ascii_lowercase();
    let is_listed = |names: &str| name.is_empty() || names.split(' ').any(|listed| listed == name);
    STOP_REASONS.iter().find(|(_, names)| is_listed(names)).map_or(StopReason::Unrecognized, |(reason, _)| *reason)
}

fn parse_service_tier(tier: &Value) -> Option<ServiceTier> {
    match tier.as_str().unwrap_or_default().to_ascii_lowercase().as_str() {
        "" | "standard" | "default" | "auto" | "on_demand" => Some(ServiceTier::Standard),
        "flex" => Some(ServiceTier::Flex),
        "batch" => Some(ServiceTier::Batch),
        _ => None,
    }
}
