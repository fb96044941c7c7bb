//! Finds and repairs the JSON in a model's text. Nothing here guesses at a value.

use std::borrow::Cow;

pub(super) fn is_json(text: &str) -> bool {
    serde_json::from_str::<serde::de::IgnoredAny>(text).is_ok()
}

/// Returns the one JSON document in `text`: all of it, its fenced block, or what is between prose.
pub(super) fn extract_json(text: &str) -> Option<Cow<'_, str>> {
    let text = text.trim_prefix('\u{feff}');
    let find_fenced = || {
        let (rest, after) = text.rsplit_once("```")?;
        let (before, block) = rest.split_once("```")?;
        // With JSON beside it, the fenced block may be a draft.
        let has_json = |prose: &str| prose.contains("{\"") || prose.lines().any(|line| line.starts_with(['{', '[']));
        (!has_json(before) && !has_json(after)).then_some(())?;
        let block = block.trim_matches('`');
        let has_language = block.trim_start_matches(' ').get(..4).is_some_and(|it| it.eq_ignore_ascii_case("json"));
        let (first_line, rest) = block.split_once('\n').unwrap_or_default();
        let is_label = !rest.is_empty() && first_line.trim().chars().all(|letter| letter.is_ascii_alphanumeric());
        Some(if is_label {
            rest
        } else if has_language {
            &block.trim_start()[4..]
        } else {
            block
        })
    };
    let find_between_prose = || {
        let (start, end) = (text.find(['{', '['])?, text.rfind(['}', ']'])? + 1);
        let (before, after) = (text[..start].trim_end_matches(' '), text[end..].trim_start_matches(' '));
        let is_delimited = (before.is_empty() || before.ends_with(['\n', ':']))
            && (after.is_empty() || after.starts_with(['\r', '\n']));
        text.get(start..end).filter(|json| is_delimited || json.starts_with('{'))
    };
    let candidates = [Some(text), find_fenced(), find_between_prose()].into_iter().flatten();
    candidates.map(|candidate| repair_json_strings(candidate.trim())).find(|json| is_json(json))
}

/// Escapes the control characters in the strings of `json`, and replaces each unpaired surrogate with U+FFFD.
pub fn repair_json_strings(json: &str) -> Cow<'_, str> {
    let read_code_unit =
        |offset: usize| u16::from_str_radix(json.get(offset..offset + 6)?.strip_prefix("\\u")?, 16).ok();
    let (mut repaired, mut copied_len, mut offset, mut is_in_string) = (String::new(), 0, 0, false);
    while let Some(byte) = json.as_bytes().get(offset) {
        let (length, replacement) = match byte {
            b'"' => {
                is_in_string = !is_in_string;
                (1, None)
            }
            b'\\' if is_in_string => match (read_code_unit(offset), read_code_unit(offset + 6)) {
                (Some(0xD800..=0xDBFF), Some(0xDC00..=0xDFFF)) => (12, None),
                (Some(0xD800..=0xDFFF), _) => (6, Some(0xFFFD)),
                _ => (2, None),
            },
            ..0x20 if is_in_string => (1, Some(u16::from(*byte))),
            _ => (1, None),
        };
        if let Some(code_unit) = replacement {
            repaired.extend([&json[copied_len..offset], &format!("\\u{code_unit:04x}")]);
            copied_len = offset + length;
        }
        offset += length;
    }
    if copied_len == 0 { json.into() } else { (repaired + &json[copied_len..]).into() }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn one_unambiguous_document_is_extracted() {
        for (text, expected) in [
            ("\u{feff} 7\n", Some("7")),
            ("```json\n{\"a\": 1}\n```", Some("{\"a\": 1}")),
            ("Here [1]:\r\n```JSON\r\n[1]\r\n```\r\nDone.", Some("[1]")),
            ("```json {\"a\": 1}```", Some("{\"a\": 1}")),
            ("```\n\"```\"\n```", Some("\"```\"")),
            ("````json\n1\n````", Some("1")),
            ("```json\n{\"a\": 1}", Some("{\"a\": 1}")),
            ("The result: {\"a\": 1}\nAnything else?", Some("{\"a\": 1}")),
            ("{\n\"a\": \"b\n\tc\"}", Some("{\n\"a\": \"b\\u000a\\u0009c\"}")),
            (r#""\ud83d \ud83d\ude00 \ude00 \\ud83d""#, Some(r#""\ufffd \ud83d\ude00 \ufffd \\ud83d""#)),
            ("I cannot do that [1]", None),
            ("```json\n[1]\n```\nor\n```json\n[2]\n```", None),
            ("{\"items\": [1]", None),
            ("] [", None),
            ("The answer is {\"a\": 1}.", Some("{\"a\": 1}")),
            ("```json\n{\"a\": 1}\n```\nThat is wrong: {\"a\": 2}", None),
        ] {
            assert_eq!(extract_json(text).as_deref(), expected, "{text}");
        }
    }

    proptest! {
        #![proptest_config(crate::test_support::seeded_config())]

        #[test]
        fn valid_json_is_unchanged_and_no_text_panics(text in r#"(\\|"|u|d83d|```|json|\n|é|[\[\]{}: ]){0,20}"#) {
            let json = serde_json::json!({"text": text}).to_string();
            prop_assert_eq!(extract_json(&json), Some(json.as_str().into()));
            prop_assert!(extract_json(&text).is_none_or(|json| is_json(&json)));
        }
    }
}
