//! Turns the flags into the plain settings that the tasks go by.

use std::time::Duration;

use lb_common::SettingsFlags;

use super::{Config, DetectLocal, Switch, TcChoice, XdpChoice};
use crate::{
    kernel::{
        datapath::site::Way,
        nftables,
        node::{
            Sysctls,
            conntrack::{Timeouts, Tuning},
            devices::{PodDevice, PodNetwork},
            node_ports::NodePorts,
        },
    },
    tasks::{
        devices,
        mode::Mode,
        tables::{self, PodSources},
    },
};

impl Config {
    pub(crate) fn sysctls(&self) -> Sysctls {
        Sysctls(self.proc_sys_net.clone())
    }

    pub(crate) fn way(&self) -> Way {
        if self.tc == TcChoice::Clsact { Way::Clsact } else { Way::Tcx }
    }

    fn pod_device(&self) -> Option<PodDevice> {
        match self.detect_local_mode {
            DetectLocal::BridgeInterface => self.pod_bridge_interface.clone().map(PodDevice::Named),
            DetectLocal::InterfaceNamePrefix => {
                self.pod_interface_name_prefix.clone().map(PodDevice::Prefixed)
            }
            DetectLocal::ClusterCidr | DetectLocal::NodeCidr => None,
        }
    }

    fn node_ports(&self) -> NodePorts {
        NodePorts {
            addresses: self.open_addresses(),
            on_loopback: self.has_loopback_node_ports(),
            clients: self.nodeport_source_ranges.0.clone(),
        }
    }

    pub(crate) fn for_devices(&self, mode: Mode) -> devices::Options {
        devices::Options {
            sysctls: (mode != Mode::Observer).then(|| self.sysctls()),
            xdp: match self.fast_path {
                _ if self.observe && self.xdp != XdpChoice::Off => XdpChoice::Keep,
                Switch::Off => XdpChoice::Off,
                Switch::Auto | Switch::On | Switch::All => self.xdp,
            },
            pods: PodNetwork { ranges: self.cluster_cidr.0.clone(), device: self.pod_device() },
            node_ports: self.node_ports(),
        }
    }

    pub(crate) fn for_tables(&self) -> tables::Options {
        let seconds = |time: Duration| time.as_secs().try_into().unwrap_or(u32::MAX);
        let conntrack = &self.conntrack;
        tables::Options {
            sysctls: self.sysctls(),
            conntrack: Tuning {
                max_per_core: conntrack.max_per_core,
                min: conntrack.min,
                tcp_be_liberal: conntrack.tcp_be_liberal,
                timeouts: Timeouts {
                    tcp_established: seconds(conntrack.tcp_established),
                    tcp_close_wait: seconds(conntrack.tcp_close_wait),
                    udp: seconds(conntrack.udp),
                    udp_stream: seconds(conntrack.udp_stream),
                },
            },
            fast_path: match self.fast_path {
                Switch::Off => SettingsFlags::empty(),
                Switch::On => SettingsFlags::FAST_TCP | SettingsFlags::FAST_UDP,
                Switch::Auto | Switch::All => tables::FAST_PATH,
            },
            table: nftables::Options {
                masquerades_all: self.masquerade_all,
                masquerade_mark: 1 << self.iptables_masquerade_bit,
                snat_ports: self.snat_ports,
                pod_device: self.pod_device(),
                node_ports: self.node_ports(),
            },
            algorithm: self.algorithm().unwrap_or_default(),
            has_failover: self.failover_on_retry,
            primary_address: Some(self.bind_address).filter(|it| !it.is_unspecified()),
            pod_sources: match self.detect_local_mode {
                DetectLocal::ClusterCidr => PodSources::Within(self.cluster_cidr.0.clone()),
                DetectLocal::NodeCidr => PodSources::OfNode,
                DetectLocal::BridgeInterface | DetectLocal::InterfaceNamePrefix => {
                    PodSources::ByDevice
                }
            },
        }
    }
}
