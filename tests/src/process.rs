//! Running other programs.

use std::{
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
};

use anyhow::{Context, Result, bail, ensure};

use crate::sandbox::RUN;

/// Runs a command to its end, and returns what it printed.
pub fn output(command: &mut Command) -> Result<String> {
    feed(command, "")
}

/// [`output`], with text for the command to read.
pub fn feed(command: &mut Command, input: &str) -> Result<String> {
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command
        .spawn()
        .with_context(|| format!("cannot run {command:?} (try `cargo xtask setup`)"))?;
    let written = child.stdin.take().map(|mut stdin| stdin.write_all(input.as_bytes()));
    let output = child.wait_with_output()?;
    let (out, errors) =
        (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    ensure!(output.status.success(), "{command:?} failed: {errors}{out}{input}");
    written.transpose()?;
    Ok(out.into_owned())
}

/// A program in the background, with a log. Dropping it kills it.
pub struct Daemon {
    child: Child,
    log: PathBuf,
}

impl Daemon {
    /// Starts it, with an empty log under this name.
    pub fn start(name: &str, command: &mut Command) -> Result<Self> {
        let log = Path::new(RUN).join(format!("{name}.log"));
        let file = File::create(&log)?;
        command.stdin(Stdio::null()).stdout(file.try_clone()?).stderr(file);
        let child = command
            .spawn()
            .with_context(|| format!("cannot start {name} (try `cargo xtask setup`)"))?;
        Ok(Self { child, log })
    }

    /// Its process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// All that it has printed.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    /// The last lines that it has printed.
    pub fn tail(&self) -> String {
        let log = self.log();
        let lines: Vec<_> = log.lines().collect();
        format!("{}:\n{}", self.log.display(), lines[lines.len().saturating_sub(15)..].join("\n"))
    }

    /// Waits until it has ended.
    pub fn wait(&mut self) -> Result<ExitStatus> {
        let status = crate::eventually("it ends", || self.child.try_wait()?.context("it runs"));
        status.with_context(|| self.tail())
    }

    /// Waits for a condition, but not for a program that has ended.
    pub fn until<T>(&mut self, what: &str, mut condition: impl FnMut() -> Result<T>) -> Result<T> {
        let outcome = crate::eventually(what, || match self.child.try_wait()? {
            Some(status) => Ok(Err(status)),
            None => condition().map(Ok),
        });
        match outcome.with_context(|| self.tail())? {
            Ok(value) => Ok(value),
            Err(status) => bail!("it ended with {status} before {what}; {}", self.tail()),
        }
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
