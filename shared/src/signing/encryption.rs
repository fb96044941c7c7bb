use anyhow::{Context, Result, anyhow};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD as BASE64};
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use sha2::{Digest, Sha256};

use crate::model::random_bytes;

/// A value encrypted with AES-256-GCM: its nonce and ciphertext, in base64url.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Ciphertext(pub String);

/// Encrypts values that must not be readable in a table or a download: secrets, endpoint headers, cursors, cookies.
pub struct DataKey(LessSafeKey);

impl DataKey {
    pub fn from_secret(secret: &SecretString) -> Self {
        Self(LessSafeKey::new(
            UnboundKey::new(&AES_256_GCM, &Sha256::digest(secret.expose_secret()))
                .expect("a SHA-256 hash is a 32-byte key"),
        ))
    }

    /// Encrypts `value`. `owner` is the associated data, so the ciphertext cannot be moved to another row.
    pub fn encrypt(&self, owner: &str, value: &impl Serialize) -> Ciphertext {
        let nonce = random_bytes::<NONCE_LEN>();
        let mut bytes = serde_json::to_vec(value).expect("the value serializes to JSON");
        self.0
            .seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::from(owner), &mut bytes)
            .expect("the plaintext is below the cipher's size limit");
        Ciphertext(BASE64.encode([&nonce[..], &bytes].concat()))
    }

    pub fn decrypt<T: DeserializeOwned>(&self, owner: &str, encrypted: &Ciphertext) -> Result<T> {
        let mut bytes = BASE64.decode(&encrypted.0)?;
        let (nonce, ciphertext) =
            bytes.split_first_chunk_mut().context("the encrypted value is shorter than its nonce")?;
        let plaintext = self.0.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::from(owner), ciphertext);
        let plaintext = plaintext.map_err(|_| anyhow!("cannot decrypt the value with the stack's data key"))?;
        serde_json::from_slice(plaintext)
            .map_err(|_| anyhow!("cannot deserialize the decrypted value as `{}`", std::any::type_name::<T>()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn decryption_requires_the_same_key_and_owner() {
        let key = DataKey::from_secret(&"first".into());
        let encrypted = key.encrypt("acme", &"plaintext");
        assert_eq!(key.decrypt::<String>("acme", &encrypted).unwrap(), "plaintext");
        assert!(key.decrypt::<String>("other", &encrypted).is_err());
        assert!(DataKey::from_secret(&"second".into()).decrypt::<String>("acme", &encrypted).is_err());
        assert_ne!(key.encrypt("acme", &"plaintext"), encrypted, "each encryption uses a new nonce");
        let type_error = key.decrypt::<u8>("acme", &encrypted).unwrap_err();
        assert_eq!(format!("{type_error:#}"), "cannot deserialize the decrypted value as `u8`");
    }

    #[test]
    fn any_flipped_bit_or_truncation_fails_decryption() {
        let key = DataKey::from_secret(&"first".into());
        let bytes = BASE64.decode(key.encrypt("acme", &"plaintext").0).unwrap();
        let is_rejected = |bytes: &[u8]| key.decrypt::<String>("acme", &Ciphertext(BASE64.encode(bytes))).is_err();
        for index in 0..bytes.len() {
            assert!(is_rejected(&bytes[..index]), "length {index}");
            for bit in 0..8 {
                let mut modified = bytes.clone();
                modified[index] ^= 1 << bit;
                assert!(is_rejected(&modified), "byte {index}, bit {bit}");
            }
        }
    }
}
