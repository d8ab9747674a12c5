//! Who had an address when its bytes were sent. A pod sends before the API tells of its address, and
//! the address may be another's before the API tells of its end. But each pod has a link of its own.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use serde::{Deserialize, Serialize};

use super::pairs;
use crate::{cluster::Change, workload::Pod};

/// How many seconds the kubelet gets to report a pod's address.
const PATIENCE: u32 = 15;
/// How many the API server gets to come back.
const PATIENCE_IN_AN_OUTAGE: u32 = 600;

/// How well the node's pods are known.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Watch {
    /// As they were when they were last heard of.
    #[default]
    Stale,
    /// As they are.
    Current,
    /// The agent may not watch them.
    Withheld,
}

/// The node at the moment.
#[derive(Clone, Debug, Default)]
pub struct Moment {
    /// Seconds on a clock that never goes back.
    pub now: u32,
    /// The links that pods have.
    pub links: BTreeSet<u32>,
}

impl Moment {
    /// A tenancy without a link lasts until it is closed.
    fn has(&self, link: u32) -> bool {
        link == 0 || self.links.contains(&link)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Tenant {
    Pending,
    Nobody,
    Pod(Box<Pod>),
}

/// The use of one address on one link by one pod.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Tenancy {
    address: IpAddr,
    link: u32,
    began: u32,
    tenant: Tenant,
}

/// The running pod that was given an address last.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Holder {
    pod: String,
    /// The latest link that the node had then, which the pod's own is not later than.
    latest_link: u32,
    /// How many it had. While none of those has gone, the pod still has its address.
    links: usize,
    /// The link that it has been seen to use, or zero.
    link: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Tenancies {
    pub watch: Watch,
    /// By namespace and name.
    pods: BTreeMap<String, Pod>,
    holders: BTreeMap<IpAddr, Holder>,
    all: BTreeMap<u32, Tenancy>,
    /// Those that further bytes go to.
    #[serde(with = "pairs")]
    open: BTreeMap<(IpAddr, u32), u32>,
    last: u32,
    #[serde(skip)]
    listed: Option<BTreeMap<String, Pod>>,
}

impl Tenancies {
    pub(super) fn tenant(&self, id: u32) -> &Tenant {
        self.all.get(&id).map_or(&Tenant::Nobody, |it| &it.tenant)
    }

    pub(super) fn running(&self) -> impl Iterator<Item = &Pod> {
        self.pods.values().filter(|it| !it.has_ended)
    }

    /// Whether bytes from this address and link would go to a pod.
    pub(super) fn is_known(&self, address: IpAddr, link: u32) -> bool {
        self.open.contains_key(&(address, link)) && self.holders.contains_key(&address)
    }

    /// The tenancy that bytes from this address and link belong to.
    pub(super) fn of(&mut self, address: IpAddr, link: u32, moment: &Moment) -> u32 {
        if let Some(id) = self.open.get(&(address, link)) {
            return *id;
        }
        self.last = self.last.wrapping_add(1);
        self.open.insert((address, link), self.last);
        let tenancy = Tenancy { address, link, began: moment.now, tenant: Tenant::Pending };
        self.all.insert(self.last, tenancy);
        let is_holders = |it: &Holder| match (link, it.link) {
            (0, _) => true,
            (_, 0) if link <= it.latest_link => true,
            (_, 0) => {
                self.watch == Watch::Current
                    && moment.links.range(..=it.latest_link).count() >= it.links
            }
            _ => link == it.link,
        };
        if self.holders.get(&address).is_some_and(is_holders) {
            self.give_to_holder(self.last);
        }
        self.last
    }

    fn give_to_holder(&mut self, id: u32) {
        if let Some(tenancy) = self.all.get_mut(&id)
            && let Some(holder) = self.holders.get_mut(&tenancy.address)
            && let Some(pod) = self.pods.get(&holder.pod)
        {
            tenancy.tenant = Tenant::Pod(pod.clone().into());
            holder.link = if tenancy.link == 0 { holder.link } else { tenancy.link };
        }
    }

    /// The links and ids of an address's open tenancies.
    fn open_at(&self, address: IpAddr) -> Vec<(u32, u32)> {
        let open = self.open.range((address, 0)..=(address, u32::MAX));
        open.map(|((_, link), id)| (*link, *id)).collect()
    }

    fn close_decided(&mut self, address: IpAddr) {
        for (link, id) in self.open_at(address) {
            if *self.tenant(id) != Tenant::Pending {
                self.open.remove(&(address, link));
            }
        }
    }

