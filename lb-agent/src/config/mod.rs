//! The agent's command line.

mod file;
mod ignored;
mod options;
mod values;
mod watch;

use std::{ffi::OsString, net::IpAddr, path::PathBuf, time::Duration};

use anyhow::Result;
use clap::{ArgAction, Args, CommandFactory, FromArgMatches, Parser, parser::ValueSource};
use hyper::Uri;
use lb_common::Algorithm;
pub use lb_core::text::duration;
use lb_core::traffic_stats::{OBSERVER_PORT, PROXY_PORT};

pub use self::values::{DetectLocal, Listen, ProxyMode, Switch, TcChoice};
use crate::kernel::{datapath::Sizes, node::node_name, upgrade::Namespaces};
use crate::{
    kernel::node::{
        PortRange, ipvs,
        node_ports::{NodePortAddresses, Ranges},
    },
    tasks::devices::XdpChoice,
};

/// Where maps and links are pinned unless `--pin-dir` says otherwise.
pub const DEFAULT_PIN_DIR: &str = "/sys/fs/bpf/zonelb";

/// A zone-aware kube-proxy replacement that forwards in eBPF
#[derive(Clone, Debug, Parser)]
#[command(name = "lb-agent", version)]
#[expect(clippy::struct_excessive_bools, reason = "each is a flag of its own")]
pub struct Config {
    /// A KubeProxyConfiguration file. As in kube-proxy, it overrides every flag that it has a field for
    #[arg(long = "config", value_name = "FILE")]
    pub file: Option<PathBuf>,
    /// API servers to fail over between [default: that of the kubeconfig or the pod]
    #[arg(long, visible_alias = "master", value_name = "URL[,URL]", env = "ZONELB_API_SERVER", value_delimiter = ',', value_parser = values::api_server)]
    pub api_server: Vec<Uri>,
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
    /// Where the pods' namespaces are.
    #[command(flatten)]
    pub netns: Namespaces,
    /// A writable mount of the node's /proc/sys/net
    #[arg(long, value_name = "DIR", default_value = "/proc/sys/net")]
    pub proc_sys_net: PathBuf,
    /// Where to answer /healthz and /livez, or empty for nowhere
    #[arg(long, value_name = "ADDRESS[:PORT]", default_value = "0.0.0.0:10256")]
    pub healthz_bind_address: Listen<10256>,
    /// Where to answer the pod's own probes, /readyz and /livez, or empty for nowhere
    #[arg(long, value_name = "ADDRESS[:PORT]", default_value = "127.0.0.1:10346")]
    pub readyz_bind_address: Listen<10346>,
    /// Where to answer /metrics and /proxyMode, or empty for nowhere [default: 127.0.0.1:10249, or with --observe port 10349]
    #[arg(long, value_name = "ADDRESS[:PORT]")]
    pub metrics_bind_address: Option<Listen<10249>>,
    /// Like --metrics-bind-address, but it also wins over the file that --config names
    #[arg(long, value_name = "ADDRESS[:PORT]")]
    metrics_override: Option<Listen<10249>>,
    /// The process's oom_score_adj [default: unchanged]
    #[arg(long, value_name = "N", allow_negative_numbers = true, value_parser = clap::value_parser!(i16).range(-1000..=1000))]
    pub oom_score_adj: Option<i16>,
    /// The log's verbosity. Levels from 4 up add debug messages
    #[arg(short, long = "v", value_name = "LEVEL", default_value_t = 0)]
    pub verbosity: u8,
    /// Print the completions for a shell, and exit
    #[arg(long, value_name = "SHELL")]
    pub completions: Option<clap_complete::Shell>,
    /// Only count traffic, beside kube-proxy, and leave every new connection to it
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, require_equals = true, default_value_t = false, default_missing_value = "true")]
    pub observe: bool,
    /// Log each packet of a translated connection as it arrives, and each that takes the fast path
    #[arg(long)]
    pub trace: bool,

    /// The pods' ranges, to tell their traffic from outside traffic
    #[arg(
        long,
        value_name = "CIDR[,CIDR]",
        default_value = "",
        hide_default_value = true,
        env = "ZONELB_CLUSTER_CIDR",
        help_heading = "Traffic"
    )]
    pub cluster_cidr: Ranges,
    /// How to tell a pod's traffic from outside traffic
    #[arg(long, value_name = "MODE", default_value = "ClusterCIDR", help_heading = "Traffic")]
    pub detect_local_mode: DetectLocal,
    /// The pods' bridge, for BridgeInterface
    #[arg(long, value_name = "NAME", required_if_eq("detect_local_mode", "BridgeInterface"), value_parser = clap::builder::NonEmptyStringValueParser::new(), help_heading = "Traffic")]
    pub pod_bridge_interface: Option<String>,
    /// How the names of the pods' devices begin, for InterfaceNamePrefix
    #[arg(long, value_name = "PREFIX", required_if_eq("detect_local_mode", "InterfaceNamePrefix"), value_parser = clap::builder::NonEmptyStringValueParser::new(), help_heading = "Traffic")]
    pub pod_interface_name_prefix: Option<String>,
    /// Which of the node's addresses have NodePorts: ranges, `primary`, `localhost` or `all` [default: those of the kube-proxy that it takes over from, else all]
    #[arg(
        long,
        value_name = "CIDR|KEYWORD[,...]",
        default_value = "",
        hide_default_value = true,
        help_heading = "Traffic"
    )]
    pub nodeport_addresses: NodePortAddresses,
    /// Who may connect to NodePorts, besides the node itself [default: everyone]
    #[arg(
        long,
        value_name = "CIDR[,CIDR]",
        default_value = "",
        hide_default_value = true,
        help_heading = "Traffic"
    )]
    pub nodeport_source_ranges: Ranges,
    /// Serve NodePorts on the same addresses as this mode of kube-proxy does by default
    #[arg(long, value_name = "MODE", default_value = "iptables", help_heading = "Traffic")]
    pub proxy_mode: ProxyMode,
    /// With --proxy-mode=ipvs, sh and mh make source-hash the default algorithm, and lc and its like least-connections
    #[arg(long, value_name = "NAME", help_heading = "Traffic")]
    pub ipvs_scheduler: Option<String>,
    /// Serve NodePorts on 127.0.0.1, as iptables mode does
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, require_equals = true, default_value_t = true, default_missing_value = "true", help_heading = "Traffic")]
    pub iptables_localhost_nodeports: bool,
    /// Use this as the Node's primary address in its IP family [default: from the Node]
    #[arg(
        long,
        value_name = "ADDRESS",
        default_value = "0.0.0.0",
        hide_default_value = true,
        help_heading = "Traffic"
    )]
    pub bind_address: IpAddr,
    /// Apply SNAT to all ClusterIP traffic
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, require_equals = true, default_value_t = false, default_missing_value = "true", help_heading = "Traffic")]
    pub masquerade_all: bool,
    /// The bit of the firewall mark that is set on requests that will get SNAT
    #[arg(long, value_name = "BIT", default_value_t = 14, value_parser = values::mark_bit, help_heading = "Traffic")]
    pub iptables_masquerade_bit: u8,
    /// Send a retransmitted SYN to another backend, and skip backends that have stopped answering
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, require_equals = true, default_value_t = false, default_missing_value = "true", help_heading = "Traffic")]
    pub failover_on_retry: bool,
    /// The source ports for SNAT [default: any, as under kube-proxy]
    #[arg(long, value_name = "FIRST-LAST", help_heading = "Traffic")]
    pub snat_ports: Option<PortRange>,

    /// Which established connections take the fast path, which skips routing and netfilter
    #[arg(long, default_value = "auto", help_heading = "Speed")]
    pub fast_path: Switch,
    /// Forward between NICs in XDP. Attaching it can reset a link and turn off its receive offloads
    #[arg(long, default_value = "keep", help_heading = "Speed")]
    pub xdp: XdpChoice,
    /// How to attach the TC programs to a device that does not have them yet
    #[arg(long, default_value = "auto", help_heading = "Speed")]
    pub tc: TcChoice,

    /// Whether a flag or a file says which addresses have NodePorts.
    #[arg(skip)]
    pub chooses_node_ports: bool,
    /// What is counted besides the usual.
    #[command(flatten)]
    pub counting: crate::tasks::books::Counting,
    /// The node's conntrack settings.
    #[command(flatten)]
    pub conntrack: Conntrack,
    /// The sizes of the tables.
    #[command(flatten)]
    pub sizes: Sizes,
}

