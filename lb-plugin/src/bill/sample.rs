//! One measurement, in rows. The field names are the JSON that scripts rely on.

use std::{collections::BTreeMap, net::IpAddr};

use lb_core::{model::ObjectName, peers::Side, traffic_stats::Nearness};
use serde::Serialize;

use super::{
    Names,
    advice::{Adviser, Change},
    client::ClientFilter,
    price::{Price, Prices},
    streams::{Destination, Stream, streams},
    timeline::Bar,
    volume::Volume,
};
use crate::{
    explain::Objects,
    fleet::{Measurement, NodeRates, Rate, Silent},
    output::{rate, rounded},
};

/// Which traffic a sample is of.
#[derive(Clone, Copy, Default)]
pub(super) struct Scope<'a> {
    pub namespace: Option<&'a str>,
    pub client: Option<&'a ClientFilter>,
}

impl Scope<'_> {
    /// What is no Service's is in its client's namespace.
    pub(super) fn streams(self, nodes: &[NodeRates], names: &Names) -> BTreeMap<Stream, Rate> {
        streams(nodes, &names.workloads, |stream: &Stream, address: Option<IpAddr>| {
            let namespace =
                stream.destination.service().map_or(&*stream.client.namespace, |it| &it.namespace);
            self.namespace.is_none_or(|it| it == namespace)
                && self.client.is_none_or(|it| it.has(&stream.client.name, address))
        })
    }
}

/// The traffic to one destination, or from one namespace.
#[derive(Default, Serialize)]
pub(super) struct ServiceRow {
    pub service: String,
    pub bytes_per_second: Volume,
    pub connections_per_second: f64,
    pub cross_zone_share: f64,
    pub monthly_cost: Option<f64>,
    pub headless: bool,
    /// The part of the cross-zone rate that goes to a zone which new connections no longer get.
    pub outdated_bytes_per_second: f64,
}

impl ServiceRow {
    fn add(&mut self, stream: &Stream, rate: Rate) {
        self.bytes_per_second += stream.volume(rate);
        self.connections_per_second += rate.connections;
        self.outdated_bytes_per_second += if stream.is_outdated { rate.bytes.round() } else { 0.0 };
    }

    fn finish(self, service: String, price: Option<&Price>) -> Self {
        let bytes = self.bytes_per_second;
        Self {
            service,
            connections_per_second: rounded(self.connections_per_second),
            cross_zone_share: rounded(bytes.cross_zone / bytes.total().max(1.0)),
            monthly_cost: price.map(|price| price.monthly_cost(bytes)),
            ..self
        }
    }

    fn sorted(rows: BTreeMap<String, Self>, price: Option<&Price>) -> Vec<Self> {
        let mut rows: Vec<_> =
            rows.into_iter().map(|(name, row)| row.finish(name, price)).collect();
        rows.sort_by(|a, b| a.bytes_per_second.order(b.bytes_per_second));
        rows
    }
}

/// The traffic from one zone to one zone.
#[derive(Serialize)]
pub(super) struct ZoneRow {
    pub client_zone: Option<String>,
    pub backend_zone: Option<String>,
    /// Never the same node, which counts as the same zone.
    pub locality: Nearness,
    pub bytes_per_second: f64,
    pub connections_per_second: f64,
    /// None too if nobody knows whether it crosses zones.
    pub monthly_cost: Option<f64>,
}

impl ZoneRow {
    /// Of streams that have their zones in common.
    fn new(stream: &Stream, (volume, connections): (Volume, f64), price: Option<&Price>) -> Self {
        Self {
            client_zone: stream.from.clone(),
            backend_zone: stream.to.clone(),
            locality: stream.nearness,
            bytes_per_second: volume.total(),
            connections_per_second: rounded(connections),
            monthly_cost: price
                .filter(|_| stream.nearness != Nearness::Unknown)
                .map(|price| price.monthly_cost(volume)),
        }
    }

    /// What leaves its zone comes first, and then what may.
    fn order(&self, other: &Self) -> std::cmp::Ordering {
        let rank =
            |it: &Self| (it.locality == Nearness::SameZone, it.locality == Nearness::Unknown);
        rank(self).cmp(&rank(other)).then(other.bytes_per_second.total_cmp(&self.bytes_per_second))
    }
}

