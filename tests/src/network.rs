//! The wiring: a switch between the nodes, and on each node a pod network as a CNI would make it.

use std::{
    fmt::Write as _,
    fs::File,
    io::{Read, Write as _},
    net::{Ipv4Addr, Ipv6Addr},
    os::fd::AsRawFd,
    sync::atomic::{AtomicU32, Ordering},
};

use anyhow::Result;

use crate::host::{FAMILIES, Host, Ips};

/// The range of all pods.
pub const CLUSTER_CIDR: [&str; 2] = ["10.244.0.0/16", "fd00:10:244::/48"];
/// The range of all ClusterIPs.
pub const SERVICE_CIDR: [&str; 2] = ["10.96.0.0/12", "fd00:96::/108"];
/// The range of [`virtual_ips`].
pub const VIRTUAL_CIDR: [&str; 2] = ["203.0.113.0/24", "2001:db8:113::/64"];

/// Addresses on a network that nodes are on. Network 0 is the switch, where host 1 is the gateway.
pub fn lan_ips(network: u8, host: u8) -> Ips {
    let v6 = Ipv6Addr::new(0xfd00, 0xf, network.into(), 0, 0, 0, 0, host.into());
    Ips([Ipv4Addr::new(192, 168, network, host).into(), v6.into()])
}

/// Addresses for load balancers and external IPs.
pub fn virtual_ips(host: u8) -> Ips {
    let v6 = Ipv6Addr::new(0x2001, 0xdb8, 0x113, 0, 0, 0, 0, host.into());
    Ips([Ipv4Addr::new(203, 0, 113, host).into(), v6.into()])
}

/// Addresses in the pod range of the node with this number.
pub fn pod_ips(node: u8, host: u8) -> Ips {
    let v6 = Ipv6Addr::new(0xfd00, 0x10, 0x244, node.into(), 0, 0, 0, host.into());
    Ips([Ipv4Addr::new(10, 244, node, host).into(), v6.into()])
}

/// The addresses of the node with this number.
pub fn node_ips(node: u8) -> Ips {
    lan_ips(0, 10 + node)
}

/// The pod ranges of the node with this number.
pub fn pod_cidrs(node: u8) -> [String; 2] {
    FAMILIES.map(|family| format!("{}/{}", pod_ips(node, 0).of(family), family.pick(24, 64)))
}

/// `ip` commands that give a device these addresses on their subnet, and bring it up.
pub fn address(device: &str, Ips([v4, v6]): Ips) -> String {
    format!(
        "addr add {v4}/24 dev {device}\naddr add {v6}/64 dev {device} nodad\nlink set {device} up\n"
    )
}

/// `ip` commands that route two ranges, or `default`, through a gateway.
pub fn routes(ranges: [&str; 2], Ips([v4, v6]): Ips) -> String {
    format!("route replace {} via {v4}\nroute replace {} via {v6}\n", ranges[0], ranges[1])
}

/// Joins two hosts with tun devices that have these addresses. Threads carry the packets across.
pub fn tunnel(a: (&Host, Ips), b: (&Host, Ips)) -> Result<()> {
    let open = |(host, ips): (&Host, Ips)| {
        let file =
            host.enter(|| Ok(File::options().read(true).write(true).open("/dev/net/tun")?))?;
        let mut request = [0_u8; size_of::<libc::ifreq>()];
        request[..4].copy_from_slice(b"tun0");
        request[libc::IFNAMSIZ..][..2]
            .copy_from_slice(&i16::try_from(libc::IFF_TUN | libc::IFF_NO_PI)?.to_ne_bytes());
        // SAFETY: the request has the size and the layout of an `ifreq`.
        nix::errno::Errno::result(unsafe {
            libc::ioctl(file.as_raw_fd(), libc::TUNSETIFF, &raw mut request)
        })?;
        host.ip(&address("tun0", ips))?;
        anyhow::Ok(file)
    };
    let (a, b) = (open(a)?, open(b)?);
    for (mut from, mut to) in [(a.try_clone()?, b.try_clone()?), (b, a)] {
        std::thread::spawn(move || {
            let mut packet = [0; 2048];
            while let Ok(len) = from.read(&mut packet) {
                // A packet that the other side does not take is lost, as on a wire.
                let _ = to.write(&packet[..len]);
            }
        });
    }
    Ok(())
}

