//! The fast path, in TC and in XDP.

use lb_common::{DeviceFlags, Tally};

use crate::prelude::*;

const FAST: DeviceFlags = DeviceFlags::SHORTCUT.union(DeviceFlags::XDP);
const NEXT_HOP: [[u8; 6]; 2] = [[2, 0, 0, 0, 0, 1], [2, 0, 0, 0, 0, 2]];

/// A packet as a router sends it on, between these addresses.
fn routed(packet: &Packet, [src, dst]: [SocketAddr; 2]) -> Packet {
    Packet { ttl: packet.ttl - 1, macs: NEXT_HOP, ..packet.between(src, dst) }
}

struct NodePortFlow {
    datapath: Datapath,
    cast: Cast,
}

impl NodePortFlow {
    fn new(family: Family, device: DeviceFlags) -> Result<Self> {
        let flow = Self { datapath: Datapath::new()?, cast: cast(family) };
        flow.datapath.set_device(device)?;
        Ok(flow)
    }

    fn request(&self, body: Body) -> Packet {
        Packet::new(self.cast.outsider, self.cast.node_port, body)
    }

    fn reply(&self, body: Body) -> Packet {
        Packet::new(self.cast.backend, self.cast.snat, body)
    }

    /// A packet's addresses in the stack, and as it leaves.
    fn stages(&self, packet: &Packet) -> [[SocketAddr; 2]; 2] {
        let Cast { outsider, node_port, backend, snat, .. } = self.cast;
        if packet.src == outsider {
            [[outsider, backend], [snat, backend]]
        } else {
            [[backend, outsider], [node_port, outsider]]
        }
    }

    /// Expects XDP to pass the packet up, and TC to hand it to the stack.
    #[track_caller]
    fn goes_up(&mut self, packet: &Packet) -> Result<()> {
        let [[src, dst], _] = self.stages(packet);
        self.datapath.expect("xdp_ingress", packet, XDP_PASS, packet)?;
        self.datapath.expect("tc_ingress", packet, NEXT, &packet.between(src, dst))
    }

    /// [`Self::goes_up`], and the stack routes it.
    #[track_caller]
    fn takes_the_stack(&mut self, packet: &Packet) -> Result<()> {
        let [in_stack, leaves] = self.stages(packet);
        self.goes_up(packet)?;
        self.datapath.expect("tc_egress", &routed(packet, in_stack), NEXT, &routed(packet, leaves))
    }

    #[track_caller]
    fn takes_the_fast_path(&mut self, packet: &Packet) -> Result<()> {
        // However slowly the test runs, a lease that was granted has not lapsed.
        self.datapath.age(|flow| {
            for leg in
                [&mut flow.request, &mut flow.reply].into_iter().filter(|leg| leg.lease_until != 0)
            {
                leg.lease_until = u64::MAX;
            }
        })?;
        let leaves = routed(packet, self.stages(packet)[1]);
        self.datapath.expect("xdp_ingress", packet, XDP_TX, &leaves)?;
        self.datapath.expect("tc_ingress", packet, REDIRECT, &leaves)
    }
}

#[test]
fn tcp_takes_the_fast_path_from_its_handshake_to_its_first_fin() -> Result<()> {
    for family in FAMILIES {
        let mut flow = NodePortFlow::new(family, FAST)?;
        let (data, answer) =
            (flow.request(Body::Tcp(ACK, 101, 501)), flow.reply(Body::Tcp(ACK, 501, 109)));
        for packet in [
            &flow.request(Body::Tcp(SYN, 100, 0)),
            &flow.reply(Body::Tcp(SYN | ACK, 500, 101)),
            &data,
        ] {
            flow.takes_the_stack(packet)?;
        }
        flow.takes_the_fast_path(&data)?;
        flow.takes_the_fast_path(&answer)?;
        for packet in [&flow.reply(Body::Tcp(FIN | ACK, 509, 109)), &data, &data, &answer] {
            flow.takes_the_stack(packet)?;
        }
    }
    Ok(())
}

