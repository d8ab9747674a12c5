//! The metrics of each Service: its skipped backends, and the scope in force.

use std::collections::HashMap;

use anyhow::Result;
use lb_common::FrontendKind;
use lb_core::{
    force::{InForce, Words},
    model::Preference,
    select::Scope,
};
use prometheus::Registry;

use crate::{
    kernel::datapath::{
        Maps,
        named::{self, Named},
        outliers::Ejections,
    },
    tasks::metrics::gauges,
};

pub(super) fn read(maps: &Maps, to: &Registry) -> Result<()> {
    read_skips(maps, to)?;
    read_scopes(maps, to)
}

fn read_skips(maps: &Maps, to: &Registry) -> Result<()> {
    let help = "Backends that get no new connections, as they leave SYNs unanswered: from all of this node's clients, or from some";
    let (skipped, skips) = (
        gauges(to, "zonelb_service_skipped_backends", help, &["namespace", "service", "clients"])?,
        Ejections::read(maps)?,
    );
    if skips.is_empty() {
        return Ok(());
    }
    let (mut sets, mut ejected) = (HashMap::new(), HashMap::<_, HashMap<_, bool>>::new());
    maps.frontends.for_each(|key, it| {
        sets.extend([it.cluster, it.local].map(|set| (set.id, (set, *it, key.protocol))));
    })?;
    for (set, frontend, protocol) in sets.into_values() {
        for backend in maps.set(set)? {
            if let Some(first) = skips.of(&frontend, backend.endpoint, protocol).first() {
                *ejected
                    .entry(frontend.service)
                    .or_default()
                    .entry(backend.endpoint.addr)
                    .or_default() |= first.client.is_none();
            }
        }
    }
    for (id, Named { name, .. }) in named::services(maps, |id| ejected.contains_key(&id))? {
        for is_for_all in ejected[&id].values() {
            skipped
                .with_label_values(&[
                    &*name.namespace,
                    &name.name,
                    if *is_for_all { "all" } else { "some" },
                ])
                .inc();
        }
    }
    Ok(())
}

fn read_scopes(maps: &Maps, to: &Registry) -> Result<()> {
    let scopes = gauges(
        to,
        "zonelb_service_scope",
        "1 for each scope that is in force on a port of the Service's ClusterIPs",
        &["namespace", "service", "preference", "scope", "reason"],
    )?;
    let fallbacks = gauges(
        to,
        "zonelb_service_fallback_backends",
        "The ready endpoints of a Service that asks for locality, on a node that uses all of them",
        &["namespace", "service"],
    )?;
    let mut frontends = HashMap::new();
    maps.frontends.for_each(|_, frontend| {
        if frontend.kind == FrontendKind::CLUSTER_IP {
            frontends.insert(frontend.port, *frontend);
        }
    })?;
    maps.ports.for_each(|id, info| {
        let Some(frontend) = frontends.get(id) else { return };
        let in_force = InForce::of(frontend, info);
        let Words { scope, reason, .. } = in_force.words();
        let preference = Preference::from_code(info.preference).map_or("unknown", Preference::name);
        let (namespace, service) = (info.namespace.as_str(), info.service.as_str());
        scopes.with_label_values(&[namespace, service, preference, scope, reason]).set(1);
        let asks = Preference::from_code(info.preference) != Some(Preference::None);
        if asks
            && matches!(
                in_force,
                InForce::Selected(Scope::Everywhere(_)) | InForce::Steered(Scope::Everywhere(_), _)
            )
        {
            let most = fallbacks.with_label_values(&[namespace, service]);
            most.set(most.get().max(frontend.cluster.len.into()));
        }
    })
}
