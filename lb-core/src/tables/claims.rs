//! Who gets an address and port that several Services ask for. Every node gives the same answer.

use std::{
    collections::{BTreeSet, HashMap},
    net::SocketAddr,
    sync::Arc,
};

use lb_common::{FrontendKey, FrontendKind};
use log::warn;

use super::frontends::frontends;
use crate::{
    limits::{BIG, address_pairs},
    model::{ObjectName, Service},
};

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Claimant {
    created: Box<str>,
    name: ObjectName,
}

/// The least wins. An address that the API allocated beats one that a user wrote down, so nobody
/// can take another Service's ClusterIP. After that, the older Service keeps what it had.
type Claim = (FrontendKind, Arc<Claimant>);

#[derive(PartialEq, Eq)]
struct Held {
    claimant: Arc<Claimant>,
    frontends: Box<[(FrontendKey, FrontendKind)]>,
}

pub(super) struct Claims {
    /// The claim is `None` only at the start of a range.
    all: BTreeSet<(FrontendKey, Option<Claim>)>,
    by_service: HashMap<ObjectName, Held>,
    /// Claims that lose take memory too, so past this many a big Service gets none.
    room: usize,
}

impl Claims {
    pub(super) fn new(room: usize) -> Self {
        Self { all: BTreeSet::new(), by_service: HashMap::new(), room }
    }

    pub(super) fn len(&self) -> usize {
        self.all.len()
    }

    /// Whether there was room for a Service's claims.
    pub(super) fn has(&self, name: &ObjectName) -> bool {
        self.by_service.contains_key(name)
    }

    fn best(&self, key: FrontendKey) -> Option<&Claim> {
        self.all.range((key, None)..).next().filter(|it| it.0 == key)?.1.as_ref()
    }

    pub(super) fn wins(&self, name: &ObjectName, key: FrontendKey, kind: FrontendKind) -> bool {
        self.best(key).is_some_and(|best| best.0 == kind && best.1.name == *name)
    }

    fn wanted(&self, name: &ObjectName, service: &Service) -> Option<Held> {
        let own = self.by_service.get(name).map_or(0, |it| it.frontends.len());
        let pairs = address_pairs(service);
        if pairs > BIG && self.len().saturating_sub(own) + pairs > self.room {
            return None;
        }
        let of_family = |ip| service.ports.iter().flat_map(move |it| frontends(service, it, ip));
        Some(Held {
            claimant: Arc::new(Claimant { created: service.created.clone(), name: name.clone() }),
            frontends: service.cluster_ips.iter().copied().flat_map(of_family).collect(),
        })
    }

    /// Replaces a Service's claims, and returns the other Services that win or lose by it.
    pub(super) fn update(
        &mut self,
        name: &ObjectName,
        service: Option<&Service>,
    ) -> BTreeSet<ObjectName> {
        let (wanted, mut rivals) =
            (service.and_then(|it| self.wanted(name, it)), BTreeSet::<Arc<Claimant>>::new());
        if wanted.as_ref() == self.by_service.get(name) {
            return BTreeSet::new();
        }
        if let Some(Held { claimant, frontends }) = self.by_service.remove(name) {
            for (key, kind) in frontends {
                self.all.remove(&(key, Some((kind, Arc::clone(&claimant)))));
                rivals.extend(self.best(key).map(|it| Arc::clone(&it.1)));
            }
        }
        if let Some(held) = wanted {
            let mut is_reported = false;
            for &(key, kind) in &held.frontends {
                let claim = (kind, Arc::clone(&held.claimant));
                if let Some(best) = self.best(key).filter(|it| it.1.name != *name) {
                    rivals.insert(Arc::clone(&best.1));
                    if !std::mem::replace(&mut is_reported, true) {
                        report(key, &best.min(&claim).1, &best.max(&claim).1);
                    }
                }
                self.all.insert((key, Some(claim)));
            }
            self.by_service.insert(name.clone(), held);
        }
        rivals.iter().map(|it| it.name.clone()).filter(|it| it != name).collect()
    }
}

/// Only a Service's first clash is logged, as it may have thousands.
fn report(key: FrontendKey, better: &Claimant, worse: &Claimant) {
    warn!(
        "clash: Services {} and {} both claim {}/{}; {0} comes first",
        better.name,
        worse.name,
        SocketAddr::from(key.endpoint()),
        key.protocol.name(),
    );
}
