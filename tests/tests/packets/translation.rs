//! The stack path.

use lb_common::SettingsFlags;

use crate::prelude::*;

/// For each protocol, a packet that opens a flow and its answer.
pub(crate) const OPENINGS: [(Body, Body); 3] = [
    (Body::Tcp(SYN, 100, 0), Body::Tcp(SYN | ACK, 500, 101)),
    (Body::Udp, Body::Udp),
    (Body::Sctp(chunks::INIT), Body::Sctp(chunks::INIT_ACK)),
];

#[test]
fn a_flow_is_translated_both_ways_with_or_without_options() -> Result<()> {
    for options in [false, true] {
        let mut datapath = Datapath::new()?;
        for Cast { pod, outsider, frontend, node_port, backend, snat, .. } in FAMILIES.map(cast) {
            for (opening, answer) in OPENINGS {
                let packet = |src, dst, body| Packet { options, ..Packet::new(src, dst, body) };
                datapath.through(
                    &packet(pod, frontend, opening),
                    [pod, backend],
                    [pod, backend],
                )?;
                datapath.through(&packet(backend, pod, answer), [backend, pod], [frontend, pod])?;
                datapath.through(
                    &packet(outsider, node_port, opening),
                    [outsider, backend],
                    [snat, backend],
                )?;
                datapath.through(
                    &packet(backend, snat, answer),
                    [backend, outsider],
                    [node_port, outsider],
                )?;
            }
        }
        assert_eq!(datapath.counter(Counter::FlowsOpened)?, 12);
    }
    Ok(())
}

#[test]
fn the_sctp_checksum_is_right_at_any_length() -> Result<()> {
    let mut datapath = Datapath::new()?;
    let Cast { pod, frontend, backend, .. } = cast(Family::V4);
    for len in [0, 4, 16, 236, 1008, 3000] {
        let packet = Packet {
            payload: vec![0xa5; len],
            ..Packet::new(pod, frontend, Body::Sctp(chunks::INIT))
        };
        datapath.expect("tc_ingress", &packet, NEXT, &packet.between(pod, backend))?;
    }
    Ok(())
}

#[test]
fn a_udp_checksum_is_absent_afterwards_only_if_it_was_before() -> Result<()> {
    const CHECKSUM: std::ops::Range<usize> = 40..42;
    let mut datapath = Datapath::new()?;
    let Cast { pod, frontend, backend, .. } = cast(Family::V4);
    let mut packet = Packet { payload: vec![0, 0], ..Packet::new(pod, frontend, Body::Udp) };
    let [mut without, mut expected] = [packet.bytes()?, packet.between(pod, backend).bytes()?];
    // With its own checksum as the payload, the translated packet's checksum works out to zero.
    packet.payload = expected[CHECKSUM].to_vec();
    without[CHECKSUM].fill(0);
    expected[CHECKSUM].fill(0);
    assert_eq!(datapath.run("tc_ingress", &without)?, (NEXT, expected));
    assert_eq!(packet.between(pod, backend).bytes()?[CHECKSUM], [0xff, 0xff]);
    datapath.expect("tc_ingress", &packet, NEXT, &packet.between(pod, backend))
}

#[test]
fn a_truncated_packet_is_left_alone() -> Result<()> {
    let mut datapath = Datapath::new()?;
    for Cast { pod, frontend, .. } in FAMILIES.map(cast) {
        for (options, (opening, _)) in
            [false, true].into_iter().flat_map(|it| OPENINGS.map(|body| (it, body)))
        {
            let whole = Packet { options, ..Packet::new(pod, frontend, opening) }.bytes()?;
            // `TestRun` itself refuses less than the fixed IP header.
            for len in ETHERNET + if pod.is_ipv4() { 20 } else { 40 }..whole.len() {
                for program in ["tc_ingress", "tc_egress"] {
                    assert_eq!(
                        datapath.run(program, &whole[..len])?,
                        (NEXT, whole[..len].to_vec())
                    );
                }
            }
        }
    }
    assert_eq!(datapath.counter(Counter::FlowsOpened)?, 0);
    Ok(())
}