#[test]
fn unusual_packets_take_the_stack_path() -> Result<()> {
    for family in FAMILIES {
        let mut flow = NodePortFlow::new(family, FAST)?;
        let usual = flow.request(Body::Udp);
        flow.takes_the_stack(&usual)?;
        flow.takes_the_fast_path(&usual)?;
        flow.goes_up(&Packet { ttl: 1, ..usual.clone() })?;
        flow.goes_up(&Packet { options: true, payload: Vec::new(), ..usual.clone() })?;
        // No size is replayed that the stack has not let through.
        let bigger = Packet { payload: vec![1; 1000], ..usual };
        flow.goes_up(&bigger)?;
        flow.takes_the_stack(&bigger)?;
        flow.takes_the_fast_path(&bigger)?;
    }
    Ok(())
}

#[test]
fn a_lapsed_lease_returns_only_with_a_packet_that_the_stack_lets_through() -> Result<()> {
    let mut flow = NodePortFlow::new(Family::V4, FAST)?;
    let packet = flow.request(Body::Udp);
    flow.takes_the_stack(&packet)?;
    flow.datapath.age(|flow| flow.request.lease_until = 1)?;
    flow.goes_up(&packet)?;
    flow.goes_up(&packet)?;
    flow.takes_the_stack(&packet)?;
    flow.takes_the_fast_path(&packet)
}

#[test]
fn a_bridge_port_is_learnt_only_once_the_backend_has_answered_from_it() -> Result<()> {
    let mut flow = NodePortFlow::new(Family::V4, FAST | DeviceFlags::BRIDGE_PORT)?;
    let (request, reply) = (flow.request(Body::Udp), flow.reply(Body::Udp));
    for packet in [&request, &request, &reply, &request] {
        flow.takes_the_stack(packet)?;
    }
    flow.takes_the_fast_path(&request)
}

#[test]
fn a_device_with_someone_elses_program_gets_no_fast_path() -> Result<()> {
    let mut flow = NodePortFlow::new(Family::V6, DeviceFlags::XDP)?;
    let packet = flow.request(Body::Udp);
    (0..3).try_for_each(|_| flow.takes_the_stack(&packet))
}

#[test]
fn xdp_passes_up_a_checksum_that_is_left_for_a_nic_to_finish() -> Result<()> {
    let mut flow = NodePortFlow::new(Family::V4, FAST)?;
    let packet = flow.request(Body::Udp);
    flow.takes_the_stack(&packet)?;
    flow.takes_the_fast_path(&packet)?;
    let mut bytes = packet.bytes()?;
    let pseudo = etherparse::checksum::Sum16BitWords::new()
        .add_slice(&bytes[26..34])
        .add_2bytes([0, 17])
        .add_slice(&bytes[38..40]);
    bytes[40..42].copy_from_slice(&(!pseudo.ones_complement()).to_ne_bytes());
    assert_eq!(flow.datapath.run("xdp_ingress", &bytes)?, (XDP_PASS, bytes));
    Ok(())
}

#[test]
fn every_path_counts_each_packet_once() -> Result<()> {
    for family in FAMILIES {
        let mut flow = NodePortFlow::new(family, FAST)?;
        let request = flow.request(Body::Udp);
        let reply = Packet { payload: vec![1; 300], ..flow.reply(Body::Udp) };
        for packet in [&request, &reply] {
            flow.takes_the_stack(packet)?;
            flow.takes_the_fast_path(packet)?;
        }
        // Once by the stack, once by XDP and once by TC.
        let thrice = |payload: u64| 3 * (family.pick(28, 48) + payload);
        let expected = Tally { request_bytes: thrice(8), reply_bytes: thrice(300), connections: 1 };
        assert_eq!(flow.datapath.counters()?, expected);
    }
    Ok(())
}

#[test]
fn no_packet_overtakes_one_that_is_still_on_the_slower_path() -> Result<()> {
    let mut flow = NodePortFlow::new(Family::V4, FAST)?;
    let usual = flow.request(Body::Udp);
    flow.takes_the_stack(&usual)?;
    flow.takes_the_fast_path(&usual)?;
    let bigger = Packet { payload: vec![1; 1000], ..usual.clone() };
    flow.datapath.expect("xdp_ingress", &bigger, XDP_PASS, &bigger)?;
    flow.datapath.expect("xdp_ingress", &usual, XDP_PASS, &usual)?;
    let [[src, dst], _] = flow.stages(&usual);
    for packet in [&bigger, &usual] {
        flow.datapath.expect("tc_ingress", packet, NEXT, &packet.between(src, dst))?;
    }
    flow.takes_the_stack(&usual)?;
    flow.takes_the_fast_path(&usual)
}
