//! `lbctl rebalance`: has this node's long-lived connections follow what new ones would do.

mod candidates;
mod even;

use std::{
    collections::HashSet,
    io::Write,
    path::Path,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use lb_common::{Protocol, ServiceId};
use lb_plugin::{
    output::Format,
    rebalance::{Moved, Rebalance},
};
use log::warn;

use self::{
    candidates::{Candidate, Patience},
    even::Orders,
};
use crate::kernel::{
    datapath::{Maps, named},
    flows::Flow,
    node::{
        conntrack::{Connection, Conntrack},
        forge::{self, Forgery},
        sockets::{self, Socket},
    },
};

/// For what was on its way when the first resets were sent.
const SETTLE: Duration = Duration::from_millis(2);
/// At a slow pace, the list of connections would go out of date.
const LIST_LASTS: Duration = Duration::from_secs(2);
/// How often busy connections are looked at, and for how long after the last reset. An exec that
/// is silent for a minute is cut off.
const POLL: Duration = Duration::from_millis(200);
const LONGEST_WAIT: Duration = Duration::from_secs(30);

/// Sends each end a reset as if the other had. An end takes one only at the very number that it
/// expects, which it has perhaps not yet said.
fn send_resets(maps: &Maps, connection: &Connection) -> Result<()> {
    let [requests, replies] = [&connection.original, &connection.reply].map(|it| maps.entry(it));
    let [requests, replies] =
        [requests?, replies?].map(|it| it.map(|it| it.sequence).filter(|it| it.is_known != 0));
    for (tuple, sender, receiver) in
        [(&connection.reply, replies, requests), (&connection.original, requests, replies)]
    {
        let mut numbers: Vec<_> =
            receiver.map(|it| it.acked).into_iter().chain(sender.map(|it| it.sent)).collect();
        numbers.dedup();
        if numbers.is_empty() {
            forge::send(tuple, Forgery::Probe)?;
        }
        numbers.into_iter().try_for_each(|it| forge::send(tuple, Forgery::Reset(it)))?;
    }
    Ok(())
}

struct Resetter<'a> {
    maps: &'a Maps,
    conntrack: Conntrack,
    /// The node's own TCP sockets.
    sockets: Vec<Socket>,
    patience: Patience,
}

impl Resetter<'_> {
    /// Returns whether the connection was still there, and still idle.
    fn end(&self, Flow { connection, .. }: &Flow) -> Result<bool> {
        let current =
            self.conntrack.get(&connection.original)?.filter(|it| it.reply == connection.reply);
        let flow = Flow::of(self.maps, current.unwrap_or_else(|| connection.clone()))?;
        if !(candidates::is_movable(&flow) && self.patience.is_idle(&flow)?) {
            return Ok(false);
        }
        if connection.protocol() == Protocol::TCP {
            self.conntrack.forget_windows(connection)?;
            let is_its =
                |it: &&Socket| (it.own, it.peer) == (connection.client(), connection.frontend());
            if let Some(socket) = self.sockets.iter().find(is_its) {
                socket.abort()?;
            } else {
                send_resets(self.maps, connection)?;
                for _ in 0..2 {
                    thread::sleep(SETTLE);
                    // The firewall may have no more use for the connection.
                    drop(send_resets(self.maps, connection));
                }
            }
        }
        let was_there = self.conntrack.delete(connection)?;
        self.maps.revoke_leases()?;
        Ok(was_there || connection.protocol() == Protocol::TCP)
    }
}

fn describe(Candidate { flow: Flow { connection, .. }, .. }: &Candidate) -> Moved {
    Moved {
        protocol: connection.protocol().name().into(),
        client: Some(connection.client().into()),
        backend: connection.backend().into(),
    }
}

/// One run of the command.
struct Run<'a> {
    request: &'a Rebalance,
    resetter: Resetter<'a>,
    service: ServiceId,
    /// With `--even`, what is left to do.
    orders: Option<Orders>,
    /// The connections of the first list that have not moved. Any others have chosen for themselves.
    left: HashSet<Moved>,
    due: Instant,
    counts: [usize; 2],
}

