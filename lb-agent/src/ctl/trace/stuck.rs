//! Finds connections that have worked, and whose packets have not got through since the trace began.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use lb_common::{Entry, Event, EventKind, SECOND, ServiceId, Target, Tracer, Tuple};
use lb_core::correlator::{Step, TraceEvent};

use crate::kernel::datapath::{self, Maps};

/// No packet takes this long to cross a stack.
const STUCK: u64 = SECOND / 10;

pub(super) struct Scanner {
    since: u64,
    /// What the receiver had acknowledged at the last scan, of each direction that was retransmitting.
    acked: HashMap<Tuple, u32>,
    told: HashSet<(Tuple, u64)>,
}

/// On the backend's node a connection is no Service's, but its backend is.
fn event(maps: &Maps, entry: &Entry) -> Result<Event> {
    let (backend, protocol) = (entry.backend(), entry.key.protocol);
    let own = Target::new(entry.service, entry.place);
    let target = if entry.service == ServiceId::NONE {
        maps.targets.get(&Target::key(&backend, protocol))?
    } else {
        None
    };
    let Target { service, place, .. } = target.unwrap_or(own);
    let (client, frontend, locality) = (entry.client(), entry.frontend(), place.locality);
    Ok(Event {
        service,
        client,
        frontend,
        backend,
        protocol,
        locality,
        kind: EventKind::HANDED,
        detail: 0,
    })
}

impl Scanner {
    pub(super) fn new() -> Result<Self> {
        Ok(Self { since: datapath::now()?, acked: HashMap::new(), told: HashSet::new() })
    }

    pub(super) fn scan(&mut self, maps: &Maps, wish: &Tracer) -> Result<Vec<Step>> {
        let (now, mut suspects, mut found) = (datapath::now()?, Vec::new(), Vec::new());
        let is_swallowed = |it: &Entry| !it.in_stack.is_empty() && it.silence(now) >= STUCK;
        maps.cache.for_each(|_, bucket| {
            let recent = bucket.iter().filter(|it| it.heard_at > self.since);
            suspects.extend(
                recent.filter(|it| is_swallowed(it) || it.sequence.is_retransmitting != 0).copied(),
            );
        })?;
        let before = std::mem::take(&mut self.acked);
        for sender in suspects {
            let receiver = maps.entry(&sender.translated.reversed())?;
            let acked = receiver.filter(|it| it.sequence.is_known != 0).map(|it| it.sequence.acked);
            let acked = acked.filter(|it| *it != sender.sequence.sent);
            self.acked.extend(acked.map(|it| (sender.key, it)));
            // What is for the node itself never comes out.
            let kind = if is_swallowed(&sender) && !maps.is_own(sender.translated.dst)? {
                TraceEvent::LostInStack
            } else if acked.is_some() && acked == before.get(&sender.key).copied() {
                TraceEvent::Stalled
            } else {
                continue;
            };
            let counting = Some(sender).filter(Entry::is_counting).or(receiver);
            let Some(entry) =
                counting.filter(|it| it.progress.is_answered != 0 && !it.progress.is_closed())
            else {
                continue;
            };
            let event = event(maps, &entry)?;
            if event.service != ServiceId::NONE
                && wish.wants(&event)
                && self.told.insert((entry.key, entry.opened_at))
            {
                found.push(Step::new(kind, event));
            }
        }
        Ok(found)
    }
}
