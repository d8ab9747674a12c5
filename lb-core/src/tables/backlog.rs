//! The Services that have not been written, and what each waits for.

use std::collections::{BTreeMap, BTreeSet};

use log::{info, warn};

use super::{Capacity, plan::NoRoom};
use crate::{cluster::Cluster, model::ObjectName};

#[derive(Default)]
pub(super) struct Backlog {
    /// Services that wait for their turn, each with its ticket.
    queue: BTreeMap<ObjectName, u64>,
    last_ticket: u64,
    /// Services that fit once the retired sets have gone.
    pub awaiting_sets: BTreeSet<ObjectName>,
    /// Services that do not fit until another one shrinks or goes.
    pub awaiting_room: BTreeSet<ObjectName>,
    /// Services that have been reported as not fitting.
    pub reported: BTreeSet<ObjectName>,
}

impl Backlog {
    /// A Service that is in the queue already keeps its place.
    pub(super) fn enqueue(&mut self, names: impl IntoIterator<Item = ObjectName>) {
        for name in names {
            self.last_ticket += 1;
            self.queue.entry(name).or_insert(self.last_ticket);
        }
    }

    pub(super) fn dequeue(&mut self, name: &ObjectName) {
        self.queue.remove(name);
    }

    pub(super) fn has_queue(&self) -> bool {
        !self.queue.is_empty()
    }

    /// Takes Services from the head of the queue, until their `work` has used the `budget` up.
    pub(super) fn take_turns(
        &mut self,
        budget: usize,
        work: impl Fn(&ObjectName) -> usize,
    ) -> Vec<ObjectName> {
        let mut in_turn: Vec<_> = self.queue.iter().map(|(name, ticket)| (ticket, name)).collect();
        in_turn.sort_unstable();
        let mut spent = 0;
        let taken = in_turn.into_iter().map_while(|(_, name)| {
            (spent < budget).then(|| {
                spent += work(name);
                name.clone()
            })
        });
        let taken: Vec<_> = taken.collect();
        for name in &taken {
            self.dequeue(name);
        }
        taken
    }

    /// Whether a Service's entries are not as the cluster has them, for good or for a moment.
    pub(super) fn has(&self, name: &ObjectName) -> bool {
        self.queue.contains_key(name)
            || self.awaiting_sets.contains(name)
            || self.reported.contains(name)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.queue.is_empty() && self.awaiting_sets.is_empty() && self.reported.is_empty()
    }

    /// Takes in how the writing of a Service has gone.
    pub(super) fn note(
        &mut self,
        cluster: &Cluster,
        name: ObjectName,
        outcome: Result<(), NoRoom>,
        capacity: Capacity,
    ) {
        self.awaiting_room.remove(&name);
        self.awaiting_sets.remove(&name);
        match outcome {
            Ok(()) => {
                if self.reported.remove(&name) && cluster.service(&name).is_some() {
                    info!("Service {name} fits now and is programmed");
                }
            }
            Err(NoRoom::UntilRetiredSetsGo) => {
                self.awaiting_sets.insert(name);
            }
            Err(room) => {
                if self.reported.insert(name.clone()) {
                    warn!("Service {name} {}", complaint(cluster, &name, room, capacity));
                }
                if room == NoRoom::Now {
                    self.awaiting_room.insert(name);
                }
            }
        }
    }
}

fn complaint(cluster: &Cluster, name: &ObjectName, room: NoRoom, capacity: Capacity) -> String {
    let (limits, Capacity { frontends, backends }) = (capacity.limits(), capacity);
    let past = "is past the limit for one Service, does not fit and is left as it was";
    match room {
        NoRoom::AddressPairs(pairs) => format!(
            "{past}: its ports times its addresses and source ranges come to {pairs}, and {} are \
             allowed (split it, or raise --max-frontends to {})",
            limits.address_pairs,
            4 * pairs
        ),
        NoRoom::EndpointPairs(pairs) => {
            let slices = cluster.named_slices(name);
            let largest = slices.iter().max_by_key(|(_, it)| it.ports.len() * it.endpoints.len());
            format!(
                "{past}: its ports times their endpoints come to {pairs}, and {} are allowed; its \
                 largest EndpointSlice is {} (split the Service, or raise --max-backends to {})",
                limits.endpoint_pairs,
                ObjectName::new(&name.namespace, largest.map_or("", |it| &it.0)),
                4 * pairs
            )
        }
        _ => format!(
            "does not fit in the tables and is left as it was until there is room (raise \
             --max-frontends from {frontends} or --max-backends from {backends})"
        ),
    }
}