/// The conntrack settings that kube-proxy writes, with its defaults. Zero leaves one alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Args)]
#[command(next_help_heading = "Conntrack (zero leaves a setting alone)")]
pub struct Conntrack {
    /// The size of conntrack's table for each CPU
    #[arg(
        id = "conntrack_max_per_core",
        long = "conntrack-max-per-core",
        value_name = "N",
        default_value_t = 32_768
    )]
    pub max_per_core: u32,
    /// The minimum size of conntrack's table
    #[arg(
        id = "conntrack_min",
        long = "conntrack-min",
        value_name = "N",
        default_value_t = 131_072
    )]
    pub min: u32,
    /// How long an idle TCP connection is kept
    #[arg(id = "conntrack_tcp_timeout_established", long = "conntrack-tcp-timeout-established", value_name = "TIME", default_value = "24h", value_parser = duration)]
    pub tcp_established: Duration,
    /// How long a half-closed TCP connection is kept
    #[arg(id = "conntrack_tcp_timeout_close_wait", long = "conntrack-tcp-timeout-close-wait", value_name = "TIME", default_value = "1h", value_parser = duration)]
    pub tcp_close_wait: Duration,
    /// Have conntrack accept TCP segments outside the window. The fast path turns this on anyway
    #[arg(id = "conntrack_tcp_be_liberal", long = "conntrack-tcp-be-liberal", value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, require_equals = true, default_value_t = false, default_missing_value = "true")]
    pub tcp_be_liberal: bool,
    /// How long unanswered UDP is kept
    #[arg(id = "conntrack_udp_timeout", long = "conntrack-udp-timeout", value_name = "TIME", default_value = "0s", value_parser = duration)]
    pub udp: Duration,
    /// How long an idle UDP stream is kept
    #[arg(id = "conntrack_udp_timeout_stream", long = "conntrack-udp-timeout-stream", value_name = "TIME", default_value = "0s", value_parser = duration)]
    pub udp_stream: Duration,
}

