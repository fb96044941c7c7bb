use std::{fmt, ops, str::FromStr, time::Duration};

use jiff::{SpanRelativeTo, Timestamp, civil, tz::TimeZone};

use super::text_serde;

/// A UTC timestamp with millisecond precision. Conversions and arithmetic saturate at [`Time::MIN`] and [`Time::MAX`].
///
/// It is formatted as fixed-width RFC 3339, such as `2027-01-31T12:00:00.000Z`, so text order is chronological order.
/// Parsing accepts any UTC offset, and a date such as `2027-01-31`, which means midnight UTC.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Time(i64);

const DAY_MS: i64 = 86_400_000;

impl Time {
    /// The Unix epoch, 1970-01-01T00:00:00Z.
    pub const MIN: Self = Self(0);
    /// 9999-01-01T00:00:00Z.
    pub const MAX: Self = Self(253_370_764_800_000);

    /// Converts milliseconds since the Unix epoch, clamped to `MIN..=MAX`.
    pub fn from_millis(millis: i64) -> Self {
        Self(millis.clamp(Self::MIN.0, Self::MAX.0))
    }

    /// Returns the milliseconds since the Unix epoch.
    pub fn millis(self) -> i64 {
        self.0
    }

    /// Returns the seconds since the Unix epoch, rounded down.
    pub fn seconds(self) -> i64 {
        self.0 / 1000
    }

    /// Returns the duration from `earlier` to `self`, or zero if `earlier` is later than `self`.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis((self.0 - earlier.0).max(0) as u64)
    }

    /// Converts to a [`jiff::Timestamp`].
    pub fn timestamp(self) -> Timestamp {
        Timestamp::from_millisecond(self.0).expect("clamped to a valid range")
    }

    /// Returns midnight at the start of the same UTC day.
    pub fn start_of_day(self) -> Self {
        Self(self.0 - self.0 % DAY_MS)
    }

    /// Returns midnight at the start of the next UTC day.
    pub fn start_of_next_day(self) -> Self {
        Self::from_millis(self.start_of_day().0 + DAY_MS)
    }

    /// Returns midnight on the first day of the same UTC month.
    pub fn start_of_month(self) -> Self {
        Self(self.start_of_day().0 - i64::from(self.date().day() - 1) * DAY_MS)
    }

    /// Returns midnight on the first day of the next UTC month.
    pub fn start_of_next_month(self) -> Self {
        Self::from_millis(self.start_of_month().0 + i64::from(self.date().days_in_month()) * DAY_MS)
    }

    /// Returns the UTC date.
    pub fn date(self) -> civil::Date {
        TimeZone::UTC.to_datetime(self.timestamp()).date()
    }
}

impl From<Timestamp> for Time {
    fn from(timestamp: Timestamp) -> Self {
        Self::from_millis(timestamp.as_millisecond())
    }
}

impl ops::Add<Duration> for Time {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self::from_millis(self.0.saturating_add(duration.as_millis().try_into().unwrap_or(i64::MAX)))
    }
}

impl ops::Sub<Duration> for Time {
    type Output = Self;

    fn sub(self, duration: Duration) -> Self {
        Self::from_millis(self.0.saturating_sub(duration.as_millis().try_into().unwrap_or(i64::MAX)))
    }
}

impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.3}", self.timestamp())
    }
}

impl FromStr for Time {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parsed: Result<Timestamp, _> =
            if text.len() == "2027-01-31".len() { format!("{text}T00:00:00Z").parse() } else { text.parse() };
        parsed.map(Self::from).map_err(|_| "expected a time such as 2027-01-31T12:00:00Z, or a date such as 2027-01-31")
    }
}

text_serde!(Time, { "type": "string", "format": "date-time" });

/// A non-negative duration in the configuration's format: `"500ms"`, `"90s"`, `"2h"`, `"3d"`.
///
/// A day is 24 hours. Formatting truncates to milliseconds, and uses the largest unit that divides the value exactly.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Span(
    /// The duration.
    pub Duration,
);

impl Span {
    /// Creates a span of `seconds` seconds.
    pub const fn seconds(seconds: u64) -> Self {
        Self(Duration::from_secs(seconds))
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let millis = self.0.as_millis();
        let units = [(86_400_000, "d"), (3_600_000, "h"), (60_000, "m"), (1000, "s")];
        let (unit_ms, unit) =
            units.into_iter().find(|(unit_ms, _)| millis.is_multiple_of(*unit_ms)).unwrap_or((1, "ms"));
        write!(f, "{}{unit}", millis / unit_ms)
    }
}

impl FromStr for Span {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.parse::<jiff::Span>()
            .and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours()))
            .ok()
            .and_then(|duration| duration.try_into().ok())
            .map(Self)
            .ok_or("expected a duration such as \"500ms\", \"30s\", \"5m\", \"2h\" or \"3d\"")
    }
}

text_serde!(Span, { "type": "string" });

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn time_parses_dates_and_offsets() {
        for (text, expected) in [
            ("2027-01-31", Some("2027-01-31T00:00:00.000Z")),
            ("2027-01-31T12:00:00.1239+02:00", Some("2027-01-31T10:00:00.123Z")),
            ("1969-12-31", Some("1970-01-01T00:00:00.000Z")),
            ("2027-01-31T12:00:00", None),
            ("2027-02-29", None),
        ] {
            assert_eq!(text.parse::<Time>().ok().map(|time| time.to_string()).as_deref(), expected, "{text}");
        }
    }

    #[test]
    fn time_arithmetic_saturates() {
        assert_eq!(Time::MIN + Duration::MAX, Time::MAX);
        assert_eq!(Time::MAX - Duration::MAX, Time::MIN);
        assert_eq!(Time::MIN.since(Time::MAX), Duration::ZERO);
    }

    #[test]
    fn span_is_formatted_in_the_largest_exact_unit() {
        for (text, expected) in [
            ("1500ms", Some("1500ms")),
            ("90s", Some("90s")),
            ("1h 30m", Some("90m")),
            ("48h", Some("2d")),
            ("-1s", None),
            ("1 month", None),
            ("30", None),
        ] {
            assert_eq!(text.parse::<Span>().ok().map(|span| span.to_string()).as_deref(), expected, "{text}");
        }
    }

    proptest! {
        #![proptest_config(crate::test_support::seeded_config())]

        #[test]
        fn time_text_round_trips_and_sorts_chronologically(left in 0..=Time::MAX.0, offset_ms in -2000..2000_i64) {
            let (left, right) = (Time(left), Time::from_millis(left + offset_ms));
            prop_assert_eq!(left.to_string().parse(), Ok(left));
            prop_assert_eq!(left.to_string().cmp(&right.to_string()), left.cmp(&right));
        }

        #[test]
        fn day_and_month_boundaries_match_the_calendar(time in (0..Time::MAX.0).prop_map(Time)) {
            let date = time.date();
            for (actual, expected) in [
                (time.start_of_day(), date),
                (time.start_of_next_day(), date.tomorrow().unwrap()),
                (time.start_of_month(), date.first_of_month()),
                (time.start_of_next_month(), date.last_of_month().tomorrow().unwrap()),
            ] {
                prop_assert_eq!(actual.to_string(), format!("{expected}T00:00:00.000Z"));
            }
        }

        #[test]
        fn span_text_round_trips(count in 0..100_000_u64, unit_ms in prop::sample::select(vec![1, 1000, 3_600_000])) {
            let span = Span(Duration::from_millis(count * unit_ms));
            prop_assert_eq!(span.to_string().parse(), Ok(span));
        }
    }
}
