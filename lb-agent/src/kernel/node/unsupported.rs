//! Where the node's traffic is not served as kube-proxy would serve it. The log, the metrics and
//! `lbctl check` all say the same.

use std::fmt;

use anyhow::{Context, Result};
use lb_core::text::printable;
use netlink_sys::protocols::NETLINK_XFRM;

use super::{
    addresses::is_link_local,
    links::{Kind, Link, Links},
};
use crate::kernel::netlink::{Netlink, Raw};

/// Tunnels whose packets arrive with the outer headers still before them.
const UNREADABLE: [&str; 6] = ["gre", "ip6gre", "xfrm", "vti", "vti6", "InfiniBand"];
/// The kernel makes these when it loads their modules.
const FALLBACKS: [&str; 4] = ["gre0", "ip6gre0", "ip_vti0", "ip6_vti0"];

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Cause {
    /// The programs cannot read the packets of this kind of device.
    Kind(String),
    OpenVswitch,
    PolicyIpsec,
    /// Another owner's program runs before ours.
    Behind,
    /// A pod's link has a program that may keep state, and the pod cannot be hooked from inside.
    PodUnreachable,
}

impl Cause {
    /// For scripts.
    pub(crate) const fn code(&self) -> &'static str {
        match self {
            Self::Kind(_) => "kind",
            Self::OpenVswitch => "open_vswitch",
            Self::PolicyIpsec => "policy_ipsec",
            Self::Behind => "behind_another_program",
            Self::PodUnreachable => "pod_unreachable",
        }
    }

    pub(crate) const fn remedy(&self) -> &'static str {
        match self {
            Self::Kind(_) | Self::OpenVswitch | Self::PolicyIpsec => {
                "keep kube-proxy on this node if Service traffic goes that way"
            }
            Self::Behind => "give that filter a priority above 1, or attach by TCX with --tc=auto",
            Self::PodUnreachable => {
                "mount the host's /run/netns for the agent with HostToContainer, or pass --netns-dir"
            }
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct UnsupportedDevice {
    pub device: String,
    pub cause: Cause,
}

impl UnsupportedDevice {
    pub(crate) fn new(device: &str, cause: Cause) -> Self {
        Self { device: printable(device), cause }
    }
}

impl fmt::Display for UnsupportedDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const LOST: &str = "Services do not work for clients that come through it, nor for \
                            masqueraded connections to backends behind it";
        let device = &self.device;
        match &self.cause {
            Cause::Kind(kind) => {
                write!(f, "{device} is of a kind that is not served ({kind}): {LOST}")
            }
            Cause::OpenVswitch => {
                write!(
                    f,
                    "{device} is Open vSwitch: Services do not work for the pods on its ports"
                )
            }
            Cause::PolicyIpsec => {
                write!(
                    f,
                    "policy IPsec ({device}) encrypts packets before they reach zonelb's hooks: {LOST}"
                )
            }
            Cause::Behind => write!(
                f,
                "{device} has another owner's TC program before ours: Services there fail if it \
                 ends the chain"
            ),
            Cause::PodUnreachable => write!(
                f,
                "{device} has another owner's TC program, and its pod's namespace cannot be \
                 reached: if that program tracks connections, it drops the replies of Services"
            ),
        }
    }
}

fn cause(index: u32, link: &Link, links: &Links) -> Option<Cause> {
    if link.kind_name == "openvswitch" {
        return links.values().any(|it| it.master == Some(index)).then_some(Cause::OpenVswitch);
    }
    let is_used = link.has_route || link.addresses.iter().any(|it| !is_link_local(it.ip));
    let is_unserved = if UNREADABLE.contains(&link.kind_name.as_str()) {
        is_used || !FALLBACKS.contains(&link.name.as_str())
    } else {
        is_used && link.framing.is_none() && link.kind != Kind::Inert
    };
    let kind = if link.kind_name.is_empty() { "an unknown link layer" } else { &link.kind_name };
    (link.is_up && is_unserved).then(|| Cause::Kind(printable(kind)))
}

/// The links that are up and of a kind that is not served.
pub(crate) fn of_links(links: &Links) -> impl Iterator<Item = UnsupportedDevice> {
    links.iter().filter_map(|(index, link)| {
        Some(UnsupportedDevice::new(&link.name, cause(*index, link, links)?))
    })
}

/// Whether a policy encrypts packets with no device of their own.
pub(crate) fn of_ipsec() -> Result<Option<UnsupportedDevice>> {
    const GET_POLICY: u16 = 0x15;
    const TEMPLATES: u16 = 5;
    const INTERFACE_ID: u16 = 31;
    // A kernel without the socket has no way to be given a policy.
    let Ok(netlink) = Netlink::open(NETLINK_XFRM) else { return Ok(None) };
    let policies: Vec<Raw<168>> = netlink
        .dump_as(&Raw::<0>::new(GET_POLICY, &[]))
        .context("cannot list the IPsec policies")?;
    let encrypts = |policy: &Raw<168>| {
        let has = |kind| policy.attributes().value(&[kind]).is_some();
        has(TEMPLATES) && !has(INTERFACE_ID)
    };
    Ok(policies
        .iter()
        .any(encrypts)
        .then(|| UnsupportedDevice::new("xfrm policy", Cause::PolicyIpsec)))
}