/// A command line, and the file that it names, as read.
pub struct Loaded {
    /// The outcome.
    pub config: Config,
    /// The flags and fields that were given and have no effect.
    pub unused: Vec<String>,
    /// The text of the file.
    pub file_text: Option<String>,
}

impl Config {
    /// Reads a command line and any `--config` file. A bad command line is a [`clap::Error`].
    pub fn load(arguments: impl IntoIterator<Item: Into<OsString>>) -> Result<Loaded> {
        let command = Self::command().args_override_self(true).args(ignored::arguments());
        let matches = command.try_get_matches_from(without_unset(arguments))?;
        let mut config = Self::from_arg_matches(&matches)?;
        let mut unused = ignored::given(&matches)?;
        let file_text = config.file.as_deref().map(file::read).transpose()?;
        let is_given = |id: &&str| matches.value_source(id) > Some(ValueSource::DefaultValue);
        config.chooses_node_ports =
            ["file", "nodeport_addresses", "proxy_mode"].iter().any(is_given);
        if let Some((path, text)) = config.file.clone().zip(file_text.as_deref()) {
            let replaced = file::REPLACED_FLAGS.into_iter().filter(is_given);
            unused.extend(
                replaced.map(|id| format!("--{} (--config replaces it)", id.replace('_', "-"))),
            );
            unused.extend(file::apply(&path, text, &mut config)?);
        } else if config.ipvs_scheduler.is_some() && config.algorithm().is_none() {
            unused.push("--ipvs-scheduler".into());
        }
        Ok(Loaded { config, unused, file_text })
    }