impl Run<'_> {
    /// Goes through one list while it is fresh. Returns whether that was all of it.
    fn round(&mut self, all: Vec<Candidate>, out: &mut impl Write) -> Result<bool> {
        let (request, listed_at, mut listed) = (self.request, Instant::now(), Vec::new());
        for it in all.into_iter().filter(|it| self.left.contains(&describe(it))) {
            listed.push((
                it.flow.connection.protocol() == Protocol::TCP,
                !it.is_stray(),
                !self.resetter.patience.is_idle(&it.flow)?,
                it,
            ));
        }
        // UDP loses nothing by moving, and so goes first.
        listed.sort_by_key(|it| (it.0, it.1, it.2));
        for (is_tcp, _, is_busy, candidate) in listed {
            let order = match &mut self.orders {
                Some(orders) if is_tcp => match orders.find(&candidate) {
                    None => continue,
                    order => order,
                },
                _ if candidate.is_stray() => None,
                _ => continue,
            };
            if is_busy && (order.is_none() || !request.dry_run) {
                continue;
            }
            if !request.dry_run {
                thread::sleep(self.due.saturating_duration_since(Instant::now()));
                if order.is_some() {
                    even::steer(self.resetter.maps, self.service)?;
                }
                if !self.resetter.end(&candidate.flow)? {
                    continue;
                }
                self.due = Instant::now()
                    .max(self.due + if is_tcp { request.rate.0 } else { Duration::ZERO });
            }
            if let Some(order) = order {
                order.count -= 1;
            }
            let moved = describe(&candidate);
            self.counts[usize::from(!is_tcp)] += 1;
            match request.output {
                Format::Json => writeln!(out, "{}", serde_json::to_string(&moved)?)?,
                Format::Table => writeln!(out, "{moved}")?,
            }
            out.flush()?;
            self.left.remove(&moved);
            if listed_at.elapsed() > LIST_LASTS {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// Moves them one by one, and prints each.
pub fn run(pin_dir: &Path, request: &Rebalance, out: &mut impl Write) -> Result<()> {
    let maps = Maps::open(pin_dir)?;
    ensure!(
        !maps.read_settings()?.is_observing(),
        "zonelb only observes on this node, and so changes no connection"
    );
    let service = named::find(&maps, &request.service)?;
    let silence = request.idle.or(request.even.then_some(even::IDLE)).unwrap_or_default();
    let patience = Patience { silence, awaits_reply: request.even && !silence.is_zero() };
    let (mut all, mut orders) = (candidates::find(&maps, service)?, None);
    if request.even {
        even::expect_movable(&maps, service)?;
        let pools = even::pools(&all, patience)?;
        if request.census {
            return pools
                .iter()
                .try_for_each(|it| Ok(writeln!(out, "{}", serde_json::to_string(it)?)?));
        }
        let moves =
            request.moves.clone().map_or_else(|| lb_core::even::plan(&pools).concat(), |it| it.0);
        if !request.dry_run {
            even::leave_vacancies(&maps, service, &moves)?;
        }
        orders = Some(Orders::new(&moves));
    }
    let resetter = Resetter {
        maps: &maps,
        conntrack: Conntrack::open()?,
        sockets: sockets::list(Protocol::TCP)?,
        patience,
    };
    let mut run = Run {
        request,
        resetter,
        service,
        orders,
        left: all.iter().map(describe).collect(),
        due: Instant::now(),
        counts: [0; 2],
    };
    loop {
        if run.round(all, out)? {
            let waiting = run.orders.as_ref().map_or(0, Orders::left);
            if waiting == 0 {
                break;
            } else if run.due.elapsed() > LONGEST_WAIT {
                warn!(
                    "{waiting} connections have not fallen idle in {LONGEST_WAIT:?}, and stay (--idle 0s takes busy ones too)"
                );
                break;
            }
            thread::sleep(POLL);
        }
        all = candidates::find(&maps, service)?;
        if let Some(orders) = &mut run.orders {
            orders.keep_to(all.iter().filter(|it| run.left.contains(&describe(it))));
        }
    }
    if request.output == Format::Table {
        writeln!(out, "{}", lb_plugin::rebalance::summary(run.counts, request.dry_run))?;
    }
    Ok(())
}
