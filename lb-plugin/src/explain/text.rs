//! The explanations, for people.

use std::{collections::BTreeSet, fmt::Display, io::Write};

use anyhow::Result;
use lb_common::Algorithm;
use lb_core::{model::Policy, text::printable};

use super::{
    findings::{Finding, Severity},
    report::{EndpointRow, PortReport, Report, ViewRow},
    routing::Prediction,
};
use crate::output::{list, percent, table};

/// How many names fit in a cell.
const IN_CELL: usize = 4;

fn or_dash(text: Option<&str>) -> String {
    text.filter(|it| !it.is_empty()).unwrap_or("-").into()
}

fn write_notes(notes: &[String], out: &mut impl Write) -> Result<()> {
    Ok(notes.iter().try_for_each(|note| writeln!(out, "{}", printable(note)))?)
}

/// What cannot be placed must not look as if it stayed in its zone.
fn crossing(known: f64, unknown: f64) -> String {
    match (known > 0.0, unknown > 0.0) {
        (_, false) => percent(known),
        (false, true) if unknown > 0.999 => "unknown".into(),
        (false, true) => format!("unknown, at most {}", percent(unknown)),
        (true, true) => format!("{} to {}", percent(known), percent(known + unknown)),
    }
}

fn requested(report: &Report) -> String {
    let it = &report.requested;
    let setting = |key, value: &dyn Display| {
        format!("{key}: {value}{}", if it.by_default.contains(&key) { " (default)" } else { "" })
    };
    let parts = [
        it.traffic_distribution.as_ref().map(|value| format!("trafficDistribution: {value}")),
        it.topology_mode.as_ref().map(|value| format!("topology-mode: {value}")),
        (it.internal_traffic_policy == Policy::Local)
            .then(|| "internalTrafficPolicy: Local".into()),
        (it.external_traffic_policy == Policy::Local)
            .then(|| "externalTrafficPolicy: Local".into()),
        it.max_overload.map(|value| setting("max-overload", &value)),
        it.prefer.as_ref().map(|value| setting("prefer", value)),
        (it.algorithm != Algorithm::RANDOM.name()).then(|| setting("algorithm", &it.algorithm)),
        it.slow_start_seconds.map(|value| setting("slow-start", &format_args!("{value}s"))),
        it.demand.as_ref().map(|value| format!("demand: {value}")),
    ];
    let parts: Vec<_> = parts.into_iter().flatten().collect();
    let written = if parts.is_empty() { "nothing".into() } else { parts.join(", ") };
    if report.tried.is_empty() {
        written
    } else {
        format!("{} (as if; today {written})", report.tried.join(", "))
    }
}

fn view_line(view: &ViewRow) -> [String; 6] {
    let backends = view.backends.iter().map(|it| {
        if view.in_force.is_capped() {
            format!("{} ({})", it.address.ip(), percent(it.share))
        } else {
            it.address.ip().to_string()
        }
    });
    [
        or_dash(view.zone.as_deref()),
        list(&view.nodes, IN_CELL),
        view.in_force.words().scope.into(),
        view.in_force.words().why.into(),
        crossing(view.cross_zone_share, view.unknown_share),
        or_dash(Some(&list(backends, IN_CELL))),
    ]
}

fn endpoint_line(it: &EndpointRow) -> [String; 7] {
    [
        it.address.ip().to_string(),
        or_dash(it.pod.as_deref()),
        or_dash(it.node.as_deref()),
        or_dash(it.zone.as_deref()),
        match it.measured_load {
            None => format!("{:.2}x", it.load),
            Some(measured) => {
                format!("{measured:.2}x measured, {:.2}x predicted", it.predicted_load)
            }
        },
        if it.used { "in" } else { "out" }.into(),
        it.why.clone(),
    ]
}

fn prediction(it: &Prediction) -> String {
    let mut parts = Vec::new();
    parts.extend(
        (it.cross_zone_share > 0.0 || it.unknown_share == 0.0 && it.lost_share < 1.0)
            .then(|| format!("{} of connections cross zones", percent(it.cross_zone_share))),
    );
    parts.extend(
        (it.unknown_share > 0.0).then(|| {
            format!("{} may cross zones, as one end has no zone", percent(it.unknown_share))
        }),
    );
    parts.extend(
        (it.lost_share > 0.0).then(|| format!("{} are dropped or refused", percent(it.lost_share))),
    );
    let hottest = it.hottest_endpoint.zip(it.hottest_load);
    parts.extend(hottest.map(|(at, load)| {
        format!("the hottest endpoint, {}, gets {load:.2} times the mean load", at.ip())
    }));
    parts.join("; ")
}

