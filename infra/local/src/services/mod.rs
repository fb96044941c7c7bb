//! The embedded AWS services, each on a loopback port of its own.

mod dynamodb;
mod s3;
mod secrets;
mod sqs;

use std::{collections::BTreeMap, path::Path, sync::Arc};

use anyhow::Result;
use aws_smithy_runtime_api::client::http::SharedHttpClient;
use axum::{Router, serve::ListenerExt};
use jobspine::{
    platform::{Connection, Settings, TestClock},
    store::Stores,
};
use tokio::{net::TcpListener, task::JoinSet};

use crate::{data_dir::DataDir, template};

const REGION: &str = "us-east-1";
const ACCOUNT: &str = "000000000000";
const ACCESS_KEY: &str = "jobspine-local";
const BUCKET: &str = "jobspine";
const SECRET_PREFIX: &str = "jobspine/dev/";

/// The running emulators. They stop when this is dropped.
pub struct Services {
    /// The environment variables that a function needs.
    pub variables: BTreeMap<String, String>,
    pub clock: TestClock,
    _servers: JoinSet<()>,
    data_dir: DataDir,
}

async fn bind_loopback() -> Result<(TcpListener, String)> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}", listener.local_addr()?);
    Ok((listener, url))
}

/// Without `TCP_NODELAY`, a response whose head and body are written separately waits 40 ms.
pub(crate) async fn serve(listener: TcpListener, router: Router) {
    let listener = listener.tap_io(|stream| drop(stream.set_nodelay(true)));
    if let Err(error) = axum::serve(listener, router).await {
        tracing::error!(%error, "an embedded server stopped");
    }
}

impl Services {
    /// Without a `data_dir`, the data is deleted when they stop.
    pub async fn start(data_dir: Option<&Path>) -> Result<Self> {
        let (data_dir, clock, mut servers) = (DataDir::open(data_dir)?, TestClock::default(), JoinSet::new());
        let resources = template::parse_resources(&format!("arn:aws:sqs:{REGION}:{ACCOUNT}:"))?;
        let (dynamodb, s3, sqs, secrets) =
            futures::try_join!(bind_loopback(), bind_loopback(), bind_loopback(), bind_loopback())?;
        let sqs_port = sqs.0.local_addr()?.port();
        servers.spawn(dynamodb::start(&data_dir.path, resources.tables, dynamodb.0)?);
        servers.spawn(serve(s3.0, s3::build_router(&data_dir.path)?));
        servers.spawn(serve(sqs.0, sqs::build_router(sqs_port, resources.queues, clock.to_clock()).await?));
        servers.spawn(serve(secrets.0, secrets::build_router(&data_dir.path)?));
        let variables = [
            ("AWS_REGION", REGION),
            ("AWS_DEFAULT_REGION", REGION),
            ("AWS_ACCESS_KEY_ID", ACCESS_KEY),
            ("AWS_SECRET_ACCESS_KEY", ACCESS_KEY),
            ("AWS_EC2_METADATA_DISABLED", "true"),
            ("AWS_ENDPOINT_URL_DYNAMODB", &dynamodb.1),
            ("AWS_ENDPOINT_URL_S3", &s3.1),
            ("AWS_ENDPOINT_URL_SQS", &sqs.1),
            ("AWS_ENDPOINT_URL_SECRETS_MANAGER", &secrets.1),
            ("JOBSPINE_BUCKET", BUCKET),
            ("JOBSPINE_QUEUE_URL_PREFIX", &format!("{}/{ACCOUNT}/", sqs.1)),
            ("JOBSPINE_SECRET_PREFIX", SECRET_PREFIX),
            ("JOBSPINE_ENVIRONMENT", "dev"),
            ("JOBSPINE_EMBEDDED", "true"),
            ("JOBSPINE_LEASE_SECONDS", "5"),
            ("JOBSPINE_USAGE_LINGER_MS", "0"),
        ];
        let variables = variables.into_iter().map(|(name, value)| (name.to_owned(), value.to_owned())).collect();
        Ok(Self { variables, clock, _servers: servers, data_dir })
    }

    pub fn data_dir(&self) -> &Path {
        &self.data_dir.path
    }

    /// Builds the stores from [`Self::variables`]. The process's own environment and AWS profile are not read.
    pub fn create_stores(&self, http: SharedHttpClient) -> Result<Arc<Stores>> {
        let variable = |name: &str| self.variables.get(name).cloned();
        Ok(Stores::new(
            Settings::from_variables(&variable)?,
            self.clock.to_clock(),
            Connection::from_variables(&variable, http)?,
        ))
    }
}
