//! Tables for people, and JSON for scripts.

use std::collections::BTreeMap;

use anyhow::Result;
use clap::ValueEnum;
use comfy_table::{Table, presets::NOTHING};
use lb_core::text::printable;
use serde::Serialize;

/// An output format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Format {
    /// For people
    Table,
    /// For scripts
    Json,
}

/// An object at the top leaves room for more keys.
pub fn json(key: &str, value: &impl Serialize) -> Result<String> {
    Ok(serde_json::to_string_pretty(&BTreeMap::from([(key, value)]))?)
}

/// Columns under a header.
pub fn table<const N: usize>(header: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    table_of(&header, rows.map(Vec::from))
}

/// [`table`], with any number of columns.
pub fn table_of(header: &[&str], rows: impl Iterator<Item = Vec<String>>) -> String {
    let mut table = Table::new();
    table.load_style(NOTHING).set_header(header);
    // Names come from the API, and must not be able to steer the terminal.
    table.add_rows(rows.map(|row| row.into_iter().map(|cell| printable(&cell))));
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    table.trim_fmt()
}

/// A user's text as one word of a command that we suggest, for pasting into a shell.
pub fn shell_word(text: &str) -> String {
    // No name in Kubernetes begins with a dash, and one that does must not become a flag.
    let text = text.strip_prefix('-').map_or(text.into(), |rest| format!("\u{fffd}{rest}"));
    // Only a NUL cannot be quoted, and that is not printable.
    shlex::try_quote(&printable(&text)).unwrap_or_default().into_owned()
}

/// Without the noise of floating point.
pub fn rounded(value: f64) -> f64 {
    (value * 1e6).round() / 1e6 + 0.0
}

/// A share, with a decimal where that keeps it from looking like none or all.
pub fn percent(share: f64) -> String {
    let is_marginal = [0.0, 1.0].iter().any(|end| (1e-6..0.01).contains(&(share - end).abs()));
    format!("{:.*}%", usize::from(is_marginal), 100.0 * share)
}

/// Names with commas between them. A longer list ends with a count.
pub fn list<T: AsRef<str>>(names: impl IntoIterator<Item = T>, most: usize) -> String {
    let names: Vec<_> = names.into_iter().collect();
    let shown = names.iter().take(most).map(AsRef::as_ref).collect::<Vec<_>>().join(", ");
    if names.len() > most { format!("{shown} and {} more", names.len() - most) } else { shown }
}

/// Bytes a second.
pub fn rate(bytes: f64) -> String {
    size(bytes) + "/s"
}

/// Bytes.
pub fn size(bytes: f64) -> String {
    let units = [(1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB")];
    match units.into_iter().find(|(size, _)| bytes >= *size) {
        Some((size, unit)) => format!("{:.1} {unit}", bytes / size),
        None => format!("{bytes:.0} B"),
    }
}
