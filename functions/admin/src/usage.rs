//! Usage totals for invoicing.

use std::collections::BTreeMap;

use axum::{Json, extract::State};
use jobspine::{
    api::{ApiResult, List, OffsetPaging, Operation, Params},
    model::{Code, Rejection, Spend, TenantId, Time},
    store::{Measure, UsageEntry},
};
use rust_decimal::{Decimal, prelude::ToPrimitive};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{AdminRoutes, AdminState};

const ROWS_PER_PAGE: usize = 5000;

pub fn add_routes(api: AdminRoutes) -> AdminRoutes {
    api.with(
        get_usage,
        Operation::new("GET /admin/v1/usage", "get_usage", "Usage totals")
            .query::<UsageQuery>()
            .query::<OffsetPaging>()
            .response::<Usage>(200),
    )
}

#[derive(Deserialize, JsonSchema)]
struct UsageQuery {
    /// The start of this month by default.
    since: Option<Time>,
    until: Option<Time>,
    /// Any of `tenant`, `job_type`, `model` and `day`, with commas. `tenant` by default.
    group_by: Option<String>,
    tenant: Option<TenantId>,
}

#[derive(Serialize, JsonSchema)]
struct Usage {
    since: Time,
    until: Time,
    data: Vec<UsageRow>,
    next_cursor: Option<String>,
    total: UsageRow,
}

/// A call counts when its cost row was written, and a job when it ended. Jobs belong to no model.
#[derive(Serialize, JsonSchema)]
struct UsageRow {
    #[serde(flatten)]
    group: Group,
    jobs: u64,
    completed: u64,
    failed: u64,
    failures: BTreeMap<String, u64>,
    /// Of completed jobs.
    units: serde_json::Number,
    #[serde(flatten)]
    spend: Spend,
}

#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, JsonSchema)]
struct Group {
    #[serde(skip_serializing_if = "Option::is_none")]
    day: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tenant: Option<TenantId>,
    #[serde(skip_serializing_if = "Option::is_none")]
    job_type: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    model: Option<String>,
}

type Sums = BTreeMap<Measure, Decimal>;

impl UsageRow {
    fn new(group: Group, sums: &Sums) -> Self {
        let sum = |measure| sums.get(&measure).copied().unwrap_or_default().normalize();
        let count = |measure| sum(measure).to_u64().unwrap_or(0);
        let failed =
            sums.keys().filter_map(|measure| if let Measure::Failed(code) = measure { Some(*code) } else { None });
        let failures: BTreeMap<String, u64> =
            failed.map(|code| (code.to_string(), count(Measure::Failed(code)))).collect();
        let (completed, failed) = (count(Measure::Completed), failures.values().sum());
        let spend = Spend {
            calls: count(Measure::Calls),
            input_tokens: count(Measure::InputTokens),
            cache_read_tokens: count(Measure::CacheReadTokens),
            cache_write_tokens: count(Measure::CacheWriteTokens),
            output_tokens: count(Measure::OutputTokens),
            cost_usd: sum(Measure::Usd).into(),
            unknown_calls: count(Measure::UnknownCalls),
            unknown_max_usd: sum(Measure::UnknownUsd).into(),
        };
        let units = sum(Measure::Units).to_string().parse().expect("a decimal is a JSON number");
        Self { group, jobs: completed + failed, completed, failed, failures, units, spend }
    }
}

async fn get_usage(
    State(admin): AdminState,
    Params(query): Params<UsageQuery>,
    Params(paging): Params<OffsetPaging>,
) -> ApiResult<Json<Usage>> {
    let group_by: Vec<&str> =
        query.group_by.as_deref().unwrap_or("tenant").split(',').map(str::trim).filter(|it| !it.is_empty()).collect();
    if group_by.iter().any(|name| !["tenant", "job_type", "model", "day"].contains(name)) {
        return Err(Rejection::new(Code::GateStructure, "`group_by` takes tenant, job_type, model and day").into());
    }
    let now = admin.stores.clock.now();
    let (since, until) = (query.since.unwrap_or(now.start_of_month()), query.until.unwrap_or(now.start_of_next_day()));
    let (mut groups, mut total) = (BTreeMap::<Group, Sums>::new(), Sums::new());
    for UsageEntry { at, tenant, job_type, model, amounts } in admin.stores.usage.list_usage(since, until).await? {
        if query.tenant.as_ref().is_some_and(|requested| *requested != tenant) {
            continue;
        }
        let sums = groups.entry(Group {
            day: group_by.contains(&"day").then(|| at.date().to_string()),
            tenant: group_by.contains(&"tenant").then_some(tenant),
            job_type: group_by.contains(&"job_type").then_some(job_type),
            model: (group_by.contains(&"model") && !model.is_empty()).then_some(model),
        });
        let sums = sums.or_default();
        for (measure, amount) in amounts {
            *sums.entry(measure).or_default() += amount;
            *total.entry(measure).or_default() += amount;
        }
    }
    let rows = groups.into_iter().map(|(group, sums)| UsageRow::new(group, &sums));
    let List { data, next_cursor } = paging.select_page_within(ROWS_PER_PAGE, rows)?;
    Ok(Json(Usage { since, until, data, next_cursor, total: UsageRow::new(Group::default(), &total) }))
}
