//! Pods' own ends of their links, found through the files that keep their namespaces.

use std::{
    collections::HashMap,
    fs::File,
    os::{
        fd::AsRawFd,
        unix::fs::{MetadataExt, OpenOptionsExt},
    },
    path::{Path, PathBuf},
    thread,
};

use anyhow::{Context, Result, anyhow};
use lb_common::Device;
use lb_core::text::printable;
use netlink_sys::protocols::NETLINK_ROUTE;
use nix::sched::{CloneFlags, setns};
use sha2::{Digest, Sha256};

use super::{
    links::{self, Kind, Link, Links},
    sockets,
};
use crate::kernel::{
    datapath::site::Site,
    netlink::{Netlink, Raw, attribute},
};

const NAMESPACE_ID: u16 = 1;
const NAMESPACE_FILE: u16 = 3;
/// Keeps the keys of guests apart from those that are made from an index on the node.
const GUEST: u32 = 1 << 30;

/// Where the pods' network namespaces are, for the agent and for `lbctl`.
#[derive(Clone, Debug, PartialEq, Eq, clap::Args)]
pub struct Namespaces {
    /// Where the container runtime keeps the pods' network namespaces
    #[arg(
        id = "netns_dir",
        long = "netns-dir",
        value_name = "DIR",
        env = "ZONELB_NETNS_DIR",
        default_value = "/run/netns"
    )]
    pub dir: PathBuf,
}

/// A pod's own end of its link.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct End {
    pub site: Site,
    /// For people.
    pub name: String,
    /// The node's link that the pod's traffic comes through.
    pub via: u32,
    pub mac_tail: u32,
    /// The id by which the pod knows the node's namespace.
    pub node_netns: i32,
}

/// The key of the other end of the node's link with this index.
pub(crate) const fn peer_key(index: u32) -> u32 {
    Device::inside_key(index)
}

/// Whether a key is that of an ipvlan or macvlan pod, of which the node has no link.
pub(crate) const fn is_guest(key: u32) -> bool {
    Device::is_inside_key(key) && key & GUEST != 0
}

/// The id by which the socket's namespace knows another, if it has given it one.
fn id_of(netlink: &Netlink, netns: &File) -> Result<Option<i32>> {
    let file = attribute(NAMESPACE_FILE, &netns.as_raw_fd().to_ne_bytes());
    let replies = netlink.request(Raw::<4>::new(libc::RTM_GETNSID, &[file]))?;
    let id = replies.first().and_then(|it| it.attributes().number(&[NAMESPACE_ID]));
    Ok(id.map(u32::cast_signed).filter(|id| *id >= 0))
}

/// A thread of its own cannot be left behind in the wrong namespace.
fn enter<T: Send>(netns: &File, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let work = || setns(netns, CloneFlags::CLONE_NEWNET).map_err(Into::into).and_then(|()| work());
    thread::scope(|scope| {
        let thread = thread::Builder::new().spawn_scoped(scope, work)?;
        thread.join().map_err(|_| anyhow!("a thread has panicked"))?
    })
}

/// Which ends to look for.
pub(crate) struct Search<'a> {
    /// The folder of namespace files.
    pub dir: &'a Path,
    pub links: &'a Links,
    /// Whether to look for the other end of the node's link with this index.
    pub peers: &'a (dyn Fn(u32) -> bool + Sync),
    /// Whether to look into the namespaces that no link leads to.
    pub guests: bool,
}

impl Search<'_> {
    /// Shows each end to `visit`, which runs in its namespace. What cannot be entered is left out:
    /// the folder may be missing, and a namespace may be coming or going.
    pub(crate) fn run(&self, mut visit: impl FnMut(End) + Send) -> Result<()> {
        let own =
            File::open("/proc/thread-self/ns/net").context("cannot open our own namespace")?;
        let (own_inode, netlink) = (own.metadata()?.ino(), Netlink::open(NETLINK_ROUTE)?);
        let mut by_namespace = HashMap::<_, Vec<_>>::new();
        for (index, link) in
            self.links.iter().filter(|(_, it)| matches!(it.kind, Kind::Veth | Kind::PodDevice))
        {
            by_namespace.entry(link.parent_netns).or_default().push(*index);
        }
        for entry in self.dir.read_dir().into_iter().flatten().flatten() {
            let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(entry.path());
            let Ok(netns) = file else { continue };
            let Ok(id) = id_of(&netlink, &netns) else { continue };
            let is_wanted = match id.and_then(|_| by_namespace.get(&id)) {
                Some(indexes) => indexes.iter().any(|index| (self.peers)(*index)),
                None => self.guests && netns.metadata()?.ino() != own_inode,
            };
            if is_wanted {
                let name = printable(&entry.file_name().to_string_lossy());
                drop(enter(&netns, || {
                    self.ends(&own, &name).map(|ends| ends.into_iter().for_each(&mut visit))
                }));
            }
        }
        Ok(())
    }

    /// The links of the thread's namespace that lead to `node`.
    fn ends(&self, node: &File, namespace: &str) -> Result<Vec<End>> {
        let netlink = Netlink::open(NETLINK_ROUTE)?;
        // Listing the links is what gives their other namespaces ids.
        let own = links::list(&netlink)?;
        let Some(node_netns) = id_of(&netlink, node)? else { return Ok(Vec::new()) };
        let mut ends = Vec::new();
        for (index, link) in own.into_iter().filter(|(_, it)| it.parent_netns == Some(node_netns)) {
            let Some((parent, on_node)) = link.parent.and_then(|it| self.links.get_key_value(&it))
            else {
                continue;
            };
            let (key, via, name) = match link.kind {
                Kind::Veth | Kind::PodDevice if (self.peers)(*parent) => {
                    (peer_key(*parent), *parent, on_node.name.clone())
                }
                Kind::Stacked
                    if self.guests
                        && let Some(via) = self.gateway_of(&link, *parent) =>
                {
                    (guest_key(index)?, via, format!("{} in {namespace}", link.name))
                }
                _ => continue,
            };
            ends.push(End {
                site: Site { key, index },
                name,
                via,
                mac_tail: link.mac_tail,
                node_netns,
            });
        }
        Ok(ends)
    }

    /// The node's link through which a guest reaches the node's stack, if it does. Any other sends
    /// straight to the wire, where kube-proxy does not serve it either. A routed ipvlan is served at
    /// its parent: in `l3s` mode, what comes from the wire passes no hook inside the pod.
    fn gateway_of(&self, guest: &Link, parent: u32) -> Option<u32> {
        let is_sibling = |it: &Link| {
            it.kind_name == guest.kind_name
                && it.parent == Some(parent)
                && it.parent_netns.is_none()
        };
        let sibling = self.links.iter().find(|(_, it)| is_sibling(it)).map(|(index, _)| *index);
        sibling.filter(|_| !guest.is_routed_by_parent)
    }
}

/// The key of a link of the thread's namespace. It is the same for every agent until a reboot.
fn guest_key(index: u32) -> Result<u32> {
    let hash = Sha256::new().chain_update(sockets::netns_cookie()?.to_be_bytes());
    let hash = hash.chain_update(index.to_be_bytes()).finalize();
    Ok(Device::inside_key(GUEST | u32::from_be_bytes([hash[0], hash[1], hash[2], hash[3]])))
}
