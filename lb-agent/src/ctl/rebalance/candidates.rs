//! Finds the connections of a Service that could move.

use std::{
    collections::{BTreeMap, HashMap, hash_map},
    net::SocketAddr,
    rc::Rc,
    time::Duration,
};

use anyhow::Result;
use lb_common::{Backend, Frontend, Protocol, ServiceId, Target, TcpState, Weighting};
use lb_core::tables::shares;

use crate::kernel::{
    datapath::{self, Maps},
    flows::{self, Flow},
    node::{Sysctls, conntrack},
};

/// When a TCP connection counts as idle.
#[derive(Clone, Copy)]
pub(super) struct Patience {
    pub silence: Duration,
    /// Whether its client must also have had a reply to its last data.
    pub awaits_reply: bool,
}

impl Patience {
    pub(super) fn is_idle(self, flow: &Flow) -> Result<bool> {
        /// Conntrack gives a connection this long while data is on its way.
        const UNACKNOWLEDGED: u32 = 300;
        let silence = match (flow.silence(datapath::now()?), flow.connection.seconds_left) {
            _ if flow.connection.protocol() != Protocol::TCP => return Ok(true),
            (Some(silence), _) => silence,
            (None, ..=UNACKNOWLEDGED) => Duration::ZERO,
            (None, left) => Duration::from_secs(
                conntrack::established_timeout(&Sysctls::default())?.saturating_sub(left).into(),
            ),
        };
        // A client acknowledges a reply, so its last segment is otherwise an empty one. The node's own
        // have only their replies followed, of which the last is then the request's acknowledgement.
        let is_asking = match flow.entries {
            [Some(requests), _] => requests.sequence.has_last_word != 0,
            [None, replies] => replies.is_some_and(|it| it.sequence.has_last_word == 0),
        };
        Ok(silence >= self.silence && !(self.awaits_reply && is_asking))
    }
}

pub(super) fn is_movable(flow: &Flow) -> bool {
    match flow.connection.protocol() {
        Protocol::TCP => flow.state() == TcpState::ESTABLISHED,
        other => other == Protocol::UDP && !flow.is_single_exchange(),
    }
}

/// A connection, with the choice that a new one from its client would have.
pub(super) struct Candidate {
    pub flow: Flow,
    pub set: u32,
    pub shares: Rc<BTreeMap<SocketAddr, f64>>,
}

impl Candidate {
    pub(super) fn backend(&self) -> SocketAddr {
        self.flow.connection.backend().into()
    }

    /// Whether new connections would no longer get its backend.
    pub(super) fn is_stray(&self) -> bool {
        !self.shares.contains_key(&self.backend())
    }
}

/// An outlier that has lost most of its share gets only probes, and so does a spare backend while there
/// is no outlier. But a client with affinity would return to either.
fn chosen(frontend: &Frontend, set: &[Backend]) -> BTreeMap<SocketAddr, f64> {
    let has_outliers = set.iter().any(|it| it.weighting.contains(Weighting::AVOIDED));
    let is_probed = |it: &Backend| {
        it.weighting.contains(Weighting::AVOIDED) && it.weight < u16::MAX / 8
            || it.weighting.contains(Weighting::SPARE) && !has_outliers
    };
    let all = set.iter().zip(shares(set));
    let all = all.filter(|it| frontend.affinity_seconds != 0 || !is_probed(it.0));
    all.map(|(backend, share)| (backend.endpoint.into(), share)).collect()
}

/// Those to a backend that is terminating are left to finish.
pub(super) fn find(maps: &Maps, service: ServiceId) -> Result<Vec<Candidate>> {
    let (mut sets, mut all) = (HashMap::<_, Rc<BTreeMap<_, _>>>::new(), Vec::new());
    flows::for_each(maps, |flow| {
        let Some(frontend) = flow.frontend.filter(|it| it.service == service && is_movable(&flow))
        else {
            return Ok(());
        };
        let set = frontend.set(flow.client(maps)?);
        let shares = match sets.entry(set.id) {
            hash_map::Entry::Occupied(known) => known.into_mut(),
            hash_map::Entry::Vacant(place) => {
                place.insert(chosen(&frontend, &maps.set(set)?).into())
            }
        };
        let target = maps
            .targets
            .get(&Target::key(&flow.connection.backend(), flow.connection.protocol()))?;
        if !shares.is_empty() && target.is_none_or(|it| it.is_terminating == 0) {
            all.push(Candidate { flow, set: set.id, shares: Rc::clone(shares) });
        }
        Ok(())
    })?;
    Ok(all)
}
