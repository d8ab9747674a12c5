//! The findings about the node's devices, and about what other owners have put into its kernel.

use std::{collections::BTreeSet, path::Path};

use anyhow::Result;
use lb_common::{DeviceFlags, Settings};

use super::{Outcome, list};
use crate::kernel::{
    datapath::{
        Maps, SOCKET_HOOKS, cgroup,
        pins::{Hook, Pin, Pins},
        preflight,
        site::{self, Company, Filters, Site},
    },
    node::{
        conntrack, devices,
        firewall::{self, Bypassed, kube_proxy},
        links,
        pods::{self, Search},
        sockets,
        unsupported::{self, Cause, UnsupportedDevice},
    },
};

fn remedies(unsupported: &[UnsupportedDevice]) -> String {
    list(unsupported.iter().map(|it| it.cause.remedy()).collect::<BTreeSet<_>>(), "; ")
}

/// What only root may ask for is no failure of the node.
fn as_root(look: impl FnOnce() -> Result<Outcome>) -> Result<Outcome> {
    match preflight::check_capabilities() {
        Ok(()) => look(),
        Err(_) => Outcome::warning("not looked at", "run this as root"),
    }
}

/// How it is with the hooks, as the kernel has them and not as the agent believes.
#[derive(Default)]
struct LinkCache {
    hooked: usize,
    missing: Vec<String>,
    unsupported: Vec<UnsupportedDevice>,
}

impl LinkCache {
    fn of_devices(pins: &Pins, netns_dir: &Path, settings: &Settings) -> Result<Self> {
        let (network, has_tcx, mut link_cache) = (links::scan()?, site::has_tcx(), Self::default());
        let wanted = devices::devices(
            &network,
            &devices::PodNetwork::default(),
            &settings.primary_addresses().collect::<Vec<_>>(),
        );
        let mut bare = BTreeSet::new();
        for (index, (device, _)) in &wanted {
            let link = &network.links[index];
            let hook_state =
                match Site::on_node(*index).hook_state(pins, &link.filters, has_tcx, |_| false) {
                    Err(error) if links::has_gone(*index, &error) => continue,
                    hook_state => hook_state?,
                };
            let is_pod = device.flags.contains(DeviceFlags::POD) && link.parent_netns.is_some();
            if !hook_state.is_hooked() {
                bare.insert(*index);
                continue;
            }
            link_cache.hooked += 1;
            link_cache.unsupported.extend(
                hook_state.is_behind.then(|| UnsupportedDevice::new(&link.name, Cause::Behind)),
            );
            let is_filtered = is_pod && hook_state.company == Company::Stateful;
            link_cache.unsupported.extend(
                is_filtered.then(|| UnsupportedDevice::new(&link.name, Cause::PodUnreachable)),
            );
        }
        let (mut unseen, peers) = (bare.clone(), |index| bare.contains(&index));
        Search { dir: netns_dir, links: &network.links, peers: &peers, guests: true }.run(
            |end| {
                if !pods::is_guest(end.site.key) {
                    unseen.remove(&end.via);
                }
                let hook_state = Filters::read(end.site.index)
                    .and_then(|it| end.site.hook_state(pins, &it, has_tcx, |_| false));
                match hook_state {
                    Ok(it) if it.is_hooked() => {
                        link_cache.hooked += 1;
                        link_cache.unsupported.extend(
                            it.is_behind.then(|| UnsupportedDevice::new(&end.name, Cause::Behind)),
                        );
                    }
                    _ => link_cache.missing.push(end.name),
                }
            },
        )?;
        // The agent may reach namespaces that this process cannot.
        for index in unseen {
            let pin = |hook| Pin::Device(hook, pods::peer_key(index));
            if pins.is_live(pin(Hook::Ingress))? || pins.path(pin(Hook::Filters)).exists() {
                link_cache.hooked += 1;
            } else {
                link_cache.missing.push(network.links[&index].name.clone());
            }
        }
        Ok(link_cache)
    }
}

