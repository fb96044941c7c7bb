//! Aggregates rejections into records with a count.

use std::collections::HashMap;

use jobspine::{
    model::{Digest, Rejection, Shard, Time},
    platform::telemetry::{self, Metric},
    store::{KeyRecord, Reject, Stores},
};
use parking_lot::Mutex;

/// Above this count, a record's writes are spread over the shards to avoid a hot partition key.
const MAX_SINGLE_SHARD_COUNT: u32 = 100;
/// The maximum number of error locations recorded for one source in a minute. Further locations share one record.
const MAX_LOCATIONS_PER_SOURCE: usize = 20;

#[derive(Default)]
pub struct OpsLog(Mutex<MinuteBucket>);

#[derive(Default)]
struct MinuteBucket {
    epoch_minute: i64,
    /// Each record's start time and count, by source and group.
    records: HashMap<String, HashMap<Digest, (Time, u32)>>,
}

impl OpsLog {
    /// Logs a rejection. A storage error is reported to telemetry and does not affect the response.
    pub async fn record_rejection(
        &self,
        stores: &Stores,
        rejection: &Rejection,
        key: Option<&KeyRecord>,
        source_ip: Option<String>,
    ) {
        telemetry::increment_metric(Metric::Rejects, 1);
        let (line, column) = rejection.position.unzip();
        let mut reject = Reject {
            ts_utc: stores.clock.now(),
            code: rejection.code,
            tenant: key.map(|key| key.tenant.clone()),
            key_id: key.map(|key| key.key_id.clone()),
            source_ip,
            pointer: rejection.pointer.clone(),
            line,
            column,
            detail: rejection.detail.clone(),
            count: 1,
        };
        let shard = self.aggregate_reject(&mut reject);
        if let Err(error) = stores.rejects.record_reject(&reject, shard).await {
            telemetry::report_error("log a reject", &error);
        }
    }

    /// Sets the key fields of `reject` to those of its aggregate record, and returns the shard to write to.
    fn aggregate_reject(&self, reject: &mut Reject) -> Shard {
        let (mut bucket, epoch_minute) = (self.0.lock(), reject.ts_utc.seconds() / 60);
        if bucket.epoch_minute != epoch_minute {
            *bucket = MinuteBucket { epoch_minute, ..MinuteBucket::default() };
        }
        let locations = bucket.records.entry(reject.source()).or_default();
        if locations.len() >= MAX_LOCATIONS_PER_SOURCE && !locations.contains_key(&reject.group_hash()) {
            (reject.pointer, reject.line, reject.column) = (None, None, None);
            // This text is part of the stored record.
            reject.detail = "at further places".to_owned();
        }
        let (started_at, count) = locations.entry(reject.group_hash()).or_insert((reject.ts_utc, 0));
        (reject.ts_utc, *count) = (*started_at, *count + 1);
        if *count <= MAX_SINGLE_SHARD_COUNT { Shard::of(reject.group_hash().as_str()) } else { Shard::random() }
    }
}
