//! Loads the embedded programs over the pinned maps.

use std::{
    fs,
    panic::resume_unwind,
    path::{Path, PathBuf},
    thread,
};

use anyhow::{Context, Result, anyhow};
use aya::{
    Ebpf, EbpfLoader,
    maps::MapData,
    programs::{Program, ProgramError, SchedClassifier, Xdp},
};

use super::{Maps, Sizes, name::MapName, trace};

static OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/lb-ebpf.o"));

/// Those that clean up and translate back come first, so that no socket is ever shown a backend.
pub(crate) const SOCKET_HOOKS: [&str; 9] = [
    "sock_release",
    "sock_recvmsg4",
    "sock_recvmsg6",
    "sock_peername4",
    "sock_peername6",
    "sock_sendmsg4",
    "sock_sendmsg6",
    "sock_connect4",
    "sock_connect6",
];

/// The kernel programs. Each goes through the verifier when it is first asked for.
pub struct Programs(Ebpf, Recipe);

/// A constant of the programs that is off unless it is named.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Mode {
    Trace,
    Resizing,
    Inside,
}

impl Mode {
    const fn symbol(self) -> &'static str {
        match self {
            Self::Trace => "TRACE",
            Self::Resizing => "RESIZING",
            Self::Inside => "INSIDE",
        }
    }
}

/// How the object is loaded.
#[derive(Clone, Default)]
struct Recipe {
    sizes: Vec<(MapName, u32)>,
    pins: Vec<(String, PathBuf)>,
    modes: Vec<Mode>,
    capacities: Vec<(&'static str, u32)>,
}

impl Recipe {
    fn new(dir: &Path, sizes: Sizes, pin: impl Fn(MapName) -> PathBuf) -> Result<Self> {
        let capacity = |name, wanted| match pin(name) {
            path if path.exists() => anyhow::Ok(MapData::from_pin(path)?.info()?.max_entries()),
            _ => Ok(wanted),
        };
        Maps::pin_pointers(dir)?;
        Ok(Self {
            sizes: Maps::inspect(dir, sizes)?.into_iter().map(|it| (it.0, it.1)).collect(),
            pins: Maps::names().map(|name| (name.to_string(), pin(name))).collect(),
            modes: Vec::new(),
            capacities: vec![
                ("POD_CAPACITY", capacity(MapName::POD_FLOWS, sizes.max_flows)?),
                ("OUTSIDE_CAPACITY", capacity(MapName::OUTSIDE_FLOWS, sizes.max_outside_flows)?),
            ],
        })
    }

    fn load(self) -> Result<Programs> {
        let mut loader = EbpfLoader::new();
        // The programs read no kernel structures, so the megabytes that describe those can go.
        loader.btf(None);
        #[cfg(target_env = "gnu")]
        // SAFETY: it only hands free memory back to the kernel, which other threads could not reuse.
        unsafe {
            libc::malloc_trim(0);
        }
        for (name, size) in &self.sizes {
            loader.map_max_entries(name.0, *size);
        }
        for (name, path) in &self.pins {
            loader.map_pin_path(name, path);
        }
        for mode in &self.modes {
            loader.override_global(mode.symbol(), &1_u8, true);
        }
        for (symbol, capacity) in &self.capacities {
            loader.override_global(symbol, capacity, true);
        }
        let mut object = loader.load(OBJECT).context("cannot create the eBPF maps")?;
        if self.modes.contains(&Mode::Trace) {
            trace::start(&mut object)?;
        }
        Ok(Programs(object, self))
    }
}

impl Programs {
    /// Creates the maps that are not yet pinned under `pin_dir`, and takes over the rest with the
    /// sizes that they have. With `trace`, the programs log every packet that they handle.
    pub fn new(pin_dir: &Path, sizes: Sizes, trace: bool) -> Result<Self> {
        let dir = Maps::folder(pin_dir)?;
        fs::create_dir_all(&dir).with_context(|| format!("cannot create {}", dir.display()))?;
        let mut recipe = Recipe::new(&dir, sizes, |name| dir.join(name))?;
        recipe.modes.extend(trace.then_some(Mode::Trace));
        let programs = recipe.load()?;
        Maps::prepare(&dir, sizes)?;
        Ok(programs)
    }

