//! A place for the two TC programs, and what runs there now.

use anyhow::{Context, Result};
use lb_common::{Device, Side};

use super::{
    clsact::{self, Filter, Handle},
    pins::{Hook, Pin, Pins},
    sys,
};

/// The programs' sides. Egress comes first, so that no flow opens whose replies would go
/// untranslated.
pub(crate) const SIDES: [Side; 2] = [Side::EGRESS, Side::INGRESS];

const LOOPBACK: u32 = 1;

/// What comes before the IP header on a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Framing {
    Ethernet,
    Ip,
}

/// The classic filters on a device's ingress and egress.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Filters([Vec<Filter>; 2]);

impl Filters {
    pub(crate) fn read(index: u32) -> Result<Self> {
        Ok(Self([clsact::filters(index, Side::INGRESS)?, clsact::filters(index, Side::EGRESS)?]))
    }

    fn on(&self, side: Side) -> &[Filter] {
        &self.0[usize::from(side == Side::EGRESS)]
    }

    /// Whether a filter of ours could not run first.
    pub(crate) fn leave_no_first_place(&self) -> bool {
        self.0.iter().flatten().any(Filter::is_unbeatable)
    }
}

/// Whether the kernel has TCX, which came with Linux 6.6.
pub(crate) fn has_tcx() -> bool {
    sys::attached(LOOPBACK, tcx(Side::INGRESS), 0).is_ok()
}

/// Tells whether anybody has made a BPF link, as nearly all who attach by TCX do.
#[derive(Default)]
pub(crate) struct NewLinks(u32);

impl NewLinks {
    /// Since the last call. It takes one system call if there are none.
    pub(crate) fn are_there(&mut self) -> bool {
        sys::newest_link(self.0).map_or(true, |newest| newest.inspect(|it| self.0 = *it).is_some())
    }
}

/// The kernel's number for a side's TCX hook.
pub(super) fn tcx(side: Side) -> u32 {
    if side == Side::INGRESS { 46 } else { 47 }
}

/// How our programs are attached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Way {
    Tcx,
    Clsact,
}

/// What else runs on a device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Company {
    #[default]
    Nobody,
    /// Filters that judge each packet by itself.
    Stateless,
    /// Programs that may match replies with the requests that they have seen.
    Stateful,
}

/// How it is with a site.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct HookState {
    /// The id of our program for each of [`SIDES`].
    pub ours: [Option<u32>; 2],
    pub way: Option<Way>,
    /// Whether someone else's runs before one of them, and could keep packets from it.
    pub is_behind: bool,
    /// Whether attaching again would change that.
    pub can_advance: bool,
    pub company: Company,
}

impl HookState {
    pub(crate) fn is_hooked(&self) -> bool {
        self.ours.iter().all(Option::is_some)
    }
}

/// One of the node's devices, or a pod's own end of its link. Its methods are for a thread that is
/// in the device's network namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Site {
    /// What its pins are named for.
    pub key: u32,
    pub index: u32,
}

impl Site {
    pub(crate) const fn on_node(index: u32) -> Self {
        Self { key: index, index }
    }

    pub(crate) const fn is_inside(self) -> bool {
        Device::is_inside_key(self.key)
    }

    pub(super) const fn handle(self) -> Handle {
        if self.is_inside() { Handle::INSIDE } else { Handle::NODE }
    }

    /// The side of the device that a program sits on. What leaves a pod arrives at the node.
    pub(super) fn facing(self, program: Side) -> Side {
        if (program == Side::INGRESS) == self.is_inside() { Side::EGRESS } else { Side::INGRESS }
    }

    pub(super) fn pin(self, program: Side) -> Pin {
        Pin::Device(if program == Side::INGRESS { Hook::Ingress } else { Hook::Egress }, self.key)
    }

    /// TCX programs run before all filters. `is_known` spares a look at the pins for ids that are
    /// known to be ours.
    pub(crate) fn hook_state(
        self,
        pins: &Pins,
        filters: &Filters,
        has_tcx: bool,
        is_known: impl Fn(u32) -> bool,
    ) -> Result<HookState> {
        let mut hook_state = HookState::default();
        for (place, side) in SIDES.into_iter().enumerate() {
            let links = has_tcx.then(|| sys::attached(self.index, tcx(self.facing(side)), 0));
            let links = links.transpose().context("cannot list TCX programs")?.unwrap_or_default();
            let linked = match links.iter().copied().find(|id| is_known(*id)) {
                None if !links.is_empty() => pins.program(self.pin(side))?,
                known => known,
            };
            let linked = linked.filter(|id| links.contains(id));
            let filters = filters.on(self.facing(side));
            let (own, others): (Vec<_>, Vec<_>) =
                filters.iter().partition(|it| it.is_under(self.handle()));
            if linked.is_some() {
                let is_behind = links.first().copied() != linked;
                (hook_state.ours[place], hook_state.way) = (linked, Some(Way::Tcx));
                hook_state.is_behind |= is_behind;
                hook_state.can_advance |= is_behind;
            } else if let Some(filter) = own.first() {
                let ahead = filters.first().filter(|first| first != filter);
                (hook_state.ours[place], hook_state.way) = (filter.program, Some(Way::Clsact));
                hook_state.is_behind |= ahead.is_some() || !links.is_empty();
                // A stand-in is left over if an agent was killed in mid-move.
                hook_state.can_advance |= ahead.is_some_and(|it| !it.is_unbeatable())
                    || own.iter().any(|it| it.handle != self.handle());
            }
            let by_kind = |it: &Filter| {
                if it.may_keep_state() { Company::Stateful } else { Company::Stateless }
            };
            let by_link = links.iter().filter(|id| Some(**id) != linked).map(|_| Company::Stateful);
            hook_state.company =
                others.into_iter().map(by_kind).chain(by_link).fold(hook_state.company, Ord::max);
        }
        Ok(hook_state)
    }

    /// Removes all that is ours, and first what opens flows.
    pub(crate) fn detach(self, pins: &Pins) -> Result<()> {
        for hook in Hook::ALL {
            let pin = Pin::Device(hook, self.key);
            if !pins.path(pin).exists() {
                continue;
            }
            match hook {
                Hook::Filters => SIDES.into_iter().rev().try_for_each(|side| {
                    clsact::detach(self.index, self.facing(side), self.handle())
                })?,
                Hook::Qdisc => clsact::remove_qdisc(self.index)?,
                _ => {}
            }
            pins.remove(pin)?;
        }
        Ok(())
    }
}
