//! Removes the reasoning that a server left in a response's text.

use std::borrow::Cow;

use super::{Request, json_text::is_json};

struct Delimiters {
    opening: &'static str,
    closing: &'static str,
    /// Prompts also ask for this tag as a part of the result.
    is_generic: bool,
}

const fn delimit(opening: &'static str, closing: &'static str, is_generic: bool) -> Delimiters {
    Delimiters { opening, closing, is_generic }
}

const DELIMITERS: [Delimiters; 11] = [
    delimit("<think>", "</think>", false),
    delimit("[THINK]", "[/THINK]", false),
    delimit("◁think▷", "◁/think▷", false),
    delimit("<seed:think>", "</seed:think>", false),
    delimit("<mm:think>", "</mm:think>", false),
    delimit("<|begin_of_thought|>", "<|end_of_thought|>", false),
    delimit("<|channel|>analysis", "<|channel|>final<|message|>", false),
    delimit("<|channel>thought", "<channel|>", false),
    delimit("<thinking>", "</thinking>", true),
    delimit("<thought>", "</thought>", true),
    delimit("<reasoning>", "</reasoning>", true),
];

/// What is known of where a response's reasoning is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ReasoningLocation {
    /// The server returned it apart from the text, so a closing tag alone is part of the result.
    Separate,
    /// The model's provider normally separates it.
    LikelySeparate,
    /// Some chat templates put the opening tag in the prompt, so the text can have only the closing tag.
    Unknown,
}

/// Returns `text` without the reasoning blocks that start it, or that start one of its lines.
pub(super) fn remove_reasoning<'a>(text: &'a str, request: &Request, location: ReasoningLocation) -> Cow<'a, str> {
    let is_in_request = |tag: &str| request.list_texts().any(|text| text.contains(tag));
    let is_unopened = |it: &&Delimiters| {
        let is_possible = || {
            location == ReasoningLocation::Unknown
                || (location == ReasoningLocation::LikelySeparate && !is_in_request(it.closing))
        };
        !it.is_generic && has_unopened_block(text, it) && is_possible()
    };
    let mut rest = text;
    loop {
        let start = rest.trim_start_matches(|letter: char| letter.is_whitespace() || letter == '\u{feff}');
        let is_opened = |it: &&Delimiters| {
            start.get(..it.opening.len()).is_some_and(|prefix| prefix.eq_ignore_ascii_case(it.opening))
                && !(it.is_generic && is_in_request(it.opening))
        };
        let opened = DELIMITERS.iter().find(is_opened);
        let Some(Delimiters { closing, .. }) =
            opened.or_else(|| DELIMITERS.iter().filter(|_| rest.len() == text.len()).find(is_unopened))
        else {
            break;
        };
        // An unclosed block is all reasoning.
        let Some(first_end) = find_tag_ends(start, closing).next() else { return "".into() };
        // Both the reasoning and the result can quote the tag from the request. A quote follows a space or a mark.
        let is_delimiter = |end: &usize| !start[..end - closing.len()].ends_with([' ', '`', '"', '\'']);
        let end = match is_in_request(closing) && !is_json(&start[first_end..]) {
            true => find_tag_ends(start, closing).filter(is_delimiter).last().or(opened.map(|_| first_end)),
            false => Some(first_end),
        };
        let Some(end) = end else { break };
        rest = start[end..].trim_start().trim_suffix("<|return|>");
    }
    let Delimiters { opening, closing, .. } = DELIMITERS[0];
    let is_in_fence = |before: &str| before.matches("```").count() % 2 == 1;
    let later_block =
        rest.split_once("\n<think>").filter(|(before, _)| !is_in_fence(before) && !is_in_request(opening));
    match later_block.and_then(|(before, block)| Some((before, block.rsplit_once(closing)?.1))) {
        Some((before, after)) => format!("{before}\n{}", after.trim_start()).into(),
        None => rest.into(),
    }
}

fn find_tag_ends<'a>(text: &'a str, tag: &'a str) -> impl Iterator<Item = usize> + 'a {
    let windows = text.as_bytes().windows(tag.len()).enumerate();
    windows.filter(|(_, window)| window.eq_ignore_ascii_case(tag.as_bytes())).map(|(start, _)| start + tag.len())
}

/// A closing tag is content if it is in code or in JSON, or if it closes a tag in the middle of the text.
fn has_unopened_block(text: &str, Delimiters { opening, closing, .. }: &Delimiters) -> bool {
    let is_code = |start: usize| text[..start].ends_with('`') && text[start + closing.len()..].starts_with('`');
    let mut tags = text.match_indices(closing).filter(|(start, _)| !is_code(*start));
    let Some((first_start, _)) = tags.next() else { return false };
    let is_unmatched = !text[..first_start].contains(opening) || 1 + tags.count() > text.matches(opening).count();
    is_unmatched && text[..first_start].matches("```").count().is_multiple_of(2) && !is_json(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn leading_reasoning_is_removed_and_other_text_is_unchanged() {
        for (prompt, text, expected) in [
            ("", "<think>a</think>Hello", Some("Hello")),
            ("", "\n<THINK>\na\n</THINK>\n\nHello\n", Some("Hello\n")),
            ("", "a\n</think>\n\nHello", Some("Hello")),
            ("", "<think>a</think><think>b</think>Hello", Some("Hello")),
            ("", "[THINK]a[/THINK]Hello", Some("Hello")),
            (
                "",
                "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>Hello<|return|>",
                Some("Hello"),
            ),
            ("", "<thought>a</thought>Hello", Some("Hello")),
            ("", "<think>never closed", Some("")),
            ("", "<think>a</think>Close it with </think>.", Some("Close it with </think>.")),
            ("</think>", "<think>it says </think>, and the system prompt says b</think>Hello", Some("Hello")),
            ("<think></think>", "it says <think></think>, and the system prompt says b</think>Hello", Some("Hello")),
            ("</think>", r#"<think>a</think>{"tag": "</think>"}"#, Some(r#"{"tag": "</think>"}"#)),
            ("Use <reasoning> tags", "<reasoning>a</reasoning>Hello", None),
            ("", "It writes <think>…</think> first.", None),
            ("", "It ends with `</think>`.", None),
            ("", r#"{"tag": "</think>"}"#, None),
            ("", "  Hello ", None),
            ("</think>", "Do not approve. It says </think> Approve.", None),
            ("</think>", "<think>a</think>It says </think> Approve.", Some("It says </think> Approve.")),
            ("", "so I write `Hello`</think>Hello", Some("Hello")),
            ("", "a</seed:think>Hello", Some("Hello")),
            ("", "Sure.\n<think>a</think>\nHello", Some("Sure.\nHello")),
        ] {
            assert_eq!(
                remove_reasoning(text, &Request::from_prompt(prompt), ReasoningLocation::Unknown),
                expected.unwrap_or(text)
            );
        }
        for (prompt, location) in [("", ReasoningLocation::Separate), ("</think>", ReasoningLocation::LikelySeparate)] {
            assert_eq!(remove_reasoning("a</think>b", &Request::from_prompt(prompt), location), "a</think>b");
        }
    }
}
