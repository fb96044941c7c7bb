use std::{fmt::Display, str::FromStr, time::Duration};

use anyhow::{Context, Result, anyhow};

use crate::model::Queue;

/// The names of a stack's resources, and its tuning. It holds no secret.
#[derive(Debug, Clone)]
pub struct Settings {
    #[doc(hidden)]
    pub table_prefix: String,
    #[doc(hidden)]
    pub bucket: String,
    /// A queue's URL is this prefix and its name. Its dead-letter queue adds `-dead`.
    #[doc(hidden)]
    pub queue_url_prefix: String,
    #[doc(hidden)]
    pub secret_prefix: String,
    #[doc(hidden)]
    pub locus: String,
    /// The name that `Backfill::only_in` matches.
    #[doc(hidden)]
    pub environment: String,
    #[doc(hidden)]
    pub jobs_per_worker: usize,
    #[doc(hidden)]
    pub lease: Duration,
    /// How long keys, tenants, secrets and the configuration may be stale.
    #[doc(hidden)]
    pub cache_ttl: Duration,
    /// The long-poll time of the SQS receives that a running invocation makes.
    #[doc(hidden)]
    pub receive_wait: Duration,
    /// How long usage deltas are buffered, so that one transaction commits many.
    #[doc(hidden)]
    pub usage_linger: Duration,
    /// Caps the work of one invocation, below Lambda's own timeout.
    #[doc(hidden)]
    pub invocation_limit: Duration,
    #[doc(hidden)]
    pub allow_private_webhooks: bool,
    #[doc(hidden)]
    pub is_embedded: bool,
    /// The embedded model's base URL. A deployed stack has none.
    #[doc(hidden)]
    pub local_model_url: Option<String>,
}

impl Settings {
    /// Reads the `JOBSPINE_*` variables that `template.yaml` sets. The error names one that is missing or invalid.
    pub fn from_env() -> Result<Self> {
        Self::from_variables(&|name| std::env::var(name).ok())
    }

    #[doc(hidden)]
    pub fn from_variables(variable: &dyn Fn(&str) -> Option<String>) -> Result<Self> {
        fn parse<T: FromStr<Err: Display>>(name: &str, text: Option<String>, default: T) -> Result<T> {
            text.map_or(Ok(default), |text| text.parse().map_err(|error| anyhow!("{name} is `{text}`: {error}")))
        }
        macro_rules! optional {
            ($name:literal, $default:expr) => {
                parse($name, variable($name), $default)?
            };
        }
        let get_required = |name: &str| variable(name).with_context(|| format!("{name} is not set"));
        Ok(Self {
            table_prefix: optional!("JOBSPINE_TABLE_PREFIX", String::new()),
            bucket: get_required("JOBSPINE_BUCKET")?,
            queue_url_prefix: get_required("JOBSPINE_QUEUE_URL_PREFIX")?,
            secret_prefix: get_required("JOBSPINE_SECRET_PREFIX")?,
            locus: optional!("JOBSPINE_LOCUS", "default".to_owned()),
            environment: optional!("JOBSPINE_ENVIRONMENT", "production".to_owned()),
            jobs_per_worker: optional!("JOBSPINE_JOBS_PER_WORKER", 200),
            lease: Duration::from_secs(optional!("JOBSPINE_LEASE_SECONDS", 60)),
            cache_ttl: Duration::from_secs(optional!("JOBSPINE_CACHE_SECONDS", 15)),
            receive_wait: Duration::from_secs(optional!("JOBSPINE_TICKET_WAIT_SECONDS", 1)),
            usage_linger: Duration::from_millis(optional!("JOBSPINE_USAGE_LINGER_MS", 1000)),
            invocation_limit: Duration::from_secs(optional!("JOBSPINE_INVOCATION_SECONDS", 900)),
            allow_private_webhooks: optional!("JOBSPINE_ALLOW_PRIVATE_WEBHOOKS", false),
            is_embedded: optional!("JOBSPINE_EMBEDDED", false),
            local_model_url: variable("JOBSPINE_LOCAL_MODEL_URL"),
        })
    }

    #[doc(hidden)]
    pub fn build_queue_url(&self, queue: Queue) -> String {
        format!("{}{queue}", self.queue_url_prefix)
    }
}
