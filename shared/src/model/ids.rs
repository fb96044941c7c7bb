use std::{fmt, str::FromStr};

use ring::rand::{SecureRandom, SystemRandom};
use sha2::{Digest as _, Sha256};

use super::text_serde;

/// The error of parsing an id. The message omits the input, which could be a secret.
#[derive(Debug, thiserror::Error)]
#[error("expected {0}")]
pub struct InvalidId(&'static str);

macro_rules! id {
    ($(#[$doc:meta])* $name:ident, $expected:literal, $pattern:literal, $valid:expr) => {
        $(#[$doc])*
        #[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub struct $name(String);

        impl $name {
            /// Returns the value as text, exactly as it is serialized.
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl FromStr for $name {
            type Err = InvalidId;

            fn from_str(text: &str) -> Result<Self, InvalidId> {
                let is_valid: fn(&str) -> bool = $valid;
                is_valid(text).ok_or(InvalidId($expected)).map(|()| Self(text.to_owned()))
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&self.0)
            }
        }

        text_serde!($name, { "type": "string", "pattern": $pattern });
    };
}

id!(
    /// The id of a job: `job_` and 32 lower-case hex digits. Create one with [`str::parse`].
    JobId,
    "a job id, `job_` and 32 hex digits",
    "^job_[0-9a-f]{32}$",
    |text| is_hex(text, "job_", 32)
);
id!(
    /// The id of a tenant's API key: `key_` and 16 lower-case hex digits. It is not a secret.
    KeyId,
    "a key id, `key_` and 16 hex digits",
    "^key_[0-9a-f]{16}$",
    |text| is_hex(text, "key_", 16)
);
id!(EndpointId, "an endpoint id, `ep_` and 20 hex digits", "^ep_[0-9a-f]{20}$", |text| is_hex(text, "ep_", 20));
id!(
    /// A SHA-256 hash, as 64 lower-case hex digits.
    Digest,
    "64 hex digits",
    "^[0-9a-f]{64}$",
    |text| is_hex(text, "", 64)
);
id!(
    /// The id of a tenant: 1 to 64 of `A-Z a-z 0-9 _ -`, or the reserved `~operator`. Create one with [`str::parse`].
    TenantId,
    "a tenant id, 1 to 64 of A-Z a-z 0-9 _ -",
    "^([A-Za-z0-9_-]{1,64}|~operator)$",
    |text| text == OPERATOR || super::limits::is_name(text)
);
id!(Topic, "a topic, 1 to 200 visible ASCII characters with no `:`", "^[!-9;-~]{1,200}$", |text| is_visible_ascii(
    text, b":"
));
id!(EventId, "an event id, 1 to 200 visible ASCII characters with no `:` or `.`", "^[!--/-9;-~]{1,200}$", |text| {
    is_visible_ascii(text, b":.")
});

const OPERATOR: &str = "~operator";

fn is_hex(text: &str, prefix: &str, digit_count: usize) -> bool {
    text.strip_prefix(prefix)
        .is_some_and(|hex| hex.len() == digit_count && hex.bytes().all(|b| matches!(b, b'0'..=b'9' | b'a'..=b'f')))
}

fn is_visible_ascii(text: &str, forbidden: &[u8]) -> bool {
    (1..=200).contains(&text.len()) && text.bytes().all(|b| b.is_ascii_graphic() && !forbidden.contains(&b))
}

pub fn random_bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    SystemRandom::new().fill(&mut bytes).expect("the system random number generator is available");
    bytes
}

pub fn random_hex<const BYTES: usize>() -> String {
    hex::encode(random_bytes::<BYTES>())
}

#[doc(hidden)]
impl JobId {
    pub fn random() -> Self {
        Self(format!("job_{}", random_hex::<16>()))
    }

    /// The job id for an idempotency key. Each kind of submitter has its own `namespace`, so their ids cannot collide.
    pub fn derive(namespace: &str, tenant: &TenantId, key: &str) -> Self {
        Self(format!("job_{}", &Digest::of(format!("{namespace}\n{tenant}\n{key}")).0[..32]))
    }
}

#[doc(hidden)]
impl KeyId {
    pub fn random() -> Self {
        Self(format!("key_{}", random_hex::<8>()))
    }
}

impl EndpointId {
    pub fn random() -> Self {
        Self(format!("ep_{}", random_hex::<10>()))
    }
}

impl EventId {
    pub fn random() -> Self {
        Self(format!("evt_{}", random_hex::<16>()))
    }

    /// A job has exactly one terminal event, so the job id is also the event id.
    pub fn of_job(job_id: &JobId) -> Self {
        Self(job_id.0.clone())
    }
}

impl Topic {
    pub fn of_job(status: super::Status) -> Self {
        Self(format!("job.{status}"))
    }

    pub fn covers(&self, topic: &Topic) -> bool {
        self.0 == "*" || self == topic
    }
}

impl TenantId {
    /// The tenant of the operator's exports, backfills and purges. No API key can be created for it.
    #[doc(hidden)]
    pub fn operator() -> Self {
        Self(OPERATOR.to_owned())
    }

    /// Returns whether this is `~operator`, the tenant of the operator's exports, backfills and purges.
    pub fn is_operator(&self) -> bool {
        self.0 == OPERATOR
    }
}

impl Digest {
    /// Computes the SHA-256 hash of `bytes`.
    pub fn of(bytes: impl AsRef<[u8]>) -> Self {
        Self::finish(Sha256::new_with_prefix(bytes))
    }

    /// Finalizes an incremental hash.
    #[doc(hidden)]
    pub fn finish(hasher: Sha256) -> Self {
        Self(hex::encode(hasher.finalize()))
    }

    /// Returns 64 zeros: the `prev_hash` of a job's first cost row, and the ledger head of a job with no calls.
    pub fn zero() -> Self {
        Self("0".repeat(64))
    }
}

/// One of the partitions over which a hot partition key is distributed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Shard(u8);

impl Shard {
    /// Part of the stored format.
    const COUNT: u8 = 8;

    pub fn all() -> impl Iterator<Item = Self> {
        (0..Self::COUNT).map(Self)
    }

    pub fn of(text: &str) -> Self {
        Self(Sha256::digest(text)[0] % Self::COUNT)
    }

    pub fn random() -> Self {
        Self(fastrand::u8(..Self::COUNT))
    }

    pub fn key(self, prefix: impl fmt::Display) -> String {
        format!("{prefix}#{}", self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_accept_only_their_format() {
        let (job, key) = (JobId::random().0, KeyId::random().0);
        assert!(job.parse::<JobId>().is_ok() && key.parse::<KeyId>().is_ok());
        for text in [&job[..35], &format!("{job}0"), &format!("job_{}", "A".repeat(32)), &key, ""] {
            assert!(text.parse::<JobId>().is_err(), "{text}");
        }
        // The columns are validity as a tenant id, a topic and an event id.
        for (text, expected) in [
            ("Acme_1-x", [true, true, true]),
            ("~operator", [true, true, true]),
            ("~other", [false, true, true]),
            ("orders.paid", [false, true, false]),
            (&"a".repeat(64), [true, true, true]),
            (&"a".repeat(65), [false, true, true]),
            (&"a".repeat(200), [false, true, true]),
            (&"a".repeat(201), [false; 3]),
            ("a:b", [false; 3]),
            ("a b", [false; 3]),
            ("é", [false; 3]),
            ("", [false; 3]),
        ] {
            let actual =
                [text.parse::<TenantId>().is_ok(), text.parse::<Topic>().is_ok(), text.parse::<EventId>().is_ok()];
            assert_eq!(actual, expected, "{text}");
        }
    }

    /// These values are stored, so a change would break idempotency and index lookups after an upgrade.
    #[test]
    fn derived_ids_and_shards_are_stable() {
        let job_id = JobId::derive("api", &"acme".parse().unwrap(), "order-1");
        assert_eq!(job_id.as_str(), "job_ba82e635e5546dd8822ee64014524f11");
        assert_eq!(Shard::of("abc").key("jobs"), "jobs#2");
    }
}
