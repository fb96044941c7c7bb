//! Bounds the time of patterns that backtrack. One backtrack can read the whole string, so the number that a match
//! may use falls with the length of that string.

use std::sync::OnceLock;

use jsonschema::{Keyword, PatternOptions, ValidationError, Validator, error::ValidationErrorKind as Kind};
use serde_json::{Value, json};

use super::json_tape::{TapeJson, TapeNode};

/// The limit on a match's backtracks times its string's length.
const MAX_SCANNED_BYTES: usize = 1 << 26;
const MIN_BACKTRACKS: usize = 50;
/// Tier `n` is for strings of up to `256 << n` bytes, and the last is also for longer ones.
const TIER_COUNT: usize = 14;

/// One schema, compiled on demand with the backtrack limit of each string length.
pub(super) struct TieredValidator {
    source: Value,
    validators: [OnceLock<Validator<TapeJson>>; TIER_COUNT],
    has_pattern_keyword: bool,
}

impl TieredValidator {
    /// With `has_pattern_keyword`, each `pattern` selects its own tier, and the caller's applies only to keys.
    pub fn new(source: Value, has_pattern_keyword: bool) -> Result<Self, ValidationError<'static>> {
        let tiered = Self { source, validators: Default::default(), has_pattern_keyword };
        let validator = tiered.build_validator(0)?;
        tiered.validators[0].get_or_init(|| validator);
        Ok(tiered)
    }

    pub fn select_validator(&self, string_bytes: usize) -> &Validator<TapeJson> {
        let tier = (string_bytes.div_ceil(256).next_power_of_two().ilog2() as usize).min(TIER_COUNT - 1);
        self.validators[tier].get_or_init(|| self.build_validator(tier).expect("it compiled before"))
    }

    fn build_validator(&self, tier: usize) -> Result<Validator<TapeJson>, ValidationError<'static>> {
        let backtrack_limit = (MAX_SCANNED_BYTES / (256 << tier)).max(MIN_BACKTRACKS);
        let mut options = jsonschema::options_for::<TapeJson>()
            .should_validate_formats(true)
            .with_pattern_options(PatternOptions::fancy_regex().backtrack_limit(backtrack_limit));
        if self.has_pattern_keyword {
            options = options.with_keyword("pattern", |_, pattern, _| {
                Ok(Box::new(PatternKeyword(Self::new(json!({"pattern": pattern}), false)?)))
            });
        }
        options.build(&self.source)
    }
}

struct PatternKeyword(TieredValidator);

impl<'a> Keyword<'a, TapeJson> for PatternKeyword {
    fn validate(&self, node: TapeNode<'a>) -> Result<(), ValidationError<'a>> {
        let Some(string_bytes) = node.count_string_bytes() else { return Ok(()) };
        self.0.select_validator(string_bytes).validate(node).map_err(|error| {
            if !matches!(error.kind(), Kind::Pattern { .. }) {
                node.exhaust_steps();
            }
            ValidationError::custom(error.masked().to_string())
        })
    }

    fn is_valid(&self, node: TapeNode<'a>) -> bool {
        self.validate(node).is_ok()
    }
}

/// Whether `pattern` has no lookaround, flag, backreference or word boundary, and so matches in linear time.
pub(super) fn is_regular_pattern(pattern: &str) -> bool {
    !pattern.replace("(?:", "").contains("(?")
        && !pattern.split('\\').skip(1).any(|escaped| escaped.starts_with(|it| "bBk123456789".contains(it)))
}

pub(super) fn has_backtracking_pattern(schema: &Value) -> bool {
    match schema {
        Value::Array(items) => items.iter().any(has_backtracking_pattern),
        // The keys of `patternProperties` are patterns too.
        Value::Object(members) => members.iter().any(|(key, value)| {
            !is_regular_pattern(value.as_str().filter(|_| key == "pattern").unwrap_or(key))
                || has_backtracking_pattern(value)
        }),
        _ => false,
    }
}
