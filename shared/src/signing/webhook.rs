//! Signs and verifies webhook requests.
//!
//! Every request has two HMAC-SHA256 signatures: Jobspine's own, which [`verify`] checks, and a Standard Webhooks
//! signature, which [`verify_standard`] checks. Checking one is sufficient. Pass the body's raw bytes: JSON that was
//! parsed and serialized again may not match.
//!
//! ```
//! use jobspine::webhook::{self, Message};
//!
//! let secret = "whsec_dGVzdA==";
//! let message = Message { event_id: "evt_1", topic: "orders.paid", timestamp: 1_750_000_000, body: b"{}" };
//! let headers = message.headers(secret, None)?;
//! webhook::verify(secret, &headers, b"{}", 1_750_000_060)?;
//! webhook::verify_standard(secret, &headers, b"{}", 1_750_000_060)?;
//! # Ok::<(), webhook::SignatureError>(())
//! ```

use base64::{Engine, prelude::BASE64_STANDARD as BASE64};
use hmac::{Hmac, Mac};
use http::{HeaderMap, HeaderValue};
use secrecy::SecretString;
use sha2::Sha256;

use super::keys::build_hmac;
use crate::model::{EventId, Topic, random_bytes};

/// The maximum difference, in either direction, between a signature's timestamp and the current time.
pub const TOLERANCE_SECONDS: u64 = 300;

const ID: &str = "x-ultimate-webhook-id";
/// The name of the header that contains the event's topic.
pub const TOPIC: &str = "x-ultimate-webhook-topic";
const SIGNATURE: &str = "x-ultimate-webhook-signature";
/// The name of the Standard Webhooks header that contains the event id. Use it to deduplicate deliveries.
pub const STANDARD_ID: &str = "webhook-id";
const STANDARD_TIMESTAMP: &str = "webhook-timestamp";
const STANDARD_SIGNATURE: &str = "webhook-signature";

/// The reason that signing or verification failed.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum SignatureError {
    /// The header with this name is missing or malformed.
    #[error("the {0} header is missing or malformed")]
    Header(&'static str),
    /// The timestamp differs from the current time by more than [`TOLERANCE_SECONDS`].
    #[error("the signature's timestamp differs from the current time by more than 300 seconds")]
    Stale,
    /// No signature matches: the secret is different, or the request was modified.
    #[error("the signature does not match the body")]
    Mismatch,
    /// The secret is not `whsec_` followed by base64.
    #[error("the secret is not `whsec_` followed by base64")]
    Secret,
}

/// Generates a signing secret: `whsec_` followed by 32 random bytes in base64.
pub fn generate_secret() -> SecretString {
    format!("whsec_{}", BASE64.encode(random_bytes::<32>())).into()
}

/// The signed content of one delivery attempt.
pub struct Message<'a> {
    /// The event's id, which is the same in every attempt.
    pub event_id: &'a str,
    /// The event's topic, such as `job.completed`.
    pub topic: &'a str,
    /// The time of the attempt, in Unix seconds.
    pub timestamp: i64,
    /// The raw bytes of the request body.
    pub body: &'a [u8],
}

impl Message<'_> {
    /// Returns the value of `x-ultimate-webhook-signature`: `t=TIMESTAMP,v1=HEX`.
    pub fn signature(&self, secret: &str) -> String {
        format!("t={},v1={}", self.timestamp, hex::encode(self.compute_mac(secret).finalize().into_bytes()))
    }

    /// Returns the headers of both signature schemes. During a rotation, the `previous` secret adds a second Standard
    /// Webhooks signature.
    ///
    /// Fails if a secret is malformed, or if `event_id` or `topic` is not a valid header value.
    pub fn headers(&self, secret: &str, previous: Option<&str>) -> Result<HeaderMap, SignatureError> {
        let standard = std::iter::once(secret).chain(previous).map(|secret| {
            let mac = compute_standard_mac(secret, self.event_id, self.timestamp, self.body)?;
            Ok(format!("v1,{}", BASE64.encode(mac.finalize().into_bytes())))
        });
        let mut headers = HeaderMap::new();
        for (name, value) in [
            (ID, self.event_id),
            (TOPIC, self.topic),
            (SIGNATURE, &self.signature(secret)),
            (STANDARD_ID, self.event_id),
            (STANDARD_TIMESTAMP, &self.timestamp.to_string()),
            (STANDARD_SIGNATURE, &standard.collect::<Result<Vec<_>, _>>()?.join(" ")),
        ] {
            headers.insert(name, HeaderValue::from_str(value).map_err(|_| SignatureError::Header(name))?);
        }
        Ok(headers)
    }

    fn compute_mac(&self, secret: &str) -> Hmac<Sha256> {
        let prefix = format!("v1:{}:{}:{}:", self.timestamp, self.event_id, self.topic);
        build_hmac(secret.as_bytes(), &[prefix.as_bytes(), self.body])
    }
}

