//! The agent that runs on every node.

use std::process::ExitCode;

use clap::Parser;
use lb_agent::{agent, config::Config};

fn main() -> ExitCode {
    let config = Config::parse();
    env_logger::init_from_env(env_logger::Env::new().default_filter_or("error,lb_agent=info"));
    match agent::run(config) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("lb-agent: {error:#}");
            ExitCode::FAILURE
        }
    }
}
