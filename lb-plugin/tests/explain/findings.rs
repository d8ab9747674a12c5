//! Each case of `findings.yaml` must give exactly its findings.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

use crate::{objects, report, with};

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Case {
    spec: Value,
    metadata: Value,
    /// Changes to the Nodes, by name.
    nodes: BTreeMap<String, Value>,
    /// As [`crate::slice`] takes them.
    endpoints: String,
    /// For each code, words that its message or its fix has.
    findings: BTreeMap<String, String>,
}

#[test]
fn every_case_gives_its_findings_and_no_others() {
    let cases: BTreeMap<String, Case> =
        serde_saphyr::from_str(include_str!("findings.yaml")).unwrap();
    for (name, case) in cases {
        let mut objects = objects(&case.spec, &case.endpoints);
        objects[0]["metadata"] = with(objects[0]["metadata"].take(), &case.metadata);
        for node in &mut objects[2..] {
            if let Some(changes) = case.nodes.get(node["metadata"]["name"].as_str().unwrap()) {
                *node = with(node.take(), changes);
            }
        }
        let report = report("", &objects);
        let text = |finding: &Value, key: &str| finding[key].as_str().unwrap().to_owned();
        let found = report["findings"].as_array().unwrap().iter();
        let found: BTreeMap<_, _> = found
            .map(|it| {
                (
                    text(it, "code"),
                    format!("{} {} {}", text(it, "message"), text(it, "fix"), it["snippet"]),
                )
            })
            .collect();
        assert!(found.keys().eq(case.findings.keys()), "{name}: {found:#?}");
        for (code, words) in case.findings {
            assert!(found[&code].contains(&words), "{name}: {}", found[&code]);
        }
    }
}
