//! Finds the error in a response, and classifies it. Every spelling of an error is listed here.

use http::{HeaderMap, StatusCode};
use jobspine::{
    llm::{Api, FailureKind, Request},
    model::{is_retryable_status, limits},
};
use secrecy::{ExposeSecret, SecretString};
use serde_json::Value;

use super::list_items;

const MAX_MESSAGE_BYTES: usize = 1000;
/// A shorter secret also occurs inside ordinary words.
const MIN_SUBSTRING_SECRET_BYTES: usize = 8;

/// The codes and message fragments of one cause, in lower case. Many providers have no code for it.
struct Cause {
    codes: &'static str,
    phrases: &'static [&'static str],
}

const OUT_OF_CREDIT: Cause = Cause {
    codes: "insufficient_quota credit_balance_exhausted organization_spend_limit_exceeded project_spend_limit_exceeded \
        organization_usage_limit_exceeded enforced_spend_limit_reached billing_hard_limit_reached billing_not_active \
        billing_error exceeded_current_quota_error insufficient_balance insufficient_credits insufficient_funds \
        insufficient_user_quota budget_exceeded blocked_api_access payment_required credit_limit arrearage",
    phrases: &[
        "credit balance is too low",
        "insufficient balance",
        "insufficient credit",
        "insufficient funds",
        "out of credit",
        "all available credits",
        "have any credits",
        "credits are depleted",
        "api usage limit",
        "spending limit",
        "spending cap",
        "spend limit",
        "billing hard limit",
        "key limit exceeded",
        "budget has been exceeded",
        "invalid_payment_instrument",
    ],
};
const INVALID_KEY: Cause = Cause {
    codes: "invalid_api_key api_key_invalid authentication_error unauthenticated unrecognizedclientexception \
        expiredtokenexception",
    phrases: &[
        "api key not valid",
        "api key expired",
        "incorrect api key",
        "invalid api key",
        "invalid x-api-key",
        "valid api key",
        "api key is invalid",
        "token included in the request is invalid",
    ],
};
const REFUSAL: Cause = Cause {
    codes: "content_filter content_policy_violation responsibleaipolicyviolation invalid_prompt bio_policy cyber_policy \
        misalignment_policy_violation image_content_policy_violation data_inspection_failed moderation_blocked safety censorship_blocked",
    phrases: &[
        "content management policy",
        "content filtering policy",
        "content policy",
        "usage polic",
        "usage guidelines",
        "content exists risk",
        "was flagged",
        "safety",
        "contentpolicy",
        "guardrail policy",
        "censorship",
        "prohibited_content",
    ],
};
/// The model has generated output, which the provider then discarded.
const INVALID_GENERATION: Cause =
    Cause { codes: "json_validate_failed output_parse_failed tool_use_failed", phrases: &[] };
const TRUNCATION: Cause = Cause { codes: "", phrases: &["model output limit was reached"] };
/// Azure bills a prompt that it filters, and Anthropic filters after it generates.
const BILLED_REFUSAL: Cause =
    Cause { codes: "responsibleaipolicyviolation content_filter", phrases: &["output blocked"] };
const TIMEOUT: Cause =
    Cause { codes: "timeout_error deadline_exceeded", phrases: &["timed out", "timeout", "time-out"] };
const MAX_TOKENS: Cause = Cause { codes: "max_tokens", phrases: &["max_tokens", "max_completion_tokens"] };
const UNSUPPORTED: Cause = Cause {
    codes: "unsupported_parameter",
    phrases: &["unsupported parameter", "not supported", "not support", "use max_completion_tokens", "deprecated"],
};
const OVER_QUOTA_SIZE: Cause = Cause { codes: "request_too_large", phrases: &["request too large"] };
/// The status of an error that a 2xx response names only by its code.
const STATUSES_BY_CODE: [(u16, &str); 4] = [
    (429, "rate_limit_exceeded rate_limit_error rate_limited resource_exhausted"),
    (529, "overloaded_error"),
    (503, "unavailable service_unavailable"),
    (400, "invalid_request_error invalid_argument context_length_exceeded"),
];

