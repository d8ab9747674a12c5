//! Finds the zones that are dark, and those that lose packets.

use std::collections::{BTreeMap, BTreeSet};

use lb_core::health::{Ailment, Evidence};

use super::{
    backends::Ports,
    problem::{Kind, Problem, State},
};
use crate::{fleet::Survey, output::percent};

/// Each pair has those that are down, and all.
#[derive(Default)]
struct Signs {
    agents: [usize; 2],
    nodes: [usize; 2],
    dark: BTreeSet<std::net::IpAddr>,
    is_skipped: bool,
    /// Whether another zone finds any of them dark. Its own nodes could not say so if it were.
    is_dark_from_afar: bool,
    answers: bool,
}

const fn add(counts: &mut [usize; 2], is_down: bool) {
    *counts = [counts[0] + is_down as usize, counts[1] + 1];
}

impl Signs {
    fn words(&self) -> String {
        let some =
            |[down, all]: [usize; 2], what| (down > 0).then(|| format!("{down} of {all} {what}"));
        let backends = match (self.dark.len(), self.is_skipped) {
            (0, _) => None,
            (1, true) => Some("1 backend is skipped".into()),
            (1, false) => Some("1 backend answers no SYN".into()),
            (count, true) => Some(format!("{count} backends are skipped")),
            (count, false) => Some(format!("{count} backends answer no SYN")),
        };
        let parts = [
            some(self.nodes, "Nodes are not ready"),
            some(self.agents, "agents are silent"),
            backends,
        ];
        parts.into_iter().flatten().collect::<Vec<_>>().join(", and ")
    }
}

pub(super) fn dark(survey: &Survey, ports: &Ports) -> Vec<Problem> {
    let mut zones = BTreeMap::<_, Signs>::new();
    let answered = survey.answers.iter().map(|it| (it.zone.as_deref(), false));
    for (zone, is_down) in answered.chain(survey.absent.iter().map(|it| (it.zone.as_deref(), true)))
    {
        add(&mut zones.entry(zone).or_default().agents, is_down);
    }
    for (_, node) in &survey.nodes {
        add(&mut zones.entry(node.zone.as_deref()).or_default().nodes, node.is_down);
    }
    for (address, seen) in ports.values().flatten() {
        let signs = zones.entry(seen.zone()).or_default();
        signs.dark.extend(seen.is_dark().then(|| address.ip()));
        signs.is_skipped |= seen.is_avoided_as(Ailment::Dark);
        signs.is_dark_from_afar |= seen.is_dark_from_afar();
        signs.answers |= seen.answers(true);
    }
    let has_strays = zones.remove(&None).is_some_and(|it| it.agents[0] > 0);
    let is_dark = |it: &Signs| {
        let are_all_down = |[down, all]: [usize; 2]| down > 0 && down == all;
        // If no agent answers, the fault is more likely on the way to them.
        let is_silent = are_all_down(it.agents) && !survey.answers.is_empty();
        let needed = if has_strays && it.agents[1] == 0 { 1 } else { 2 };
        !it.answers
            && (is_silent
                || are_all_down(it.nodes)
                || it.is_dark_from_afar && it.dark.len() >= needed)
    };
    let dark = zones.into_iter().filter(|it| is_dark(&it.1));
    dark.filter_map(|(zone, it)| Some(Problem::new(Kind::Zone, zone?, State::Dark, it.words())))
        .collect()
}

/// A zone's losses show at both ends of its traffic. So the worst zone is blamed, and the rest are
/// judged without it.
pub(super) fn lossy(survey: &Survey, is_lit: impl Fn(Option<&str>) -> bool) -> Vec<Problem> {
    let all = survey.answers.iter().flat_map(|node| {
        node.backends.iter().map(|it| ([it.zone.as_deref(), node.zone.as_deref()], it))
    });
    let mut left: Vec<_> = all
        .filter(|(ends, it)| ends.iter().all(|it| is_lit(*it)) && it.ailment != Some(Ailment::Dark))
        .collect();
    let mut found = Vec::new();
    loop {
        let judge = |zone: &str| {
            let own = || left.iter().filter(|it| it.0.contains(&Some(zone)));
            let share = own().map(|it| it.1.evidence).reduce(Evidence::and)?.lossy(false)?;
            let backends = |is_inside: bool, losses: f64| {
                let some = own().filter(|it| {
                    (it.0[0] == Some(zone) || !is_inside) && it.1.evidence.losses >= losses
                });
                some.map(|it| it.1.address.ip()).collect::<BTreeSet<_>>().len()
            };
            // One backend of several may have a bad link of its own.
            let is_alone = backends(true, 0.0) == 1 && backends(true, 0.5) == 1;
            (backends(false, 0.5) >= 2 || is_alone).then_some((share, backends(true, 0.5)))
        };
        let zones: BTreeSet<_> = left.iter().flat_map(|it| it.0).flatten().collect();
        let judged = zones.into_iter().filter_map(|zone| Some((zone, judge(zone)?)));
        let Some((zone, (share, _))) =
            judged.max_by(|a, b| a.1.0.total_cmp(&b.1.0).then(a.1.1.cmp(&b.1.1)))
        else {
            return found;
        };
        let detail = format!("{} of the requests to it or from it are sent again", percent(share));
        found.push(Problem::new(Kind::Zone, zone, State::Lossy, detail));
        left.retain(|it| !it.0.contains(&Some(zone)));
    }
}
