use std::{
    sync::{Arc, LazyLock},
    time::Duration,
};

use anyhow::{Context, Result};
use aws_credential_types::{Credentials, provider::SharedCredentialsProvider};
use aws_sdk_s3::config::{RequestChecksumCalculation, ResponseChecksumValidation};
use aws_smithy_http_client::tls;
use aws_smithy_runtime_api::client::{
    behavior_version::BehaviorVersion,
    http::{HttpClient, HttpConnector, HttpConnectorFuture, SharedHttpClient, SharedHttpConnector, http_client_fn},
    orchestrator::HttpRequest,
};
use aws_smithy_types::{retry::RetryConfig, timeout::TimeoutConfig};
use aws_types::{SdkConfig, region::Region};

use crate::{admission::FairSemaphore, model::TenantId};

/// The SDK opens a connection for every request in flight, and a Lambda has 1,024 file descriptors in total.
const MAX_CONCURRENT_REQUESTS: usize = 128;

/// The SDK's HTTP client, on ring.
pub fn https_client() -> SharedHttpClient {
    let provider = tls::Provider::Rustls(tls::rustls_provider::CryptoMode::Ring);
    let client = aws_smithy_http_client::Builder::new().tls_provider(provider).build_https();
    let slots = Arc::new(FairSemaphore::new(MAX_CONCURRENT_REQUESTS));
    http_client_fn(move |settings, components| {
        SharedHttpConnector::new(LimitedConnector(client.http_connector(settings, components), slots.clone()))
    })
}

#[derive(Debug)]
struct LimitedConnector(SharedHttpConnector, Arc<FairSemaphore>);

impl HttpConnector for LimitedConnector {
    fn call(&self, request: HttpRequest) -> HttpConnectorFuture {
        let (connector, slots) = (self.0.clone(), self.1.clone());
        HttpConnectorFuture::new(async move {
            let _slot = slots.acquire(&TenantId::operator(), 1).await;
            connector.call(request).await
        })
    }
}

/// The credentials, region and endpoints of the AWS clients. An `SdkConfig` converts to it with `into`.
#[derive(Debug, Clone)]
pub struct Connection {
    config: SdkConfig,
    /// Overrides for DynamoDB, S3, SQS and Secrets Manager.
    endpoints: [Option<String>; 4],
}

impl Connection {
    /// Reads `AWS_REGION`, the access key variables and any `AWS_ENDPOINT_URL*`. It never reads a profile or the
    /// instance metadata service.
    pub fn from_env() -> Result<Self> {
        Self::from_variables(&|name| std::env::var(name).ok(), https_client())
    }

    #[doc(hidden)]
    pub fn from_variables(variable: &dyn Fn(&str) -> Option<String>, http: SharedHttpClient) -> Result<Self> {
        let get_required = |name: &str| variable(name).with_context(|| format!("{name} is not set"));
        let (id, secret) = (get_required("AWS_ACCESS_KEY_ID")?, get_required("AWS_SECRET_ACCESS_KEY")?);
        let credentials = Credentials::new(id, secret, variable("AWS_SESSION_TOKEN"), None, "environment");
        let timeouts = TimeoutConfig::builder()
            .connect_timeout(Duration::from_secs(3))
            .operation_attempt_timeout(Duration::from_secs(10))
            .operation_timeout(Duration::from_secs(25));
        let config = SdkConfig::builder()
            .behavior_version(BehaviorVersion::v2026_12_14())
            .region(Region::new(get_required("AWS_REGION")?))
            .credentials_provider(SharedCredentialsProvider::new(credentials))
            .identity_cache(aws_sdk_s3::config::IdentityCache::no_cache())
            .stalled_stream_protection(aws_sdk_s3::config::StalledStreamProtectionConfig::disabled())
            .retry_config(RetryConfig::standard().with_max_attempts(4))
            .timeout_config(timeouts.build())
            .http_client(http)
            .build();
        let endpoints = ["DYNAMODB", "S3", "SQS", "SECRETS_MANAGER"]
            .map(|service| variable(&format!("AWS_ENDPOINT_URL_{service}")).or_else(|| variable("AWS_ENDPOINT_URL")));
        Ok(Self { config, endpoints })
    }
}

/// For an application that has already loaded its own SDK configuration.
impl From<SdkConfig> for Connection {
    fn from(config: SdkConfig) -> Self {
        let endpoint = config.endpoint_url().map(str::to_owned);
        Self { config, endpoints: std::array::from_fn(|_| endpoint.clone()) }
    }
}

type Lazy<T> = LazyLock<T, Box<dyn FnOnce() -> T + Send>>;

/// The AWS SDK clients. Each is built on first use, so a cold start pays only for those that it calls.
pub struct Clients {
    /// The configuration from which to build clients for other services.
    pub config: SdkConfig,
    /// The DynamoDB client.
    pub dynamodb: Lazy<aws_sdk_dynamodb::Client>,
    /// The S3 client.
    pub s3: Lazy<aws_sdk_s3::Client>,
    /// The SQS client.
    pub sqs: Lazy<aws_sdk_sqs::Client>,
    /// The Secrets Manager client.
    pub secrets: Lazy<aws_sdk_secretsmanager::Client>,
}

impl Clients {
    #[doc(hidden)]
    pub fn new(connection: Connection) -> Self {
        let Connection { config, endpoints: [dynamodb, s3, sqs, secrets] } = connection;
        macro_rules! client {
            ($sdk:ident, $endpoint:ident, $adjust:expr) => {{
                let config = config.clone();
                LazyLock::new(Box::new(move || {
                    let mut builder = $sdk::config::Builder::from(&config);
                    if $endpoint.is_some() {
                        builder.set_endpoint_url($endpoint);
                    }
                    $sdk::Client::from_conf($adjust(builder).build())
                }))
            }};
        }
        let is_emulated = s3.is_some();
        let configure_s3 = move |builder: aws_sdk_s3::config::Builder| {
            // A request's signature already covers its body's SHA-256.
            builder
                .force_path_style(is_emulated)
                .request_checksum_calculation(RequestChecksumCalculation::WhenRequired)
                .response_checksum_validation(ResponseChecksumValidation::WhenRequired)
        };
        Self {
            dynamodb: client!(aws_sdk_dynamodb, dynamodb, std::convert::identity),
            s3: client!(aws_sdk_s3, s3, configure_s3),
            sqs: client!(aws_sdk_sqs, sqs, std::convert::identity),
            secrets: client!(aws_sdk_secretsmanager, secrets, std::convert::identity),
            config,
        }
    }
}
