//! The cargo commands behind the tasks.

use std::{env, process::Command};

use anyhow::{Context, Result, ensure};
use lb_tests::sandbox;
use nix::unistd::Uid;

/// Runs a command with its output shown.
pub fn run(command: &mut Command) -> Result<()> {
    let status = command
        .status()
        .with_context(|| format!("cannot run {}", command.get_program().display()))?;
    ensure!(status.success(), "{command:?} ended with {status}");
    Ok(())
}

pub fn cargo(arguments: &str) -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    command.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/..")).args(arguments.split(' '));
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

/// A cargo command that builds as the user, and runs what it has built as root.
pub fn cargo_running_as_root(arguments: &str) -> Result<Command> {
    let mut command = cargo(arguments);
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

pub fn build() -> Result<()> {
    eprintln!("Building lb-agent and lbctl.");
    run(&mut cargo("build --locked --release"))
}

/// One selection of packages for both commands, so that cargo builds their dependencies once.
pub const TESTED: &str = "--locked --release -p lb-common -p lb-agent -p lb-tests";

pub fn test(filter: &[String]) -> Result<()> {
    let unprivileged = "--lib --test selection --test properties";
    let pure = run(cargo(&format!("test {TESTED} --no-fail-fast {unprivileged} --")).args(filter));
    let mut privileged = cargo_running_as_root(&format!(
        "test {TESTED} --no-fail-fast --test packets --test cluster"
    ))?;
    run(privileged.arg("--").args(filter)).and(pure)
}

pub fn lint() -> Result<()> {
    run(&mut cargo("fmt --all --check"))?;
    run(&mut cargo("clippy --locked --workspace --exclude lb-ebpf --all-targets -- -D warnings"))?;
    let mut ebpf = cargo(
        "clippy --locked -p lb-ebpf --target bpfel-unknown-none -Zbuild-std=core --profile ebpf",
    );
    ebpf.arg("--target-dir").arg(sandbox::target_dir()?.join("ebpf-lint"));
    run(ebpf.args(["--", "-D", "warnings"]).env("RUSTC_BOOTSTRAP", "1"))
}
