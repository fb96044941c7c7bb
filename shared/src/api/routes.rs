use std::sync::{Arc, LazyLock};

use axum::{
    Router,
    extract::{Query, Request},
    handler::Handler,
    middleware::{map_request, map_response},
    response::Response,
    routing::{MethodFilter, on},
};
use http::{HeaderValue, Uri, header};

use super::{ApiResult, Operation, OperationId};
use crate::{
    model::{Code, Rejection, Time},
    platform::telemetry,
};

/// A router that requires an OpenAPI operation for every route.
pub struct Routes<S> {
    pub router: Router<S>,
    pub operations: Vec<Operation>,
}

impl<S: Clone + Send + Sync + 'static> Default for Routes<S> {
    fn default() -> Self {
        Self { router: Router::new(), operations: Vec::new() }
    }
}

impl<S: Clone + Send + Sync + 'static> Routes<S> {
    pub fn with<T: 'static>(mut self, handler: impl Handler<T, S>, operation: Operation) -> Self {
        let method =
            MethodFilter::try_from(operation.method.clone()).expect("the operation has a standard HTTP method");
        let (id, described) = (OperationId(operation.id), operation.clone());
        // The names come from generated schemas, so they are computed only when a request has a query.
        let query_names = Arc::new(LazyLock::new(move || described.list_query_names()));
        let check_request = map_request(move |mut request: Request| {
            request.extensions_mut().insert(id);
            let checked =
                if request.uri().query().is_some() { check_query(request.uri(), &query_names) } else { Ok(()) };
            std::future::ready(checked.map(|()| request))
        });
        self.router = self.router.route(operation.path, on(method, handler.layer(check_request)));
        self.operations.push(operation);
        self
    }

    /// Adds the fallbacks, response headers and metrics flush that both APIs share.
    pub fn finish(router: Router<S>, state: S) -> Router {
        router
            .fallback(async || Rejection::not_found("route"))
            .method_not_allowed_fallback(async || Rejection::new(Code::MethodNotAllowed, Code::MethodNotAllowed.fix()))
            .layer(map_response(async |mut response: Response| {
                response.headers_mut().insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
                response.headers_mut().insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
                telemetry::flush_metrics(Time::from(jiff::Timestamp::now()));
                response
            }))
            .with_state(state)
    }
}

/// Middleware for a route that has no operation, and so no query parameters.
pub async fn reject_query(request: Request) -> ApiResult<Request> {
    check_query(request.uri(), &[]).map(|()| request)
}

/// Rejects a parameter that is not in `accepted`. Ignoring a misspelled filter would return too many rows.
fn check_query(uri: &Uri, accepted: &[String]) -> ApiResult<()> {
    let Query(parameters) = Query::<Vec<(String, String)>>::try_from_uri(uri)
        .map_err(|error| Rejection::new(Code::GateStructure, error.body_text()))?;
    let Some((name, _)) = parameters.iter().find(|(name, _)| !accepted.contains(name)) else { return Ok(()) };
    let detail = format!("unknown query parameter `{}`", &name[..name.floor_char_boundary(100)]);
    let accepted = Some(accepted.to_vec()).filter(|names| !names.is_empty());
    Err(Rejection { accepted, ..Rejection::new(Code::GateStructure, detail) }.into())
}

/// Serves Lambda's runtime API until the container is shut down.
pub async fn serve(router: Router) -> anyhow::Result<()> {
    lambda_http::run(router).await.map_err(|error| anyhow::anyhow!(error))
}
