//! Reads the objects from an API server.

use std::path::Path;

use anyhow::{Context, Result, anyhow};
use kube::{Client, api::ListParams, core::Request};
use lb_kube::{SERVICE_NAME_LABEL, Session};
use log::warn;
use serde_json::Value;

use super::{
    snapshot::{ObjectKind, Snapshot},
    wanted::Wanted,
};

const PAGE: u32 = 500;

/// Where to look.
pub struct Target<'a> {
    pub kubeconfig: Option<&'a Path>,
    pub context: Option<String>,
    /// Whether the context's namespace plays no part.
    pub is_everywhere: bool,
    pub audits_one_namespace: bool,
}

/// Reads the first of the `readings` that has a Service, and gives each its namespace.
pub fn read(target: Target<'_>, readings: &mut [Wanted], into: &mut Snapshot) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(async {
        let session = Session::open(target.kubeconfig, target.context).await?;
        for wanted in
            readings.iter_mut().filter(|it| it.cluster_ip.is_none() && !target.is_everywhere)
        {
            if target.audits_one_namespace || wanted.is_single() {
                wanted.namespace.get_or_insert_with(|| session.namespace().into());
            }
        }
        let mut reader = Reader { client: session.client()?, into };
        let outcome = reader.read(readings, session.namespace()).await;
        outcome.with_context(|| format!("cannot read from {}", session.server()))
    });
    // A name lookup may be hanging.
    runtime.shutdown_background();
    outcome
}

struct Reader<'a> {
    client: Client,
    into: &'a mut Snapshot,
}

fn is_forbidden<T>(outcome: &kube::Result<T>) -> bool {
    matches!(outcome, Err(kube::Error::Api(status)) if status.code == 403)
}

fn listed(kind: ObjectKind, outcome: kube::Result<()>) -> Result<()> {
    outcome
        .map_err(|it| anyhow!(lb_kube::describe(it)))
        .with_context(|| format!("listing the {kind:?}s"))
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
        let within = namespace.map(|it| format!("/namespaces/{it}")).unwrap_or_default();
        let collection = Request::new(match kind {
            ObjectKind::Service => format!("/api/v1{within}/services"),
            ObjectKind::EndpointSlice => {
                format!("/apis/discovery.k8s.io/v1{within}/endpointslices")
            }
            ObjectKind::Node => "/api/v1/nodes".into(),
        });
        let mut params = params.limit(PAGE);
        loop {
            let request = collection.list(&params).map_err(kube::Error::BuildRequest)?;
            let page: Value = self.client.request(request).await?;
            for object in page["items"].as_array().into_iter().flatten() {
                if let Err(fault) = self.into.add(kind, object, "") {
                    warn!("skipping malformed {}", fault.cause);
                }
            }
            match page["metadata"]["continue"].as_str() {
                None | Some("") => return Ok(()),
                Some(token) => params = params.continue_token(token),
            }
        }
    }
}
