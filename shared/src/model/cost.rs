use std::collections::HashSet;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Digest, JobId, ServiceTier, TenantId, Time, Usd};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum CallOutcome {
    /// The provider responded and billed the call, even if the response was unusable.
    Ok,
    /// Rejected or never sent, so not billed.
    Error,
    /// It may have been billed, up to `max_cost_usd`.
    Unknown,
}

/// One model call in a job's ledger.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct CostRow {
    /// The job that made the call.
    pub job_id: JobId,
    /// The tenant that owns the job.
    pub tenant: TenantId,
    /// The row's index in the job's hash chain.
    pub seq: u32,
    /// Identifies the call. A later row with the same id supersedes an `unknown` row.
    pub call_id: String,
    /// The name of the step.
    pub unit_id: String,
    /// The model's provider.
    pub provider: String,
    /// The provider's name for the model.
    pub model: String,
    /// The provider's id for the request.
    pub request_id: Option<String>,
    /// Whether the call was billed.
    pub outcome: CallOutcome,
    /// Uncached input tokens. Like the other counts, null if the outcome is `unknown`.
    pub input_tokens: Option<u64>,
    /// Input tokens that were read from the provider's cache.
    pub cache_read_tokens: Option<u64>,
    /// Input tokens that were written to the provider's cache.
    pub cache_write_tokens: Option<u64>,
    /// Output tokens, including reasoning.
    pub output_tokens: Option<u64>,
    /// The `ref` of the price that was applied.
    pub pricing_ref: String,
    /// The cost, unless the outcome is `unknown`.
    pub cost_usd: Option<Usd>,
    /// The maximum cost, if the outcome is `unknown`.
    pub max_cost_usd: Option<Usd>,
    /// The job's known cost, up to and including this row.
    pub cumulative_after_usd: Usd,
    /// When the row was written.
    pub ts_utc: Time,
    /// The `hash` of the previous row, or 64 zeros.
    pub prev_hash: Digest,
    /// SHA-256 of this row as compact JSON, with 64 zeros in this field.
    pub hash: Digest,
    /// The model that the response names, such as a dated version of `model`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub response_model: Option<String>,
    /// The tier that the response reports. Absent if that tier has no price, and in format-1 rows.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub service_tier: Option<ServiceTier>,
    /// The part of `cache_write_tokens` that has the extended lifetime, if it is not zero.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub extended_cache_write_tokens: Option<u64>,
}

impl CostRow {
    /// Computes the value that `hash` must have.
    pub fn compute_hash(&self) -> Digest {
        // This encoding is frozen. A new field must be hashed only when it is present, so stored rows still verify.
        let Self {
            job_id,
            tenant,
            seq,
            call_id,
            unit_id,
            provider,
            model,
            request_id,
            outcome,
            input_tokens,
            cache_read_tokens,
            cache_write_tokens,
            output_tokens,
            pricing_ref,
            cost_usd,
            max_cost_usd,
            cumulative_after_usd,
            ts_utc,
            prev_hash,
            hash: _,
            response_model,
            service_tier,
            extended_cache_write_tokens,
        } = self;
        let outcome = match outcome {
            CallOutcome::Ok => "ok",
            CallOutcome::Error => "error",
            CallOutcome::Unknown => "unknown",
        };
        let mut encoded = json!({
            "job_id": job_id, "tenant": tenant, "seq": seq, "call_id": call_id, "unit_id": unit_id,
            "provider": provider, "model": model, "request_id": request_id, "outcome": outcome,
            "input_tokens": input_tokens, "cache_read_tokens": cache_read_tokens,
            "cache_write_tokens": cache_write_tokens, "output_tokens": output_tokens,
            "pricing_ref": pricing_ref, "cost_usd": cost_usd, "max_cost_usd": max_cost_usd,
            "cumulative_after_usd": cumulative_after_usd, "ts_utc": ts_utc, "prev_hash": prev_hash,
            "hash": Digest::zero(),
        });
        for (name, value) in [
            ("response_model", json!(response_model)),
            ("service_tier", json!(service_tier)),
            ("extended_cache_write_tokens", json!(extended_cache_write_tokens)),
        ] {
            if !value.is_null() {
                encoded[name] = value;
            }
        }
        Digest::of(encoded.to_string())
    }
}

/// The totals of a job's cost rows. A call's known row supersedes its `unknown` one.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Spend {
    pub calls: u64,
    pub input_tokens: u64,
    pub cache_read_tokens: u64,
    pub cache_write_tokens: u64,
    pub output_tokens: u64,
    pub cost_usd: Usd,
    pub unknown_calls: u64,
    pub unknown_max_usd: Usd,
}

impl Spend {
    pub fn of(rows: &[CostRow]) -> Self {
        let is_known = |row: &CostRow| row.outcome != CallOutcome::Unknown;
        let known: HashSet<&str> = rows.iter().filter(|row| is_known(row)).map(|row| row.call_id.as_str()).collect();
        let mut spend = Self::default();
        for row in rows.iter().filter(|row| is_known(row) || !known.contains(row.call_id.as_str())) {
            spend.calls += 1;
            spend.input_tokens += row.input_tokens.unwrap_or(0);
            spend.cache_read_tokens += row.cache_read_tokens.unwrap_or(0);
            spend.cache_write_tokens += row.cache_write_tokens.unwrap_or(0);
            spend.output_tokens += row.output_tokens.unwrap_or(0);
            spend.cost_usd = spend.cost_usd + row.cost_usd.unwrap_or_default();
            spend.unknown_calls += u64::from(!is_known(row));
            spend.unknown_max_usd = spend.unknown_max_usd + row.max_cost_usd.unwrap_or_default();
        }
        spend
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ChainError {
    #[error("cost row {0} is missing")]
    Missing(u32),
    #[error("cost row {0} was changed")]
    Changed(u32),
    #[error("cost row {0} does not follow from the row before it")]
    Unlinked(u32),
    #[error("no cost row has the recorded head hash, so rows were removed or rewritten")]
    HeadMissing,
}

/// Verifies the hash chain of a job's `rows`, and that it includes `head`. Returns the number of rows after `head`,
/// which a worker that lost its lease can add after the job has ended.
pub fn verify_chain(rows: &[CostRow], head: Option<&Digest>) -> Result<usize, ChainError> {
    let (mut previous, mut known) = (Digest::zero(), Usd::ZERO);
    for (seq, row) in (0..).zip(rows) {
        known = known + row.cost_usd.unwrap_or_default();
        if row.seq != seq {
            return Err(ChainError::Missing(seq));
        } else if row.hash != row.compute_hash() {
            return Err(ChainError::Changed(seq));
        } else if row.prev_hash != previous || row.cumulative_after_usd != known {
            return Err(ChainError::Unlinked(seq));
        }
        previous = row.hash.clone();
    }
    match head {
        Some(head) if *head != Digest::zero() => {
            rows.iter().rev().position(|row| row.hash == *head).ok_or(ChainError::HeadMissing)
        }
        _ => Ok(rows.len()),
    }
}
