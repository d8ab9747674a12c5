//! Text that users write, and text that goes to their terminals.

use std::time::Duration;

use anyhow::{Context, Result};
use jiff::SignedDuration;

/// A length of time as Go writes it, such as `1h0m0s`.
pub fn duration(text: &str) -> Result<Duration> {
    let signed = if text == "0" { Some(SignedDuration::ZERO) } else { text.parse().ok() };
    signed.and_then(|it| it.try_into().ok()).context("expected a duration such as 90s or 1h30m")
}

/// The text with nothing in it that could steer a terminal or begin another line of a log.
pub fn printable(text: &str) -> String {
    let reorders = |it| matches!(it, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.replace(|it: char| it.is_control() || reorders(it), "\u{fffd}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_are_read_as_go_writes_them() {
        for (text, millis) in [("24h0m0s", 86_400_000), ("0s", 0), ("0", 0), ("1.5s", 1500)] {
            assert_eq!(duration(text).unwrap(), Duration::from_millis(millis), "{text}");
        }
        assert!(["", "5", "-1s", "soon"].iter().all(|text| duration(text).is_err()));
    }
}
