//! What `top` and `report` ask of the objects: whether each zone's traffic could stay there.

use std::{collections::BTreeMap, net::SocketAddr};

use anyhow::Result;
use kube::Client;
use lb_core::{
    demand::Demand,
    model::{Family, ObjectName, Policy, Preference, Slice},
    prices::Provider,
    select::Scope,
    select::SlicesByPort,
    steering::Steering,
};

use super::{
    controller, fetch,
    routing::{Clients, Routing},
    snapshot::{Described, Snapshot},
};

/// Why a zone's new connections cross zones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CrossZoneCause {
    /// They do not.
    Local,
    Capped,
    Drained,
    WithoutEndpoint,
    /// The controller does not write its slices.
    HandWritten,
    Unasked,
    /// It has asked, and the hints are missing or point elsewhere.
    Unhinted,
}

pub(crate) struct Outlook {
    pub zones: BTreeMap<String, CrossZoneCause>,
    /// If each zone kept its traffic, in multiples of the mean.
    pub hottest_load: Option<f64>,
    /// How to spread the ready endpoints for the most even load.
    pub replicas: BTreeMap<String, usize>,
    /// Whether they are spread so.
    pub is_spread: bool,
    pub backends: Vec<SocketAddr>,
}

/// The Services, their slices and the Nodes.
pub(crate) struct Objects(pub(super) Snapshot);

impl Objects {
    pub(crate) async fn read(client: &Client, namespace: Option<&str>) -> Result<Self> {
        fetch::all(client, namespace).await.map(Self)
    }

    #[cfg(test)]
    pub(crate) fn of(objects: impl IntoIterator<Item = serde_json::Value>) -> Self {
        let mut snapshot = Snapshot::default();
        for object in objects {
            let kind =
                super::snapshot::ObjectKind::of(object["kind"].as_str().unwrap(), None, None);
            assert!(snapshot.add(kind.unwrap(), object, "shop").is_ok());
        }
        Self(snapshot)
    }

    pub(crate) fn nodes(&self) -> impl Iterator<Item = &str> {
        self.0.nodes.keys().map(String::as_str)
    }

    /// The Nodes' cloud, if they have one whose prices are known.
    pub(crate) fn provider(&self) -> Option<Provider> {
        self.0.providers.first().copied().filter(|_| self.0.providers.len() == 1)
    }

    /// The zones in which no Node is ready, or `is_silent` holds for all.
    pub(crate) fn dark_zones(&self, is_silent: impl Fn(&str) -> bool) -> Vec<String> {
        self.0
            .zones_without(|name, it| it.is_down || is_silent(name))
            .into_iter()
            .map(Into::into)
            .collect()
    }

    pub(crate) fn same_zone(&self) -> &'static str {
        self.0.same_zone()
    }

    pub(crate) fn leave_to_kube_proxy(&mut self) {
        self.0.leave_to_kube_proxy();
    }

    pub(crate) fn outlooks(
        &self,
        demands: impl Iterator<Item = (ObjectName, Demand)>,
    ) -> BTreeMap<ObjectName, Outlook> {
        let places = self.0.places();
        let Ok(clients) = Clients::new(&places, &[]) else { return BTreeMap::new() };
        let outlook = |(name, demand): (ObjectName, Demand)| {
            let (described, slices) =
                (self.0.services.get(&name)?, self.0.slices(&name).cloned().collect());
            Some((
                name.clone(),
                Outlook::new(described, slices, &clients, &self.0.steering(described), &demand)?,
            ))
        };
        demands.filter_map(outlook).collect()
    }
}

impl Outlook {
    /// The port with the most endpoints stands for all.
    fn new(
        described: &Described,
        mut slices: Vec<Slice>,
        clients: &Clients,
        steering: &Steering,
        demand: &Demand,
    ) -> Option<Self> {
        let mut service = described.model.as_ref().ok()?.clone();
        // What crosses zones under that policy has come to a NodePort or a load balancer's address.
        service.internal_policy = Policy::Cluster;
        let ways = service.ports.iter().flat_map(|port| Family::ALL.map(|family| (port, family)));
        let by_port = SlicesByPort::new(&service.ports, &slices);
        let routings = ways.map(|(port, family)| {
            (
                port,
                family,
                Routing::new(&service, port, family, &by_port, clients, steering, Some(demand)),
            )
        });
        let (port, family, now) = routings.max_by_key(|it| it.2.endpoints.len())?;
        let ready: Vec<_> =
            now.endpoints.iter().map(|it| it.endpoint).filter(|it| it.ready).collect();
        let cause = |zone: &str| {
            let views = || now.views.iter().filter(|it| it.zone == Some(zone));
            if steering.zone_config.drained().contains(zone) {
                CrossZoneCause::Drained
            } else if views().any(|it| it.scope == Scope::Capped) {
                CrossZoneCause::Capped
            } else if !ready.iter().any(|it| it.zone.as_deref() == Some(zone)) {
                CrossZoneCause::WithoutEndpoint
            } else if views().all(|it| it.cross_zone == 0.0) {
                CrossZoneCause::Local
            } else if described.selector.is_empty() {
                CrossZoneCause::HandWritten
            } else if service.preference == Preference::None {
                CrossZoneCause::Unasked
            } else {
                CrossZoneCause::Unhinted
            }
        };
        let zones = now
            .views
            .iter()
            .filter_map(|it| it.zone)
            .map(|zone| (zone.into(), cause(zone)))
            .collect();
        let replicas = demand.replicas(ready.len());
        let in_zone =
            |zone: &str| ready.iter().filter(|it| it.zone.as_deref() == Some(zone)).count();
        let is_spread = demand.is_met_by(ready.len(), in_zone);
        let replicas = replicas.into_iter().map(|(zone, count)| (zone.into(), count)).collect();
        let backends = now.endpoints.iter().map(|it| it.address).collect();
        controller::write_hints(&mut slices, Preference::SameZone, &clients.auto);
        let by_port = SlicesByPort::new(&service.ports, &slices);
        let after = Routing::new(&service, port, family, &by_port, clients, steering, Some(demand));
        Some(Self {
            zones,
            hottest_load: after.prediction.and_then(|it| it.hottest_load),
            replicas,
            is_spread,
            backends,
        })
    }
}
