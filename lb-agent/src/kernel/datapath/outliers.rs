//! Which backends the programs skip, and for whom.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use anyhow::Result;
use lb_common::{Algorithm, Endpoint, Frontend, Port, Protocol};
use lb_core::traffic_stats::Client;

use super::{Maps, now};

/// One client, or every client, skips a backend.
#[derive(Clone, Copy)]
pub(crate) struct Ejection {
    pub client: Option<Client>,
    pub age: Duration,
}

pub(crate) struct Ejections {
    all: HashMap<Endpoint, Vec<Ejection>>,
    /// Those that a pod or the node has ejected. Another host's address may be forged.
    dark: HashSet<Endpoint>,
    /// Whether they are in force for every Service, and not only for the adaptive ones.
    pub fails_over: bool,
}

impl Ejections {
    pub(crate) fn read(maps: &Maps) -> Result<Self> {
        let (now, mut all) = (now()?, HashMap::<_, Vec<_>>::new());
        let mut add = |backend, client, since| {
            if since != 0 {
                all.entry(backend).or_default().push(Ejection {
                    client,
                    age: Duration::from_nanos(now.saturating_sub(since)),
                });
            }
        };
        maps.backend_health.for_each(|backend, it| add(*backend, None, it.skipped_since(now)))?;
        let (mut dark, mut inside) = (HashSet::new(), true);
        for unanswered in [&maps.unanswered, &maps.outside_unanswered] {
            unanswered.for_each(|key, it| {
                let client = if key.client.is_unspecified() {
                    Client::Node
                } else {
                    Client::Pod(key.client.into())
                };
                add(key.backend, Some(client), it.skipped_since(now));
                dark.extend((inside && it.skipped_since(now) != 0).then_some(key.backend));
            })?;
            inside = false;
        }
        for skips in all.values_mut() {
            skips.sort_by_key(|it| it.client);
        }
        Ok(Self { all, dark, fails_over: maps.read_settings()?.fails_over() })
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    /// Whether a backend leaves SYNs unanswered, skipped or not.
    pub(crate) fn is_dark(&self, backend: Endpoint) -> bool {
        self.dark.contains(&backend)
    }

    /// Those in force for a frontend. The one for every client comes first.
    pub(crate) fn of(
        &self,
        frontend: &Frontend,
        backend: Endpoint,
        protocol: Protocol,
    ) -> &[Ejection] {
        let port = if protocol == Protocol::TCP { backend.port } else { Port(0) };
        self.all
            .get(&Endpoint::new(backend.addr, port))
            .filter(|_| {
                protocol != Protocol::SCTP
                    && (self.fails_over || frontend.algorithm == Algorithm::ADAPTIVE)
            })
            .map_or(&[], Vec::as_slice)
    }
}
