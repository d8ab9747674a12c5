//! What other defaults would do to each Service.

use lb_core::{
    defaults::Defaults,
    demand::Demand,
    model::{Family, ObjectName, Policy, Service},
    select::SlicesByPort,
};

use super::{
    Objects,
    routing::{Clients, Prediction, Routing},
    snapshot::Snapshot,
};

/// Each figure before, and after.
pub(crate) struct Shift {
    pub service: ObjectName,
    /// The share of its connections.
    pub cross_zone: [f64; 2],
    /// In multiples of the mean.
    pub hottest: [f64; 2],
}

/// The port with the most endpoints stands for all.
fn predict(
    snapshot: &Snapshot,
    demand: &impl Fn(&ObjectName) -> Option<Demand>,
) -> Vec<(ObjectName, Prediction)> {
    let places = snapshot.places();
    let Ok(clients) = Clients::new(&places, &[]) else { return Vec::new() };
    let each = snapshot.services.values().filter_map(|described| {
        let service: &Service =
            described.model.as_ref().ok().filter(|it| it.internal_policy == Policy::Cluster)?;
        let (steering, measured) = (snapshot.steering(described), demand(&described.name));
        let slices = SlicesByPort::new(&service.ports, snapshot.slices(&described.name));
        let ways = service.ports.iter().flat_map(|port| Family::ALL.map(|family| (port, family)));
        let (port, family) = ways.max_by_key(|(port, family)| slices.count(port, *family))?;
        let demand = measured.as_ref().or(steering.demand);
        Some((
            described.name.clone(),
            Routing::new(service, port, family, &slices, &clients, &steering, demand).prediction?,
        ))
    });
    each.collect()
}

impl Objects {
    /// The Services whose connections would go elsewhere. If zonelb `is_observing`, kube-proxy routes them now.
    pub(crate) fn shifts(
        &mut self,
        after: &Defaults,
        is_observing: bool,
        demand: impl Fn(&ObjectName) -> Option<Demand>,
    ) -> Vec<Shift> {
        let held = std::mem::replace(&mut self.0.defaults, after.clone());
        let after = predict(&self.0, &demand);
        self.0.defaults = held;
        if is_observing {
            self.leave_to_kube_proxy();
        }
        let pairs = predict(&self.0, &demand)
            .into_iter()
            .zip(after)
            .filter(|(before, after)| before != after);
        let shift = |((service, before), (_, after)): (
            (ObjectName, Prediction),
            (ObjectName, Prediction),
        )| Shift {
            service,
            cross_zone: [before.cross_zone_share, after.cross_zone_share],
            hottest: [before, after].map(|it| it.hottest_load.unwrap_or(0.0)),
        };
        pairs.map(shift).collect()
    }
}
