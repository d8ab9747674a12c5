//! A sample, as one page that loads nothing and runs nothing.

use std::collections::BTreeSet;

use jiff::Timestamp;
use lb_core::{text::printable, traffic_stats::Nearness};
use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::{
    sample::{Sample, ServiceRow, ZoneRow},
    table::{service_name, way},
    timeline,
};
use crate::output::{percent, rate};

const ROWS: usize = 15;
/// A larger matrix could not be read, and shows the busiest zones.
const ZONES: usize = 12;
const CELL: [usize; 2] = [150, 64];
const MARGIN: [usize; 2] = [170, 52];

/// A whole page.
pub(super) fn frame(title: &str, body: &Markup) -> Markup {
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                title { (title) }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body { h1 { (title) } (body) }
        }
    }
}

pub(super) fn render(sample: &Sample, now: Timestamp) -> Markup {
    let (total, bytes) = (&sample.total, sample.total.bytes_per_second);
    let saving = sample.changes.iter().map(|it| it.saved).sum();
    let cost = sample.price.as_ref().zip(total.monthly_cost).filter(|it| it.1 > 0.0);
    let body = html! {
        p.quiet {
            (format!("Measured on {} nodes for {:.0} s, until {}. ", sample.agents, sample.seconds, now.strftime("%Y-%m-%d %H:%M UTC")))
            @if sample.price.is_none() { "There are no costs, as the Nodes' cloud is not known. Pass --price-per-gb to get them." }
        }
        .figures {
            @if let Some((price, cost)) = cost {
                div { strong { (price.money(cost)) " a month" } "in all, with " (rate(bytes.cross_zone)) " between zones" }
            } @else {
                div { strong { (total.or_unknown(rate(bytes.cross_zone))) } "between zones" }
            }
            div { strong.good { (sample.saving(saving)) } "saved by the changes below" }
            div {
                strong { (total.or_unknown(percent(total.cross_zone_share))) }
                "of " (rate(bytes.total())) " crosses zones"
            }
        }
        @for note in sample.notes() { p.note { (printable(&note)) } }
        h2 { "What to change" }
        (changes(sample))
        @if !sample.timeline.is_empty() {
            h2 { "Timeline, in UTC" }
            (timeline::render(&sample.timeline, rate))
        }
        h2 { "By namespace" }
        (sums(sample, "Client's namespace", &sample.namespaces))
        h2 { "From zone to zone" }
        (matrix(sample))
        h2 { "Services and other destinations" }
        (sums(sample, "Service", &sample.services))
        h2 { "Clients" }
        (clients(sample))
    };
    frame("Cross-zone traffic", &body)
}

fn changes(sample: &Sample) -> Markup {
    html! {
        @if sample.changes.is_empty() { p { "No change was found that would save anything." } }
        ol.changes {
            @for change in sample.changes.iter().take(ROWS) {
                li {
                    h3 {
                        (printable(&change.service)) ": " (printable(&change.title()))
                        @if change.saved_bytes_per_second > 0.0 { span.good { "saves " (sample.saving(change.saved)) } }
                    }
                    pre { (change.command()) }
                    p.risky[change.is_risky()] { b { "Risk. " } (printable(&change.risk())) }
                }
            }
        }
        (more(sample.changes.len()))
    }
}

fn more(count: usize) -> Markup {
    html! { @if count > ROWS { p.quiet { (count - ROWS) " smaller ones are left out." } } }
}

