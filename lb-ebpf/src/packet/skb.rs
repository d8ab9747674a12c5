//! The socket buffer of a TC program, and where the program can send it.

use core::{
    arch::asm, ffi::c_void, hint::cold_path, intrinsics::is_val_statically_known, mem::MaybeUninit,
    ptr,
};

use aya_ebpf::{
    bindings::{__sk_buff, BPF_F_MARK_MANGLED_0, BPF_F_PSEUDO_HDR},
    helpers::{
        bpf_csum_update, bpf_l4_csum_replace, bpf_redirect, bpf_redirect_neigh, bpf_redirect_peer,
        bpf_skb_change_head, bpf_skb_change_type, bpf_skb_load_bytes,
    },
    programs::TcContext,
};
use bytemuck::Pod;
use lb_common::{Port, Tag};

use super::{
    bytes::{Packet, Zero},
    checksum::Sum,
};
use crate::sys::global::{Argument, Output};

/// What TC does with a packet next.
#[repr(i32)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    /// On to other owners' programs, and then the stack.
    Next = -1,
    Drop = 2,
    Redirect = 7,
}

impl Output for Verdict {
    #[inline(always)]
    fn into_raw(self) -> i32 {
        self as i32
    }

    #[inline(always)]
    unsafe fn from_raw(raw: i32) -> Self {
        [Self::Drop, Self::Redirect].into_iter().find(|it| *it as i32 == raw).unwrap_or(Self::Next)
    }
}

/// The packet of a TC program.
#[derive(Clone, Copy)]
pub struct Skb(*mut __sk_buff);

/// What the ingress hook tells the egress hook about a packet. It travels in `tc_index`, which another
/// owner's filter may wipe. Only leases depend on it. It crosses a veth to the next node, as in
/// kind, so it avoids the values up to 0x7dff, on which a released agent there would act.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Note(u32);

impl Note {
    pub const BLANK: Self = Self(0);
    /// A lease has covered it, so the ingress hook has done all that there is to do.
    pub const FORWARDED: Self = Self(0x7f00);

    /// It is on the stack path, and has this number within its direction.
    #[inline(always)]
    pub const fn numbered(serial: u8) -> Self {
        Self(0x7e00 | serial as u32)
    }

    /// The number of a [`Self::numbered`] packet.
    #[inline(always)]
    pub fn serial(self) -> Option<u8> {
        (self == Self::numbered(self.0 as u8)).then_some(self.0 as u8)
    }
}

impl Argument for Skb {
    type Raw = *mut __sk_buff;

    #[inline(always)]
    fn into_raw(self) -> Self::Raw {
        self.raw().cast()
    }

    #[inline(always)]
    unsafe fn from_raw(raw: Self::Raw) -> Option<Self> {
        Some(Self(raw))
    }
}

macro_rules! skb_fields {
    ($($name:ident = $field:ident,)*) => {$(
        #[inline(always)]
        pub fn $name(self) -> u32 {
            // SAFETY: the context is valid while the program runs.
            unsafe { (&raw const (*self.0).$field).read_volatile() }
        }
    )*};
}

impl Skb {
    #[inline(always)]
    pub const fn new(ctx: &TcContext) -> Self {
        Self(ctx.skb.skb)
    }

    #[inline(always)]
    pub const fn raw(self) -> *mut c_void {
        self.0.cast()
    }

    skb_fields! {
        ifindex = ifindex,
        ingress_ifindex = ingress_ifindex,
        ether_type = protocol,
        packet_type = pkt_type,
        vlan_present = vlan_present,
        vlan_tci = vlan_tci,
        gso_size = gso_size,
        gso_segments = gso_segs,
        mark = mark,
        priority = priority,
        tc_index = tc_index,
        length = len,
        data = data,
        data_end = data_end,
    }

    #[inline(always)]
    pub fn set_mark(self, mark: u32) {
        // SAFETY: the context is valid while the program runs.
        unsafe { (&raw mut (*self.0).mark).write_volatile(mark) }
    }