pub struct ErrorResponse {
    pub message: String,
    api: Api,
    /// For an error inside a 2xx response, the status that it names, or else 500.
    status: u16,
    is_embedded: bool,
    /// In lower case.
    codes: Vec<String>,
    should_retry: Option<bool>,
    /// The provider's limit on tokens per minute.
    token_quota: Option<usize>,
}

impl ErrorResponse {
    /// Returns `None` for a 2xx response without an error.
    pub fn parse(api: Api, status: StatusCode, headers: &HeaderMap, body: &Value) -> Option<Self> {
        let body = list_items(body).first().unwrap_or(body);
        // An HTML error page says nothing that its status does not.
        let body =
            if body.as_str().is_some_and(|text| text.trim_start().starts_with('<')) { &Value::Null } else { body };
        let is_present = |error: &&Value| {
            error.as_object().is_some_and(|it| !it.is_empty()) || error.as_str().is_some_and(|it| !it.is_empty())
        };
        let error = [&body["error"], &body["choices"][0]["error"], &body["errors"][0]].into_iter().find(is_present);
        let error = error.or((!status.is_success() || body["object"] == "error").then_some(body))?;
        let get_header = |name: &str| headers.get(name)?.to_str().ok();
        let codes = [
            &error["code"],
            &error["type"],
            &error["status"],
            &error["param"],
            &error["details"]["error_code"],
            &error["details"][0]["reason"],
            &error["innererror"]["code"],
            &body["code"],
        ];
        let texts = codes.iter().map(|code| code.as_str().map_or_else(|| code.to_string(), str::to_ascii_lowercase));
        let header_code =
            get_header("x-amzn-errortype").and_then(|it| it.split(':').next()).map(str::to_ascii_lowercase);
        let codes = Vec::from_iter(texts.chain(header_code));
        let numeric_status = codes.iter().find_map(|code| code.parse().ok().filter(|code| (400..600).contains(code)));
        let named_status =
            STATUSES_BY_CODE.iter().find(|(_, names)| has_code(&codes, names)).map(|(status, _)| *status);
        let quota_headers = ["x-ratelimit-limit-tokens", "anthropic-ratelimit-input-tokens-limit"];
        Some(Self {
            message: find_message(error).or_else(|| find_message(body)).unwrap_or_else(|| "(no message)".to_owned()),
            api,
            status: if status.is_success() { numeric_status.or(named_status).unwrap_or(500) } else { status.as_u16() },
            is_embedded: status.is_success(),
            codes,
            should_retry: get_header("x-should-retry").map(|should_retry| should_retry == "true"),
            token_quota: quota_headers.into_iter().find_map(|name| get_header(name)?.parse().ok()).filter(|it| *it > 0),
        })
    }

    /// A provider can quote the request, so a phrase that is also in `request` is no evidence. Otherwise one tenant's
    /// text could defer every tenant's jobs.
    fn has_cause(&self, cause: &Cause, request: Option<&Request>) -> bool {
        let message = self.message.to_lowercase();
        let is_quoted =
            |phrase| request.is_some_and(|it| it.list_texts().any(|text| text.to_lowercase().contains(phrase)));
        has_code(&self.codes, cause.codes) || cause.phrases.iter().any(|it| message.contains(it) && !is_quoted(it))
    }

    pub fn is_refusal(&self) -> bool {
        self.has_cause(&REFUSAL, None) || self.status == 451
    }

    /// Whether the error is about the account, so that a retry of the request alone would not help.
    pub fn is_about_account(&self) -> bool {
        matches!(self.status, 401 | 402 | 429) || has_code(&self.codes, OUT_OF_CREDIT.codes)
    }

    /// Whether the request alone is larger than the provider's quota per minute.
    fn exceeds_quota(&self, request: &Request) -> bool {
        let message = self.message.to_lowercase();
        let read_number = |label: &str| {
            let rest = message.split_once(label)?.1.trim_start_matches([' ', ':', '~']);
            rest.split(|it: char| !it.is_ascii_digit()).next()?.parse::<u64>().ok()
        };
        self.has_cause(&OVER_QUOTA_SIZE, Some(request))
            || read_number(": limit").zip(read_number(", requested")).is_some_and(|(limit, size)| size > limit)
            || self.token_quota.is_some_and(|quota| request.count_text_bytes() / limits::MAX_BYTES_PER_TOKEN > quota)
    }

