//! Loads the embedded programs over the pinned maps.

use std::{fs, path::Path};

use anyhow::{Context, Result, anyhow};
use aya::{
    Ebpf, EbpfLoader,
    programs::{CgroupSockAddr, Program, ProgramError, SchedClassifier, Xdp},
};
use log::warn;

use super::{
    Maps, Sizes,
    maps::{COUNTERS, TCP_SOCKETS},
    trace,
};

static OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/lb-ebpf.o"));

/// The kernel programs. Each goes through the verifier when it is first asked for.
pub struct Programs(Ebpf);

impl Programs {
    /// Creates the maps that are not yet pinned under `pin_dir`, and takes over the rest.
    /// With `trace`, the programs log every packet that they handle.
    pub fn new(pin_dir: &Path, sizes: Sizes, trace: bool) -> Result<Self> {
        let dir = Maps::folder(pin_dir)?;
        fs::create_dir_all(&dir).with_context(|| format!("cannot create {}", dir.display()))?;
        let tracing = u8::from(trace);
        let mut loader = EbpfLoader::new();
        loader.override_global("TRACE", &tracing, true);
        for (name, wanted, pinned) in Maps::survey(&dir, sizes)? {
            if let Some(size) = pinned.filter(|size| *size != wanted) {
                warn!(
                    "the pinned {name} map keeps its size of {size}, not {wanted}: a new size \
                     takes effect when the node next starts"
                );
            }
            loader
                .map_max_entries(name, pinned.unwrap_or(wanted))
                .map_pin_path(name, dir.join(name));
        }
        for name in [COUNTERS, TCP_SOCKETS] {
            loader.map_pin_path(name, dir.join(name));
        }
        let mut ebpf = loader.load(OBJECT).context("cannot create the eBPF maps")?;
        if trace {
            trace::start(&mut ebpf)?;
        }
        Ok(Self(ebpf))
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
        "the kernel refuses the program {name}: {io_error}: {} (zonelb needs Linux 6.6 or later, \
         with CONFIG_NET_XGRESS and CONFIG_CGROUP_BPF; RUST_LOG=debug shows the verifier's log)",
        lines[lines.len().saturating_sub(5)..].join("; ")
    )
}
