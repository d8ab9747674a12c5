//! Turns the agents' totals into rates.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    hash::Hash,
    ops::AddAssign,
    time::Duration,
};

use anyhow::{Result, bail};
use futures::StreamExt;
use lb_common::TrafficCounters;
use lb_core::{
    model::ObjectName,
    text::printable,
    traffic_stats::{Client, Entry, Key, OtherKey, PATH, Regions, TrafficStats},
    workload::Workload,
};
use lb_kube::Session;
use serde::Serialize;
use tokio::time::{Instant, sleep_until};

use super::{Agent, read};

/// An agent keeps an idle client's row for at least this long.
const LONGEST_STEP: Duration = Duration::from_secs(30);
/// A step is at least this long for each agent, which bounds the API server's port-forwards.
const STEP_FOR_AN_AGENT: Duration = Duration::from_millis(20);

/// For each second.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Rate {
    /// In both directions.
    pub bytes: f64,
    /// The part of those that the client has sent.
    pub request_bytes: f64,
    pub connections: f64,
}

impl Rate {
    pub(crate) fn beyond(self, part: Self) -> Self {
        Self {
            bytes: (self.bytes - part.bytes).max(0.0),
            request_bytes: (self.request_bytes - part.request_bytes).max(0.0),
            connections: (self.connections - part.connections).max(0.0),
        }
    }
}

impl AddAssign for Rate {
    fn add_assign(&mut self, other: Self) {
        self.bytes += other.bytes;
        self.request_bytes += other.request_bytes;
        self.connections += other.connections;
    }
}

/// What one node has carried, in the lists of its [`TrafficStats`].
#[derive(Clone, Debug, Default)]
pub(crate) struct NodeRates {
    pub node: Option<String>,
    pub zone: Option<String>,
    pub is_observing: bool,
    pub seconds: f64,
    pub services: HashMap<Key, Rate>,
    pub zones: HashMap<Key, Rate>,
    /// It has no row for the rest, which would jump when an agent forgets a client.
    pub clients: HashMap<Key, Rate>,
    /// The rows of `zones` that got no new connections, from the first reading to the last.
    pub outdated: HashSet<Key>,
    pub others: HashMap<OtherKey, Rate>,
    pub knows_pods: bool,
    /// By tenancy.
    pub workloads: BTreeMap<u32, Workload>,
    pub regions: Regions,
    /// None unless every reading has had it.
    pub uplink_bytes: Option<f64>,
}

