//! The cargo commands behind the tasks.

use std::{
    env::{self, consts::ARCH},
    path::PathBuf,
    process::Command,
};

use anyhow::{Context, Result, ensure};
use lb_tests::sandbox;
use nix::unistd::Uid;

/// Runs a command with its output shown.
pub fn run(command: &mut Command) -> Result<()> {
    let status = command
        .status()
        .with_context(|| format!("cannot run {}", command.get_program().display()))?;
    ensure!(status.success(), "{} ended with {status}", command.get_program().display());
    Ok(())
}

/// The top of the checkout.
pub const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

pub fn cargo(arguments: &str) -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    command.current_dir(ROOT).args(arguments.split(' '));
    // These describe xtask. Build scripts that watch them would rerun after every plain build.
    for (name, _) in env::vars_os() {
        if name
            .to_str()
            .is_some_and(|it| it.starts_with("CARGO_PKG_") || it.starts_with("CARGO_MANIFEST_"))
        {
            command.env_remove(name);
        }
    }
    command
}

/// A cargo command that builds static programs for an architecture. The tests run on such builds
/// too, as that is how the programs are shipped.
pub fn static_cargo(arguments: &str, arch: &str) -> Result<Command> {
    let (mut command, triple) = (cargo(arguments), sandbox::triple(arch));
    let flags = env::var("RUSTFLAGS").unwrap_or_default() + " -Ctarget-feature=+crt-static";
    command.args(["--locked", "--target", &triple]).env("RUSTFLAGS", flags);
    if arch != ARCH {
        command.arg("--config").arg(format!("target.{triple}.linker = '{arch}-linux-gnu-gcc'"));
        // The standard library's source is here for the eBPF programs anyway.
        command.arg("-Zbuild-std").env("RUSTC_BOOTSTRAP", "1");
        command.arg("--target-dir").arg(build_dir(arch)?);
        command.env("ZONELB_TARGET_DIR", sandbox::target_dir()?);
    }
    Ok(command)
}

/// Build scripts watch `RUSTC_BOOTSTRAP`, so a cross build in the usual place would undo the others.
fn build_dir(arch: &str) -> Result<PathBuf> {
    Ok(sandbox::target_dir()?.join(if arch == ARCH { "" } else { "cross" }))
}

/// Where [`static_cargo`] puts release binaries.
pub fn release_dir(arch: &str) -> Result<PathBuf> {
    Ok(build_dir(arch)?.join(sandbox::triple(arch)).join("release"))
}

/// A cargo command that builds as the user, and runs what it has built as root.
pub fn cargo_running_as_root(arguments: &str) -> Result<Command> {
    let mut command = static_cargo(arguments, ARCH)?;
    if !Uid::effective().is_root() {
        eprintln!("Network namespaces and eBPF need root: asking sudo.");
        let path = format!("PATH={}", sandbox::search_path()?.display());
        let runner = serde_json::json!([
            "sudo",
            "--preserve-env=ZONELB_SEED,ZONELB_FUZZ_ROUNDS",
            "env",
            path
        ]);
        command.arg("--config").arg(format!("target.'cfg(unix)'.runner = {runner}"));
    }
    Ok(command)
}

/// One selection of packages for every command, so that cargo builds their dependencies once.
pub const TESTED: &str = "--workspace --exclude lb-ebpf --exclude xtask";

/// Builds the two binaries. Naming a test brings in the features that the tests' build has.
pub fn build() -> Result<()> {
    eprintln!("Building lb-agent and lbctl.");
    run(&mut static_cargo(&format!("build --release {TESTED} --bins --test selection"), ARCH)?)
}

pub fn test(filter: &[String]) -> Result<()> {
    let test = format!("test --release {TESTED}");
    let pure = "--lib --test selection --test properties --test configuration --test overload --test explain";
    let privileged = "--test packets --test cluster --test kubelet";
    run(&mut static_cargo(&format!("{test} --no-run {pure} {privileged}"), ARCH)?)?;
    let pure =
        run(static_cargo(&format!("{test} --no-fail-fast {pure}"), ARCH)?.arg("--").args(filter));
    let mut privileged = cargo_running_as_root(&format!("{test} --no-fail-fast {privileged}"))?;
    run(privileged.arg("--").args(filter)).and(pure)
}

pub fn lint() -> Result<()> {
    run(&mut cargo("fmt --all --check"))?;
    // With a folder of its own, it does not hold up a build that runs beside it.
    let top = sandbox::target_dir()?;
    let clippy = |arguments: &str| {
        let mut command = cargo(&format!("clippy --locked {arguments} --target-dir"));
        command.arg(top.join("lint")).args(["--", "-D", "warnings"]).env("ZONELB_TARGET_DIR", &top);
        command
    };
    run(&mut clippy("--workspace --exclude lb-ebpf --all-targets"))?;
    run(&mut clippy("--workspace --exclude lb-ebpf --test smoke --test nics"))?;
    let ebpf = "-p lb-ebpf --target bpfel-unknown-none -Zbuild-std=core --profile ebpf";
    run(clippy(ebpf).env("RUSTC_BOOTSTRAP", "1"))?;
    // lb-agent's build script has just left it there.
    crate::stack::check(&top.join("ebpf/bpfel-unknown-none/ebpf/lb-ebpf"))
}
