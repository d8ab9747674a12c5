//! Where the clients are assumed to be, what each of their nodes selects, and the load that follows.

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
};

use anyhow::{Result, ensure};
use lb_common::Locality;
use lb_core::{
    demand::Demand,
    force::InForce,
    model::{Candidate, Family, Policy, Service, ServicePort, Viewpoint},
    overload::real,
    select::{Scope, SlicesByPort, locality, select},
    steering::Steering,
    text::printable,
};
use serde::Serialize;

use super::{controller::Auto, snapshot::Place};
use crate::output::rounded;

/// A node, and its share of all connections.
#[derive(Clone, Copy)]
struct Source<'a> {
    name: &'a str,
    share: f64,
}

/// The nodes, by zone.
pub(super) struct Clients<'a> {
    zones: BTreeMap<Option<&'a str>, Vec<Source<'a>>>,
    pub places: BTreeMap<&'a str, &'a Place>,
    pub auto: Auto<'a>,
}

impl<'a> Clients<'a> {
    /// Nodes without a zone each count as an average node.
    pub(super) fn new(places: &'a BTreeMap<String, Place>, lost: &[String]) -> Result<Self> {
        let known: BTreeSet<_> = places.values().filter_map(|it| it.zone.as_deref()).collect();
        for zone in lost {
            let names = printable(&known.iter().copied().collect::<Vec<_>>().join(", "));
            ensure!(
                known.contains(&**zone),
                "no node is in a zone named {zone:?} (the zones are: {names})"
            );
        }
        let is_kept = |place: &Place| place.zone.as_ref().is_none_or(|zone| !lost.contains(zone));
        let places: BTreeMap<_, _> =
            places.iter().filter(|it| is_kept(it.1)).map(|(name, it)| (&**name, it)).collect();
        let has_workers = places.values().any(|it| !it.is_control_plane);
        let mut zones = BTreeMap::<_, Vec<_>>::new();
        for (name, place) in &places {
            let share = f64::from(!(has_workers && place.is_control_plane));
            zones.entry(place.zone.as_deref()).or_default().push(Source { name, share });
        }
        let workers = |nodes: &Vec<Source>| nodes.iter().map(|it| it.share).sum::<f64>();
        let (all, unplaced) =
            (zones.values().map(workers).sum::<f64>(), zones.get(&None).map_or(0.0, workers));
        let zone_count = real(
            zones.iter().filter(|(zone, nodes)| zone.is_some() && workers(nodes) > 0.0).count(),
        );
        for (zone, nodes) in &mut zones {
            let of_zone =
                if zone.is_some() { (all - unplaced) / zone_count.max(1.0) } else { unplaced };
            let each = of_zone / all / workers(nodes).max(1.0);
            for node in nodes {
                node.share *= each;
            }
        }
        let auto = Auto::new(places.iter().map(|(name, place)| (*name, *place)));
        Ok(Self { zones, places, auto })
    }

    pub(super) fn has(&self, node: &str) -> bool {
        self.places.contains_key(node)
    }

    /// Each node's share of all connections, by zone.
    fn weighed(
        &self,
        demand: Option<&Demand>,
    ) -> Cow<'_, BTreeMap<Option<&'a str>, Vec<Source<'a>>>> {
        let weight =
            |zone: Option<&str>| demand.zip(zone).map_or(0.0, |(demand, zone)| demand.share(zone));
        let (all, mut zones) =
            (self.zones.keys().copied().map(weight).sum::<f64>(), Cow::Borrowed(&self.zones));
        if all > 0.0 {
            for (zone, nodes) in zones.to_mut() {
                let (before, count) =
                    (nodes.iter().map(|it| it.share).sum::<f64>(), real(nodes.len()));
                for node in nodes {
                    node.share = weight(*zone) / all
                        * if before > 0.0 { node.share / before } else { 1.0 / count };
                }
            }
        }
        zones
    }

    /// The zones that have clients.
    pub(super) fn zones(&self) -> impl Iterator<Item = &'a str> {
        self.zones
            .iter()
            .filter(|(_, nodes)| nodes.iter().any(|it| it.share > 0.0))
            .filter_map(|(zone, _)| *zone)
    }
}

/// What some nodes of one zone all do with a port's connections.
pub(super) struct View<'a> {
    pub zone: Option<&'a str>,
    pub nodes: Vec<&'a str>,
    pub in_force: InForce,
    /// Under the Cluster policy, whether or not that is the ClusterIP's.
    pub scope: Scope,
    /// Each with its share, in address order.
    pub backends: Vec<(SocketAddr, f64)>,
    pub cross_zone: f64,
    /// To endpoints of which it is not known whether they are in the zone.
    pub unknown: f64,
    /// Whether a Local policy finds an endpoint on them.
    pub has_local: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub(super) struct Prediction {
    pub cross_zone_share: f64,
    /// Between a client and a backend of which one has no zone.
    pub unknown_share: f64,
    /// Dropped or refused.
    pub lost_share: f64,
    pub hottest_endpoint: Option<SocketAddr>,
    /// In multiples of the mean.
    pub hottest_load: Option<f64>,
}