    #[inline(always)]
    pub fn set_tag(self, tag: Tag) {
        // SAFETY: the context is valid while the program runs.
        unsafe { (&raw mut (*self.0).priority).write_volatile(tag.0) }
    }

    #[inline(always)]
    pub fn note(self) -> Note {
        Note(self.tc_index())
    }

    #[inline(always)]
    pub fn set_note(self, note: Note) {
        // SAFETY: the context is valid while the program runs.
        unsafe { (&raw mut (*self.0).tc_index).write_volatile(note.0) }
    }

    /// Whether the frame belongs to a VLAN. A tag with the id 0 only carries a priority.
    #[inline(always)]
    pub fn is_in_vlan(self) -> bool {
        self.vlan_present() != 0 && self.vlan_tci() & 0xfff != 0
    }

    /// The port of the socket that sent the packet, or zero.
    #[inline(always)]
    pub fn socket_port(self) -> Port {
        // SAFETY: the context is valid while the program runs, and null is not followed.
        unsafe {
            let socket = (&raw const (*self.0).__bindgen_anon_2.sk).read_volatile();
            let port =
                if socket.is_null() { 0 } else { (&raw const (*socket).src_port).read_volatile() };
            Port::new(port as u16)
        }
    }

    /// Sends the packet out of a device, past the stack.
    #[inline(always)]
    pub fn transmit(self, ifindex: u32) -> Verdict {
        self.set_note(Note::FORWARDED);
        // SAFETY: it only records the target, which the kernel checks later.
        unsafe { bpf_redirect(ifindex, 0) };
        Verdict::Redirect
    }

    /// [`Self::transmit`], to the next hop that the routes name on that device. The kernel wants
    /// a link header to replace, so a packet that has none first gets `missing` bytes for one.
    #[inline(always)]
    pub fn transmit_by_route(self, ifindex: u32, missing: usize) -> Verdict {
        self.set_note(Note::FORWARDED);
        // SAFETY: no pointer into the packet is kept, and the kernel checks the target later.
        unsafe {
            if missing != 0 && bpf_skb_change_head(self.0, missing as u32, 0) != 0 {
                return Verdict::Drop;
            }
            bpf_redirect_neigh(ifindex, ptr::null_mut(), 0, 0);
        }
        Verdict::Redirect
    }

    /// Puts an Ethernet header before a packet that has none, and leaves its addresses blank.
    #[inline(always)]
    pub fn frame(mut self) -> Option<()> {
        // SAFETY: the context is valid, and no pointer into the packet is kept.
        succeeded(unsafe { bpf_skb_change_head(self.0, 14, 0) })?;
        self.store(12, &(self.ether_type() as u16))
    }

    /// Hands the packet to the other end of a veth, as if it had been received there.
    #[inline(always)]
    pub fn hand_to_peer(self, ifindex: u32) -> Verdict {
        // SAFETY: the context is valid, and the kernel checks the target later.
        unsafe {
            // A frame that came from a bridge port was judged by that port's MAC address.
            if self.packet_type() != PACKET_HOST {
                bpf_skb_change_type(self.0, PACKET_HOST);
            }
            bpf_redirect_peer(ifindex, 0);
        }
        Verdict::Redirect
    }

    /// Where a value is, if that is in the linear area, as headers nearly always are.
    #[inline(always)]
    fn linear<T>(self, offset: usize) -> Option<*const T> {
        // Older verifiers learn nothing from a bound on a single byte at a varying offset.
        if offset > MAX_DIRECT_OFFSET || size_of::<T>() < 2 {
            return None;
        }
        let start = advance(self.data() as usize, offset);
        (start + size_of::<T>() <= self.data_end() as usize).then_some(start as *const T)
    }

