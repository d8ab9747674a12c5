//! All that an agent watches.

mod configs;
mod objects;

use std::{path::Path, sync::Arc};

use anyhow::Result;
use kube::runtime::watcher;
use lb_core::{atlas, cluster::News};

pub use self::configs::Reading;
use self::objects::watch;
use crate::{Servers, client_config, objects::OTHER_PROXY_LABEL};

/// Reports every change to the Services, the slices and the Node named `node`, and `read`s
/// each ConfigMap by its name. It never returns.
pub async fn watch_all(
    servers: &Arc<Servers>,
    node: &str,
    report: impl Fn(News),
    read: impl Fn(&'static str, Reading),
) {
    let proxied = watcher::Config::default().labels(&format!("!{OTHER_PROXY_LABEL}"));
    let own = watcher::Config::default().fields(&format!("metadata.name={node}"));
    futures::join!(
        watch(servers, 0, &proxied, |change| report(News::Service(change))),
        watch(servers, 1, &proxied, |change| report(News::Slice(change))),
        watch(servers, 2, &own, |change| report(News::Node(change))),
        configs::watch(servers, 3, atlas::ZONES, |it| read(atlas::ZONES, it)),
        configs::watch(servers, 4, atlas::DEMAND, |it| read(atlas::DEMAND, it)),
    );
}

/// All that an agent asks of the API server, and nothing else of it: for a test that needs hundreds.
pub async fn simulate_agent(kubeconfig: &Path, node: &str, report: impl Fn(News)) -> Result<()> {
    let servers = Servers::new(client_config(Some(kubeconfig)).await?, &[])?;
    futures::join!(watch_all(&servers, node, report, |_, _| {}), servers.heartbeat(|| {}));
    Ok(())
}
