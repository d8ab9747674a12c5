//! The pod that has each address today.

use std::{collections::HashMap, net::IpAddr};

use anyhow::Result;
use kube::Client;
use lb_core::workload::Pod;

use crate::api;

#[derive(Default)]
pub(super) struct Workloads(HashMap<IpAddr, Pod>);

impl Workloads {
    pub(super) fn get(&self, address: IpAddr) -> Option<&Pod> {
        self.0.get(&address)
    }

    pub(super) fn pods(&self) -> impl Iterator<Item = &Pod> {
        self.0.values()
    }

    pub(super) fn add(&mut self, mut pod: Pod) {
        pod.labels.clear();
        self.0.extend(std::mem::take(&mut pod.addresses).into_iter().map(|it| (it, pod.clone())));
    }

    /// A pod that has gone keeps its name until another has its address.
    pub(super) async fn refresh(&mut self, client: &Client, namespace: Option<&str>) -> Result<()> {
        let all = api::running_pods(client, None, |pod| self.add(pod)).await;
        if api::is_forbidden(&all) && namespace.is_some() {
            return api::running_pods(client, namespace, |pod| self.add(pod))
                .await
                .map_err(api::failure);
        }
        all.map_err(api::failure)
    }
}
