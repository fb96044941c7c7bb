//! Request extractors that reject invalid input with Jobspine's problem details.

use axum::{
    Json,
    extract::{FromRequest, FromRequestParts, Path, Query, Request},
};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD as BASE64};
use bytes::Bytes;
use http::{Extensions, HeaderMap, header, request::Parts};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{ApiResult, List};
use crate::{
    model::{Code, JobId, Rejection, RequestError, TenantId, Time, limits, parse_body},
    store::Range,
};

/// The raw request body.
pub struct Body(pub Bytes);

impl Body {
    pub fn json<'a, T: Deserialize<'a>>(&'a self) -> ApiResult<T> {
        parse_body(&self.0)
    }
}

impl<S: Sync> FromRequest<S> for Body {
    type Rejection = RequestError;

    async fn from_request(request: Request, _: &S) -> ApiResult<Self> {
        let body = axum::body::to_bytes(request.into_body(), limits::BODY_BYTES).await;
        Ok(Self(body.map_err(|_| Rejection::too_large())?))
    }
}

/// The path parameters. A malformed id cannot identify a resource, so the response is 404.
pub struct Ids<T>(pub T);

impl<S: Send + Sync, T: DeserializeOwned + Send> FromRequestParts<S> for Ids<T> {
    type Rejection = RequestError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> ApiResult<Self> {
        let path = Path::from_request_parts(parts, state).await;
        Ok(Self(path.map_err(|_| Rejection::new(Code::NotFound, "an id in the path is malformed"))?.0))
    }
}

/// The query string.
pub struct Params<T>(pub T);

impl<S: Sync, T: DeserializeOwned> FromRequestParts<S> for Params<T> {
    type Rejection = RequestError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> ApiResult<Self> {
        let query =
            Query::try_from_uri(&parts.uri).map_err(|error| Rejection::new(Code::GateStructure, error.body_text()))?;
        Ok(Self(query.0))
    }
}

#[derive(Debug, Deserialize, JsonSchema)]
pub struct Paging {
    /// 50 by default.
    #[schemars(range(min = 1, max = 200))]
    pub limit: Option<usize>,
    /// The `next_cursor` of the previous page. Only a null `next_cursor` ends a list.
    pub cursor: Option<String>,
    pub since: Option<Time>,
    pub until: Option<Time>,
}

impl Paging {
    /// Converts the parameters to a range in descending time order.
    pub fn range(&self) -> ApiResult<Range> {
        let limit = validate_limit(self.limit)?.unwrap_or(50);
        let after = self.cursor.as_deref().map(decode_cursor).transpose()?;
        Ok(Range { since: self.since, until: self.until, after, oldest_first: false, limit })
    }
}

fn validate_limit(limit: Option<usize>) -> ApiResult<Option<usize>> {
    match limit {
        Some(limit @ (0 | 201..)) => {
            Err(Rejection::new(Code::GateStructure, format!("`limit` must be 1 to 200, but is {limit}")).into())
        }
        limit => Ok(limit),
    }
}

/// The paging of a list that is read whole.
#[derive(Debug, Default, Deserialize, JsonSchema)]
pub struct OffsetPaging {
    /// By default, as many items as fit in a response.
    #[schemars(range(min = 1, max = 200))]
    limit: Option<usize>,
    /// The `next_cursor` of the previous page.
    cursor: Option<String>,
}

impl OffsetPaging {
    pub fn get_offset<T: DeserializeOwned + Default>(&self) -> ApiResult<T> {
        Ok(self.cursor.as_deref().map(decode_cursor).transpose()?.unwrap_or_default())
    }

    pub fn get_limit(&self, default: usize) -> ApiResult<usize> {
        Ok(validate_limit(self.limit)?.unwrap_or(default))
    }

    pub fn select_page<T: Serialize>(&self, items: impl IntoIterator<Item = T>) -> ApiResult<Json<List<T>>> {
        self.select_page_within(usize::MAX, items).map(Json)
    }

    pub fn select_page_within<T: Serialize>(
        &self,
        default_limit: usize,
        items: impl IntoIterator<Item = T>,
    ) -> ApiResult<List<T>> {
        let offset = self.get_offset()?;
        let (mut items, mut bytes) = (items.into_iter().skip(offset).peekable(), 0);
        let mut fits = |item: &T| {
            bytes += serde_json::to_vec(item).map_or(0, |json| json.len());
            bytes <= limits::PAGE_BYTES
        };
        let data = Vec::from_iter(std::iter::from_fn(|| items.next_if(&mut fits)).take(self.get_limit(default_limit)?));
        Ok(List { next_cursor: items.next().map(|_| encode_cursor(offset + data.len())), data })
    }
}

pub fn encode_cursor(position: impl Serialize) -> String {
    BASE64.encode(serde_json::to_vec(&position).expect("the position serializes to JSON"))
}

pub fn decode_cursor<T: DeserializeOwned>(cursor: &str) -> ApiResult<T> {
    let json = BASE64.decode(cursor).ok().filter(|json| json.len() < 1000);
    let position = json.and_then(|json| serde_json::from_slice(&json).ok());
    Ok(position.ok_or_else(|| {
        Rejection::new(Code::GateStructure, "`cursor` must be a `next_cursor` that this API returned")
    })?)
}

pub struct IdempotencyKey(pub Option<String>);

impl IdempotencyKey {
    pub fn from_header(headers: &HeaderMap, name: &str) -> ApiResult<Self> {
        let Some(value) = headers.get(name) else { return Ok(Self(None)) };
        let key = value.to_str().ok().filter(|key| (1..=limits::IDEMPOTENCY_KEY_BYTES).contains(&key.len()));
        let detail = || format!("the {name} header must be 1 to {} ASCII characters", limits::IDEMPOTENCY_KEY_BYTES);
        Ok(Self(Some(key.ok_or_else(|| Rejection::new(Code::GateStructure, detail()))?.to_owned())))
    }

    pub fn job_id(&self, namespace: &str, tenant: &TenantId) -> JobId {
        self.0.as_ref().map_or_else(JobId::random, |key| JobId::derive(namespace, tenant, key))
    }
}

impl<S: Sync> FromRequestParts<S> for IdempotencyKey {
    type Rejection = RequestError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> ApiResult<Self> {
        Self::from_header(&parts.headers, "idempotency-key")
    }
}

pub fn get_bearer_token(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}

/// The client address from API Gateway's request context, which a request header cannot override.
pub fn get_source_ip(extensions: &Extensions) -> Option<String> {
    match extensions.get()? {
        lambda_http::request::RequestContext::ApiGatewayV2(context) => context.http.source_ip.clone(),
        _ => None,
    }
}
