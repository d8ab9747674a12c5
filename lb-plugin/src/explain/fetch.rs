//! Reads the objects from an API server.

use anyhow::{Context, Result};
use kube::{Client, api::ListParams};
use lb_core::zone_config;
use lb_kube::SERVICE_NAME_LABEL;
use log::warn;
use serde_json::Value;

use super::{
    snapshot::{ObjectKind, Snapshot, minor_version},
    wanted::Wanted,
};
use crate::api::{self, Access, is_forbidden};

/// Where to look.
pub(super) struct Target<'a> {
    pub access: &'a Access,
    /// Whether the context's namespace plays no part.
    pub is_everywhere: bool,
    pub audits_one_namespace: bool,
}

/// Reads the first of the `readings` that has a Service, and gives each its namespace.
pub(super) fn read(target: &Target<'_>, readings: &mut [Wanted]) -> Result<Snapshot> {
    api::block_on(async {
        let session = target.access.open()?;
        for wanted in
            readings.iter_mut().filter(|it| it.cluster_ip.is_none() && !target.is_everywhere)
        {
            if target.audits_one_namespace || wanted.is_single() {
                wanted.namespace.get_or_insert_with(|| session.namespace().into());
            }
        }
        let outcome = first(&session.client()?, readings, session.namespace()).await;
        outcome.with_context(|| format!("cannot read from {}", session.server()))
    })
}

/// [`read`], for readings that have their namespaces.
pub(super) async fn first(
    client: &Client,
    readings: &[Wanted],
    own_namespace: &str,
) -> Result<Snapshot> {
    let mut reader = Reader { client, into: Snapshot::default() };
    reader.read(readings, own_namespace).await?;
    reader.into.place_endpoints();
    // Without it, the kubelets' versions stand in.
    if let Ok(version) = client.apiserver_version().await {
        reader.into.minor_version = minor_version(&version.git_version);
    }
    Ok(reader.into)
}

/// Every Service, or those of one namespace.
pub(super) async fn all(client: &Client, namespace: Option<&str>) -> Result<Snapshot> {
    first(client, &[Wanted { namespace: namespace.map(Into::into), ..Wanted::default() }], "").await
}

struct Reader<'a> {
    client: &'a Client,
    into: Snapshot,
}

fn listed(kind: ObjectKind, outcome: kube::Result<()>) -> Result<()> {
    outcome.map_err(api::failure).with_context(|| format!("listing the {kind:?}s"))
}

impl Reader<'_> {
    async fn read(&mut self, readings: &[Wanted], own_namespace: &str) -> Result<()> {
        let mut readings = readings.iter().peekable();
        while let Some(wanted) = readings.next() {
            let mut outcome = self.services(wanted.namespace.as_deref(), wanted).await;
            // Whoever owns one namespace may see no other.
            if is_forbidden(&outcome) && readings.peek().is_some() {
                continue;
            }
            if is_forbidden(&outcome) && wanted.cluster_ip.is_some() && wanted.namespace.is_none() {
                outcome = self.services(Some(own_namespace), wanted).await;
            }
            listed(ObjectKind::Service, outcome)?;
            let Some(found) = self.into.services.values().find(|it| wanted.has(it)) else {
                continue;
            };
            let (namespace, name) = match wanted.cluster_ip {
                Some(_) => {
                    (Some(found.name.namespace.to_string()), Some(found.name.name.to_string()))
                }
                None => (wanted.namespace.clone(), wanted.name.clone()),
            };
            let labels = name.map(|name| format!("{SERVICE_NAME_LABEL}={name}"));
            let params = ListParams { label_selector: labels, ..ListParams::default() };
            let kind = ObjectKind::EndpointSlice;
            listed(kind, self.list(kind, namespace.as_deref(), params).await)?;
            break;
        }
        self.into.has_every_slice = true;
        for name in [zone_config::ZONES, zone_config::DEMAND, zone_config::DEFAULTS] {
            let outcome = self
                .list(
                    ObjectKind::ConfigMap,
                    Some(zone_config::NAMESPACE),
                    ListParams::default().fields(&format!("metadata.name={name}")),
                )
                .await;
            if is_forbidden(&outcome) {
                self.into.faults.push(format!("The ConfigMap {}/{name} may not be read, so what it says is not taken into account.", zone_config::NAMESPACE));
            } else {
                listed(ObjectKind::ConfigMap, outcome)?;
            }
        }
        match self.list(ObjectKind::Node, None, ListParams::default()).await {
            // The report says what that costs.
            outcome if is_forbidden(&outcome) => Ok(()),
            outcome => listed(ObjectKind::Node, outcome),
        }
    }

    async fn services(&mut self, namespace: Option<&str>, wanted: &Wanted) -> kube::Result<()> {
        let fields = wanted.name.as_ref().map(|name| format!("metadata.name={name}"));
        let params = ListParams { field_selector: fields, ..ListParams::default() };
        self.list(ObjectKind::Service, namespace, params).await
    }

    async fn list(
        &mut self,
        kind: ObjectKind,
        namespace: Option<&str>,
        params: ListParams,
    ) -> kube::Result<()> {
        let collection = match kind {
            ObjectKind::Service => api::collection("api/v1", namespace, "services"),
            ObjectKind::EndpointSlice => {
                api::collection("apis/discovery.k8s.io/v1", namespace, "endpointslices")
            }
            ObjectKind::ConfigMap => api::collection("api/v1", namespace, "configmaps"),
            ObjectKind::Node => api::collection("api/v1", None, "nodes"),
        };
        let add = |object: Value| {
            if let Err(fault) = self.into.add(kind, object, "") {
                warn!("skipping malformed {}", fault.cause);
            }
        };
        api::list(self.client, &collection, params, add).await
    }
}