#[expect(clippy::cast_precision_loss, reason = "a rate needs no more digits")]
fn add_growth<'a, K: Clone + Eq + Hash + 'a>(
    sums: &mut HashMap<K, Rate>,
    lists: [impl Iterator<Item = &'a Entry<K>>; 2],
) {
    let mut totals = HashMap::<_, [TrafficCounters; 2]>::new();
    for (when, entries) in lists.into_iter().enumerate() {
        // A key can come twice.
        for &Entry { ref key, request_bytes, reply_bytes, connections } in entries {
            totals.entry(key).or_default()[when] +=
                TrafficCounters { request_bytes, reply_bytes, connections };
        }
    }
    let nothing = TrafficCounters::default();
    for (key, [before, after]) in totals.into_iter().filter(|(_, [_, after])| *after != nothing) {
        // A Service that was deleted and made again has begun from zero.
        let grown = after.beyond(if before.beyond(after) == nothing { before } else { nothing });
        let [request_bytes, reply_bytes, connections] =
            [grown.request_bytes, grown.reply_bytes, grown.connections].map(|it| it as f64);
        *sums.entry(key.clone()).or_default() +=
            Rate { bytes: request_bytes + reply_bytes, request_bytes, connections };
    }
}

impl NodeRates {
    /// Until [`Self::finish`], the rates are sums.
    #[expect(clippy::cast_precision_loss, reason = "a rate needs no more digits")]
    fn add(&mut self, before: &TrafficStats, after: &TrafficStats) {
        // A node that has rebooted has a clock and counts that began anew.
        let before = if after.seconds < before.seconds { &TrafficStats::default() } else { before };
        (self.node, self.zone, self.is_observing) =
            (after.node.clone(), after.zone.clone(), after.observing);
        if self.seconds == 0.0 {
            self.outdated = after
                .outdated
                .iter()
                .filter(|it| {
                    before.outdated.contains(it) || before.zones.iter().all(|old| old.key != **it)
                })
                .cloned()
                .collect();
        }
        self.outdated.retain(|it| after.outdated.contains(it));
        let uplinks =
            before.uplink_bytes.zip(after.uplink_bytes).and_then(|(old, new)| new.checked_sub(old));
        let so_far = if self.seconds == 0.0 { Some(0.0) } else { self.uplink_bytes };
        self.uplink_bytes = so_far.zip(uplinks).map(|(sum, more)| sum + more as f64);
        self.seconds += after.seconds - before.seconds;
        (self.knows_pods, self.regions) = (after.knows_pods, after.regions.clone());
        self.workloads.extend(after.workloads.clone());
        let (both, has_client) =
            ([before, after], |it: &&Entry| it.key.client != Some(Client::Rest));
        add_growth(&mut self.services, both.map(|it| it.services.iter()));
        add_growth(&mut self.zones, both.map(|it| it.zones.iter()));
        add_growth(&mut self.clients, both.map(|it| it.clients.iter().filter(has_client)));
        add_growth(&mut self.others, both.map(|it| it.others.iter()));
    }

    fn finish(mut self) -> Self {
        let seconds = self.seconds.max(1e-3);
        let of_services = [&mut self.services, &mut self.zones, &mut self.clients]
            .into_iter()
            .flat_map(HashMap::values_mut);
        for Rate { bytes, request_bytes, connections } in
            of_services.chain(self.others.values_mut())
        {
            (*bytes, *request_bytes, *connections) =
                (*bytes / seconds, *request_bytes / seconds, *connections / seconds);
        }
        self.uplink_bytes = self.uplink_bytes.map(|it| it / seconds);
        self
    }

    pub(crate) fn between(before: &TrafficStats, after: &TrafficStats) -> Self {
        let mut rates = Self::default();
        rates.add(before, after);
        rates.finish()
    }
}

/// An agent whose traffic is missing.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct Silent {
    pub agent: String,
    pub why: String,
}

#[derive(Debug, Default)]
pub(crate) struct Measurement {
    pub nodes: Vec<NodeRates>,
    pub silent: Vec<Silent>,
    /// Those of `nodes` that have not answered at the end.
    pub interrupted: Vec<Silent>,
}

impl Measurement {
    pub(crate) fn seconds(&self) -> f64 {
        self.nodes.iter().map(|it| it.seconds).fold(0.0, f64::max)
    }

    /// For each Service, how much each zone's clients ask of a proxy.
    pub(crate) fn demands(
        &self,
        measure: fn(Rate) -> f64,
    ) -> BTreeMap<ObjectName, BTreeMap<Box<str>, f64>> {
        let mut all = BTreeMap::<_, BTreeMap<_, f64>>::new();
        for (node, zone) in self.nodes.iter().filter_map(|it| Some((it, it.zone.as_deref()?))) {
            let whole = node.services.iter().map(|(key, rate)| (key, measure(*rate)));
            let direct = node
                .clients
                .iter()
                .filter(|it| it.0.direct)
                .map(|(key, rate)| (key, -measure(*rate)));
            for (key, amount) in whole.chain(direct) {
                *all.entry(ObjectName::new(&key.namespace, &key.service))
                    .or_default()
                    .entry(zone.into())
                    .or_default() += amount;
            }
        }
        all
    }

    /// Fails if there is nothing to show.
    pub(crate) fn or_fail(self) -> Result<Self> {
        match &self.silent[..] {
            [Silent { agent, why }, more @ ..] if self.nodes.is_empty() => {
                let more = if more.is_empty() {
                    String::new()
                } else {
                    format!(", and {} more", more.len())
                };
                bail!("no agent has answered: {}", printable(&format!("{agent}: {why}{more}")))
            }
            _ => Ok(self),
        }
    }
}

type Listener<'a> = &'a mut dyn FnMut(&[NodeRates]);

struct Watched {
    agent: Agent,
    last: Option<TrafficStats>,
    fault: Option<String>,
    sums: Option<NodeRates>,
}

pub(crate) struct Meter<'a> {
    session: Option<&'a Session>,
    watched: Vec<Watched>,
    read_at: Instant,
    step: Duration,
}