    /// [`Self::new`] and [`Self::verify`]. If the kernel refuses, the maps that this has added are
    /// removed again, so that the pinned state is still the running release's.
    pub(crate) fn verified(pin_dir: &Path, sizes: Sizes, trace: bool) -> Result<Self> {
        let dir = Maps::folder(pin_dir)?;
        let added: Vec<_> =
            Maps::names().map(|it| dir.join(it)).filter(|it| !it.exists()).collect();
        let programs = Self::new(pin_dir, sizes, trace);
        programs.and_then(|mut it| it.verify().map(|()| it)).inspect_err(|_| {
            for pin in &added {
                let _ = fs::remove_file(pin);
            }
            let _ = fs::remove_dir(&dir);
        })
    }

    /// Programs that use the map at `main` for each name, and find flows at `other` too. A map that
    /// is not there yet is created with its size in `sizes`.
    pub(super) fn resizing(
        dir: &Path,
        sizes: Sizes,
        main: impl Fn(MapName) -> PathBuf,
        other: impl Fn(MapName) -> PathBuf,
    ) -> Result<Self> {
        let mut recipe = Recipe::new(dir, sizes, main)?;
        recipe.pins.extend(MapName::FLOWS.map(|name| (format!("other_{name}"), other(name))));
        recipe.modes.push(Mode::Resizing);
        let programs = recipe.load()?;
        Maps::prepare(dir, sizes)?;
        Ok(programs)
    }

    /// Programs with maps of their own that hold nothing, to find out whether the kernel takes them.
    pub(crate) fn on_trial() -> Result<Self> {
        Recipe::default().load()
    }

    /// The same programs over the same maps again: for the node, or for a pod's own end of its link.
    pub fn again(&self, inside: bool) -> Result<Self> {
        let mut recipe = self.1.clone();
        recipe.modes.extend(inside.then_some(Mode::Inside));
        recipe.load()
    }

    /// Verifies every program that is always needed, on three threads with about equal work.
    pub(crate) fn verify(&mut self) -> Result<()> {
        let mut shares = [const { Vec::new() }; 3];
        for (name, program) in self.0.programs_mut() {
            let share = match name {
                _ if name == "reap" || SOCKET_HOOKS.contains(&name) => 0,
                "tc_egress" => 1,
                "tc_ingress" => 2,
                _ => continue,
            };
            shares[share].push((name, program));
        }
        // So that the same fault is always reported in the same words.
        shares[0].sort_by_key(|(name, _)| *name);
        let load_all = |share: Vec<_>| share.into_iter().try_for_each(|(name, it)| load(name, it));
        thread::scope(|scope| {
            let start = |share| thread::Builder::new().spawn_scoped(scope, move || load_all(share));
            shares.map(start).into_iter().try_for_each(|thread| {
                thread
                    .context("cannot start a thread")?
                    .join()
                    .unwrap_or_else(|it| resume_unwind(it))
            })
        })
    }

    /// The names of all programs.
    pub fn names(&self) -> Vec<String> {
        self.0.programs().map(|(name, _)| name.to_owned()).collect()
    }

    /// A program, loaded.
    pub fn get(&mut self, name: &str) -> Result<&mut Program> {
        let program =
            self.0.program_mut(name).with_context(|| format!("no program named {name}"))?;
        load(name, program).map(|()| program)
    }

    /// A TC program, loaded.
    pub fn tc(&mut self, name: &str) -> Result<&mut SchedClassifier> {
        Ok(self.get(name)?.try_into()?)
    }

    /// The XDP program, loaded.
    pub fn xdp(&mut self) -> Result<&mut Xdp> {
        Ok(self.get("xdp_ingress")?.try_into()?)
    }
}

fn load(name: &str, program: &mut Program) -> Result<()> {
    match program {
        _ if program.fd().is_ok() => Ok(()),
        Program::SchedClassifier(program) => program.load(),
        Program::Xdp(program) => program.load(),
        Program::CgroupSock(program) => program.load(),
        Program::CgroupSockAddr(program) => program.load(),
        _ => Err(ProgramError::UnexpectedProgramType),
    }
    .map_err(|error| refusal(name, error))
}

/// The verifier's log runs to megabytes, and gives its reason at the end.
fn refusal(name: &str, error: ProgramError) -> anyhow::Error {
    let ProgramError::LoadError { io_error, verifier_log } = error else {
        return anyhow::Error::from(error).context(format!("cannot load the program {name}"));
    };
    let log = verifier_log.to_string();
    log::debug!("the verifier's log for {name}:\n{log}");
    let lines: Vec<_> =
        log.lines().take_while(|line| !line.starts_with("verification time")).collect();
    anyhow!(
        "the kernel refuses the program {name}: {io_error}: {} (zonelb needs the verifier of \
         Linux 6.1 or later; RUST_LOG=debug shows the verifier's log)",
        lines[lines.len().saturating_sub(5)..].join("; ")
    )
}
