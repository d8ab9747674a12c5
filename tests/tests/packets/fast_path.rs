//! What TC and XDP do with the packets of a connection that has a lease.

use etherparse::checksum::Sum16BitWords;
use lb_common::{Locality, Role, TrafficCounters, Transmit};
use lb_tests::raw;

use crate::prelude::*;

const BODIES: [Body; 2] = [Body::Tcp(ACK, 101, 501), Body::Udp];

/// A request to a frontend as it arrives, and as it leaves masqueraded.
fn request(family: Family, body: Body) -> [Packet; 2] {
    let Cast { client, frontend, backend, node } = cast(family);
    let arrives = Packet::new(client, frontend, body);
    [arrives.clone(), routed(&arrives, node, backend)]
}

/// [`request`], in each family and protocol.
pub(crate) fn requests() -> impl Iterator<Item = [Packet; 2]> {
    FAMILIES.into_iter().flat_map(|family| BODIES.map(|body| request(family, body)))
}

/// The entry of the packets that answer an entry's.
fn answers(entry: &Entry) -> Entry {
    let (key, translated) = (entry.translated.reversed(), entry.key.reversed());
    Entry { key, translated, role: Role::BACKEND, ..*entry }
}

fn forwards(datapath: &mut Datapath, arrives: &[u8], leaves: &[u8]) -> Result<()> {
    datapath.expect("xdp_ingress", arrives, XDP_TX, leaves)?;
    datapath.expect("tc_ingress", arrives, REDIRECT, leaves).map(drop)
}

/// Each hook gets the entry afresh, as a packet that goes up holds back those behind it.
fn leaves_to_the_stack(datapath: &mut Datapath, entry: &Entry, frame: &[u8]) -> Result<()> {
    ["xdp_ingress", "tc_ingress"].into_iter().try_for_each(|program| {
        datapath.put(entry)?;
        datapath.passes(program, frame).map(drop)
    })
}

/// Where a plain packet's transport header begins.
fn transport(packet: &Packet) -> usize {
    ETHERNET + if packet.src.is_ipv4() { 20 } else { 40 }
}

/// The same packet, with so many bytes from its IP header on.
fn sized(packet: &Packet, size: usize) -> Result<Packet> {
    let headers = raw::whole(packet)?.len() - packet.payload.len();
    Ok(Packet { payload: vec![0xa5; size - headers], ..packet.clone() })
}

#[test]
fn every_translation_keeps_the_checksums_right_whether_it_is_routed_or_bridged() -> Result<()> {
    let mut datapath = Datapath::new()?;
    for Cast { client, frontend, backend, node } in FAMILIES.map(cast) {
        for (src, dst) in [
            (client, backend),
            (node, frontend),
            (node, backend),
            (client, (backend.ip(), frontend.port()).into()),
            (client, (frontend.ip(), backend.port()).into()),
            (client, frontend),
        ] {
            for (body, ttl_cost) in BODIES.into_iter().flat_map(|body| [(body, 0), (body, 1)]) {
                for (len, ttl) in [(0, 2), (7, 64), (1000, 255)] {
                    let payload = vec![0xa5; len];
                    let arrives = Packet { payload, ttl, ..Packet::new(client, frontend, body) };
                    let leaves = Packet { ttl: ttl - ttl_cost, ..routed(&arrives, src, dst) };
                    datapath.put(&leased(&arrives, &leaves))?;
                    forwards(&mut datapath, &arrives.bytes()?, &leaves.bytes()?)?;
                }
            }
        }
    }
    Ok(())
}

#[test]
fn a_packet_leaves_by_its_leases_device_and_with_its_mark() -> Result<()> {
    let mut datapath = Datapath::new()?;
    for [arrives, leaves] in requests() {
        let mut entry = leased(&arrives, &leaves);
        let (arrives, leaves) = (arrives.bytes()?, leaves.bytes()?);
        (entry.lease.device, entry.lease.mark) = (DEVICE + 1, 0x4000);
        datapath.put(&entry)?;
        datapath.expect("xdp_ingress", &arrives, XDP_REDIRECT, &leaves)?;
        // XDP can transmit only on a wire, and a pod would not get the node's mark from its veth.
        for (transmit, mark) in
            [(Transmit::DEVICE, 0x4000), (Transmit::PEER_QUEUE, 0x4000), (Transmit::PEER, 0)]
        {
            entry.lease.transmit = transmit;
            datapath.put(&entry)?;
            datapath.passes("xdp_ingress", &arrives)?;
            assert_eq!(datapath.expect("tc_ingress", &arrives, REDIRECT, &leaves)?.mark, mark);
        }
    }
    Ok(())
}

