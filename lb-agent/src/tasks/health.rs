//! What the probes and the health check node ports answer from.

use std::{
    collections::BTreeMap,
    net::IpAddr,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use lb_core::{checks::Check, model::ObjectName};

use super::mode::Mode;
use crate::kernel::datapath::pin_guard::PinState;

/// How long a change may wait before the agent counts as broken, as in kube-proxy.
const PATIENCE: Duration = Duration::from_mins(1);

#[derive(Debug, Default)]
pub(crate) struct Health {
    pub mode: Mode,
    /// The hooks are attached and the tables are complete.
    pub ready: bool,
    /// This agent has synced, as opposed to an earlier one.
    pub has_synced: bool,
    pub eligible: bool,
    /// Since when a change has been waiting to be written.
    pub waiting_since: Option<Instant>,
    pub pins: PinState,
    pub last_sync: Timestamp,
    pub checks: BTreeMap<ObjectName, Check>,
    pub node_port_addresses: Vec<IpAddr>,
}

impl Health {
    pub(crate) fn is_live(&self) -> bool {
        self.pins != PinState::Lost
            && self.waiting_since.is_none_or(|since| since.elapsed() < PATIENCE)
    }

    pub(crate) fn is_healthy(&self) -> bool {
        self.ready && self.is_live()
    }
}