    /// All that was sent before a change must have been given to its tenancy.
    pub(super) fn apply(&mut self, change: Change<Pod>, moment: &Moment) {
        match (change, &mut self.listed) {
            (Change::ListBegins, listed) => *listed = Some(BTreeMap::new()),
            (Change::Set(name, pod), Some(listed)) => {
                listed.extend(pod.map(|it| (name.to_string(), it)));
            }
            (Change::Set(name, pod), None) => self.set(&name.to_string(), pod, moment),
            (Change::ListEnds, listed) => {
                let listed = listed.take().unwrap_or_default();
                self.replace_all(listed, moment);
                self.watch = Watch::Current;
            }
        }
    }

    pub(super) fn forget_pods(&mut self) {
        (self.pods, self.holders) = Default::default();
        self.open.retain(|_, id| {
            self.all.get(id).is_some_and(|it| !matches!(it.tenant, Tenant::Pod(_)))
        });
    }

    /// Those that have ended come first, as the others may have their addresses.
    fn replace_all(&mut self, pods: BTreeMap<String, Pod>, moment: &Moment) {
        let gone =
            self.pods.iter().filter(|(key, it)| pods.get(*key).is_none_or(|new| new.uid != it.uid));
        let gone: Vec<_> = gone.map(|(key, _)| (key.clone(), None)).collect();
        let mut pods: Vec<_> = pods.into_iter().collect();
        pods.sort_by_key(|(_, it)| !it.has_ended);
        for (key, pod) in gone.into_iter().chain(pods.into_iter().map(|(key, it)| (key, Some(it))))
        {
            self.set(&key, pod, moment);
        }
    }

    fn set(&mut self, key: &str, pod: Option<Pod>, moment: &Moment) {
        let mut before = self.pods.remove(key);
        if let Some(gone) = before.take_if(|old| pod.as_ref().is_none_or(|it| it.uid != old.uid))
            && !gone.has_ended
        {
            self.end(key, &gone, moment);
        }
        let Some(pod) = pod else { return };
        self.pods.insert(key.into(), pod.clone());
        if before.as_ref() == Some(&pod) {
            return;
        }
        if pod.has_ended {
            if before.is_none_or(|it| !it.has_ended) {
                self.end(key, &pod, moment);
            }
            return;
        }
        for address in &pod.addresses {
            self.close_decided(*address);
            if before.as_ref().is_some_and(|it| it.addresses.contains(address)) {
                continue;
            }
            let latest_link = moment.links.last().copied().unwrap_or_default();
            self.holders.insert(
                *address,
                Holder { pod: key.into(), latest_link, links: moment.links.len(), link: 0 },
            );
            for (_, id) in self.open_at(*address).into_iter().filter(|it| moment.has(it.0)) {
                self.give_to_holder(id);
            }
        }
    }

    /// A short job may be over before its address is told, or before its bytes are read.
    fn end(&mut self, key: &str, pod: &Pod, moment: &Moment) {
        for address in &pod.addresses {
            let holder = self.holders.get(address).cloned();
            let (own, other) = match holder {
                Some(holder) if holder.pod == key => (self.holders.remove(address), None),
                other => (None, other),
            };
            let is_free = own.is_none() && other.is_none() && self.watch == Watch::Current;
            let mut lacks_link = own.is_none_or(|it| it.link == 0);
            for (link, id) in self.open_at(*address) {
                if let Some(tenancy) =
                    self.all.get_mut(&id).filter(|it| it.tenant == Tenant::Pending)
                    && lacks_link
                    && (is_free || !moment.has(link))
                {
                    (tenancy.tenant, lacks_link) = (Tenant::Pod(pod.clone().into()), link == 0);
                }
            }
            self.close_decided(*address);
        }
    }

    /// Ends the wait for the pods that have not been heard of.
    pub(super) fn settle(&mut self, moment: &Moment) {
        let patience = match self.watch {
            Watch::Withheld => 0,
            Watch::Current => PATIENCE,
            Watch::Stale => PATIENCE_IN_AN_OUTAGE,
        };
        let mut alive = Vec::new();
        for (id, it) in &mut self.all {
            if it.tenant == Tenant::Pending && moment.now.saturating_sub(it.began) >= patience {
                it.tenant = Tenant::Nobody;
                alive.extend((self.watch == Watch::Current && moment.has(it.link)).then_some(*id));
            }
        }
        // A pod whose sandbox is made again gets another link.
        for id in alive {
            self.give_to_holder(id);
        }
    }

    /// Forgets all but these.
    pub(super) fn retain(&mut self, used: &BTreeSet<u32>) {
        self.all.retain(|id, _| used.contains(id));
        self.open.retain(|_, id| used.contains(id));
    }
}
