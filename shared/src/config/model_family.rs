//! What a model's name implies about the parameters that it accepts. The price list has no such data.

use super::ReasoningEffort;

type Version = (u32, u32);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ModelFamily {
    /// GPT-5 and later, and the o-series. They reject `max_tokens`.
    OpenAiReasoning {
        reasons_by_default: bool,
    },
    Claude(Version),
    Other,
}

/// Parses the leading `5`, `5.4` or `4-6` of `text`. A date after the major version is not a minor version.
fn parse_version(text: &str) -> Option<Version> {
    let mut numbers = text.split(['.', '-', '@', ':']).map(|part| part.parse().ok().filter(|number| *number < 30));
    Some((numbers.next()??, numbers.next().flatten().unwrap_or(0)))
}

impl ModelFamily {
    /// `name` may have a gateway's or Bedrock's prefix, such as `openai/` or `us.anthropic.`.
    pub fn from_name(name: &str) -> Self {
        let name = name.to_ascii_lowercase();
        if let Some((_, rest)) = name.split_once("claude-") {
            let version = parse_version(rest.trim_start_matches(|letter: char| !letter.is_ascii_digit()));
            return version.map_or(Self::Other, Self::Claude);
        }
        let name = name.rsplit('/').next().unwrap_or_default();
        if name.strip_prefix('o').and_then(parse_version).is_some() {
            return Self::OpenAiReasoning { reasons_by_default: true };
        }
        match name.split_once("gpt-").and_then(|(_, rest)| parse_version(rest)) {
            Some(version) if version.0 >= 5 && !name.contains("-chat") => {
                let is_specialized = name.contains("-pro") || name.contains("-codex");
                Self::OpenAiReasoning { reasons_by_default: is_specialized || !((5, 1)..=(5, 4)).contains(&version) }
            }
            _ => Self::Other,
        }
    }

    /// Whether the model is known to reason at this `effort`.
    pub fn is_reasoning(self, effort: Option<ReasoningEffort>) -> bool {
        match (self, effort) {
            (_, Some(effort)) => effort != ReasoningEffort::None,
            (Self::OpenAiReasoning { reasons_by_default }, None) => reasons_by_default,
            (Self::Claude(version), None) => version >= (5, 5),
            (Self::Other, None) => false,
        }
    }

    /// Returns the fix, if the model is known to reject `temperature`.
    pub fn find_temperature_fix(self, temperature: f64, effort: Option<ReasoningEffort>) -> Option<&'static str> {
        match self {
            _ if temperature == 1.0 => None,
            Self::OpenAiReasoning { .. } if self.is_reasoning(effort) => {
                Some("remove `temperature`, or set `reasoning_effort = \"none\"` if the model has that level")
            }
            Self::Claude(version) if version > (4, 6) => Some("remove `temperature`"),
            Self::Claude(_) if temperature > 1.0 => Some("use 0 to 1"),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_temperature_is_rejected_only_by_models_known_to_reject_it() {
        for (name, effort, temperature, is_rejected) in [
            ("gpt-6-luna", None, 0.2, true),
            ("gpt-6-luna", None, 1.0, false),
            ("gpt-6-luna", Some(ReasoningEffort::None), 0.2, false),
            ("openai/gpt-5-mini", None, 0.0, true),
            ("gpt-5-2025-08-07", None, 0.0, true),
            ("global.openai.gpt-6.1-sol", None, 0.0, true),
            ("gpt-5.4-mini", None, 0.2, false),
            ("gpt-5.4-mini", Some(ReasoningEffort::Low), 0.2, true),
            ("gpt-5-chat-latest", None, 0.2, false),
            ("o4-mini", None, 0.2, true),
            ("gpt-4o-mini", None, 0.2, false),
            ("gpt-35-turbo", None, 0.2, false),
            ("gpt-oss-120b", Some(ReasoningEffort::High), 0.2, false),
            ("olmo-2", None, 0.2, false),
            ("claude-haiku-5-5", None, 0.2, true),
            ("us.anthropic.claude-opus-4-7-v1:0", None, 0.2, true),
            ("anthropic/claude-opus-4.6", None, 0.2, false),
            ("claude-sonnet-4-20250514", None, 0.2, false),
            ("claude-3-7-sonnet-latest", None, 1.5, true),
        ] {
            let fix = ModelFamily::from_name(name).find_temperature_fix(temperature, effort);
            assert_eq!(fix.is_some(), is_rejected, "{name} {effort:?} {temperature}");
        }
    }
}
