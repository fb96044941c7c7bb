//! Tenants and their limits.

use axum::{Json, extract::State};
use jobspine::{
    api::{ApiResult, Body, Ids, List, OffsetPaging, Operation, Params},
    model::{Rejection, TenantId, Time, Usd},
    store::Tenant,
};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::{Admin, AdminRoutes, AdminState, audit::Auditor};

pub fn add_routes(api: AdminRoutes) -> AdminRoutes {
    let op = Operation::new;
    api.with(
        list_tenants,
        op("GET /admin/v1/tenants", "list_tenants", "List tenants")
            .query::<OffsetPaging>()
            .response::<List<Tenant>>(200),
    )
    .with(get_tenant, op("GET /admin/v1/tenants/{tenant}", "get_tenant", "Show a tenant").response::<Tenant>(200))
    .with(
        set_tenant,
        op("PUT /admin/v1/tenants/{tenant}", "set_tenant", "Set a tenant's limits")
            .body::<Limits>()
            .response::<Tenant>(200),
    )
}

/// An omitted field keeps its value. Null removes a limit.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Limits {
    #[schemars(range(min = 1))]
    rate_per_s: Option<u32>,
    /// The maximum number of unfinished jobs.
    #[allow(dead_code, reason = "deserialized only for validation; the stored value comes from the raw JSON")]
    max_backlog: Option<u32>,
    monthly_budget_usd: Option<Usd>,
    suspended: Option<bool>,
}

pub async fn require_tenant(admin: &Admin, id: &TenantId) -> ApiResult<Tenant> {
    Ok(admin.stores.tenants.get_tenant_uncached(id).await?.ok_or_else(|| Rejection::not_found("tenant"))?)
}

pub fn reject_operator_id(id: &TenantId) -> ApiResult<()> {
    if id.is_operator() {
        return Err(Rejection::structure("/tenant", "expected a tenant id, 1 to 64 of A-Z a-z 0-9 _ -").into());
    }
    Ok(())
}

async fn list_tenants(State(admin): AdminState, Params(paging): Params<OffsetPaging>) -> ApiResult<Json<List<Tenant>>> {
    paging.select_page(admin.stores.tenants.list_tenants().await?)
}

async fn get_tenant(State(admin): AdminState, Ids(id): Ids<TenantId>) -> ApiResult<Json<Tenant>> {
    require_tenant(&admin, &id).await.map(Json)
}

async fn set_tenant(
    State(admin): AdminState,
    auditor: Auditor,
    Ids(id): Ids<String>,
    body: Body,
) -> ApiResult<Json<Tenant>> {
    let id: TenantId = id.parse().map_err(|error| Rejection::new(jobspine::model::Code::GateStructure, error))?;
    let (limits, mut changes): (Limits, Map<String, Value>) = (body.json()?, body.json()?);
    if limits.rate_per_s == Some(0) {
        return Err(Rejection::structure(
            "/rate_per_s",
            "expected at least 1; to reject all requests, set `suspended`",
        )
        .into());
    }
    if limits.monthly_budget_usd.is_some_and(|budget| budget < Usd::ZERO) {
        return Err(Rejection::structure("/monthly_budget_usd", "expected zero or more").into());
    }
    let defaults = Tenant::new(id.clone(), Time::MIN);
    changes.entry("rate_per_s").and_modify(|rate| *rate = limits.rate_per_s.unwrap_or(defaults.rate_per_s).into());
    changes.entry("suspended").and_modify(|flag| *flag = limits.suspended.unwrap_or(defaults.suspended).into());
    reject_operator_id(&id)?;
    let mut target = Value::Object(changes.clone());
    // A null removes a limit, and the audit log omits nulls.
    changes.iter().filter(|(_, value)| value.is_null()).for_each(|(name, _)| target[name] = "none".into());
    target["tenant"] = id.as_str().into();
    auditor.record_action(target).await?;
    Ok(Json(admin.stores.tenants.update_tenant(&id, &changes).await?))
}
