//! A CycloneDX list of the crates that the shipped programs are built from.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use lb_tests::{process::output, sandbox};
use serde_json::{Value, json};

use super::VERSION;
use crate::cargo::cargo;

/// From a line such as `MIT|bytes v1.2.3 (proc-macro)`.
fn component(line: &str) -> Option<Value> {
    let (licence, package) = line.split_once('|')?;
    let mut words = package.split(' ');
    let (name, version) = (words.next()?, words.next()?.strip_prefix('v')?);
    Some(json!({
        "type": "library",
        "name": name,
        "version": version,
        "purl": format!("pkg:cargo/{name}@{}", version.replace('+', "%2B")),
        // Older crates separate their licences by a slash.
        "licenses": [{ "expression": licence.replace('/', " OR ") }],
    }))
}

pub fn of(architectures: &[String]) -> Result<Value> {
    let programs = architectures.iter().map(|it| ("lb-agent -p lb-plugin", sandbox::triple(it)));
    let mut lines = BTreeSet::new();
    for (packages, target) in programs.chain([("lb-ebpf", "bpfel-unknown-none".into())]) {
        let shape = "--edges normal --prefix none --format {l}|{p}";
        let text =
            output(&mut cargo(&format!("tree --locked -p {packages} --target {target} {shape}")))?;
        let distinct = text.lines().filter(|it| !it.is_empty() && !it.ends_with("(*)"));
        lines.extend(distinct.map(str::to_owned));
    }
    let components =
        lines.iter().map(|it| component(it).with_context(|| format!("cargo printed {it:?}")));
    Ok(json!({
        "bomFormat": "CycloneDX",
        "specVersion": "1.5",
        "version": 1,
        "metadata": { "component": { "type": "application", "name": "zonelb", "version": VERSION } },
        "components": components.collect::<Result<Vec<_>>>()?,
    }))
}
