//! The tenant API.

mod auth;
mod endpoints;
mod jobs;
mod limits;
mod ops_log;
mod public;

use std::sync::{Arc, OnceLock};

use axum::{
    Router,
    middleware::{from_fn_with_state, map_request},
    routing::get,
};
use jobspine::{
    api::{Operation, Routes, reject_query},
    store::Stores,
    submission::Submitter,
};

struct Gate {
    stores: Arc<Stores>,
    submitter: Submitter,
    limits: limits::Limits,
    ops_log: ops_log::OpsLog,
    operations: OnceLock<Vec<Operation>>,
}

type GateState = axum::extract::State<Arc<Gate>>;

pub fn router(stores: Arc<Stores>) -> Router {
    let (submitter, limits) = (Submitter::new(stores.clone()), limits::Limits::new(&stores));
    let gate = Arc::new(Gate { stores, submitter, limits, ops_log: Default::default(), operations: OnceLock::new() });
    // Only submissions verify their own signatures. Every other route goes through `authorize_change`.
    let mut routes = endpoints::add_routes(jobs::add_read_routes(Routes::default()));
    routes.router = routes.router.route_layer(from_fn_with_state(gate.clone(), auth::authorize_change));
    let mut routes = jobs::add_submission_routes(routes);
    routes.router = routes.router.route_layer(from_fn_with_state(gate.clone(), auth::require_api_key));
    routes.operations = routes.operations.into_iter().map(Operation::with_signature_headers).collect();
    let Routes { router, operations } = public::add_routes(routes);
    gate.operations.get_or_init(|| operations);
    Routes::finish(router.route("/openapi.json", get(public::get_openapi).route_layer(map_request(reject_query))), gate)
}