#[derive(Serialize)]
pub(super) struct ClientRow {
    pub client: String,
    pub service: String,
    pub headless: bool,
    /// Whether the client addressed the backend itself.
    pub direct: bool,
    /// Whether it is a Job, and so may not run all month.
    pub job: bool,
    #[serde(flatten)]
    pub traffic: ZoneRow,
    pub advice: Option<Change>,
    /// What can be said of traffic that is no Service's.
    #[serde(skip)]
    pub remark: &'static str,
}

const fn remark(stream: &Stream) -> &'static str {
    let Destination::Other { side, is_inbound, .. } = stream.destination else { return "" };
    match (stream.nearness, side) {
        (Nearness::Unknown, Side::Cluster) => {
            "a zone is not known; run zone discover for nodes and pods, or zone set --range for other hosts"
        }
        (Nearness::Unknown, _) => "a zone is not known; run zone set --range",
        (Nearness::Internet, _) => "",
        (_, Side::Internet) => "its NAT gateway is in another zone",
        _ if is_inbound => "",
        _ => "clients choose the address; no proxy can help",
    }
}

/// Sums the streams that have the same `key`, and keeps one of them with each sum.
fn merged<K: Ord>(
    streams: &BTreeMap<Stream, Rate>,
    key: impl Fn(&Stream) -> K,
) -> Vec<(Stream, (Volume, f64))> {
    let mut all = BTreeMap::new();
    for (stream, rate) in streams {
        let nearness = if stream.nearness == Nearness::SameNode {
            Nearness::SameZone
        } else {
            stream.nearness
        };
        let shown = Stream { nearness, ..stream.clone() };
        let (_, (volume, connections)) =
            all.entry(key(&shown)).or_insert((shown, (Volume::default(), 0.0)));
        *volume += stream.volume(*rate);
        *connections += rate.connections;
    }
    all.into_values().collect()
}

/// What the uplinks have carried beyond all streams. It takes every node to tell, as the traffic
/// between two is counted on one.
fn unattributed(
    measurement: &Measurement,
    streams: &BTreeMap<Stream, Rate>,
    names: &Names,
) -> Option<f64> {
    let nodes = &measurement.nodes;
    let answered: std::collections::HashSet<_> =
        nodes.iter().filter_map(|it| it.node.as_deref()).collect();
    let is_whole = names.objects.as_ref()?.nodes().all(|it| answered.contains(it))
        && measurement.interrupted.is_empty();
    let carried =
        nodes.iter().map(|it| it.uplink_bytes).sum::<Option<f64>>().filter(|_| is_whole)?;
    let attributed: f64 = streams.iter().map(|(stream, rate)| stream.uplinks() * rate.bytes).sum();
    Some(((carried - attributed) / 2.0).max(0.0).round())
}

#[derive(Serialize)]
pub(super) struct Sample {
    pub seconds: f64,
    pub services: Vec<ServiceRow>,
    pub total: ServiceRow,
    /// None unless the sample is of the whole cluster.
    pub unattributed_bytes_per_second: Option<f64>,
    /// Whether any agent's traffic is missing.
    pub partial: bool,
    /// How many have answered.
    pub agents: usize,
    /// How many of those only count, and leave Services to another proxy.
    pub observing: usize,
    pub unanswered: Vec<Silent>,
    /// The agents whose rates are those of a part of the time.
    pub interrupted: Vec<Silent>,
    pub changes: Vec<Change>,
    /// The zones from which nothing is heard. While there is one, no change moves replicas.
    pub dark_zones: Vec<String>,
    pub price: Option<Price>,
    /// Whether the Services could be read.
    #[serde(skip)]
    pub has_advice: bool,
    #[serde(skip)]
    pub clients: Vec<ClientRow>,
    #[serde(skip)]
    pub zones: Vec<ZoneRow>,
    /// By the clients' namespaces.
    #[serde(skip)]
    pub namespaces: Vec<ServiceRow>,
    #[serde(skip)]
    pub timeline: Vec<Bar>,
    #[serde(skip)]
    pub client: Option<String>,
    #[serde(skip)]
    pub namespace: Option<String>,
}

