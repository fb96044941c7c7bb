//! A provider-neutral conversation. These types are hashed as part of a request, so their encoding is frozen.

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// A wire format.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Api {
    #[serde(rename = "chat")]
    Chat,
    #[serde(rename = "responses")]
    Responses,
    #[serde(rename = "anthropic")]
    Anthropic,
    #[serde(rename = "bedrock")]
    Bedrock,
}

/// The system prompt is not a message, so a conversation cannot set it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    #[serde(rename = "user")]
    User,
    #[serde(rename = "assistant")]
    Assistant,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Message {
    pub role: Role,
    pub parts: Vec<Part>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Part {
    #[serde(rename = "text")]
    Text(String),
    #[serde(rename = "tool_call")]
    ToolCall(ToolCall),
    #[serde(rename = "tool_result")]
    ToolResult { call_id: String, content: String, is_error: bool },
    /// A block, such as signed reasoning, that is sent back unchanged to the API that wrote it, and to no other.
    #[serde(rename = "opaque")]
    Opaque { api: Api, block: Value },
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ToolCall {
    pub id: String,
    pub name: String,
    /// JSON text as the model wrote it, which may be invalid.
    pub arguments: String,
    /// Provider data that is sent back with the call, such as Gemini's thought signature.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub extra_content: Option<Value>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Tool {
    pub name: String,
    pub description: String,
    /// A JSON Schema.
    pub parameters: Value,
}

impl ToolCall {
    /// For the APIs that take the arguments as an object. Invalid JSON becomes an empty one.
    pub fn parse_arguments(&self) -> serde_json::Map<String, Value> {
        serde_json::from_str(&self.arguments).unwrap_or_default()
    }
}

impl Part {
    pub fn as_text(&self) -> Option<&str> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }

    pub(super) fn count_bytes(&self) -> usize {
        match self {
            Self::Text(text) => text.len(),
            other => serde_json::to_vec(other).expect("a part has no non-string map keys").len(),
        }
    }
}

impl Message {
    pub fn from_text(role: Role, text: impl Into<String>) -> Self {
        Self { role, parts: vec![Part::Text(text.into())] }
    }

    pub fn join_text(&self) -> String {
        self.parts.iter().filter_map(Part::as_text).collect()
    }
}
