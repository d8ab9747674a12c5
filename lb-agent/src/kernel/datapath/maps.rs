//! The pinned maps: their names, sizes and layouts.

use std::{
    collections::HashMap,
    net::IpAddr,
    os::fd::AsFd,
    path::{Path, PathBuf},
    thread,
};

use anyhow::{Context, Result, bail, ensure};
use aya::maps::{Map, MapData, PerCpuArray};
use ipnet::IpNet;
use lb_common::{
    Addr, AddressFlags, Affinity, AffinityKey, Backend, BackendHealth, BackendKey, Bucket, Client,
    ClientBackend, Counter, DeviceFlags, Endpoint, Entry, Frontend, FrontendKey, Headless,
    HealthCheck, LAYOUT_VERSION, MemberKey, Name, PeerId, Permit, PortId, PortInfo, Protocol,
    RangeKey, ServiceBackend, ServiceId, SetRef, Settings, StatusLine, Target, TextPart, Tracer,
    Tuple, Unanswered, Vitals,
};
use nix::time::{ClockId, clock_gettime};

use super::{
    Table, UsageMaps, events,
    growth::{self, Growth},
    name::MapName,
    sys, traffic,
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
    /// Busy connections of this node's pods that the cache has room for. Any others take the stack path [default: 8192]
    #[arg(long, value_name = "N", value_parser = size(1..=1 << 23))]
    pub max_flows: Option<u32>,
    /// The same for connections from other hosts. Both kinds share the sum [default: 8192]
    #[arg(long, value_name = "N", value_parser = size(1..=1 << 23))]
    pub max_outside_flows: Option<u32>,
    /// Clients remembered for session affinity. When it is full, the one that has been idle longest is forgotten
    #[arg(long, value_name = "N", default_value_t = Self::DEFAULT.max_affinity, value_parser = size(1024..=1 << 24))]
    pub max_affinity: u32,
}

impl Sizes {
    /// Enough for 50,000 Services with ten endpoints each.
    pub const DEFAULT: Self = Self {
        max_frontends: 131_072,
        max_backends: 524_288,
        max_flows: None,
        max_outside_flows: None,
        max_affinity: 65_536,
    };

    /// A connection has two entries, and so takes one bucket's room. An array is smaller than 2 GiB.
    pub(crate) fn buckets(self) -> u32 {
        [self.max_flows, self.max_outside_flows]
            .map(|it| it.unwrap_or(8192))
            .iter()
            .sum::<u32>()
            .min(1 << 22)
    }

    /// The sizes of the maps that have to be replaced to get another.
    pub(super) fn of_fixed_maps(self) -> [(MapName, u32); 3] {
        [
            (MapName::AFFINITY, self.max_affinity),
            (MapName::CACHE, self.buckets()),
            // Two for each entry of conntrack's smallest table under kube-proxy.
            (MapName::RECORDS, (2 * self.buckets()).max(262_144)),
        ]
    }
}

/// It has a value for each CPU, and so is not a [`Table`].
const COUNTERS: MapName = MapName("counters");

