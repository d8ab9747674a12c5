//! A workspace of the released commit's tests and binaries, over today's libraries.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::Result;
use lb_tests::release::dir;

use crate::{cargo::ROOT, release};

pub fn workspace() -> Result<PathBuf> {
    let top = dir()?.join("users");
    release::unpack(&["tests", "lb-agent/Cargo.toml", "lb-agent/src/bin", "lb-agent/tests"], &top)?;
    let edit = |from: &Path, to: &str, change: &dyn Fn(&str) -> String| {
        let lines: Vec<_> = fs::read_to_string(from)?.lines().map(change).collect();
        fs::write(top.join(to), lines.join("\n"))
    };
    edit(
        &Path::new(ROOT).join("Cargo.toml"),
        "Cargo.toml",
        &|line| match line.split_once(" = ") {
            Some(("members", _)) => r#"members = ["lb-agent", "tests"]"#.into(),
            Some(("default-members", _)) => String::new(),
            _ => line.replace(r#"path = "lb-"#, &format!(r#"path = "{ROOT}/lb-"#)),
        },
    )?;
    edit(&top.join("lb-agent/Cargo.toml"), "lb-agent/Cargo.toml", &|line| match line {
        r#"name = "lb-agent""# => r#"name = "released""#.into(),
        "[dependencies]" => "[dependencies]\nlb-agent.workspace = true".into(),
        _ => line.into(),
    })?;
    // The virtual machines' test is otherwise not among all targets.
    edit(&top.join("tests/Cargo.toml"), "tests/Cargo.toml", &|line| {
        line.replace("test = false", "")
    })?;
    fs::copy(Path::new(ROOT).join("Cargo.lock"), top.join("Cargo.lock"))?;
    Ok(top)
}
