//! The time that a bill is for.

use anyhow::{Context, Result, ensure};
use jiff::{Span, SpanRelativeTo, Timestamp, ToSpan, civil::Date, tz::TimeZone};

const LONGEST: i64 = 3 * 366 * 86_400;

/// In seconds since 1970. It has its end, and not its start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Period {
    pub start: i64,
    pub end: i64,
}

/// Reads a month as its first day.
pub(super) fn month(text: &str) -> Result<Date> {
    let first = format!("{text}-01").parse().ok().filter(|it: &Date| it.year() >= 1970);
    first.filter(|_| text.len() == 7).context("expected a month such as 2026-11")
}

/// Reads a length of time as seconds.
pub(super) fn length(text: &str) -> Result<i64> {
    let span = text.parse::<Span>().ok();
    let length = span.and_then(|it| it.to_duration(SpanRelativeTo::days_are_24_hours()).ok());
    let seconds = length.map(|it| it.as_secs()).filter(|it| (1..=LONGEST).contains(it));
    seconds.context("expected a time such as 30d, 12h or 90s, of at most three years")
}

/// A time, for people.
pub(super) fn shown(second: i64, format: &str) -> String {
    Timestamp::from_second(second).unwrap_or_default().strftime(format).to_string()
}

impl Period {
    pub(super) fn new(month: Option<Date>, since: Option<i64>, now: Timestamp) -> Result<Self> {
        let end = now.as_second() + 1;
        if let Some(seconds) = since {
            return Ok(Self { start: end - seconds, end });
        }
        let first =
            month.unwrap_or_else(|| now.to_zoned_datetime(TimeZone::UTC).date().first_of_month());
        let midnight =
            |day: Date| anyhow::Ok(day.to_zoned_datetime(TimeZone::UTC)?.timestamp().as_second());
        let start = midnight(first)?;
        ensure!(start < end, "the month {} has not begun", first.strftime("%Y-%m"));
        Ok(Self { start, end: end.min(midnight(first.checked_add(1.month())?)?) })
    }

    pub(super) const fn seconds(self) -> i64 {
        self.end - self.start
    }

    /// Widened to whole multiples of `step`.
    pub(super) const fn aligned(self, step: i64) -> Self {
        Self {
            start: self.start.div_euclid(step) * step,
            end: (self.end + step - 1).div_euclid(step) * step,
        }
    }

    pub(super) fn within(self, other: Self) -> Self {
        let start = self.start.max(other.start);
        Self { start, end: self.end.min(other.end).max(start) }
    }

    /// The part of this that so many seconds are.
    #[expect(clippy::cast_precision_loss, reason = "three years have few seconds")]
    pub(super) fn share(self, seconds: i64) -> f64 {
        (seconds as f64 / self.seconds().max(1) as f64).min(1.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_month_runs_in_utc_and_no_further_than_now() {
        let now = "2026-12-31T12:00:00Z".parse().unwrap();
        let days =
            |text| Some(Period::new(Some(month(text).ok()?), None, now).ok()?.seconds() / 43_200);
        assert_eq!(["2026-11", "2026-12", "2024-02"].map(days), [Some(60), Some(61), Some(58)]);
        assert_eq!(
            ["2027-01", "2026-13", "2026-1", "november", "9999-12", ""].map(days),
            [None; 6]
        );
        assert_eq!(
            ["30d", "1w", "1h30m"].map(|it| length(it).unwrap()),
            [2_592_000, 604_800, 5400]
        );
        assert!(["30", "-1d", "0s", "1y", "9999d"].iter().all(|it| length(it).is_err()));
    }
}
