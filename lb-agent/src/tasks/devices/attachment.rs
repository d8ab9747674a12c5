//! Puts the TC programs on each device. A pod is hooked from inside where its link's other end will
//! not do: the node then sees client and backend both ways, whoever filters there.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use lb_common::{Device, DeviceFlags};
use log::{debug, warn};

use crate::kernel::{
    datapath::{
        Hooks, Maps,
        pins::{Pin, Pins},
        site::{Company, Filters, Framing, HookState, Site, Way},
    },
    node::{
        devices::Devices,
        links::{self, Link, Links},
        pods::{self, End, Search},
        sources::Sources,
        unsupported::{Cause, UnsupportedDevice},
    },
};

/// The bandwidth plugin fails if a clsact qdisc is there before it, so a new link gets none until
/// its CNI has had this long. Meanwhile its pod is hooked from inside.
const CNI_TIME: Duration = Duration::from_secs(5);
/// The same for a pod that cannot be hooked from inside, and has no Services meanwhile.
const SHORT_CNI_TIME: Duration = Duration::from_secs(1);
/// Nothing in a pod's namespace is announced to us, so its hooks are looked at this often.
const REVIEW: Duration = Duration::from_secs(10);

/// How it is with the node's devices.
#[derive(Default)]
pub(crate) struct Attachments {
    /// What the programs are to be told.
    pub table: BTreeMap<u32, Device>,
    pub unattached: usize,
    pub unsupported: Vec<UnsupportedDevice>,
}

/// Why a site does not take the programs.
struct Failure {
    error: String,
    what: String,
    /// It has earlier ones.
    is_outdated: bool,
}

pub(crate) struct Attacher {
    pub hooks: Hooks,
    maps: Arc<Maps>,
    netns_dir: PathBuf,
    /// When each device was first seen. None for those that were there before the agent.
    born: HashMap<u32, Option<Instant>>,
    /// The ends that have our programs, by key.
    inside: BTreeMap<u32, End>,
    /// The links whose other ends were last looked for, each with that end's namespace and index.
    sought: BTreeSet<(u32, Option<i32>, Option<u32>)>,
    searched_at: Option<Instant>,
    /// Why each site refuses the programs, so that it is said once.
    failures: HashMap<u32, Failure>,
}

/// What the programs inside a pod are told. Without the node's help no packet can skip its stack.
fn inside_entry(end: &End, devices: &Devices, links: &Links, sources: &Sources<'_>) -> Device {
    let of_node = devices.get(&end.via).map(|it| it.0);
    let of_node =
        of_node.or_else(|| Some(sources.device(end.via, links.get(&end.via)?))).unwrap_or_default();
    let kept = DeviceFlags::DETECTED | DeviceFlags::SEVERAL_SOURCES | DeviceFlags::BORROWS_V6;
    let flags = of_node.flags & kept | DeviceFlags::POD | DeviceFlags::SHARED;
    Device { flags, peer_netns: end.node_netns, mac_tail: end.mac_tail, ..of_node }
}

impl Attacher {
    pub(crate) fn new(mut hooks: Hooks, maps: Arc<Maps>, netns_dir: PathBuf) -> Result<Self> {
        if hooks.way(&HookState::default()) == Way::Clsact {
            hooks.prepare_inside()?;
        }
        let (born, inside, sought, failures) = Default::default();
        Ok(Self { hooks, maps, netns_dir, born, inside, sought, searched_at: None, failures })
    }

    fn is_younger(&self, index: u32, age: Duration) -> bool {
        self.born.get(&index).copied().flatten().is_some_and(|born| born.elapsed() < age)
    }

    /// Whether a clsact qdisc of ours could still be in the way of the link's CNI.
    fn is_early(&self, index: u32, hook_state: &HookState, age: Duration) -> bool {
        hook_state.way.is_none()
            && self.hooks.way(hook_state) == Way::Clsact
            && self.is_younger(index, age)
    }

    fn wants_inside(
        &self,
        index: u32,
        link: &Link,
        device: &Device,
        hook_state: &HookState,
    ) -> bool {
        let is_crowded = self.hooks.way(hook_state) == Way::Clsact
            && (link.has_ingress_qdisc || link.filters.leave_no_first_place());
        device.flags.contains(DeviceFlags::POD)
            && link.parent_netns.is_some()
            && (hook_state.company == Company::Stateful
                || is_crowded
                || self.is_early(index, hook_state, CNI_TIME))
    }

    /// Hooks a pod's link at once. On a full node a scan takes milliseconds, and the pod is waiting.
    pub(crate) fn greet(
        &mut self,
        index: u32,
        links: &Links,
        devices: &Devices,
        sources: &Sources<'_>,
    ) -> Result<()> {
        let (Some(link), Some((device, framing))) = (links.get(&index), devices.get(&index)) else {
            return Ok(());
        };
        self.born.entry(index).or_insert_with(|| Some(Instant::now()));
        let hook_state = self.hooks.hook_state(Site::on_node(index), &link.filters)?;
        if self.wants_inside(index, link, device, &hook_state) {
            let dir = self.netns_dir.clone();
            let search = Search { dir: &dir, links, peers: &|it| it == index, guests: false };
            return search.run(|end| self.attach_inside(end, devices, links, sources));
        }
        // One that has joined a bridge has its hooks already, and now takes the bridge's addresses.
        self.describe(index, device)?;
        self.hooks.attach_tc(Site::on_node(index), *framing, hook_state).map(drop)
    }

