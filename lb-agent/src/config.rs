//! The agent's command line.

use std::{
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    str::FromStr,
};

use anyhow::{Context, Result, ensure};
use clap::{ArgAction, Parser, ValueEnum};
use ipnet::IpNet;

use crate::{datapath::Sizes, model::Family};

/// Where maps and links are pinned unless `--pin-dir` says otherwise.
pub const DEFAULT_PIN_DIR: &str = "/sys/fs/bpf/zonelb";

const HEALTH_PORT: u16 = 10256;

/// A zone-aware kube-proxy replacement that forwards in eBPF
#[derive(Clone, Debug, Parser)]
#[command(name = "lb-agent", version)]
pub struct Config {
    /// How to reach the API server [default: the pod's service account]
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// The name of this Node [default: the host name]
    #[arg(long, value_name = "NODE", env = "NODE_NAME")]
    pub hostname_override: Option<String>,
    /// Where to pin maps and links, on a BPF filesystem
    #[arg(long, value_name = "DIR", default_value = DEFAULT_PIN_DIR)]
    pub pin_dir: PathBuf,
    /// The cgroup v2 directory that holds the node's own processes [default: the mount's root]
    #[arg(long, value_name = "DIR")]
    pub cgroup_root: Option<PathBuf>,
    /// Where to answer /healthz and /livez
    #[arg(long, value_name = "ADDRESS[:PORT]", default_value = "0.0.0.0:10256", value_parser = bind_address)]
    pub healthz_bind_address: SocketAddr,
    /// Log every packet that the TC programs handle
    #[arg(long)]
    pub trace: bool,

    /// The pods' ranges, to tell their traffic from outside traffic
    #[arg(
        long,
        value_name = "CIDR[,CIDR]",
        default_value = "",
        hide_default_value = true,
        help_heading = "Traffic"
    )]
    pub cluster_cidr: Ranges,
    /// How to tell pods' traffic
    #[arg(long, value_name = "MODE", default_value = "ClusterCIDR", help_heading = "Traffic")]
    pub detect_local_mode: DetectLocal,
    /// The pods' bridge, for BridgeInterface
    #[arg(long, value_name = "NAME", required_if_eq("detect_local_mode", "BridgeInterface"), value_parser = clap::builder::NonEmptyStringValueParser::new(), help_heading = "Traffic")]
    pub pod_bridge_interface: Option<String>,
    /// How the names of the pods' devices begin, for InterfaceNamePrefix
    #[arg(long, value_name = "PREFIX", required_if_eq("detect_local_mode", "InterfaceNamePrefix"), value_parser = clap::builder::NonEmptyStringValueParser::new(), help_heading = "Traffic")]
    pub pod_interface_name_prefix: Option<String>,
    /// Which of the node's addresses have NodePorts: ranges, or `primary` [default: all]
    #[arg(
        long,
        value_name = "CIDR[,CIDR]|primary",
        default_value = "",
        hide_default_value = true,
        help_heading = "Traffic"
    )]
    pub nodeport_addresses: NodePortAddresses,
    /// Translate the source of all ClusterIP traffic
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, require_equals = true, default_value_t = false, default_missing_value = "true", help_heading = "Traffic")]
    pub masquerade_all: bool,
    /// The source ports for translated sources [default: the most that lie outside the node's
    /// ephemeral ports and the usual NodePorts]
    #[arg(long, value_name = "FIRST-LAST", help_heading = "Traffic")]
    pub snat_ports: Option<PortRange>,

    /// Send established flows straight to their next hop
    #[arg(long, default_value = "on", help_heading = "Speed")]
    pub fast_path: Switch,
    /// Forward between NICs in XDP
    #[arg(long, default_value = "auto", help_heading = "Speed")]
    pub xdp: XdpChoice,

    /// The sizes of the tables.
    #[command(flatten)]
    pub sizes: Sizes,
}

impl Config {
    /// The Node's name, normalised as kube-proxy does it.
    pub fn node_name(&self) -> Result<String> {
        let name = match self.hostname_override.as_deref().map(str::trim) {
            Some(name) if !name.is_empty() => name.to_lowercase(),
            _ => nix::unistd::gethostname()?.to_string_lossy().trim().to_lowercase(),
        };
        ensure!(
            !name.is_empty()
                && name.chars().all(|it| it.is_ascii_alphanumeric() || "-.".contains(it)),
            "{name:?} cannot be the name of a Node (pass --hostname-override)"
        );
        Ok(name)
    }
}

fn bind_address(text: &str) -> Result<SocketAddr> {
    let without_port = text.parse::<IpAddr>().map(|ip| SocketAddr::new(ip, HEALTH_PORT));
    without_port.or_else(|_| text.parse()).context("expected an address such as 0.0.0.0:10256")
}

/// On or off.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[expect(missing_docs, reason = "clap would print them, and they would say nothing")]
pub enum Switch {
    On,
    Off,
}

/// Where to use XDP.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum XdpChoice {
    /// In the driver, on real NICs that take it
    Auto,
    /// In the driver, on every uplink that takes it, veth included
    Native,
    /// In the kernel's generic layer, on every uplink
    Generic,
    /// Nowhere
    Off,
}

/// kube-proxy's ways of telling pod traffic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "verbatim")]
pub enum DetectLocal {
    /// The source is in --cluster-cidr
    #[value(name = "ClusterCIDR")]
    ClusterCidr,
    /// The source is in this Node's podCIDRs
    #[value(name = "NodeCIDR")]
    NodeCidr,
    /// It arrives on --pod-bridge-interface
    BridgeInterface,
    /// It arrives on a device whose name begins with --pod-interface-name-prefix
    InterfaceNamePrefix,
}

/// A list of ranges, which may be empty.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Ranges(pub Vec<IpNet>);

impl FromStr for Ranges {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let ranges = text.split(',').map(str::trim).filter(|it| !it.is_empty()).map(|range| {
            let parsed = range.parse::<IpNet>().ok().map(|range| range.trunc());
            parsed.with_context(|| format!("{range:?} is not a range such as 10.244.0.0/16"))
        });
        ranges.collect::<Result<_>>().map(Self)
    }
}

/// Which of the node's addresses have NodePorts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum NodePortAddresses {
    /// The Node's primary address in each family.
    Primary,
    /// Those in these ranges.
    Within(Ranges),
}

impl NodePortAddresses {
    /// The ranges that restrict a family. With none, all of its addresses have NodePorts.
    pub fn ranges(&self, family: Family, primary: &[IpAddr]) -> Vec<IpNet> {
        let all = match self {
            Self::Primary => primary.iter().copied().map(IpNet::from).collect(),
            Self::Within(Ranges(ranges)) => ranges.clone(),
        };
        all.into_iter().filter(|range| Family::of(range.addr()) == family).collect()
    }
}

impl FromStr for NodePortAddresses {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        if text.trim() == "primary" { Ok(Self::Primary) } else { text.parse().map(Self::Within) }
    }
}

/// A range of ports that is not empty.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PortRange {
    /// The first port, which is not zero.
    pub first: u16,
    /// The last port.
    pub last: u16,
}

impl FromStr for PortRange {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let ends = text.split_once('-').and_then(|(a, b)| a.parse().ok().zip(b.parse().ok()));
        let ends = ends.filter(|(first, last)| 0 < *first && first <= last);
        let (first, last) = ends.context("expected two ports in order, such as 1024-29999")?;
        Ok(Self { first, last })
    }
}
