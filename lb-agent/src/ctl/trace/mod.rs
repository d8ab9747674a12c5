//! `lbctl trace`: what happens to connections on this node, from now on.

mod stuck;

use std::{
    collections::HashMap,
    io::Write,
    net::{IpAddr, SocketAddr},
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use clap::Args;
use lb_common::{Chooser, Endpoint, Event, Locality, ServiceId, Tracer};
use lb_core::{
    correlator::{Correlator, Line, PATIENCE, Step, TraceEvent},
    force::InForce,
};
use lb_plugin::{bill::top::interval, output::Format};
use log::warn;

use crate::kernel::datapath::{Maps, named};

const POLL: Duration = Duration::from_millis(100);
const SCAN: Duration = Duration::from_secs(1);

/// What to trace.
#[derive(Clone, Debug, Args)]
pub struct Trace {
    /// Only this Service. A name alone will do if only one namespace has it
    #[arg(short, long, value_name = "[NAMESPACE/]NAME")]
    service: Option<String>,
    /// Only this client. Give it twice for a client with an IPv4 and an IPv6 address
    #[arg(long, value_name = "ADDRESS")]
    client: Vec<IpAddr>,
    /// How long to trace
    #[arg(long = "for", value_name = "TIME", default_value = "10s", value_parser = interval)]
    time: Duration,
    /// The format. JSON is one line for each event
    #[arg(short, long, default_value = "table")]
    output: Format,
}

impl Trace {
    /// Any of the node's addresses stands for all, as the routes choose among them.
    fn is_for_node(&self, maps: &Maps) -> Result<bool> {
        self.client.first().map_or(Ok(false), |it| maps.is_own((*it).into()))
    }

    fn wish(&self, maps: &Maps) -> Result<Tracer> {
        let mut wish = Tracer::default();
        ensure!(self.client.len() <= wish.clients.len(), "--client takes at most two addresses");
        if !self.is_for_node(maps)? {
            for (place, client) in wish.clients.iter_mut().zip(self.client.iter().cycle()) {
                *place = client.to_canonical().into();
            }
        }
        if let Some(wanted) = &self.service {
            wish.service = named::find(maps, wanted)?;
        }
        Ok(wish)
    }
}

/// Gives steps their names and their reasons.
struct Narrator<'a> {
    maps: &'a Maps,
    names: HashMap<ServiceId, named::Named>,
    named_at: Option<Instant>,
}

impl Narrator<'_> {
    fn choice(&self, event: &Event) -> Result<String> {
        let why = match Chooser(event.detail) {
            Chooser::PROXY => "another proxy has chosen it",
            Chooser::CLIENT => "the client has addressed it",
            _ => {
                let Some(frontend) = self.maps.frontend(event.frontend, event.protocol)? else {
                    return Ok("the Service has gone since".into());
                };
                let in_force =
                    self.maps.ports.get(&frontend.port)?.map_or(InForce::Unknown, |info| {
                        InForce::of_backend(&frontend, &info, event.locality)
                    });
                let sticky =
                    if frontend.affinity_seconds == 0 { "" } else { ", with ClientIP affinity" };
                return Ok(format!("{}: {}{sticky}", in_force.words().scope, in_force.words().why));
            }
        };
        Ok(why.into())
    }

    fn line(&mut self, Step { kind, reason, event, previous }: Step) -> Result<Line> {
        if !self.names.contains_key(&event.service)
            && self.named_at.is_none_or(|at| at.elapsed() > SCAN)
        {
            self.names.extend(named::services(self.maps, |_| true)?);
            self.named_at = Some(Instant::now());
        }
        let has_backend = event.backend != Endpoint::default();
        let why = match (reason, kind) {
            (Some(reason), _) => reason.why().into(),
            (_, TraceEvent::LostInStack) => "this node's firewall or routing has dropped it".into(),
            (_, TraceEvent::Unanswered) => {
                "it has left this node's stack, and nothing has come back".into()
            }
            (_, TraceEvent::FailedOver) => {
                let before = previous
                    .map_or("the backend before".into(), |it| SocketAddr::from(it).to_string());
                format!("{before} has not answered")
            }
            (_, TraceEvent::Stalled) => {
                "its data is retransmitted, and not acknowledged, as in an MTU black hole".into()
            }
            _ => self.choice(&event)?,
        };
        Ok(Line {
            time: format!("{:.3}", jiff::Timestamp::now()),
            event: kind,
            service: self.names.get(&event.service).map(|it| it.name.to_string()),
            protocol: event.protocol.name().into(),
            client: event.client.into(),
            frontend: event.frontend.into(),
            backend: has_backend.then(|| event.backend.into()),
            previous_backend: previous.map(Into::into),
            locality: has_backend.then(|| event.locality.name().into()),
            reason,
            why,
        })
    }

    /// Whether a backend is the node itself, which is reached without passing the egress hook.
    fn is_inside_node(&self, event: &Event) -> Result<bool> {
        Ok(event.locality != Locality::CROSS_ZONE && self.maps.is_own(event.backend.addr)?)
    }
}

/// Prints each event as it comes.
pub fn run(pin_dir: &Path, request: &Trace, out: &mut impl Write) -> Result<()> {
    let maps = Maps::open(pin_dir)?;
    let (wish, is_for_node) = (request.wish(&maps)?, request.is_for_node(&maps)?);
    let (mut listener, mut correlator) = (maps.listen(wish)?, Correlator::default());
    let mut narrator = Narrator { maps: &maps, names: HashMap::new(), named_at: None };
    let mut scanner = stuck::Scanner::new()?;
    let (start, mut scan_at) = (Instant::now(), Instant::now() + SCAN);
    // What has opened in time is waited for, so that the last lines do not look like successes.
    while start.elapsed() < request.time
        || correlator.is_waiting() && start.elapsed() < request.time + PATIENCE
    {
        let (events, mut steps) = (listener.read(POLL)?, Vec::new());
        let (now, is_over) = (Instant::now(), start.elapsed() > request.time + POLL);
        for event in events {
            if is_over {
                correlator.settle(event);
            } else {
                steps.extend(correlator.hear(event, narrator.is_inside_node(&event)?, now));
            }
        }
        if let lost @ 1.. = listener.take_lost()? {
            warn!(
                "{lost} events were lost, as they came too fast (narrow the trace with --service or --client)"
            );
            // Their answers may be among those.
            correlator = Correlator::default();
        }
        steps.extend(
            now.checked_sub(PATIENCE).map(|limit| correlator.overdue(limit)).unwrap_or_default(),
        );
        if now >= scan_at && !is_over {
            steps.extend(scanner.scan(&maps, &wish)?);
            scan_at = now + SCAN.max(10 * now.elapsed());
        }
        for step in steps {
            if is_for_node && !maps.is_own(step.event.client.addr)? {
                continue;
            }
            match (narrator.line(step)?, request.output) {
                (line, Format::Json) => writeln!(out, "{}", serde_json::to_string(&line)?)?,
                (line, Format::Table) => writeln!(out, "{line}")?,
            }
        }
        out.flush()?;
    }
    Ok(())
}