    /// Tells the programs of a device that is new or has changed, without the flags that take longer.
    fn describe(&self, key: u32, device: &Device) -> Result<()> {
        let plain = |it: &Device| Device {
            flags: it.flags - DeviceFlags::SHORTCUT - DeviceFlags::XDP,
            ..*it
        };
        if self.maps.devices.get(&key)?.as_ref().map(plain) == Some(plain(device)) {
            return Ok(());
        }
        self.maps.devices.put(&key, &plain(device))
    }

    fn attach(
        &mut self,
        index: u32,
        device: &Device,
        framing: Framing,
        held: HookState,
    ) -> Result<HookState> {
        if !held.is_hooked() {
            self.describe(index, device)?;
        }
        self.hooks.attach_tc(Site::on_node(index), framing, held)
    }

    /// For a thread in the end's namespace.
    fn attach_inside(&mut self, end: End, devices: &Devices, links: &Links, sources: &Sources<'_>) {
        let mut attach = || {
            let entry = inside_entry(&end, devices, links, sources);
            self.describe(Device::inside_key(end.mac_tail), &entry)?;
            if self.maps.devices.get(&Device::ANY_INSIDE)?.is_none() {
                self.describe(Device::ANY_INSIDE, &entry)?;
            }
            let held = self.hooks.hook_state(end.site, &Filters::read(end.site.index)?)?;
            self.hooks.attach_tc(end.site, Framing::Ethernet, held)
        };
        match attach() {
            Ok(_) => {
                self.failures.remove(&end.site.key);
                self.inside.insert(end.site.key, end);
            }
            Err(error) => {
                self.complain(end.site, &format!("the pod's end of {:?}", end.name), &error);
            }
        }
    }

    fn complain(&mut self, site: Site, what: &str, error: &anyhow::Error) {
        let error = format!("{error:#}");
        if self.failures.get(&site.key).is_none_or(|last| last.error != error) {
            warn!("cannot attach to {what}, retrying: {error}");
        }
        let is_outdated = self.hooks.is_outdated(site);
        self.failures.insert(site.key, Failure { error, what: what.into(), is_outdated });
    }

    /// The sites whose earlier programs cannot be replaced, and why not.
    pub(crate) fn outdated(&self) -> Vec<String> {
        let outdated = self.failures.values().filter(|it| it.is_outdated);
        outdated.map(|it| format!("{} ({})", it.what, it.error)).collect()
    }

    /// Whether a pod that the node has no link to has been hooked.
    pub(crate) fn has_guests(&self) -> bool {
        self.inside.keys().any(|key| pods::is_guest(*key))
    }

    /// Brings every device's hooks up to date. With `search`, pods are looked for even if nothing
    /// on the node calls for it.
    pub(crate) fn place(
        &mut self,
        links: &Links,
        devices: &Devices,
        sources: &Sources<'_>,
        search: bool,
    ) -> Result<Attachments> {
        let born = self.searched_at.map(|_| Instant::now());
        self.born.retain(|index, _| devices.contains_key(index));
        let (mut attachments, mut wanted) = (Attachments::default(), BTreeMap::new());
        // A link that changes sides gets its new hooks before it loses the old.
        for (index, (device, framing)) in devices {
            self.born.entry(*index).or_insert(born);
            match self.hooks.hook_state(Site::on_node(*index), &links[index].filters) {
                Ok(it) if self.wants_inside(*index, &links[index], device, &it) => {
                    wanted.insert(*index, it);
                }
                hook_state => {
                    self.on_node(
                        *index,
                        &links[index],
                        (device, *framing),
                        hook_state,
                        &mut attachments,
                    );
                }
            }
        }
        let sought =
            wanted.keys().map(|it| (*it, links[it].parent_netns, links[it].parent)).collect();
        let has_left = self
            .inside
            .values()
            .any(|it| !pods::is_guest(it.site.key) && !wanted.contains_key(&it.via));
        // A namespace that is still being set up may not have shown the link's other end yet.
        let is_awaited = |index: &u32| {
            self.is_younger(*index, CNI_TIME) && !self.inside.contains_key(&pods::peer_key(*index))
        };
        if search
            || has_left
            || wanted.keys().any(is_awaited)
            || sought != self.sought
            || self.searched_at.is_none_or(|it| it.elapsed() > REVIEW)
        {
            self.search(links, devices, sources, &|index| wanted.contains_key(&index))?;
            (self.sought, self.searched_at) = (sought, Some(Instant::now()));
        }
        for (index, hook_state) in wanted {
            let (link, (device, framing)) = (&links[&index], &devices[&index]);
            if self.inside.contains_key(&pods::peer_key(index)) {
                if hook_state.way.is_some() {
                    Site::on_node(index).detach(self.hooks.pins())?;
                }
            } else if !self.is_early(index, &hook_state, SHORT_CNI_TIME) {
                self.on_node(index, link, (device, *framing), Ok(hook_state), &mut attachments);
                let is_filtered = hook_state.company == Company::Stateful;
                attachments.unsupported.extend(
                    is_filtered.then(|| UnsupportedDevice::new(&link.name, Cause::PodUnreachable)),
                );
            }
        }
        for end in self.inside.values() {
            let entry = inside_entry(end, devices, links, sources);
            attachments.table.insert(Device::inside_key(end.mac_tail), entry);
            attachments.table.entry(Device::ANY_INSIDE).or_insert(entry);
        }
        attachments.unattached += self.failures.keys().filter(|key| pods::is_guest(**key)).count();
        Ok(attachments)
    }

