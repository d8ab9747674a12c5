//! Reads the objects from an API server.

use anyhow::{Context, Result, anyhow};
use kube::{Client, api::ListParams, core::Request};
use lb_kube::SERVICE_NAME_LABEL;
use log::warn;
use serde_json::Value;

use super::{Caller, Explain, Wanted, snapshot::Snapshot};

const PAGE: u32 = 500;

/// Gives `wanted` the context's namespace where that is meant.
pub fn read(
    request: &Explain,
    caller: Caller,
    wanted: &mut Wanted,
    into: &mut Snapshot,
) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(async {
        let config =
            lb_kube::user_config(request.kubeconfig.as_deref(), request.context.clone()).await?;
        if !request.all_namespaces && (caller == Caller::Kubectl || wanted.name.is_some()) {
            wanted.namespace.get_or_insert_with(|| config.default_namespace.clone());
        }
        let server = config.cluster_url.clone();
        let client = lb_kube::new_client(config)?;
        read_all(&client, wanted, into).await.with_context(|| format!("cannot read from {server}"))
    });
    // A name lookup may be hanging.
    runtime.shutdown_background();
    outcome
}

async fn read_all(client: &Client, wanted: &Wanted, into: &mut Snapshot) -> Result<()> {
    let within =
        wanted.namespace.as_ref().map(|it| format!("/namespaces/{it}")).unwrap_or_default();
    let (mut services, mut slices) = (ListParams::default(), ListParams::default());
    if let Some(name) = &wanted.name {
        services = services.fields(&format!("metadata.name={name}"));
        slices = slices.labels(&format!("{SERVICE_NAME_LABEL}={name}"));
    }
    for (kind, path, params) in [
        ("Service", format!("/api/v1{within}/services"), services),
        ("EndpointSlice", format!("/apis/discovery.k8s.io/v1{within}/endpointslices"), slices),
        ("Node", "/api/v1/nodes".into(), ListParams::default()),
    ] {
        match list(client, kind, &path, params, into).await {
            // Whoever owns one namespace may not see the Nodes. The report says what that costs.
            Err(kube::Error::Api(status)) if kind == "Node" && status.code == 403 => {}
            result => result
                .map_err(|it| anyhow!(lb_kube::describe(it)))
                .with_context(|| format!("listing the {kind}s"))?,
        }
    }
    into.has_every_slice = true;
    Ok(())
}

async fn list(
    client: &Client,
    kind: &str,
    path: &str,
    params: ListParams,
    into: &mut Snapshot,
) -> kube::Result<()> {
    let mut params = params.limit(PAGE);
    loop {
        let request = Request::new(path).list(&params).map_err(kube::Error::BuildRequest)?;
        let page: Value = client.request(request).await?;
        for object in page["items"].as_array().into_iter().flatten() {
            if let Err(fault) = into.add(kind, object, "") {
                warn!("skipping malformed {}", fault.cause);
            }
        }
        match page["metadata"]["continue"].as_str() {
            None | Some("") => return Ok(()),
            Some(token) => params = params.continue_token(token),
        }
    }
}
