//! Watches the node's own Pods. An agent works without them, so their failure is no failure of a server.

use std::{pin::pin, sync::Arc, time::Duration};

use futures::StreamExt;
use kube::{
    Api,
    runtime::watcher::{self, DefaultBackoff, watcher},
};
use lb_core::{cluster::Change, workload::Pod};
use log::debug;

use super::objects::{WATCH_SECONDS, change, code};
use crate::{Servers, describe, objects::Object};

/// What has been heard of the pods.
#[derive(Clone, Debug)]
pub enum PodNews {
    /// One step of their watch.
    Change(Box<Change<Pod>>),
    /// The agent may not watch them.
    Forbidden,
    /// They are not known until the next list.
    Failed,
}

/// It never returns.
pub(super) async fn watch(
    servers: &Arc<Servers>,
    place: usize,
    node: &str,
    report: impl Fn(PodNews),
) {
    // Only the server's cache has an index by node. etcd would have to read every Pod.
    let config = watcher::Config::default()
        .fields(&format!("spec.nodeName={node}"))
        .any_semantic()
        .timeout(fastrand::u32(WATCH_SECONDS));
    let (api, mut delays) =
        (Api::<Object<Pod>>::all(servers.client(place)), DefaultBackoff::default());
    loop {
        servers.await_service().await;
        let (mut events, mut is_forbidden) = (pin!(watcher(api.clone(), config.clone())), false);
        while let Some(event) = events.next().await {
            match event {
                Ok(event) => report(PodNews::Change(change(event).into())),
                Err(error) => {
                    is_forbidden = code(&error) == Some(403);
                    debug!("cannot watch this node's Pods: {}", describe(error));
                    break;
                }
            }
        }
        report(if is_forbidden { PodNews::Forbidden } else { PodNews::Failed });
        servers.back_off_beside(place, delays.next().unwrap_or(Duration::from_secs(30))).await;
    }
}
