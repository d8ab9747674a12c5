//! Lets the flows run out. They owe nothing to the frontends, so without those they go on, and no
//! new one opens.

use std::{
    fs::File,
    io::Write,
    net::SocketAddr,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use lb_common::{Flow, FlowState, Protocol, SECOND, SettingsFlags};
use lb_core::text::printable;

use crate::kernel::datapath::{self, Maps, named::service_name, preflight};

const POLL: Duration = Duration::from_millis(250);
const REPORT_INTERVAL: Duration = Duration::from_secs(10);
/// How many flows a report names.
const NAMED: usize = 10;
/// A lone UDP exchange, such as a DNS query, is over once it has been silent for this long.
const EXCHANGE: u64 = 5 * SECOND;

pub(super) fn flows(count: usize) -> String {
    format!("{count} flow{}", if count == 1 { "" } else { "s" })
}

fn is_open(flow: &Flow, now: u64) -> bool {
    flow.expires_at > now
        && match (flow.state(), flow.protocol) {
            (FlowState::Closed, _) => false,
            (FlowState::Opening, Protocol::UDP) => flow.silence(now) < EXCHANGE,
            _ => true,
        }
}

#[derive(Default)]
pub(super) struct Open {
    pub count: usize,
    some: Vec<Flow>,
}

/// Counts the flows that are open, and keeps so many of them.
pub(super) fn open_flows(maps: &Maps, kept: usize) -> Result<Open> {
    let (now, mut open) = (datapath::now()?, Open::default());
    maps.for_each_flow(|flow| {
        if is_open(flow, now) {
            open.count += 1;
            open.some.extend((open.count <= kept).then_some(*flow));
        }
    })?;
    Ok(open)
}

pub(super) fn begin(maps: &Maps) -> Result<()> {
    let mut settings = maps.read_settings()?;
    // With no agent to keep conntrack's picture true, it has to see every packet.
    settings.flags.remove(
        SettingsFlags::COMPLETE | SettingsFlags::SHORTCUT_TCP | SettingsFlags::SHORTCUT_UDP,
    );
    settings.flags.insert(SettingsFlags::DRAINING);
    maps.settings.put(&0, &settings)?;
    // Under the first release's programs, a UDP flow that is due to check its backend would find
    // its Service gone.
    for table in
        [&maps.pod_flows, &maps.outside_flows].into_iter().filter(|_| !maps.knows_draining())
    {
        for (id, flow) in table.entries()? {
            if flow.is_unchecked(settings.generation)
                && maps.serves_udp(flow.frontend, flow.backend)?
            {
                table.put(&id, &Flow { generation: settings.generation, ..flow })?;
            }
        }
    }
    maps.frontends.entries()?.iter().try_for_each(|(key, _)| maps.frontends.delete(key))
}

/// Returns the lock on the pin directory. It is left free meanwhile, so that an agent can start.
pub(super) fn wait(
    pin_dir: &Path,
    maps: &Maps,
    limit: Duration,
    out: &mut impl Write,
) -> Result<File> {
    let (start, mut said) = (Instant::now(), None::<Instant>);
    loop {
        out.flush()?;
        // The pause comes before the end, for the last acknowledgements of flows that have closed.
        let open = open_flows(maps, NAMED)?;
        std::thread::sleep(POLL);
        let lock = take_back(pin_dir, maps)?;
        if open.count == 0 || start.elapsed() >= limit {
            if open.count > 0 {
                report("Giving up on", &open, maps, out)?;
            }
            return Ok(lock);
        }
        drop(lock);
        if said.is_none_or(|said| said.elapsed() >= REPORT_INTERVAL) {
            said = Some(Instant::now());
            report("Waiting for", &open, maps, out)?;
        }
    }
}

/// An agent may also have come and gone since the last look.
fn take_back(pin_dir: &Path, maps: &Maps) -> Result<File> {
    let lock = preflight::lock(pin_dir)?;
    let is_filled = maps.read_settings()?.flags.contains(SettingsFlags::COMPLETE);
    lock.filter(|_| !is_filled).context(
        "the drain is given up and nothing is removed, as lb-agent has started on this node and \
         takes the Services back",
    )
}

fn report(doing: &str, open: &Open, maps: &Maps, out: &mut impl Write) -> Result<()> {
    writeln!(out, "{doing} {}:", flows(open.count))?;
    let now = datapath::now()?;
    for flow in &open.some {
        let [client, frontend, backend] =
            [flow.client, flow.frontend, flow.backend].map(SocketAddr::from);
        let service = maps.ports.get(&flow.port)?.map(|it| service_name(&it).to_string());
        let service = printable(service.as_deref().unwrap_or("no Service"));
        let (protocol, idle) = (flow.protocol.name(), flow.silence(now) / SECOND);
        writeln!(
            out,
            "  {protocol} {client} to {frontend} ({service}) on {backend}, idle for {idle} s"
        )?;
    }
    if open.count > NAMED {
        writeln!(out, "  and {} more, which `lbctl dump flows` lists", open.count - NAMED)?;
    }
    Ok(())
}
