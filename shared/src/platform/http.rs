//! The HTTP client for model providers, `http` steps and webhooks.

use std::{env::var, time::Duration};

use anyhow::{Result, ensure};
use reqwest::{ClientBuilder, NoProxy, Proxy};

const LARGE_BODY_BYTES: usize = 32 * 1024;
pub const MEDIUM_BODY_BYTES: usize = 128 * 1024;

/// Returns a client builder with redirects and automatic retries disabled.
pub fn build_client() -> ClientBuilder {
    // It fails only when a provider is already installed.
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, but starts far faster than aws-lc")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    read_proxies()
        .fold(ClientBuilder::new().no_proxy(), ClientBuilder::proxy)
        .user_agent(concat!("jobspine/", env!("CARGO_PKG_VERSION")))
        .connect_timeout(Duration::from_secs(10))
        // Reusing a connection that the server has closed makes a call's outcome unknown, so the timeout is short.
        .pool_idle_timeout(Duration::from_secs(4))
        // Idle connections use file descriptors too.
        .pool_max_idle_per_host(32)
        .redirect(reqwest::redirect::Policy::none())
        .retry(reqwest::retry::never())
}

/// Reads the proxy environment variables. By default reqwest would also proxy loopback requests, with their keys.
fn read_proxies() -> impl Iterator<Item = Proxy> {
    let get_variable =
        |name: &str| var(name).or_else(|_| var(name.to_lowercase())).ok().filter(|value| !value.is_empty());
    let no_proxy =
        NoProxy::from_string(&format!("localhost,127.0.0.0/8,::1,{}", get_variable("NO_PROXY").unwrap_or_default()));
    let proxies = [
        get_variable("HTTP_PROXY").map(Proxy::http),
        get_variable("HTTPS_PROXY").map(Proxy::https),
        get_variable("ALL_PROXY").map(Proxy::all),
    ];
    proxies.into_iter().flatten().flatten().map(move |proxy| proxy.no_proxy(no_proxy.clone()))
}

/// Reads a response body, and fails as soon as it exceeds `limit` bytes.
pub async fn read_body(response: reqwest::Response, limit: usize) -> Result<Vec<u8>> {
    read_large_body(response, limit, |_| async {}).await
}

/// Like [`read_body`], but awaits `reserve` with an upper bound on the size before it buffers a large body. If the
/// length is unknown, the first bound is [`MEDIUM_BODY_BYTES`], and a second follows only if the body exceeds it.
pub async fn read_large_body<F: Future<Output = ()>>(
    mut response: reqwest::Response,
    limit: usize,
    reserve: impl Fn(usize) -> F,
) -> Result<Vec<u8>> {
    let (mut body, mut reserved_bytes, length) = (Vec::new(), LARGE_BODY_BYTES, response.content_length());
    while let Some(chunk) = response.chunk().await.map_err(reqwest::Error::without_url)? {
        ensure!(body.len() + chunk.len() <= limit, "the response body is larger than {limit} bytes");
        if body.len() + chunk.len() > reserved_bytes {
            let bound = if body.len() + chunk.len() <= MEDIUM_BODY_BYTES { MEDIUM_BODY_BYTES } else { limit };
            reserved_bytes = limit.min(length.map_or(bound, |length| length as usize));
            reserve(reserved_bytes).await;
        }
        body.extend_from_slice(&chunk);
    }
    Ok(body)
}
