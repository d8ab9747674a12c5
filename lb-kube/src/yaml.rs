//! Limits for the YAML that comes in ConfigMaps.

use serde_saphyr::Options;

/// More than the ranges that a ConfigMap has room for.
const MOST_VALUES: usize = 100_000;

/// Options under which aliases make `text` at most about twice as long.
pub fn bounded(text: &str) -> Options {
    let mut options = serde_saphyr::options! {
        with_snippet: false,
        emit_comments: false,
        budget: serde_saphyr::budget! {
            max_depth: 16,
            max_nodes: MOST_VALUES,
            max_total_scalar_bytes: 2 * text.len() + 64,
            max_recorded_anchor_events: text.len().min(MOST_VALUES),
            max_recorded_anchor_bytes: 2 * text.len(),
        },
    };
    options.alias_limits.max_total_replayed_events = text.len().min(MOST_VALUES);
    options
}
