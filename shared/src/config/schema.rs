use std::time::{Duration, Instant};

use jsonschema::{ValidationError, error::ValidationErrorKind as Kind};
use serde_json::Value;

use super::{
    json_tape::Document,
    schema_pattern::{TieredValidator, has_backtracking_pattern},
};
use crate::model::escape_pointer;

/// About ten times what an ordinary schema needs for the densest body.
const MAX_STEPS: usize = 50_000_000;
const MAX_COLLECTED_VIOLATIONS: usize = 2000;
/// The time for a document whose schema has a backtracking pattern.
const PATTERN_TIMEOUT: Duration = Duration::from_millis(500);

/// A compiled JSON Schema. It validates JSON text within limits on memory and time.
pub struct Schema {
    validator: TieredValidator,
    has_backtracking_pattern: bool,
}

/// The location and description of a schema violation. It contains none of the document's values.
#[derive(Debug, thiserror::Error)]
#[error("{message}{}", if pointer.is_empty() { String::new() } else { format!(" at `{pointer}`") })]
pub struct SchemaViolation {
    pub pointer: String,
    pub message: String,
}

impl Schema {
    pub fn compile(schema: &Value) -> Result<Self, SchemaViolation> {
        let has_backtracking_pattern = has_backtracking_pattern(schema);
        let validator = TieredValidator::new(schema.clone(), has_backtracking_pattern).map_err(|error| {
            SchemaViolation { pointer: error.instance_path().to_string(), message: error.to_string() }
        })?;
        Ok(Self { validator, has_backtracking_pattern })
    }

    pub fn check(&self, json: &str) -> Result<(), SchemaViolation> {
        self.list_violations(json, 1).pop().map_or(Ok(()), Err)
    }

    /// Returns up to `max_count` violations. That of a union is the one in its closest branch, if that can be told.
    pub fn list_violations(&self, json: &str, max_count: usize) -> Vec<SchemaViolation> {
        let build_violation = |message: String| vec![SchemaViolation { pointer: String::new(), message }];
        let mut document = match Document::parse(json) {
            Ok(document) => document,
            Err(error) => return build_violation(format!("not JSON: {error}")),
        };
        let validator =
            self.validator.select_validator(if self.has_backtracking_pattern { document.max_key_bytes } else { 0 });
        document.deadline = self.has_backtracking_pattern.then(|| Instant::now() + PATTERN_TIMEOUT);
        document.remaining_steps.set(MAX_STEPS);
        let is_valid = validator.is_valid(document.root());
        if document.remaining_steps.get() == 0 {
            let limits = format!(
                "{MAX_STEPS} steps, of `$ref` visits, or of backtracks or {} ms for patterns with lookaround",
                PATTERN_TIMEOUT.as_millis()
            );
            return build_violation(format!("validation exceeded its limit of {limits}; send less"));
        } else if is_valid {
            return Vec::new();
        }
        document.remaining_steps.set(MAX_STEPS);
        document.remaining_violations.set(MAX_COLLECTED_VIOLATIONS);
        let errors = match max_count {
            1 => Vec::from_iter(validator.validate(document.root()).err()),
            _ => Vec::from_iter(validator.iter_errors(document.root()).take(max_count)),
        };
        // Past a limit the document appears to end, so only what was found before that is real.
        let is_complete = document.remaining_steps.get() > 0 && document.remaining_violations.get() > 0;
        let real_errors =
            errors.iter().take(if is_complete { max_count } else { usize::from(document.remaining_steps.get() > 0) });
        let violations = Vec::from_iter(
            real_errors.map(|it| convert_error(if is_complete && max_count > 1 { find_closest_error(it) } else { it })),
        );
        if violations.is_empty() {
            build_violation("the value does not match its schema".to_owned())
        } else {
            violations
        }
    }
}

/// Descends into the only branch of a union whose type and discriminator match, if there is one.
fn find_closest_error<'a>(error: &'a ValidationError<'a>) -> &'a ValidationError<'a> {
    let (Kind::AnyOf { context } | Kind::OneOfNotValid { context }) = error.kind() else { return error };
    let is_mismatch = |cause: &ValidationError| match cause.kind() {
        Kind::Type { .. } => cause.instance_path() == error.instance_path(),
        kind => matches!(kind, Kind::Constant { .. }),
    };
    match Vec::from_iter(context.iter().filter(|branch| !branch.iter().any(is_mismatch)))[..] {
        [branch] => branch.first().map_or(error, find_closest_error),
        _ => error,
    }
}

