//! `jobspine.toml`: its parser, its validation, and the definitions that it compiles to.

mod bundle;
mod catalog;
mod compile;
mod compile_model;
mod compile_price;
mod compile_step;
mod definition;
mod encoding;
mod file;
mod json_tape;
mod lazy_json;
mod model;
mod model_family;
pub(crate) mod native_schema;
mod price_list;
mod report;
mod schedule;
mod schema;
mod schema_pattern;
pub mod template;

pub use bundle::{Bundle, Compiled};
pub use catalog::{BuiltinSource, Catalog, Retention, Source, SourceKind, WebhookPolicy};
pub use definition::{Action, Definition, ForEach, HeaderSource, Http, OnRerun, Pipeline, Prompt, Step, Work};
pub use model::{ApiType, Model, Provider, ReasoningEffort, RequestOptions, StructuredOutputMode, list_fallback_chain};
pub use model_family::ModelFamily;
pub use report::{ConfigError, ConfigErrors};
pub use schedule::{CatchUp, Schedule};
pub use schema::{Schema, SchemaViolation};
