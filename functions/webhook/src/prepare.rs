//! Builds the request for one attempt from the current endpoint and event.

use std::collections::BTreeMap;

use anyhow::Result;
use http::{HeaderMap, HeaderValue, header};
use jobspine::{
    model::Code,
    platform::address,
    signing::webhook::Message,
    store::{Delivery, Endpoint, EndpointStatus, Stores},
};
use secrecy::ExposeSecret;

use crate::send::SignedRequest;

/// Returns the request, or the error code if none can be sent, together with the endpoint that was read.
pub async fn prepare_request(
    stores: &Stores,
    delivery: &Delivery,
) -> Result<(Result<SignedRequest, Code>, Option<Endpoint>)> {
    let key = &delivery.key;
    let endpoint = async {
        let Some(id) = &key.endpoint_id else { return Ok(None) };
        stores.endpoints.get_endpoint(&key.tenant, id).await
    };
    let body = async {
        match &delivery.body {
            None => Ok(stores.deliveries.get_event(&key.tenant, &key.event_id).await?.map(|event| event.body)),
            inline => Ok(inline.clone()),
        }
    };
    let (endpoint, body) = futures::try_join!(endpoint, body)?;
    let prepared = match (&endpoint, body) {
        (None, _) if key.endpoint_id.is_some() => Err(Code::WebhookEndpointUnknown),
        (Some(endpoint), _) if endpoint.status == EndpointStatus::Disabled => Err(Code::WebhookEndpointDisabled),
        (_, None) => Err(Code::WebhookEventUnknown),
        (_, Some(body)) if serde_json::from_str::<serde::de::IgnoredAny>(&body).is_err() => {
            Err(Code::WebhookEventInvalid)
        }
        (endpoint, Some(body)) => {
            build_signed_request(stores, delivery, endpoint.as_ref(), body).await?.ok_or(Code::WebhookEndpointInvalid)
        }
    };
    Ok((prepared, endpoint))
}

/// Returns `None` if the URL or the endpoint's custom headers are invalid.
async fn build_signed_request(
    stores: &Stores,
    delivery: &Delivery,
    endpoint: Option<&Endpoint>,
    body: String,
) -> Result<Option<SignedRequest>> {
    let (key, tenant) = (stores.secrets.get_data_key().await?, &delivery.key.tenant);
    let (url, secret, custom_headers) = match endpoint {
        Some(endpoint) => (endpoint.url.as_str(), endpoint.secret.clone(), endpoint.decrypt_headers(key)?),
        None => (
            delivery.url.as_deref().unwrap_or_default(),
            stores.endpoints.get_tenant_secret(tenant).await?,
            BTreeMap::new(),
        ),
    };
    let url = address::check_url(url, stores.settings.allow_private_webhooks).ok();
    let headers: Option<HeaderMap> =
        custom_headers.iter().map(|(name, value)| Some((name.try_into().ok()?, value.try_into().ok()?))).collect();
    let Some((url, mut headers)) = url.zip(headers) else { return Ok(None) };

    let now = stores.clock.now();
    let (current, previous) = (secret.decrypt_current(key, tenant)?, secret.decrypt_previous(key, tenant, now)?);
    let (event_id, topic) = (delivery.key.event_id.as_str(), delivery.topic.as_str());
    let message = Message { event_id, topic, timestamp: now.seconds(), body: body.as_bytes() };
    // The signature headers are inserted last, so they replace custom headers of the same name.
    headers.extend(message.headers(current.expose_secret(), previous.as_ref().map(ExposeSecret::expose_secret))?);
    headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    Ok(Some(SignedRequest { url, headers, body }))
}
