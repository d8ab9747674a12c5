//! What the reader of a sample must know of the whole, in sentences.

use std::collections::{BTreeMap, BTreeSet};

use super::sample::Sample;
use crate::{
    fleet::Silent,
    output::{list, percent, rate, shell_word},
};

fn by_cause(agents: &[Silent]) -> impl Iterator<Item = String> {
    let mut by_cause = BTreeMap::<_, Vec<_>>::new();
    for Silent { agent, why } in agents {
        by_cause.entry(why).or_default().push(agent);
    }
    by_cause.into_iter().map(|(why, agents)| format!("{}: {why}.", list(agents, 50)))
}

impl Sample {
    pub(super) fn notes(&self) -> Vec<String> {
        [self.of_gaps(), self.of_routing(), self.of_costs(), self.of_scope()].concat()
    }

    fn of_gaps(&self) -> Vec<String> {
        let mut notes = Vec::new();
        if self.partial {
            let (missing, all) = (self.unanswered.len(), self.unanswered.len() + self.agents);
            notes.push(format!(
                "The totals are partial: the traffic of {missing} of {all} nodes is missing."
            ));
        }
        notes.extend(by_cause(&self.unanswered).chain(by_cause(&self.interrupted)));
        notes.extend((!self.dark_zones.is_empty()).then(|| {
            format!("Zone {} is dark or has no agent that answers, so there is no advice on replicas until it is back. `status` says more.", list(&self.dark_zones, 10))
        }));
        let unknown = self.total.bytes_per_second.unknown;
        if unknown > 0.0 {
            notes.push(format!(
                "{} may or may not cross zones, as the client's node or the other end has no zone.",
                rate(unknown)
            ));
        }
        let bytes = self.total.bytes_per_second;
        notes.extend(self.unattributed_bytes_per_second.filter(|it| *it > 0.0).map(|rest| {
            format!(
                "Another {}, or {} of what leaves or enters the nodes, is not attributed. It is headers of tunnels and of offloaded segments, and other protocols.",
                rate(rest),
                percent(rest / (rest + bytes.total() - bytes.same_node))
            )
        }));
        notes
    }

    fn of_routing(&self) -> Vec<String> {
        let when = if self.observing == 0 { "" } else { " once zonelb is the proxy" };
        let outdated = self.services.iter().filter(|it| it.outdated_bytes_per_second > 0.0);
        let mut notes = Vec::new();
        for row in outdated.take(5) {
            let (name, old) = (&row.service, row.outdated_bytes_per_second);
            let share = percent((old / row.bytes_per_second.cross_zone.max(1.0)).min(1.0));
            let (old, word) = (rate(old), shell_word(name));
            notes.push(format!(
                "{name}: {share} of its cross-zone traffic, {old}, is on older connections that `rebalance {word}` would move{when}."
            ));
        }
        match self.observing {
            0 => {}
            1 if self.agents == 1 => notes.push(
                "zonelb only observes on this node: another proxy chooses the backends.".into(),
            ),
            some => notes.push(format!(
                "zonelb only observes on {some} of {} nodes: another proxy chooses their backends.",
                self.agents
            )),
        }
        notes
    }

    fn of_costs(&self) -> Vec<String> {
        let Some(price) = &self.price else { return Vec::new() };
        let mut notes = vec![format!(
            "Costs are for a month of 730 hours at the rates of these {} s. {}",
            (self.seconds * 10.0).round() / 10.0,
            price.origin()
        )];
        let is_billed = |cost: Option<f64>| cost.is_some_and(|it| it > 0.0);
        let jobs = self.clients.iter().filter(|it| it.job && is_billed(it.traffic.monthly_cost));
        let jobs: BTreeSet<_> = jobs.map(|it| &it.client).collect();
        if !jobs.is_empty() {
            notes.push(format!(
                "A Job costs and saves that much only if it runs all month: {}.",
                list(jobs, 10)
            ));
        }
        notes
    }

    fn of_scope(&self) -> Vec<String> {
        let services = self.namespace.iter().map(|it| {
            format!(
                "This covers the Services of the namespace {it}, and what its pods send to no Service. With -A it covers all, and with --client {} all that those pods send.",
                shell_word(it)
            )
        });
        let clients = self.client.iter().map(|it| format!("This covers the client {it} alone."));
        services.chain(clients).collect()
    }
}
