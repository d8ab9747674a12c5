//! What a drain will do, before it does.

use std::io::Write;

use anyhow::Result;
use lb_core::overload::real;

use crate::{explain::Effect, output::table};

pub(super) fn write(effects: &[Effect], zone: &str, out: &mut impl Write) -> Result<()> {
    let mut section = |title: String, header: [&str; 3], rows: Vec<[String; 3]>| {
        if rows.is_empty() {
            Ok(())
        } else {
            writeln!(out, "{title}\n{}\n", table(header, rows.into_iter()))
        }
    };
    let row = |it: &Effect, last: String| {
        [format!("{} {}", it.service, it.port), format!("{} of {}", it.in_zone, it.ready), last]
    };
    let mut moving: Vec<_> =
        effects.iter().filter(|it| it.left > 0 && !it.is_wholly_local).collect();
    moving.sort_by(|a, b| b.hottest_growth.total_cmp(&a.hottest_growth));
    let load = |it: &Effect| {
        format!(
            "{:.2}x on average, and {:.2}x on the busiest",
            real(it.left + it.in_zone) / real(it.left),
            it.hottest_growth
        )
    };
    section(
        format!("These Service ports will send no new connections to zone {zone}:"),
        ["SERVICE", "ENDPOINTS THERE", "LOAD ON THE OTHER ZONES' ENDPOINTS"],
        moving.into_iter().map(|it| row(it, load(it))).collect(),
    )?;
    let why = |it: &Effect| match it.local_policy {
        _ if it.left == 0 && !it.is_wholly_local => {
            Some("its only ready endpoints are in drained zones".into())
        }
        policy => policy.map(|it| format!("{it} is Local")),
    };
    section(
        format!("These will go on using zone {zone}:"),
        ["SERVICE", "ENDPOINTS THERE", "WHY"],
        effects.iter().filter_map(|it| Some(row(it, why(it)?))).collect(),
    )?;
    if effects.is_empty() {
        writeln!(out, "No Service has a ready endpoint that is known to be in zone {zone}.")?;
    }
    Ok(out.flush()?)
}
