//! The likely cause, from a trace and an explanation.

use std::collections::{BTreeMap, BTreeSet};

use lb_core::correlator::{Line, Reason, TraceEvent};
use serde::Serialize;

use crate::{explain::FromNode, output::list};

#[derive(Debug, Serialize)]
pub(super) struct Verdict {
    pub code: &'static str,
    pub cause: String,
    pub next_step: String,
}

impl Verdict {
    fn of(code: &'static str, cause: impl Into<String>, next_step: impl Into<String>) -> Self {
        Self { code, cause: cause.into(), next_step: next_step.into() }
    }

    /// The commonest failure decides.
    pub(super) fn new(lines: &[Line], seen: &FromNode, node: &str) -> Self {
        let mut failures = BTreeMap::<_, Vec<_>>::new();
        for line in lines.iter().filter(|it| it.event.is_failure()) {
            failures.entry((line.event, line.reason)).or_default().push(line);
        }
        let worst = failures.into_iter().max_by_key(|(_, lines)| lines.len());
        let Some(((event, reason), lines)) = worst else {
            return Self::without_failure(lines, seen, node);
        };
        let backends: BTreeSet<_> =
            lines.iter().filter_map(|it| it.backend).map(|it| seen.backend(it)).collect();
        let backends = if backends.is_empty() { "the backend".into() } else { list(backends, 3) };
        // kube-proxy refuses in the stack, where only the objects tell why.
        match (
            event,
            reason.or(seen.refusal.filter(|_| lines.iter().all(|it| it.backend.is_none()))),
        ) {
            (_, Some(Reason::BackendReset)) => Self::of(
                "backend_refuses",
                format!(
                    "The connection is refused by {backends}, or by a firewall rule that rejects it."
                ),
                "See that the pod listens on the Service's targetPort, and not only on localhost.",
            ),
            (_, Some(reason)) => Self::of_reason(reason, node),
            (TraceEvent::LostInStack, _) => Self::of(
                "lost_on_this_node",
                format!(
                    "The packets enter the network stack of the client's node, {node}, and never leave it. A firewall rule or NetworkPolicy there drops them, or the node has no route to {backends}."
                ),
                format!(
                    "Look at the NetworkPolicies that apply, and on {node} for a rule whose counters grow: `nft list ruleset` or `iptables-save -c`."
                ),
            ),
            (TraceEvent::Stalled, _) => Self::of(
                "stalled",
                format!(
                    "The connection to {backends} opens, and then its data is sent again and again without an acknowledgement."
                ),
                "If only large transfers stall, compare the pods' MTU with that of the path, and let ICMP's \"packet too big\" through.",
            ),
            _ => Self::of(
                "unanswered",
                format!(
                    "The packets leave the client's node, and {backends} does not answer. A firewall or NetworkPolicy on the backend's node or on the way drops them, or the backend is down."
                ),
                "Look at the backend's ingress NetworkPolicies, at its node's firewall, and at the cloud's security groups.",
            ),
        }
    }

    fn of_reason(reason: Reason, node: &str) -> Self {
        let (code, next_step) = match reason {
            Reason::NoEndpoints => ("no_endpoints", "See that the Service's selector matches ready pods, and that they have its target port.".into()),
            Reason::NoLocalEndpoints => ("local_policy", format!("Run one of its pods on {node}, or replace the Local policy with trafficDistribution: PreferSameNode.")),
            Reason::SourceRange => ("source_range", "Add the client's range to spec.loadBalancerSourceRanges, or have it use the ClusterIP.".into()),
            _ => ("datapath", format!("`lbctl check` in the agent's pod on {node} says more.")),
        };
        Self::of(code, format!("On node {node}, {}.", reason.why()), next_step)
    }

    fn without_failure(lines: &[Line], seen: &FromNode, node: &str) -> Self {
        let opened = lines.iter().filter(|it| it.event == TraceEvent::Opened).count();
        match seen.refusal {
            Some(reason) if opened == 0 => Self::of_reason(reason, node),
            _ if opened == 0 => Self::of(
                "no_connections",
                "The pod has opened no connection to this Service in that time.",
                "Have it connect while this runs, or watch for longer with --for. If it did try, check the name that it resolves, and that DNS answers.",
            ),
            _ => Self::of(
                "healthy",
                format!(
                    "None in the network: the pod opened {opened} connections, and none failed."
                ),
                "Look at the application's logs, on both sides.",
            ),
        }
    }
}
