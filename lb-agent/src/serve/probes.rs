//! The probes and the health check node ports, with kube-proxy's status codes, headers and JSON.

use std::{collections::HashMap, net::SocketAddr, sync::Arc};

use hyper::StatusCode;
use jiff::Timestamp;
use lb_core::model::{Family, ObjectName};
use serde_json::json;
use tokio::{sync::watch::Receiver, task::JoinHandle};

use super::http::{Reply, Stack, not_found, reply, serve};
use crate::tasks::{health::Health, metrics::Metrics, mode::Mode};

fn probe(health: &Health, path: &str) -> Reply {
    let (healthy, eligible) = match path {
        "/healthz" => (health.is_healthy(), Some(health.eligible)),
        "/readyz" => (
            health.has_synced && health.is_healthy() && health.mode != Mode::AwaitingHandover,
            None,
        ),
        "/livez" => (health.is_live(), None),
        _ => return not_found(),
    };
    let ok = healthy && eligible != Some(false);
    let now = Timestamp::now();
    let mut body = json!({
        "lastUpdated": if ok { now } else { health.last_sync }.to_string(),
        "currentTime": now.to_string(),
        "healthy": healthy,
    });
    if let Some(eligible) = eligible {
        body["nodeEligible"] = eligible.into();
    }
    if health.mode == Mode::AwaitingHandover {
        body["reason"] = Mode::HANDOVER_PENDING.into();
    }
    if health.ready {
        let status = json!({ "lastUpdated": health.last_sync.to_string(), "healthy": healthy });
        body["status"] = json!({ "IPv4": status, "IPv6": status });
    }
    json_reply(ok, body.to_string())
}

fn check(health: &Health, service: &ObjectName, family: Family) -> Reply {
    let counts = health.checks.get(service).into_iter().flat_map(|check| &check.local_endpoints);
    let count: usize = counts.filter(|(of, _)| *of == family).map(|(_, count)| count).sum();
    let healthy = health.is_healthy();
    // Some balancers match on the text, so it is laid out as kube-proxy lays it out.
    let body = format!(
        "{{\n\t\"service\": {{\n\t\t\"namespace\": {},\n\t\t\"name\": {}\n\t}},\n\
         \t\"localEndpoints\": {count},\n\t\"serviceProxyHealthy\": {healthy}\n}}",
        json!(service.namespace),
        json!(service.name),
    );
    let mut reply = json_reply(count > 0 && healthy, body);
    reply.headers_mut().insert("x-load-balancing-endpoint-weight", count.into());
    reply
}

fn check_listeners(health: &Health) -> impl Iterator<Item = (SocketAddr, ObjectName)> {
    health.checks.iter().filter(|_| health.mode != Mode::Observer).flat_map(|(service, check)| {
        let families = check.local_endpoints.iter().map(|(family, _)| *family);
        let ips = families.flat_map(|family| family.among(&health.node_port_addresses));
        ips.map(|ip| (SocketAddr::new(ip, check.port), service.clone()))
    })
}

fn json_reply(ok: bool, body: String) -> Reply {
    reply(
        if ok { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE },
        "application/json",
        body,
    )
}

/// Answers `/healthz`, `/readyz` and `/livez`. It never returns.
pub(crate) async fn serve_probes(
    address: SocketAddr,
    health: Receiver<Health>,
    metrics: Arc<Metrics>,
) {
    let answer = move |path: &str| {
        let reply = probe(&health.borrow(), path);
        metrics.count_probe(path, reply.status());
        reply
    };
    serve(address, Stack::Dual, "the health probes".into(), answer).await;
}

/// [`serve_probes`] on a port of kube-proxy's, which an observer leaves free.
pub(crate) async fn serve_as_proxy(
    address: SocketAddr,
    health: Receiver<Health>,
    metrics: Arc<Metrics>,
) {
    let mut watched = health.clone();
    tokio::select! {
        biased;
        _ = watched.wait_for(|it| it.mode == Mode::Observer) => {}
        () = serve_probes(address, health, metrics) => {}
    }
}

/// Opens and closes health check node ports as Services come and go.
pub(crate) async fn serve_checks(mut health: Receiver<Health>) {
    let mut open = HashMap::<_, JoinHandle<()>>::new();
    while health.changed().await.is_ok() {
        let wanted: Vec<_> = check_listeners(&health.borrow_and_update()).collect();
        let mut closing = std::mem::take(&mut open);
        let kept: Vec<_> = wanted.into_iter().map(|key| (closing.remove(&key), key)).collect();
        // A port may be passing from one Service to another, so it is closed before it is opened.
        for task in closing.into_values() {
            task.abort();
            let _ = task.await;
        }
        for (task, key) in kept {
            let task = task.unwrap_or_else(|| {
                let ((address, service), health) = (key.clone(), health.clone());
                let purpose = format!("the health check of Service {service}");
                let answer =
                    move |_: &str| check(&health.borrow(), &service, Family::of(address.ip()));
                tokio::spawn(serve(address, Stack::Single, purpose, answer))
            });
            open.insert(key, task);
        }
    }
}
