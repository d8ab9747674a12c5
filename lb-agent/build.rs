//! Builds the kernel programs, which the library embeds.

use std::{env, fs, ops::Range, path::PathBuf, process::Command};

use anyhow::{Context, Result, ensure};
use object::{
    build::elf::{Builder, SectionData},
    elf::SHT_STRTAB,
};

const TARGET: &str = "bpfel-unknown-none";
/// Where that field is in `struct btf_ext_header`.
const LINE_INFO_LEN: Range<usize> = 20..24;

fn main() -> Result<()> {
    for input in ["../lb-ebpf", "../lb-common", "../Cargo.toml", "../Cargo.lock"] {
        println!("cargo::rerun-if-changed={input}");
    }
    check_tools()?;

    let out = PathBuf::from(env::var("OUT_DIR")?);
    // Every profile and target, and `cargo clippy`, share one build, at the top of cargo's folder.
    let triple = env::var("TARGET")?;
    let top = out.ancestors().skip(4).find(|dir| !dir.ends_with(&triple));
    // A build with a folder of its own inside that one says so.
    let top = env::var_os("ZONELB_TARGET_DIR").map(PathBuf::from).or(top.map(Into::into));
    let target_dir = top.context("OUT_DIR is too shallow")?.join("ebpf");
    // aya wants one named, for the registers of probes. The programs are the same on all.
    let arch = "x86_64";
    let flags = [
        &format!("--cfg=bpf_target_arch=\"{arch}\""),
        "-Ctarget-cpu=v3",
        "-Clink-arg=--btf",
        // Otherwise every struct is zeroed by a call to a loop over its bytes.
        "-Clink-arg=--disable-expand-memcpy-in-order",
    ];
    let status = Command::new(env::var("CARGO")?)
        .args(["build", "--package=lb-ebpf", "--profile=ebpf", "-Zbuild-std=core"])
        .args(["--target", TARGET, "--target-dir"])
        .arg(&target_dir)
        // The stable compiler can build for BPF, but ships no `core` for it.
        .env("RUSTC_BOOTSTRAP", "1")
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()
        .context("cannot run cargo to build lb-ebpf")?;
    ensure!(status.success(), "cannot build lb-ebpf: see the compiler's output above");
    let built = fs::read(target_dir.join(TARGET).join("ebpf/lb-ebpf"))?;
    Ok(fs::write(out.join("lb-ebpf.o"), stripped(&built)?)?)
}

/// The linker needs DWARF to write BTF from. It is three quarters of the object, and of no further use.
fn stripped(elf: &[u8]) -> Result<Vec<u8>> {
    let (mut builder, mut stripped) = (Builder::read(elf)?, Vec::new());
    let keeps_lines = env::var("DEBUG")? == "true";
    for section in &mut builder.sections {
        let unused = [".debug_", ".rel.debug_", ".rel.BTF.ext"];
        section.delete = unused.iter().any(|it| section.name.starts_with(it.as_bytes()));
        // Source lines only adorn the verifier's log, and aya copies them all for each function.
        if let SectionData::Data(data) = &mut section.data
            && section.name.as_slice() == b".BTF.ext"
            && !keeps_lines
        {
            data.to_mut().get_mut(LINE_INFO_LEN).context(".BTF.ext has no header")?.fill(0);
        }
    }
    // LLVM keeps the sections' names among the symbols', and the builder wants them apart.
    let names = builder.sections.add();
    (names.name, names.sh_type, names.data) =
        (".shstrtab".into(), SHT_STRTAB, SectionData::SectionString);
    builder.write(&mut stripped)?;
    Ok(stripped)
}

fn check_tools() -> Result<()> {
    which::which("bpf-linker").ok().context(
        "bpf-linker is not on PATH (install it with `cargo xtask setup`, or with \
         `cargo install bpf-linker --version 0.10.4 --locked`)",
    )?;
    let sysroot = Command::new(env::var("RUSTC")?).args(["--print", "sysroot"]).output()?.stdout;
    let sysroot = PathBuf::from(String::from_utf8(sysroot)?.trim());
    ensure!(
        sysroot.join("lib/rustlib/src/rust/library").exists(),
        "the Rust standard library's source is missing (install it with `cargo xtask setup`, or \
         with `rustup component add rust-src`)"
    );
    Ok(())
}
