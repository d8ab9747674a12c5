//! Every map that the programs share with the agent. `docs/architecture.md` has a table of them.

use aya_ebpf::{macros::map, maps::RingBuf};
use lb_common::{
    Addr, AddressFlags, Affinity, AffinityKey, Backend, BackendHealth, BackendKey, Bucket,
    ClientBackend, Counter, DeviceFlags, Endpoint, Entry, Frontend, FrontendKey, MemberKey, PeerId,
    Permit, RangeKey, ServiceBackend, ServiceId, Settings, Target, Tracer, TrafficCounters, Tuple,
    Unanswered, UsageKey, Vitals,
};

use super::map::{Growing, Map, SIZED_BY_AGENT, Value};

#[map(name = "settings")]
static SETTINGS: Map<u32, Settings> = Map::array(1);
#[map(name = "epoch")]
static EPOCH: Map<u32, u32> = Map::array(1);
#[map(name = "permit")]
pub static PERMIT: Map<u32, Permit> = Map::array(1);
#[map(name = "devices")]
static DEVICES: Map<u32, DeviceFlags> = Map::hash(16_384);
#[map(name = "addresses_in_use")]
pub static ADDRESSES: Growing<Addr, AddressFlags> = Growing::new();
#[map(name = "node_ranges")]
pub static NODE_RANGES: Map<RangeKey, AddressFlags> = Map::trie();

#[map(name = "frontends_in_use")]
pub static FRONTENDS: Growing<FrontendKey, Frontend> = Growing::new();
#[map(name = "backends_in_use")]
pub static BACKENDS: Growing<BackendKey, Backend> = Growing::new();
#[map(name = "members_in_use")]
pub static MEMBERS: Growing<MemberKey, Backend> = Growing::new();
#[map(name = "targets_in_use")]
pub static TARGETS: Growing<FrontendKey, Target> = Growing::new();
#[map(name = "ranges")]
pub static RANGES: Map<RangeKey, u8> = Map::trie();
#[map(name = "affinity")]
pub static AFFINITY: Map<AffinityKey, Affinity> = Map::lru(SIZED_BY_AGENT);

#[map(name = "cache")]
pub static CACHE: Map<u32, Bucket> = Map::array(SIZED_BY_AGENT);
#[map(name = "records")]
pub static RECORDS: Map<Tuple, Entry> = Map::hash(SIZED_BY_AGENT);

#[map(name = "backend_health")]
pub static BACKEND_HEALTH: Map<Endpoint, BackendHealth> = Map::lru(2048);
#[map(name = "unanswered")]
pub static UNANSWERED: Map<ClientBackend, Unanswered> = Map::lru(2048);
/// Forged sources must not push the pods' entries out.
#[map(name = "outside_unanswered")]
pub static OUTSIDE_UNANSWERED: Map<ClientBackend, Unanswered> = Map::lru(2048);
/// Backends that have left a SYN unanswered, and until when that counts against them.
#[map(name = "suspects")]
pub static SUSPECTS: Map<Endpoint, u64> = Map::lru(4096);

#[map(name = "vitals")]
pub static VITALS: Map<ServiceBackend, Vitals> = Map::hash(8192);
#[map(name = "loads")]
pub static LOADS: Map<ServiceBackend, u32> = Map::hash(16_384);
/// Until when a Service's new connections fill vacancies.
#[map(name = "evening")]
pub static EVENING: Map<ServiceId, u64> = Map::hash(64);
#[map(name = "vacancies")]
pub static VACANCIES: Map<ServiceBackend, u32> = Map::hash(4096);
/// Nonzero while each backend's bytes are counted.
#[map(name = "measuring")]
pub static MEASURING: Map<u32, u32> = Map::array(1);
#[map(name = "backend_bytes")]
pub static BACKEND_BYTES: Map<ServiceBackend, u64> = Map::hash(8192);

#[map(name = "counters")]
static COUNTERS: Map<u32, u64> = Map::per_cpu_array(Counter::SLOTS);
#[map(name = "peers")]
pub static PEERS: Map<RangeKey, PeerId> = Map::trie();
#[map(name = "usage")]
pub static USAGE: Map<UsageKey, TrafficCounters> = Map::per_cpu_hash(UsageKey::MOST);
#[map(name = "usage_rest")]
pub static USAGE_REST: Map<UsageKey, TrafficCounters> = Map::per_cpu_hash(UsageKey::MOST_REST);

const RING: u32 = 64 << 10;

#[map(name = "tracers")]
pub static TRACERS: Map<u32, Tracer> = Map::array(Tracer::PLACES);
/// How many events have found each tracer's ring full.
#[map(name = "events_lost")]
pub static EVENTS_LOST: Map<u32, u32> = Map::array(Tracer::PLACES);
#[map(name = "events0")]
pub static EVENTS0: RingBuf = RingBuf::with_byte_size(RING, 0);
#[map(name = "events1")]
pub static EVENTS1: RingBuf = RingBuf::with_byte_size(RING, 0);
#[map(name = "events2")]
pub static EVENTS2: RingBuf = RingBuf::with_byte_size(RING, 0);
#[map(name = "events3")]
pub static EVENTS3: RingBuf = RingBuf::with_byte_size(RING, 0);
#[map(name = "packet_log")]
pub static PACKET_LOG: RingBuf = RingBuf::with_byte_size(RING, 0);

#[inline(always)]
pub fn settings() -> Option<Value<Settings>> {
    SETTINGS.get(&0)
}

#[inline(always)]
pub fn epoch() -> u32 {
    EPOCH.get(&0).map_or(0, |it| *it)
}

/// A device without our hooks has no flags.
#[inline(always)]
pub fn device(ifindex: u32) -> DeviceFlags {
    DEVICES.get(&ifindex).map_or(DeviceFlags::empty(), |it| *it)
}

#[inline(always)]
pub fn count(counter: Counter) {
    if let Some(mut slot) = COUNTERS.get(&(counter as u32)) {
        *slot = slot.wrapping_add(1);
    }
}
