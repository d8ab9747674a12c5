//! The Services that could not be written, and what each waits for.

use std::collections::BTreeSet;

use log::{info, warn};

use super::{Capacity, installed::NoRoom};
use crate::{cluster::Cluster, model::ObjectName};

#[derive(Default)]
pub struct Backlog {
    /// Services to look at again in the next sync, touched or not.
    pub due: BTreeSet<ObjectName>,
    /// Services that do not fit until another one shrinks or goes.
    pub waiting: BTreeSet<ObjectName>,
    /// Services that have been reported as not fitting.
    pub reported: BTreeSet<ObjectName>,
}

impl Backlog {
    /// Takes in how the writing of a Service has gone.
    pub fn note(
        &mut self,
        cluster: &Cluster,
        name: ObjectName,
        outcome: Result<(), NoRoom>,
        capacity: Capacity,
    ) {
        self.waiting.remove(&name);
        match outcome {
            Ok(()) => {
                if self.reported.remove(&name) && cluster.service(&name).is_some() {
                    info!("Service {name} fits now and is programmed");
                }
            }
            Err(NoRoom::UntilRetiredSetsGo) => {
                self.due.insert(name);
            }
            Err(room) => {
                if self.reported.insert(name.clone()) {
                    let Capacity { frontends, backends } = capacity;
                    warn!(
                        "Service {name} does not fit in the tables and is left as it was until \
                         there is room (raise --max-frontends from {frontends} or --max-backends \
                         from {backends})"
                    );
                }
                if room == NoRoom::Now {
                    self.waiting.insert(name);
                }
            }
        }
    }
}