#[test]
fn what_is_not_ours_is_left_alone() -> Result<()> {
    let mut datapath = Datapath::new()?;
    for Cast { pod, frontend, node_port, backend, .. } in FAMILIES.map(cast) {
        let mut elsewhere = Packet::new(pod, frontend, Body::Udp);
        elsewhere.macs[0] = [2, 0, 0, 0, 0, 7];
        for packet in [
            Packet::new(pod, frontend, Body::Tcp(ACK, 1, 1)),
            Packet::new(pod, node_port, Body::Tcp(SYN | ACK, 1, 1)),
            Packet::new(pod, frontend, Body::Sctp(chunks::DATA)),
            Packet::new(pod, (frontend.ip(), 81).into(), Body::Udp),
            Packet::new(pod, (backend.ip(), node_port.port()).into(), Body::Udp),
            Packet::new(pod, lb_tests::traffic::any(pod, node_port.port()), Body::Udp),
            Packet::new(pod, frontend, Body::Icmp(if pod.is_ipv4() { 8 } else { 128 }, 0)),
            elsewhere,
        ] {
            datapath.expect("tc_ingress", &packet, NEXT, &packet)?;
        }
        let mut tagged = Packet::new(pod, frontend, Body::Udp).bytes()?;
        tagged.splice(12..12, [0x81, 0, 0, 5]);
        assert_eq!(datapath.run("tc_ingress", &tagged)?, (NEXT, tagged));
    }
    let posing = Packet::new(
        "[::ffff:10.244.1.2]:1".parse()?,
        "[::ffff:203.0.113.1]:80".parse()?,
        Body::Udp,
    );
    datapath.expect("tc_ingress", &posing, NEXT, &posing)
}

#[test]
fn a_service_without_endpoints_answers_and_a_local_one_does_not() -> Result<()> {
    let mut datapath = Datapath::new()?;
    for Cast { pod, empty, local, .. } in FAMILIES.map(cast) {
        let syn = Packet::new(pod, empty, Body::Tcp(SYN, 100, 0));
        let back = Packet { macs: [syn.macs[1], syn.macs[0]], ..syn.between(empty, pod) };
        datapath.expect(
            "tc_ingress",
            &syn,
            REDIRECT,
            &Packet { body: Body::Tcp(RST | ACK, 0, 101), ..back.clone() },
        )?;

        for len in [0, 1000] {
            let datagram = Packet { payload: vec![7; len], ..Packet::new(pod, empty, Body::Udp) };
            let (body, quoted) =
                if pod.is_ipv4() { (Body::Icmp(3, 3), 28) } else { (Body::Icmp(1, 4), 48) };
            let payload = datagram.bytes()?[ETHERNET..][..quoted].to_vec();
            datapath.expect(
                "tc_ingress",
                &datagram,
                REDIRECT,
                &Packet { body, payload, ..back.clone() },
            )?;
        }
        datapath.expect("tc_ingress", &syn.between(pod, local), DROP, &syn.between(pod, local))?;
    }
    assert_eq!(
        (datapath.counter(Counter::NoEndpoints)?, datapath.counter(Counter::NoLocalEndpoints)?),
        (6, 2)
    );
    Ok(())
}

#[test]
fn a_segment_without_a_flow_is_reset_once_no_other_proxy_can_own_it() -> Result<()> {
    let mut datapath = Datapath::new()?;
    datapath.change_settings(|it| it.flags.insert(SettingsFlags::SOLE_PROXY))?;
    for Cast { outsider, frontend, node_port, .. } in FAMILIES.map(cast) {
        let stray = Packet::new(outsider, frontend, Body::Tcp(ACK, 100, 500));
        let reset = Packet {
            body: Body::Tcp(RST, 500, 0),
            macs: [stray.macs[1], stray.macs[0]],
            ..stray.between(frontend, outsider)
        };
        datapath.expect("tc_ingress", &stray, REDIRECT, &reset)?;
        // The kernel answers for its own addresses, and nobody answers a reset.
        let other = Packet { body: Body::Tcp(RST | ACK, 100, 500), ..stray.clone() };
        for packet in [stray.between(outsider, node_port), other] {
            datapath.expect("tc_ingress", &packet, NEXT, &packet)?;
        }
    }
    assert_eq!(datapath.counter(Counter::StraysReset)?, 2);
    Ok(())
}

