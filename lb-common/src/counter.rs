//! What the datapath counts.

macro_rules! counters {
    ($($variant:ident $name:literal $help:literal,)*) => {
        /// A slot of the per-CPU counter array. The array is pinned, so new counters go at the end.
        #[repr(u32)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Counter {
            $(#[doc = $help] $variant,)*
        }

        impl Counter {
            /// Every counter, in slot order.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The name that scripts see.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }

            /// What it counts.
            pub const fn help(self) -> &'static str {
                match self {
                    $(Self::$variant => $help,)*
                }
            }
        }
    };
}

counters! {
    FlowsOpened "flows_opened" "Flows given a backend by the TC programs",
    SocketsTranslated "sockets_translated" "Sockets of the node itself given a backend",
    StackPackets "stack_packets" "Packets translated on their way into the node's stack",
    ShortcutPackets "shortcut_packets" "Packets that TC sent straight to their next hop",
    XdpPackets "xdp_packets" "Packets that XDP sent straight to their next hop",
    NoEndpoints "rejected_no_endpoints" "Refused: the Service has no endpoints",
    NoLocalEndpoints "dropped_no_local_endpoints" "Dropped: a Local policy, and only remote endpoints",
    SourceDenied "dropped_source_range" "Dropped: the source is not in loadBalancerSourceRanges, or may not reach NodePorts",
    FlowTableFull "dropped_flow_table_full" "Dropped: established flows fill the pods' table, or this pod's share of it",
    OutsideTableFull "dropped_outside_flow_table_full" "Dropped: established flows fill the table for other hosts",
    PortsExhausted "dropped_no_source_port" "Dropped: no free source port towards the backend",
    Failed "dropped_error" "Dropped: a packet could not be rewritten, or a table entry was missing",
    PortsRemapped "source_ports_remapped" "Flows given another source port because of a clash",
    UdpHealed "udp_flows_healed" "UDP flows ended because their backend or Service went",
    IcmpErrors "icmp_errors_translated" "ICMP errors translated, counted at each hook",
    Fragments "fragments_translated" "Fragments after the first translated, counted at each hook",
    Failovers "failovers" "Retransmitted SYNs that were given another backend",
    StraysReset "stray_segments_reset" "TCP segments for a frontend that were reset, as this node has no such connection or is moving it",
    NoMemory "dropped_no_memory" "Dropped: the kernel had no memory for another flow",
    FlowsEvicted "flows_evicted" "Ended or unanswered flows that made way for new ones before they expired",
    FlowsAbandoned "flows_abandoned" "Connections to a backend that has gone, replaced when their client connected again",
    Untracked "untracked_packets" "Untranslated packets that were counted without a record, as that table was full",
    Skips "backends_skipped" "New connections that were given another backend at the first try, as theirs was dark",
}

impl Counter {
    /// The length of the counter array, with room for later releases.
    pub const SLOTS: u32 = 64;

    /// The drops that no Service has asked for.
    pub const FAULTS: [Self; 5] = [
        Self::FlowTableFull,
        Self::OutsideTableFull,
        Self::PortsExhausted,
        Self::NoMemory,
        Self::Failed,
    ];
}

const _: () = assert!(Counter::ALL.len() <= Counter::SLOTS as usize);
