//! The cargo commands behind the tasks.

use std::{
    env::{self, consts::ARCH},
    fmt::Write,
    path::PathBuf,
    process::Command,
    thread,
};

use anyhow::{Context, Result, ensure};
use cargo_metadata::{MetadataCommand, Package};
use lb_tests::sandbox;
use nix::unistd::Uid;

/// Runs a command with its output shown.
pub(crate) fn run(command: &mut Command) -> Result<()> {
    let status = command
        .status()
        .with_context(|| format!("cannot run {}", command.get_program().display()))?;
    ensure!(status.success(), "{} ended with {status}", command.get_program().display());
    Ok(())
}

/// The top of the checkout.
pub(crate) const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

pub(crate) fn cargo(arguments: &str) -> Command {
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
pub(crate) fn static_cargo(arguments: &str, arch: &str) -> Result<Command> {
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

/// Where [`static_cargo`] puts the binaries of the profile `shipped`.
pub(crate) fn shipped_dir(arch: &str) -> Result<PathBuf> {
    Ok(build_dir(arch)?.join(sandbox::triple(arch)).join("shipped"))
}

/// A cargo command that builds as the user, and runs what it has built as root.
pub(crate) fn cargo_running_as_root(arguments: &str) -> Result<Command> {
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
pub(crate) const TESTED: &str = "--workspace --exclude lb-ebpf --exclude xtask";

/// The workspace's packages, as cargo describes them.
pub(crate) fn packages() -> Result<Vec<Package>> {
    Ok(MetadataCommand::new().current_dir(ROOT).no_deps().exec()?.packages)
}

/// The flags that name the test targets of each kind.
#[derive(Default)]
pub(crate) struct Tests {
    pure: String,
    /// Those of `lb-tests`, which need root, except the cluster's.
    privileged: String,
    /// Those that only a virtual machine runs.
    pub emulated: String,
}

impl Tests {
    pub(crate) fn find() -> Result<Self> {
        let mut tests = Self::default();
        for package in packages()? {
            for target in package.targets.iter().filter(|it| it.is_test() && it.name != "cluster") {
                let flags = match (package.name == "lb-tests", target.test) {
                    (_, false) => &mut tests.emulated,
                    (true, true) => &mut tests.privileged,
                    (false, true) => &mut tests.pure,
                };
                write!(flags, " --test {}", target.name)?;
            }
        }
        Ok(tests)
    }
}

/// Builds the optimised binaries. Naming a test brings in the features that a benchmark's build has.
pub(crate) fn build() -> Result<()> {
    eprintln!(
        "Building lb-agent, lbctl and kubectl-zonelb. On two CPUs, the first build takes about ten minutes."
    );
    run(&mut static_cargo(&format!("build --release {TESTED} --bins --test selection"), ARCH)?)
}

pub(crate) fn test(filter: &[String]) -> Result<()> {
    let (test, Tests { pure, privileged, .. }) =
        (format!("test --profile tested {TESTED}"), Tests::find()?);
    run(&mut static_cargo(
        &format!("{test} --no-run --lib --test cluster{pure}{privileged}"),
        ARCH,
    )?)?;
    let test = format!("{test} --no-fail-fast");
    let filtered = |command: Result<Command>| run(command?.arg("--").args(filter));
    // The clusters take longest by far, and often wait.
    thread::scope(|scope| {
        let clusters =
            scope.spawn(|| filtered(cargo_running_as_root(&format!("{test} --test cluster"))));
        let pure = filtered(static_cargo(&format!("{test} --lib{pure}"), ARCH));
        let privileged = filtered(cargo_running_as_root(&format!("{test}{privileged}")));
        clusters.join().ok().context("a thread panicked")?.and(pure).and(privileged)
    })
}
