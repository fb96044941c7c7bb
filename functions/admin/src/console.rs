//! Serves the console's static files, which are embedded in the binary. They contain no data: the page calls the
//! operator API.

use axum::response::{IntoResponse, Response};
use http::header;
use jobspine::{
    api::{ApiResult, Ids},
    model::Rejection,
};

static FILES: include_dir::Dir = include_dir::include_dir!("$CARGO_MANIFEST_DIR/console");

const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
                      form-action 'none'; frame-ancestors 'none'; base-uri 'none'; require-trusted-types-for 'script'";

pub async fn get_index_page() -> ApiResult {
    get_asset(Ids("index.html".to_owned())).await
}

pub async fn get_asset(Ids(name): Ids<String>) -> ApiResult<Response> {
    let file = FILES.get_file(&name).ok_or_else(|| Rejection::not_found("file"))?;
    let content_type = match name.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("js") => "text/javascript; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/plain; charset=utf-8",
    };
    let headers = [
        (header::CONTENT_TYPE, content_type),
        (header::CONTENT_SECURITY_POLICY, CONTENT_SECURITY_POLICY),
        (header::REFERRER_POLICY, "no-referrer"),
    ];
    Ok((headers, file.contents()).into_response())
}
