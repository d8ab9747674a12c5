//! Divides the nodes' traffic by client, destination and zones, with a row for what has no client.

use std::{
    collections::{BTreeMap, HashMap},
    net::IpAddr,
};

use lb_core::{
    model::ObjectName,
    peers::Side,
    traffic_stats::{Client, Key, Nearness, OtherKey},
    workload::Workload,
};

use super::{volume::Volume, workloads::Workloads};
use crate::fleet::{NodeRates, Rate};

/// What a stream's connections go to.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Destination {
    Service {
        name: ObjectName,
        is_headless: bool,
    },
    /// `side` is that of the end which is on another host.
    Other {
        title: String,
        side: Side,
        is_inbound: bool,
    },
}

impl Destination {
    pub(super) const fn service(&self) -> Option<&ObjectName> {
        if let Self::Service { name, .. } = self { Some(name) } else { None }
    }

    pub(super) const fn is_headless(&self) -> bool {
        matches!(self, Self::Service { is_headless: true, .. })
    }

    pub(super) fn title(&self) -> String {
        match self {
            Self::Service { name, .. } => name.to_string(),
            Self::Other { title, .. } => title.clone(),
        }
    }
}

/// Who has opened a stream's connections.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Opener {
    pub name: String,
    /// Or what stands in its place.
    pub namespace: String,
    pub is_job: bool,
}

/// Traffic that has all of these in common.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Stream {
    pub destination: Destination,
    /// Whether the client addressed the backend itself.
    pub is_direct: bool,
    /// Whether new connections would go to another zone.
    pub is_outdated: bool,
    /// Whether another proxy serves the client's node.
    pub is_observed: bool,
    pub client: Opener,
    pub from: Option<String>,
    pub to: Option<String>,
    pub nearness: Nearness,
}

impl Stream {
    pub(super) fn volume(&self, rate: Rate) -> Volume {
        let sent_to_internet = match self.destination {
            Destination::Other { side: Side::Internet, is_inbound: false, .. } => {
                rate.request_bytes
            }
            Destination::Other { side: Side::Internet, .. } => rate.bytes - rate.request_bytes,
            _ if self.nearness == Nearness::Internet => rate.request_bytes,
            _ => 0.0,
        };
        Volume { sent_to_internet, ..Volume::new(self.nearness, rate.bytes.round()) }
    }

    /// How many of the nodes' uplinks each of its bytes passes.
    pub(super) const fn uplinks(&self) -> f64 {
        match (&self.destination, self.nearness) {
            (_, Nearness::SameNode) => 0.0,
            (Destination::Other { side: Side::Outside | Side::Internet, .. }, _)
            | (_, Nearness::Internet) => 1.0,
            _ => 2.0,
        }
    }
}

/// What is left of each row of `whole`, beyond the `parts` that `parent` assigns to it.
fn rest(
    whole: &HashMap<Key, Rate>,
    parts: &[(Key, Rate)],
    parent: fn(&Key) -> Key,
) -> Vec<(Key, Rate)> {
    let mut left = whole.clone();
    for (key, part) in parts {
        if let Some(left) = left.get_mut(&parent(key)) {
            *left = left.beyond(*part);
        }
    }
    left.into_iter().filter(|(_, left)| left.bytes >= 0.5 || left.connections >= 1e-3).collect()
}

fn of_services(node: &NodeRates) -> Vec<(Key, Rate)> {
    let mut rows: Vec<_> = node.clients.clone().into_iter().collect();
    rows.extend(rest(&node.zones, &rows, Key::of_zone));
    rows.extend(rest(&node.services, &rows, Key::of_service));
    rows
}

/// Only an agent knows who had an address at the time. Where it may not, the pods of today must do.
fn workload<'a>(
    node: &'a NodeRates,
    client: Client,
    tenancy: Option<u32>,
    today: &'a Workloads,
) -> Option<&'a Workload> {
    let told = tenancy.and_then(|it| node.workloads.get(&it));
    match client {
        Client::Pod(address) if !node.knows_pods => {
            told.or(today.get(address).map(|it| &it.workload))
        }
        _ => told,
    }
}

fn opener(node: &NodeRates, client: Client, tenancy: Option<u32>, today: &Workloads) -> Opener {
    if let Some(workload) = workload(node, client, tenancy, today) {
        let Workload { namespace, is_job, .. } = workload;
        return Opener {
            name: workload.to_string(),
            namespace: namespace.clone(),
            is_job: *is_job,
        };
    }
    let name = match (client, &node.node) {
        (Client::Node, Some(node)) => format!("{node} {client}"),
        _ => client.to_string(),
    };
    Opener { name, namespace: client.namespace().into(), is_job: false }
}

fn of_service(node: &NodeRates, key: &Key, today: &Workloads) -> Stream {
    let (from, to) = (node.zone.as_deref(), key.zone_from(node.zone.as_deref()));
    let nearness = match node.regions.nearness(from, to) {
        far @ (Nearness::CrossRegion | Nearness::Internet) => far,
        _ => key.locality,
    };
    Stream {
        destination: Destination::Service {
            name: ObjectName::new(&key.namespace, &key.service),
            is_headless: key.headless,
        },
        is_direct: key.direct || key.headless,
        is_outdated: node.outdated.contains(&key.of_zone()),
        is_observed: node.is_observing,
        client: opener(node, key.client.unwrap_or(Client::Rest), key.tenancy, today),
        from: from.map(Into::into),
        to: to.map(Into::into),
        nearness,
    }
}

fn of_other(node: &NodeRates, key: &OtherKey, today: &Workloads) -> Stream {
    let (own, far) = (node.zone.as_deref(), key.peer.zone_from(node.zone.as_deref(), key.inbound));
    let (client, from, to) = if key.inbound {
        let namespace = Client::Outside.namespace().into();
        (Opener { name: key.opener().into(), namespace, is_job: false }, far, own)
    } else {
        (opener(node, key.client, key.tenancy, today), own, far)
    };
    Stream {
        destination: Destination::Other {
            title: key.title().into(),
            side: key.peer.side,
            is_inbound: key.inbound,
        },
        is_direct: true,
        is_outdated: false,
        is_observed: node.is_observing,
        client,
        from: from.map(Into::into),
        to: to.map(Into::into),
        nearness: node.regions.nearness(from, to),
    }
}

/// Those that are wanted, by what they are and by the client's address.
pub(super) fn streams(
    nodes: &[NodeRates],
    today: &Workloads,
    is_wanted: impl Fn(&Stream, Option<IpAddr>) -> bool,
) -> BTreeMap<Stream, Rate> {
    let mut all = BTreeMap::<_, Rate>::new();
    for node in nodes {
        let services = of_services(node)
            .into_iter()
            .map(|(key, rate)| (of_service(node, &key, today), key.client, rate));
        let others = node.others.iter().map(|(key, rate)| {
            (of_other(node, key, today), Some(key.client).filter(|_| !key.inbound), *rate)
        });
        for (stream, client, rate) in services.chain(others) {
            let address =
                if let Some(Client::Pod(address)) = client { Some(address) } else { None };
            if rate != Rate::default() && is_wanted(&stream, address) {
                *all.entry(stream).or_default() += rate;
            }
        }
    }
    all
}
