//! The findings about kube-proxy: what it has left, and what changes when it goes.

use anyhow::Result;
use lb_common::{Algorithm, Protocol, StatusKind, StatusLine};

use super::{Outcome, list, netfilter};
use crate::kernel::{
    datapath::{self, Maps},
    flows, inherited,
    node::{
        firewall::{self, kube_proxy},
        ipvs,
    },
};

fn connections([tcp, udp]: [usize; 2]) -> String {
    let plural = |count| if count == 1 { "" } else { "s" };
    format!("{tcp} TCP connection{} and {udp} UDP flow{}", plural(tcp), plural(udp))
}

fn in_conntrack(maps: &Maps) -> Result<[usize; 2]> {
    let (now, mut counts) = (datapath::now()?, [0; 2]);
    flows::for_each(maps, |flow| {
        counts[usize::from(flow.connection.protocol() == Protocol::UDP)] +=
            usize::from(flow.is_open(now));
        Ok(())
    })?;
    Ok(counts)
}

pub(super) fn leftovers(maps: Option<&Maps>, is_observing: bool) -> Result<Outcome> {
    const WAIT: &str = "cleaning up after IPVS would cut those, so leave its rules until none is \
                        counted here, or until the node is drained";
    let places = kube_proxy::places()?.join(" and ");
    let in_ipvs = ipvs::is_there().then(ipvs::connections).transpose()?;
    let holds = |counts| format!("it has rules in {places}, and holds {}", connections(counts));
    match (maps.filter(|_| is_observing), in_ipvs) {
        (Some(_), _) if places.is_empty() => Outcome::warning(
            "it has no rules here, and zonelb only observes",
            "unless another proxy serves this node, start kube-proxy or leave out --observe",
        ),
        _ if places.is_empty() => Outcome::ok("none of its rules are left"),
        (Some(maps), _) => Outcome::ok(holds(in_ipvs.map_or_else(|| in_conntrack(maps), Ok)?)),
        (None, Some(counts)) if counts[0] != 0 => Outcome::warning(holds(counts), WAIT),
        (None, Some(_)) if let count @ 1.. = ipvs::sockets()? => Outcome::warning(
            format!(
                "it has rules in {places}, and {count} of the node's own sockets have an address of {}",
                ipvs::DEVICE
            ),
            WAIT,
        ),
        _ => Outcome::warning(
            format!("it has rules in {places}"),
            "once it is stopped and zonelb is the proxy, run `kube-proxy --cleanup`",
        ),
    }
}

pub(super) fn node_ports(maps: Option<&Maps>, is_proxy: bool) -> Result<Option<Outcome>> {
    const REMEDY: &str = "give the agent kube-proxy's --proxy-mode and --nodeport-addresses, or its \
                          --config; --nodeport-addresses=all opens every address";
    let served = maps.map_or_else(kube_proxy::node_ports, inherited::read)?;
    let Some(served) = served.filter(|it| it.is_restricted() || !it.on_loopback) else {
        return Ok(None);
    };
    if !is_proxy {
        return Outcome::warning(format!("kube-proxy has them {served}"), REMEDY).map(Some);
    }
    let detail = format!(
        "they are {served}, as under kube-proxy, but no setting says so: a reboot would open the rest"
    );
    if served.is_restricted() {
        Outcome::failed(detail, REMEDY)
    } else {
        Outcome::warning(detail, REMEDY)
    }
    .map(Some)
}

pub(super) fn scheduler(maps: Option<&Maps>) -> Result<Option<Outcome>> {
    let said = maps.map(|it| it.statuses(StatusKind::ALGORITHM)).transpose()?.unwrap_or_default();
    let ours = said.first().map_or(Algorithm::RANDOM.name(), StatusLine::text);
    let mut names = if ipvs::is_there() { ipvs::schedulers()? } else { return Ok(None) };
    names.retain(|it| ipvs::algorithm(it).is_none_or(|it| it.name() != ours));
    if names.is_empty() {
        return Ok(None);
    }
    Outcome::warning(
        format!("IPVS chooses backends with the scheduler {}, and zonelb's algorithm is {ours}", list(names, " and ")),
        "give the agent kube-proxy's --proxy-mode and --ipvs-scheduler, or its --config; only sh, mh and the least-connection schedulers have a counterpart",
    )
    .map(Some)
}

pub(super) fn masquerade() -> Result<Option<Outcome>> {
    let chains: Vec<_> = kube_proxy::masquerading_chains()?.into_iter().collect();
    if chains.is_empty() {
        return Ok(None);
    }
    Outcome::warning(
        format!(
            "rules in {} jump to {}, which goes with kube-proxy",
            lb_plugin::output::list(&chains, 5),
            kube_proxy::MASQUERADE_CHAIN
        ),
        "have their owner masquerade by itself; for the portmap plugin, remove externalSetMarkChain from the CNI's configuration",
    )
    .map(Some)
}

pub(super) fn forward(maps: Option<&Maps>) -> Result<Option<Outcome>> {
    let (packets, mut chains) = (netfilter::packets(maps)?, firewall::forward_chains()?);
    chains.retain_mut(|chain| {
        let with: Vec<_> = packets.iter().map(|it| chain.passage(it)).collect();
        chain.remove(kube_proxy::FORWARD_CHAIN)
            && packets.iter().zip(with).any(|(packet, with)| chain.passage(packet) > with)
    });
    if chains.is_empty() {
        return Ok(None);
    }
    Outcome::warning(
        format!(
            "{} drops by default, and relies on the accept rules in {}, which go with kube-proxy",
            list(chains, " and "),
            kube_proxy::FORWARD_CHAIN
        ),
        netfilter::ACCEPT_PODS,
    )
    .map(Some)
}
