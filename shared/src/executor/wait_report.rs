//! Tells the operator who is waiting for what in this container: as metrics, and in a record that the overview reads.

use std::time::Duration;

use tokio_util::sync::CancellationToken;

use super::context::Container;
use crate::{
    admission::TenantWait,
    model::{Queue, Resource, ResourceWait},
    platform::telemetry::{self, Metric},
};

const REPORT_INTERVAL: Duration = Duration::from_secs(5);
/// A shorter wait is ordinary, and does not justify a write.
const MIN_REPORTED_WAIT: Duration = Duration::from_secs(1);
const MAX_REPORTED_WAITS: usize = 40;

fn list_waits(container: &Container, queue: Queue) -> Vec<ResourceWait> {
    let Container { admission, .. } = container;
    let mut groups: Vec<(Resource, Option<String>, Vec<TenantWait>)> = vec![
        (Resource::JobSlot, Some(queue.to_string()), admission.job_slots.list_waits()),
        (Resource::Memory, None, admission.retained_bytes.list_waits()),
        (Resource::Memory, None, container.request_bytes.list_waits()),
        (Resource::Memory, None, container.medium_response_bytes.list_waits()),
        (Resource::Memory, None, container.response_bytes.list_waits()),
        (Resource::Memory, None, container.signing_bytes.list_waits()),
        (Resource::Socket, None, container.sockets.list_waits()),
    ];
    let pacers = container.service_pacers.lock();
    groups.extend(
        pacers
            .iter()
            .map(|((origin, _), it)| (Resource::ServiceRate, Some(origin.clone()), it.next_sender.list_waits())),
    );
    groups.extend(container.llm.iter().flat_map(|llm| llm.list_waits()));
    let now = container.stores.clock.now();
    let waits = groups.into_iter().flat_map(|(resource, target, waits)| {
        waits.into_iter().filter(|wait| wait.max_duration >= MIN_REPORTED_WAIT).map(move |wait| ResourceWait {
            resource,
            target: target.clone(),
            tenant: wait.tenant,
            count: wait.count,
            since: now - wait.max_duration,
        })
    });
    waits.collect()
}

/// Runs until `shutdown` is cancelled. A container in which nothing waits writes nothing.
pub(super) async fn run_report_loop(container: &Container, queue: Queue, shutdown: CancellationToken) {
    let (stores, mut has_report) = (&container.stores, false);
    loop {
        let is_last = shutdown.run_until_cancelled(stores.clock.sleep(REPORT_INTERVAL)).await.is_none();
        let mut waits = list_waits(container, queue);
        waits.iter().for_each(|wait| telemetry::increment_metric(Metric::Waiting(wait.resource), wait.count));
        waits.sort_by_key(|wait| std::cmp::Reverse(wait.count));
        waits.truncate(MAX_REPORTED_WAITS);
        if std::mem::replace(&mut has_report, !waits.is_empty()) || has_report {
            let valid_until = stores.clock.now() + 3 * REPORT_INTERVAL;
            if let Err(error) = stores.coordination.put_waits(&container.id, waits, valid_until).await {
                tracing::warn!(error = format!("{error:#}"), "could not store the container's waits");
            }
        }
        if is_last {
            return;
        }
    }
}
