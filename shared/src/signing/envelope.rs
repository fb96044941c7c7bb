use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD as BASE64};
use ring::signature::{ED25519, UnparsedPublicKey};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::value::RawValue;

use super::{Jwks, SigningKey};
use crate::model::{Digest, JobId, TenantId, Time};

/// A signed result: a JWS in flattened JSON form.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Envelope {
    pub protected: String,
    pub payload: String,
    pub signature: String,
}

/// The signed payload of an envelope.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Claims {
    pub job_id: JobId,
    /// The job that the operator reran to create this one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rerun_of: Option<JobId>,
    pub tenant: TenantId,
    pub job_type: String,
    pub schema_version: String,
    pub definition_sha256: Digest,
    pub payload_sha256: Digest,
    pub created_at: Time,
    pub completed_at: Time,
    pub result: Box<RawValue>,
    pub provenance: Provenance,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Provenance {
    pub models: Vec<String>,
    pub calls: u64,
    /// The hash of the job's last cost row; zeros if it made no call.
    pub ledger_head: Digest,
}

#[derive(Serialize, Deserialize)]
struct Header {
    alg: String,
    kid: String,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum EnvelopeError {
    #[error("the envelope's {0} is malformed")]
    Malformed(&'static str),
    #[error("the envelope is not signed with EdDSA")]
    Algorithm,
    #[error("the envelope's key is not in the key set: it was revoked, or belongs to another stack")]
    UnknownKey,
    #[error("the signature does not match: the envelope was modified")]
    Signature,
}

impl Envelope {
    pub fn sign(claims: &Claims, key: &SigningKey) -> Self {
        let header = Header { alg: "EdDSA".into(), kid: key.public.kid.clone() };
        let protected = BASE64.encode(serde_json::to_vec(&header).expect("the header serializes to JSON"));
        let payload = BASE64.encode(serde_json::to_vec(claims).expect("the claims serialize to JSON"));
        Self { signature: key.sign(format!("{protected}.{payload}").as_bytes()), protected, payload }
    }

    pub fn verify(&self, keys: &Jwks) -> Result<Claims, EnvelopeError> {
        let header: Header = decode_part(&self.protected, "header")?;
        if header.alg != "EdDSA" {
            return Err(EnvelopeError::Algorithm);
        }
        let key = keys.keys.iter().find(|key| key.kid == header.kid).ok_or(EnvelopeError::UnknownKey)?;
        let public_key = BASE64.decode(&key.x).map_err(|_| EnvelopeError::Malformed("key"))?;
        let signature = BASE64.decode(&self.signature).map_err(|_| EnvelopeError::Malformed("signature"))?;
        UnparsedPublicKey::new(&ED25519, public_key)
            .verify(format!("{}.{}", self.protected, self.payload).as_bytes(), &signature)
            .map_err(|_| EnvelopeError::Signature)?;
        self.decode_unverified_claims()
    }

    pub fn decode_unverified_claims(&self) -> Result<Claims, EnvelopeError> {
        decode_part(&self.payload, "payload")
    }
}

fn decode_part<T: DeserializeOwned>(text: &str, part: &'static str) -> Result<T, EnvelopeError> {
    BASE64.decode(text).ok().and_then(|json| serde_json::from_slice(&json).ok()).ok_or(EnvelopeError::Malformed(part))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    fn sign_example(secret: &str) -> (Envelope, Jwks) {
        let claims = json!({
            "job_id": format!("job_{}", "0".repeat(32)), "tenant": "acme", "job_type": "echo", "schema_version": "1",
            "definition_sha256": Digest::zero(), "payload_sha256": Digest::zero(),
            "created_at": Time::MIN, "completed_at": Time::MIN, "result": "RESULT",
            "provenance": {"models": [], "calls": 0, "ledger_head": Digest::zero()},
        });
        let claims = serde_json::from_str(&claims.to_string().replace(r#""RESULT""#, "[1.10, 1e400]")).unwrap();
        let key = SigningKey::from_secret(&secret.into());
        (Envelope::sign(&claims, &key), Jwks { keys: vec![key.public] })
    }

    #[test]
    fn verification_selects_the_key_by_id_and_returns_the_exact_result() {
        let (envelope, keys) = sign_example("first");
        let (_, mut other_keys) = sign_example("second");
        assert_eq!(envelope.verify(&other_keys).unwrap_err(), EnvelopeError::UnknownKey);
        other_keys.keys.extend(keys.keys);
        assert_eq!(envelope.verify(&other_keys).unwrap().result.get(), "[1.10, 1e400]");
    }

    #[test]
    fn other_algorithms_are_rejected() {
        let (envelope, keys) = sign_example("first");
        let protected = BASE64.encode(json!({"alg": "none", "kid": keys.keys[0].kid}).to_string());
        assert_eq!(Envelope { protected, ..envelope }.verify(&keys).unwrap_err(), EnvelopeError::Algorithm);
    }

    proptest! {
        #![proptest_config(crate::test_support::seeded_config())]

        #[test]
        fn any_flipped_bit_fails_verification(part in 0..3_usize, index: prop::sample::Index, bit in 0..8) {
            let (mut envelope, keys) = sign_example("first");
            let text = &mut *[&mut envelope.protected, &mut envelope.payload, &mut envelope.signature][part];
            let mut bytes = BASE64.decode(&*text).unwrap();
            *index.get_mut(&mut bytes) ^= 1_u8 << bit;
            *text = BASE64.encode(bytes);
            prop_assert!(envelope.verify(&keys).is_err());
        }
    }
}
