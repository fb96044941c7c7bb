//! The page-by-page interfaces of export sources, backfills and purge targets.

use std::sync::Arc;

use futures::future::BoxFuture;

use crate::{
    model::{Result, TenantId, Time},
    store::{Item, Store, TableRead},
};

pub type PageHandler<T> = dyn Fn(PageRequest) -> BoxFuture<'static, Result<T>> + Send + Sync;

/// The request for one page, which an export source, a backfill or a purge target receives.
#[derive(Clone)]
pub struct PageRequest {
    /// The tenant whose rows to read. `None` for a source with `no_tenant`, a backfill across tenants, and a purge.
    pub tenant: Option<TenantId>,
    /// The `next` that the previous page returned. An export source's must be under 1,000 bytes.
    pub cursor: Option<String>,
    /// The most rows to return.
    pub limit: usize,
    /// The inclusive start of an export's time window.
    pub since: Option<Time>,
    /// The exclusive end of an export's time window. A purge target deletes what is older than this.
    pub until: Option<Time>,
    /// The stack's clock, secrets and AWS clients.
    pub store: Arc<Store>,
}

impl PageRequest {
    /// Reads this page of a DynamoDB `table`, and returns its items and the next cursor. With a tenant it queries the
    /// partition whose `tenant_key` is the tenant's id. Without one it scans the table.
    pub async fn read_table(&self, table: &str, tenant_key: &str) -> Result<(Vec<Item>, Option<String>)> {
        let partition = self.tenant.as_ref().map(|tenant| (tenant_key, tenant.as_str()));
        let read =
            TableRead { table, partition, cursor: self.cursor.as_deref(), limit: self.limit, ..TableRead::default() };
        Ok(self.store.stores.user_tables.read_page(read).await?)
    }
}

/// One row of an export. It has exactly the declared columns, each a string, a number, a boolean or null.
pub type Record = serde_json::Map<String, serde_json::Value>;

/// One page of an export source.
pub struct Rows {
    /// The page's rows. It may be empty even if there is a next page.
    pub records: Vec<Record>,
    /// The cursor of the next page, or `None` after the last.
    pub next: Option<String>,
}

/// The result of one page of a backfill or a purge.
pub struct Swept {
    /// The number of rows that were processed.
    pub rows: u64,
    /// The cursor of the next page, or `None` after the last.
    pub next: Option<String>,
}

/// The code of an `[export_sources]` entry that has a `handler`.
///
/// ```
/// use jobspine::{ExportSource, PageRequest, Record, Registry, Result, Rows};
///
/// struct TenantName;
///
/// impl ExportSource for TenantName {
///     async fn read(&self, page: PageRequest) -> Result<Rows> {
///         let record = Record::from_iter([("name".to_owned(), serde_json::json!(page.tenant))]);
///         Ok(Rows { records: vec![record], next: None })
///     }
/// }
///
/// let registry = Registry::new().source("tenant-name", TenantName);
/// ```
pub trait ExportSource: Send + Sync + 'static {
    /// Returns one page. It must return only rows of `page.tenant`, within `page.since` and `page.until`.
    fn read(&self, page: PageRequest) -> impl Future<Output = Result<Rows>> + Send;
}

/// Rewrites a table page by page. A page can run twice, so make the rewrite idempotent.
///
/// ```
/// use jobspine::{Backfill, PageRequest, Registry, Result, Swept};
///
/// async fn copy_invoices(page: PageRequest) -> Result<Swept> {
///     let (items, next) = page.read_table("invoices", "customer").await?;
///     for item in &items {
///         page.store.clients.dynamodb.put_item().table_name("archive").set_item(Some(item.clone())).send().await?;
///     }
///     Ok(Swept { rows: items.len() as u64, next })
/// }
///
/// let registry = Registry::new().backfill("copy", Backfill::new(copy_invoices).only_in(&["staging"]));
/// ```
#[derive(Clone)]
pub struct Backfill {
    #[doc(hidden)]
    pub page: Arc<PageHandler<Swept>>,
    /// Empty if it may run in any environment.
    #[doc(hidden)]
    pub environments: Vec<String>,
}

impl Backfill {
    /// Creates a backfill that calls `page` for each page.
    pub fn new<F>(page: impl Fn(PageRequest) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<Swept>> + Send + 'static,
    {
        Self { page: Arc::new(move |request| Box::pin(page(request))), environments: Vec::new() }
    }

    /// Limits it to stacks whose `Environment` parameter is one of `environments`. The embedded stack's is `dev`.
    pub fn only_in(self, environments: &[&str]) -> Self {
        Self { environments: environments.iter().map(|name| (*name).to_owned()).collect(), ..self }
    }
}
