use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};

use crate::{
    config::Model,
    model::{CallOutcome, Digest, JobId, Time, Usd},
    store::{CallRecord, JobRow},
};

/// Makes a property test generate the same cases on every run.
pub fn seeded_config() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), cases: 128, failure_persistence: None, ..Config::default() }
}

pub fn parse_usd(text: &str) -> Usd {
    text.parse().unwrap()
}

pub fn build_job_row() -> JobRow {
    let row = json!({
        "job_id": JobId::random(), "tenant": "acme", "status": "running", "job_type": "test", "schema_version": "1",
        "queue": "jobs", "definition_sha256": Digest::zero(), "payload_sha256": Digest::zero(), "payload_ref": "",
        "payload_bytes": 0, "created_at": Time::MIN, "updated_at": Time::MIN,
    });
    serde_json::from_value(row).unwrap()
}

/// A call that costs $0.02, and at most $0.10.
pub fn build_call(outcome: CallOutcome) -> CallRecord {
    let call = json!({
        "provider": "openai", "model": "test", "pricing_ref": "test", "max_cost": "0.1",
        "request_sha256": Digest::zero(), "outcome": outcome, "cost": (outcome == CallOutcome::Ok).then_some("0.02"),
    });
    serde_json::from_value(call).unwrap()
}

/// An OpenAI model at $1 and $2, with `fields` replacing its defaults.
pub fn build_model(fields: Value) -> Model {
    let price = json!({"ref": "test", "input": "1", "output": "2"});
    let mut model = json!({"provider": "openai", "model": "test", "max_concurrency": 1, "price": price});
    model.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    serde_json::from_value(model).unwrap()
}
