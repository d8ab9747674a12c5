//! Finds the agents' pods.

use std::{collections::BTreeMap, net::IpAddr};

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::{Container, Pod};
use kube::{Api, Client, api::ListParams};
use lb_core::{
    model::ObjectName,
    traffic_stats::{OBSERVER_PORT, PROXY_PORT},
};

use crate::api;

pub(crate) const LABEL: &str = "app.kubernetes.io/name=zonelb";
const USUAL_NAMESPACE: &str = "kube-system";

#[derive(Clone)]
pub(crate) struct AgentPod {
    pub name: ObjectName,
    pub node: String,
    pub ip: Option<IpAddr>,
    pub container: String,
    /// Where its metrics may be, the likeliest first.
    pub ports: Vec<u16>,
    pub pin_dir: Option<String>,
}

impl AgentPod {
    pub(crate) fn api(&self, client: Client) -> Api<Pod> {
        Api::namespaced(client, &self.name.namespace)
    }

    fn of(pod: Pod) -> Option<Self> {
        let spec = pod.spec?;
        let container =
            spec.containers.iter().find(|it| it.name == "agent").or(spec.containers.first())?;
        let named =
            container.ports.iter().flatten().filter(|it| it.name.as_deref() == Some("metrics"));
        let named = named.filter_map(|it| it.container_port.try_into().ok());
        let given = flag(container, "--metrics-bind-address")
            .and_then(|it| it.rsplit_once(':')?.1.parse().ok());
        let observes = words(container).any(|it| matches!(it, "--observe" | "--observe=true"));
        let usual =
            if observes { [OBSERVER_PORT, PROXY_PORT] } else { [PROXY_PORT, OBSERVER_PORT] };
        let mut ports: Vec<u16> = given.into_iter().chain(named).chain(usual).collect();
        ports.dedup();
        Some(Self {
            name: ObjectName::new(&pod.metadata.namespace?, &pod.metadata.name?),
            ip: pod.status.and_then(|it| it.pod_ip?.parse().ok()),
            container: container.name.clone(),
            ports,
            pin_dir: flag(container, "--pin-dir").map(Into::into),
            node: spec.node_name?,
        })
    }
}

fn words(container: &Container) -> impl Iterator<Item = &str> {
    container.command.iter().chain(&container.args).flatten().map(String::as_str)
}

fn flag<'a>(container: &'a Container, name: &str) -> Option<&'a str> {
    let joined = words(container).filter_map(|it| it.strip_prefix(name)?.strip_prefix('=')).last();
    joined.or_else(|| words(container).skip_while(|it| *it != name).nth(1))
}

/// One for each node that has any, or for this `node`.
pub(crate) async fn find(client: &Client, node: Option<&str>) -> Result<Vec<AgentPod>> {
    let params = ListParams {
        field_selector: node.map(|it| format!("spec.nodeName={it}")),
        ..ListParams::default()
    }
    .labels(LABEL);
    let mut by_node = BTreeMap::new();
    let mut take = |pod: Pod| {
        let is_running =
            pod.status.as_ref().is_some_and(|it| it.phase.as_deref() == Some("Running"));
        let rank = (is_running, pod.metadata.deletion_timestamp.is_none());
        if let Some(pod) = AgentPod::of(pod)
            && by_node.get(&pod.node).is_none_or(|(other, _)| *other < rank)
        {
            by_node.insert(pod.node.clone(), (rank, pod));
        }
    };
    // Anybody can give a pod that label, and only administrators can put one in kube-system.
    let mut list = async |namespace| {
        let mut count = 0;
        let counting = |pod| {
            count += 1;
            take(pod);
        };
        api::list(client, &api::collection("api/v1", namespace, "pods"), params.clone(), counting)
            .await
            .map(|()| count)
    };
    let usual = list(Some(USUAL_NAMESPACE)).await;
    if matches!(usual, Ok(0)) || api::is_forbidden(&usual) { list(None).await } else { usual }
        .map_err(api::failure)
        .context("cannot look for the agents' pods")?;
    let place = node.map_or("the cluster".into(), |it| format!("node {it:?}"));
    ensure!(
        !by_node.is_empty(),
        "{place} has no pod with the label {LABEL} (install zonelb; the chart's value observe=true changes no traffic)"
    );
    Ok(by_node.into_values().map(|(_, pod)| pod).collect())
}
