//! What the agent leaves in the maps for `lbctl check`.

use bytemuck::{Pod, Zeroable};

use crate::code;

code! {
    /// What a [`StatusLine`] is about.
    StatusKind {
        /// The text names a Service that does not fit in the tables.
        LEFT_OUT = 1 "left_out",
        /// The text says why a table does not have the size that was asked for.
        SIZE = 2 "size",
        /// The text says why the agent does not observe, though it was told to.
        MODE = 3 "mode",
        /// The text says why some traffic is not counted.
        COUNTING = 4 "counting",
        /// The text names a value in a ConfigMap that cannot be read.
        IGNORED = 5 "ignored",
        /// The text is the name of a drained zone.
        DRAINED = 6 "drained",
        /// The text says why connections do not take the fast path.
        FAST_PATH = 7 "fast_path",
        /// The text is one of the addresses with NodePorts that the agent has taken over from kube-proxy.
        NODE_PORTS = 8 "node_ports",
        /// The text says why the agent cannot use its changed configuration file.
        CONFIG_FILE = 9 "config_file",
        /// The text is the algorithm that the IPVS scheduler in the agent's flags stands for.
        ALGORITHM = 10 "algorithm",
    }
}

/// Something that the agent could not do.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct StatusLine {
    /// How many statuses of its kind there are, counting those that found no room.
    pub among: u32,
    /// What it is about.
    pub kind: StatusKind,
    text: [u8; 251],
}

impl StatusLine {
    /// How many of each kind are kept.
    pub const MOST: u32 = 128;

    /// With as much of `text` as fits.
    pub fn new(kind: StatusKind, among: u32, text: &str) -> Self {
        Self { among, kind, text: crate::service::padded(text) }
    }

    /// The text.
    pub fn text(&self) -> &str {
        crate::service::unpadded(&self.text)
    }
}

/// A part of a JSON text that one agent keeps for the next, padded with spaces.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct TextPart(pub [u8; 2048]);

impl TextPart {
    /// With as many of these bytes as fit.
    pub fn new(bytes: &[u8]) -> Self {
        Self(core::array::from_fn(|at| bytes.get(at).copied().unwrap_or(b' ')))
    }
}
