//! `defaults`: the `zonelb/` settings of all Services that say nothing themselves.

use std::{collections::BTreeMap, io::Write, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, Subcommand};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{
    Api, Client,
    api::{Patch, PatchParams, PostParams},
};
use lb_core::{
    defaults::{Defaults, is_namespace, split_key},
    settings::{KEYS, PREFIX, Settings},
    zone_config::{self, ConfigMapData},
};
use lb_kube::{Session, zones::fault_lines};
use log::warn;
use serde_json::json;

use crate::{
    api::{self, Access},
    bill::{forecast, price::Prices, top::interval},
    fleet::{Agents, Roles},
    output::{self, Format, table},
};

/// What to do with the defaults.
#[derive(Clone, Debug, Args)]
pub struct Request {
    #[command(subcommand)]
    action: Action,
    /// Only for the Services of this namespace [default: for the cluster]
    #[arg(short, long, global = true, value_parser = namespace)]
    namespace: Option<String>,
    #[command(flatten)]
    access: Access,
}

#[derive(Clone, Debug, Subcommand)]
enum Action {
    /// Set defaults, such as prefer=zone max-overload=1.25
    Set {
        /// The settings are prefer, max-overload, demand, algorithm and slow-start. The value none turns one off
        #[arg(value_name = "SETTING=VALUE", required = true, value_parser = assignment)]
        settings: Vec<(String, String)>,
        #[command(flatten)]
        trial: Trial,
    },
    /// Remove defaults
    Unset {
        #[arg(value_name = "SETTING", required = true, value_parser = key)]
        keys: Vec<String>,
        #[command(flatten)]
        trial: Trial,
    },
    /// Show the defaults
    List {
        /// The format
        #[arg(short, long, default_value = "table")]
        output: Format,
    },
}

#[derive(Clone, Debug, Args)]
struct Trial {
    /// Measure what that would save and how busy the hottest pod would be, and write nothing
    #[arg(long)]
    dry_run: bool,
    /// How long a dry run measures
    #[arg(long = "for", value_name = "TIME", default_value = "5s", value_parser = interval)]
    time: Duration,
    #[command(flatten)]
    prices: Prices,
    #[command(flatten)]
    agents: Agents,
}

fn namespace(text: &str) -> Result<String> {
    is_namespace(text).then(|| text.into()).context("expected a namespace's name")
}

fn key(text: &str) -> Result<String> {
    let name = text.strip_prefix(PREFIX).unwrap_or(text);
    ensure!(KEYS.contains(&name), "expected one of {}", KEYS.join(", "));
    Ok(name.into())
}

fn assignment(text: &str) -> Result<(String, String)> {
    let (name, value) =
        text.split_once('=').context("expected a setting and a value, such as prefer=zone")?;
    let name = key(name)?;
    Settings::default().set(&name, value).map(|()| (name, value.trim().into()))
}

/// A new value, or none, for some keys of the ConfigMap.
type Changes = BTreeMap<String, Option<String>>;

fn listing(entries: &ConfigMapData, only: Option<&str>, format: Format) -> Result<String> {
    let rows = entries.0.iter().map(|(key, value)| {
        let (namespace, name) = split_key(key);
        (namespace, name, value.trim())
    });
    let mut rows: Vec<_> =
        rows.filter(|it| it.0.is_none() || only.is_none() || it.0 == only).collect();
    rows.sort_unstable();
    if format == Format::Json {
        let row = |(namespace, name, value)| json!({ "namespace": namespace, "setting": name, "value": value });
        return output::json("defaults", &rows.into_iter().map(row).collect::<Vec<_>>());
    }
    let row = |(namespace, name, value): (Option<&str>, &str, &str)| {
        [namespace.unwrap_or("(all)"), name, value].map(Into::into)
    };
    Ok(if rows.is_empty() {
        "There are no defaults.".into()
    } else {
        table(["NAMESPACE", "SETTING", "VALUE"], rows.into_iter().map(row))
    })
}

/// It touches only these keys, so two commands cannot undo each other.
async fn write(client: Client, changes: &Changes) -> Result<()> {
    let api = Api::<ConfigMap>::namespaced(client, zone_config::NAMESPACE);
    let mut empty = ConfigMap::default();
    empty.metadata.name = Some(zone_config::DEFAULTS.into());
    let (patch, params) = (Patch::Merge(json!({ "data": changes })), PatchParams::default());
    let mut outcome = api.patch(zone_config::DEFAULTS, &params, &patch).await;
    if api::has_status(&outcome, 404) {
        outcome = api.create(&PostParams::default(), &empty).await;
        if outcome.is_ok() || api::has_status(&outcome, 409) {
            outcome = api.patch(zone_config::DEFAULTS, &params, &patch).await;
        }
    }
    outcome.map(drop).map_err(api::failure).context("cannot write the defaults")
}

impl Request {
    async fn change(
        &self,
        session: &Session,
        mut entries: ConfigMapData,
        changes: Changes,
        trial: &Trial,
        out: &mut impl Write,
    ) -> Result<()> {
        let prefix = self.namespace.as_ref().map(|it| format!("{it}.")).unwrap_or_default();
        let changes: Changes =
            changes.into_iter().map(|(key, value)| (format!("{prefix}{key}"), value)).collect();
        for (key, value) in &changes {
            match value {
                Some(value) => _ = entries.0.insert(key.clone(), value.clone()),
                None if entries.0.remove(key).is_some() => {}
                None => warn!("there was no default {key}"),
            }
        }
        if trial.dry_run {
            let after = Defaults::read(&entries).0;
            let forecast =
                forecast::of_defaults(session, &trial.agents, trial.time, &after, &trial.prices)
                    .await?;
            writeln!(
                out,
                "{forecast}\n\nThis is a dry run, and nothing is written. The defaults would be:"
            )?;
        } else {
            write(session.client()?, &changes).await?;
            match Roles::ask(&trial.agents, Some(session)).await {
                Ok(Roles { proxies: 0, .. }) => {
                    warn!("zonelb only observes, so no default is in force until it is the proxy");
                }
                roles => roles.ok().and_then(Roles::mixture).iter().for_each(|it| warn!("{it}")),
            }
        }
        Ok(writeln!(out, "{}", listing(&entries, self.namespace.as_deref(), Format::Table)?)?)
    }
}

pub(crate) fn run(request: &Request, out: &mut impl Write) -> Result<()> {
    api::block_on(async {
        let session = request.access.open()?;
        let entries = api::config_map(session.client()?, zone_config::DEFAULTS)
            .await
            .context("cannot read the defaults")?;
        for line in fault_lines(zone_config::DEFAULTS, &Defaults::read(&entries).1) {
            warn!("{line}");
        }
        let (changes, trial): (Changes, _) = match &request.action {
            Action::List { output } => {
                return Ok(writeln!(
                    out,
                    "{}",
                    listing(&entries, request.namespace.as_deref(), *output)?
                )?);
            }
            Action::Set { settings, trial } => {
                (settings.iter().map(|(key, it)| (key.clone(), Some(it.clone()))).collect(), trial)
            }
            Action::Unset { keys, trial } => {
                (keys.iter().map(|it| (it.clone(), None)).collect(), trial)
            }
        };
        if let Action::Set { settings, .. } = &request.action
            && settings.len() > changes.len()
        {
            bail!("a setting is given twice");
        }
        request.change(&session, entries, changes, trial, out).await
    })
}
