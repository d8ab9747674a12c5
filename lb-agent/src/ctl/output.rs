//! Tables for people, and JSON for scripts.

use std::collections::BTreeMap;

use anyhow::Result;
use clap::ValueEnum;
use comfy_table::{Table, presets::NOTHING};
use serde::Serialize;

use crate::text::printable;

/// An output format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Format {
    /// For people
    Table,
    /// For scripts
    Json,
}

/// An object at the top leaves room for more keys.
pub(super) fn json(key: &str, value: &impl Serialize) -> Result<String> {
    Ok(serde_json::to_string_pretty(&BTreeMap::from([(key, value)]))?)
}

pub(super) fn table<const N: usize>(
    header: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> String {
    let mut table = Table::new();
    table.load_style(NOTHING).set_header(header);
    // Names come from the API, and must not be able to steer the terminal.
    table.add_rows(rows.map(|row| row.map(|cell| printable(&cell))));
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    table.trim_fmt()
}