/// How pods are connected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pods {
    /// A routed veth each, and routes between the nodes, as kindnet has it.
    Routed,
    /// A bridge on each node, and routes between the nodes.
    Bridged,
    /// A bridge on each node, and VXLAN between the nodes, as flannel has it.
    Vxlan,
}

/// A kind of network.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Network {
    /// How pods are connected.
    pub pods: Pods,
    /// Whether devices leave checksums for later. Without it every checksum is written and checked.
    pub offload: bool,
}

impl Network {
    /// kindnet's, with the kernel's defaults.
    pub const KIND: Self = Self { pods: Pods::Routed, offload: true };

    /// Joins two hosts with a veth pair, both ends down.
    pub fn cable(
        self,
        (a, a_end): (&Host, &str),
        (b, b_end): (&Host, &str),
        mtu: u16,
    ) -> Result<()> {
        // The kernel takes up to a second to notice the carrier if both ends have the same index.
        static INDEX: AtomicU32 = AtomicU32::new(1000);
        let index = INDEX.fetch_add(100, Ordering::Relaxed);
        a.ip(&format!(
            "link add name {a_end} index {index} mtu {mtu} type veth peer name {b_end} index {} mtu {mtu} netns {}",
            index + 1,
            b.name
        ))?;
        self.set_offload(a, a_end)?;
        self.set_offload(b, b_end)
    }

    fn set_offload(self, host: &Host, device: &str) -> Result<()> {
        if !self.offload {
            host.run(&format!("ethtool -K {device} tx off rx off"))?;
        }
        Ok(())
    }

    /// Makes the sandbox's own namespace the switch, and everyone's gateway to nowhere.
    pub fn switch() -> Result<Host> {
        let switch = Host::current("switch", lan_ips(0, 1))?;
        // A bridge takes its lowest port's address unless it has one, and ports come later.
        switch.ip(&format!(
            "link add lan address 02:00:00:00:00:01 type bridge mcast_snooping 0\n{}",
            address("lan", switch.ips)
        ))?;
        switch.sysctl(&[
            "bridge/bridge-nf-call-iptables=0",
            "bridge/bridge-nf-call-ip6tables=0",
            "ipv4/ip_forward=0",
        ])?;
        switch.nft("table inet void { chain in { type filter hook prerouting priority 0; fib daddr type != { local, multicast, broadcast } drop; }; }")?;
        Ok(switch)
    }

    /// Plugs a host's `eth0` into the switch.
    pub fn plug_in(self, switch: &Host, host: &Host) -> Result<()> {
        self.cable((switch, &host.name), (host, "eth0"), 1500)?;
        switch.ip(&format!("link set dev {} master lan up", host.name))?;
        host.ip(&(address("eth0", host.ips) + &routes(["default"; 2], switch.ips)))
    }

    const fn pod_mtu(self) -> u16 {
        if matches!(self.pods, Pods::Vxlan) { 1450 } else { 1500 }
    }

    /// Sets up the pod network on node `number` of `count`.
    pub fn install(self, node: &Host, number: u8, count: u8) -> Result<()> {
        node.sysctl(&["ipv4/ip_forward=1", "ipv6/conf/all/forwarding=1"])?;
        if self.pods != Pods::Routed {
            node.ip(&format!(
                "link add cni0 address 02:00:00:00:01:{number:02x} mtu {} type bridge mcast_snooping 0\n{}",
                self.pod_mtu(),
                address("cni0", pod_ips(number, 1))
            ))?;
            self.set_offload(node, "cni0")?;
        }
        let others = (1..=count).filter(|other| *other != number);
        if self.pods == Pods::Vxlan {
            self.tunnel(node, number, others)?;
        } else {
            let route =
                |other| routes(pod_cidrs(other).each_ref().map(String::as_str), node_ips(other));
            node.ip(&others.map(route).collect::<String>())?;
        }
        node.nft(&self.rules(number))
    }