    /// The settings that a new start would have, if the `--config` file no longer has this text.
    pub(crate) fn reread(&self, text: &str) -> Result<Option<Self>> {
        let Some(path) = &self.file else { return Ok(None) };
        let (now, mut config) = (file::read(path)?, self.clone());
        if now == text {
            return Ok(None);
        }
        file::apply(path, &now, &mut config).map(|_| Some(config))
    }

    /// The Node's name.
    pub fn node_name(&self) -> Result<String> {
        node_name(self.hostname_override.as_deref())
    }

    /// Where to serve metrics.
    pub fn metrics_address(&self) -> Option<std::net::SocketAddr> {
        let localhost: IpAddr = match self.bind_address {
            IpAddr::V4(_) => std::net::Ipv4Addr::LOCALHOST.into(),
            IpAddr::V6(_) => std::net::Ipv6Addr::LOCALHOST.into(),
        };
        let mut address = self
            .metrics_override
            .or(self.metrics_bind_address)
            .map_or(Some((localhost, PROXY_PORT).into()), |given| given.0)?;
        // That port, and any in kube-proxy's own file, is kube-proxy's.
        let is_from_file = self.file.is_some() && self.metrics_override.is_none();
        if self.observe && (address.port() == PROXY_PORT || is_from_file) {
            address.set_port(OBSERVER_PORT);
        }
        Some(address)
    }

    /// Which of the node's addresses have NodePorts.
    pub fn open_addresses(&self) -> NodePortAddresses {
        let is_unset = self.nodeport_addresses == NodePortAddresses::default();
        if is_unset && self.proxy_mode == ProxyMode::Nftables {
            NodePortAddresses::PRIMARY
        } else {
            self.nodeport_addresses.clone()
        }
    }

    /// The algorithm that the IPVS scheduler stands for, if there is one.
    pub fn algorithm(&self) -> Option<Algorithm> {
        ipvs::algorithm(
            self.ipvs_scheduler.as_deref().filter(|_| self.proxy_mode == ProxyMode::Ipvs)?,
        )
    }

    /// Whether 127.0.0.1 may have NodePorts.
    pub const fn has_loopback_node_ports(&self) -> bool {
        match self.proxy_mode {
            ProxyMode::Iptables => self.iptables_localhost_nodeports,
            ProxyMode::Nftables => self.nodeport_addresses.localhost,
            ProxyMode::Ipvs => false,
        }
    }
}

/// To kube-proxy, an empty value for one of these flags is the same as leaving the flag out.
fn without_unset(arguments: impl IntoIterator<Item: Into<OsString>>) -> Vec<OsString> {
    const FLAGS: [&str; 6] = [
        "--config",
        "--detect-local-mode",
        "--kubeconfig",
        "--master",
        "--pod-bridge-interface",
        "--pod-interface-name-prefix",
    ];
    let (mut rest, mut kept) = (arguments.into_iter().map(Into::into).peekable(), Vec::new());
    while let Some(word) = rest.next() {
        let is_unset = match word.to_str().map(|it| it.strip_suffix('=').ok_or(it)) {
            Some(Ok(flag)) => FLAGS.contains(&flag),
            Some(Err(flag)) => FLAGS.contains(&flag) && rest.next_if(|it| it.is_empty()).is_some(),
            None => false,
        };
        kept.extend((!is_unset).then_some(word));
    }
    kept
}
