//! Safe wrappers for the kernel helpers that touch neither packets nor maps.

use core::{ffi::c_void, ops::ControlFlow, ptr};

use aya_ebpf::{
    bindings::{BPF_TCP_ESTABLISHED, BPF_TCP_LISTEN, bpf_sock, bpf_sock_tuple},
    helpers::{
        bpf_get_prandom_u32, bpf_get_smp_processor_id, bpf_ktime_get_coarse_ns, bpf_ktime_get_ns,
        bpf_loop, bpf_sk_lookup_tcp, bpf_sk_lookup_udp, bpf_sk_release, bpf_skc_lookup_tcp,
    },
};
use lb_common::{Protocol, Tuple};

/// `CLOCK_MONOTONIC`, to within a timer tick.
#[inline(always)]
pub fn now() -> u64 {
    // SAFETY: it takes no arguments.
    unsafe { bpf_ktime_get_coarse_ns() }
}

/// The same clock to the nanosecond, which costs more to read.
#[inline(always)]
pub fn precise_now() -> u64 {
    // SAFETY: it takes no arguments.
    unsafe { bpf_ktime_get_ns() }
}

#[inline(always)]
pub fn cpu() -> u32 {
    // SAFETY: it takes no arguments.
    unsafe { bpf_get_smp_processor_id() }
}

#[inline(always)]
pub fn random() -> u32 {
    // SAFETY: it takes no arguments.
    unsafe { bpf_get_prandom_u32() }
}

/// A loop whose body the verifier checks once, not once per round.
#[inline(always)]
pub fn repeat<F: FnMut(u32) -> ControlFlow<()>>(rounds: u32, mut body: F) {
    extern "C" fn round<F: FnMut(u32) -> ControlFlow<()>>(index: u32, body: &mut F) -> u64 {
        u64::from(body(index).is_break())
    }
    let callback: extern "C" fn(u32, &mut F) -> u64 = round::<F>;
    // SAFETY: the kernel calls `callback` with `body`, which outlives the call.
    unsafe { bpf_loop(rounds, callback as *mut c_void, (&raw mut body).cast(), 0) };
}

/// The network namespace of the packet or socket at hand.
pub const OWN_NETNS: i32 = -1;

/// The kind of socket that would receive a packet.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Receiver {
    Nobody,
    /// Bound to every address.
    Wildcard,
    /// Bound to the packet's destination address.
    Bound,
    /// Connected to the packet's source.
    Connected,
}

/// Asks the socket tables of `netns` who would receive a packet with this tuple.
#[inline(always)]
pub fn receiver(ctx: *mut c_void, tuple: &Tuple, netns: i32) -> Receiver {
    match tuple.protocol {
        Protocol::TCP => look_up::<true>(ctx, tuple, netns),
        Protocol::UDP => look_up::<false>(ctx, tuple, netns),
        _ => Receiver::Nobody,
    }
}

/// A tuple as the socket tables are asked for it, and its size. `short` is room for an IPv4 one.
#[inline(always)]
fn socket_tuple(tuple: &Tuple, short: &mut [u32; 3]) -> (*mut bpf_sock_tuple, u32) {
    *short = [tuple.src.0[3], tuple.dst.0[3], bytemuck::cast([tuple.src_port, tuple.dst_port])];
    // An IPv6 `bpf_sock_tuple` is laid out like the start of a `Tuple`.
    if tuple.dst.is_v4() {
        (short.as_mut_ptr().cast(), 12)
    } else {
        (ptr::from_ref(tuple).cast_mut().cast(), 36)
    }
}

/// Looks at the TCP socket of this namespace that would receive a packet with this tuple.
#[inline(always)]
pub fn with_tcp_socket<T>(
    ctx: *mut c_void,
    tuple: &Tuple,
    look: impl FnOnce(*mut bpf_sock) -> Option<T>,
) -> Option<T> {
    let mut short = [0; 3];
    let (wanted, size) = socket_tuple(tuple, &mut short);
    // SAFETY: as in `look_up`.
    unsafe {
        let socket = bpf_sk_lookup_tcp(ctx, wanted, size, i64::from(OWN_NETNS).cast_unsigned(), 0);
        if socket.is_null() {
            return None;
        }
        let seen = look(socket);
        bpf_sk_release(socket.cast());
        seen
    }
}

/// To the verifier the two helpers return different types, which may not share an instruction.
#[inline(never)]
fn look_up<const TCP: bool>(ctx: *mut c_void, tuple: &Tuple, netns: i32) -> Receiver {
    let (v4, mut short) = (tuple.dst.is_v4(), [0; 3]);
    let (wanted, size) = socket_tuple(tuple, &mut short);
    let netns = i64::from(netns).cast_unsigned();
    // SAFETY: `wanted` is readable for `size` bytes, and a socket that is found is read only until
    // it is released. The verifier checks that `ctx` is the program's context.
    unsafe {
        let helper = if TCP { bpf_skc_lookup_tcp } else { bpf_sk_lookup_udp };
        let socket = helper(ctx, wanted, size, netns, 0);
        if socket.is_null() {
            return Receiver::Nobody;
        }
        let state = (&raw const (*socket).state).read_volatile();
        // Both are read, or the compiler would choose between two pointers into the socket.
        let bound_v4 = (&raw const (*socket).src_ip4).read_volatile();
        let bound_v6 = (&raw const (*socket).src_ip6[0]).read_volatile();
        let bound = if v4 { bound_v4 } else { bound_v6 };
        bpf_sk_release(socket.cast());
        if state == BPF_TCP_ESTABLISHED || (TCP && state != BPF_TCP_LISTEN) {
            Receiver::Connected
        } else if bound == 0 {
            Receiver::Wildcard
        } else {
            Receiver::Bound
        }
    }
}
