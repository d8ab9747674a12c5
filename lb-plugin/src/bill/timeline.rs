//! The traffic that leaves its zone over time, as stacked bars.

use lb_core::{overload::real, traffic_stats::Nearness};
use maud::{Markup, html};

use super::volume::Volume;

const CLASSES: [(Nearness, &str, &str); 4] = [
    (Nearness::CrossZone, "across", "between zones"),
    (Nearness::CrossRegion, "regional", "between regions"),
    (Nearness::Internet, "public", "internet"),
    (Nearness::Unknown, "unplaced", "unknown"),
];
const PLOT: [f64; 2] = [850.0, 160.0];
const MARGIN: [f64; 2] = [90.0, 34.0];
const MOST_LABELS: usize = 7;

/// One stretch of time.
#[derive(Clone, Debug)]
pub(super) struct Bar {
    pub label: String,
    /// None if nothing is known of it.
    pub volume: Option<Volume>,
}

pub(super) fn render(bars: &[Bar], unit: fn(f64) -> String) -> Markup {
    let ([width, height], [left, top]) = (PLOT, MARGIN);
    let sum: Volume = bars.iter().filter_map(|it| it.volume).sum();
    let largest =
        bars.iter().filter_map(|it| it.volume).map(|it| it.far() + it.unknown).fold(1.0, f64::max);
    let (step, every) = (width / real(bars.len().max(1)), bars.len().div_ceil(MOST_LABELS).max(1));
    let round = |it: f64| format!("{it:.1}");
    let bar = |x: f64, label: &str, volume: Volume| {
        let mut y = top + height;
        let parts = CLASSES.map(|(class, style, words)| {
            let size = height * volume.of(class) / largest;
            y -= size;
            (y, size, style, format!("{label}: {} {words}", unit(volume.of(class))))
        });
        html! {
            @for (y, size, style, words) in parts.iter().filter(|it| it.1 > 0.0) {
                rect.(style) x=(round(x + 0.08 * step)) y=(round(*y)) width=(round(0.84 * step)) height=(round(*size)) { title { (words) } }
            }
        }
    };
    html! {
        svg role="img" aria-label="The traffic that leaves its zone, over time" viewBox=(format!("0 0 {} {}", left + width + 20.0, top + height + 26.0)) {
            @for (at, (_, style, words)) in CLASSES.iter().filter(|it| it.0 == Nearness::CrossZone || sum.of(it.0) > 0.0).enumerate() {
                rect.(style) x=(left + 150.0 * real(at)) y="4" width="12" height="12" {}
                text.legend x=(left + 150.0 * real(at) + 18.0) y="14" { (words) }
            }
            @for share in [0.0, 0.5, 1.0] {
                @let y = top + height * (1.0 - share);
                line x1=(left) x2=(left + width) y1=(y) y2=(y) {}
                text.axis.side x=(left - 8.0) y=(y + 4.0) { (unit(largest * share)) }
            }
            @for (at, Bar { label, volume }) in bars.iter().enumerate() {
                @let x = left + step * real(at);
                @if let Some(volume) = volume { (bar(x, label, *volume)) } @else {
                    rect.gap x=(round(x)) y=(top) width=(round(step)) height=(height) { title { (label) ": no data" } }
                }
                @if at % every == 0 { text.axis x=(round(x + step / 2.0)) y=(top + height + 18.0) { (label) } }
            }
        }
    }
}
