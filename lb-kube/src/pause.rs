//! How long a server has asked to be left alone.

use std::time::Duration;

use hyper::{Response, StatusCode, header::RETRY_AFTER};
use jiff::{Timestamp, fmt::rfc2822};

const LONGEST: Duration = Duration::from_mins(5);
/// Agents that were all told the same come back over this long.
const SPREAD: Duration = Duration::from_secs(1);

/// The pause that a refusal asks for, in seconds or by a date.
pub(crate) fn asked_by<T>(response: &Response<T>) -> Option<Duration> {
    let status = response.status();
    let value = response.headers().get(RETRY_AFTER)?.to_str().ok()?.trim();
    let asked = if !value.is_empty() && value.bytes().all(|it| it.is_ascii_digit()) {
        value.parse().map_or(LONGEST, Duration::from_secs)
    } else {
        let until = rfc2822::DateTimeParser::new().parse_timestamp(value).ok()?;
        until.duration_since(Timestamp::now()).try_into().unwrap_or_default()
    };
    (status == StatusCode::TOO_MANY_REQUESTS || status.is_server_error()).then_some(asked)
}

/// The pause to make, which is never shorter than was asked unless that is beyond the limit.
pub(crate) fn with_jitter(asked: Duration) -> Duration {
    (asked.clamp(SPREAD, LONGEST) + SPREAD.mul_f64(fastrand::f64())).min(LONGEST)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pause_is_as_long_as_was_asked_up_to_five_minutes() {
        for (status, value, seconds) in [
            (429, "30", Some(30)),
            (503, " 7 ", Some(7)),
            (429, "0", Some(1)),
            (429, "86400", Some(300)),
            (429, "99999999999999999999999", Some(300)),
            (429, "Wed, 21 Oct 2015 07:28:00 GMT", Some(1)),
            (429, "Fri, 01 Jan 2100 00:00:00 GMT", Some(300)),
            (429, "-1", None),
            (429, "", None),
            (200, "30", None),
        ] {
            let response =
                Response::builder().status(status).header(RETRY_AFTER, value).body(()).unwrap();
            assert_eq!(
                asked_by(&response).map(|it| with_jitter(it).as_secs()),
                seconds,
                "{value:?}"
            );
        }
    }
}
