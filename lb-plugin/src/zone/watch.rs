//! `zone discover --watch`: follows all Nodes and Pods, so that no agent has to, and keeps their ranges in a ConfigMap.

use std::{
    collections::{BTreeMap, HashMap},
    io::Write,
    net::IpAddr,
    pin::pin,
    time::Duration,
};

use anyhow::{Context, Result};
use futures::{Stream, StreamExt, stream};
use kube::{
    Api, Client,
    runtime::{WatchStreamExt, watcher},
};
use lb_core::{
    cluster::Change,
    discovery::{Found, discover},
    model::{Node, ObjectName},
    text::printable,
    workload::Pod,
    zone_config::{self, ConfigMapData},
};
use lb_kube::{Kind, Object, Session, zones};
use log::warn;
use serde_json::json;
use tokio::time::{Instant, timeout_at};

use crate::{api, output::list};

/// Every agent gets each write, so a large cluster's come less often.
const SHORTEST_PAUSE: Duration = Duration::from_millis(500);
const PAUSE_FOR_A_NODE: Duration = Duration::from_millis(5);
/// So often it is written anyway, in case somebody has changed it.
const REVIEW: Duration = Duration::from_mins(1);
/// A pod's address keeps its zone for this long, as the next pod will send from near it before it is heard of.
const LINGERING: Duration = Duration::from_hours(1);

/// The objects of one kind, once they have been listed.
struct Known<T> {
    all: Option<HashMap<ObjectName, T>>,
    listing: Option<HashMap<ObjectName, T>>,
}

impl<T: PartialEq> Known<T> {
    const NOTHING: Self = Self { all: None, listing: None };

    /// Returns whether anything has changed.
    fn apply(&mut self, change: Change<T>) -> bool {
        match change {
            Change::ListBegins => self.listing = Some(HashMap::new()),
            Change::ListEnds => self.all = self.listing.take(),
            Change::Set(name, object) => {
                let Some(all) = self.listing.as_mut().or(self.all.as_mut()) else { return false };
                if all.get(&name) == object.as_ref() {
                    return false;
                }
                all.remove(&name);
                all.extend(object.map(|it| (name, it)));
            }
        }
        self.listing.is_none()
    }
}

enum News {
    Node(Change<Node>),
    Pod(Change<Pod>),
}

fn changes<T: Kind>(client: Client) -> impl Stream<Item = Change<T>> {
    let events = watcher(Api::<Object<T>>::all(client), watcher::Config::default());
    events.default_backoff().filter_map(async |event| {
        let fail = |error| {
            let plural = <Object<T> as kube::Resource>::plural(&());
            warn!(
                "cannot watch the {plural}, so the ranges stay as they are: {}",
                lb_kube::describe(error)
            );
        };
        event.map(lb_kube::change).map_err(fail).ok()
    })
}

struct Follower {
    nodes: Known<Node>,
    /// Each pod's node and addresses.
    pods: Known<(String, Vec<IpAddr>)>,
    /// Each address's node, and when a pod last had it.
    addresses: HashMap<IpAddr, (String, Instant)>,
}

impl Follower {
    fn hear(&mut self, news: News) -> bool {
        match news {
            News::Node(change) => self.nodes.apply(change),
            News::Pod(Change::ListBegins) => self.pods.apply(Change::ListBegins),
            News::Pod(Change::ListEnds) => self.pods.apply(Change::ListEnds),
            News::Pod(Change::Set(name, pod)) => {
                let pod = pod.filter(|it| !it.has_ended && !it.addresses.is_empty());
                self.pods.apply(Change::Set(name, pod.map(|it| (it.node, it.addresses))))
            }
        }
    }

    fn found(&mut self) -> Option<BTreeMap<String, Found>> {
        let (nodes, now) = (self.nodes.all.as_ref()?, Instant::now());
        for (node, addresses) in self.pods.all.as_ref()?.values() {
            self.addresses.extend(addresses.iter().map(|it| (*it, (node.clone(), now))));
        }
        self.addresses.retain(|_, (_, seen_at)| now - *seen_at < LINGERING);
        let pods = self.addresses.iter().map(|(address, (node, _))| (&**node, *address));
        Some(discover(nodes.iter().map(|(name, it)| (&*name.name, it)), pods))
    }
}

fn entries(found: &BTreeMap<String, Found>) -> Result<ConfigMapData> {
    let entry = |(zone, it): (&String, &Found)| {
        let region = it.regions.first().filter(|_| it.regions.len() == 1);
        let fields = json!({ zones::REGION: region, zones::NODE_RANGES: it.ranges });
        Ok((zone.clone(), serde_saphyr::to_string(&fields)?))
    };
    found.iter().map(entry).collect::<Result<_>>().map(ConfigMapData)
}

async fn write(client: &Client, entries: &ConfigMapData) -> Result<()> {
    let outcome =
        api::apply_config_map(client.clone(), zone_config::RANGES, "zonelb-discover", entries);
    outcome.await.with_context(|| format!("cannot write the ConfigMap {}", zone_config::RANGES))
}

/// What a watcher has written outranks any later discovery, also once that watcher has gone.
pub(super) async fn refresh(client: &Client, found: &BTreeMap<String, Found>) -> Result<()> {
    if api::config_map(client.clone(), zone_config::RANGES).await?.0.is_empty() {
        return Ok(());
    }
    write(client, &entries(found)?).await
}

/// It ends only if its output fails.
pub(super) async fn run(session: &Session, is_dry: bool, out: &mut impl Write) -> Result<()> {
    let client = session.client()?;
    let (nodes, pods) =
        (changes(client.clone()).map(News::Node), changes(client.clone()).map(News::Pod));
    let mut news = pin!(stream::select(nodes, pods));
    let mut follower =
        Follower { nodes: Known::NOTHING, pods: Known::NOTHING, addresses: HashMap::new() };
    let (mut written, mut earliest, mut due) = (None, Instant::now(), Instant::now());
    let mut review_at = Instant::now();
    loop {
        while let Ok(Some(news)) = timeout_at(due, news.next()).await {
            if follower.hear(news) {
                due = due.min(earliest.max(Instant::now()));
            }
            if due <= Instant::now() {
                break;
            }
        }
        due = Instant::now() + REVIEW;
        let Some(found) = follower.found() else { continue };
        let nodes = found.values().map(|it| it.nodes).sum::<usize>().try_into().unwrap_or(u32::MAX);
        earliest = Instant::now() + SHORTEST_PAUSE.max(PAUSE_FOR_A_NODE * nodes);
        let entries = entries(&found)?;
        let is_new = written.as_ref() != Some(&entries);
        if !is_dry && (is_new || review_at <= Instant::now()) {
            review_at = Instant::now() + REVIEW;
            if let Err(error) = write(&client, &entries).await {
                warn!("{error:#}");
                due = earliest.max(Instant::now() + 10 * SHORTEST_PAUSE);
                continue;
            }
        }
        if is_new {
            let zones = found.iter().map(|(zone, it)| {
                format!("{zone} has {} nodes in {} ranges", it.nodes, it.ranges.len())
            });
            writeln!(out, "{}", printable(&list(zones, 20)))?;
            out.flush()?;
        }
        written = Some(entries);
    }
}
