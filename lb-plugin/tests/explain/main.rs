//! `kubectl zonelb explain`, run as users run it, on files.

mod findings;
mod input;
mod memory;
mod predictions;

use std::{
    io::Write,
    process::{Command, Stdio},
};

use json_patch::merge;
use serde_json::{Value, json};

/// What a command prints, or else the one line of its error.
fn run(command: &mut Command, input: &[u8]) -> Result<String, String> {
    let pipe = Stdio::piped;
    let mut child = command.stdin(pipe()).stdout(pipe()).stderr(pipe()).spawn().unwrap();
    // It may refuse the input before it has read all of it.
    let _ = child.stdin.take().unwrap().write_all(input);
    let output = child.wait_with_output().unwrap();
    let [out, errors] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    match output.status.code() {
        Some(0) => Ok(out),
        Some(1) if errors.lines().count() == 1 => Err(errors),
        _ => panic!("{command:?} ended with {}: {errors}", output.status),
    }
}

fn explain<T: AsRef<[u8]>>(arguments: &str, input: T) -> Result<String, String> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_kubectl-zonelb"));
    command.current_dir(env!("CARGO_TARGET_TMPDIR"));
    run(command.arg("explain").args(arguments.split_whitespace()), input.as_ref())
}

/// The report on the one Service among the objects.
fn report(arguments: &str, objects: &[Value]) -> Value {
    let text = explain(&format!("-f - -o json {arguments}"), json!(objects).to_string()).unwrap();
    serde_json::from_str::<Value>(&text).unwrap()["services"][0].take()
}

fn with(mut usual: Value, changes: &Value) -> Value {
    if !changes.is_null() {
        merge(&mut usual, changes);
    }
    usual
}

/// A ready node with four CPUs, in the zone that its name begins with.
fn node(name: &str) -> Value {
    json!({
        "apiVersion": "v1", "kind": "Node",
        "metadata": { "name": name, "labels": { "topology.kubernetes.io/zone": name[..1] } },
        "status": { "allocatable": { "cpu": "4" }, "conditions": [{ "type": "Ready", "status": "True" }] },
    })
}

fn service(spec: &Value) -> Value {
    let usual = json!({ "clusterIP": "10.96.0.1", "selector": { "app": "web" }, "ports": [{ "port": 80 }] });
    json!({
        "apiVersion": "v1", "kind": "Service",
        "metadata": { "namespace": "shop", "name": "web" },
        "spec": with(usual, spec),
    })
}

/// Each endpoint is a node's name, then any of: `+` for its zone's hint, `>ZONE` for another's, `!`
/// for its node's, `?` for no zone, `~` for terminating and `-` for not ready. The first is the pod
/// `web-1` at 10.0.0.1.
fn slice(endpoints: &str) -> Value {
    let endpoint = |(number, text): (u8, &str)| {
        let (node, marks) = text.split_at(2);
        let hint = |name: Option<&str>| name.map(|name| json!([{ "name": name }]));
        let has = |mark| marks.contains(mark);
        json!({
            "addresses": [format!("10.0.0.{number}")],
            "targetRef": { "name": format!("web-{number}") },
            "nodeName": node,
            "zone": (!has('?')).then_some(&node[..1]),
            "conditions": { "ready": !has('~') && !has('-'), "serving": !has('-'), "terminating": has('~') },
            "hints": {
                "forZones": hint(marks.strip_prefix('>').or(has('+').then_some(&node[..1]))),
                "forNodes": hint(has('!').then_some(node)),
            },
        })
    };
    json!({
        "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice",
        "metadata": { "namespace": "shop", "name": "web-x", "labels": { "kubernetes.io/service-name": "web" } },
        "addressType": "IPv4",
        "ports": [{ "name": "", "port": 8080 }],
        "endpoints": (1..).zip(endpoints.split_whitespace()).map(endpoint).collect::<Value>(),
    })
}

/// The Service `shop/web` and its slice, on the nodes `a1`, `a2`, `b1` and `c1`.
fn objects(spec: &Value, endpoints: &str) -> Vec<Value> {
    [service(spec), slice(endpoints)]
        .into_iter()
        .chain(["a1", "a2", "b1", "c1"].map(node))
        .collect()
}

fn same_zone() -> Value {
    json!({ "trafficDistribution": "PreferSameZone" })
}
