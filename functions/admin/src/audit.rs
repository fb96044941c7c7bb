//! Records operator actions, and lists them.

use std::{fmt::Write, sync::Arc};

use axum::{
    Json,
    extract::{FromRequestParts, State},
};
use http::request::Parts;
use jobspine::{
    api::{ApiResult, List, Operation, OperationId, Paging, Params, get_source_ip},
    model::RequestError,
    store::{AuditRecord, Stores},
};
use serde_json::Value;

use crate::{Admin, AdminRoutes, AdminState};

pub fn add_routes(api: AdminRoutes) -> AdminRoutes {
    let list_op = Operation::new("GET /admin/v1/audit-log", "list_audit_log", "Operator actions, newest first");
    api.with(list_audit_log, list_op.query::<Paging>().response::<List<AuditRecord>>(200))
}

/// Every handler that changes something takes this extractor.
pub struct Auditor {
    stores: Arc<Stores>,
    action: OperationId,
    source_ip: Option<String>,
}

impl FromRequestParts<Arc<Admin>> for Auditor {
    type Rejection = RequestError;

    async fn from_request_parts(parts: &mut Parts, admin: &Arc<Admin>) -> ApiResult<Self> {
        let action = *parts.extensions.get().expect("`Routes::with` adds the operation's id");
        Ok(Self { stores: admin.stores.clone(), action, source_ip: get_source_ip(&parts.extensions) })
    }
}

impl Auditor {
    /// Call it after validation and before the change, so that no change lacks a record. `target` is an object of
    /// identifiers, whose null members are omitted.
    pub async fn record_action(&self, target: Value) -> ApiResult<()> {
        let record = AuditRecord {
            ts_utc: self.stores.clock.now(),
            action: self.action.0.to_owned(),
            target: format_target(&target),
            source_ip: self.source_ip.clone(),
        };
        Ok(self.stores.audit_log.insert_record(&record).await?)
    }
}

fn format_target(target: &Value) -> String {
    let mut text = String::new();
    for (name, value) in target.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null()) {
        // Any other value is written as JSON, so it cannot imitate a further pair.
        let bare = value.as_str().filter(|text| text.bytes().all(|byte| byte.is_ascii_graphic() && byte != b'"'));
        let _ = write!(text, " {name}={}", bare.map_or_else(|| value.to_string(), str::to_owned));
    }
    text.trim_start().to_owned()
}

async fn list_audit_log(
    State(admin): AdminState,
    Params(paging): Params<Paging>,
) -> ApiResult<Json<List<AuditRecord>>> {
    Ok(List::from_page(admin.stores.audit_log.list_records(&paging.range()?).await?, |record| record))
}
