//! The domain types and limits. Nothing here does I/O.

mod codes;
mod cost;
mod error;
mod ids;
mod json;
pub mod limits;
mod money;
mod price;
mod rejection;
mod retry;
mod status;
mod time;
mod wait;

pub use codes::{Code, RetryClass};
pub use cost::{CallOutcome, ChainError, CostRow, Spend, verify_chain};
pub(crate) use error::ErrorKind;
pub use error::{Error, OrFatal, Result};
pub use ids::{Digest, EndpointId, EventId, InvalidId, JobId, KeyId, Shard, TenantId, Topic, random_bytes, random_hex};
pub use json::{escape_pointer, is_same_json, parse_body, strip_bom};
pub use money::Usd;
pub use price::{ContextTier, Price, Rates, ServiceTier, Tokens};
pub use rejection::{Rejection, RequestError};
pub use retry::{RetryPolicy, apply_jitter, is_retryable_status, parse_retry_after};
pub use status::{Queue, Status};
pub use time::{Span, Time};
pub use wait::{Resource, ResourceWait};

/// For `skip_serializing_if`.
pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Implements serde and `JsonSchema` for a type through its `Display` and `FromStr`.
macro_rules! text_serde {
    ($name:ident, $schema:tt) => {
        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
            }
        }

        impl schemars::JsonSchema for $name {
            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($name).into()
            }

            fn inline_schema() -> bool {
                true
            }

            fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
                schemars::json_schema!($schema)
            }
        }
    };
}
use text_serde;
