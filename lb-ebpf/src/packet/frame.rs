//! The raw frame of an XDP program.

use aya_ebpf::{
    bindings::{xdp_action, xdp_md},
    helpers::bpf_redirect,
    programs::XdpContext,
};
use bytemuck::Pod;

use super::bytes::Packet;

/// The packet of an XDP program, or of a multi-buffer one the first buffer.
#[derive(Clone, Copy)]
pub struct Frame {
    start: usize,
    end: usize,
    ifindex: u32,
}

impl Frame {
    #[inline(always)]
    pub fn new(ctx: &XdpContext) -> Self {
        // SAFETY: the context is valid while the program runs.
        let xdp_md { ingress_ifindex, .. } = unsafe { *ctx.ctx };
        Self { start: ctx.data(), end: ctx.data_end(), ifindex: ingress_ifindex }
    }

    #[inline(always)]
    pub const fn ifindex(&self) -> u32 {
        self.ifindex
    }

    /// The verdict that sends the frame out of a device.
    #[inline(always)]
    pub fn transmit(&self, ifindex: u32) -> u32 {
        if ifindex == self.ifindex {
            return xdp_action::XDP_TX;
        }
        // SAFETY: it only records the target, which the kernel checks later.
        u32::try_from(unsafe { bpf_redirect(ifindex, 0) }).unwrap_or(xdp_action::XDP_DROP)
    }

    #[inline(always)]
    fn at<T>(&self, offset: usize) -> Option<*mut T> {
        let start = self.start + offset;
        (start + size_of::<T>() <= self.end).then_some(start as *mut T)
    }
}

// IP headers lie two bytes off alignment. Both x86 and arm64 allow that, and an access that the
// compiler knew to be unaligned would be split into bytes.
impl Packet for Frame {
    const VARIABLE_HEADERS: bool = false;

    #[inline(always)]
    fn len(&self) -> usize {
        self.end - self.start
    }

    #[inline(always)]
    fn load<T: Pod>(&self, offset: usize) -> Option<T> {
        // SAFETY: `at` has checked the bounds, and any bits are a valid `T`.
        self.at::<T>(offset).map(|at| unsafe { at.read() })
    }

    #[inline(always)]
    fn store<T: Pod>(&mut self, offset: usize, value: &T) -> Option<()> {
        // SAFETY: `at` has checked the bounds.
        self.at::<T>(offset).map(|at| unsafe { at.write(*value) })
    }
}