macro_rules! maps {
    ($sizes:ident; $($(#[$doc:meta])* $name:ident: $key:ty => $value:ty $(= $size:expr)?,)*) => {
        /// The maps under one pin directory. They work whether or not an agent is running.
        pub struct Maps {
            dir: PathBuf,
            $($(#[$doc])* pub $name: Table<$key, $value>,)*
        }

        impl Maps {
            /// Opens the maps in this very folder.
            pub(crate) fn open_in(dir: PathBuf) -> Result<Self> {
                Ok(Self { $($name: Table::open(&dir, MapName(stringify!($name)))?,)* dir })
            }

            /// The tables that the agent creates, and not the programs' loader, with their limits.
            pub(super) fn limits($sizes: Sizes) -> Vec<(MapName, u32)> {
                vec![$($((MapName(stringify!($name)), $size),)?)*]
            }

            /// Creates those that are missing. One that grows waits for the kernel's readers, so
            /// they wait together.
            pub(super) fn prepare(dir: &Path, $sizes: Sizes) -> Result<()> {
                growth::pin_limits(dir)?;
                thread::scope(|scope| {
                    let work = [$($({
                        let prepare = move || prepare::<$key, $value>(dir, MapName(stringify!($name)), $size);
                        scope.spawn(prepare)
                    },)?)*];
                    work.into_iter().try_for_each(|it| it.join().ok().context("a thread has panicked")?)
                })
            }

            /// The names of all pinned maps.
            pub(crate) fn names() -> impl Iterator<Item = MapName> {
                let others = [COUNTERS, traffic::USAGE, traffic::USAGE_REST];
                let tables = [$(MapName(stringify!($name))),*];
                others.into_iter().chain(events::pins()).chain(growth::pins()).chain(tables)
            }
        }
    };
}

fn prepare<K, V>(dir: &Path, name: MapName, size: u32) -> Result<()> {
    if let Some(growth) = Growth::of(dir, name) {
        return growth.prepare::<K, V>(size);
    }
    if !dir.join(name).exists() {
        let (key, value) = (size_of::<K>().try_into()?, size_of::<V>().try_into()?);
        let map = sys::create_hash(name.0, key, value, size);
        map.and_then(|it| sys::pin(it.as_fd(), &dir.join(name)))
            .with_context(|| format!("cannot create the {name} map"))?;
    }
    Ok(())
}

maps! {
    sizes;
    /// The settings, under key zero.
    settings: u32 => Settings,
    /// Under key zero, a number whose every change revokes all leases.
    epoch: u32 => u32,
    /// Under key zero, until when leases may last.
    permit: u32 => Permit,
    /// The devices with our hooks, by index.
    devices: u32 => DeviceFlags,
    /// The node's own addresses. A node that ran IPVS may still hold every ClusterIP.
    addresses: Addr => AddressFlags = 65_536,
    /// The ranges that are local as a whole, and the clients that may reach NodePorts.
    node_ranges: RangeKey => AddressFlags,
    /// The frontends.
    frontends: FrontendKey => Frontend = 2 * sizes.max_frontends,
    /// The backend sets.
    backends: BackendKey => Backend = 2 * sizes.max_backends,
    /// The endpoints that serve ports with UDP or affinity.
    members: MemberKey => Backend = 2 * sizes.max_backends,
    /// What the traffic to each endpoint's own address counts for.
    targets: FrontendKey => Target = 2 * sizes.max_backends,
    /// Allowed sources, and the pods' ranges.
    ranges: RangeKey => u8,
    /// Session affinity.
    affinity: AffinityKey => Affinity,
    /// The flow cache.
    cache: u32 => Bucket,
    /// The entries of open TCP connections that have had to make way in the cache.
    records: Tuple => Entry,
    /// Which backends are ejected for the whole node.
    backend_health: Endpoint => BackendHealth,
    /// The unanswered SYNs of pods and of the node.
    unanswered: ClientBackend => Unanswered,
    /// Those of other hosts.
    outside_unanswered: ClientBackend => Unanswered,
    /// Backends that have left a SYN unanswered, and until when that counts against them.
    suspects: Endpoint => u64,
    /// How the backends answer.
    vitals: ServiceBackend => Vitals,
    /// The open connections of the backends that are picked by those.
    loads: ServiceBackend => u32,
    /// Until when a Service's new connections fill vacancies.
    evening: ServiceId => u64,
    /// How many connections `rebalance --even` is sending to each backend.
    vacancies: ServiceBackend => u32,
    /// Under key zero, whether each backend's bytes are counted.
    measuring: u32 => u32,
    /// Those bytes.
    backend_bytes: ServiceBackend => u64,
    /// When the slow start of each address began.
    warming: ServiceBackend => u64 = 4096,
    /// The names of the Service ports.
    ports: PortId => PortInfo = 2 * sizes.max_frontends,
    /// The names of the headless Services.
    headless: ServiceId => Headless = 2 * sizes.max_frontends,
    /// The names of the zones by their codes, and under [`Self::OWN_ZONE`] this node's.
    zones: u32 => Name = 512,
    /// What the health check node ports say, by port.
    checks: u32 => HealthCheck = 16_384,
    /// What the ConfigMaps last said.
    config_maps: u32 => TextPart = 3 * Self::CONFIG_MAP_PARTS,
    /// Where the addresses are that no Service accounts for.
    peers: RangeKey => PeerId,
    /// What has been counted, by name.
    ledger: u32 => TextPart = 2 * Self::LEDGER_PARTS,
    /// Under key zero, which parts that has.
    ledger_edition: u32 => [u32; 2] = 1,
    /// What the agent could not do.
    status: u32 => StatusLine = 16 * StatusLine::MOST,
    /// What the agent has added to each counter, by its slot.
    agent_counters: u32 => u64 = Counter::SLOTS,
    /// Under key zero, the handle of the nftables table, and a hash of its rules while its sets match these maps.
    table: u32 => [u64; 2] = 1,
    /// Under key zero, what that table's counters last said.
    table_counts: u32 => [u64; 4] = 1,
}

impl Maps {
    /// A key that no zone's code can be.
    pub(crate) const OWN_ZONE: u32 = u32::MAX;
    /// How many parts one ConfigMap's text can have: twice what it can hold.
    pub(super) const CONFIG_MAP_PARTS: u32 = 1024;
    /// How many one ledger can have, which is more than its tables come to when they are full.
    pub(super) const LEDGER_PARTS: u32 = 16_384;

    /// The folder of this release's maps under `pin_dir`. Fails if a later layout is pinned there.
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
            if let Some(version) = version.filter(|version| *version > LAYOUT_VERSION) {
                bail!(
                    "{} holds maps of layout {version}, and this release reads layout \
                     {LAYOUT_VERSION} (use the release that wrote them)",
                    pin_dir.display()
                );
            }
        }
        Ok(Self::layout_folder(pin_dir, LAYOUT_VERSION))
    }

    pub(crate) fn layout_folder(pin_dir: &Path, version: u32) -> PathBuf {
        pin_dir.join(format!("v{version}"))
    }

    /// Whether an agent of any release has pinned maps under `pin_dir`.
    pub(crate) fn exist(pin_dir: &Path) -> Result<bool> {
        Ok(pin_dir.try_exists()?
            && (Self::folder(pin_dir)?.exists() || Self::layout_folder(pin_dir, 1).exists()))
    }

    /// Opens the maps that an agent has pinned under `pin_dir`.
    pub fn open(pin_dir: &Path) -> Result<Self> {
        let (dir, shown) = (Self::folder(pin_dir)?, pin_dir.display());
        ensure!(
            Self::exist(pin_dir)?,
            "no zonelb maps in {shown} (has lb-agent run with this --pin-dir?)"
        );
        ensure!(
            dir.exists(),
            "{shown} holds maps of layout 1, and this release reads layout {LAYOUT_VERSION} (start \
             this release's lb-agent to upgrade them, or use the release that wrote them)"
        );
        Self::open_in(dir)
    }

    /// The settings.
    pub fn read_settings(&self) -> Result<Settings> {
        self.settings.get(&0)?.context("the settings map is empty")
    }

    /// The Node's primary addresses, as last known.
    pub(crate) fn primary_addresses(&self) -> Result<Vec<IpAddr>> {
        Ok(self.read_settings()?.primary_addresses().collect())
    }

    /// Ends every lease, and has each connection's next packet compared with conntrack. The new epoch
    /// is the time, so that several threads and processes can do this without a lock.
    pub fn revoke_leases(&self) -> Result<()> {
        let now = clock_gettime(ClockId::CLOCK_MONOTONIC)?;
        let [low, high] = [now.tv_nsec(), now.tv_sec() << 30].map(i64::to_le_bytes);
        self.epoch.put(&0, &u32::from_le_bytes(std::array::from_fn(|at| low[at] | high[at])))
    }

    /// What the programs and the agent have counted. The nftables table has the rest.
    pub fn counters(&self) -> Result<Vec<(Counter, u64)>> {
        let map = Map::PerCpuArray(MapData::from_pin(self.dir.join(COUNTERS))?);
        let array = PerCpuArray::<_, u64>::try_from(map).context("cannot read the counters")?;
        let sum = |counter: &Counter| {
            let slot = *counter as u32;
            let added = self.agent_counters.get(&slot)?.unwrap_or(0);
            Ok((*counter, array.get(&slot, 0)?.iter().fold(added, |sum, it| sum.wrapping_add(*it))))
        };
        Counter::ALL.iter().map(sum).collect()
    }

    /// Adds to a counter. No two threads may add to the same one.
    pub(crate) fn add_to(&self, counter: Counter, count: u64) -> Result<()> {
        let before = self.agent_counters.get(&(counter as u32))?.unwrap_or(0);
        self.agent_counters.put(&(counter as u32), &before.wrapping_add(count))
    }

    /// The maps that the programs count traffic in.
    pub fn usage(&self) -> Result<UsageMaps> {
        UsageMaps::open(&self.dir)
    }

    /// Begins to listen to the programs' events.
    pub(crate) fn listen(&self, wish: Tracer) -> Result<events::Listener> {
        events::Listener::new(&self.dir, wish)
    }

    /// Whether the node treats an address as its own.
    pub(crate) fn is_own(&self, addr: Addr) -> Result<bool> {
        let range = RangeKey::in_list(AddressFlags::LOCAL_RANGES, addr, 128);
        Ok(IpAddr::from(addr).is_loopback()
            || self.addresses.get(&addr)?.is_some()
            || self.node_ranges.get(&range)?.is_some())
    }

    /// What kind of client has this address, as far as the address tells.
    pub(crate) fn client(&self, addr: Addr) -> Result<Client> {
        let is_pod = self.ranges.get(&RangeKey::new(PortId::NONE, addr, 128))?.is_some();
        Ok(if is_pod || self.is_own(addr)? { Client::Inside } else { Client::Outside })
    }

    /// The Services' source ranges by their ports, and under no port the pods' ranges.
    pub(crate) fn read_ranges(&self) -> Result<HashMap<PortId, Vec<IpNet>>> {
        let mut ranges = HashMap::<_, Vec<_>>::new();
        self.ranges.for_each(|key, _| {
            let (addr, bits) = key.prefix();
            let bits = if addr.is_v4() { bits.saturating_sub(96) } else { bits };
            let range = u8::try_from(bits).ok().and_then(|bits| IpNet::new(addr.into(), bits).ok());
            ranges.entry(key.owner()).or_default().extend(range);
        })?;
        Ok(ranges)
    }

    /// The ranges by which pods' traffic is told from the rest.
    pub(crate) fn pod_ranges(&self) -> Result<Vec<IpNet>> {
        Ok(self.read_ranges()?.remove(&PortId::NONE).unwrap_or_default())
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

    /// The entry with this key, from the cache or from the records.
    pub fn entry(&self, key: &Tuple) -> Result<Option<Entry>> {
        let bucket = self.cache.get(&Entry::bucket(key, self.cache.max_entries()))?;
        match bucket.into_iter().flatten().find(|it| it.key == *key) {
            None => self.records.get(key),
            found => Ok(found),
        }
    }
}
