//! All that an agent watches.

mod configs;
mod objects;

use std::sync::Arc;

use kube::runtime::watcher;
use lb_core::{cluster::Update, zone_config};

pub use self::configs::Reading;
use self::objects::watch;
use crate::{Servers, objects::OTHER_PROXY_LABEL};

/// Reports every change to the Services, the slices and the Node named `node`, and `read`s
/// each ConfigMap by its name. It never returns.
pub async fn watch_all(
    servers: &Arc<Servers>,
    node: &str,
    report: impl Fn(Update),
    read: impl Fn(&'static str, Reading),
) {
    let proxied = watcher::Config::default().labels(&format!("!{OTHER_PROXY_LABEL}"));
    let own = watcher::Config::default().fields(&format!("metadata.name={node}"));
    futures::join!(
        watch(servers, 0, &proxied, |change| report(Update::Service(change))),
        watch(servers, 1, &proxied, |change| report(Update::Slice(change))),
        watch(servers, 2, &own, |change| report(Update::Node(change))),
        configs::watch(servers, 3, zone_config::ZONES, |it| read(zone_config::ZONES, it)),
        configs::watch(servers, 4, zone_config::DEMAND, |it| read(zone_config::DEMAND, it)),
    );
}