fn matrix(sample: &Sample) -> Markup {
    let mut zones = BTreeSet::new();
    for zone in sample.zones.iter().flat_map(|it| [&it.client_zone, &it.backend_zone]) {
        zones.extend((zones.len() < ZONES).then_some((zone.is_none(), zone)));
    }
    let zones: Vec<_> = zones.into_iter().map(|it| it.1).collect();
    let largest = sample.zones.iter().map(|it| it.bytes_per_second).fold(1.0, f64::max);
    let ([width, height], [left, top]) = (CELL, MARGIN);
    let label = |zone: &Option<String>| {
        let name = printable(zone.as_deref().unwrap_or("unknown"));
        let cut = name.char_indices().rev().nth(17).map(|it| it.0).filter(|at| *at > 0);
        html! { (cut.map_or(name.clone(), |at| format!("…{}", &name[at..]))) title { (name) } }
    };
    let cell = |x: usize, y: usize, from, to| {
        let rows: Vec<&ZoneRow> = sample
            .zones
            .iter()
            .filter(|it| (&it.client_zone, &it.backend_zone) == (from, to))
            .collect();
        let bytes = rows.iter().map(|it| it.bytes_per_second).sum::<f64>() + 0.0;
        let is = |locality| rows.iter().any(|it| it.locality == locality);
        let cost = rows.iter().filter_map(|it| it.monthly_cost).reduce(|a, b| a + b);
        let priced = |words: &str| cost.map_or(words.into(), |it| format!("{it:.2} a month"));
        let (class, caption) = match () {
            () if is(Nearness::Unknown) => ("unplaced", "may cross zones".into()),
            () if is(Nearness::CrossZone) => ("across", priced("across zones")),
            () if is(Nearness::CrossRegion) => ("regional", priced("across regions")),
            () if is(Nearness::Internet) => ("public", priced("")),
            () if is(Nearness::SameZone) => ("within", "in the zone".into()),
            () => ("unplaced", String::new()),
        };
        html! {
            rect.(class) x=(x) y=(y) width=(width - 4) height=(height - 4) rx="5" fill-opacity=(format!("{:.2}", 0.08 + 0.52 * (bytes / largest).min(1.0))) {}
            text.value x=(x + width / 2) y=(y + 27) { (rate(bytes)) }
            text x=(x + width / 2) y=(y + 46) { (caption) }
        }
    };
    let size = [left + width * zones.len(), top + height * zones.len()];
    html! {
        svg role="img" aria-label="The traffic from each client zone to each backend zone" viewBox=(format!("0 0 {} {}", size[0], size[1])) width=(size[0]) {
            text.axis x=(left + width * zones.len() / 2) y="14" { "to backends in" }
            text.axis.side x=(left - 12) y=(top - 12) { "from clients in" }
            @for (at, from) in zones.iter().enumerate() {
                text.value x=(left + width * at + width / 2) y=(top - 12) { (label(from)) }
                text.value.side x=(left - 12) y=(top + height * at + 35) { (label(from)) }
                @for (column, to) in zones.iter().enumerate() { (cell(left + width * column, top + height * at, *from, *to)) }
            }
        }
    }
}

fn cost_header(sample: &Sample) -> Markup {
    html! {
        @if let Some(price) = &sample.price {
            th.number { "A month" @if let Some(currency) = &price.currency { ", " (currency) } }
        }
    }
}

fn sums(sample: &Sample, title: &str, rows: &[ServiceRow]) -> Markup {
    html! {
        table {
            tr {
                th { (title) } th.number { "All traffic" } th.number { "Cross-zone" } th.number { "Share" }
                @for (_, name) in sample.further() { th.number { (name[..1]) (name[1..].to_lowercase()) } }
                (cost_header(sample))
            }
            @for row in rows.iter().take(ROWS) {
                @let bytes = row.bytes_per_second;
                tr {
                    td { (printable(&service_name(&row.service, row.headless))) }
                    td.number { (rate(bytes.total())) }
                    @for cell in [rate(bytes.cross_zone), percent(row.cross_zone_share)] { td.number { (row.or_unknown(cell)) } }
                    @for (class, _) in sample.further() { td.number { (rate(bytes.of(class))) } }
                    @if let Some(cost) = sample.cost(row.monthly_cost) { td.number { (row.cost_or_unknown(cost)) } }
                }
            }
        }
        (more(rows.len()))
    }
}

fn clients(sample: &Sample) -> Markup {
    let rows: Vec<_> =
        sample.clients.iter().filter(|it| it.traffic.locality != Nearness::SameZone).collect();
    html! {
        table {
            tr { th { "Client" } th { "Service" } th { "Zones" } th.number { "Traffic" } (cost_header(sample)) }
            @for row in rows.iter().take(ROWS) {
                tr {
                    @for cell in [&row.client, &service_name(&row.service, row.headless), &way(&row.traffic)] { td { (printable(cell)) } }
                    td.number { (rate(row.traffic.bytes_per_second)) }
                    @if let Some(cost) = sample.cost(row.traffic.monthly_cost) { td.number { (cost) } }
                }
            }
        }
        (more(rows.len()))
    }
}
