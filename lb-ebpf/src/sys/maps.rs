//! The maps, and safe access to them. The agent sets their sizes when it creates them.

use core::{ffi::c_void, hint::cold_path};

use aya_ebpf::{
    bindings::{BPF_ANY, BPF_F_NO_PREALLOC, BPF_NOEXIST, BPF_SK_STORAGE_GET_F_CREATE, bpf_sock},
    btf_maps::{self, ArrayOfMaps, SkStorage},
    helpers::{
        bpf_map_delete_elem, bpf_map_lookup_elem, bpf_map_update_elem,
        generated::{bpf_map_lookup_percpu_elem, bpf_sk_storage_get},
    },
    macros::{btf_map, map},
    maps::{Array, HashMap, LpmTrie, LruHashMap, PerCpuArray, PerCpuHashMap},
};
use lb_common::{
    Account, Addr, AddressFlags, Affinity, AffinityKey, Backend, BackendKey, ConfigMapPart,
    Connection, Counter, Device, Endpoint, Flow, FlowId, FlowRef, FlowState, FragmentKey,
    FragmentTarget, Frontend, FrontendKey, LastDrop, MemberKey, Name, Passage, Protocol, RangeKey,
    Rotation, ServiceId, Settings, Shares, SocketKey, SocketPeer, StatusLine, Tally, Target,
    Traffic, Tuple,
};

/// A trie takes memory only for what it holds.
const NODE_LISTS: u32 = 1 << 20;

const fn hash<K, V>() -> HashMap<K, V> {
    HashMap::with_max_entries(1, BPF_F_NO_PREALLOC)
}

#[map(name = "settings")]
static SETTINGS: Array<Settings> = Array::with_max_entries(1, 0);
#[map(name = "counters")]
static COUNTERS: PerCpuArray<u64> = PerCpuArray::with_max_entries(Counter::SLOTS, 0);
#[map(name = "traffic")]
pub static TRAFFIC: PerCpuHashMap<ServiceId, Traffic> =
    PerCpuHashMap::with_max_entries(Traffic::SERVICES, BPF_F_NO_PREALLOC);
/// The same again for each other zone, and for each client.
#[map(name = "zone_traffic")]
pub static ZONE_TRAFFIC: PerCpuHashMap<Target, Tally> =
    PerCpuHashMap::with_max_entries(Target::ACROSS_ZONES, BPF_F_NO_PREALLOC);
#[map(name = "client_traffic")]
pub static CLIENT_TRAFFIC: PerCpuHashMap<Account, Tally> =
    PerCpuHashMap::with_max_entries(Account::MOST, BPF_F_NO_PREALLOC);
#[map(name = "passages")]
pub static PASSAGES: HashMap<Tuple, Passage> =
    HashMap::with_max_entries(Passage::MOST, BPF_F_NO_PREALLOC);
#[map(name = "devices")]
pub static DEVICES: HashMap<u32, Device> = hash();
#[btf_map(name = "addresses_in_use")]
pub static ADDRESSES: Growing<Addr, AddressFlags> = ArrayOfMaps::new();
/// Ranges that are local as a whole, and the clients that may reach NodePorts.
#[map(name = "node_ranges")]
pub static NODE_RANGES: Ranges<AddressFlags> = LpmTrie::with_max_entries(NODE_LISTS, 0);
/// For devices with a choice, the translated source towards each range.
#[map(name = "sources")]
pub static SOURCES: Ranges<Addr> = LpmTrie::with_max_entries(NODE_LISTS, 0);

#[btf_map(name = "frontends_in_use")]
pub static FRONTENDS: Growing<FrontendKey, Frontend> = ArrayOfMaps::new();
#[btf_map(name = "backends_in_use")]
pub static BACKENDS: Growing<BackendKey, Backend> = ArrayOfMaps::new();
#[btf_map(name = "members_in_use")]
pub static MEMBERS: Growing<MemberKey, Backend> = ArrayOfMaps::new();
#[btf_map(name = "targets_in_use")]
pub static TARGETS: Growing<FrontendKey, Target> = ArrayOfMaps::new();
/// These four are the agent's alone.
#[map(name = "memos")]
static MEMOS: HashMap<u32, ConfigMapPart> = hash();
#[map(name = "zones")]
static ZONES: HashMap<u32, Name> = HashMap::with_max_entries(1, BPF_F_NO_PREALLOC);
#[map(name = "limits")]
static LIMITS: Array<u32> = Array::with_max_entries(32, 0);
#[map(name = "notices")]
static NOTICES: HashMap<u32, StatusLine> =
    HashMap::with_max_entries(8 * StatusLine::MOST, BPF_F_NO_PREALLOC);
#[map(name = "ranges")]
pub static RANGES: Ranges<u8> = LpmTrie::with_max_entries(1, 0);
#[map(name = "affinity")]
pub static AFFINITY: LruHashMap<AffinityKey, Affinity> = LruHashMap::with_max_entries(1, 0);

