//! Services, slices and Pods for the cluster.

use std::{
    net::SocketAddr,
    sync::atomic::{AtomicU32, Ordering},
};

use anyhow::{Context, Result};
use json_patch::merge;
use serde_json::{Value, json};

use crate::{
    api::{Api, PODS, SERVICES, SLICES},
    host::{FAMILIES, Family, Host, Ips},
    traffic::SERVER_PORT,
};

/// The port of every Service that does not say otherwise.
pub const SERVICE_PORT: u16 = 80;

/// One endpoint of a slice, in both families.
#[derive(Clone, Debug)]
pub struct Endpoint {
    ips: Ips,
    fields: Value,
}

impl From<&Host> for Endpoint {
    fn from(host: &Host) -> Self {
        let (node, zone) = host.place.clone().unzip();
        Self { ips: host.ips, fields: json!({ "nodeName": node, "zone": zone.flatten() }) }
    }
}

impl Endpoint {
    /// One at these addresses, on no node in particular.
    pub fn at(ips: Ips) -> Self {
        Self { ips, fields: json!({}) }
    }

    /// With these fields changed.
    #[must_use]
    pub fn with(mut self, fields: &Value) -> Self {
        merge(&mut self.fields, fields);
        self
    }

    /// Neither ready nor serving.
    #[must_use]
    pub fn unready(self) -> Self {
        self.with(&json!({ "conditions": { "ready": false, "serving": false } }))
    }

    /// Terminating, and still serving.
    #[must_use]
    pub fn draining(self) -> Self {
        self.with(
            &json!({ "conditions": { "ready": false, "serving": true, "terminating": true } }),
        )
    }

    /// Hinted for a zone.
    #[must_use]
    pub fn for_zone(self, zone: &str) -> Self {
        self.with(&json!({ "hints": { "forZones": [{ "name": zone }] } }))
    }

    /// Hinted for a node.
    #[must_use]
    pub fn for_node(self, node: &str) -> Self {
        self.with(&json!({ "hints": { "forNodes": [{ "name": node }] } }))
    }

    /// As it is written in a slice of this family.
    pub fn to_json(&self, family: Family) -> Value {
        self.clone().with(&json!({ "addresses": [self.ips.of(family)] })).fields
    }
}

/// A TCP and a UDP port with this number, for a Service or a slice.
pub fn ports(number: u16) -> Value {
    json!([
        { "name": "tcp", "protocol": "TCP", "port": number },
        { "name": "udp", "protocol": "UDP", "port": number },
    ])
}

/// A slice of the Service named `service`.
pub fn slice(
    name: &str,
    service: &str,
    family: Family,
    ports: &Value,
    endpoints: &[Endpoint],
) -> Value {
    json!({
        "metadata": { "name": name, "labels": { "kubernetes.io/service-name": service } },
        "addressType": family.pick("IPv4", "IPv6"),
        "ports": ports,
        "endpoints": endpoints.iter().map(|endpoint| endpoint.to_json(family)).collect::<Value>(),
    })
}

/// A dual-stack Service. Dropping it deletes it and its slices.
pub struct Service {
    api: Api,
    /// Its name.
    pub name: String,
    /// Its cluster IPs.
    pub ips: Ips,
    /// Its spec, as the API server completed it.
    pub spec: Value,
}

impl Service {
    /// Creates one with a name of its own, [`ports`] 80, and whatever `spec` changes.
    pub fn create(api: &Api, spec: &Value) -> Result<Self> {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        Self::named(api, &format!("web-{:05}", COUNT.fetch_add(1, Ordering::Relaxed)), spec)
    }

    /// [`Self::create`], under this name.
    pub fn named(api: &Api, name: &str, spec: &Value) -> Result<Self> {
        let mut whole =
            json!({ "ipFamilyPolicy": "RequireDualStack", "ports": ports(SERVICE_PORT) });
        merge(&mut whole, spec);
        let spec =
            api.create(SERVICES, &json!({ "metadata": { "name": name }, "spec": whole }))?["spec"]
                .take();
        let ips = Ips(serde_json::from_value(spec["clusterIPs"].clone())?);
        Ok(Self { api: api.clone(), name: name.into(), ips, spec })
    }

    /// Its cluster IP and port in one family.
    pub fn at(&self, family: Family) -> SocketAddr {
        self.ips.at(family, SERVICE_PORT)
    }

