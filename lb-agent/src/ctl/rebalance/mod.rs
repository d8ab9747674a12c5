//! `lbctl rebalance`: has this node's long-lived connections follow what new ones would do.

mod strays;

use std::{
    io::Write,
    path::Path,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use lb_common::{Endpoint, Flow, Protocol};
use lb_plugin::{
    output::Format,
    rebalance::{Moved, Rebalance},
};

use self::strays::Stray;
use crate::kernel::{
    datapath::{self, Maps, named},
    node::reset,
};

/// For what was on its way when the first resets were sent.
const SETTLE: Duration = Duration::from_millis(2);
/// At a slow pace, the list of connections would go out of date.
const LIST_LASTS: Duration = Duration::from_secs(2);

fn current(maps: &Maps, flow: &Flow) -> Result<Option<Flow>> {
    let table = if flow.id.is_outside() { &maps.outside_flows } else { &maps.pod_flows };
    Ok(table.get(&flow.id)?.filter(|it| it.opened_at == flow.opened_at))
}

/// Returns whether the flow was still there, and still idle.
fn evict(maps: &Maps, listed: &Flow, idle: Duration) -> Result<bool> {
    let is_idle = |flow: &Flow, now| {
        flow.protocol == Protocol::UDP || Duration::from_nanos(flow.silence(now)) >= idle
    };
    let now = datapath::now()?;
    let Some(mut flow) = current(maps, listed)?.filter(|it| is_idle(it, now)) else {
        return Ok(false);
    };
    maps.evicted()?
        .context("the datapath is an earlier release's (upgrade the agent)")?
        .put(&flow.id, &flow.opened_at)?;
    for is_last in [false, true].into_iter().filter(|_| listed.protocol == Protocol::TCP) {
        // An end takes a reset only at the very number that it expects, which it has perhaps not yet said.
        let ends = [
            (flow.backend, flow.stack_client(), flow.request, flow.reply),
            (flow.stack_client(), flow.backend, flow.reply, flow.request),
        ];
        for (from, to, own, other) in ends {
            for sequence in [Some(own.acked), Some(other.sent).filter(|it| *it != own.acked)]
                .into_iter()
                .flatten()
            {
                reset::send(from.into(), to.into(), sequence)
                    .or_else(|error| if is_last { Ok(()) } else { Err(error) })?;
            }
        }
        thread::sleep(if is_last { Duration::ZERO } else { SETTLE });
        flow = current(maps, listed)?.unwrap_or(flow);
    }
    Ok(true)
}

impl Stray {
    fn describe(&self) -> Moved {
        let (protocol, client, backend): (_, Option<Endpoint>, _) = match self {
            Self::Flow(flow) => (flow.protocol, Some(flow.client), flow.backend),
            Self::Socket(socket) => (socket.protocol, Some(socket.own), socket.peer),
            Self::Sender(_, backend) => (Protocol::UDP, None, *backend),
        };
        Moved {
            protocol: protocol.name().into(),
            client: client.map(Into::into),
            backend: backend.into(),
        }
    }

    fn end(&self, maps: &Maps, idle: Duration) -> Result<bool> {
        match self {
            Self::Flow(flow) => evict(maps, flow, idle),
            Self::Socket(socket) => socket.abort().map(|()| true),
            Self::Sender(key, _) => maps.udp_sockets.delete(key).map(|()| true),
        }
    }
}

/// Moves them one by one, and prints each.
pub fn run(pin_dir: &Path, request: &Rebalance, out: &mut impl Write) -> Result<()> {
    let maps = Maps::open(pin_dir)?;
    ensure!(
        !maps.read_settings()?.is_observing(),
        "zonelb only observes on this node, and so changes no connection"
    );
    let (service, idle) = (named::find(&maps, &request.service)?, request.idle.unwrap_or_default());
    let list = || anyhow::Ok((strays::find(&maps, service, idle)?, Instant::now()));
    let ((mut strays, mut listed_at), mut due, mut counts) =
        (list()?, Instant::now(), [0_usize; 2]);
    // UDP loses nothing by moving, and so does not wait.
    strays.sort_by_key(|it| it.describe().protocol == Protocol::UDP.name());
    while let Some(stray) = strays.pop() {
        let moved = stray.describe();
        let is_tcp = moved.protocol == Protocol::TCP.name();
        if !request.dry_run {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            if !stray.end(&maps, idle)? {
                continue;
            }
            due = Instant::now().max(due + if is_tcp { request.rate.0 } else { Duration::ZERO });
        }
        counts[usize::from(!is_tcp)] += 1;
        match request.output {
            Format::Json => writeln!(out, "{}", serde_json::to_string(&moved)?)?,
            Format::Table => writeln!(out, "{moved}")?,
        }
        out.flush()?;
        if listed_at.elapsed() > LIST_LASTS {
            let fresh;
            (fresh, listed_at) = list()?;
            let still: std::collections::HashSet<_> = fresh.iter().map(Stray::describe).collect();
            strays.retain(|it| still.contains(&it.describe()));
        }
    }
    if request.output == Format::Table {
        writeln!(out, "{}", lb_plugin::rebalance::summary(counts, request.dry_run))?;
    }
    Ok(())
}