fn convert_error(error: &ValidationError) -> SchemaViolation {
    let (member, message) = match error.kind() {
        Kind::AdditionalProperties { unexpected } | Kind::UnevaluatedProperties { unexpected } => {
            (unexpected.first().map(String::as_str), "this field is not allowed".to_owned())
        }
        Kind::Required { property } => (property.as_str(), format!("{property} is a required property")),
        Kind::PropertyNames { .. } => (None, "a field's name is not allowed".to_owned()),
        Kind::UnevaluatedItems { .. } => (None, "the array has items that are not allowed".to_owned()),
        Kind::AdditionalItems { limit } => (None, format!("the array has more than {limit} items")),
        Kind::BacktrackLimitExceeded { .. } => {
            (None, "the string is too long to be matched against its pattern".to_owned())
        }
        _ => (None, error.masked().to_string()),
    };
    let member = member.map(|name| format!("/{}", escape_pointer(name))).unwrap_or_default();
    SchemaViolation { pointer: format!("{}{member}", error.instance_path()), message }
}

#[cfg(test)]
mod tests {
    use jsonschema::Validator;
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    fn generate_json() -> impl Strategy<Value = String> {
        let scalars = ["null", "true", "1", "1.0", "1e0", "-0", "2.5", r#""a""#, r#""\u0061""#, r#""b\"""#, r#""""#];
        prop::sample::select(scalars.to_vec()).prop_map(str::to_owned).prop_recursive(3, 16, 4, |value| {
            let member = (prop::sample::select(vec!["a", r"\u0061", "b"]), value.clone());
            let member = member.prop_map(|(name, value)| format!(r#""{name}": {value}"#));
            prop_oneof![
                prop::collection::vec(value, 0..4).prop_map(|items| format!("[{}]", items.join(" ,"))),
                prop::collection::vec(member, 0..4).prop_map(|members| format!("{{{}}}", members.join(","))),
            ]
        })
    }

    proptest! {
        #![proptest_config(proptest::test_runner::Config { cases: 400, ..crate::test_support::seeded_config() })]

        #[test]
        fn text_is_validated_exactly_as_its_parsed_value_is(json in generate_json()) {
            static VALIDATORS: std::sync::LazyLock<Vec<(Schema, Validator)>> = std::sync::LazyLock::new(|| {
                let schemas = [
                    json!({"uniqueItems": true, "maxProperties": 1}),
                    json!({"enum": [[1, "a"], {"a": 1}, [], 0, "b\""]}),
                    json!({"required": ["a"], "properties": {"a": {"type": ["integer", "string"], "minLength": 1}}}),
                    json!({"items": {"anyOf": [{"const": 1}, {"$ref": "#"}]}, "type": "array", "minItems": 1}),
                    json!({"propertyNames": {"pattern": "^(?!b)"}, "prefixItems": [true], "unevaluatedItems": false}),
                ];
                Vec::from_iter(schemas.iter().map(|it| (Schema::compile(it).unwrap(), jsonschema::validator_for(it).unwrap())))
            });
            for (index, (schema, reference)) in VALIDATORS.iter().enumerate() {
                let expected = reference.is_valid(&serde_json::from_str(&json).unwrap());
                prop_assert_eq!(schema.check(&json).is_ok(), expected, "schema {}", index);
            }
        }
    }

    #[test]
    fn text_that_cannot_be_parsed_later_is_rejected() {
        let schema = Schema::compile(&json!({})).unwrap();
        for json in ["[1e999]".to_owned(), r#"{"\ud800": 1}"#.to_owned(), "[".repeat(128) + &"]".repeat(128)] {
            assert!(serde_json::from_str::<Value>(&json).is_err() && schema.check(&json).is_err(), "{json}");
        }
    }

    #[test]
    fn a_union_stops_collecting_violations_at_the_limit() {
        let schema = json!({"anyOf": [{"items": {"type": "string"}}, {"type": "null"}]});
        let (schema, json) = (Schema::compile(&schema).unwrap(), json!(vec![1; 100_000]).to_string());
        let document = Document::parse(&json).unwrap();
        document.remaining_violations.set(MAX_COLLECTED_VIOLATIONS);
        let error = schema.validator.select_validator(0).validate(document.root()).unwrap_err();
        assert!(matches!(error.kind(), Kind::AnyOf { context } if context[0].len() <= MAX_COLLECTED_VIOLATIONS));
        assert!(schema.check(&json).unwrap_err().message.contains("anyOf"));
    }

    #[test]
    fn a_quadratic_pattern_is_stopped_and_a_linear_one_accepts_a_long_string() {
        let check = |pattern: &str| {
            Schema::compile(&json!({"pattern": pattern})).unwrap().check(&json!("a".repeat(200_000)).to_string())
        };
        assert!(check(r"(?=.*\d)[a-z]").is_err() && check(r"^(?!\s*$).+").is_ok());
    }

    #[test]
    fn a_pattern_s_limit_depends_only_on_its_own_string() {
        let schema =
            Schema::compile(&json!({"properties": {"title": {"type": "string", "pattern": "^((?!<script).)*$"}}}))
                .unwrap();
        let check = |title: String| schema.check(&json!({"title": title, "body": "a".repeat(600_000)}).to_string());
        assert!(check("a".repeat(4000)).is_ok());
        assert_eq!(
            check("SECRET<script".into()).unwrap_err().to_string(),
            r#"value does not match "^((?!<script).)*$" at `/title`"#
        );
        let negated = Schema::compile(&json!({"not": {"pattern": r"(?=.*\d)[a-z]"}})).unwrap();
        assert!(
            negated.check(&json!("a".repeat(200_000)).to_string()).unwrap_err().message.contains("exceeded its limit")
        );
    }

    #[test]
    fn the_containers_that_a_recursive_schema_visits_are_limited() {
        let schema = Schema::compile(&json!({"items": {"$ref": "#"}})).unwrap();
        let check = |count| schema.check(&format!("[{}]", vec!["[".repeat(60) + &"]".repeat(60); count].join(",")));
        assert!(check(1000).is_ok() && check(20_000).unwrap_err().message.contains("`$ref` visits"));
    }

    #[test]
    fn required_names_are_found_without_a_scan_for_each() {
        let names = Vec::from_iter((0..8000).map(|index| format!("k{}", index * 7 % 8000)));
        let schema = Schema::compile(&json!({"required": names})).unwrap();
        let mut object = serde_json::Map::from_iter((0..8000).map(|index| (format!("k{index}"), json!([index]))));
        assert!(schema.check(&json!(object).to_string()).is_ok());
        object.remove("k4321");
        assert_eq!(schema.check(&json!(object).to_string()).unwrap_err().pointer, "/k4321");
    }

    #[test]
    fn listed_violations_name_the_constraint_inside_an_optional_field() {
        let optional = json!({"anyOf": [{"type": "string", "maxLength": 2}, {"type": "null"}]});
        let schema = Schema::compile(&json!({"properties": {"a": optional}, "required": ["b"]})).unwrap();
        let mut violations =
            Vec::from_iter(schema.list_violations(r#"{"a": "abc"}"#, 5).iter().map(ToString::to_string));
        violations.sort();
        assert_eq!(violations, [r#""b" is a required property at `/b`"#, "value is longer than 2 characters at `/a`"]);
    }

    #[test]
    fn a_violation_has_a_pointer_and_omits_the_value() {
        let properties = json!({"id": {"type": "integer"}, "dates": {"items": {"format": "date"}}});
        let schema = json!({"properties": properties, "required": ["id"], "additionalProperties": false});
        let schema = Schema::compile(&schema).unwrap();
        assert!(schema.check(r#"{"id": 1}"#).is_ok());
        for (json, expected_pointer) in [
            (r#"{"id": "SECRET"}"#, "/id"),
            ("{}", "/id"),
            (r#"{"id": 1, "dates": ["2027-01-31", "SECRET"]}"#, "/dates/1"),
            (r#"{"id": 1, "a/~b": "SECRET"}"#, "/a~1~0b"),
            (r#"{"id": SECRET"#, ""),
        ] {
            let violation = schema.check(json).unwrap_err();
            assert_eq!(violation.pointer, expected_pointer, "{json}");
            assert!(!violation.message.contains("SECRET"), "{violation}");
        }
    }
}
