//! Flows that have to leave their backend: it has gone dark, or `lbctl rebalance` says so.

use aya_ebpf::{macros::map, maps::LruHashMap};
use lb_common::{Asker, Flow, FlowId, PortId, Protocol};

use crate::{
    pick::dark::{self, Caller},
    sys::{
        global::global,
        maps::{self, Table},
    },
};

/// When each of them opened, which tells it from the next with its id.
#[map(name = "evicted")]
static EVICTED: LruHashMap<FlowId, u64> = LruHashMap::with_max_entries(1, 0);

global! {
    pub fn is_evicted[check_eviction](flow: &Flow) -> bool {
        EVICTED.entry(&{ flow.id }).is_some_and(|opened_at| *opened_at == flow.opened_at)
    }
}

#[inline(always)]
pub fn caller(flow: &Flow) -> Caller {
    let asker = if flow.id.is_outside() { Asker::OUTSIDE } else { Asker::POD };
    let link = flow.share_by(flow.request.arrives_on).0;
    Caller { addr: flow.client.addr, link, asker, protocol: flow.protocol }
}

/// A flow that was given a dark backend, for lack of another, stays.
#[inline(always)]
pub fn must_move_udp(flow: &Flow) -> bool {
    is_evicted(flow)
        || maps::settings().is_some_and(lb_common::Settings::fails_over) && has_gone_dark(flow)
}

global! {
    fn has_gone_dark[check_udp_backend](flow: &Flow) -> bool {
        flow.port != PortId::NONE && dark::is_dark_since(&caller(flow), &flow.backend, flow.opened_at)
    }
}

global! {
    /// Tells of a SYN that goes to the flow's backend, or of the answer.
    pub fn note_handshake[note_flow_handshake](flow: &Flow, is_answer: u64) -> () {
        if flow.protocol != Protocol::TCP || flow.port == PortId::NONE {
        } else if is_answer == 0 {
            dark::asked(&caller(flow), &flow.backend);
        } else {
            dark::answered(&caller(flow), &flow.backend);
        }
    }
}