    /// Returns the kind of failure, its description, and whether the call may have been billed.
    pub fn classify(&self, request: &Request) -> (FailureKind, String, bool) {
        let has_cause = |cause| self.has_cause(cause, Some(request));
        let is_retryable = StatusCode::from_u16(self.status).is_ok_and(is_retryable_status)
            || self.status == 498
            || (self.api, self.status) == (Api::Bedrock, 424);
        let is_timeout = matches!(self.status, 408 | 504 | 524 | 598) || (self.status >= 500 && has_cause(&TIMEOUT));
        let may_have_run = is_timeout || (self.is_embedded && self.status >= 500 && !matches!(self.status, 503 | 529));
        let (kind, cause, may_be_billed) = match self.status {
            402 => (FailureKind::OutOfCredit, "the account is out of credit: ", false),
            _ if has_cause(&OUT_OF_CREDIT) => (FailureKind::OutOfCredit, "the account is out of credit: ", false),
            401 => (FailureKind::Outage, "", false),
            ..500 if has_cause(&INVALID_KEY) => (FailureKind::Outage, "", false),
            status if self.is_refusal() && (self.is_embedded || (status < 500 && status != 429)) => {
                (FailureKind::Refused, "", has_cause(&BILLED_REFUSAL))
            }
            429 if self.exceeds_quota(request) => (FailureKind::Final, "the request can never fit the quota: ", false),
            400 | 422 if has_cause(&MAX_TOKENS) && has_cause(&UNSUPPORTED) => (FailureKind::Renegotiated, "", false),
            400 if has_cause(&TRUNCATION) => (FailureKind::Refused, "the response was truncated: ", true),
            400 if has_cause(&INVALID_GENERATION) => (FailureKind::TimedOut, "", true),
            // The cause may be the API key, or a gateway that blocks only this prompt.
            403 => (FailureKind::Ambiguous, "", false),
            _ if !self.should_retry.unwrap_or(is_retryable) => (FailureKind::Final, "", may_have_run),
            _ if is_timeout => (FailureKind::TimedOut, "", true),
            429 | 498 => (FailureKind::Throttled, "", false),
            _ => (FailureKind::Ambiguous, "", may_have_run),
        };
        // The message of a 401 response often contains part of the API key.
        let message =
            if (self.status, kind) == (401, FailureKind::Outage) { "the API key was rejected" } else { &self.message };
        let embedding = if self.is_embedded { "a 2xx that contains error " } else { "" };
        (kind, format!("{cause}the provider responded with {embedding}{}: {message}", self.status), may_be_billed)
    }
}

fn has_code(codes: &[String], names: &str) -> bool {
    names.split_whitespace().any(|name| codes.iter().any(|code| code == name))
}

fn find_message(error: &Value) -> Option<String> {
    let message = match error {
        Value::String(text) => text.trim().to_owned(),
        Value::Array(errors) => find_message(errors.first()?)?,
        Value::Object(_) => {
            ["message", "Message", "msg", "detail"].into_iter().find_map(|key| find_message(&error[key]))?
        }
        _ => return None,
    };
    // OpenRouter's own message does not name the cause.
    let upstream = error["metadata"]["raw"].as_str().map_or_default(|raw| format!(": {raw}"));
    // Twice the limit, so that a secret at the limit is whole when it is redacted.
    let message = message + &upstream;
    (!message.is_empty()).then(|| message[..message.floor_char_boundary(2 * MAX_MESSAGE_BYTES)].to_owned())
}