    fn tunnel(self, node: &Host, number: u8, others: impl Iterator<Item = u8>) -> Result<()> {
        let mac = |number: u8| format!("02:00:00:00:02:{number:02x}");
        let end = |number| Ips([pod_ips(number, 0).0[0], pod_ips(number, 255).0[1]]);
        let Ips([v4, v6]) = end(number);
        node.ip(&format!(
            "link add flannel.1 address {} type vxlan id 1 local {} dev eth0 dstport 8472 nolearning
             addr add {v4}/32 dev flannel.1\naddr add {v6}/128 dev flannel.1\nlink set flannel.1 up",
            mac(number),
            node.ips.0[0]
        ))?;
        self.set_offload(node, "flannel.1")?;
        for other in others {
            let (mac, mut lines) = (mac(other), String::new());
            for (range, end) in pod_cidrs(other).iter().zip(end(other).0) {
                writeln!(lines, "neigh add {end} lladdr {mac} dev flannel.1 nud permanent")?;
                writeln!(lines, "route add {range} via {end} dev flannel.1 onlink")?;
            }
            node.ip(&lines)?;
            node.run(&format!("bridge fdb add {mac} dev flannel.1 dst {}", node_ips(other).0[0]))?;
        }
        Ok(())
    }

    /// The CNI's masquerading, and a firewall that drops what conntrack cannot place.
    fn rules(self, number: u8) -> String {
        let masquerade = FAMILIES.map(|family| {
            let (ip, all) = family.pick(("ip", CLUSTER_CIDR[0]), ("ip6", CLUSTER_CIDR[1]));
            let [v4, v6] = pod_cidrs(number);
            let own = family.pick(v4, v6);
            match self.pods {
                Pods::Routed => format!("{ip} daddr != {all} fib daddr type unicast masquerade"),
                Pods::Bridged => format!("{ip} saddr {own} {ip} daddr != {all} fib daddr type unicast masquerade"),
                Pods::Vxlan => format!(
                    "{ip} saddr {all} {ip} daddr != {all} fib daddr type unicast masquerade fully-random
                     {ip} saddr != {all} {ip} daddr {all} {ip} daddr != {own} masquerade fully-random"
                ),
            }
        });
        format!(
            "table inet cni {{
                chain out {{ type nat hook postrouting priority 101; {}\n }}
                chain through {{ type filter hook forward priority 0; ct state invalid counter drop; }}
            }}",
            masquerade.join("\n")
        )
    }

    /// Connects a pod to node `number`, whose end of the link is named after the pod.
    pub fn connect(self, node: &Host, number: u8, pod: &Host) -> Result<()> {
        let (link, gateway) = (&pod.name, pod_ips(number, 1));
        self.cable((node, link), (pod, "eth0"), self.pod_mtu())?;
        let default = routes(["default"; 2], gateway);
        if self.pods == Pods::Routed {
            let point_to_point = |device: &str, Ips([v4, v6]), Ips([to_v4, to_v6])| {
                format!(
                    "addr add {v4}/32 dev {device}\naddr add {v6}/128 dev {device} nodad\nlink set dev {device} up
                     route add {to_v4} dev {device}\nroute add {to_v6} dev {device}\n"
                )
            };
            node.ip(&point_to_point(link, gateway, pod.ips))?;
            pod.ip(&(point_to_point("eth0", pod.ips, gateway) + &default))
        } else {
            node.ip(&format!("link set dev {link} master cni0 up\nlink set dev {link} type bridge_slave hairpin on"))?;
            pod.ip(&(address("eth0", pod.ips) + &default))
        }
    }
}
