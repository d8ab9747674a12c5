//! A statement as a table, as CSV, as JSON and as a page.

use std::io::Write;

use anyhow::Result;
use lb_core::{text::printable, traffic_stats::Nearness};
use maud::{Markup, html};
use serde_json::{Value, json};

use super::{
    period::shown,
    statement::{Row, Statement, TIME},
};
use crate::{
    bill::{page::frame, timeline},
    output::{percent, rounded, size, table_of},
};

const CLASSES: [(Nearness, &str); 5] = [
    (Nearness::CrossZone, "Cross-zone"),
    (Nearness::CrossRegion, "Cross-region"),
    (Nearness::Internet, "Internet"),
    (Nearness::SameZone, "Same zone"),
    (Nearness::Unknown, "Unknown"),
];

fn header(statement: &Statement) -> Vec<String> {
    let currency = |it: &String| format!("Cost, {it}");
    let cost =
        statement.price.as_ref().map(|it| it.currency.as_ref().map_or("Cost".into(), currency));
    [statement.by.name().into()]
        .into_iter()
        .chain(CLASSES.map(|it| it.1.into()))
        .chain(cost)
        .collect()
}

fn cells(row: &Row) -> Vec<String> {
    let cost = row.cost.map(|it| format!("{it:.2}"));
    [row.name.clone()]
        .into_iter()
        .chain(CLASSES.map(|it| size(row.bytes.of(it.0))))
        .chain(cost)
        .collect()
}

fn period(statement: &Statement) -> String {
    let period = statement.history.period;
    format!("From {} to {}.", shown(period.start, TIME), shown(period.end, TIME))
}

pub(super) fn table(statement: &Statement) -> String {
    let header: Vec<_> = header(statement).iter().map(|it| it.to_uppercase()).collect();
    let rows = statement.rows.iter().chain([&statement.total]).map(cells);
    format!(
        "{}\n{}",
        table_of(&header.iter().map(String::as_str).collect::<Vec<_>>(), rows),
        period(statement)
    )
}

/// A spreadsheet would run what begins like a formula, and turn 007 into 7 and 2026-11 into a date.
/// It leaves alone what follows an apostrophe.
fn as_text(name: &str) -> String {
    let name = printable(name);
    let word = name.trim();
    let is_number = word.starts_with(|it: char| it.is_ascii_digit() || it == '.')
        && word.chars().all(|it| it.is_ascii_digit() || "-+.,/:%eE".contains(it));
    let is_truth = ["true", "false"].iter().any(|it| word.eq_ignore_ascii_case(it));
    if word.starts_with(['=', '+', '-', '@']) || is_number || is_truth {
        format!("'{name}")
    } else {
        name
    }
}

pub(super) fn csv(statement: &Statement, out: &mut impl Write) -> Result<()> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    let classes = CLASSES.map(|it| format!("{}_bytes", it.0.name()));
    writer.write_record(
        [as_text(statement.by.name())].into_iter().chain(classes).chain(["cost".into()]),
    )?;
    for Row { name, bytes, cost } in &statement.rows {
        let cost = cost.map(|it| format!("{it:.6}")).unwrap_or_default();
        let classes = CLASSES.map(|it| format!("{:.0}", bytes.of(it.0)));
        writer.write_record([as_text(name)].into_iter().chain(classes).chain([cost]))?;
    }
    Ok(out.write_all(&writer.into_inner()?)?)
}

pub(super) fn json(statement: &Statement) -> Value {
    #[expect(clippy::cast_possible_truncation, reason = "bytes are whole")]
    let row = |Row { name, bytes, cost }: &Row| {
        let mut row = json!({ statement.by.name(): name, "key": name, "cost": cost });
        for (class, _) in CLASSES {
            row[format!("{}_bytes", class.name())] = (bytes.of(class).round() as i64).into();
        }
        row
    };
    let history = &statement.history;
    let [from, until] =
        [history.period.start, history.period.end].map(|it| shown(it, "%Y-%m-%dT%H:%M:%SZ"));
    json!({
        "by": statement.by.name(), "from": from, "until": until, "source": history.source,
        "covered_share": rounded(history.covered), "partial": history.is_partial,
        "rows": statement.rows.iter().map(row).collect::<Vec<_>>(), "total": row(&statement.total),
        "price": statement.price, "notes": statement.notes,
    })
}

pub(super) fn page(statement: &Statement) -> Markup {
    let Statement { total, history, .. } = statement;
    let line = |row| {
        html! { tr { @for (at, cell) in cells(row).iter().enumerate() { td.number[at > 0] { (printable(cell)) } } } }
    };
    let body = html! {
        p.quiet { (period(statement)) }
        .figures {
            @if let Some((price, cost)) = statement.price.as_ref().zip(total.cost) {
                div { strong { (price.money(cost)) } "in all" }
            }
            div { strong { (size(total.bytes.cross_zone)) } "between zones, of " (size(total.bytes.total())) }
            div { strong { (percent(history.covered)) } "of the period is covered" }
        }
        @for note in &statement.notes { p.note { (printable(note)) } }
        @if !history.timeline.is_empty() {
            h2 { "Over time, in UTC" }
            (timeline::render(&history.timeline, size))
        }
        h2 { "By " (statement.by.name()) }
        table {
            tr { @for (at, cell) in header(statement).iter().enumerate() { th.number[at > 0] { (cell) } } }
            @for row in &statement.rows { (line(row)) }
            tfoot { (line(total)) }
        }
    };
    frame("The network bill", &body)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_stay_text_in_a_spreadsheet() {
        for name in ["=1+1", " @SUM(A1)", "-2", "+x", "007", "1e5", "2026-11", "TRUE"] {
            assert_eq!(as_text(name), format!("'{name}"));
        }
        for name in ["shop/api", "a -> b", "3scale", "(none)", "e1"] {
            assert_eq!(as_text(name), name);
        }
    }
}
