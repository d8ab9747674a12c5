//! The pinned maps: their names, sizes and layouts.

use std::{
    path::{Path, PathBuf},
    sync::Mutex,
    thread,
};

use anyhow::{Context, Result, bail};
use aya::maps::{Map, MapData, PerCpuArray};
use bytemuck::Pod;
use lb_common::{
    Addr, AddressFlags, Affinity, AffinityKey, Backend, BackendKey, Client, ConfigMapPart,
    Connection, Counter, Device, Endpoint, Flow, FlowId, FlowRef, FragmentKey, FragmentTarget,
    Frontend, FrontendKey, Headless, HealthCheck, LAYOUT_VERSION, MemberKey, Name, Pairing,
    Passage, PortId, PortInfo, Protocol, RangeKey, ServiceId, SetRef, Settings, Shares, Sieve,
    Silence, SocketKey, SocketPeer, Standing, Target, Tracer, Tuple,
};

use super::{
    Table, TrafficMap, events,
    growth::{self, Growth},
    name::MapName,
    traffic,
};

fn size(range: std::ops::RangeInclusive<i64>) -> clap::builder::RangedI64ValueParser<u32> {
    clap::value_parser!(u32).range(range)
}

/// The sizes of the tables that users can set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::Args)]
#[command(next_help_heading = "Table sizes")]
pub struct Sizes {
    /// Frontends: one for each address, port and protocol of each Service
    #[arg(long, value_name = "N", default_value_t = Self::DEFAULT.max_frontends, value_parser = size(1..=1 << 24))]
    pub max_frontends: u32,
    /// Backends: one for each endpoint in use, for each port of its Service
    #[arg(long, value_name = "N", default_value_t = Self::DEFAULT.max_backends, value_parser = size(1..=1 << 24))]
    pub max_backends: u32,
    /// Flows from this node's pods
    #[arg(long, value_name = "N", default_value_t = Self::DEFAULT.max_flows, value_parser = size(1..=1 << 23))]
    pub max_flows: u32,
    /// Flows from other hosts. They have a table of their own, so a flood cannot starve pods
    #[arg(long, value_name = "N", default_value_t = Self::DEFAULT.max_outside_flows, value_parser = size(1..=1 << 23))]
    pub max_outside_flows: u32,
    /// Clients remembered for session affinity. When it is full, the one that has been idle longest is forgotten
    #[arg(long, value_name = "N", default_value_t = Self::DEFAULT.max_affinity, value_parser = size(1024..=1 << 24))]
    pub max_affinity: u32,
}

impl Sizes {
    /// Enough for 50,000 Services with ten endpoints each.
    pub const DEFAULT: Self = Self {
        max_frontends: 131_072,
        max_backends: 524_288,
        max_flows: 262_144,
        max_outside_flows: 262_144,
        max_affinity: 65_536,
    };
}

/// Pinned too, but with values for each CPU or each socket, and so not a [`Table`].
const COUNTERS: MapName = MapName("counters");
const TCP_SOCKETS: MapName = MapName("tcp_sockets");
/// An earlier release has not pinned these, so they are opened only by what needs them.
const NODE_RANGES: MapName = MapName("node_ranges");
const SOURCES: MapName = MapName("sources");
const UDP_CONNECTIONS: MapName = MapName("udp_connections");
const SHARES: MapName = MapName("shares");
pub(super) const LAST_DROPS: MapName = MapName("last_drops");
pub(super) const STATUSES: MapName = MapName("notices");
/// Only the programs use these.
const UNREAD: [&str; 4] = ["held", "recent", "budget", "rotations"];

/// What the kernel's sieve holds.
pub(super) struct SieveCopy {
    pub table: Table<u32, u64>,
    pub words: Vec<u64>,
    /// How many more keys it may get before half of them could be out of date.
    pub allowance: u32,
}