/// One port in one family, on every node.
pub(super) struct Routing<'a> {
    pub endpoints: Vec<Candidate<'a>>,
    pub views: Vec<View<'a>>,
    /// Of each endpoint that gets any, in multiples of the mean.
    pub loads: BTreeMap<SocketAddr, f64>,
    /// The busiest endpoint's share of all connections.
    pub busiest_share: f64,
    /// None if no node is known.
    pub prediction: Option<Prediction>,
}

impl<'a> Routing<'a> {
    pub(super) fn new(
        service: &Service,
        port: &ServicePort,
        family: Family,
        slices: &SlicesByPort<'a>,
        clients: &Clients<'a>,
        steering: &Steering,
        demand: Option<&Demand>,
    ) -> Self {
        let select = |here| select(port, family, slices, here, steering);
        let anywhere = select(Viewpoint { name: "", zone: None });
        let endpoints = anywhere.all.iter().map(|it| it.endpoint);
        let named: BTreeSet<&str> =
            endpoints.flat_map(|it| it.node.iter().chain(&it.for_nodes)).map(|it| &**it).collect();
        let is_local = service.internal_policy == Policy::Local;

        let (mut views, mut loads, mut total) =
            (Vec::<View>::new(), BTreeMap::new(), Prediction::default());
        for (&zone, nodes) in &*clients.weighed(demand) {
            let first_of_zone = views.len();
            // Nodes that no endpoint names all choose alike.
            let (singles, rest): (Vec<Source>, Vec<_>) =
                nodes.iter().partition(|it| named.contains(it.name));
            for group in singles.chunks(1).chain(rest.chunks(rest.len().max(1))) {
                let (here, weight) = (
                    Viewpoint { name: group[0].name, zone },
                    group.iter().map(|it| it.share).sum::<f64>(),
                );
                let selection = select(here);
                let set = if is_local { &selection.local } else { &selection.cluster };
                let share =
                    |place| if is_local { 1.0 / real(set.len()) } else { selection.share(place) };
                let share_of = |wanted| {
                    let places = (0..set.len())
                        .filter(|place| locality(set[*place].endpoint, here) == wanted);
                    places.map(share).sum::<f64>()
                };
                let view = View {
                    zone,
                    nodes: group.iter().map(|it| it.name).collect(),
                    in_force: InForce::new(Some(selection.scope), is_local.then_some(set.len()))
                        .on(selection.course),
                    scope: selection.scope,
                    backends: set
                        .iter()
                        .enumerate()
                        .map(|(place, it)| (it.address, share(place)))
                        .collect(),
                    cross_zone: share_of(Locality::CROSS_ZONE),
                    unknown: share_of(Locality::UNKNOWN),
                    has_local: !selection.local.is_empty(),
                };
                total.cross_zone_share += weight * view.cross_zone;
                total.unknown_share += weight * view.unknown;
                total.lost_share += weight * f64::from(set.is_empty());
                for (address, share) in &view.backends {
                    *loads.entry(*address).or_insert(0.0) += weight * share;
                }
                let is_external_local = service.external_policy == Policy::Local;
                let is_alike = |it: &&mut View| {
                    (it.in_force, &it.backends) == (view.in_force, &view.backends)
                        && (it.has_local == view.has_local || !is_external_local)
                };
                match views[first_of_zone..].iter_mut().find(is_alike) {
                    Some(alike) => alike.nodes.extend(view.nodes),
                    None => views.push(view),
                }
            }
        }
        for view in &mut views {
            view.nodes.sort_unstable();
        }

        let busiest_share = loads.values().copied().fold(0.0, f64::max);
        // With no zone, a node takes all that the Cluster policy can use.
        let mean = (1.0 - total.lost_share) / real(anywhere.cluster.len().max(1));
        for load in loads.values_mut().filter(|load| **load > 0.0) {
            *load = rounded(*load / mean);
        }
        let hottest =
            loads.iter().rev().max_by(|a, b| a.1.total_cmp(b.1)).filter(|(_, load)| **load > 0.0);
        let prediction = (!views.is_empty()).then(|| Prediction {
            cross_zone_share: rounded(total.cross_zone_share),
            unknown_share: rounded(total.unknown_share),
            lost_share: rounded(total.lost_share),
            hottest_endpoint: hottest.map(|it| *it.0),
            hottest_load: hottest.map(|it| *it.1),
        });
        Self { endpoints: anywhere.all, views, loads, busiest_share, prediction }
    }
}
