//! `lbctl dump`: the kernel's maps, as a table or as JSON.

mod rows;

use std::{collections::BTreeMap, io::Write};

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use lb_common::Algorithm;
use lb_plugin::output::{Format, list, percent, table};
use serde::Serialize;

use self::rows::{FlowRow, FrontendRow, Names, SkipRow, TrafficRow};
use crate::kernel::{datapath::Maps, nftables};

const OBSERVING: &str =
    "zonelb only observes on this node: another proxy chooses the backends of new connections.";

/// What to print.
#[derive(Clone, Debug, Args)]
pub struct Dump {
    /// Which table
    #[arg(default_value = "services")]
    pub table: Subject,
    /// Only this Service. A name alone matches in every namespace
    #[arg(short, long, value_name = "[NAMESPACE/]NAME")]
    pub service: Option<String>,
    /// The format
    #[arg(short, long, default_value = "table")]
    pub output: Format,
}

/// A table that can be dumped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Subject {
    /// Each frontend, with its backends and the reason for them
    Services,
    /// Each translated connection
    Flows,
    /// What the datapath has counted
    Counters,
    /// Each Service's connections and bytes, by where their backends are
    Traffic,
}

/// Reads the maps and prints them.
pub fn write(maps: &Maps, request: &Dump, out: &mut impl Write) -> Result<()> {
    let filter = request.service.as_deref();
    let observing = maps.read_settings()?.is_observing();
    let text = match (request.table, request.output) {
        (Subject::Services, format) => {
            let rows = rows::frontends(maps, &Names::read(maps, filter)?)?;
            if let Some(name) = filter {
                ensure!(!rows.is_empty(), "this node has no frontend of a Service named {name:?}");
            }
            if format == Format::Json {
                json(observing, "services", &rows)?
            } else {
                frontend_table(&rows)
            }
        }
        (Subject::Flows, format) => {
            let rows = rows::flows(maps, filter)?;
            if format == Format::Json {
                json(observing, "flows", &rows)?
            } else {
                flow_table(&rows)
            }
        }
        (Subject::Traffic, format) => {
            let rows = rows::traffic(maps, filter)?;
            if format == Format::Json {
                json(observing, "traffic", &rows)?
            } else {
                traffic_table(&rows)
            }
        }
        (Subject::Counters, format) => {
            ensure!(filter.is_none(), "the counters are for the whole node: leave out --service");
            let counters = nftables::counters(maps)?.into_iter();
            if format == Format::Json {
                json(
                    observing,
                    "counters",
                    &counters.map(|(it, count)| (it.name(), count)).collect::<BTreeMap<_, _>>(),
                )?
            } else {
                let row = |(it, count): (lb_common::Counter, u64)| {
                    [it.name().into(), count.to_string(), it.help().into()]
                };
                table(["COUNTER", "COUNT", "MEANING"], counters.map(row))
            }
        }
    };
    writeln!(out, "{text}")?;
    if observing && request.output == Format::Table {
        writeln!(out, "\n{OBSERVING}")?;
    }
    Ok(())
}

fn json(observing: bool, key: &str, rows: &impl Serialize) -> Result<String> {
    #[derive(Serialize)]
    struct Whole<'a, T> {
        #[serde(flatten)]
        rows: BTreeMap<&'a str, T>,
        observing: bool,
    }
    Ok(serde_json::to_string_pretty(&Whole { rows: [(key, rows)].into(), observing })?)
}

fn skipped(skips: &[SkipRow]) -> String {
    let Some(first) = skips.first() else { return String::new() };
    let whom = first.client.map_or("all clients".into(), |_| {
        list(skips.iter().filter_map(|it| it.client).map(|it| it.to_string()), 3)
    });
    format!(", skipped by {whom} since {}", first.since)
}

fn frontend_table(frontends: &[FrontendRow]) -> String {
    let mut lines = Vec::new();
    for row in frontends {
        let first = lines.len();
        let all = row.backends.iter().map(|backend| (backend, ""));
        let inside =
            row.in_cluster_backends.iter().flatten().map(|it| (it, ", for pods and the node"));
        lines.extend(all.chain(inside).map(|(backend, whom)| {
            let terminating = if backend.terminating { ", terminating" } else { "" };
            let mut line: [String; 7] = Default::default();
            let is_weighted =
                row.in_force.is_capped() || row.backends.iter().any(|it| !it.weighting.is_empty());
            let words = is_weighted
                .then(|| percent(backend.share))
                .into_iter()
                .chain(backend.weighting.clone());
            let share = words
                .chain(backend.connections.map(|it| format!("{it} open")))
                .map(|it| format!(", {it}"))
                .collect::<Vec<_>>()
                .concat();
            line[6] = format!(
                "{} ({}{terminating}{share}{whom}{})",
                backend.address,
                backend.locality,
                skipped(&backend.skipped)
            );
            line
        }));
        if lines.len() == first {
            lines.push([const { String::new() }; 7]);
            lines[first][6] = "-".into();
        }
        let affinity = row.affinity_seconds.map(|seconds| format!(", ClientIP {seconds}s"));
        let algorithm =
            (row.algorithm != Algorithm::RANDOM.name()).then(|| format!(", {}", row.algorithm));
        lines[first][..6].clone_from_slice(&[
            row.service.clone(),
            format!("{}/{}", row.frontend, row.protocol),
            row.kind.into(),
            format!(
                "{}{}{}",
                row.policy,
                affinity.unwrap_or_default(),
                algorithm.unwrap_or_default()
            ),
            row.in_force.words().scope.into(),
            row.in_force.words().why.into(),
        ]);
    }
    table(["SERVICE", "FRONTEND", "TYPE", "POLICY", "SCOPE", "WHY", "BACKENDS"], lines.into_iter())
}

fn flow_table(flows: &[FlowRow]) -> String {
    let line = |row: &FlowRow| {
        [
            row.service.clone().unwrap_or_else(|| "-".into()),
            row.protocol.into(),
            row.client.to_string(),
            row.frontend.to_string(),
            format!("{} ({})", row.backend, row.locality),
            row.translated_source.map_or_else(|| "-".into(), |source| source.to_string()),
            row.state.into(),
            row.path.into(),
            format!("{}s", row.expires_in_seconds),
            format!("{}s", row.age_seconds),
            row.bytes.map_or_else(|| "unknown".into(), |bytes| bytes.to_string()),
        ]
    };
    let header = [
        "SERVICE", "PROTOCOL", "CLIENT", "FRONTEND", "BACKEND", "SNAT", "STATE", "PATH", "EXPIRES",
        "AGE", "BYTES",
    ];
    table(header, flows.iter().map(line))
}

fn traffic_table(traffic: &[TrafficRow]) -> String {
    let line = |row: &TrafficRow| {
        let [connections, requests, replies] =
            [row.connections, row.request_bytes, row.reply_bytes].map(|it| it.to_string());
        [row.service.clone(), row.locality.into(), connections, requests, replies]
    };
    table(
        ["SERVICE", "LOCALITY", "CONNECTIONS", "REQUEST BYTES", "REPLY BYTES"],
        traffic.iter().map(line),
    )
}
