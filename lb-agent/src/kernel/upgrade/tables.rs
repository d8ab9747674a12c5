//! Carries the Service tables and session affinity over.

use std::{
    collections::{BTreeMap, HashMap},
    fs,
    path::Path,
};

use anyhow::{Context, Result};
use bytemuck::Pod;
use lb_common::{
    AffinityKey, Backend, BackendKey, Endpoint, Frontend, FrontendKey, Locality, MemberKey,
    Membership, PortId, SECOND, Settings, SettingsFlags, Tag,
};
use netlink_sys::protocols::NETLINK_ROUTE;

use super::layout1;
use crate::kernel::{
    datapath::{Maps, Sizes, Table, now},
    netlink::Netlink,
    nftables::Ruleset,
    node::routes,
};

/// The maps that both layouts' programs write to, by their old and new names.
const SHARED: [(&str, &str); 6] = [
    ("affinity", "affinity"),
    ("counters", "counters"),
    ("suspects", "suspects"),
    ("standings", "backend_health"),
    ("silences", "unanswered"),
    ("outside_silences", "outside_unanswered"),
];

pub(super) fn share(old: &Path, new: &Path) -> Result<()> {
    let mut shared = SHARED.into_iter().filter(|(from, _)| old.join(from).exists());
    shared.try_for_each(|(from, to)| {
        fs::hard_link(old.join(from), new.join(to))
            .with_context(|| format!("cannot keep the {from} map"))
    })
}

/// Sizes that leave room for all that the old tables can hold.
pub(super) fn sizes(old: &Path, wanted: Sizes) -> Result<Sizes> {
    let frontends =
        layout1::open::<FrontendKey, Frontend>(old, "frontends")?.map_or(0, |it| it.max_entries());
    let backends = layout1::open::<BackendKey, layout1::Backend>(old, "backends")?
        .map_or(0, |it| it.max_entries());
    Ok(Sizes {
        max_frontends: wanted.max_frontends.max(frontends / 2),
        max_backends: wanted.max_backends.max(backends / 2),
        ..wanted
    })
}

fn copy<K: Pod, V: Pod>(old: &Path, name: &'static str, to: &Table<K, V>) -> Result<()> {
    layout1::entries(old, name)?.iter().try_for_each(|(key, value)| to.put(key, value))
}

/// Gives each backend of a port a tag of its own.
#[derive(Default)]
struct Tags(HashMap<(PortId, Tag), Endpoint>);

impl Tags {
    fn convert(&mut self, port: PortId, old: layout1::Backend) -> Backend {
        let layout1::Backend { endpoint, locality, mut membership, domain, diverted, alias } = old;
        let mut tag = Tag::of(&endpoint);
        while *self.0.entry((port, tag)).or_insert(endpoint) != endpoint {
            tag = tag.next();
        }
        membership.set(
            Membership::REMOTE,
            matches!(locality, Locality::SAME_ZONE | Locality::CROSS_ZONE),
        );
        Backend {
            endpoint,
            locality,
            membership,
            domain,
            diverted,
            alias,
            tag,
            ..Backend::default()
        }
    }
}

pub(super) fn fill(old: &Path, maps: &Maps) -> Result<()> {
    copy(old, "addresses", &maps.addresses)?;
    copy(old, "node_ranges", &maps.node_ranges)?;
    copy(old, "ranges", &maps.ranges)?;
    copy(old, "ports", &maps.ports)?;
    copy(old, "checks", &maps.checks)?;
    copy(old, "targets", &maps.targets)?;
    copy(old, "headless", &maps.headless)?;
    copy(old, "zones", &maps.zones)?;
    copy(old, "memos", &maps.config_maps)?;
    copy(old, "frontends", &maps.frontends)?;
    let (mut ports, mut tags) = (HashMap::new(), Tags::default());
    maps.frontends.for_each(|_, it| {
        ports.extend([it.cluster, it.local, it.wider].map(|set| (set.id, it.port)));
    })?;
    for (key, backend) in layout1::entries::<BackendKey, _>(old, "backends")? {
        if let Some(port) = ports.get(&key.set) {
            maps.backends.put(&key, &tags.convert(*port, backend))?;
        }
    }
    for (key, member) in layout1::entries::<MemberKey, _>(old, "members")? {
        maps.members.put(&key, &tags.convert(key.port, member))?;
    }
    let settings = settings(old)?;
    let flags = SettingsFlags::from_bits_truncate(settings.flags.bits());
    maps.settings.put(&0, &Settings { flags, ..settings })
}

pub(super) fn settings(old: &Path) -> Result<Settings> {
    let held = layout1::entries::<u32, layout1::Settings>(old, "settings")?;
    let layout1::Settings { netns_cookie, flags, fresh_at, node_v4, node_v6, .. } =
        held.first().map(|it| it.1).unwrap_or_default();
    Ok(Settings { netns_cookie, flags, fresh_at, node_v4, node_v6, ..Settings::default() })
}

/// Tells the table's fallback of the sessions. It serves the node's UDP, and everybody until the
/// hooks are replaced. The node's sessions were kept under its primary address, and now go by the
/// source that the kernel chooses.
pub(super) fn keep_sessions(maps: &Maps, ruleset: &Ruleset) -> Result<()> {
    const MOST: usize = 60_000;
    let (now, netlink, primary) =
        (now()?, Netlink::open(NETLINK_ROUTE)?, maps.primary_addresses()?);
    let (mut sticky, mut choices) = (HashMap::<_, Vec<_>>::new(), BTreeMap::new());
    maps.frontends.for_each(|key, it| {
        if it.affinity_seconds != 0 {
            sticky
                .entry(it.port)
                .or_default()
                .push((*key, u64::from(it.affinity_seconds) * SECOND));
        }
    })?;
    for (AffinityKey { port, client }, session) in maps.affinity.entries()? {
        let Some(backend) = maps.members.get(&MemberKey::new(port, session.backend))? else {
            continue;
        };
        for (key, _) in
            sticky.get(&port).into_iter().flatten().filter(|it| session.used_at + it.1 > now)
        {
            let is_routed = primary.contains(&client.into()) && !key.addr.is_unspecified();
            let client =
                is_routed.then(|| routes::source(&netlink, &key.addr)).flatten().unwrap_or(client);
            maps.affinity.offer(&AffinityKey { port, client }, &session)?;
            choices.insert((*key, client), backend.tag);
        }
    }
    let choices = choices.into_iter().take(MOST).map(|((key, client), tag)| (key, client, tag));
    ruleset.remember(&choices.collect::<Vec<_>>())
}
