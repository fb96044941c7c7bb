use std::sync::Arc;

use super::{
    api_keys::ApiKeyStore, attempt_log::AttemptLogStore, audit_log::AuditLogStore, config::ConfigStore,
    content::ContentStore, coordination::CoordinationStore, deliveries::DeliveryStore, dynamodb::DynamoDb,
    endpoints::EndpointStore, jobs::JobStore, journal::JournalStore, ledger::LedgerStore,
    model_health::ModelHealthStore, queues::QueueClient, rate_counters::RateCounterStore, rejects::RejectStore,
    scans::ScanStore, schedules::ScheduleStore, secrets::SecretStore, sessions::SessionStore,
    signing_keys::SigningKeyStore, tenants::TenantStore, usage::UsageStore, user_tables::UserTableReader,
};
use crate::platform::{Clients, Clock, Connection, Settings, telemetry};

/// Every store of a stack. Handler code never receives it.
pub struct Stores {
    pub settings: Arc<Settings>,
    pub clock: Clock,
    pub clients: Arc<Clients>,
    pub api_keys: ApiKeyStore,
    pub attempt_log: AttemptLogStore,
    pub audit_log: AuditLogStore,
    pub config: Arc<ConfigStore>,
    pub content: ContentStore,
    pub coordination: CoordinationStore,
    pub deliveries: DeliveryStore,
    pub endpoints: EndpointStore,
    pub jobs: JobStore,
    pub journal: JournalStore,
    pub ledger: LedgerStore,
    pub model_health: ModelHealthStore,
    pub queues: QueueClient,
    pub rate_counters: RateCounterStore,
    pub rejects: RejectStore,
    pub scans: ScanStore,
    pub schedules: ScheduleStore,
    pub secrets: Arc<SecretStore>,
    pub sessions: SessionStore,
    pub signing_keys: SigningKeyStore,
    pub tenants: Arc<TenantStore>,
    pub usage: UsageStore,
    pub user_tables: UserTableReader,
}

impl Stores {
    pub fn new(settings: Settings, clock: Clock, connection: Connection) -> Arc<Self> {
        let (settings, clients) = (Arc::new(settings), Arc::new(Clients::new(connection)));
        let db = DynamoDb { clients: clients.clone(), settings: settings.clone(), clock: clock.clone() };
        let tenants = Arc::new(TenantStore::new(db.clone()));
        let config = Arc::new(ConfigStore::new(db.clone(), tenants.clone()));
        let secrets = Arc::new(SecretStore::new(clients.clone(), settings.clone(), &clock));
        Arc::new(Self {
            api_keys: ApiKeyStore::new(db.clone()),
            attempt_log: AttemptLogStore { db: db.clone(), config: config.clone() },
            audit_log: AuditLogStore { db: db.clone() },
            content: ContentStore { clients: clients.clone(), settings: settings.clone() },
            coordination: CoordinationStore { db: db.clone() },
            deliveries: DeliveryStore { db: db.clone(), config: config.clone() },
            endpoints: EndpointStore::new(db.clone(), secrets.clone()),
            jobs: JobStore { db: db.clone() },
            journal: JournalStore { db: db.clone() },
            ledger: LedgerStore { db: db.clone() },
            model_health: ModelHealthStore { db: db.clone() },
            queues: QueueClient { clients: clients.clone(), settings: settings.clone(), clock: clock.clone() },
            rate_counters: RateCounterStore { db: db.clone() },
            rejects: RejectStore { db: db.clone(), config: config.clone() },
            scans: ScanStore { db: db.clone() },
            schedules: ScheduleStore { db: db.clone() },
            sessions: SessionStore { db: db.clone() },
            signing_keys: SigningKeyStore::new(db.clone()),
            usage: UsageStore { db },
            user_tables: UserTableReader { clients: clients.clone() },
            settings,
            clock,
            clients,
            config,
            secrets,
            tenants,
        })
    }
}

/// The body of a function's `main`: initializes logging, builds the stores from the environment, and runs `serve`.
pub fn run_function<F>(serve: impl FnOnce(Arc<Stores>) -> F) -> anyhow::Result<()>
where
    F: Future<Output = anyhow::Result<()>>,
{
    telemetry::init();
    // Below 1,769 MB a function has less than one core, so more threads would only add start-up time.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime
        .block_on(async { serve(Stores::new(Settings::from_env()?, Clock::default(), Connection::from_env()?)).await })
}
