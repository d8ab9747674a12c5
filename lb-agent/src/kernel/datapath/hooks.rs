//! Attaches the programs in ways that outlive the agent. A hook that already has one of ours has it
//! swapped in one step, so no packet finds the hook empty, or finds two.

use std::{
    collections::{HashMap, HashSet, hash_map::Entry},
    fs::{self, File},
    os::{
        fd::{AsFd, BorrowedFd},
        unix::fs::MetadataExt,
    },
    path::Path,
};

use anyhow::{Context, Result};
use aya::programs::ProgramFd;
use lb_common::Side;

use super::{
    Programs, SOCKET_HOOKS, cgroup, clsact,
    pins::{Hook, Pin, Pins},
    site::{self, Filters, Framing, HookState, SIDES, Site, Way},
    sys::{self, Link},
};

/// Puts a TCX program before all others.
const FIRST: u32 = 1 << 3;
const XDP: u32 = 37;

/// Where the XDP program runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum XdpAttachment {
    Native,
    Generic,
}

impl XdpAttachment {
    const ALL: [Self; 2] = [Self::Native, Self::Generic];

    const fn pin(self, index: u32) -> Pin {
        match self {
            Self::Native => Pin::Device(Hook::NativeXdp, index),
            Self::Generic => Pin::Device(Hook::GenericXdp, index),
        }
    }

    const fn flag(self) -> u32 {
        match self {
            Self::Native => 1 << 2,
            Self::Generic => 1 << 1,
        }
    }
}

/// One loading of the programs.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
struct Loading {
    is_inside: bool,
    /// A TCX hook takes no program twice, so ours gets ahead of another owner's by a twin.
    is_twin: bool,
}

pub(crate) struct Hooks {
    programs: Programs,
    /// Each is loaded when it is first needed.
    copies: HashMap<Loading, Programs>,
    pins: Pins,
    has_tcx: bool,
    /// The way for a device that has none of ours yet.
    way: Way,
    /// The ids of these programs, as opposed to an earlier agent's.
    current: HashSet<u32>,
}

impl Hooks {
    /// Verifies the programs before any running one is touched.
    pub(crate) fn new(mut programs: Programs, pin_dir: &Path, preferred: Way) -> Result<Self> {
        programs.verify()?;
        let pins = Pins::under(pin_dir);
        fs::create_dir_all(pins.dir())
            .with_context(|| format!("cannot create {}", pins.dir().display()))?;
        pins.finish_replacing()?;
        let has_tcx = site::has_tcx();
        let way = if has_tcx { preferred } else { Way::Clsact };
        Ok(Self { programs, copies: HashMap::new(), pins, has_tcx, way, current: HashSet::new() })
    }

    pub(crate) const fn pins(&self) -> &Pins {
        &self.pins
    }

    /// A device keeps the way that it was first attached in: both at once would translate twice.
    pub(crate) fn way(&self, hook_state: &HookState) -> Way {
        hook_state.way.unwrap_or(self.way)
    }

    /// The pins are named for their cgroup, so that hooks on an earlier one are not kept.
    pub(crate) fn attach_sockets(&mut self, cgroup: &File) -> Result<()> {
        let id = cgroup.metadata()?.ino();
        for (name, hook) in SOCKET_HOOKS.into_iter().zip(cgroup::ATTACH_TYPES) {
            let (pin, program) = (Pin::Socket(name, id), self.programs.get(name)?.fd()?.as_fd());
            if !swap(&self.pins, pin, program)? {
                let link = Link::create(program, cgroup::target(cgroup), hook, 0).with_context(|| {
                    format!(
                        "cannot attach {name} to the cgroup (`lbctl check` names any other owner's \
                         hook that keeps it out)"
                    )
                })?;
                self.pins.replace(pin, &link)?;
            }
        }
        let pins = self.pins.list()?.into_iter();
        let mut stale = pins.filter(|pin| matches!(pin, Pin::Socket(_, other) if *other != id));
        stale.try_for_each(|pin| self.pins.remove(pin))
    }

    /// Verifies the programs for pods' own ends, so that the first such pod need not wait for that.
    pub(crate) fn prepare_inside(&mut self) -> Result<()> {
        let inside = Loading { is_inside: true, is_twin: false };
        SIDES.into_iter().try_for_each(|side| self.tc(inside, side, Framing::Ethernet).map(drop))
    }

