//! Keeps three watches going, through any failure of the API server.

use std::{
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::StreamExt;
use kube::{
    Api, Client, Resource,
    runtime::watcher::{self, Event, watcher},
};
use log::{info, warn};

use super::{
    Servers, describe,
    objects::{Kind, Object, SKIP_LABELS},
};
use crate::cluster::{Change, Update};

const FIRST_RETRY: Duration = Duration::from_millis(200);
const LAST_RETRY: Duration = Duration::from_secs(5);
/// A watch is renewed before the client's read timeout would end it.
const WATCH_SECONDS: u32 = 45;

/// Reports every change to the Services, the slices and the Node named `node`. It never returns.
pub async fn watch_all(servers: &Arc<Servers>, node: &str, report: impl Fn(Update)) {
    let [services, slices, nodes] = servers.clients();
    let proxied =
        watcher::Config::default().labels(&SKIP_LABELS.map(|it| format!("!{it}")).join(","));
    let own = watcher::Config::default().fields(&format!("metadata.name={node}"));
    futures::join!(
        watch(&services, &proxied, |change| report(Update::Service(change))),
        watch(&slices, &proxied, |change| report(Update::Slice(change))),
        watch(&nodes, &own, |change| report(Update::Node(change))),
    );
}

async fn watch<T: Kind>(client: &Client, config: &watcher::Config, report: impl Fn(Change<T>)) {
    let config = config.clone().timeout(WATCH_SECONDS);
    let plural = Object::<T>::plural(&());
    let (mut delay, mut failed_at) = (FIRST_RETRY, Instant::now());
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
                    let cause = describe(error);
                    // A watch can be resumed and see no event, so a quiet spell counts as success.
                    if failed_at.elapsed() > 3 * LAST_RETRY {
                        delay = FIRST_RETRY;
                    }
                    failed_at = Instant::now();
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
