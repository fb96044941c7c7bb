//! The HTTP types, problem documents and OpenAPI generator that the tenant API, the operator API and the CLI share.

pub mod endpoints;
mod extract;
mod openapi;
mod problem;
mod routes;
mod wire;

pub use extract::{
    Body, IdempotencyKey, Ids, OffsetPaging, Paging, Params, decode_cursor, encode_cursor, get_bearer_token,
    get_source_ip,
};
pub use openapi::{Operation, OperationId};
pub use problem::{ApiResult, Problem};
pub use routes::{Routes, reject_query, serve};
pub use wire::{Accepted, FailureView, JobView, List};
