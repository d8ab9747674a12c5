//! Attaches the programs in ways that outlive the agent. A hook that already has one of ours has it
//! swapped in one step, so no packet finds the hook empty, or finds two.

use std::{
    collections::{HashMap, HashSet},
    fs::{self, File},
    os::{fd::AsFd, unix::fs::MetadataExt},
    path::Path,
};

use anyhow::{Context, Result};
use aya::programs::{
    CgroupAttachMode, LinkOrder, ProgramFd, SchedClassifier, TcAttachType, XdpMode, links::FdLink,
    tc::TcAttachOptions,
};
use lb_common::Side;

use super::{
    Programs, clsact,
    pins::{Hook, Pin, Pins},
    sys,
};
use crate::config::TcChoice;

/// Those that translate back come first, so that no socket is ever shown a backend.
pub const SOCKET_HOOKS: [&str; 8] = [
    "sock_recvmsg4",
    "sock_recvmsg6",
    "sock_peername4",
    "sock_peername6",
    "sock_sendmsg4",
    "sock_sendmsg6",
    "sock_connect4",
    "sock_connect6",
];

/// Egress comes first, so that no flow opens whose replies would go untranslated.
const SIDES: [(Side, Hook, TcAttachType); 2] = [
    (Side::EGRESS, Hook::Egress, TcAttachType::Egress),
    (Side::INGRESS, Hook::Ingress, TcAttachType::Ingress),
];

/// What comes before the IP header on a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Framing {
    Ethernet,
    Ip,
}

/// Where the XDP program runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum XdpAttachment {
    Native,
    Generic,
}

impl XdpAttachment {
    const fn hook(self) -> Hook {
        match self {
            Self::Native => Hook::NativeXdp,
            Self::Generic => Hook::GenericXdp,
        }
    }
}

/// Whether the kernel has TCX, which came with Linux 6.6.
pub fn has_tcx() -> bool {
    SchedClassifier::query_tcx("lo", TcAttachType::Ingress).is_ok()
}

pub struct Hooks {
    programs: Programs,
    pins: Pins,
    has_tcx: bool,
    choice: TcChoice,
    /// The hooks of each device that hold these programs, and not earlier ones.
    current: HashMap<u32, HashSet<Hook>>,
}

impl Hooks {
    /// Verifies the programs before any running one is touched.
    pub fn new(mut programs: Programs, pin_dir: &Path, choice: TcChoice) -> Result<Self> {
        programs.verify()?;
        let pins = Pins::under(pin_dir);
        fs::create_dir_all(pins.dir())
            .with_context(|| format!("cannot create {}", pins.dir().display()))?;
        Ok(Self { programs, pins, has_tcx: has_tcx(), choice, current: HashMap::new() })
    }

    /// The pins are named for their cgroup, so that hooks on an earlier one are not kept.
    pub fn attach_sockets(&mut self, cgroup: &File) -> Result<()> {
        let id = cgroup.metadata()?.ino();
        for name in SOCKET_HOOKS {
            let (pin, program) = (Pin::Socket(name, id), self.programs.socket(name)?);
            if !swap(&self.pins, pin, program.fd()?)? {
                let link = program
                    .attach(cgroup, CgroupAttachMode::Single)
                    .with_context(|| format!("cannot attach {name} to the cgroup"))?;
                FdLink::try_from(program.take_link(link)?)?.pin(self.pins.path(pin))?;
            }
        }
        self.remove_all(|pin| matches!(pin, Pin::Socket(_, other) if other != id))
    }

    fn remove_all(&self, is_stale: impl Fn(Pin) -> bool) -> Result<()> {
        let mut stale = self.pins.list()?.into_iter().filter(|pin| is_stale(*pin));
        stale.try_for_each(|pin| self.pins.remove(pin))
    }

    fn is_current(&self, index: u32, hook: Hook) -> bool {
        self.current.get(&index).is_some_and(|hooks| hooks.contains(&hook))
    }