    /// [`Packet::load`], by the helper, which reaches outside the linear area.
    #[inline(always)]
    fn read<T: Pod>(self, offset: usize) -> Option<T> {
        let mut value = MaybeUninit::<T>::uninit();
        let (to, len) = (value.as_mut_ptr().cast(), size_of::<T>() as u32);
        // SAFETY: on success the helper has filled all of `value`, of which any bits are valid.
        unsafe {
            succeeded(bpf_skb_load_bytes(self.0.cast(), offset as u32, to, len))?;
            Some(value.assume_init())
        }
    }

    /// Whether so many bytes can be written in place.
    #[inline(always)]
    pub fn is_linear(self, len: usize) -> bool {
        len <= (self.data_end() as usize).wrapping_sub(self.data() as usize)
    }

    #[inline(always)]
    fn add_to_checksum(self, offset: usize, change: Sum, flags: u32) -> Option<()> {
        let change = change.fold().into();
        // SAFETY: the helper checks the packet's bounds.
        succeeded(unsafe { bpf_l4_csum_replace(self.0, offset as u32, 0, change, flags.into()) })
    }
}

/// [`Skb::packet_type`] of a frame sent to the device's own MAC address.
pub const PACKET_HOST: u32 = 0;

#[inline(always)]
fn succeeded(status: i64) -> Option<()> {
    (status == 0).then_some(())
}

/// The verifier wants a bound on every offset that is added to a packet pointer.
const MAX_DIRECT_OFFSET: usize = 255;

/// Adds an offset of at most [`MAX_DIRECT_OFFSET`]. The compiler may have checked one copy of it and
/// kept another on the stack, of which Linux 6.1 then knows nothing, so it is bounded again here.
#[inline(always)]
fn advance(mut pointer: usize, offset: usize) -> usize {
    if is_val_statically_known(offset) {
        return pointer + offset;
    }
    // SAFETY: it changes only these two registers.
    unsafe {
        asm!(
            "{offset} &= {most}",
            "{pointer} += {offset}",
            pointer = inout(reg) pointer,
            offset = inout(reg) offset => _,
            most = const MAX_DIRECT_OFFSET,
            options(pure, nomem, nostack),
        );
    }
    pointer
}

impl Packet for Skb {
    #[inline(always)]
    fn len(&self) -> usize {
        self.length() as usize
    }

    #[inline(always)]
    fn is_single_skb(&self) -> bool {
        self.gso_size() == 0
    }

    #[inline(always)]
    fn load<T: Pod>(&self, offset: usize) -> Option<T> {
        if let Some(at) = self.linear::<T>(offset) {
            // SAFETY: `linear` has checked the bounds, and any bits are a valid `T`.
            return Some(unsafe { at.read() });
        }
        cold_path();
        self.read(offset)
    }

    #[inline(always)]
    fn store<T: Pod>(&mut self, offset: usize, value: &T) -> Option<()> {
        // SAFETY: `linear` has checked the bounds. The kernel gives a program that writes a header of its own.
        self.linear::<T>(offset).map(|at| unsafe { at.cast_mut().write(*value) })
    }

    #[inline(always)]
    fn note_unbalanced(&mut self, change: Sum) {
        // SAFETY: the context is valid while the program runs.
        unsafe { bpf_csum_update(self.0, change.fold().into()) };
    }

    // Only the kernel knows whether the field holds a whole checksum or, left for a NIC to finish,
    // just the pseudo-header's part. It moves the two in opposite directions, which shows which it is.
    #[inline(always)]
    fn adjust_checksum(&mut self, offset: usize, pseudo: Sum, rest: Sum, zero: Zero) -> Option<()> {
        let flags = if zero == Zero::IsAbsent { BPF_F_MARK_MANGLED_0 } else { 0 };
        if !pseudo.is_zero() {
            let before = self.load(offset)?;
            self.add_to_checksum(offset, pseudo, flags | BPF_F_PSEUDO_HDR)?;
            let after = Sum::of_half(self.load(offset)?);
            if (after - Sum::of_half(before) - pseudo).is_zero() {
                return Some(());
            }
        }
        if rest.is_zero() { Some(()) } else { self.add_to_checksum(offset, rest, flags) }
    }
}
