//! Watches the ConfigMaps that steer and place traffic. An agent works without them, so their failure is quiet,
//! and is no failure of a server.

use std::{pin::pin, sync::Arc, time::Duration};

use futures::StreamExt;
use kube::{
    Api,
    runtime::watcher::{self, DefaultBackoff, Event, watcher},
};
use lb_core::zone_config::{self, ConfigMapData};
use log::warn;
use tokio::time::timeout;

use super::objects::{WATCH_SECONDS, code};
use crate::{Servers, describe, objects::Object};

/// The first sync waits for no longer than this.
const PATIENCE: Duration = Duration::from_secs(10);

/// What has been heard of a ConfigMap.
#[derive(Clone, Debug)]
pub enum Reading {
    /// Its data, which is empty if there is no such ConfigMap.
    Read(ConfigMapData),
    /// The agent may not read it.
    Forbidden,
    /// It is not known now.
    Failed,
}

/// It never returns.
pub(super) async fn watch(
    servers: &Arc<Servers>,
    place: usize,
    name: &str,
    report: impl Fn(Reading),
) {
    let config = watcher::Config::default()
        .fields(&format!("metadata.name={name}"))
        .timeout(fastrand::u32(WATCH_SECONDS));
    let api =
        Api::<Object<ConfigMapData>>::namespaced(servers.client(place), zone_config::NAMESPACE);
    let (mut delays, mut patience, mut has_failed) = (DefaultBackoff::default(), PATIENCE, false);
    loop {
        servers.await_service().await;
        let (mut events, mut listed) = (pin!(watcher(api.clone(), config.clone())), None);
        let is_forbidden = loop {
            match timeout(patience, events.next()).await {
                Ok(Some(Ok(Event::Init))) => listed = None,
                Ok(Some(Ok(Event::InitApply(object)))) => listed = object.model,
                Ok(Some(Ok(Event::InitDone))) => {
                    (patience, has_failed) = (Duration::MAX, false);
                    report(Reading::Read(listed.take().unwrap_or_default()));
                }
                Ok(Some(Ok(Event::Apply(object)))) => {
                    report(object.model.map_or(Reading::Failed, Reading::Read));
                }
                Ok(Some(Ok(Event::Delete(_)))) => report(Reading::Read(ConfigMapData::default())),
                Ok(Some(Err(error))) => {
                    let code = code(&error);
                    if code.is_some_and(|it| ![403, 410].contains(&it))
                        && !std::mem::replace(&mut has_failed, true)
                    {
                        warn!(
                            "cannot read the ConfigMap {}/{name}, so its last state stays in force: {}",
                            zone_config::NAMESPACE,
                            describe(error)
                        );
                    }
                    break code == Some(403);
                }
                Ok(None) | Err(_) => break false,
            }
        };
        report(if is_forbidden { Reading::Forbidden } else { Reading::Failed });
        servers.back_off_beside(place, delays.next().unwrap_or(PATIENCE)).await;
        patience = PATIENCE;
    }
}
