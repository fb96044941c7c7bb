//! Keys, envelopes, encrypted values and the webhook signatures.

mod encryption;
mod envelope;
mod keys;
pub mod webhook;

pub use encryption::{Ciphertext, DataKey};
pub use envelope::{Claims, Envelope, EnvelopeError, Provenance};
pub use keys::{ApiKey, Jwk, Jwks, SigningKey, secrets_match};