    /// A port number that the API server has put into the spec at this JSON pointer.
    pub fn allocated(&self, pointer: &str) -> Result<u16> {
        let number =
            self.spec.pointer(pointer).with_context(|| format!("the Service has no {pointer}"))?;
        Ok(serde_json::from_value(number.clone())?)
    }

    /// Changes the object with a merge patch.
    pub fn patch(&self, patch: &Value) -> Result<()> {
        self.api.patch(&format!("{SERVICES}/{}", self.name), patch).map(drop)
    }

    /// Sets these annotations, and removes those that are null.
    pub fn annotate(&self, annotations: &Value) -> Result<()> {
        self.patch(&json!({ "metadata": { "annotations": annotations } }))
    }

    /// Sets `status.loadBalancer.ingress`, as a cloud controller would.
    pub fn set_ingress(&self, ips: Ips, mode: &str) -> Result<()> {
        let ingress = ips.0.map(|ip| json!({ "ip": ip, "ipMode": mode }));
        let patch = json!({ "status": { "loadBalancer": { "ingress": ingress } } });
        self.api.patch(&format!("{SERVICES}/{}/status", self.name), &patch).map(drop)
    }

    /// Gives it these endpoints, on the port that the test servers listen on.
    pub fn set_endpoints(&self, endpoints: &[Endpoint]) -> Result<()> {
        self.set_slices("main", &ports(SERVER_PORT), endpoints)
    }

    /// Writes a slice in each family. Slices with different `part`s stand side by side.
    pub fn set_slices(&self, part: &str, ports: &Value, endpoints: &[Endpoint]) -> Result<()> {
        for family in FAMILIES {
            let name = self.slice_name(part, family);
            let slice = slice(&name, &self.name, family, ports, endpoints);
            if self.api.get(&format!("{SLICES}/{name}")).is_ok() {
                self.api.patch(&format!("{SLICES}/{name}"), &slice)?;
            } else {
                self.api.create(SLICES, &slice)?;
            }
        }
        Ok(())
    }

    /// The name of one of its slices.
    pub fn slice_name(&self, part: &str, family: Family) -> String {
        format!("{}-{part}-{}", self.name, family.pick(4, 6))
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        let _ = delete_service(&self.api, &self.name);
    }
}

/// Deletes a Service and its slices.
pub fn delete_service(api: &Api, name: &str) -> Result<()> {
    let service = api.delete(&format!("{SERVICES}/{name}"));
    api.delete(&format!("{SLICES}?labelSelector=kubernetes.io/service-name={name}")).and(service)
}

/// A Pod object for the EndpointSlice controller to find. Dropping it deletes it.
pub struct Pod {
    api: Api,
    path: String,
}

impl Pod {
    /// Creates a ready Pod with the label `app`, and the addresses and node of `host`.
    pub fn create(api: &Api, app: &str, host: &Host) -> Result<Self> {
        let name = format!("{app}-{}", host.name);
        let node = host.place.as_ref().map(|(node, _)| node);
        let spec =
            json!({ "nodeName": node, "containers": [{ "name": "server", "image": "none" }] });
        api.create(
            PODS,
            &json!({ "metadata": { "name": name, "labels": { "app": app } }, "spec": spec }),
        )?;
        let pod = Self { api: api.clone(), path: format!("{PODS}/{name}") };
        let ips = host.ips.0.map(|ip| json!({ "ip": ip }));
        let status = json!({ "phase": "Running", "podIP": host.ips.0[0], "podIPs": ips });
        api.patch(&format!("{}/status", pod.path), &json!({ "status": status }))?;
        pod.set_ready(true)?;
        Ok(pod)
    }

    /// Sets its Ready condition, as a kubelet would.
    pub fn set_ready(&self, ready: bool) -> Result<()> {
        let condition = json!({ "type": "Ready", "status": if ready { "True" } else { "False" } });
        let patch = json!({ "status": { "conditions": [condition] } });
        self.api.patch(&format!("{}/status", self.path), &patch).map(drop)
    }
}

impl Drop for Pod {
    fn drop(&mut self) {
        let _ = self.api.delete(&format!("{}?gracePeriodSeconds=0", self.path));
    }
}

/// The spec of a Service whose slices the controller writes, from the [`Pod`]s labelled `app`.
pub fn selecting(app: &str, more: &Value) -> Value {
    let mut ports = ports(SERVICE_PORT);
    for port in ports.as_array_mut().into_iter().flatten() {
        port["targetPort"] = SERVER_PORT.into();
    }
    let mut spec = json!({ "selector": { "app": app }, "ports": ports });
    merge(&mut spec, more);
    spec
}
