use anyhow::{Context, Result};
use croner::{
    Cron,
    parser::{CronParser, FixedTimeRule},
};
use jiff::tz::TimeZone;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::model::{TenantId, Time};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Schedule {
    pub cron: String,
    pub tz: String,
    #[serde(default)]
    pub catch_up: CatchUp,
    #[serde(default = "default_max_catch_up")]
    pub max_catch_up: usize,
    pub tenant: TenantId,
    pub job_type: String,
    pub schema_version: String,
    pub input: Value,
    /// When the schedule was first applied with this `cron` and `tz`. Earlier occurrences never fire.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub starts_at: Option<Time>,
}

fn default_max_catch_up() -> usize {
    100
}

/// Which of several missed occurrences fire.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum CatchUp {
    /// The latest.
    #[default]
    Skip,
    /// The earliest.
    RunOnce,
    /// The earliest `max_catch_up`.
    RunAll,
}

impl Schedule {
    pub fn get_time_zone(&self) -> Result<TimeZone> {
        TimeZone::get(&self.tz).ok().with_context(|| format!("`{}` is not an IANA time zone", self.tz))
    }

    fn parse_cron(&self) -> Result<Cron> {
        // With this rule, a local time that occurs twice fires once, and a skipped one fires at the end of the gap.
        Ok(CronParser::builder().fixed_time_rule(FixedTimeRule::All).build().parse(&self.cron)?)
    }

    /// The occurrences later than `after`, in order.
    pub fn list_occurrences(&self, after: Time) -> Result<impl Iterator<Item = Time> + use<>> {
        let start = Time::from_millis(after.seconds() * 1000).timestamp().to_zoned_datetime(self.get_time_zone()?);
        Ok(self.parse_cron()?.iter_after(start).map(|zoned| Time::from(zoned.timestamp())))
    }

    /// The occurrences in `(after, now]` that the catch-up policy fires.
    pub fn list_due_occurrences(&self, after: Time, now: Time) -> Result<Vec<Time>> {
        let missed = self.list_occurrences(after)?.take_while(|time| *time <= now);
        Ok(match self.catch_up {
            CatchUp::Skip => missed.last().into_iter().collect(),
            CatchUp::RunOnce => missed.take(1).collect(),
            CatchUp::RunAll => missed.take(self.max_catch_up).collect(),
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    fn build_schedule(cron: &str, tz: &str) -> Schedule {
        let schedule =
            json!({"cron": cron, "tz": tz, "tenant": "t", "job_type": "j", "schema_version": "1", "input": 1});
        serde_json::from_value(schedule).unwrap()
    }

    /// Parses a UTC time in 2027, such as `03-28T01:00`.
    fn parse_time(text: &str) -> Time {
        format!("2027-{text}Z").parse().unwrap()
    }

    #[test]
    fn occurrences_follow_the_time_zone_and_its_transitions() {
        for (cron, tz, after, expected) in [
            ("0 9 * * *", "Asia/Kathmandu", "01-01T00:00", ["01-01T03:15", "01-02T03:15"]),
            // `after` is exclusive.
            ("0 9 * * *", "UTC", "01-01T09:00", ["01-02T09:00", "01-03T09:00"]),
            ("0 9 * * *", "UTC", "01-01T08:59:59.999", ["01-01T09:00", "01-02T09:00"]),
            // 02:00 to 03:00 is skipped.
            ("30 2 * * *", "America/New_York", "03-13T12:00", ["03-14T07:00", "03-15T06:30"]),
            ("0,30 2 * * *", "America/New_York", "03-13T12:00", ["03-14T07:00", "03-15T06:00"]),
            // 01:00 to 02:00 occurs twice.
            ("30 1 * * *", "America/New_York", "11-06T12:00", ["11-07T05:30", "11-08T06:30"]),
            ("30 1 * * *", "America/New_York", "11-07T06:10", ["11-08T06:30", "11-09T06:30"]),
            ("0 * * * *", "America/New_York", "11-07T04:30", ["11-07T05:00", "11-07T07:00"]),
        ] {
            let actual: Vec<_> =
                build_schedule(cron, tz).list_occurrences(parse_time(after)).unwrap().take(2).collect();
            assert_eq!(actual, expected.map(parse_time), "`{cron}` in {tz} after {after}");
        }
    }

    #[test]
    fn the_catch_up_policy_selects_among_missed_occurrences() {
        for (catch_up, max_catch_up, expected) in [
            (CatchUp::Skip, 100, &["01-01T03:00"][..]),
            (CatchUp::RunOnce, 100, &["01-01T01:00"]),
            (CatchUp::RunAll, 2, &["01-01T01:00", "01-01T02:00"]),
            (CatchUp::RunAll, 100, &["01-01T01:00", "01-01T02:00", "01-01T03:00"]),
        ] {
            let schedule = Schedule { catch_up, max_catch_up, ..build_schedule("0 * * * *", "UTC") };
            let list_due = |now| schedule.list_due_occurrences(parse_time("01-01T00:00"), parse_time(now)).unwrap();
            assert_eq!(list_due("01-01T03:00"), Vec::from_iter(expected.iter().copied().map(parse_time)));
            assert_eq!(list_due("01-01T00:59"), []);
        }
    }

    proptest! {
        #![proptest_config(crate::test_support::seeded_config())]

        /// The scheduler may poll at any time, including during a daylight saving time transition.
        #[test]
        fn polling_neither_repeats_nor_omits_an_occurrence(
            cron in prop::sample::select(vec!["30 2 * * *", "*/20 * * * *", "15 1-3 * * *"]),
            start in prop::sample::select(vec!["03-27T23:00", "10-30T23:00"]).prop_map(parse_time),
            offset_ms in 0..4 * 3_600_000_i64,
        ) {
            let schedule = Schedule { catch_up: CatchUp::RunAll, ..build_schedule(cron, "Europe/Berlin") };
            let [poll, end] = [offset_ms, 5 * 3_600_000].map(|offset_ms| Time::from_millis(start.millis() + offset_ms));
            let polled = [schedule.list_due_occurrences(start, poll).unwrap(), schedule.list_due_occurrences(poll, end).unwrap()].concat();
            prop_assert!(polled.is_sorted_by(|left, right| left < right), "{polled:?}");
            prop_assert_eq!(polled, schedule.list_due_occurrences(start, end).unwrap());
        }
    }
}
