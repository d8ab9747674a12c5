//! Counts each pod's established flows, so that one pod cannot fill the table for all.

use lb_common::{Flow, Share};

use crate::sys::{
    atomic,
    maps::{SHARES, Table},
};

#[inline(always)]
pub fn admit(share: Share, capacity: u32) -> bool {
    SHARES.entry(&0).is_none_or(|shares| shares.admit(share, capacity))
}

#[inline(always)]
fn change(share: Share, by: i32) {
    if let Some(shares) = SHARES.entry(&0).filter(|_| share != Share::NONE) {
        atomic::add(bytemuck::cast_mut(shares.of(share)), by.cast_unsigned());
        atomic::add(bytemuck::cast_mut(&mut shares.total), by.cast_unsigned());
    }
}

/// Of two CPUs that do this at once, the second undoes the count of the first.
#[inline(always)]
pub fn join(flow: &mut Flow, share: Share) {
    change(Share(atomic::swap(&mut flow.share.0, share.0)), -1);
    change(share, 1);
}

#[inline(always)]
pub fn leave(flow: &mut Flow) {
    if flow.share != Share::NONE {
        change(Share(atomic::swap(&mut flow.share.0, Share::NONE.0)), -1);
    }
}