#[test]
fn the_nodes_own_packet_makes_way_for_a_translated_source() -> Result<()> {
    let mut datapath = Datapath::new()?;
    let Cast { outsider, node_port, backend, snat, .. } = cast(Family::V4);
    datapath.through(
        &Packet::new(outsider, node_port, Body::Udp),
        [outsider, backend],
        [snat, backend],
    )?;
    datapath.change_settings(|it| it.snat_count = 2)?;
    let (own, moved) = (Packet::new(snat, backend, Body::Udp), (snat.ip(), snat.port() + 1).into());
    datapath.expect("tc_egress", &own, NEXT, &own.between(moved, backend))?;
    datapath.expect(
        "tc_ingress",
        &own.between(backend, moved),
        NEXT,
        &own.between(backend, snat),
    )?;
    datapath.expect(
        "tc_ingress",
        &own.between(backend, snat),
        NEXT,
        &own.between(backend, outsider),
    )
}

/// Splits a plain packet into two fragments.
fn fragments(packet: &Packet) -> Result<[Vec<u8>; 2]> {
    const SPLIT: usize = 64;
    let whole = packet.bytes()?;
    let (head, data) = whole.split_at(ETHERNET + if packet.src.is_ipv4() { 20 } else { 40 });
    let fragment = |offset: usize, part: &[u8]| -> Result<Vec<u8>> {
        let (more, len) = (offset == 0, u16::try_from(part.len())?);
        let header = if packet.src.is_ipv4() {
            let (mut header, _) = etherparse::Ipv4Header::from_slice(&head[ETHERNET..])?;
            header.fragment_offset = u16::try_from(offset / 8)?.try_into()?;
            (header.more_fragments, header.identification, header.total_len) = (more, 77, 20 + len);
            header.header_checksum = header.calc_header_checksum();
            header.to_bytes().to_vec()
        } else {
            let (mut header, _) = etherparse::Ipv6Header::from_slice(&head[ETHERNET..])?;
            let extension = etherparse::Ipv6FragmentHeader::new(
                header.next_header,
                u16::try_from(offset / 8)?.try_into()?,
                more,
                77,
            );
            (header.next_header, header.payload_length) =
                (etherparse::IpNumber::IPV6_FRAGMENTATION_HEADER, 8 + len);
            [&header.to_bytes()[..], &extension.to_bytes()].concat()
        };
        Ok([&head[..ETHERNET], &header, part].concat())
    };
    Ok([fragment(0, &data[..SPLIT])?, fragment(SPLIT, &data[SPLIT..])?])
}

#[test]
fn later_fragments_follow_their_first() -> Result<()> {
    let (mut datapath, mut each_way) = (Datapath::new()?, 0);
    for Cast { outsider, node_port, backend, snat, .. } in FAMILIES.map(cast) {
        let datagram =
            Packet { payload: vec![3; 100], ..Packet::new(outsider, node_port, Body::Udp) };
        let other_port = [outsider, (node_port.ip(), 9).into()];
        for (program, before, after) in [
            ("tc_ingress", [outsider, node_port], [outsider, backend]),
            ("tc_egress", [outsider, backend], [snat, backend]),
            ("tc_ingress", [backend, snat], [backend, outsider]),
            ("tc_egress", [backend, outsider], [node_port, outsider]),
            // The same addresses and identification as the first, but not a Service's.
            ("tc_ingress", other_port, other_port),
        ] {
            let [before, after] =
                [before, after].map(|[src, dst]| fragments(&datagram.between(src, dst)));
            for (fragment, expected) in before?.iter().zip(after?) {
                assert_eq!(datapath.run(program, fragment)?, (NEXT, expected), "{program}");
            }
        }
        each_way +=
            fragments(&datagram)?.iter().map(|it| (it.len() - ETHERNET) as u64).sum::<u64>();
    }
    let counters = datapath.counters()?;
    assert_eq!([counters.request_bytes, counters.reply_bytes], [each_way; 2]);
    Ok(())
}
