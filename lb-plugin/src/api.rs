//! How every command reaches the API server.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{
    Api, Client,
    api::{ListParams, Patch, PatchParams},
    core::Request,
};
use lb_core::{
    model::Node,
    workload::Pod,
    zone_config::{self, ConfigMapData},
};
use lb_kube::{Object, Session};
use serde::{Deserialize, de::DeserializeOwned};

const PAGE: u32 = 500;

/// Which cluster.
#[derive(Clone, Debug, Default, Args)]
pub struct Access {
    /// How to reach the API server [default: as kubectl would]
    #[arg(long, value_name = "FILE", global = true)]
    pub kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context
    #[arg(long, value_name = "NAME", global = true)]
    pub context: Option<String>,
}

impl Access {
    pub(crate) const fn is_given(&self) -> bool {
        self.kubeconfig.is_some() || self.context.is_some()
    }

    pub(crate) fn open(&self) -> Result<Session> {
        Session::open(self.kubeconfig.as_deref(), self.context.as_deref())
    }
}

/// Runs a command's work to its end.
pub(crate) fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(work);
    // A name lookup may be hanging.
    runtime.shutdown_background();
    outcome
}

pub(crate) fn has_status<T>(outcome: &kube::Result<T>, code: u16) -> bool {
    matches!(outcome, Err(kube::Error::Api(status)) if status.code == code)
}

pub(crate) fn is_forbidden<T>(outcome: &kube::Result<T>) -> bool {
    has_status(outcome, 403)
}

/// A failed request, in one line.
pub(crate) fn failure(error: kube::Error) -> anyhow::Error {
    anyhow::anyhow!(lb_kube::describe(error))
}

/// The path of a collection in `api`, such as `api/v1`.
pub(crate) fn collection(api: &str, namespace: Option<&str>, plural: &str) -> Request {
    let within = namespace.map(|it| format!("/namespaces/{it}")).unwrap_or_default();
    Request::new(format!("/{api}{within}/{plural}"))
}

/// Lists a collection, and holds one page of it at a time.
pub(crate) async fn list<T: DeserializeOwned>(
    client: &Client,
    collection: &Request,
    params: ListParams,
    mut take: impl FnMut(T),
) -> kube::Result<()> {
    #[derive(Deserialize)]
    struct Page<T> {
        metadata: kube::core::ListMeta,
        items: Option<Vec<T>>,
    }
    let mut params = params.limit(PAGE);
    loop {
        let page: Page<T> =
            client.request(collection.list(&params).map_err(kube::Error::BuildRequest)?).await?;
        page.items.into_iter().flatten().for_each(&mut take);
        match page.metadata.continue_.filter(|it| !it.is_empty()) {
            None => return Ok(()),
            Some(token) => params = params.continue_token(&token),
        }
    }
}

/// Every Node, with its name.
pub(crate) async fn nodes(client: &Client) -> Result<Vec<(Box<str>, Node)>> {
    let mut all = Vec::new();
    let take = |it: Object<Node>| all.extend(it.model.map(|node| (it.name.name, node)));
    let listed =
        list(client, &collection("api/v1", None, "nodes"), ListParams::default(), take).await;
    listed.map(|()| all).map_err(failure).context("cannot list the Nodes")
}

/// Lists the pods that have addresses of their own. One that has finished still shows an address,
/// which may be another's by now.
pub(crate) async fn running_pods(
    client: &Client,
    namespace: Option<&str>,
    mut take: impl FnMut(Pod),
) -> kube::Result<()> {
    let params = ListParams::default().fields("status.phase!=Succeeded,status.phase!=Failed");
    let take = |it: Object<Pod>| it.model.into_iter().for_each(&mut take);
    list(client, &collection("api/v1", namespace, "pods"), params, take).await
}

/// Writes a ConfigMap of ours. RBAC can limit who applies an object to one name, even where that creates it.
pub(crate) async fn apply_config_map(
    client: Client,
    name: &str,
    manager: &str,
    data: &ConfigMapData,
) -> Result<()> {
    let map = serde_json::json!({ "apiVersion": "v1", "kind": "ConfigMap", "metadata": { "name": name }, "data": data.0 });
    let api = Api::<ConfigMap>::namespaced(client, zone_config::NAMESPACE);
    api.patch(name, &PatchParams::apply(manager).force(), &Patch::Apply(map))
        .await
        .map(drop)
        .map_err(failure)
}

/// The data of a ConfigMap of ours, which is empty if there is none.
pub(crate) async fn config_map(client: Client, name: &str) -> Result<ConfigMapData> {
    let map = Api::<ConfigMap>::namespaced(client, zone_config::NAMESPACE).get_opt(name).await;
    Ok(ConfigMapData(map.map_err(failure)?.and_then(|it| it.data).unwrap_or_default()))
}