    fn on_node(
        &mut self,
        index: u32,
        link: &Link,
        (device, framing): (&Device, Framing),
        held: Result<HookState>,
        attachments: &mut Attachments,
    ) {
        let mut device = *device;
        match held.and_then(|held| self.attach(index, &device, framing, held)) {
            Ok(hook_state) => {
                self.failures.remove(&index);
                if hook_state.company != Company::Nobody {
                    device.flags.remove(DeviceFlags::SHORTCUT);
                }
                attachments.unsupported.extend(
                    hook_state.is_behind.then(|| UnsupportedDevice::new(&link.name, Cause::Behind)),
                );
            }
            // One that has gone since the scan has been announced, and is no fault.
            Err(error) if links::has_gone(index, &error) => {
                return debug!("{:?} has gone: {error:#}", link.name);
            }
            Err(error) => {
                device.flags.remove(DeviceFlags::SHORTCUT);
                attachments.unattached += 1;
                self.complain(Site::on_node(index), &format!("{:?}", link.name), &error);
            }
        }
        attachments.table.insert(index, device);
    }

    /// Hooks the guests and the `wanted` pods from inside, and no others.
    fn search(
        &mut self,
        links: &Links,
        devices: &Devices,
        sources: &Sources<'_>,
        wanted: &(dyn Fn(u32) -> bool + Sync),
    ) -> Result<()> {
        let (pinned, dir) = (device_keys(self.hooks.pins())?, self.netns_dir.clone());
        let peers = |index| wanted(index) || pinned.contains(&pods::peer_key(index));
        let mut kept = BTreeSet::new();
        self.inside.clear();
        Search { dir: &dir, links, peers: &peers, guests: true }.run(|end| {
            if pods::is_guest(end.site.key) || wanted(end.via) {
                kept.insert(end.site.key);
                self.attach_inside(end, devices, links, sources);
            } else if let Err(error) = end.site.detach(self.hooks.pins()) {
                warn!("cannot detach from the pod's end of {:?}: {error:#}", end.name);
            }
        })?;
        self.failures.retain(|key, _| devices.contains_key(key) || kept.contains(key));
        let pins = self.hooks.pins().list()?.into_iter();
        let mut lost = pins.filter(
            |pin| matches!(pin, Pin::Device(_, key) if pin.is_inside() && !kept.contains(key)),
        );
        lost.try_for_each(|pin| self.hooks.pins().remove(pin))
    }

    /// Detaches from the node's devices that are no longer to have hooks.
    pub(crate) fn retain(&self, devices: &Devices) -> Result<()> {
        let keys = device_keys(self.hooks.pins())?.into_iter();
        let mut stale =
            keys.filter(|key| !Device::is_inside_key(*key) && !devices.contains_key(key));
        stale.try_for_each(|index| Site::on_node(index).detach(self.hooks.pins()))
    }
}

/// The keys of the sites that have anything pinned.
fn device_keys(pins: &Pins) -> Result<BTreeSet<u32>> {
    let key = |pin| if let Pin::Device(_, key) = pin { Some(key) } else { None };
    Ok(pins.list()?.into_iter().filter_map(key).collect())
}

/// Removes every hook that is pinned or marked, and first those of the sockets.
pub(crate) fn detach_all(pins: &Pins, netns_dir: &Path) -> Result<()> {
    pins.finish_replacing()?;
    let all = pins.list()?;
    all.iter()
        .filter(|pin| matches!(pin, Pin::Socket(..)))
        .try_for_each(|pin| pins.remove(*pin))?;
    let keys = device_keys(pins)?;
    if all.iter().any(|pin| pin.is_inside() && pin.is_mark()) {
        let (links, mut outcome) = (links::scan()?.links, Ok(()));
        let peers = |index| keys.contains(&pods::peer_key(index));
        Search { dir: netns_dir, links: &links, peers: &peers, guests: true }.run(|end| {
            outcome = std::mem::replace(&mut outcome, Ok(())).and(end.site.detach(pins));
        })?;
        outcome?;
    }
    let mut on_node = keys.into_iter().filter(|key| !Device::is_inside_key(*key));
    on_node.try_for_each(|index| Site::on_node(index).detach(pins))?;
    pins.list()?.into_iter().try_for_each(|pin| pins.remove(pin))
}
