//! The hourly purge of data that no TTL covers: export parts, and the operator's purge targets.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::{StreamExt, TryStreamExt, future::BoxFuture, stream};
use jobspine::{
    Job, PageRequest, Registry, Result, Swept,
    model::Time,
    store::{Range, Stores},
};
use serde_json::{Value, json};

use crate::backfill::{DEFAULT_PAGE_SIZE, run_rewrite_scan};

const EXPORT_PARTS_TARGET: &str = "(export parts)";

/// Purges all targets in one scan, whose cursor is a target's index and that target's own cursor.
pub async fn run_purge(job: &Job, stores: &Arc<Stores>, registry: &Registry) -> Result<Value> {
    let find_cutoffs = || async {
        // A cached catalog may predate the retention setting that caused this job, and the next purge is an hour later.
        let retention = stores.config.get_catalog_within(Duration::ZERO).await?.retention.clone();
        let retention_periods = retention
            .targets
            .into_iter()
            .chain(retention.export_parts.map(|span| (EXPORT_PARTS_TARGET.to_owned(), span)));
        Ok(retention_periods
            .map(|(name, span)| (name, stores.clock.now() - span.0))
            .collect::<BTreeMap<String, Time>>())
    };
    let cutoffs = job.step_within("cutoffs", Duration::from_secs(30), find_cutoffs).await?;
    let (targets, stores, registry) = (Arc::new(cutoffs.clone()), stores.clone(), registry.clone());
    let purge_page = move |request: PageRequest| -> BoxFuture<'static, Result<Swept>> {
        let (targets, stores, registry) = (targets.clone(), stores.clone(), registry.clone());
        Box::pin(async move {
            let (index, cursor): (usize, Option<String>) =
                request.cursor.as_deref().map(serde_json::from_str).transpose()?.unwrap_or_default();
            let Some((name, cutoff)) = targets.iter().nth(index) else { return Ok(Swept { rows: 0, next: None }) };
            let request = PageRequest { cursor, until: Some(*cutoff), ..request };
            let page_result = match name.as_str() {
                EXPORT_PARTS_TARGET => purge_exports(&stores, request).await?,
                name => registry.find_purge_target(name)?(request).await?,
            };
            let next = (index + usize::from(page_result.next.is_none()), page_result.next);
            Ok(Swept { rows: page_result.rows, next: Some(serde_json::to_string(&next)?) })
        })
    };
    let limit = DEFAULT_PAGE_SIZE as usize;
    let first_request =
        PageRequest { tenant: None, cursor: None, limit, since: None, until: None, store: job.store().clone() };
    Ok(json!({"older_than": cutoffs, "deleted": run_rewrite_scan(job, &purge_page, first_request, None).await?.rows}))
}

/// Deletes the parts of exports that ended before the cutoff. Their jobs, manifests and envelopes are kept.
async fn purge_exports(stores: &Stores, request: PageRequest) -> Result<Swept> {
    let range =
        Range { since: None, until: request.until, after: request.cursor.clone(), oldest_first: true, limit: 10 };
    let (page, mut rows) = (stores.scans.list_exports(&range).await?, 0);
    for export in &page.items {
        let ended_at = stores.jobs.get_job(&export.job_id).await?.and_then(|row| row.progress.completed_at);
        if ended_at.is_none() || ended_at > request.until {
            continue;
        }
        loop {
            let keys = stores.content.list_export_parts(&export.prefix).await?;
            if keys.is_empty() {
                break stores.scans.delete_export(export).await?;
            }
            rows += keys.len() as u64;
            let deletes: Vec<_> = keys.iter().map(|key| stores.content.delete_export_part(key)).collect();
            stream::iter(deletes).buffer_unordered(32).try_collect::<()>().await?;
        }
    }
    Ok(Swept { rows, next: page.next })
}
