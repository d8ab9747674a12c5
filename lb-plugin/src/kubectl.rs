//! The command line of `kubectl zonelb`.

use std::{env, ffi::OsString, process::ExitCode};

use clap::Parser;

use crate::{
    explain::{self, Caller, Explain},
    program,
};

/// The name by which kubectl finds the plugin.
pub const NAME: &str = "kubectl-zonelb";

/// Says where a Service's traffic goes, and why. It works with kube-proxy too
#[derive(Parser)]
#[command(name = NAME, bin_name = "kubectl zonelb explain", version)]
struct Plugin {
    #[command(flatten)]
    request: Explain,
}

/// Runs the plugin with this process's arguments.
pub fn main() -> ExitCode {
    let mut words: Vec<OsString> = env::args_os().collect();
    // The one command may be named, before or after any flag, or left out.
    let named = (1..words.len())
        .filter(|at| words[*at] == "explain")
        .find(|at| Plugin::try_parse_from(&words[..*at]).is_ok());
    named.map(|at| words.remove(at));
    let request = Plugin::parse_from(words).request;
    program::run(NAME, |out| {
        explain::run(&request, Caller::Kubectl, out).map(|()| ExitCode::SUCCESS)
    })
}