impl Sample {
    pub(super) fn new(
        measurement: Measurement,
        names: &Names,
        scope: Scope<'_>,
        prices: &Prices,
    ) -> Self {
        let price = prices.choose(names.objects.as_ref().and_then(Objects::provider));
        // A change bears on all of a Service's clients.
        let (adviser, streams) =
            (Adviser::new(&measurement, names), scope.streams(&measurement.nodes, names));
        let [mut services, mut namespaces] = [const { BTreeMap::<_, ServiceRow>::new() }; 2];
        let idle = measurement
            .nodes
            .iter()
            .flat_map(|it| it.services.keys())
            .filter(|_| scope.client.is_none());
        for key in idle.filter(|key| scope.namespace.is_none_or(|it| it == key.namespace)) {
            services
                .entry(ObjectName::new(&key.namespace, &key.service).to_string())
                .or_default()
                .headless = key.headless;
        }
        let mut total = ServiceRow::default();
        for (stream, rate) in &streams {
            let service = services.entry(stream.destination.title()).or_default();
            service.headless = stream.destination.is_headless();
            for row in [
                service,
                namespaces.entry(stream.client.namespace.clone()).or_default(),
                &mut total,
            ] {
                row.add(stream, *rate);
            }
        }

        let zones =
            merged(&streams, |it| (it.from.clone(), it.to.clone(), it.nearness)).into_iter();
        let mut zones: Vec<_> =
            zones.map(|(stream, sums)| ZoneRow::new(&stream, sums, price.as_ref())).collect();
        zones.sort_by(ZoneRow::order);
        let client = |(stream, sums): (Stream, (Volume, f64))| ClientRow {
            service: stream.destination.title(),
            headless: stream.destination.is_headless(),
            direct: stream.is_direct,
            job: stream.client.is_job,
            traffic: ZoneRow::new(&stream, sums, price.as_ref()),
            advice: adviser.advise(&stream, sums.0),
            remark: remark(&stream),
            client: stream.client.name,
        };
        let mut clients: Vec<_> = merged(&streams, Stream::clone).into_iter().map(client).collect();
        clients.sort_by(|a, b| a.traffic.order(&b.traffic));
        let is_whole = scope.namespace.is_none() && scope.client.is_none();
        Self {
            seconds: rounded(measurement.seconds()),
            services: ServiceRow::sorted(services, price.as_ref()),
            total: total.finish("total".into(), price.as_ref()),
            unattributed_bytes_per_second: unattributed(&measurement, &streams, names)
                .filter(|_| is_whole),
            partial: !measurement.silent.is_empty(),
            agents: measurement.nodes.len(),
            observing: measurement.nodes.iter().filter(|it| it.is_observing).count(),
            unanswered: measurement.silent,
            interrupted: measurement.interrupted,
            has_advice: names.objects.is_some(),
            client: scope.client.map(ToString::to_string),
            changes: adviser.changes(&streams),
            dark_zones: adviser.dark_zones,
            clients,
            zones,
            namespaces: ServiceRow::sorted(namespaces, price.as_ref()),
            timeline: Vec::new(),
            price,
            namespace: scope.namespace.map(Into::into),
        }
    }

    /// A month of such a rate in money, unless that is free.
    fn cost_of(&self, saved: Volume) -> Option<(f64, &Price)> {
        let price = self.price.as_ref()?;
        let is_priced = |class| price.monthly_cost(Volume::new(class, 1e9)) > 0.0;
        let has_price = is_priced(Nearness::CrossZone)
            || saved.cross_region > 0.0 && is_priced(Nearness::CrossRegion);
        has_price.then(|| (price.monthly_cost(saved), price))
    }

    /// What a month of such a rate costs, or if it has no price the rate itself.
    pub(super) fn worth(&self, saved: Volume) -> String {
        self.cost_of(saved).map_or_else(|| rate(saved.total()), |(cost, _)| format!("{cost:.2}"))
    }

    /// [`Self::worth`], with its unit.
    pub(super) fn saving(&self, saved: Volume) -> String {
        self.cost_of(saved).map_or_else(
            || rate(saved.total()),
            |(cost, price)| format!("{} a month", price.money(cost)),
        )
    }
}