impl<'a> Meter<'a> {
    /// Reads each agent for the first time.
    pub(crate) async fn start(agents: Vec<Agent>, session: Option<&'a Session>) -> Result<Self> {
        let watched = agents
            .into_iter()
            .map(|agent| Watched { agent, last: None, fault: None, sums: None })
            .collect();
        let mut meter = Self { session, watched, read_at: Instant::now(), step: LONGEST_STEP };
        meter.read(true, None).await?;
        Ok(meter)
    }

    /// Reads ten times in so much time, so that an agent which goes takes little of it along.
    pub(crate) fn in_short_steps(self, time: Duration) -> Self {
        let agents = u32::try_from(self.watched.len()).unwrap_or(u32::MAX);
        let step = (time / 10).max(STEP_FOR_AN_AGENT * agents);
        Self { step: step.clamp(Duration::from_secs(1), LONGEST_STEP), ..self }
    }

    /// Goes on with these agents. What is known of any of them is kept.
    pub(crate) async fn replace(&mut self, agents: Vec<Agent>) -> Result<()> {
        let mut known: HashMap<_, _> =
            self.watched.drain(..).map(|it| (it.agent.to_string(), it.last)).collect();
        let is_any_new = agents.iter().any(|it| !known.contains_key(&it.to_string()));
        self.watched = agents
            .into_iter()
            .map(|agent| Watched {
                last: known.remove(&agent.to_string()).flatten(),
                agent,
                fault: None,
                sums: None,
            })
            .collect();
        if is_any_new { self.read(true, None).await } else { Ok(()) }
    }

    /// `step` gets each agent's rates since its last reading.
    async fn read(
        &mut self,
        asks_silent: bool,
        mut step: Option<&mut Vec<NodeRates>>,
    ) -> Result<()> {
        self.read_at = Instant::now();
        let client = self.session.map(Session::client).transpose()?;
        let asked =
            self.watched.iter().enumerate().filter(|(_, it)| asks_silent || it.last.is_some());
        let answers: Vec<_> =
            read::all(asked.map(|(number, it)| (number, &it.agent)), client.as_ref(), PATH)
                .collect()
                .await;
        for (number, answer) in answers {
            let watched = &mut self.watched[number];
            match answer {
                Ok(traffic_stats) => {
                    if let Some(before) = &watched.last {
                        watched.sums.get_or_insert_default().add(before, &traffic_stats);
                        if let Some(step) = &mut step {
                            step.push(NodeRates::between(before, &traffic_stats));
                        }
                        watched.fault = None;
                    }
                    watched.last = Some(traffic_stats);
                }
                Err(fault) => watched.fault = Some(lb_kube::describe(fault)),
            }
        }
        Ok(())
    }

    /// The rates over so much time from the last reading. If it `is_last`, no time is spent on an
    /// agent that has yet to answer at all.
    pub(crate) async fn measure(&mut self, time: Duration, is_last: bool) -> Result<Measurement> {
        self.measure_telling(time, is_last, None).await
    }

    /// [`Self::measure`], which tells the rates of each step too.
    pub(crate) async fn measure_telling(
        &mut self,
        time: Duration,
        is_last: bool,
        mut tell: Option<Listener<'_>>,
    ) -> Result<Measurement> {
        let mut left = time;
        while !left.is_zero() {
            let (step, before) = (left.min(self.step), self.read_at);
            sleep_until(before + step).await;
            let mut rates = Vec::new();
            self.read(!is_last || step < left, tell.is_some().then_some(&mut rates)).await?;
            if let Some(tell) = &mut tell {
                tell(&rates);
            }
            left = left.saturating_sub(self.read_at - before);
        }
        let mut measurement = Measurement::default();
        for Watched { agent, fault, sums, .. } in &mut self.watched {
            match sums.take() {
                Some(sums) => {
                    measurement.interrupted.extend(fault.as_ref().map(|fault| Silent {
                        agent: agent.to_string(),
                        why: format!(
                            "its rates are those of the first {:.0} s ({fault})",
                            sums.seconds
                        ),
                    }));
                    measurement.nodes.push(sums.finish());
                }
                None => measurement.silent.push(Silent {
                    agent: agent.to_string(),
                    why: fault.clone().unwrap_or_default(),
                }),
            }
        }
        Ok(measurement)
    }
}
