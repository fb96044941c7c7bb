//! Builds the URL, the headers and the signature of a request.

use std::time::SystemTime;

use anyhow::Context;
use aws_credential_types::provider::ProvideCredentials;
use aws_sigv4::{
    http_request::{SignableBody, SignableRequest, SigningSettings, sign},
    sign::v4::SigningParams,
};
use http::{HeaderName, HeaderValue, header};
use jobspine::{
    Result,
    config::{HeaderSource, Model, Provider},
    llm::Api,
};
use secrecy::SecretString;
use url::Url;

use super::Clients;

impl Clients {
    /// Also returns the secrets that the request contains.
    pub(super) async fn build_http_request(
        &self,
        model: &Model,
        api: Api,
        body: String,
    ) -> Result<(reqwest::Request, Vec<SecretString>)> {
        let region = model.region.as_deref().or(self.stores.clients.config.region().map(AsRef::as_ref));
        let get_region = || region.context("`region` is set in neither the model nor the AWS configuration");
        let base_url = match (model.provider, &model.base_url) {
            (Provider::Local, _) => self.stores.settings.local_model_url.clone().unwrap_or_default(),
            (_, Some(base_url)) => base_url.clone(),
            (Provider::OpenAi, None) => "https://api.openai.com/v1".to_owned(),
            (Provider::Anthropic, None) => "https://api.anthropic.com".to_owned(),
            (Provider::Bedrock, None) => format!("https://bedrock-runtime.{}.amazonaws.com", get_region()?),
        };
        let (mut headers, mut secrets) = self.stores.secrets.resolve_headers(list_default_headers(model)).await?;
        let (own_headers, own_secrets) = self.stores.secrets.resolve_headers(model.headers.clone()).await?;
        headers.extend(own_headers);
        secrets.extend(own_secrets);
        let needs_signature = api == Api::Bedrock && !headers.contains_key(header::AUTHORIZATION);
        let url = build_url(&base_url, model, api)?;
        let mut request =
            self.http.post(url).headers(headers).body(body).build().map_err(reqwest::Error::without_url)?;
        if needs_signature {
            self.sign_request(&mut request, get_region()?).await?;
        }
        Ok((request, secrets))
    }

    async fn sign_request(&self, request: &mut reqwest::Request, region: &str) -> anyhow::Result<()> {
        let provider = self.stores.clients.config.credentials_provider();
        let identity =
            provider.context("no AWS credentials provider is configured")?.provide_credentials().await?.into();
        let params =
            SigningParams::builder().identity(&identity).region(region).name("bedrock").time(SystemTime::now());
        let params = params.settings(SigningSettings::default()).build()?.into();
        let headers = request.headers().iter().filter_map(|(name, value)| Some((name.as_str(), value.to_str().ok()?)));
        let body = SignableBody::Bytes(request.body().and_then(reqwest::Body::as_bytes).unwrap_or_default());
        let (signature, _) =
            sign(SignableRequest::new("POST", request.url().as_str(), headers, body)?, &params)?.into_parts();
        for (name, value) in signature.headers() {
            request.headers_mut().insert(HeaderName::try_from(name)?, HeaderValue::try_from(value)?);
        }
        Ok(())
    }
}

fn list_default_headers(model: &Model) -> Vec<(String, HeaderSource)> {
    let build_text = |name: &str, text: &str| Some((name.to_owned(), HeaderSource::Text(text.to_owned())));
    let build_key = |name: &str, prefix: &str| {
        Some((
            name.to_owned(),
            HeaderSource::Secret { secret: model.api_key_secret.clone()?, prefix: prefix.to_owned() },
        ))
    };
    let headers = match model.provider {
        // Azure takes an API key in `api-key`, and an Entra token as a bearer token.
        Provider::OpenAi => {
            [build_key("authorization", "Bearer "), build_key("api-key", "").filter(|_| model.is_on_azure())]
        }
        Provider::Anthropic => [build_key("x-api-key", ""), build_text("anthropic-version", "2023-06-01")],
        Provider::Bedrock | Provider::Local => [None, None],
    };
    headers.into_iter().chain([build_text("content-type", "application/json")]).flatten().collect()
}

/// Appends the API's route to the path of `base_url`, and keeps its query.
fn build_url(base_url: &str, model: &Model, api: Api) -> anyhow::Result<Url> {
    let mut url = Url::parse(base_url)?;
    let path = url.path().trim_end_matches('/');
    // A provider's portal shows the whole URL.
    let mut root = path.trim_suffix("/chat/completions").trim_suffix("/responses");
    if root.is_empty() && model.has_host_suffix(&[".azure.com", ".azure.us", ".azure.cn"]) {
        root = "/openai/v1";
    }
    url.set_path(&match api {
        Api::Chat => format!("{root}/chat/completions"),
        Api::Responses => format!("{root}/responses"),
        // Anthropic's own clients take the base URL without `/v1`, and OpenAI's with it, so both forms are accepted.
        Api::Anthropic => format!("{}/v1/messages", path.trim_suffix("/messages").trim_suffix("/v1")),
        Api::Bedrock => {
            // A model's id may be an ARN, whose `:` and `/` must be percent-encoded in the path.
            let model_id: String = url::form_urlencoded::byte_serialize(model.model.as_bytes()).collect();
            format!("{path}/model/{model_id}/converse")
        }
    });
    Ok(url)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{super::tests::build_model, *};

    #[test]
    fn the_route_precedes_the_query_and_azure_gets_its_key_header() {
        for (base_url, api, expected_path, is_azure) in [
            ("https://h/v1", Api::Chat, "/v1/chat/completions", false),
            ("https://h/d/?api-version=1", Api::Chat, "/d/chat/completions?api-version=1", true),
            ("https://h/d/chat/completions?api-version=1", Api::Chat, "/d/chat/completions?api-version=1", true),
            ("https://a.services.ai.azure.com", Api::Responses, "/openai/v1/responses", true),
            ("https://a.cognitiveservices.azure.com/openai/v1", Api::Chat, "/openai/v1/chat/completions", true),
            ("https://h/v1?key=1", Api::Anthropic, "/v1/messages?key=1", false),
        ] {
            let model = build_model(json!({"base_url": base_url, "api_key_secret": "KEY"}));
            assert_eq!(&build_url(base_url, &model, api).unwrap()[url::Position::BeforePath..], expected_path);
            assert_eq!(list_default_headers(&model).iter().any(|(name, _)| name == "api-key"), is_azure, "{base_url}");
        }
    }
}
