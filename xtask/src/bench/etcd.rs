//! Copies a Service many times over, straight into etcd. The API server's allocator takes longer for
//! each address than for the last, and would need most of an hour for 50,000.

use std::{collections::HashSet, net::Ipv4Addr, time::Duration};

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use lb_tests::api::{Api, SERVICES, SLICES, http_client};
use serde_json::{Value, json};

const ADDRESSES: &str = "/registry/ipaddresses/";
const SERVICE_KEYS: &str = "/registry/services/specs/default/";
const SLICE_KEYS: &str = "/registry/endpointslices/default/";
const GIVE_UP: Duration = Duration::from_mins(10);
/// Three writes each stay within what one transaction may have.
const BATCH: usize = 40;

fn call(method: &str, request: &Value) -> Result<Value> {
    let mut response = http_client()
        .post(format!("http://127.0.0.1:2379/v3/kv/{method}"))
        .send(request.to_string())?;
    let text = response.body_mut().read_to_string()?;
    ensure!(response.status().is_success(), "etcd says: {text}");
    Ok(serde_json::from_str(&text)?)
}

fn free_addresses() -> Result<impl Iterator<Item = Ipv4Addr>> {
    let [first, end] = ["", "z"].map(|it| BASE64_STANDARD.encode(format!("{ADDRESSES}{it}")));
    let listed = call("range", &json!({ "key": first, "range_end": end, "keys_only": true }))?;
    let keys = listed["kvs"].as_array().context("etcd has no addresses")?.iter();
    let taken: HashSet<_> =
        keys.filter_map(|it| BASE64_STANDARD.decode(it["key"].as_str()?).ok()).collect();
    let all = Ipv4Addr::new(10, 97, 0, 0)..Ipv4Addr::new(10, 111, 0, 0);
    Ok(all.filter(move |ip| !taken.contains(format!("{ADDRESSES}{ip}").as_bytes())))
}

/// Each copy of the Service `model` and of its slice has the name and the endpoints given.
pub(super) fn copy(
    api: &Api,
    model: &str,
    copies: impl Iterator<Item = Result<(String, Value)>>,
) -> Result<()> {
    let service = api.get(&format!("{SERVICES}/{model}"))?;
    let ip =
        service["spec"]["clusterIP"].as_str().context("the Service has no address")?.to_owned();
    let address = api.get(&format!("/apis/networking.k8s.io/v1/ipaddresses/{ip}"))?;
    let originals = [
        (ADDRESSES, address),
        (SERVICE_KEYS, service),
        (SLICE_KEYS, api.get(&format!("{SLICES}/{model}"))?),
    ];
    let (mut copies, mut writes) = (copies.zip(free_addresses()?).peekable(), Vec::new());
    while let Some((copy, new_ip)) = copies.next() {
        let (name, endpoints) = copy?;
        for (prefix, original) in &originals {
            let text = original.to_string().replace(model, &name).replace(&ip, &new_ip.to_string());
            let mut object: Value = serde_json::from_str(&text)?;
            object["metadata"]["resourceVersion"].take();
            if let Some(held) = object.get_mut("endpoints") {
                held.clone_from(&endpoints);
            }
            let key =
                format!("{prefix}{}", object["metadata"]["name"].as_str().context("no name")?);
            let [key, value] = [key, object.to_string()].map(|it| BASE64_STANDARD.encode(it));
            writes.push(json!({ "request_put": { "key": key, "value": value } }));
        }
        if writes.len() >= originals.len() * BATCH || copies.peek().is_none() {
            call("txn", &json!({ "success": std::mem::take(&mut writes) }))?;
        }
    }
    Ok(())
}

/// Waits until the API server's watch cache has the Service and the slice with this name, and so all
/// that was written before them.
pub(super) fn await_cached(api: &Api, name: &str) -> Result<()> {
    [SERVICES, SLICES].into_iter().try_for_each(|collection| {
        let path = format!("{collection}/{name}?resourceVersion=0");
        lb_tests::within(GIVE_UP, "the API server has them all", || api.get(&path)).map(drop)
    })
}

/// Deletes the Services and slices whose names begin with `prefix`.
pub(super) fn delete_services(prefix: &str) -> Result<()> {
    [SERVICE_KEYS, SLICE_KEYS].into_iter().try_for_each(|keys| {
        let [first, end] =
            ["", "z"].map(|it| BASE64_STANDARD.encode(format!("{keys}{prefix}{it}")));
        call("deleterange", &json!({ "key": first, "range_end": end })).map(drop)
    })
}
