//! Keeps three watches going, through any failure of the API server.

use std::{path::Path, pin::pin, time::Duration};

use anyhow::{Context, Result};
use futures::StreamExt;
use kube::{
    Api, Client, Resource,
    config::{KubeConfigOptions, Kubeconfig},
    runtime::watcher::{self, Event, watcher},
};
use log::{info, warn};

use super::objects::{Kind, Object, SKIP_LABELS};
use crate::cluster::{Change, Update};

const FIRST_RETRY: Duration = Duration::from_millis(200);
const LAST_RETRY: Duration = Duration::from_secs(5);
/// A watch is renewed this often, which is how a server that has silently gone is noticed.
const WATCH_SECONDS: u32 = 45;
const READ_TIMEOUT: Duration = Duration::from_mins(1);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// A client for the API server of a kubeconfig file, or else of the pod that we run in.
pub async fn connect(kubeconfig: Option<&Path>) -> Result<Client> {
    let client = |mut config: kube::Config| {
        config.connect_timeout = Some(CONNECT_TIMEOUT);
        config.read_timeout = Some(READ_TIMEOUT);
        config.reset_reader_on_write = true;
        info!("using the API server at {}", config.cluster_url);
        Client::try_from(config).map_err(without_causes)
    };
    let Some(path) = kubeconfig else {
        return kube::Config::incluster()
            .map_err(without_causes)
            .and_then(client)
            .context("cannot use the pod's service account (outside a pod, pass --kubeconfig)");
    };
    async {
        let file = Kubeconfig::read_from(path).map_err(without_causes)?;
        let config =
            kube::Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await;
        client(config.map_err(without_causes)?)
    }
    .await
    .with_context(|| format!("cannot use the kubeconfig {}", path.display()))
}

/// kube's errors repeat their causes in their own text, and may quote a file that holds a token.
fn without_causes(error: impl std::error::Error) -> anyhow::Error {
    let text = error.to_string();
    anyhow::anyhow!("{}", text.lines().next().unwrap_or_default().replace(char::is_control, " "))
}

/// Reports every change to the Services, the slices and the Node named `node`. It never returns.
pub async fn watch_all(client: Client, node: &str, report: impl Fn(Update)) {
    let proxied =
        watcher::Config::default().labels(&SKIP_LABELS.map(|it| format!("!{it}")).join(","));
    let own = watcher::Config::default().fields(&format!("metadata.name={node}"));
    futures::join!(
        watch(&client, &proxied, |change| report(Update::Service(change))),
        watch(&client, &proxied, |change| report(Update::Slice(change))),
        watch(&client, &own, |change| report(Update::Node(change))),
    );
}

async fn watch<T: Kind>(client: &Client, config: &watcher::Config, report: impl Fn(Change<T>)) {
    let config = config.clone().timeout(WATCH_SECONDS);
    let plural = Object::<T>::plural(&());
    let mut delay = FIRST_RETRY;
    loop {
        let mut events = pin!(watcher(Api::<Object<T>>::all(client.clone()), config.clone()));
        while let Some(event) = events.next().await {
            let change = match event {
                Ok(Event::Init) => {
                    report(Change::ListBegins);
                    continue;
                }
                Ok(Event::InitDone) => Change::ListEnds,
                Ok(Event::Apply(object) | Event::InitApply(object)) => {
                    Change::Set(object.name, object.model)
                }
                Ok(Event::Delete(object)) => Change::Set(object.name, None),
                Err(error) => {
                    // The server has refused our place in its history, and would again.
                    let must_relist = matches!(error, watcher::Error::WatchError(_));
                    let error = anyhow::Error::from(error);
                    let (what, cause) = (error.to_string(), error.root_cause().to_string());
                    let cause =
                        if what.contains(&cause) { what } else { format!("{what}: {cause}") };
                    warn!(
                        "cannot watch {plural} on the API server, retrying in {delay:?}: {cause}"
                    );
                    tokio::time::sleep(delay).await;
                    delay = LAST_RETRY.min(delay * 2);
                    if must_relist {
                        break;
                    }
                    continue;
                }
            };
            if delay != FIRST_RETRY {
                info!("watching {plural} again");
                delay = FIRST_RETRY;
            }
            report(change);
        }
    }
}
