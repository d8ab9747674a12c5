//! Each file in `selection/` holds cases: API objects, and the table that node `a1` must make of them.

#[path = "../../lb-core/tests/model_store/mod.rs"]
mod model_store;

use std::{collections::BTreeMap, fs, path::Path, time::Instant};

use lb_core::{
    cluster::{Change, Cluster, Update},
    tables::Tables,
};
use lb_kube::{Kind, Object};
use model_store::ModelStore;
use serde::Deserialize;
use serde_json::{Value, json};

/// Unless a case says otherwise: a Service `web` at 10.96.0.1:80, its one IPv4 slice with port 8080,
/// and a node in zone `a`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Case {
    #[serde(default)]
    node: Value,
    #[serde(default)]
    service: Value,
    #[serde(default)]
    endpoints: Vec<Value>,
    #[serde(default)]
    slices: Vec<Value>,
    table: Vec<String>,
}

fn object<T: Kind>(mut usual: Value, changes: &Value) -> Change<T> {
    if !changes.is_null() {
        json_patch::merge(&mut usual, changes);
    }
    let object: Object<T> = serde_json::from_str(&usual.to_string()).unwrap();
    Change::Set(object.name, object.model)
}

fn table(case: &Case) -> Vec<String> {
    let mut cluster = Cluster::new("a1");
    let node =
        json!({ "metadata": { "name": "a1", "labels": { "topology.kubernetes.io/zone": "a" } } });
    cluster.apply(Update::Node(object(node, &case.node)));
    let service = json!({
        "metadata": { "namespace": "default", "name": "web" },
        "spec": { "clusterIP": "10.96.0.1", "ports": [{ "port": 80 }] },
    });
    cluster.apply(Update::Service(object(service, &case.service)));
    for (index, changes) in
        [json!({ "endpoints": case.endpoints })].iter().chain(&case.slices).enumerate()
    {
        let slice = json!({
            "metadata": {
                "namespace": "default",
                "name": format!("web-{index}"),
                "labels": { "kubernetes.io/service-name": "web" },
            },
            "addressType": "IPv4",
            "ports": [{ "name": "", "port": 8080 }],
        });
        cluster.apply(Update::Slice(object(slice, changes)));
    }
    let mut tables = Tables::adopt(ModelStore::new(100, 100), Instant::now()).unwrap();
    let touched = cluster.take_touched();
    tables.sync(&cluster, &touched, Instant::now()).unwrap();
    tables.store().describe()
}

#[test]
fn every_case_gives_its_table() {
    let mut count = 0;
    for file in Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/selection").read_dir().unwrap() {
        let path = file.unwrap().path();
        let cases: BTreeMap<String, Case> =
            serde_saphyr::from_str(&fs::read_to_string(&path).unwrap()).unwrap();
        for (name, case) in cases {
            assert_eq!(table(&case), case.table, "{}: {name}", path.display());
            count += 1;
        }
    }
    assert!(count >= 30, "only {count} cases were found");
}
