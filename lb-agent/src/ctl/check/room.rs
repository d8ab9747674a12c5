//! The findings about what the tables have had no room for.

use std::{collections::HashMap, net::IpAddr, time::Duration};

use anyhow::Result;
use bytemuck::Zeroable;
use lb_common::{Shares, StatusKind, StatusLine, Worth};

use super::{Outcome, list};
use crate::kernel::datapath::{self, Maps, drops::Drops};

/// A drop fails the check for this long, and is then a warning until the second time has passed.
const RECENT: [Duration; 2] = [Duration::from_secs(30), Duration::from_mins(10)];

pub(super) fn services(maps: &Maps) -> Result<Outcome> {
    let left_out = maps.statuses(StatusKind::LEFT_OUT)?;
    let Some(first) = left_out.first() else { return Outcome::ok("all fit in the tables") };
    let more = match (first.among as usize).saturating_sub(left_out.len()) {
        0 => String::new(),
        more => format!(" and {more} more"),
    };
    let (names, sizes) = (list(left_out.iter().map(StatusLine::text), ", "), maps.sizes());
    Outcome::failed(
        format!(
            "left out or out of date, as they do not fit in the tables or are past the limit for one Service: {names}{more}"
        ),
        &format!(
            "raise --max-frontends from {} or --max-backends from {}",
            sizes.max_frontends, sizes.max_backends
        ),
    )
}

pub(super) fn sizes(maps: &Maps) -> Result<Option<Outcome>> {
    let reasons = maps.statuses(StatusKind::SIZE)?;
    let detail = list(reasons.iter().map(StatusLine::text), "; ");
    (!reasons.is_empty())
        .then(|| Outcome::warning(detail, "remove the cause, and restart lb-agent to try again"))
        .transpose()
}

pub(super) fn counting(maps: &Maps) -> Result<Option<Outcome>> {
    let causes = maps.statuses(StatusKind::COUNTING)?;
    let detail =
        format!("some traffic is not counted: {}", list(causes.iter().map(StatusLine::text), "; "));
    (!causes.is_empty()).then(|| Outcome::warning(detail, "raise --max-backends")).transpose()
}

/// Only established flows count, as all others make way.
pub(super) fn flows(maps: &Maps) -> Result<Outcome> {
    let (now, sizes) = (datapath::now()?, maps.sizes());
    let (mut shares, mut pods, mut outside) = (Shares::zeroed(), HashMap::new(), 0);
    maps.for_each_flow(|flow| match flow.worth(now) {
        Worth::Established if flow.id.is_outside() => outside += 1,
        Worth::Established => {
            let share = flow.share_by(flow.request.arrives_on);
            *shares.of(share) += 1;
            shares.total += 1;
            pods.insert(share.0, (share, IpAddr::from(flow.client.addr)));
        }
        _ => {}
    })?;
    let (mut faults, mut flags) = (Vec::new(), Vec::new());
    let of_pods = format!("{} of {} from pods", shares.total, sizes.max_flows);
    let of_others = format!("{outside} of {} from other hosts", sizes.max_outside_flows);
    if i64::from(shares.total) >= i64::from(sizes.max_flows) {
        faults.push("the flow table for pods is full".into());
    } else {
        for (share, pod) in pods.into_values() {
            if !shares.admit(share, sizes.max_flows) {
                let held = shares.of(share);
                faults
                    .push(format!("the flow table is full for the pod {pod}, which holds {held}"));
            }
        }
        faults.sort();
    }
    flags.extend((!faults.is_empty()).then_some("--max-flows"));
    if outside >= sizes.max_outside_flows {
        faults.push("the flow table for other hosts is full".into());
        flags.push("--max-outside-flows");
    }
    let established = format!("established: {of_pods}, {of_others}");
    if faults.is_empty() {
        return Outcome::ok(established);
    }
    let remedy = format!("raise {}; `lbctl dump flows` shows who holds them", flags.join(" and "));
    Outcome::failed(format!("{}; {established}", faults.join("; ")), &remedy)
}

pub(super) fn drops(maps: &Maps) -> Result<Outcome> {
    let mut drops = Drops::read(maps)?;
    drops.retain(|it| it.age < RECENT[1]);
    if drops.is_empty() {
        return Outcome::ok(
            "none in the last ten minutes, apart from drops by a Service's own policy",
        );
    }
    let detail = list(drops.iter().map(|it| format!("{} s ago, {it}", it.age.as_secs())), "; ");
    let remedy = list(drops.iter().map(Drops::remedy), "; ");
    if drops.iter().any(|it| it.age < RECENT[0]) {
        Outcome::failed(detail, &remedy)
    } else {
        Outcome::warning(detail, &remedy)
    }
}