#[map(name = "flow_index")]
pub static FLOW_INDEX: HashMap<Tuple, FlowRef> = hash();
#[map(name = "pod_flows")]
pub static POD_FLOWS: HashMap<FlowId, Flow> = hash();
#[map(name = "outside_flows")]
pub static OUTSIDE_FLOWS: HashMap<FlowId, Flow> = hash();
/// While the three above are resized, the set of them that is not being added to.
#[map(name = "other_flow_index")]
pub static OTHER_FLOW_INDEX: HashMap<Tuple, FlowRef> = hash();
#[map(name = "other_pod_flows")]
pub static OTHER_POD_FLOWS: HashMap<FlowId, Flow> = hash();
#[map(name = "other_outside_flows")]
pub static OTHER_OUTSIDE_FLOWS: HashMap<FlowId, Flow> = hash();
/// The id of the flow that each CPU is working on, or zero.
#[map(name = "held")]
pub static HELD: PerCpuArray<u64> = PerCpuArray::with_max_entries(1, 0);
/// For each of the two tables, some of the flows that were opened or closed last.
#[map(name = "recent")]
pub static RECENT: Array<FlowId> = Array::with_max_entries(2 * RECENT_FLOWS, 0);
pub const RECENT_FLOWS: u32 = 64;
/// A period of time, and how many ids this CPU has searched in it.
#[map(name = "budget")]
pub static BUDGET: PerCpuArray<[u32; 2]> = PerCpuArray::with_max_entries(1, 0);
#[map(name = "shares")]
pub static SHARES: Array<Shares> = Array::with_max_entries(1, 0);
#[map(name = "rotations")]
pub static ROTATIONS: Array<Rotation> = Array::with_max_entries(Rotation::COUNT, 0);
/// By the counter of its reason.
#[map(name = "last_drops")]
pub static LAST_DROPS: Array<LastDrop> = Array::with_max_entries(Counter::SLOTS, 0);
#[map(name = "fragments")]
pub static FRAGMENTS: LruHashMap<FragmentKey, FragmentTarget> = LruHashMap::with_max_entries(1, 0);
/// Replies to expect for UDP that left from a frontend's address and port, and until when.
#[map(name = "bystanders")]
pub static BYSTANDERS: LruHashMap<Tuple, u64> = LruHashMap::with_max_entries(1, 0);
/// Backends that have left a SYN unanswered, and until when that counts against them.
#[map(name = "suspects")]
pub static SUSPECTS: LruHashMap<Endpoint, u64> = LruHashMap::with_max_entries(1, 0);
#[map(name = "udp_sockets")]
pub static UDP_SOCKETS: LruHashMap<SocketKey, SocketPeer> = LruHashMap::with_max_entries(1, 0);
/// By their cookies. The agent could not read what is kept with a UDP socket itself.
#[map(name = "udp_connections")]
pub static UDP_CONNECTIONS: HashMap<u64, Connection> =
    HashMap::with_max_entries(32_768, BPF_F_NO_PREALLOC);
#[btf_map(name = "tcp_sockets")]
static TCP_SOCKETS: SkStorage<Connection> = SkStorage::new();

/// A flow is too big for the stack, so it is put together here.
#[map(name = "draft")]
static DRAFT: PerCpuArray<Flow> = PerCpuArray::with_max_entries(1, 0);

/// aya puts the prefix length in front of the key, where [`RangeKey`] already has it.
type Ranges<V> = LpmTrie<[u8; size_of::<RangeKey>() - size_of::<u32>()], V>;

/// A hash map that only the agent writes, behind a pointer, so that it can put a larger one there.
type Growing<K, V> = ArrayOfMaps<btf_maps::HashMap<K, V, 1, { BPF_F_NO_PREALLOC as usize }>, 1>;

/// Why an entry was not added.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Refusal {
    Taken,
    Full,
    NoMemory,
}

const E2BIG: i64 = 7;
const EEXIST: i64 = 17;

/// Reads a map that the programs do not write.
pub trait View {
    type Key;
    type Value;

    fn entry(&'static self, key: &Self::Key) -> Option<&'static Self::Value>;
}

impl<K, V> View for Growing<K, V> {
    type Key = K;
    type Value = V;

    #[inline(always)]
    fn entry(&'static self, key: &K) -> Option<&'static V> {
        // SAFETY: as in `Table::entry`. The kernel frees a replaced map only after all programs
        // that could have seen it have ended.
        unsafe { self.get_value_ptr_mut(0, key)?.as_ref() }
    }
}

/// The kernel's three map calls, typed.
///
/// # Safety
/// `Self` is a map definition whose keys and values have the sizes of `Key` and `Value`.
pub unsafe trait Table: Sized {
    type Key;
    type Value;

