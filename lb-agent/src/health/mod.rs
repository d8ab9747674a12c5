//! The probes and the health check node ports, with kube-proxy's status codes, headers and JSON.

mod checks;

use std::{
    collections::{BTreeMap, HashMap},
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::{Duration, Instant},
};

use hyper::StatusCode;
use jiff::Timestamp;
pub use lb_core::checks::Check;
use lb_core::model::{Family, ObjectName};
use serde_json::json;
use tokio::{sync::watch::Receiver, task::JoinHandle};

pub use self::checks::{load_checks, save_checks};
use crate::{
    http::{Reply, Stack, not_found, reply, serve},
    metrics::Metrics,
};

/// How long a change may wait before the agent counts as broken, as in kube-proxy.
const PATIENCE: Duration = Duration::from_mins(1);

#[derive(Debug, Default)]
pub struct Health {
    /// The hooks are attached and the tables are complete.
    pub ready: bool,
    /// This agent has synced, as opposed to an earlier one.
    pub has_synced: bool,
    pub eligible: bool,
    /// Since when a change has been waiting to be written.
    pub waiting_since: Option<Instant>,
    pub last_sync: Timestamp,
    pub checks: BTreeMap<ObjectName, Check>,
    pub node_port_addresses: Vec<IpAddr>,
}

impl Health {
    fn is_live(&self) -> bool {
        self.waiting_since.is_none_or(|since| since.elapsed() < PATIENCE)
    }

    fn is_healthy(&self) -> bool {
        self.ready && self.is_live()
    }

    fn probe(&self, path: &str) -> Reply {
        let (healthy, eligible) = match path {
            "/healthz" => (self.is_healthy(), Some(self.eligible)),
            "/readyz" => (self.has_synced && self.is_healthy(), None),
            "/livez" => (self.is_live(), None),
            _ => return not_found(),
        };
        let ok = healthy && eligible != Some(false);
        let now = Timestamp::now();
        let mut body = json!({
            "lastUpdated": if ok { now } else { self.last_sync }.to_string(),
            "currentTime": now.to_string(),
            "healthy": healthy,
        });
        if let Some(eligible) = eligible {
            body["nodeEligible"] = eligible.into();
        }
        if self.ready {
            let status = json!({ "lastUpdated": self.last_sync.to_string(), "healthy": healthy });
            body["status"] = json!({ "IPv4": status, "IPv6": status });
        }
        json_reply(ok, body.to_string())
    }

    fn check(&self, service: &ObjectName, family: Family) -> Reply {
        let counts = self.checks.get(service).into_iter().flat_map(|check| &check.local_endpoints);
        let count: usize = counts.filter(|(of, _)| *of == family).map(|(_, count)| count).sum();
        let healthy = self.is_healthy();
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

    fn check_listeners(&self) -> impl Iterator<Item = (SocketAddr, ObjectName)> {
        self.checks.iter().flat_map(|(service, check)| {
            let families = check.local_endpoints.iter().map(|(family, _)| *family);
            let ips = families.flat_map(|family| family.among(&self.node_port_addresses));
            ips.map(|ip| (SocketAddr::new(ip, check.port), service.clone()))
        })
    }
}

fn json_reply(ok: bool, body: String) -> Reply {
    reply(
        if ok { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE },
        "application/json",
        body,
    )
}

/// Answers `/healthz`, `/readyz` and `/livez`. It never returns.
pub async fn serve_probes(address: SocketAddr, health: Receiver<Health>, metrics: Arc<Metrics>) {
    let answer = move |path: &str| {
        let reply = health.borrow().probe(path);
        metrics.count_probe(path, reply.status());
        reply
    };
    serve(address, Stack::Dual, "the health probes".into(), answer).await;
}

/// Opens and closes health check node ports as Services come and go.
pub async fn serve_checks(mut health: Receiver<Health>) {
    let mut open = HashMap::<_, JoinHandle<()>>::new();
    while health.changed().await.is_ok() {
        let wanted: Vec<_> = health.borrow_and_update().check_listeners().collect();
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
                    move |_: &str| health.borrow().check(&service, Family::of(address.ip()));
                tokio::spawn(serve(address, Stack::Single, purpose, answer))
            });
            open.insert(key, task);
        }
    }
}
