//! The `zonelb/` settings, as a Service, a namespace or the cluster has them.

use std::{str::FromStr, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use lb_common::Algorithm;

use crate::{demand::Demand, overload::Overload, text::duration, tiers::Tiers};

/// What makes a setting's name an annotation's.
pub const PREFIX: &str = "zonelb/";
/// The name of each setting.
pub const KEYS: [&str; 5] = ["prefer", "max-overload", "demand", "algorithm", "slow-start"];
const LONGEST_SLOW_START: Duration = Duration::from_hours(1);

/// One setting.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Setting<T> {
    /// Nothing is said, so a default applies.
    #[default]
    Unset,
    /// It is `none`, whatever the default.
    Off,
    /// It has this value.
    On(T),
}

impl<T> Setting<T> {
    fn read(text: &str, parse: impl Fn(&str) -> Result<T>) -> Result<Self> {
        if text.trim().eq_ignore_ascii_case("none") {
            Ok(Self::Off)
        } else {
            parse(text).map(Self::On)
        }
    }

    /// Its value, if it has one.
    pub const fn value(&self) -> Option<&T> {
        if let Self::On(value) = self { Some(value) } else { None }
    }
}

/// What a Service, a namespace or the cluster says.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Settings {
    /// `prefer`.
    pub tiers: Setting<Tiers>,
    /// `max-overload`.
    pub cap: Setting<Overload>,
    /// `demand`.
    pub demand: Setting<Demand>,
    /// `algorithm`.
    pub algorithm: Setting<Algorithm>,
    /// `slow-start`.
    pub slow_start: Setting<Duration>,
}

fn algorithm(text: &str) -> Result<Algorithm> {
    let named = Algorithm::ALL.into_iter().find(|it| it.name().eq_ignore_ascii_case(text.trim()));
    named.context("expected random, adaptive, least-connections or source-hash")
}

fn slow_start(text: &str) -> Result<Duration> {
    let time = duration(text.trim())?;
    ensure!(time <= LONGEST_SLOW_START, "expected at most 1h");
    Ok(time)
}

impl Settings {
    /// Reads one of the [`KEYS`]. A value that cannot be read changes nothing.
    pub fn set(&mut self, key: &str, text: &str) -> Result<()> {
        match key {
            "prefer" => self.tiers = Setting::read(text, Tiers::from_str)?,
            "max-overload" => self.cap = Setting::read(text, Overload::from_str)?,
            "demand" => self.demand = Setting::read(text, Demand::from_str)?,
            "algorithm" => self.algorithm = Setting::read(text, algorithm)?,
            "slow-start" => self.slow_start = Setting::read(text, slow_start)?,
            _ => bail!("there is no such setting (they are: {})", KEYS.join(", ")),
        }
        Ok(())
    }
}
