//! The operator API and the console.

mod audit;
mod bulk;
mod config;
mod console;
mod events;
mod exports;
mod job_detail;
mod jobs;
mod keys;
mod overview;
mod rejects;
mod rerun;
mod secrets;
mod session;
mod tenants;
mod transcript;
mod usage;

use std::sync::Arc;

use axum::{
    Json, Router,
    middleware::{from_fn_with_state, map_request},
    routing::get,
};
use jobspine::{
    api::{Operation, Routes, reject_query},
    store::Stores,
    submission::Submitter,
};

pub use secrets::publish_signing_key;

const API_PREFIX: &str = "/admin/v1";

struct Admin {
    stores: Arc<Stores>,
    submitter: Submitter,
    /// Set once the signing key is in the public key set, and migrations have started.
    stack_initialized: tokio::sync::OnceCell<()>,
}

type AdminState = axum::extract::State<Arc<Admin>>;
type AdminRoutes = Routes<Arc<Admin>>;

pub fn router(stores: Arc<Stores>) -> Router {
    let admin =
        Arc::new(Admin { submitter: Submitter::new(stores.clone()), stores, stack_initialized: Default::default() });
    let route_groups: [fn(AdminRoutes) -> AdminRoutes; 12] = [
        overview::add_routes,
        tenants::add_routes,
        keys::add_routes,
        config::add_routes,
        jobs::add_routes,
        bulk::add_routes,
        usage::add_routes,
        rejects::add_routes,
        events::add_routes,
        exports::add_routes,
        secrets::add_routes,
        audit::add_routes,
    ];
    let Routes { router, operations } =
        route_groups.into_iter().fold(AdminRoutes::default(), |routes, add_group| add_group(routes));
    let openapi = async move || Json(Operation::build_document("Jobspine operator API", &operations));
    let session_routes = get(session::get_session).post(session::sign_in).delete(session::sign_out);
    let router = router
        .route_layer(from_fn_with_state(admin.clone(), session::require_admin))
        .route("/admin/v1/openapi.json", get(openapi).route_layer(map_request(reject_query)))
        .route("/admin/session", session_routes.route_layer(map_request(reject_query)))
        .route("/admin", get(console::get_index_page))
        .route("/admin/", get(console::get_index_page))
        .route("/admin/assets/{name}", get(console::get_asset));
    Routes::finish(router, admin)
}
