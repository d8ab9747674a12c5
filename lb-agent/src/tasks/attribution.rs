//! The thread that keeps the tables that say what traffic counts for, and tells the ledger of the
//! Services that have gone. Services work without it, so routing never waits for it.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::mpsc::{Receiver, RecvTimeoutError, Sender},
    time::Duration,
};

use anyhow::Result;
use lb_common::{Headless, Name, ServiceId, StatusKind};
use lb_core::{
    cluster::{Cluster, SharedService},
    model::ObjectName,
    peers::PeerTable,
    tables::service_id,
    targets::Targets,
    usage::ServiceName,
};
use log::warn;

use super::{books::Books, usage};
use crate::kernel::datapath::Maps;

const RETRY: Duration = Duration::from_secs(5);
/// After a start it has every endpoint to write, and changes to routing must get the CPUs first.
const NICENESS: i32 = 10;

pub(crate) enum Input {
    Services(Changes),
    Peers(PeerTable),
}

/// What a sync has seen change. The first has every Service.
#[derive(Default)]
pub(crate) struct Changes {
    zone: Option<Box<str>>,
    services: BTreeMap<ObjectName, Option<SharedService>>,
}

impl Changes {
    pub(crate) fn of(cluster: &Cluster, touched: BTreeSet<ObjectName>) -> Self {
        let share = |name| (cluster.share(&name), name);
        Self {
            zone: cluster.viewpoint().zone.map(Into::into),
            services: touched.into_iter().map(share).map(|(it, name)| (name, it)).collect(),
        }
    }
}

struct Writer<'a> {
    maps: &'a Maps,
    usage: Sender<usage::Input>,
    targets: Targets,
    /// The names of zones that have been written.
    written_zones: Option<BTreeMap<u32, Name>>,
    /// The Services that an earlier agent has left something of, until the first changes have come.
    inherited: BTreeSet<ServiceId>,
}

impl<'a> Writer<'a> {
    fn adopt(books: &'a Books, usage: Sender<usage::Input>, node: &str) -> Result<Self> {
        let maps @ Maps { targets: table, headless, .. } = &*books.maps;
        let (mut keys, mut inherited): (_, BTreeSet<_>) =
            (Vec::new(), books.with(|ledger, _| ledger.services().collect())?);
        table.for_each(|key, _| keys.push(*key))?;
        headless.for_each(|id, _| _ = inherited.insert(*id))?;
        let (capacity, limits) = (table.max_entries() as usize, maps.capacity().limits());
        Ok(Self {
            maps,
            usage,
            targets: Targets::adopt(node, keys, capacity, limits),
            written_zones: None,
            inherited,
        })
    }

    /// After an error, it can be given the same changes again.
    fn write(&mut self, Changes { zone, services }: &Changes) -> Result<()> {
        self.targets.update(zone.as_deref(), services);
        // Each name is there before anything counts under it.
        self.name_zones(zone.as_deref())?;
        self.name_services(services)?;
        self.targets.flush(|key, target| match target {
            Some(target) => self.maps.targets.put(key, target),
            None => self.maps.targets.delete(key),
        })
    }

    fn name_zones(&mut self, own: Option<&str>) -> Result<()> {
        let zones = self.targets.zones().iter().map(|(code, name)| (u32::from(*code), &**name));
        let zones = zones.chain(own.map(|zone| (Maps::OWN_ZONE, zone)));
        let zones = zones.map(|(code, name)| (code, Name::new(name))).collect();
        if self.written_zones.as_ref() != Some(&zones) {
            self.maps.zones.replace_all(&zones)?;
            self.written_zones = Some(zones);
        }
        Ok(())
    }

    fn name_services(&mut self, all: &BTreeMap<ObjectName, Option<SharedService>>) -> Result<()> {
        let (mut gone, mut headless) = (self.inherited.clone(), Vec::new());
        for (name, shared) in all {
            let id = service_id(name);
            match shared {
                Some(shared) if shared.service.is_headless() => headless.push((id, name)),
                _ => self.maps.headless.delete(&id)?,
            }
            _ = if shared.is_some() { gone.remove(&id) } else { gone.insert(id) };
        }
        gone.iter().try_for_each(|id| self.maps.headless.delete(id))?;
        if !gone.is_empty() {
            let deleted = all.iter().filter(|it| it.1.is_none());
            let names = deleted.map(|(it, _)| (service_id(it), ServiceName::new(it, false)));
            // The ledger may be busy, and the next Service's targets must not wait for it.
            self.usage.send(usage::Input::Gone(gone, names.collect()))?;
        }
        self.inherited.clear();
        headless.into_iter().try_for_each(|(id, name)| {
            let (namespace, service) = (Name::new(&name.namespace), Name::new(&name.name));
            self.maps.headless.put(&id, &Headless { namespace, service })
        })
    }
}

/// Follows the changes until their sender has gone.
pub(crate) fn run(
    books: &Books,
    usage: Sender<usage::Input>,
    node: &str,
    changes: &Receiver<Input>,
) -> Result<()> {
    // SAFETY: it changes only this thread's priority. If it fails, the thread runs as before.
    unsafe { libc::nice(NICENESS) };
    let mut writer = Writer::adopt(books, usage, node)?;
    let (mut pending, mut wait, mut reported) = (None::<Changes>, Duration::MAX, None);
    loop {
        let first = match changes.recv_timeout(wait) {
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
            first => first.ok(),
        };
        for input in first.into_iter().chain(changes.try_iter()) {
            match input {
                Input::Peers(peers) => writer.targets.set_peers(peers),
                Input::Services(Changes { zone, services }) => {
                    let pending = pending.get_or_insert_default();
                    pending.zone = zone;
                    pending.services.extend(services);
                }
            }
        }
        let Some(pending) = &mut pending else { continue };
        let failure = writer.write(pending).err().map(|error| format!("{error:#}"));
        wait = if failure.is_some() { RETRY } else { Duration::MAX };
        if failure.is_none() {
            pending.services.clear();
        }
        let causes: BTreeSet<_> = writer.targets.refusals().chain(failure).collect();
        if reported.as_ref() != Some(&causes) {
            for cause in causes.difference(&reported.unwrap_or_default()) {
                warn!("some traffic is not counted: {cause} (raise --max-backends)");
            }
            books.maps.report_status(StatusKind::COUNTING, &causes);
            reported = Some(causes);
        }
    }
}