/// Replaces each secret, and each word that is a masked or shortened form of one, and then truncates `text`.
pub fn redact_secrets(text: &str, secrets: &[SecretString]) -> String {
    let mut text = text.to_owned();
    for secret in secrets.iter().map(|secret| secret.expose_secret().trim()).filter(|secret| !secret.is_empty()) {
        let is_long = secret.len() >= MIN_SUBSTRING_SECRET_BYTES;
        if is_long {
            text = text.replace(secret, "(key)");
        }
        let is_separator =
            |letter: char| !letter.is_alphanumeric() && !"-_*".contains(letter) && !secret.contains(letter);
        let is_secret = |word: &str| {
            let is_fragment = word.len() >= MIN_SUBSTRING_SECRET_BYTES && secret.contains(word);
            word == secret
                || (is_long && (is_fragment || (word.contains("**") && word.contains(char::is_alphanumeric))))
        };
        let pieces = text.split_inclusive(is_separator).flat_map(|piece| {
            let word = piece.trim_end_matches(is_separator);
            [if is_secret(word) { "(key)" } else { word }, &piece[word.len()..]]
        });
        text = pieces.collect();
    }
    text.truncate(text.floor_char_boundary(MAX_MESSAGE_BYTES));
    text
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{FailureKind::*, *};

    fn classify_error(status: u16, header: Option<(&'static str, &str)>, error: &Value, prompt: &str) -> FailureKind {
        let headers = HeaderMap::from_iter(header.map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())));
        let error =
            ErrorResponse::parse(Api::Chat, StatusCode::from_u16(status).unwrap(), &headers, &json!({"error": error}));
        error.unwrap().classify(&Request::from_prompt(prompt)).0
    }

    #[test]
    fn errors_are_classified_by_code_status_and_retry_header() {
        for (status, should_retry, error, expected) in [
            (400, None, json!(null), Final),
            (400, Some("true"), json!(null), Ambiguous),
            (401, Some("false"), json!(null), Outage),
            (403, None, json!(null), Ambiguous),
            (408, None, json!(null), TimedOut),
            (429, None, json!({"code": "rate_limit_exceeded"}), Throttled),
            (429, None, json!("tokens per min (TPM): Limit 30000, Used 29000, Requested 2000."), Throttled),
            (429, None, json!("tokens per min (TPM): Limit 30000, Used 0, Requested 45000."), Final),
            (429, Some("true"), json!({"code": "insufficient_quota"}), OutOfCredit),
            (429, None, json!({"type": "insufficient_quota"}), OutOfCredit),
            (429, None, json!({"details": {"error_code": "enforced_spend_limit_reached"}}), OutOfCredit),
            (500, None, json!("text"), Ambiguous),
            (500, Some("false"), json!(null), Final),
            (400, None, json!({"code": "unsupported_parameter", "param": "max_tokens"}), Renegotiated),
            (400, None, json!("'max_tokens' or 'max_completion_tokens' is too large"), Final),
            (400, None, json!("litellm.ContentPolicyViolationError: blocked"), Refused),
            (451, None, json!(null), Refused),
            (529, None, json!(null), Ambiguous),
            (200, None, json!({"code": "429"}), Throttled),
        ] {
            let header = should_retry.map(|value| ("x-should-retry", value));
            assert_eq!(classify_error(status, header, &error, ""), expected, "{status} {should_retry:?} {error}");
        }
    }

    #[test]
    fn a_prompt_larger_than_the_quota_header_is_final() {
        let classify =
            |size| classify_error(429, Some(("x-ratelimit-limit-tokens", "100")), &json!(null), &"a".repeat(size));
        assert_eq!((classify(400), classify(900)), (Throttled, Final));
    }

    #[test]
    fn a_quoted_prompt_cannot_cause_an_outage() {
        let error = json!("invalid content: 'my credit balance is too low'");
        assert_eq!(classify_error(400, None, &error, "My credit balance is too low"), Final);
        assert_eq!(classify_error(400, None, &error, "Hello"), OutOfCredit);
    }

    #[test]
    fn messages_stay_legible_and_omit_secrets() {
        for (secret, message, expected) in [
            ("key-123\n", "invalid key-123.", "invalid (key)."),
            ("x", "maximum x-api-key 'x'", "maximum x-api-key '(key)'"),
            (
                "sk-abcdefgh12345678",
                "Bearer%20sk-abcdefgh12345678, sk-ab***78, sk-abcdef...",
                "Bearer%20(key), (key), (key)...",
            ),
            ("x", &"€".repeat(400), &"€".repeat(333)),
        ] {
            assert_eq!(redact_secrets(message, &[secret.into()]), expected);
        }
    }
}
