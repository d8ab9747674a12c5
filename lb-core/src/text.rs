//! Text that users write, and text that goes to their terminals.

use std::{fmt, time::Duration};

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

/// The start of a user's text, which may run to a megabyte, for a line about it.
pub fn excerpt(text: &str) -> String {
    const LONGEST: usize = 100;
    let rest = if text.len() > LONGEST { "..." } else { "" };
    printable(&text[..text.floor_char_boundary(LONGEST)]) + rest
}

/// What is ignored in one object. It can hold a hundred thousand bad values, so all are counted and
/// the first few are named.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Faults {
    named: Vec<String>,
    count: usize,
}

impl Faults {
    const MOST_NAMED: usize = 20;
    const LONGEST: usize = 500;

    /// Adds one. Its line is written only if it is going to be shown.
    pub fn add(&mut self, line: impl fmt::Display) {
        self.count += 1;
        if self.named.len() < Self::MOST_NAMED {
            let line = line.to_string();
            self.named.push(printable(&line[..line.floor_char_boundary(Self::LONGEST)]));
        }
    }

    /// How many there are.
    pub const fn count(&self) -> usize {
        self.count
    }

    /// A line for each of the first ones, and one for the rest. Each begins with the `object`.
    pub fn lines(&self, object: impl fmt::Display) -> impl Iterator<Item = String> {
        let rest = self.count - self.named.len();
        let rest = (rest > 0).then(|| format!("{rest} more values"));
        self.named.iter().cloned().chain(rest).map(move |it| format!("{object}: ignoring {it}"))
    }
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
