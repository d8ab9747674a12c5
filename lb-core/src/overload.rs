//! The cap on overload: how much of a zone's traffic stays there, and where the rest goes. Pure, and
//! the same on every node.

use std::{collections::BTreeMap, fmt, str::FromStr};

use anyhow::{Context, Result};

/// The Service annotation that holds an [`Overload`].
pub const ANNOTATION: &str = "zonelb/max-overload";

const ONE: u32 = 1_000_000;
/// Beyond the number of endpoints that a Service has, a larger cap changes nothing.
const LARGEST: f64 = 4000.0;

/// The most that an endpoint may be given, in multiples of the mean. It is at least one, and is held
/// in millionths so that a zone exactly at its cap is not rounded over it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Overload(u32);

impl FromStr for Overload {
    type Err = anyhow::Error;

    #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "it is in range")]
    fn from_str(text: &str) -> Result<Self> {
        let times = text.trim().parse::<f64>().ok().filter(|it| it.is_finite() && *it >= 1.0);
        let times = times.context("expected a number of at least 1, such as 1.2")?;
        Ok(Self((times.min(LARGEST) * f64::from(ONE)).round() as u32))
    }
}

impl fmt::Display for Overload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.times().fmt(f)
    }
}

impl Overload {
    /// As a number.
    pub fn times(self) -> f64 {
        f64::from(self.0) / f64::from(ONE)
    }

    /// The share of the traffic of `zone` that each zone gets, given how many ready `endpoints` each
    /// has, and equal demand from each. `None` if it all stays.
    pub fn split<'a>(
        self,
        endpoints: &BTreeMap<&'a str, usize>,
        zone: &str,
    ) -> Option<BTreeMap<&'a str, f64>> {
        // Both are whole numbers in these units, and so compare exactly.
        let demand = real(endpoints.values().sum()) * f64::from(ONE);
        let capacity = |count: usize| real(count * endpoints.len()) * f64::from(self.0);
        let room = |count: usize| (capacity(count) - demand).max(0.0);

        let kept = Some(capacity(*endpoints.get(zone)?)).filter(|it| *it < demand)? / demand;
        let all_room: f64 = endpoints.values().copied().map(room).sum();
        let share = |(name, count): (&&'a str, &usize)| {
            (*name, if *name == zone { kept } else { (1.0 - kept) * room(*count) / all_room })
        };
        Some(endpoints.iter().map(share).filter(|(_, share)| *share > 0.0).collect())
    }
}

/// A count, for arithmetic on shares.
#[expect(clippy::cast_precision_loss, reason = "no count comes near 2^52")]
pub const fn real(count: usize) -> f64 {
    count as f64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cap_is_a_finite_number_of_at_least_one() {
        for (text, shown) in [("1.2", "1.2"), (" 1 ", "1"), ("2.50", "2.5"), ("1e9", "4000")] {
            assert_eq!(text.parse::<Overload>().unwrap().to_string(), shown);
        }
        for text in ["", "0.99", "-2", "1,2", "120%", "1.2x", "NaN", "inf", "1e999"] {
            assert!(text.parse::<Overload>().is_err(), "{text}");
        }
    }
}
