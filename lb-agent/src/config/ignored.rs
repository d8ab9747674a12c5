//! kube-proxy's flags that mean nothing here. They are accepted, so that its command line works.

use anyhow::{Result, ensure};
use clap::{Arg, ArgMatches};

const WITH_VALUE: [&str; 23] = [
    "config-sync-period",
    "feature-gates",
    "healthz-port",
    "iptables-min-sync-period",
    "iptables-sync-period",
    "ipvs-exclude-cidrs",
    "ipvs-min-sync-period",
    "ipvs-sync-period",
    "ipvs-tcp-timeout",
    "ipvs-tcpfin-timeout",
    "ipvs-udp-timeout",
    "kube-api-burst",
    "kube-api-content-type",
    "kube-api-qps",
    "log-file",
    "log-flush-frequency",
    "log-text-info-buffer-size",
    "logging-format",
    "metrics-port",
    "proxy-port-range",
    "show-hidden-metrics-for-version",
    "stderrthreshold",
    "vmodule",
];

const SWITCHES: [&str; 6] = [
    "alsologtostderr",
    "bind-address-hard-fail",
    "ipvs-strict-arp",
    "log-text-split-stream",
    "logtostderr",
    "profiling",
];

/// Whoever passes this wants no proxy started.
const CLEANUP: &str = "cleanup";

pub(super) fn arguments() -> impl Iterator<Item = Arg> {
    let hidden = |name: &'static str| Arg::new(name).long(name).hide(true);
    let switch =
        move |name| hidden(name).num_args(0..=1).require_equals(true).default_missing_value("true");
    WITH_VALUE.into_iter().map(hidden).chain(SWITCHES.into_iter().chain([CLEANUP]).map(switch))
}

/// Those that are on the command line.
pub(super) fn given(matches: &ArgMatches) -> Result<Vec<String>> {
    ensure!(
        matches.get_one::<String>(CLEANUP).is_none_or(|value| value == "false"),
        "--cleanup is kube-proxy's: remove zonelb with `lbctl uninstall`"
    );
    let given = WITH_VALUE.into_iter().chain(SWITCHES).filter(|name| matches.contains_id(name));
    Ok(given.map(|name| format!("--{name}")).collect())
}
