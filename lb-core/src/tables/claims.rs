//! Who gets an address and port that several Services ask for. Every node gives the same answer.

use std::{collections::HashMap, net::SocketAddr};

use lb_common::{FrontendKey, FrontendKind};
use log::warn;

use super::frontends::frontends;
use crate::model::{ObjectName, Service};

/// The least wins. An address that the API allocated beats one that a user wrote down, so nobody
/// can take another Service's ClusterIP. After that, the older Service keeps what it had.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Claim {
    kind: FrontendKind,
    created: Box<str>,
    service: ObjectName,
}

#[derive(Default)]
pub struct Claims {
    /// Each list is sorted.
    by_frontend: HashMap<FrontendKey, Vec<Claim>>,
    by_service: HashMap<ObjectName, Box<[(FrontendKey, FrontendKind)]>>,
}

impl Claims {
    /// Replaces a Service's claims, and returns the other Services that win or lose by it.
    pub fn update(&mut self, name: &ObjectName, service: Option<&Service>) -> Vec<ObjectName> {
        let old = self.by_service.remove(name).unwrap_or_default();
        let mut rivals = Vec::new();
        for (key, _) in &old {
            let Some(claims) = self.by_frontend.get_mut(key) else { continue };
            claims.retain(|claim| claim.service != *name);
            match claims.first() {
                Some(best) => rivals.push(best.service.clone()),
                None => drop(self.by_frontend.remove(key)),
            }
        }
        let Some(service) = service else { return rivals };
        let mut new = Vec::new();
        for cluster_ip in &service.cluster_ips {
            new.extend(service.ports.iter().flat_map(|port| frontends(service, port, *cluster_ip)));
        }
        for (key, kind) in new.iter().copied() {
            let claim = Claim { kind, created: service.created.clone(), service: name.clone() };
            let claims = self.by_frontend.entry(key).or_insert_with(|| Vec::with_capacity(1));
            if let Some(best) = claims.first().filter(|best| best.service != *name) {
                rivals.push(best.service.clone());
                if *new != *old {
                    report(key, best.min(&claim), best.max(&claim));
                }
            }
            claims.insert(claims.partition_point(|other| *other < claim), claim);
        }
        self.by_service.insert(name.clone(), new.into());
        rivals
    }

    pub fn wins(&self, name: &ObjectName, key: &FrontendKey, kind: FrontendKind) -> bool {
        let best = self.by_frontend.get(key).and_then(|claims| claims.first());
        best.is_some_and(|best| best.service == *name && best.kind == kind)
    }
}

fn report(key: FrontendKey, better: &Claim, worse: &Claim) {
    warn!(
        "clash: Services {} and {} both claim {}/{}; {0} comes first",
        better.service,
        worse.service,
        SocketAddr::from(key.endpoint()),
        key.protocol.name(),
    );
}
