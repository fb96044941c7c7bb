//! The job detail (payload, definition, attempts, costs and deliveries), and the job's cost ledger.

use std::{sync::Arc, time::Duration};

use axum::{Json, extract::State};
use jobspine::{
    api::{ApiResult, Ids, JobView, List, OffsetPaging, Params, encode_cursor},
    config::Definition,
    executor::Diagnostics,
    model::{Code, CostRow, Digest, EndpointId, EventId, JobId, Spend, Status, Time, verify_chain},
    signing::{Claims, Envelope},
    store::{DeliveryState, JobRow, Stores, UnreadableItem},
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    AdminState,
    jobs::{self, JobSummary},
    transcript::{AttemptView, build_transcript},
};

/// Together with the transcript's size limit, these limits keep the response under Lambda's 6 MB.
const MAX_INLINE_PAYLOAD_BYTES: usize = 128 * 1024;
const MAX_INLINE_ENVELOPE_BYTES: u64 = 256 * 1024;
const ROWS_PER_PAGE: usize = 2000;

#[derive(Deserialize, JsonSchema)]
pub struct JobDetailQuery {
    /// Shows only this step's attempts, with far more of their text.
    step: Option<String>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Autopsy")]
pub struct JobDetail {
    #[serde(flatten)]
    summary: JobSummary,
    /// The body that was submitted, if it is at most 128 KiB.
    payload: Option<Value>,
    payload_ref: String,
    payload_sha256: Digest,
    definition: Value,
    definition_sha256: Digest,
    /// Of a failed job: from the outermost error to its first cause.
    errors: Vec<String>,
    diagnostics_ref: Option<String>,
    /// In the order they started.
    attempts: Vec<AttemptView>,
    /// The number of attempts omitted from `attempts`. Failed attempts are omitted last.
    attempts_omitted: usize,
    spend: Spend,
    ledger_head: Option<Digest>,
    chain: Verification,
    /// Of a completed job.
    signature: Option<Verification>,
    deliveries: Vec<DeliveryView>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Check")]
struct Verification {
    ok: bool,
    #[serde(rename = "fault")]
    error: Option<String>,
}

impl Verification {
    fn from_result<T>(result: &Result<T, impl ToString>) -> Self {
        Self { ok: result.is_ok(), error: result.as_ref().err().map(ToString::to_string) }
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Delivery")]
struct DeliveryView {
    /// Absent for the job's own `webhook_url`.
    endpoint_id: Option<EndpointId>,
    state: DeliveryState,
    attempts: u32,
    code: Option<Code>,
    next_at: Option<Time>,
}

pub async fn get_job(
    State(admin): AdminState,
    Ids(job_id): Ids<JobId>,
    Params(query): Params<JobDetailQuery>,
) -> ApiResult<Json<JobDetail>> {
    let (stores, row, event_id) = (&*admin.stores, jobs::require_job(&admin, &job_id).await?, EventId::of_job(&job_id));
    let diagnostics_ref = (row.status == Status::Failed).then(|| row.diagnostics_key());
    let mut job = JobView::from_row(&row);
    let (payload, definition, journal, costs, deliveries, claims, mut errors) = futures::try_join!(
        stores.content.get_bytes(&row.payload_ref),
        load_definition(stores, &row),
        stores.journal.get_journal(&job_id),
        stores.ledger.list_cost_rows(&job_id, 0),
        stores.deliveries.list_deliveries(&row.tenant, &event_id),
        load_and_verify_envelope(stores, &row, &mut job),
        load_error_chain(stores, diagnostics_ref.as_deref())
    )?;
    // Unreadable data is reported, so the operator can see why the job does not progress.
    let unreadable = definition.as_ref().err().into_iter().chain(journal.unreadable.iter().map(|entry| &entry.error));
    errors.extend(Vec::from_iter(unreadable.map(ToString::to_string).filter(|error| !errors.contains(error))));
    let definition = definition.ok();
    let (attempts, attempts_omitted) =
        build_transcript(stores, &row, definition.as_deref(), &payload, &journal.entries, query.step.as_deref())
            .await?;
    let signed_head = claims.as_ref().and_then(|claims| Some(claims.as_ref().ok()?.provenance.ledger_head.clone()));
    let ledger_head = signed_head.or(row.progress.ledger_head.clone());
    let deliveries = deliveries.into_iter().map(|delivery| {
        let next_at = (delivery.state == DeliveryState::Pending).then_some(delivery.next_at);
        DeliveryView {
            endpoint_id: delivery.key.endpoint_id,
            state: delivery.state,
            attempts: delivery.attempts,
            code: delivery.code,
            next_at,
        }
    });
    Ok(Json(JobDetail {
        payload: (payload.len() <= MAX_INLINE_PAYLOAD_BYTES)
            .then(|| jobspine::model::parse_body(&payload).ok())
            .flatten(),
        payload_ref: row.payload_ref.clone(),
        payload_sha256: row.payload_sha256.clone(),
        definition: json!(definition),
        definition_sha256: row.definition_sha256.clone(),
        errors,
        diagnostics_ref,
        attempts,
        attempts_omitted,
        spend: Spend::of(&costs),
        chain: Verification::from_result(&verify_chain(&costs, ledger_head.as_ref())),
        ledger_head,
        signature: claims.as_ref().map(Verification::from_result),
        deliveries: deliveries.collect(),
        summary: JobSummary::new(row, job),
    }))
}

/// Verifies a completed job's envelope, and adds the envelope or its download URL to `view`. Returns `None` if the job
/// has no envelope.
async fn load_and_verify_envelope(
    stores: &Stores,
    row: &JobRow,
    view: &mut JobView,
) -> anyhow::Result<Option<anyhow::Result<Claims>>> {
    let Some(key) = &row.progress.envelope_ref else { return Ok(None) };
    let (bytes, keys) =
        futures::try_join!(stores.content.get_bytes(key), stores.signing_keys.get_jwks_within(Duration::from_secs(1)))?;
    let envelope = serde_json::from_slice::<Envelope>(&bytes);
    if bytes.len() as u64 > MAX_INLINE_ENVELOPE_BYTES {
        view.envelope_url = Some(stores.content.presign_download_url(key).await?);
    } else if let Ok(envelope) = &envelope {
        (view.result, view.envelope) =
            (envelope.decode_unverified_claims().ok().map(|claims| claims.result), Some(envelope.clone()));
    }
    let verify = || {
        let claims = envelope?.verify(&keys)?;
        anyhow::ensure!(claims.job_id == row.job_id, "the envelope belongs to another job");
        Ok(claims)
    };
    Ok(Some(verify()))
}

async fn load_definition(stores: &Stores, row: &JobRow) -> anyhow::Result<Result<Arc<Definition>, UnreadableItem>> {
    match stores.config.get_definition(&row.definition_sha256).await {
        Ok(definition) => Ok(Ok(definition)),
        Err(error) => error.downcast().map(Err),
    }
}

async fn load_error_chain(stores: &Stores, diagnostics_ref: Option<&str>) -> anyhow::Result<Vec<String>> {
    let Some(key) = diagnostics_ref else { return Ok(Vec::new()) };
    let Some(object) = stores.content.get_object(key).await? else { return Ok(vec![format!("{key} is missing")]) };
    Ok(serde_json::from_slice::<Diagnostics>(&object.bytes)?.errors)
}

pub async fn get_ledger(
    State(admin): AdminState,
    Ids(job_id): Ids<JobId>,
    Params(paging): Params<OffsetPaging>,
) -> ApiResult<Json<List<CostRow>>> {
    let (from_seq, limit) = (paging.get_offset()?, paging.get_limit(ROWS_PER_PAGE)?);
    jobs::require_job(&admin, &job_id).await?;
    let mut data = admin.stores.ledger.list_cost_rows(&job_id, from_seq).await?;
    let next_cursor = data.get(limit).map(|row| encode_cursor(row.seq));
    data.truncate(limit);
    Ok(Json(List { data, next_cursor }))
}