pub(super) fn hooks(pin_dir: &Path, netns_dir: &Path, settings: &Settings) -> Result<Outcome> {
    if settings.netns_cookie != sockets::netns_cookie()? {
        return Outcome::warning(
            "this is not the agent's network namespace, so its devices cannot be seen",
            "run this on the node or in the agent's pod",
        );
    }
    let pins = Pins::under(pin_dir);
    let LinkCache { hooked, mut missing, unsupported } =
        LinkCache::of_devices(&pins, netns_dir, settings)?;
    let mut live = BTreeSet::new();
    for pin in pins.list()? {
        if let Pin::Socket(name, _) = pin
            && pins.is_live(pin)?
        {
            live.insert(name);
        }
    }
    // The first only cleans up, and an earlier release does without it.
    if !SOCKET_HOOKS[1..].iter().all(|name| live.contains(name)) {
        missing.push("the node's sockets".into());
    }
    if !missing.is_empty() {
        let missing = format!("missing on {}", missing.join(", "));
        return Outcome::failed(
            list(
                [missing].into_iter().chain(unsupported.iter().map(UnsupportedDevice::to_string)),
                "; ",
            ),
            "start or restart lb-agent; its log says why a device refuses them",
        );
    }
    match &unsupported[..] {
        [] => Outcome::ok(format!("on {hooked} devices and the node's sockets")),
        _ if unsupported.iter().any(|it| it.cause == Cause::Behind) => {
            Outcome::failed(list(&unsupported, "; "), &remedies(&unsupported))
        }
        _ => Outcome::warning(list(&unsupported, "; "), &remedies(&unsupported)),
    }
}

pub(super) fn devices() -> Result<Outcome> {
    as_root(|| {
        let unsupported: Vec<_> =
            unsupported::of_links(&links::scan()?.links).chain(unsupported::of_ipsec()?).collect();
        if unsupported.is_empty() {
            return Outcome::ok("all are of kinds that are served");
        }
        Outcome::warning(list(&unsupported, "; "), &remedies(&unsupported))
    })
}

pub(super) fn firewall(is_observing: bool) -> Result<Outcome> {
    as_root(|| {
        let chains = [firewall::bypassed_in_nftables()?, firewall::bypassed_in_legacy()?].concat();
        if chains.is_empty() {
            return Outcome::ok("no rule ahead of NAT drops by destination");
        }
        Outcome::warning(
            format!(
                "{}{} {}",
                if is_observing { "once zonelb is the proxy, " } else { "" },
                list(&chains, " and "),
                Bypassed::MEANING
            ),
            Bypassed::REMEDY,
        )
    })
}

pub(super) fn socket_hooks(cgroup: &Path) -> Result<Outcome> {
    as_root(|| match &cgroup::foreign_hooks(cgroup)?[..] {
        [] => Outcome::ok("no other owner has cgroup socket hooks"),
        hooks => Outcome::warning(
            cgroup::warning(hooks),
            "if they are leftovers, remove them with their owner's clean-up command or reboot the node",
        ),
    })
}

pub(super) fn kube_proxy(maps: Option<&Maps>, is_observing: bool) -> Result<Outcome> {
    as_root(|| {
        let places = kube_proxy::places()?.join(" and ");
        if places.is_empty() && is_observing {
            return Outcome::warning(
                "it has no rules here, and zonelb only observes",
                "unless another proxy serves this node, start kube-proxy or leave out --observe",
            );
        } else if places.is_empty() {
            return Outcome::ok("none of its rules are left");
        }
        let [tcp, udp] = conntrack::count_inherited(maps)?;
        let plural = |count| if count == 1 { "" } else { "s" };
        let detail = format!(
            "it has rules in {places}, and holds {tcp} TCP connection{} and {udp} UDP flow{}",
            plural(tcp),
            plural(udp)
        );
        match tcp + udp {
            _ if is_observing => Outcome::ok(detail),
            0 => Outcome::warning(detail, "once it is stopped, run `kube-proxy --cleanup`"),
            _ => Outcome::warning(
                detail,
                "once it is stopped and those have ended, run `kube-proxy --cleanup`",
            ),
        }
    })
}