macro_rules! maps {
    ($sizes:ident; $($(#[$doc:meta])* $name:ident: $key:ty => $value:ty = $size:expr,)* ; $($(#[$later_doc:meta])* $later:ident: $later_key:ty => $later_value:ty = $later_size:expr,)*) => {
        /// The maps under one pin directory. They work whether or not an agent is running.
        pub struct Maps {
            dir: PathBuf,
            pub(super) sieve_copy: Mutex<Option<SieveCopy>>,
            $($(#[$doc])* pub $name: Table<$key, $value>,)*
        }

        impl Maps {
            fn open_in(dir: PathBuf) -> Result<Self> {
                Ok(Self { $($name: Table::open(&dir, MapName(stringify!($name)))?,)* dir, sieve_copy: Mutex::default() })
            }

            $($(#[$later_doc])*
            pub(crate) fn $later(&self) -> Result<Option<Table<$later_key, $later_value>>> {
                self.if_pinned(MapName(stringify!($later)))
            })*

            /// Gives back the memory of tables that are larger than they need to be. No earlier
            /// release's programs may be attached, as they would go on reading the old ones.
            pub(crate) fn shrink(&self) -> Result<()> {
                $(self.$name.shrink()?;)*
                Ok(())
            }
        }

        every_table!($sizes; $($name: $key => $value = $size,)* $($later: $later_key => $later_value = $later_size,)*);
    };
}

macro_rules! every_table {
    ($sizes:ident; $($name:ident: $key:ty => $value:ty = $size:expr,)*) => {
        impl Maps {
            /// Each table's name, the size it should have, and the size it has if it is pinned.
            /// aya would use a pinned map whatever its layout, so that is checked here.
            pub(super) fn inspect(dir: &Path, $sizes: Sizes) -> Result<Vec<(MapName, u32, Option<u32>)>> {
                Ok(vec![$({
                    let name = MapName(stringify!($name));
                    let pinned = dir.join(name).exists().then(|| Table::<$key, $value>::open(dir, name));
                    (name, $size, pinned.transpose()?.map(|table| table.max_entries()))
                }),*])
            }

            /// Copies what the map `name` in `to` lacks, and returns how many entries found no room.
            pub(super) fn copy(name: MapName, from: &Path, to: &Path) -> Result<usize> {
                let is_whole = |flow: &Flow| flow.expires_at != Flow::SEIZED;
                match name {
                    MapName::POD_FLOWS | MapName::OUTSIDE_FLOWS => Table::<FlowId, _>::open(from, name)?.copy_to(&Table::open(to, name)?, is_whole),
                    _ => {
                        $(if name == MapName(stringify!($name)) {
                            return Table::<$key, $value>::open(from, name)?.copy_to(&Table::open(to, name)?, |_| true);
                        })*
                        bail!("there is no map named {name}")
                    }
                }
            }

            pub(super) fn pin_pointers(dir: &Path) -> Result<()> {
                $(Growth::of(dir, MapName(stringify!($name))).map_or(Ok(()), |it| it.pin_pointer::<$key, $value>())?;)*
                Ok(())
            }

            /// Makes the tables that grow ready for the programs. Each waits for the kernel's
            /// readers, so they wait together.
            pub(super) fn prepare(dir: &Path, $sizes: Sizes) -> Result<()> {
                thread::scope(|scope| {
                    let work = [$(Growth::of(dir, MapName(stringify!($name))).map(|growth| {
                        scope.spawn(move || growth.prepare::<$key, $value>($size))
                    })),*];
                    work.into_iter().flatten().try_for_each(|it| it.join().ok().context("a thread has panicked")?)
                })
            }

            /// The names of all pinned maps.
            pub(crate) fn names() -> impl Iterator<Item = MapName> {
                let others = [COUNTERS, TCP_SOCKETS, NODE_RANGES, SOURCES, UDP_CONNECTIONS, SHARES, LAST_DROPS, STATUSES, traffic::NAME, traffic::BY_ZONE, traffic::BY_CLIENT];
                others.into_iter().chain(UNREAD.map(MapName)).chain(events::pins()).chain(growth::pins()).chain([$(MapName(stringify!($name))),*])
            }
        }
    };
}

maps! {
    sizes;
    /// The settings, under key zero.
    settings: u32 => Settings = 1,
    /// The devices with our hooks, by index.
    devices: u32 => Device = 16_384,
    /// The node's own addresses. A node that ran IPVS may still hold every ClusterIP.
    addresses: Addr => AddressFlags = 65_536,
    /// The frontends.
    frontends: FrontendKey => Frontend = 2 * sizes.max_frontends,
    /// The backend sets.
    backends: BackendKey => Backend = 2 * sizes.max_backends,
    /// The endpoints that serve ports with UDP or affinity.
    members: MemberKey => Backend = 2 * sizes.max_backends,
    /// The names of the Service ports.
    ports: PortId => PortInfo = 2 * sizes.max_frontends,
    /// What the health check node ports say, by port.
    checks: u32 => HealthCheck = 16_384,
    /// Allowed sources, and the pods' ranges.
    ranges: RangeKey => u8 = 2 * sizes.max_frontends + 1024,
    /// Session affinity.
    affinity: AffinityKey => Affinity = sizes.max_affinity,
    /// The four tuples of each flow. It cannot fill up before the flow tables do.
    flow_index: Tuple => FlowRef = 4 * (sizes.max_flows + sizes.max_outside_flows),
    /// Flows from this node's pods.
    pod_flows: FlowId => Flow = sizes.max_flows,
    /// Flows from other hosts.
    outside_flows: FlowId => Flow = sizes.max_outside_flows,
    /// Datagrams whose later fragments may still come.
    fragments: FragmentKey => FragmentTarget = 8192,
    /// UDP that looks like a request to a frontend and is not ours, and until when.
    bystanders: Tuple => u64 = 8192,
    /// Backends that have left a SYN unanswered, and until when that counts against them.
    suspects: Endpoint => u64 = 4096,
    /// The peers of the node's UDP sockets.
    udp_sockets: SocketKey => SocketPeer = 65_536,
    // An earlier release has not pinned the rest.
    ;
    /// What the traffic to each endpoint's own address counts for.
    targets: FrontendKey => Target = 2 * sizes.max_backends,
    /// The names of the headless Services.
    headless: ServiceId => Headless = 2 * sizes.max_frontends,
    /// The names of the zones by their codes, and under [`Self::OWN_ZONE`] this node's.
    zones: u32 => Name = 512,
    /// The connections that are counted and not translated.
    passages: Tuple => Passage = Passage::MOST,
    /// What the ConfigMaps last said.
    memos: u32 => ConfigMapPart = 2 * ConfigMapPart::PARTS,
    /// Which backends are ejected for the whole node.
    standings: Endpoint => Standing = 2048,
    /// The unanswered SYNs of pods and of the node.
    silences: Pairing => Silence = 2048,
    /// Those of other hosts.
    outside_silences: Pairing => Silence = 2048,
    /// The flows that `lbctl rebalance` has ended, and when they opened.
    evicted: FlowId => u64 = 2048,
    /// The filter by which other traffic leaves the hooks.
    sieve: u32 => u64 = Sieve::WORDS,
}

impl Maps {
    /// A key that no zone's code can be.
    pub(crate) const OWN_ZONE: u32 = u32::MAX;

    /// The folder of this release's maps under `pin_dir`. Fails if another layout is pinned there.
    pub(crate) fn folder(pin_dir: &Path) -> Result<PathBuf> {
        let entries = pin_dir.read_dir().with_context(|| {
            format!(
                "cannot read {} (has lb-agent run with this --pin-dir, and are you root?)",
                pin_dir.display()
            )
        })?;
        for entry in entries {
            let name = entry?.file_name();
            let version =
                name.to_str().and_then(|name| name.strip_prefix('v')?.parse::<u32>().ok());
            if let Some(version) = version.filter(|version| *version != LAYOUT_VERSION) {
                bail!(
                    "{} holds maps of layout {version}, and this release reads layout \
                     {LAYOUT_VERSION} (use the release that wrote them)",
                    pin_dir.display()
                );
            }
        }
        Ok(Self::own_folder(pin_dir))
    }

    pub(super) fn own_folder(pin_dir: &Path) -> PathBuf {
        pin_dir.join(format!("v{LAYOUT_VERSION}"))
    }

    /// Opens the maps that an agent has pinned under `pin_dir`.
    pub fn open(pin_dir: &Path) -> Result<Self> {
        let dir = Self::folder(pin_dir)?;
        if !dir.exists() {
            bail!(
                "no zonelb maps in {} (has lb-agent run with this --pin-dir?)",
                pin_dir.display()
            );
        }
        Self::open_in(dir)
    }

    /// How much the tables may hold.
    pub const fn sizes(&self) -> Sizes {
        Sizes {
            max_frontends: self.frontends.max_entries() / 2,
            max_backends: self.backends.max_entries() / 2,
            max_flows: self.pod_flows.max_entries(),
            max_outside_flows: self.outside_flows.max_entries(),
            max_affinity: self.affinity.max_entries(),
        }
    }

    /// The settings.
    pub fn read_settings(&self) -> Result<Settings> {
        self.settings.get(&0)?.context("the settings map is empty")
    }

    /// The Node's primary addresses, as last known.
    pub(crate) fn primary_addresses(&self) -> Result<Vec<std::net::IpAddr>> {
        Ok(self.read_settings()?.primary_addresses().collect())
    }

    /// Every counter, summed over the CPUs.
    pub fn counters(&self) -> Result<Vec<(Counter, u64)>> {
        let map = Map::PerCpuArray(MapData::from_pin(self.dir.join(COUNTERS))?);
        let array = PerCpuArray::<_, u64>::try_from(map).context("cannot read the counters")?;
        let sum = |counter: &Counter| {
            let per_cpu = array.get(&(*counter as u32), 0)?;
            Ok((*counter, per_cpu.iter().fold(0, |sum: u64, count| sum.wrapping_add(*count))))
        };
        Counter::ALL.iter().map(sum).collect()
    }

    /// The map of each Service's traffic.
    pub fn traffic(&self) -> Result<TrafficMap> {
        TrafficMap::open(&self.dir)
    }

    /// Begins to listen to the programs' events.
    pub(crate) fn listen(&self, wish: Tracer) -> Result<events::Listener> {
        events::Listener::new(&self.dir, wish)
    }

    /// The ranges that are local as a whole, and the clients that may reach NodePorts.
    pub(crate) fn node_ranges(&self) -> Result<Table<RangeKey, AddressFlags>> {
        Table::open(&self.dir, NODE_RANGES)
    }

    /// For devices with a choice, the translated source towards each range.
    pub(crate) fn sources(&self) -> Result<Table<RangeKey, Addr>> {
        Table::open(&self.dir, SOURCES)
    }

    /// The node's connected UDP sockets, by their cookies.
    pub(crate) fn udp_connections(&self) -> Result<Table<u64, Connection>> {
        Table::open(&self.dir, UDP_CONNECTIONS)
    }

    /// How many established flows each pod has, under key zero.
    pub(super) fn shares(&self) -> Result<Table<u32, Shares>> {
        Table::open(&self.dir, SHARES)
    }

    /// A map that an earlier release has not pinned.
    pub(super) fn if_pinned<K: Pod, V: Pod>(&self, name: MapName) -> Result<Option<Table<K, V>>> {
        self.dir.join(name).exists().then(|| Table::open(&self.dir, name)).transpose()
    }

    /// Whether an agent whose programs know [`lb_common::SettingsFlags::DRAINING`] has run here.
    pub(crate) fn knows_draining(&self) -> bool {
        self.dir.join(SHARES).exists()
    }

    /// Whether the node treats an address as its own.
    pub(crate) fn is_own(&self, addr: Addr) -> Result<bool> {
        let range = RangeKey::in_list(AddressFlags::LOCAL_RANGES, addr, 128);
        Ok(std::net::IpAddr::from(addr).is_loopback()
            || self.addresses.get(&addr)?.is_some()
            || self.dir.join(NODE_RANGES).exists() && self.node_ranges()?.get(&range)?.is_some())
    }

    /// The frontend that a client of `target` reaches.
    pub(crate) fn frontend(
        &self,
        target: Endpoint,
        protocol: Protocol,
    ) -> Result<Option<Frontend>> {
        let at = |addr| self.frontends.get(&FrontendKey::new(addr, target.port, protocol));
        match at(target.addr)? {
            None if self.is_own(target.addr)? => at(target.addr.unspecified()),
            frontend => Ok(frontend),
        }
    }

    /// The backends of a set, or those that are left of one that is being freed.
    pub(crate) fn set(&self, set: SetRef) -> Result<Vec<Backend>> {
        (0..set.len)
            .filter_map(|index| self.backends.get(&BackendKey { set: set.id, index }).transpose())
            .collect()
    }

    /// Whether `target` is a UDP frontend, and `backend` serves it.
    pub(crate) fn serves_udp(&self, target: Endpoint, backend: Endpoint) -> Result<bool> {
        let frontend = self.frontend(target, Protocol::UDP)?;
        let Some(frontend) = frontend else { return Ok(false) };
        Ok(self
            .members
            .get(&MemberKey::new(frontend.port, backend))?
            .is_some_and(|it| frontend.keeps(&it, Client::Node)))
    }

    /// Visits the flows of both tables, expired ones included.
    pub fn for_each_flow(&self, mut visit: impl FnMut(&Flow)) -> Result<()> {
        self.pod_flows.for_each(|_, flow| visit(flow))?;
        self.outside_flows.for_each(|_, flow| visit(flow))
    }
}
