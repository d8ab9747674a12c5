//! Which flows make way for new ones, and how much of the table one pod may hold.

use bytemuck::{Pod, Zeroable};

use super::{Flow, FlowState};
use crate::{Addr, Protocol, SECOND};

/// Time for the last packets of a flow that has ended.
const LAST_PACKETS: u64 = SECOND / 20;
/// Linux keeps a closed connection in TIME_WAIT for a minute, by a timer that may be an eighth late.
const TIME_WAIT: u64 = 68 * SECOND;

/// Links whose indexes are this far apart have one share between them.
const SHARES: u32 = 8192;

/// What is lost with a flow. The least makes way first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Worth {
    /// It has expired.
    Nothing,
    /// It has expired, but its backend may still remember its translated source port.
    RestingPort,
    /// It is closed, or was a single UDP exchange.
    Ended,
    /// It is unanswered, or too young to tell.
    Tentative,
    /// It is never evicted.
    Established,
}

impl Flow {
    /// The `expires_at` of a record that one CPU is making or removing, and no other may touch.
    pub const SEIZED: u64 = 0x5e1;

    /// What would be lost with it.
    #[inline]
    pub fn worth(&self, now: u64) -> Worth {
        if self.expires_at <= now {
            let has_port = self.masquerade != 0 && self.protocol == Protocol::TCP;
            let is_closed = self.request.finished & self.reply.finished != 0;
            let rests =
                has_port && is_closed && self.expires_at != 0 && self.silence(now) < TIME_WAIT;
            return if rests { Worth::RestingPort } else { Worth::Nothing };
        }
        if self.is_established() {
            return Worth::Established;
        }
        let has_ended = self.state() == FlowState::Closed || self.is_single_exchange();
        if has_ended && self.silence(now) >= LAST_PACKETS { Worth::Ended } else { Worth::Tentative }
    }

    /// The share of the pod that it comes from, if `link` is that pod's alone. Else, or if `link`
    /// is zero, its address has to stand for the pod.
    #[inline]
    pub const fn share_by(&self, link: u32) -> Share {
        let Addr([a, b, c, d]) = self.client.addr;
        let by_address = (a ^ b ^ c ^ d).wrapping_mul(0x9e37_79b1) >> 16;
        let number = if link == 0 || self.turned != 0 { by_address } else { link };
        Share(number % SHARES + 1)
    }
}

/// One of the [`Shares`], or none.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Share(pub u32);

impl Share {
    /// Of a flow that is not counted.
    pub const NONE: Self = Self(0);
}

/// How many established flows the pods have. The counts are signed, as the agent's recount may come
/// between a flow's end and its subtraction.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Shares {
    /// Of all together.
    pub total: i32,
    held: [i32; SHARES as usize],
}

impl Shares {
    /// Of one.
    #[inline]
    pub const fn of(&mut self, share: Share) -> &mut i32 {
        &mut self.held[(share.0.wrapping_sub(1) % SHARES) as usize]
    }

    /// Whether a pod may have one more. It may hold seven times what no established flow does, so
    /// alone it gets seven eighths of the table, and a pod with few flows finds room to the last.
    #[inline]
    pub fn admit(&mut self, share: Share, capacity: u32) -> bool {
        let free = i64::from(capacity) - i64::from(self.total);
        i64::from(*self.of(share)) < 7 * free
    }
}
