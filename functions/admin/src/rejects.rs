//! The ops log of rejected requests.

use axum::{Json, extract::State};
use jobspine::{
    api::{ApiResult, List, Operation, Paging, Params},
    model::{Code, TenantId},
    store::{Page, Range, Reject},
};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::{AdminRoutes, AdminState};

const MAX_GROUPED_REJECTS: usize = 1000;

pub fn add_routes(api: AdminRoutes) -> AdminRoutes {
    let list_op = Operation::new("GET /admin/v1/rejects", "list_rejects", "The ops log, newest first");
    api.with(list_rejects, list_op.query::<RejectQuery>().query::<Paging>().response::<List<Reject>>(200))
}

#[derive(Deserialize, JsonSchema)]
struct RejectQuery {
    tenant: Option<TenantId>,
    code: Option<Code>,
    /// Sums up to 1,000 records by code, source and location, most frequent first. `ts_utc` is then the latest.
    grouped: Option<bool>,
}

async fn list_rejects(
    State(admin): AdminState,
    Params(query): Params<RejectQuery>,
    Params(paging): Params<Paging>,
) -> ApiResult<Json<List<Reject>>> {
    let (range, is_grouped) = (paging.range()?, query.grouped == Some(true));
    let range = Range { limit: if is_grouped { MAX_GROUPED_REJECTS } else { range.limit }, ..range };
    let Page { mut items, next } = admin.stores.rejects.list_rejects(&range).await?;
    items.retain(|it| {
        (query.tenant.is_none() || query.tenant == it.tenant) && query.code.is_none_or(|code| code == it.code)
    });
    if is_grouped {
        items = Reject::sum_by_group(items);
    }
    Ok(List::from_page(Page { items, next }, |reject| reject))
}
