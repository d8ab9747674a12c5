//! Attaches the programs through pinned links, which outlive the agent. A link that is already
//! pinned has its program swapped in one step, so no packet finds the hook empty.

use std::{
    collections::{HashMap, HashSet},
    fs::{self, File},
    io,
    os::{fd::AsFd, unix::fs::MetadataExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use aya::programs::{
    CgroupAttachMode, LinkOrder, ProgramFd, SchedClassifier, TcAttachType, XdpMode, links::FdLink,
    tc::TcAttachOptions,
};

use super::{Programs, sys};

/// Those that translate back come first, so that no socket is ever shown a backend.
const SOCKET_HOOKS: [&str; 8] = [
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
const SIDES: [(&str, TcAttachType); 2] =
    [("egress", TcAttachType::Egress), ("ingress", TcAttachType::Ingress)];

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
    const fn pin_name(self) -> &'static str {
        match self {
            Self::Native => "xdp",
            Self::Generic => "xdpgeneric",
        }
    }
}

pub struct Hooks {
    programs: Programs,
    dir: PathBuf,
    /// The pins of each device that hold this agent's programs, and not an earlier one's.
    current: HashMap<u32, HashSet<&'static str>>,
}

impl Hooks {
    /// Verifies every program that is always needed, before any running one is touched.
    pub fn new(mut programs: Programs, pin_dir: &Path) -> Result<Self> {
        for name in ["tc_egress", "tc_ingress"].into_iter().chain(SOCKET_HOOKS) {
            programs.get(name)?;
        }
        let dir = pin_dir.join("links");
        fs::create_dir_all(&dir).with_context(|| format!("cannot create {}", dir.display()))?;
        Ok(Self { programs, dir, current: HashMap::new() })
    }

    /// The pins are named for their cgroup, so that hooks on an earlier one are not kept.
    pub fn attach_sockets(&mut self, cgroup: &File) -> Result<()> {
        let suffix = format!("@{}", cgroup.metadata()?.ino());
        for name in SOCKET_HOOKS {
            let pin = self.dir.join(format!("{name}{suffix}"));
            let program = self.programs.socket(name)?;
            if !swap(&pin, program.fd()?)? {
                let link = program
                    .attach(cgroup, CgroupAttachMode::Single)
                    .with_context(|| format!("cannot attach {name} to the cgroup"))?;
                FdLink::try_from(program.take_link(link)?)?.pin(&pin)?;
            }
        }
        self.unpin_all(|name| name.contains('@') && !name.ends_with(&suffix))
    }

    fn unpin_all(&self, is_stale: impl Fn(&str) -> bool) -> Result<()> {
        for entry in self.dir.read_dir()? {
            let entry = entry?;
            if entry.file_name().to_str().is_some_and(&is_stale) {
                unpin(&entry.path())?;
            }
        }
        Ok(())
    }

    fn pin(&self, index: u32, hook: &str) -> PathBuf {
        self.dir.join(format!("{index}-{hook}"))
    }

    fn is_current(&self, index: u32, hook: &str) -> bool {
        self.current.get(&index).is_some_and(|hooks| hooks.contains(hook))
    }

    /// We go first on both hooks: a program before ours could end the chain.
    pub fn attach_tc(&mut self, index: u32, device: &str, framing: Framing) -> Result<()> {
        for (side, attach_type) in SIDES {
            if self.is_current(index, side) {
                continue;
            }
            let pin = self.pin(index, side);
            let suffix = if framing == Framing::Ip { "_ip" } else { "" };
            let program = self.programs.tc(&format!("tc_{side}{suffix}"))?;
            if !swap(&pin, program.fd()?)? {
                let first = TcAttachOptions::TcxOrder(LinkOrder::first());
                let link = program.attach_with_options(device, attach_type, first)?;
                FdLink::try_from(program.take_link(link)?)?.pin(&pin)?;
            }
            self.current.entry(index).or_default().insert(side);
        }
        Ok(())
    }

    /// Attaches the XDP program in the way given, or detaches it.
    pub fn set_xdp(&mut self, index: u32, wanted: Option<XdpAttachment>) -> Result<()> {
        for other in [XdpAttachment::Native, XdpAttachment::Generic] {
            if Some(other) != wanted {
                unpin(&self.pin(index, other.pin_name()))?;
                self.current.entry(index).or_default().remove(other.pin_name());
            }
        }
        let Some(wanted) = wanted.filter(|it| !self.is_current(index, it.pin_name())) else {
            return Ok(());
        };
        let pin = self.pin(index, wanted.pin_name());
        let program = self.programs.xdp()?;
        if !swap(&pin, program.fd()?)? {
            let mode = if wanted == XdpAttachment::Native { XdpMode::Driver } else { XdpMode::Skb };
            let link = program.attach_to_if_index(index, mode)?;
            FdLink::try_from(program.take_link(link)?)?.pin(&pin)?;
        }
        self.current.entry(index).or_default().insert(wanted.pin_name());
        Ok(())
    }

    /// Detaches from every device but those to `keep`.
    pub fn retain(&mut self, keep: impl Fn(u32) -> bool) -> Result<()> {
        self.current.retain(|index, _| keep(*index));
        let index = |name: &str| name.split_once('-')?.0.parse().ok();
        self.unpin_all(|name| index(name).is_some_and(|index| !keep(index)))
    }

    /// Whether someone else has a TCX program on the device. If in doubt, someone has.
    pub fn has_foreign_tcx(&self, index: u32, device: &str) -> bool {
        SIDES.into_iter().any(|(side, attach_type)| {
            let ours = usize::from(self.is_current(index, side));
            SchedClassifier::query_tcx(device, attach_type)
                .map_or(true, |(_, all)| all.len() > ours)
        })
    }
}

/// Puts `program` into the link at `pin`. If there is no live one, clears the place and returns false.
fn swap(pin: &Path, program: &ProgramFd) -> Result<bool> {
    let swapped = sys::swap_program(pin, program.as_fd())
        .with_context(|| format!("cannot update {}", pin.display()))?;
    if !swapped {
        unpin(pin)?;
    }
    Ok(swapped)
}

fn unpin(pin: &Path) -> Result<()> {
    match fs::remove_file(pin) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => {
            Err(error).with_context(|| format!("cannot remove {}", pin.display()))
        }
        _ => Ok(()),
    }
}
