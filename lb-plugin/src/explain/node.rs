//! One Service as one node sees it, for `why`.

use std::{collections::HashMap, net::SocketAddr};

use anyhow::{Context, Result};
use kube::Client;
use lb_core::{correlator::Reason, force::InForce, model::ObjectName, select::Scope};

use super::{
    Changes, demand::Demands, fetch, report::Explainer, routing::Clients, snapshot::Snapshot, text,
    wanted::Wanted,
};

pub(crate) struct FromNode {
    /// `namespace/name`.
    pub service: String,
    pub text: String,
    pub json: serde_json::Value,
    /// Why its ClusterIP takes no connection there, on any port.
    pub refusal: Option<Reason>,
    backends: HashMap<SocketAddr, String>,
}

impl FromNode {
    /// An address, with its pod and its node where those are known.
    pub(crate) fn backend(&self, address: SocketAddr) -> String {
        self.backends.get(&address).cloned().unwrap_or_else(|| address.to_string())
    }
}

/// Finds the Service that a word means. A name without a namespace is looked for in `namespace`.
pub(crate) async fn resolve(
    client: &Client,
    service: &str,
    namespace: &str,
) -> Result<(Snapshot, ObjectName)> {
    let mut readings = Wanted::readings(None, Some(service))?;
    for wanted in readings.iter_mut().filter(|it| it.cluster_ip.is_none()) {
        wanted.namespace.get_or_insert_with(|| namespace.into());
    }
    let snapshot = fetch::first(client, &readings, namespace).await?;
    let found =
        readings.iter().find_map(|wanted| snapshot.services.values().find(|it| wanted.has(it)));
    let found = found.with_context(|| {
        format!("there is no Service {} in the cluster", readings.pop().unwrap_or_default())
    })?;
    let name = found.name.clone();
    Ok((snapshot, name))
}

pub(crate) async fn from_node(
    client: &Client,
    service: &str,
    namespace: &str,
    node: &str,
) -> Result<FromNode> {
    let (snapshot, name) = resolve(client, service, namespace).await?;
    let found = &snapshot.services[&name];
    let mut places = snapshot.places();
    places.entry(node.into()).or_default();
    let (now, changed) = (Clients::new(&places, &[])?, Clients::new(&places, &[])?);
    let explainer = Explainer {
        snapshot: &snapshot,
        changes: &Changes::default(),
        demands: &Demands::Even,
        now,
        changed,
        node: Some(node),
    };
    let report = explainer.explain(found);
    let refusal = |in_force| match in_force {
        InForce::NoLocalEndpoints => Some(Reason::NoLocalEndpoints),
        InForce::Selected(Scope::NoEndpoints) => Some(Reason::NoEndpoints),
        _ => None,
    };
    let refusals: Option<Vec<_>> =
        report.ports.iter().flat_map(|it| &it.in_force).map(|it| refusal(it.in_force)).collect();
    let backends = report.ports.iter().flat_map(|it| &it.endpoints).filter_map(|it| {
        let pod = it.pod.as_ref().map(|pod| format!("pod {pod} ")).unwrap_or_default();
        Some((it.address, format!("{} ({pod}on node {})", it.address, it.node.as_ref()?)))
    });
    let mut text = Vec::new();
    text::write_one(&report, &mut text)?;
    Ok(FromNode {
        service: report.service.clone(),
        text: String::from_utf8(text)?,
        json: serde_json::to_value(&report)?,
        refusal: refusals.and_then(|it| it.first().copied()),
        backends: backends.collect(),
    })
}
