use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD as BASE64};
use hmac::{Hmac, KeyInit, Mac};
use ring::signature::{Ed25519KeyPair, KeyPair};
use schemars::JsonSchema;
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

use crate::model::{Digest, KeyId, random_hex};

/// The Ed25519 key that signs envelopes.
pub struct SigningKey {
    pair: Ed25519KeyPair,
    pub public: Jwk,
}

impl SigningKey {
    /// CloudFormation can generate a random string but not a key, so the seed is that string's hash.
    pub fn from_secret(secret: &SecretString) -> Self {
        let pair = Ed25519KeyPair::from_seed_unchecked(&Sha256::digest(secret.expose_secret()))
            .expect("a SHA-256 hash is a 32-byte seed");
        let x = BASE64.encode(pair.public_key());
        // The key's thumbprint, as RFC 7638 defines it.
        let kid = BASE64.encode(Sha256::digest(format!(r#"{{"crv":"Ed25519","kty":"OKP","x":"{x}"}}"#)));
        let public = Jwk { kty: "OKP".into(), crv: "Ed25519".into(), alg: "EdDSA".into(), usage: "sig".into(), kid, x };
        Self { pair, public }
    }

    pub(super) fn sign(&self, message: &[u8]) -> String {
        BASE64.encode(self.pair.sign(message))
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Jwk {
    pub kty: String,
    pub crv: String,
    pub alg: String,
    #[serde(rename = "use")]
    pub usage: String,
    pub kid: String,
    pub x: String,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Jwks {
    pub keys: Vec<Jwk>,
}

/// A tenant's bearer key: `jsk_`, its id, and 192 random bits. Only its hash is stored.
pub struct ApiKey {
    pub id: KeyId,
    pub text: SecretString,
}

impl ApiKey {
    pub fn generate() -> Self {
        let id = KeyId::random();
        Self { text: format!("jsk_{}_{}", &id.as_str()["key_".len()..], random_hex::<24>()).into(), id }
    }

    pub fn parse(text: &str) -> Option<Self> {
        let (id, _) = text.strip_prefix("jsk_")?.split_once('_')?;
        Some(Self { id: format!("key_{id}").parse().ok()?, text: text.into() })
    }

    pub fn hash(&self) -> Digest {
        Digest::of(self.text.expose_secret())
    }
}

pub(super) fn build_hmac(key: &[u8], parts: &[&[u8]]) -> Hmac<Sha256> {
    let mut mac = Hmac::<Sha256>::new_from_slice(key).expect("HMAC accepts a key of any length");
    parts.iter().for_each(|part| mac.update(part));
    mac
}

/// Compares two secrets in constant time with respect to the index at which they differ.
pub fn secrets_match(actual: &str, expected: &str) -> bool {
    build_hmac(b"", &[actual.as_bytes()]).finalize() == build_hmac(b"", &[expected.as_bytes()]).finalize()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_generated_api_key_parses_to_the_same_id_and_hash() {
        let key = ApiKey::generate();
        let parsed = ApiKey::parse(key.text.expose_secret()).unwrap();
        assert_eq!((&parsed.id, parsed.hash()), (&key.id, key.hash()));
        for text in ["", "jsk_0123456789abcdef", "jsk_0123_secret", "key_0123456789abcdef_secret"] {
            assert!(ApiKey::parse(text).is_none(), "{text}");
        }
    }
}