    #[inline(always)]
    fn raw(&self) -> *mut c_void {
        core::ptr::from_ref(self).cast_mut().cast()
    }

    /// The entry, in place. Other CPUs may be writing to it too.
    #[inline(always)]
    fn entry(&self, key: &Self::Key) -> Option<&'static mut Self::Value> {
        // SAFETY: the kernel keeps the memory of an entry valid while the program runs, and every
        // value is plain data of which any bit pattern is valid.
        unsafe {
            bpf_map_lookup_elem(self.raw(), core::ptr::from_ref(key).cast())
                .cast::<Self::Value>()
                .as_mut()
        }
    }

    /// [`Self::entry`], which is first made with this value if there is none.
    #[inline(always)]
    fn entry_or(&self, key: &Self::Key, value: &Self::Value) -> Option<&'static mut Self::Value> {
        self.entry(key).or_else(|| {
            cold_path();
            // Another CPU may have been quicker.
            let _ = self.add(key, value);
            self.entry(key)
        })
    }

    #[inline(always)]
    fn update(&self, key: &Self::Key, value: &Self::Value, flags: u32) -> i64 {
        let (key, value) = (core::ptr::from_ref(key).cast(), core::ptr::from_ref(value).cast());
        // SAFETY: both pointers are to values of the sizes that the map expects.
        unsafe { bpf_map_update_elem(self.raw(), key, value, flags.into()) }
    }

    /// Adds or replaces an entry, if there is room. An LRU map always has some.
    #[inline(always)]
    fn put(&self, key: &Self::Key, value: &Self::Value) {
        self.update(key, value, BPF_ANY);
    }

    #[inline(always)]
    fn add(&self, key: &Self::Key, value: &Self::Value) -> Result<(), Refusal> {
        // Before Linux 6.4 only the lower half of the result is set.
        match -i64::from(self.update(key, value, BPF_NOEXIST) as i32) {
            0 => Ok(()),
            EEXIST => Err(Refusal::Taken),
            E2BIG => Err(Refusal::Full),
            _ => Err(Refusal::NoMemory),
        }
    }

    #[inline(always)]
    fn delete(&self, key: &Self::Key) {
        // SAFETY: the pointer is to a key of the size that the map expects.
        unsafe { bpf_map_delete_elem(self.raw(), core::ptr::from_ref(key).cast()) };
    }
}

macro_rules! tables {
    ($(<$($param:ident),*> $map:ty: $key:ty => $value:ty;)*) => {$(
        // SAFETY: aya's map types are their definitions, sized from the same types.
        unsafe impl<$($param),*> Table for $map {
            type Key = $key;
            type Value = $value;
        }
    )*};
}

tables! {
    <K, V> HashMap<K, V>: K => V;
    <K, V> LruHashMap<K, V>: K => V;
    <K, V> PerCpuHashMap<K, V>: K => V;
    <V> Array<V>: u32 => V;
    <V> PerCpuArray<V>: u32 => V;
    <V> Ranges<V>: RangeKey => V;
}

#[inline(always)]
pub fn settings() -> Option<&'static Settings> {
    SETTINGS.entry(&0).map(|settings| &*settings)
}

/// How long a silent UDP stream is remembered.
#[inline(always)]
pub fn udp_timeout() -> u64 {
    settings().map_or(0, |it| it.timeouts.of(FlowState::Established, Protocol::UDP))
}

#[inline(always)]
pub fn draft() -> Option<&'static mut Flow> {
    DRAFT.entry(&0)
}

/// A CPU's entry in [`HELD`], or `None` past the last CPU.
#[inline(always)]
pub fn held_by(cpu: u32) -> Option<&'static u64> {
    // SAFETY: as in `Table::entry`.
    unsafe {
        bpf_map_lookup_percpu_elem(HELD.raw(), core::ptr::from_ref(&{ 0_u32 }).cast(), cpu)
            .cast::<u64>()
            .as_ref()
    }
}

/// What is kept with a TCP socket. With `create`, a socket that has nothing gets zeros.
#[inline(always)]
pub fn tcp_connection(socket: *mut bpf_sock, create: bool) -> Option<&'static mut Connection> {
    let map = core::ptr::from_ref(&TCP_SOCKETS).cast_mut().cast();
    let flags = if create { BPF_SK_STORAGE_GET_F_CREATE.into() } else { 0 };
    // SAFETY: the verifier checks the socket, and its storage stays valid while the program runs.
    unsafe {
        bpf_sk_storage_get(map, socket.cast(), core::ptr::null_mut(), flags)
            .cast::<Connection>()
            .as_mut()
    }
}

#[inline(always)]
pub fn count(counter: Counter) {
    if let Some(slot) = COUNTERS.entry(&(counter as u32)) {
        *slot = slot.wrapping_add(1);
    }
}