    /// A device keeps the way that it was first attached in: both at once would translate twice.
    fn uses_clsact(&self, index: u32) -> Result<bool> {
        if self.pins.is_live(Pin::Device(Hook::Egress, index))? {
            return Ok(false);
        }
        Ok(!self.has_tcx
            || self.choice == TcChoice::Clsact
            || clsact::is_attached(index, Side::EGRESS)?)
    }

    /// We go first on both hooks: a program before ours could end the chain.
    pub fn attach_tc(&mut self, index: u32, device: &str, framing: Framing) -> Result<()> {
        if self.is_current(index, Hook::Ingress) {
            return Ok(());
        }
        // Anyone can delete a filter, so those are looked at every time.
        if self.is_current(index, Hook::Filters) && self.pins.has_tc(index)? {
            return Ok(());
        }
        let uses_clsact = self.uses_clsact(index)?;
        if uses_clsact {
            self.pins.mark(Pin::Device(Hook::Filters, index))?;
            if clsact::add_qdisc(index)? {
                self.pins.mark(Pin::Device(Hook::Qdisc, index))?;
            }
        }
        for (side, hook, attach_type) in SIDES {
            let suffix = if framing == Framing::Ip { "_ip" } else { "" };
            let program = self.programs.tc(&format!("tc_{}{suffix}", side.name()))?;
            let pin = Pin::Device(hook, index);
            if uses_clsact {
                clsact::attach(index, side, program.fd()?.as_fd())?;
            } else if !swap(&self.pins, pin, program.fd()?)? {
                let first = TcAttachOptions::TcxOrder(LinkOrder::first());
                let link = program.attach_with_options(device, attach_type, first)?;
                FdLink::try_from(program.take_link(link)?)?.pin(self.pins.path(pin))?;
            }
        }
        let hooks: &[_] =
            if uses_clsact { &[Hook::Filters] } else { &[Hook::Egress, Hook::Ingress] };
        self.current.entry(index).or_default().extend(hooks);
        Ok(())
    }

    /// Attaches the XDP program in the way given, or detaches it.
    pub fn set_xdp(&mut self, index: u32, wanted: Option<XdpAttachment>) -> Result<()> {
        for other in [XdpAttachment::Native, XdpAttachment::Generic] {
            if Some(other) != wanted {
                self.pins.remove(Pin::Device(other.hook(), index))?;
                self.current.entry(index).or_default().remove(&other.hook());
            }
        }
        let Some(wanted) = wanted.filter(|it| !self.is_current(index, it.hook())) else {
            return Ok(());
        };
        let (pin, program) = (Pin::Device(wanted.hook(), index), self.programs.xdp()?);
        if !swap(&self.pins, pin, program.fd()?)? {
            let mode = if wanted == XdpAttachment::Native { XdpMode::Driver } else { XdpMode::Skb };
            let link = program.attach_to_if_index(index, mode)?;
            FdLink::try_from(program.take_link(link)?)?.pin(self.pins.path(pin))?;
        }
        self.current.entry(index).or_default().insert(wanted.hook());
        Ok(())
    }

    /// Detaches from every device but those to `keep`.
    pub fn retain(&mut self, keep: impl Fn(u32) -> bool) -> Result<()> {
        self.current.retain(|index, _| keep(*index));
        self.remove_all(|pin| matches!(pin, Pin::Device(_, index) if !keep(index)))
    }

    /// Whether someone else has a TCX program on the device. If in doubt, someone has.
    pub fn has_foreign_tcx(&self, index: u32, device: &str) -> bool {
        self.has_tcx
            && SIDES.into_iter().any(|(_, hook, attach_type)| {
                let ours = usize::from(self.is_current(index, hook));
                SchedClassifier::query_tcx(device, attach_type)
                    .map_or(true, |(_, all)| all.len() > ours)
            })
    }
}

/// Puts `program` into the link at `pin`. If there is no live one, clears the place and returns false.
fn swap(pins: &Pins, pin: Pin, program: &ProgramFd) -> Result<bool> {
    let path = pins.path(pin);
    let swapped = pins.is_live(pin)?
        && sys::swap_program(&path, program.as_fd())
            .with_context(|| format!("cannot update {}", path.display()))?;
    if !swapped {
        pins.remove(pin)?;
    }
    Ok(swapped)
}
