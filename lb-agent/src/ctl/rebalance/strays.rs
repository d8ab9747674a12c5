//! Finds a Service's connections whose backend new ones would no longer get.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use anyhow::Result;
use lb_common::{
    Client, Endpoint, Flow, FlowState, Frontend, Protocol, Role, ServiceId, SettingsFlags,
    SocketKey, SocketView, Target,
};

use crate::kernel::{
    datapath::{self, Maps},
    node::sockets::{self, Connected},
};

pub(super) enum Stray {
    Flow(Box<Flow>),
    /// A connected socket of the node.
    Socket(Connected),
    /// An unconnected one, and its backend.
    Sender(SocketKey, Endpoint),
}

/// What a Service's frontends lead to now.
struct Choices<'a> {
    maps: &'a Maps,
    sets: HashMap<u32, HashSet<Endpoint>>,
}

impl Choices<'_> {
    fn is_stray(
        &mut self,
        frontend: &Frontend,
        client: Client,
        backend: Endpoint,
        protocol: Protocol,
    ) -> Result<bool> {
        let set = frontend.set(frontend.route(client, false));
        if !self.sets.contains_key(&set.id) {
            self.sets.insert(set.id, self.maps.set(set)?.iter().map(|it| it.endpoint).collect());
        }
        let chosen = &self.sets[&set.id];
        let target = self
            .maps
            .targets()?
            .map(|it| it.get(&Target::key(&backend, protocol)))
            .transpose()?
            .flatten();
        Ok(!chosen.is_empty()
            && !chosen.contains(&backend)
            && target.is_none_or(|it| it.is_terminating == 0))
    }
}

/// TCP counts only if it has been silent for `idle`.
pub(super) fn find(maps: &Maps, service: ServiceId, idle: Duration) -> Result<Vec<Stray>> {
    let (now, settings, mut strays) = (datapath::now()?, maps.read_settings()?, Vec::new());
    let mut choices = Choices { maps, sets: HashMap::new() };
    let is_idle =
        |protocol, silence| protocol == Protocol::UDP || Duration::from_nanos(silence) >= idle;
    let frontend =
        |at, protocol| anyhow::Ok(maps.frontend(at, protocol)?.filter(|it| it.service == service));

    let mut flows = Vec::new();
    maps.for_each_flow(|flow| {
        let is_open = flow.protocol == Protocol::TCP && flow.state() == FlowState::Established
            || flow.protocol == Protocol::UDP && flow.stack_only == 0 && !flow.is_single_exchange();
        flows.extend(
            (flow.service == service
                && flow.expires_at > now
                && is_open
                && is_idle(flow.protocol, flow.silence(now)))
            .then_some(*flow),
        );
    })?;
    for flow in flows {
        let detects = if flow.client.addr.is_v4() {
            SettingsFlags::DETECTS_V4
        } else {
            SettingsFlags::DETECTS_V6
        };
        let client = if settings.flags.contains(detects) { flow.origin() } else { Client::Unknown };
        if let Some(frontend) = frontend(flow.frontend, flow.protocol)?
            && choices.is_stray(&frontend, client, flow.backend, flow.protocol)?
        {
            strays.push(Stray::Flow(flow.into()));
        }
    }

    // The node's TCP is known by its backend, and not by the frontend that it named.
    let mut frontends = Vec::new();
    maps.frontends.for_each(|key, it| {
        frontends.extend((it.service == service && key.protocol == Protocol::TCP).then_some(*it));
    })?;
    let passages = maps.passages()?;
    for socket in sockets::connected(Protocol::TCP)? {
        let passage = passages
            .as_ref()
            .map(|it| it.get(&lb_common::Passage::key(&socket.tuple()).0))
            .transpose()?
            .flatten();
        let Some(passage) = passage.filter(|it| {
            it.role == Role::CLIENT && is_idle(Protocol::TCP, now.saturating_sub(it.heard_at))
        }) else {
            continue;
        };
        let Target { service: owner, place, .. } = passage.account.target;
        let (mut is_stray, mut is_chosen) = (false, owner != service || place.is_direct != 0);
        for frontend in frontends.iter().filter(|it| it.set(it.route(Client::Node, false)).len > 0)
        {
            *(if choices.is_stray(frontend, Client::Node, socket.peer, Protocol::TCP)? {
                &mut is_stray
            } else {
                &mut is_chosen
            }) = true;
        }
        strays.extend((is_stray && !is_chosen).then_some(Stray::Socket(socket)));
    }

    let mut is_stray = |named, backend| {
        frontend(named, Protocol::UDP)?
            .map_or(Ok(false), |it| choices.is_stray(&it, Client::Node, backend, Protocol::UDP))
    };
    for socket in sockets::connected(Protocol::UDP)? {
        if let Some(named) = socket.named(maps)?
            && is_stray(named, socket.peer)?
        {
            strays.push(Stray::Socket(socket));
        }
    }
    for (key, last) in maps.udp_sockets.entries()? {
        if key.view == SocketView::FORWARD
            && last.expires_at > now
            && is_stray(key.peer, last.peer)?
        {
            strays.push(Stray::Sender(key, last.peer));
        }
    }
    Ok(strays)
}
