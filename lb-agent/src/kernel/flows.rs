//! The Services' connections: conntrack's entries, with what the cache knows of them.

use std::time::Duration;

use anyhow::{Result, ensure};
use lb_common::{
    Client, DeviceFlags, Entry, Frontend, Locality, Origin, Protocol, Role, ServiceId, Target,
    TcpState, TrackedStatus,
};

use super::{
    datapath::Maps,
    node::{
        conntrack::{Connection, Conntrack},
        ipvs, sockets,
    },
};

pub(crate) struct Flow {
    pub connection: Connection,
    /// None once its Service has gone.
    pub frontend: Option<Frontend>,
    /// The cache's entries for its requests and for its replies.
    pub entries: [Option<Entry>; 2],
}

/// Visits each connection whose destination is translated, whichever proxy has opened it.
pub(crate) fn for_each(maps: &Maps, visit: impl FnMut(Flow) -> Result<()>) -> Result<()> {
    for_each_wanted(maps, |_| true, visit)
}

/// [`for_each`], which reads no map for the others.
pub(crate) fn for_each_wanted(
    maps: &Maps,
    is_wanted: impl Fn(&Connection) -> bool,
    mut visit: impl FnMut(Flow) -> Result<()>,
) -> Result<()> {
    ensure!(
        maps.read_settings()?.netns_cookie == sockets::netns_cookie()?,
        "cannot see the connections from outside the agent's network namespace (run this on the node \
         or in the agent's pod)"
    );
    let status = if ipvs::is_there() { TrackedStatus::empty() } else { TrackedStatus::DNAT };
    Conntrack::open()?.for_each(None, [status; 2], |connection| {
        if !(connection.is_dnat() && is_wanted(&connection)) {
            return Ok(());
        }
        let flow = Flow::of(maps, connection)?;
        // A hostPort is translated too.
        let is_services =
            flow.service() != ServiceId::NONE || !maps.is_own(flow.connection.original.dst)?;
        if is_services { visit(flow) } else { Ok(()) }
    })
}

impl Flow {
    pub(crate) fn of(maps: &Maps, connection: Connection) -> Result<Self> {
        let frontend = maps.frontend(connection.frontend(), connection.protocol())?;
        let entries = [maps.entry(&connection.original)?, maps.entry(&connection.reply)?];
        Ok(Self { connection, frontend, entries })
    }

    fn known(&self) -> impl Iterator<Item = &Entry> {
        self.entries.iter().flatten()
    }

    fn counting(&self) -> Option<&Entry> {
        self.known().find(|it| it.is_counting())
    }

    pub(crate) fn service(&self) -> ServiceId {
        let counted = || self.counting().map_or(ServiceId::NONE, |it| it.service);
        self.frontend.map_or_else(counted, |it| it.service)
    }

    pub(crate) fn locality(&self, maps: &Maps) -> Result<Locality> {
        let target = maps
            .targets
            .get(&Target::key(&self.connection.backend(), self.connection.protocol()))?;
        Ok(target
            .map(|it| it.place)
            .or(self.counting().map(|it| it.place))
            .unwrap_or_default()
            .locality)
    }

    pub(crate) fn origin(&self, maps: &Maps) -> Result<Origin> {
        let address = self.connection.original.src;
        let is_pod = match self.entries[0].filter(|it| it.role == Role::CLIENT) {
            _ if maps.is_own(address)? => return Ok(Origin::NODE),
            Some(entry) => entry.is_local_client != 0,
            None => maps.client(address)? == Client::Inside,
        };
        Ok(if is_pod { Origin::POD } else { Origin::OUTSIDE })
    }

    /// Who its client is to the Local policies.
    pub(crate) fn client(&self, maps: &Maps) -> Result<Client> {
        let device =
            self.entries[0].map(|it| maps.devices.get(&it.arrives_on)).transpose()?.flatten();
        if device.is_some_and(|it| it.contains(DeviceFlags::DETECTED)) {
            return Ok(Client::Inside);
        }
        maps.client(self.connection.original.src)
    }

    /// For other protocols, it is the state of TCP that comes closest.
    pub(crate) fn state(&self) -> TcpState {
        if self.known().any(|it| it.progress.reset != 0) {
            TcpState::CLOSE
        } else if self.connection.protocol() == Protocol::TCP {
            self.connection.state
        } else if self.connection.status.contains(TrackedStatus::ASSURED) {
            TcpState::ESTABLISHED
        } else {
            TcpState::SYN_SENT
        }
    }

    /// Whether it is UDP that has had one question and its answer, as a DNS query has.
    pub(crate) fn is_single_exchange(&self) -> bool {
        self.connection.protocol() == Protocol::UDP
            && self.connection.status & (TrackedStatus::SEEN_REPLY | TrackedStatus::ASSURED)
                == TrackedStatus::SEEN_REPLY
            && self.known().map(|it| it.turns.sent).max() == Some(1)
    }

    /// Whether it could still carry data. A young UDP exchange is over once it falls silent.
    pub(crate) fn is_open(&self, now: u64) -> bool {
        const EXCHANGE: Duration = Duration::from_secs(5);
        match self.state() {
            TcpState::SYN_SENT if self.connection.protocol() == Protocol::UDP => {
                self.silence(now).is_some_and(|it| it < EXCHANGE)
            }
            state => state < TcpState::LAST_ACK,
        }
    }

    /// How long ago a hook last saw a packet of it, if one has.
    pub(crate) fn silence(&self, now: u64) -> Option<Duration> {
        self.known().map(|it| Duration::from_nanos(it.silence(now))).min()
    }

    /// When it began or was first seen, or zero.
    pub(crate) fn opened_at(&self) -> u64 {
        self.counting().map_or(0, |it| it.opened_at)
    }

    /// How long ago it began, or was first seen.
    pub(crate) fn age(&self, now: u64) -> Duration {
        Duration::from_nanos(self.counting().map_or(0, |it| now.saturating_sub(it.opened_at)))
    }

    /// Of IP packets in both directions, if its beginning was seen.
    pub(crate) fn bytes(&self) -> Option<u64> {
        self.counting().filter(|it| it.is_whole != 0).map(|_| self.known().map(|it| it.bytes).sum())
    }

    pub(crate) fn is_leased(&self, now: u64) -> bool {
        self.known()
            .any(|it| it.lease.until > now && it.lease.transmit != lb_common::Transmit::STACK)
    }
}
