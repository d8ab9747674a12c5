//! All that an agent watches.

mod configs;
mod objects;
mod pods;

use std::sync::Arc;

use kube::runtime::watcher;
use lb_core::{cluster::Update, zone_config};

use self::objects::watch;
pub use self::{configs::Reading, objects::change, pods::PodNews};
use crate::{Servers, objects::OTHER_PROXY_LABEL};

/// Reports every change to the Services, the slices and the Node named `node`, `read`s
/// each ConfigMap by its name, and tells of that node's `pods` if they are wanted. It never returns.
pub async fn watch_all(
    servers: &Arc<Servers>,
    node: &str,
    report: impl Fn(Update),
    read: impl Fn(&'static str, Reading),
    pods: Option<impl Fn(PodNews)>,
) {
    let proxied = watcher::Config::default().labels(&format!("!{OTHER_PROXY_LABEL}"));
    let own = watcher::Config::default().fields(&format!("metadata.name={node}"));
    futures::join!(
        watch(servers, 0, &proxied, |change| report(Update::Service(change))),
        watch(servers, 1, &proxied, |change| report(Update::Slice(change))),
        watch(servers, 2, &own, |change| report(Update::Node(change))),
        configs::watch(servers, 3, zone_config::ZONES, |it| read(zone_config::ZONES, it)),
        configs::watch(servers, 4, zone_config::DEMAND, |it| read(zone_config::DEMAND, it)),
        configs::watch(servers, 5, zone_config::RANGES, |it| read(zone_config::RANGES, it)),
        configs::watch(servers, 6, zone_config::DEFAULTS, |it| read(zone_config::DEFAULTS, it)),
        futures::future::join_all(pods.map(|report| pods::watch(servers, 7, node, report))),
    );
}
