//! Loads the embedded programs over the pinned maps.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow};
use aya::{
    Ebpf, EbpfLoader,
    programs::{CgroupSockAddr, Program, ProgramError, SchedClassifier, Xdp},
};

use super::{Maps, Sizes, hooks::SOCKET_HOOKS, trace};

static OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/lb-ebpf.o"));

/// The kernel programs. Each goes through the verifier when it is first asked for.
pub struct Programs(Ebpf);

/// The maps that the programs add flows to.
pub(super) const FLOW_MAPS: [&str; 3] = ["pod_flows", "outside_flows", "flow_index"];

impl Programs {
    /// Creates the maps that are not yet pinned under `pin_dir`, and takes over the rest with the
    /// sizes that they have. With `trace`, the programs log every packet that they handle.
    pub fn new(pin_dir: &Path, sizes: Sizes, trace: bool) -> Result<Self> {
        let dir = Maps::folder(pin_dir)?;
        fs::create_dir_all(&dir).with_context(|| format!("cannot create {}", dir.display()))?;
        let tracing = u8::from(trace);
        let mut loader = loader(&dir, sizes, |name| dir.join(name))?;
        let mut programs = Self::load(loader.override_global("TRACE", &tracing, true))?;
        if trace {
            trace::start(&mut programs.0)?;
        }
        Ok(programs)
    }

    /// Programs that use the map at `main` for each name, and find flows at `other` too. A map that
    /// is not there yet is created with its size in `sizes`.
    pub(super) fn resizing(
        dir: &Path,
        sizes: Sizes,
        main: impl Fn(&str) -> PathBuf,
        other: impl Fn(&str) -> PathBuf,
    ) -> Result<Self> {
        let others = FLOW_MAPS.map(|name| (format!("other_{name}"), other(name)));
        let mut loader = loader(dir, sizes, main)?;
        for (name, path) in &others {
            loader.map_pin_path(name, path);
        }
        Self::load(loader.override_global("RESIZING", &1_u8, true))
    }

    /// Programs with maps of their own that hold nothing, to find out whether the kernel takes them.
    pub(crate) fn on_trial() -> Result<Self> {
        Self::load(&mut EbpfLoader::new())
    }

    fn load(loader: &mut EbpfLoader) -> Result<Self> {
        loader.load(OBJECT).map(Self).context("cannot create the eBPF maps")
    }

    /// Verifies every program that is always needed.
    pub(crate) fn verify(&mut self) -> Result<()> {
        let mut needed = ["tc_egress", "tc_ingress"].into_iter().chain(SOCKET_HOOKS);
        needed.try_for_each(|name| self.get(name).map(drop))
    }

    /// The names of all programs.
    pub fn names(&self) -> Vec<String> {
        self.0.programs().map(|(name, _)| name.to_owned()).collect()
    }

    /// A program, loaded.
    pub fn get(&mut self, name: &str) -> Result<&mut Program> {
        let program =
            self.0.program_mut(name).with_context(|| format!("no program named {name}"))?;
        if program.fd().is_err() {
            match program {
                Program::SchedClassifier(program) => program.load(),
                Program::Xdp(program) => program.load(),
                Program::CgroupSockAddr(program) => program.load(),
                _ => Err(ProgramError::UnexpectedProgramType),
            }
            .map_err(|error| refusal(name, error))?;
        }
        Ok(program)
    }

    /// A TC program, loaded.
    pub fn tc(&mut self, name: &str) -> Result<&mut SchedClassifier> {
        Ok(self.get(name)?.try_into()?)
    }

    /// The XDP program, loaded.
    pub fn xdp(&mut self) -> Result<&mut Xdp> {
        Ok(self.get("xdp_ingress")?.try_into()?)
    }

    /// A socket hook, loaded.
    pub fn socket(&mut self, name: &str) -> Result<&mut CgroupSockAddr> {
        Ok(self.get(name)?.try_into()?)
    }
}

fn loader<'a>(dir: &Path, sizes: Sizes, pin: impl Fn(&str) -> PathBuf) -> Result<EbpfLoader<'a>> {
    let mut loader = EbpfLoader::new();
    // The programs read no kernel structures, so the megabytes that describe those can go.
    loader.btf(None);
    #[cfg(target_env = "gnu")]
    // SAFETY: it only hands free memory back to the kernel, which other threads could not reuse.
    unsafe {
        libc::malloc_trim(0);
    }
    for (name, size, _) in Maps::survey(dir, sizes)? {
        loader.map_max_entries(name, size);
    }
    for name in Maps::NAMES {
        loader.map_pin_path(name, pin(name));
    }
    Ok(loader)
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
        "the kernel refuses the program {name}: {io_error}: {} (zonelb needs Linux 6.1 or later, \
         with CONFIG_NET_CLS_ACT and CONFIG_CGROUP_BPF; RUST_LOG=debug shows the verifier's log)",
        lines[lines.len().saturating_sub(5)..].join("; ")
    )
}
