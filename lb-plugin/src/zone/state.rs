//! The zones' ConfigMap, and the Nodes beside it.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, Client, api::PostParams};
use lb_core::{
    discovery::{Found, discover},
    text::printable,
    zone_config::{self, ConfigMapData, ZoneConfig},
};
use lb_kube::zones;
use serde_json::Value;

use crate::api;

/// What the Nodes of each zone have. Pods that are in no Node's range add theirs, if they are wanted.
/// It also returns whether those were read.
pub(super) async fn read_nodes(
    client: &Client,
    mut with_pods: bool,
) -> Result<(BTreeMap<String, Found>, bool)> {
    let (nodes, mut pods) = (api::nodes(client).await?, Vec::new());
    if with_pods
        && let Err(error) =
            api::running_pods(client, None, |it| pods.push((it.node, it.addresses))).await
    {
        with_pods = false;
        log::warn!(
            "only the Nodes' own ranges are found, as the Pods cannot be listed: {:#}",
            api::failure(error)
        );
    }
    let pods = pods.iter().flat_map(|(node, all)| all.iter().map(move |it| (&**node, *it)));
    Ok((discover(nodes.iter().map(|(name, it)| (&**name, it)), pods), with_pods))
}

/// The ConfigMap as it was read, with any changes.
pub(super) struct State {
    api: Api<ConfigMap>,
    read: Option<ConfigMap>,
    entries: ConfigMapData,
}

impl State {
    /// Every zone with Nodes gets listed, so that agents can tell whether all are drained.
    pub(super) async fn read(client: &Client, found: &BTreeMap<String, Found>) -> Result<Self> {
        let api = Api::<ConfigMap>::namespaced(client.clone(), zone_config::NAMESPACE);
        let read = api
            .get_opt(zone_config::ZONES)
            .await
            .map_err(api::failure)
            .context("cannot read the zones")?;
        let mut entries: BTreeMap<_, _> =
            found.keys().map(|zone| (zone.clone(), String::new())).collect();
        entries.extend(read.iter().filter_map(|it| it.data.clone()).flatten());
        Ok(Self { api, read, entries: ConfigMapData(entries) })
    }

    /// With the lines about the values that cannot be read.
    pub(super) fn zone_config(&self) -> (ZoneConfig, Vec<String>) {
        let (zones, faults) = zones::read_zone_config(&self.entries, Timestamp::now());
        (zones, zones::fault_lines(zone_config::ZONES, &faults))
    }

    pub(super) fn expect_known(&self, zone: &str) -> Result<()> {
        let known = printable(&crate::output::list(self.entries.0.keys(), 50));
        ensure!(
            self.entries.0.contains_key(zone),
            "there is no zone named {zone:?} (the zones are: {known})"
        );
        Ok(())
    }

    /// Sets a field, or removes it if the value is null. The other zones keep their text.
    pub(super) fn set(&mut self, zone: &str, field: &str, value: &Value) -> Result<()> {
        let text = self.entries.0.entry(zone.into()).or_default();
        let mut fields = zones::fields(text).with_context(|| {
            format!(
                "the entry of zone {zone:?} in the ConfigMap {} must be fixed first",
                zone_config::ZONES
            )
        })?;
        let before = if value.is_null() {
            fields.remove(field)
        } else {
            fields.insert(field.into(), value.clone())
        };
        if before.unwrap_or_default() != *value {
            *text =
                if fields.is_empty() { String::new() } else { serde_saphyr::to_string(&fields)? };
        }
        Ok(())
    }

    /// Returns false if somebody else has written since it was read.
    pub(super) async fn write(self) -> Result<bool> {
        let (exists, mut map) = (self.read.is_some(), self.read.unwrap_or_default());
        (map.metadata.name, map.data) = (Some(zone_config::ZONES.into()), Some(self.entries.0));
        let params = PostParams { field_manager: Some("zonelb".into()), ..PostParams::default() };
        let outcome = if exists {
            self.api.replace(zone_config::ZONES, &params, &map).await
        } else {
            self.api.create(&params, &map).await
        };
        if api::has_status(&outcome, 409) {
            return Ok(false);
        }
        outcome.map(|_| true).map_err(api::failure).context("cannot write the zones")
    }
}
