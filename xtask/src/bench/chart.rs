//! A bar for each rate that is compared with kube-proxy's nftables mode.

use std::fmt::Write;

use anyhow::Result;

use super::NFTABLES;
use crate::report::Report;

const LABELS: f64 = 300.0;
const BARS: f64 = 380.0;
const ROW: f64 = 24.0;
const TOP: f64 = 40.0;

pub(super) fn svg(report: &Report) -> Result<String> {
    let rows = report
        .comparisons
        .iter()
        .filter(|row| row.against == NFTABLES && !row.measure.contains("Services"));
    let scale = BARS / rows.clone().map(|row| row.ratio[2]).fold(1.0, f64::max);
    let (mut body, mut y) = (String::new(), TOP);
    for row in rows {
        let [low, median, high] = row.ratio.map(|ratio| LABELS + ratio * scale);
        writeln!(
            body,
            r##"<text x="{:.0}" y="{text:.0}" text-anchor="end">{}</text><rect x="{LABELS}" y="{y:.0}" width="{:.1}" height="16" fill="#4c8ed9"/><path d="M{low:.1} {:.0}H{high:.1}" stroke="#123"/><text x="{:.1}" y="{text:.0}">{:.2}x</text>"##,
            LABELS - 8.0,
            row.measure,
            median - LABELS,
            y + 8.0,
            high + 6.0,
            row.ratio[1],
            text = y + 12.0,
        )?;
        y += ROW;
    }
    Ok(format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="740" height="{height}" font-family="sans-serif" font-size="12" fill="#123">
<rect width="740" height="{height}" fill="#fff"/>
<text x="12" y="20" font-size="14">zonelb's rate over kube-proxy's in nftables mode (dashed): medians and quartiles, on veth</text>
{body}<path d="M{:.1} 32V{y}" stroke="#c33" stroke-dasharray="4 3"/>
</svg>
"##,
        LABELS + scale,
        height = y + 8.0,
    ))
}