    /// A TC program and its id.
    fn tc(&mut self, loading: Loading, side: Side, framing: Framing) -> Result<(u32, ProgramFd)> {
        let programs = match self.copies.entry(loading) {
            _ if loading == Loading::default() => &mut self.programs,
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => place.insert(self.programs.again(loading.is_inside)?),
        };
        let suffix = if framing == Framing::Ip { "_ip" } else { "" };
        let program = programs.tc(&format!("tc_{}{suffix}", side.name()))?;
        let id = program.info()?.id();
        self.current.insert(id);
        Ok((id, program.fd()?.try_clone()?))
    }

    pub(crate) fn hook_state(&self, site: Site, filters: &Filters) -> Result<HookState> {
        site.hook_state(&self.pins, filters, self.has_tcx, |id| self.current.contains(&id))
    }

    /// Whether a site has, or may have, TC programs of an earlier loading.
    pub(crate) fn is_outdated(&self, site: Site) -> bool {
        let hook_state =
            Filters::read(site.index).and_then(|filters| self.hook_state(site, &filters));
        !hook_state.is_ok_and(|it| it.ours.iter().flatten().all(|id| self.current.contains(id)))
    }

    /// Sees to it that a site has these programs, and that they run first: one before ours could end
    /// the chain. Returns how it is then.
    pub(crate) fn attach_tc(
        &mut self,
        site: Site,
        framing: Framing,
        held: HookState,
    ) -> Result<HookState> {
        let is_current = |id: &Option<u32>| id.is_some_and(|id| self.current.contains(&id));
        if held.ours.iter().all(is_current) && !held.can_advance {
            return Ok(held);
        }
        let way = self.way(&held);
        if way == Way::Clsact {
            self.pins.mark(Pin::Device(Hook::Filters, site.key))?;
            if clsact::add_qdisc(site.index)? {
                self.pins.mark(Pin::Device(Hook::Qdisc, site.key))?;
            }
        }
        for (side, own) in SIDES.into_iter().zip(held.ours) {
            let usual = Loading { is_inside: site.is_inside(), is_twin: false };
            let (id, mut program) = self.tc(usual, side, framing)?;
            if way == Way::Tcx && held.can_advance && own == Some(id) {
                program = self.tc(Loading { is_twin: true, ..usual }, side, framing)?.1;
            }
            let (program, pin, facing) = (program.as_fd(), site.pin(side), site.facing(side));
            if way == Way::Clsact {
                clsact::attach(site.index, facing, site.handle(), program)?;
            } else if held.can_advance || own.is_none() || !swap(&self.pins, pin, program)? {
                let link = Link::create(program, site.index, site::tcx(facing), FIRST)
                    .context("cannot attach a TCX program")?;
                self.pins.replace(pin, &link)?;
            }
        }
        self.hook_state(site, &Filters::read(site.index)?)
    }

    /// How the XDP program of this or an earlier agent is attached to a device.
    pub(crate) fn xdp(&self, index: u32) -> Result<Option<XdpAttachment>> {
        for how in XdpAttachment::ALL {
            if self.pins.is_live(how.pin(index))? {
                return Ok(Some(how));
            }
        }
        Ok(None)
    }

    /// Attaches the XDP program in the way given, or detaches it. Swapping one resets no link.
    pub(crate) fn set_xdp(&mut self, index: u32, wanted: Option<XdpAttachment>) -> Result<()> {
        for other in XdpAttachment::ALL.into_iter().filter(|it| Some(*it) != wanted) {
            self.pins.remove(other.pin(index))?;
        }
        let Some(wanted) = wanted else { return Ok(()) };
        let (pin, program) = (wanted.pin(index), self.programs.xdp()?);
        if self.pins.program(pin)? == Some(program.info()?.id()) {
            return Ok(());
        }
        let program = program.fd()?.as_fd();
        if !swap(&self.pins, pin, program)? {
            self.pins.replace(pin, &Link::create(program, index, XDP, wanted.flag())?)?;
        }
        Ok(())
    }
}

/// Puts `program` into the link at `pin`. Returns false if there is no live one.
fn swap(pins: &Pins, pin: Pin, program: BorrowedFd<'_>) -> Result<bool> {
    let path = pins.path(pin);
    Ok(pins.is_live(pin)?
        && sys::swap_program(&path, program)
            .with_context(|| format!("cannot update {}", path.display()))?)
}
