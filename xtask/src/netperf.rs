//! netperf with client and server on one CPU, so that the rate is the cost of the path.

use std::net::IpAddr;

use anyhow::{Context, Result};

use crate::report::Measure;

pub(crate) const CONTROL_PORT: u16 = 12_865;
pub(crate) const DATA_PORT: u16 = 12_866;

#[derive(Clone, Copy)]
pub(crate) struct Test {
    pub name: &'static str,
    /// Transactions or bytes: about a tenth of a second's worth, as short runs pair up better.
    amount: u32,
    unit: &'static str,
}

pub(crate) const TCP_RR: Test = Test { name: "TCP_RR", amount: 3000, unit: "per s" };
pub(crate) const UDP_RR: Test = Test { name: "UDP_RR", amount: 3000, unit: "per s" };
pub(crate) const TCP_STREAM: Test =
    Test { name: "TCP_STREAM", amount: 100_000_000, unit: "Mbit/s" };
pub(crate) const TCP_CRR: Test = Test { name: "TCP_CRR", amount: 600, unit: "per s" };

impl Test {
    pub(crate) const fn measure(self, name: &str) -> Measure<'_> {
        Measure { name, unit: self.unit, less_is_better: false }
    }

    /// Returns the rate. `on_client` runs a command line, and returns what that printed.
    pub(crate) fn run(
        self,
        to: IpAddr,
        [control, data]: [u16; 2],
        on_client: impl FnOnce(&str) -> Result<String>,
    ) -> Result<f64> {
        let (Self { name, amount, .. }, cpu) =
            (self, std::thread::available_parallelism()?.get() - 1);
        // CUBIC is named because a machine that defaults to BBR would mostly measure its pacing timers.
        let printed = on_client(&format!(
            "netperf -H {to} -p {control} -t {name} -l -{amount} -T {cpu},{cpu} -P 0 -- -P ,{data} -R 1 -K cubic,cubic -o THROUGHPUT"
        ))?;
        printed.trim().parse().with_context(|| format!("netperf printed {printed:?}"))
    }
}