#[test]
fn a_packet_without_a_link_header_gets_one_if_its_way_out_needs_it() -> Result<()> {
    let mut datapath = Datapath::new()?;
    // A test run takes bytes 12 and 13 for the EtherType, so these sources have it there.
    for (family, client) in FAMILIES.into_iter().zip(["8.0.0.1:50000", "[fd00:0:86dd::1]:50000"]) {
        for body in BODIES {
            let [mut arrives, leaves] = request(family, body);
            arrives.src = client.parse()?;
            let bare = raw::whole(&leaves)?;
            for (transmit, out) in [
                (Transmit::DEVICE, leaves.bytes()?),
                (Transmit::ROUTED, [&[0; ETHERNET][..], &bare].concat()),
                (Transmit::BARE, bare),
            ] {
                let mut entry = leased(&arrives, &leaves);
                entry.lease.transmit = transmit;
                datapath.put(&entry)?;
                datapath.expect("tc_ingress_ip", &raw::whole(&arrives)?, REDIRECT, &out)?;
                entry.lease.until = 1;
                datapath.put(&entry)?;
                datapath.passes("tc_ingress_ip", &raw::whole(&arrives)?)?;
            }
        }
    }
    Ok(())
}

#[test]
fn a_udp_checksum_is_absent_afterwards_only_if_it_was_before() -> Result<()> {
    let mut datapath = Datapath::new()?;
    for family in FAMILIES {
        let mut packets = request(family, Body::Udp).map(|it| Packet { payload: vec![0, 0], ..it });
        datapath.put(&leased(&packets[0], &packets[1]))?;
        let checksum = transport(&packets[0]) + 6..transport(&packets[0]) + 8;
        let [mut arrives, mut leaves] = [packets[0].bytes()?, packets[1].bytes()?];
        // With its own checksum as the payload, the translated packet's checksum works out to zero.
        packets = packets.map(|it| Packet { payload: leaves[checksum.clone()].to_vec(), ..it });
        assert_eq!(packets[1].bytes()?[checksum.clone()], [0xff, 0xff]);
        forwards(&mut datapath, &packets[0].bytes()?, &packets[1].bytes()?)?;

        arrives[checksum.clone()].fill(0);
        leaves[checksum].fill(0);
        forwards(&mut datapath, &arrives, &leaves)?;
    }
    Ok(())
}

#[test]
fn xdp_passes_up_a_checksum_that_is_left_for_a_nic_to_finish() -> Result<()> {
    let mut datapath = Datapath::new()?;
    for [arrives, leaves] in requests() {
        datapath.put(&leased(&arrives, &leaves))?;
        let (mut bytes, start) = (arrives.bytes()?, transport(&arrives));
        let addresses = &bytes[start - if arrives.src.is_ipv4() { 8 } else { 32 }..start];
        let pseudo = Sum16BitWords::new()
            .add_slice(addresses)
            .add_2bytes([0, tuple(&arrives).protocol.0])
            .add_2bytes(u16::try_from(bytes.len() - start)?.to_be_bytes());
        let at = start + if arrives.body == Body::Udp { 6 } else { 16 };
        bytes[at..at + 2].copy_from_slice(&(!pseudo.ones_complement()).to_ne_bytes());
        datapath.passes("xdp_ingress", &bytes)?;
    }
    Ok(())
}

#[test]
fn a_lease_holds_only_for_its_term_its_device_and_its_epoch() -> Result<()> {
    let mut datapath = Datapath::new()?;
    for [arrives, leaves] in requests() {
        let epoch = datapath.maps.epoch.get(&0)?.context("no epoch")?;
        let (entry, frame) = (Entry { epoch, ..leased(&arrives, &leaves) }, arrives.bytes()?);
        datapath.put(&entry)?;
        forwards(&mut datapath, &frame, &leaves.bytes()?)?;

        let mut lapsed = entry;
        lapsed.lease.until = lb_agent::datapath::now()?;
        leaves_to_the_stack(&mut datapath, &lapsed, &frame).context("lapsed")?;
        let elsewhere = Entry { arrives_on: DEVICE + 1, ..entry };
        leaves_to_the_stack(&mut datapath, &elsewhere, &frame).context("from another device")?;
        datapath.maps.revoke_leases()?;
        leaves_to_the_stack(&mut datapath, &entry, &frame).context("revoked")?;
    }
    Ok(())
}