/// It has no port numbers, so that ports that are routed alike are shown once.
fn port_text(port: &PortReport) -> String {
    let mut parts = Vec::new();
    if !port.in_force.is_empty() {
        parts.push(table(
            ["ZONE", "NODES", "SCOPE", "WHY", "CROSS-ZONE", "BACKENDS"],
            port.in_force.iter().map(view_line),
        ));
    }
    if !port.endpoints.is_empty() {
        parts.push(table(
            ["ENDPOINT", "POD", "NODE", "ZONE", "LOAD", "USE", "WHY"],
            port.endpoints.iter().map(endpoint_line),
        ));
    }
    let before = port
        .before
        .as_ref()
        .map(|it| format!("As it is:  {}.\n", prediction(it)))
        .unwrap_or_default();
    parts.extend(
        port.prediction.as_ref().map(|it| format!("{before}Predicted: {}.", prediction(it))),
    );
    let needed = port
        .replicas_needed
        .iter()
        .flatten()
        .map(|(zone, count)| printable(&format!("{count} in {zone}")));
    parts.extend(port.replicas_needed.as_ref().map(|_| {
        format!("Replicas that each zone needs for its clients: {}.", list(needed, usize::MAX))
    }));
    parts.join("\n\n")
}

fn write_finding(finding: &Finding, out: &mut impl Write) -> Result<()> {
    let mark = if finding.severity == Severity::Warning { "WARNING" } else { "info" };
    writeln!(out, "{mark:<8} {}", printable(&finding.message))?;
    writeln!(out, "{:8} Fix: {}", "", printable(&finding.fix))?;
    for line in &finding.snippet {
        writeln!(out, "{:10} {}", "", printable(line))?;
    }
    Ok(())
}

pub(super) fn write_one(report: &Report, out: &mut impl Write) -> Result<()> {
    writeln!(out, "Service:   {}", printable(&report.service))?;
    writeln!(out, "Requested: {}\n", printable(&requested(report)))?;
    let texts: Vec<_> = report.ports.iter().map(|port| (port, port_text(port))).collect();
    for alike in texts.chunk_by(|a, b| a.1 == b.1 && a.0.family == b.0.family) {
        let ports: Vec<_> =
            alike.iter().map(|(it, _)| format!("{}/{}", it.port, it.protocol)).collect();
        writeln!(
            out,
            "In force for {} over {}:\n{}\n",
            ports.join(", "),
            alike[0].0.family,
            alike[0].1
        )?;
    }
    report.findings.iter().try_for_each(|finding| write_finding(finding, out))?;
    if !report.findings.is_empty() {
        writeln!(out)?;
    }
    Ok(())
}

pub(super) fn write_each(
    reports: impl Iterator<Item = Report>,
    notes: &[String],
    out: &mut impl Write,
) -> Result<()> {
    for report in reports {
        write_one(&report, out)?;
    }
    write_notes(notes, out)
}

/// A Service's row has the worst of its ports.
fn audit_line(report: &Report) -> [String; 6] {
    let scopes: BTreeSet<_> = report
        .ports
        .iter()
        .flat_map(|it| &it.in_force)
        .map(|it| it.in_force.words().scope)
        .collect();
    let figure = |of: fn(&Prediction) -> f64, show: fn(&Prediction) -> String| {
        let worst = |when: fn(&PortReport) -> &Option<Prediction>| {
            let badness = |it: &&Prediction| (it.lost_share >= 1.0, of(it));
            let all = report.ports.iter().filter_map(|it| when(it).as_ref());
            all.reduce(|a, b| if badness(&b) > badness(&a) { b } else { a })
                .map(|it| if it.lost_share < 1.0 { show(it) } else { "DOWN".into() })
        };
        let before = worst(|it| &it.before).map(|it| format!("{it} -> ")).unwrap_or_default();
        before + &or_dash(worst(|it| &it.prediction).as_deref())
    };
    let mut seen = BTreeSet::new();
    let codes = report.findings.iter().map(|it| it.code).filter(|it| seen.insert(*it));
    [
        report.service.clone(),
        requested(report),
        or_dash(Some(&list(scopes, usize::MAX))),
        figure(
            |it| it.cross_zone_share + it.unknown_share,
            |it| crossing(it.cross_zone_share, it.unknown_share),
        ),
        figure(
            |it| it.hottest_load.unwrap_or(0.0),
            |it| it.hottest_load.map_or("-".into(), |load| format!("{load:.2}x")),
        ),
        or_dash(Some(&list(codes, usize::MAX))),
    ]
}

pub(super) fn write_audit(
    reports: impl Iterator<Item = Report>,
    notes: &[String],
    out: &mut impl Write,
) -> Result<()> {
    let (mut lines, mut warnings) = (Vec::new(), Vec::new());
    for mut report in reports {
        lines.push(audit_line(&report));
        report.findings.retain(|it| it.severity == Severity::Warning);
        warnings.extend((!report.findings.is_empty()).then_some((report.service, report.findings)));
    }
    if lines.is_empty() {
        return Ok(writeln!(out, "There is no Service in this namespace (-A looks in all).")?);
    }
    writeln!(
        out,
        "{}\n",
        table(
            ["SERVICE", "REQUESTED", "IN FORCE", "CROSS-ZONE", "HOTTEST", "FINDINGS"],
            lines.into_iter()
        )
    )?;
    warnings.sort_by_key(|(_, findings)| findings[0].rank());
    for (service, findings) in warnings {
        writeln!(out, "{}", printable(&service))?;
        findings.iter().try_for_each(|finding| write_finding(finding, out))?;
        writeln!(out)?;
    }
    writeln!(out, "Name a Service for its nodes, its endpoints and every fix.")?;
    write_notes(notes, out)
}
