//! The one parser of request bodies, and the comparison of JSON documents.

use std::{collections::BTreeMap, iter::zip};

use serde::Deserialize;
use serde_json::value::RawValue;
use serde_path_to_error::Segment;

use super::{Code, Rejection, RequestError, limits};

/// Escapes one reference token of a JSON Pointer.
pub fn escape_pointer(name: &str) -> String {
    name.replace('~', "~0").replace('/', "~1")
}

pub fn strip_bom(body: &[u8]) -> &[u8] {
    body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body)
}

/// Parses a JSON object, within the limits on size and depth.
pub fn parse_body<'a, T: Deserialize<'a>>(body: &'a [u8]) -> Result<T, RequestError> {
    if body.len() > limits::BODY_BYTES {
        return Err(Rejection::too_large().into());
    }
    let body = strip_bom(body);
    check_depth(body)?;
    let convert_syntax_error = |error: serde_json::Error| Rejection {
        position: Some((error.line(), error.column())),
        ..Rejection::new(Code::GateStructure, format!("the body is not JSON: {error}"))
    };
    if body.trim_ascii_start().first() != Some(&b'{') {
        serde_json::from_slice::<serde::de::IgnoredAny>(body).map_err(convert_syntax_error)?;
        return Err(Rejection::structure("", "the body must be a JSON object").into());
    }
    let mut reader = serde_json::Deserializer::from_slice(body);
    let parsed = serde_path_to_error::deserialize(&mut reader).map_err(|error| {
        match serde_json::from_slice::<serde::de::IgnoredAny>(body) {
            Err(error) => convert_syntax_error(error),
            Ok(_) => convert_deserialize_error(&error),
        }
    })?;
    reader.end().map_err(convert_syntax_error)?;
    Ok(parsed)
}

fn convert_deserialize_error(error: &serde_path_to_error::Error<serde_json::Error>) -> Rejection {
    let segments = error.path().iter().map(|segment| match segment {
        Segment::Seq { index } => format!("/{index}"),
        Segment::Map { key } => format!("/{}", escape_pointer(key)),
        Segment::Enum { .. } | Segment::Unknown => String::new(),
    });
    let (pointer, message) = (segments.collect::<String>(), error.inner().to_string());
    let message = message.rsplit_once(" at line ").map_or(&*message, |(message, _)| message);
    // Serde quotes the offending value before the word "expected", so only what follows is kept.
    let expected = message.rfind("expected").map_or("cannot deserialize this value", |start| &message[start..]);
    let parse_field_name = |prefix| message.strip_prefix(prefix).map(|name: &str| name.trim_end_matches('`'));
    match (parse_field_name("missing field `"), parse_field_name("duplicate field `")) {
        (Some(name), _) => Rejection::structure(format!("{pointer}/{name}"), format!("`{name}` is required")),
        (_, Some(name)) => Rejection::structure(format!("{pointer}/{name}"), format!("`{name}` appears twice")),
        _ if message.starts_with("unknown field") => {
            Rejection::structure(pointer, format!("unknown field; {expected}"))
        }
        _ => Rejection::structure(pointer, expected),
    }
}

/// Runs before any parser, so that no parser recurses deeper than the limit.
fn check_depth(body: &[u8]) -> Result<(), RequestError> {
    let (mut depth, mut in_string, mut escaped) = (0_usize, false, false);
    for (offset, byte) in body.iter().enumerate() {
        match byte {
            _ if escaped => escaped = false,
            b'\\' if in_string => escaped = true,
            b'"' => in_string = !in_string,
            b'[' | b'{' if !in_string => depth += 1,
            b']' | b'}' if !in_string => depth = depth.saturating_sub(1),
            _ => {}
        }
        if depth > limits::JSON_DEPTH {
            let lines = || body[..=offset].split(|byte| *byte == b'\n');
            let position = Some((lines().count(), lines().next_back().map_or(0, <[u8]>::len)));
            let detail = format!("the body is nested more than {} deep", limits::JSON_DEPTH);
            return Err(Rejection { position, ..Rejection::new(Code::GateStructure, detail) }.into());
        }
    }
    Ok(())
}

/// Compares documents, ignoring whitespace, string escapes and the order of fields. It parses one level at a time,
/// because a tree of the whole document can take a hundred times its size.
pub fn is_same_json(a: &RawValue, b: &RawValue) -> bool {
    fn compare_as<'a, T: Deserialize<'a>>(
        a: &'a RawValue,
        b: &'a RawValue,
        are_same: impl FnOnce(T, T) -> bool,
    ) -> bool {
        serde_json::from_str(a.get()).is_ok_and(|a| serde_json::from_str(b.get()).is_ok_and(|b| are_same(a, b)))
    }
    match (a.get().as_bytes()[0], b.get().as_bytes()[0]) {
        _ if a.get() == b.get() => true,
        (b'{', b'{') => compare_as(a, b, |a: BTreeMap<String, &RawValue>, b| {
            a.keys().eq(b.keys()) && zip(a.values(), b.values()).all(|(a, b)| is_same_json(a, b))
        }),
        (b'[', b'[') => {
            compare_as(a, b, |a: Vec<&RawValue>, b| a.len() == b.len() && zip(a, b).all(|(a, b)| is_same_json(a, b)))
        }
        (b'"', b'"') => compare_as(a, b, |a: String, b| a == b),
        // Longer numbers are compared as text, because two of them can round to the same double.
        (b'-' | b'0'..=b'9', b'-' | b'0'..=b'9') if a.get().len().max(b.get().len()) <= f64::DIGITS as usize => {
            compare_as(a, b, |a: serde_json::Number, b| a == b)
        }
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_equality_ignores_formatting_and_keeps_every_digit() {
        for (a, b, expected) in [
            (r#"{"a": 1, "b": ["é"]}"#, r#"{"b":["\u00e9"],"a":1}"#, true),
            ("1.50", "1.5", true),
            ("[89000000000000000001]", "[ 89000000000000000001 ]", true),
            ("[89000000000000000001]", "[89000000000000000002]", false),
            ("0.10000000000000000001", "0.10000000000000000002", false),
            ("[1, 2]", "[2, 1]", false),
            (r#"{"a": null}"#, "{}", false),
            ("1", r#""1""#, false),
        ] {
            let parse = |json| serde_json::from_str::<&RawValue>(json).unwrap();
            assert_eq!(is_same_json(parse(a), parse(b)), expected, "{a} and {b}");
        }
    }

    #[test]
    fn rejections_name_the_location_and_never_the_value() {
        #[derive(Debug, Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Body {
            #[serde(rename = "counts")]
            _counts: Vec<u8>,
        }
        let nested = "[".repeat(65);
        let bodies = ["{}", r#"{"counts": [1, "secret"]}"#, r#"{"a/b": 1}"#, "[]", "{\n\"counts\": [],}", &nested];
        let errors = bodies.map(|body| parse_body::<Body>(body.as_bytes()).unwrap_err().to_string());
        insta::assert_snapshot!(errors.join("\n"), @r"
        GATE_STRUCTURE: `counts` is required (at `/counts`)
        GATE_STRUCTURE: expected u8 (at `/counts/1`)
        GATE_STRUCTURE: unknown field; expected `counts` (at `/a~1b`)
        GATE_STRUCTURE: the body must be a JSON object (at ``)
        GATE_STRUCTURE: the body is not JSON: key must be a string at line 2 column 14
        GATE_STRUCTURE: the body is nested more than 64 deep
        ");
    }
}