#[test]
fn what_the_stack_may_treat_otherwise_is_left_to_it() -> Result<()> {
    let mut datapath = Datapath::new()?;
    for [usual, leaves] in requests() {
        let (entry, mtu) = (leased(&usual, &leaves), usize::from(MTU));
        datapath.put(&entry)?;
        forwards(&mut datapath, &sized(&usual, mtu)?.bytes()?, &sized(&leaves, mtu)?.bytes()?)?;

        let whole = usual.bytes()?;
        let mut frames = vec![
            sized(&usual, mtu + 1)?.bytes()?,
            Packet { ttl: 1, ..usual.clone() }.bytes()?,
            Packet { options: true, ..usual.clone() }.bytes()?,
        ];
        for fragment in raw::fragments(&sized(&usual, mtu)?, 77)? {
            frames.push([&whole[..ETHERNET], &fragment].concat());
        }
        // A test run itself refuses less than the fixed IP header.
        frames.extend((transport(&usual)..whole.len()).map(|len| whole[..len].to_vec()));
        if let Body::Tcp(_, seq, ack) = usual.body {
            let far = Body::Tcp(ACK, seq + (1 << 30), ack);
            let others =
                [SYN, SYN | ACK, FIN | ACK, RST, RST | ACK].map(|it| Body::Tcp(it, seq, ack));
            for body in others.into_iter().chain([far]) {
                frames.push(Packet { body, ..usual.clone() }.bytes()?);
            }
        }
        frames.iter().try_for_each(|frame| leaves_to_the_stack(&mut datapath, &entry, frame))?;
    }
    Ok(())
}

#[test]
fn a_fin_ends_the_leases_of_both_directions() -> Result<()> {
    let mut datapath = Datapath::new()?;
    for family in FAMILIES {
        let [arrives, leaves] = request(family, Body::Tcp(ACK, 101, 101));
        let entry = leased(&arrives, &leaves);
        datapath.put(&entry)?;
        datapath.put(&answers(&entry))?;
        let reply = arrives.between(leaves.dst, leaves.src);
        forwards(
            &mut datapath,
            &reply.bytes()?,
            &routed(&reply, arrives.dst, arrives.src).bytes()?,
        )?;

        let [fin_arrives, fin_leaves] = request(family, Body::Tcp(FIN | ACK, 101, 109));
        datapath.passes("tc_ingress", &fin_arrives.bytes()?)?;
        datapath.passes("tc_egress", &fin_leaves.bytes()?)?;
        datapath.passes("tc_ingress", &arrives.bytes()?)?;
        datapath.passes("tc_ingress", &reply.bytes()?)?;
    }
    Ok(())
}

#[test]
fn no_packet_overtakes_one_that_is_still_on_a_slower_path() -> Result<()> {
    let mut datapath = Datapath::new()?;
    for [arrives, leaves] in requests() {
        let entry = leased(&arrives, &leaves);
        datapath.put(&entry)?;
        datapath.put(&answers(&entry))?;
        let unusual = Packet { ttl: 1, ..arrives.clone() }.bytes()?;
        let (usual, leaves) = (arrives.bytes()?, leaves.bytes()?);

        datapath.passes("xdp_ingress", &unusual)?;
        datapath.passes("xdp_ingress", &usual).context("TC has not seen the first")?;
        datapath.passes("tc_ingress", &unusual)?;
        datapath.passes("tc_ingress", &usual).context("the stack has the first")?;
        datapath.passes("xdp_ingress", &usual).context("the stack has both")?;
        datapath.passes("tc_ingress", &usual)?;
        datapath.passes("tc_egress", &leaves)?;
        forwards(&mut datapath, &usual, &leaves)?;
    }
    Ok(())
}

#[test]
fn every_path_counts_each_packet_once() -> Result<()> {
    let mut datapath = Datapath::new()?;
    let service = datapath.serve(json!({}), &["a2"])?;
    let mut expected = TrafficCounters::default();
    for family in FAMILIES {
        let arrives = sized(&datapath.opening(service.cluster_ip(family), Body::Udp), 100)?;
        let leaves = routed(&arrives, arrives.src, service.backends(family)[0]);
        datapath.tag(&arrives)?;
        let mut entry = datapath.entry(&arrives)?;
        entry.in_stack.leave(None);
        (entry.lease, entry.review_at) = (leased(&arrives, &leaves).lease, u64::MAX);
        datapath.put(&entry)?;
        datapath.put(&answers(&entry))?;
        forwards(&mut datapath, &arrives.bytes()?, &leaves.bytes()?)?;

        let reply = sized(&arrives.between(leaves.dst, leaves.src), 1000)?;
        let reply_leaves = routed(&reply, arrives.dst, arrives.src).bytes()?;
        forwards(&mut datapath, &reply.bytes()?, &reply_leaves)?;
        datapath.passes("tc_ingress", &Packet { ttl: 1, ..reply }.bytes()?)?;
        datapath.passes("tc_egress", &reply_leaves)?;

        // Once by the stack, once by XDP and once by TC.
        expected.request_bytes += 3 * 100;
        expected.reply_bytes += 3 * 1000;
        expected.connections += 1;
        let mut counted = TrafficCounters::default();
        for (key, counters) in datapath.maps.usage()?.read()? {
            assert_eq!((key.service(), key.locality), (Some(entry.service), Locality::SAME_ZONE));
            counted += counters;
        }
        assert_eq!(counted, expected);
    }
    for counter in [Counter::StackPackets, Counter::FastPathPackets, Counter::XdpPackets] {
        assert_eq!(datapath.counter(counter)?, 4, "{counter:?}");
    }
    Ok(())
}