/// Verifies `x-ultimate-webhook-signature`, which covers the timestamp, event id, topic and body.
///
/// `now` is the current time in Unix seconds.
pub fn verify(secret: &str, headers: &HeaderMap, body: &[u8], now: i64) -> Result<(), SignatureError> {
    let event_id: EventId = parse_header(headers, ID)?;
    let topic: Topic = parse_header(headers, TOPIC)?;
    let (timestamp, signature) = parse_header::<String>(headers, SIGNATURE)?
        .strip_prefix("t=")
        .and_then(|rest| rest.split_once(",v1="))
        .and_then(|(timestamp, signature)| Some((timestamp.parse().ok()?, hex::decode(signature).ok()?)))
        .ok_or(SignatureError::Header(SIGNATURE))?;
    check_age(timestamp, now)?;
    let message = Message { event_id: event_id.as_str(), topic: topic.as_str(), timestamp, body };
    message.compute_mac(secret).verify_slice(&signature).map_err(|_| SignatureError::Mismatch)
}

/// Verifies the Standard Webhooks headers, which cover the timestamp, event id and body, but not the topic.
///
/// One matching signature is sufficient. `now` is the current time in Unix seconds.
pub fn verify_standard(secret: &str, headers: &HeaderMap, body: &[u8], now: i64) -> Result<(), SignatureError> {
    let signatures: String = parse_header(headers, STANDARD_SIGNATURE)?;
    let timestamp = parse_header(headers, STANDARD_TIMESTAMP)?;
    check_age(timestamp, now)?;
    let mac = compute_standard_mac(secret, &parse_header::<String>(headers, STANDARD_ID)?, timestamp, body)?;
    let mut candidates =
        signatures.split(' ').filter_map(|signature| BASE64.decode(signature.strip_prefix("v1,")?).ok());
    candidates.any(|signature| mac.clone().verify_slice(&signature).is_ok()).ok_or(SignatureError::Mismatch)
}

fn compute_standard_mac(secret: &str, id: &str, timestamp: i64, body: &[u8]) -> Result<Hmac<Sha256>, SignatureError> {
    let key = secret.strip_prefix("whsec_").and_then(|key| BASE64.decode(key).ok()).ok_or(SignatureError::Secret)?;
    Ok(build_hmac(&key, &[format!("{id}.{timestamp}.").as_bytes(), body]))
}

fn parse_header<T: std::str::FromStr>(headers: &HeaderMap, name: &'static str) -> Result<T, SignatureError> {
    headers.get(name).and_then(|value| value.to_str().ok()?.parse().ok()).ok_or(SignatureError::Header(name))
}

fn check_age(timestamp: i64, now: i64) -> Result<(), SignatureError> {
    (timestamp.abs_diff(now) <= TOLERANCE_SECONDS).ok_or(SignatureError::Stale)
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECRET: &str = "whsec_bmV3";
    const PREVIOUS_SECRET: &str = "whsec_b2xk";
    const MESSAGE: Message<'_> = Message { event_id: "evt_1", topic: "orders.paid", timestamp: 1000, body: b"{}" };

    #[test]
    fn both_schemes_check_the_secret_body_and_timestamp() {
        let headers = MESSAGE.headers(SECRET, None).unwrap();
        for (secret, body, now, expected) in [
            (SECRET, "{}", 700, Ok(())),
            (SECRET, "{}", 1300, Ok(())),
            (SECRET, "{}", 699, Err(SignatureError::Stale)),
            (SECRET, "{}", 1301, Err(SignatureError::Stale)),
            (SECRET, "{ }", 1000, Err(SignatureError::Mismatch)),
            (PREVIOUS_SECRET, "{}", 1000, Err(SignatureError::Mismatch)),
        ] {
            assert_eq!(verify(secret, &headers, body.as_bytes(), now), expected, "{secret} {body} {now}");
            assert_eq!(verify_standard(secret, &headers, body.as_bytes(), now), expected, "{secret} {body} {now}");
        }
    }

    #[test]
    fn every_header_is_required_and_signed() {
        let headers = MESSAGE.headers(SECRET, None).unwrap();
        let verify_both = |headers: &HeaderMap| {
            verify(SECRET, headers, b"{}", 1000).and(verify_standard(SECRET, headers, b"{}", 1000))
        };
        for name in [ID, TOPIC, SIGNATURE, STANDARD_ID, STANDARD_TIMESTAMP, STANDARD_SIGNATURE] {
            let mut modified = headers.clone();
            modified.insert(name, HeaderValue::from_static("1001"));
            assert!(verify_both(&modified).is_err(), "{name}");
            modified.remove(name);
            assert_eq!(verify_both(&modified), Err(SignatureError::Header(name)));
        }
    }

    #[test]
    fn the_previous_secret_verifies_only_the_standard_signature() {
        let headers = MESSAGE.headers(SECRET, Some(PREVIOUS_SECRET)).unwrap();
        assert_eq!(verify_standard(SECRET, &headers, b"{}", 1000), Ok(()));
        assert_eq!(verify_standard(PREVIOUS_SECRET, &headers, b"{}", 1000), Ok(()));
        assert_eq!(verify(PREVIOUS_SECRET, &headers, b"{}", 1000), Err(SignatureError::Mismatch));
    }
}
