//! Mangled packets, beside live flows. `ZONELB_SEED` and `ZONELB_FUZZ_ROUNDS` make for other runs.

use lb_common::DeviceFlags;
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};

use crate::{prelude::*, translation::OPENINGS};

fn setting(name: &str, usual: u64) -> Result<u64> {
    Ok(std::env::var(name).map_or(Ok(usual), |text| text.parse())?)
}

/// Whether a frame holds an address and a port of one of these, anywhere. That is far more than
/// could be a frontend's or a flow's, so it needs no parser that could share a fault with ours.
fn mentions(frame: &[u8], parties: &[SocketAddr]) -> bool {
    let holds = |bytes: &[u8]| frame.windows(bytes.len()).any(|window| window == bytes);
    parties.iter().any(|party| {
        holds(&party.port().to_be_bytes())
            && match party.ip() {
                std::net::IpAddr::V4(ip) => holds(&ip.octets()),
                std::net::IpAddr::V6(ip) => holds(&ip.octets()),
            }
    })
}

#[test]
fn no_packet_that_is_not_ours_changes_by_a_byte() -> Result<()> {
    let seed = setting("ZONELB_SEED", 1)?;
    let (mut rng, mut datapath) = (StdRng::seed_from_u64(seed), Datapath::new()?);
    datapath.set_device(DeviceFlags::SHORTCUT | DeviceFlags::XDP)?;
    let (mut ours, mut samples) = (Vec::new(), Vec::new());
    for Cast { pod, outsider, frontend, node_port, backend, empty, local, snat } in
        FAMILIES.map(cast)
    {
        ours.extend([frontend, node_port, backend, empty, local]);
        let stranger = (backend.ip(), 8081).into();
        let pairs = [
            (pod, frontend),
            (outsider, node_port),
            (backend, snat),
            (backend, pod),
            (pod, empty),
            (pod, stranger),
            (outsider, snat),
        ];
        for ((src, dst), (body, _)) in
            pairs.into_iter().flat_map(|pair| OPENINGS.map(|bodies| (pair, bodies)))
        {
            let packet = Packet::new(src, dst, body);
            let (_, in_stack) = datapath.run("tc_ingress", &packet.bytes()?)?;
            datapath.run("tc_egress", &in_stack)?;
            let payload = packet.bytes()?.split_off(ETHERNET);
            let error = Packet { payload, ..Packet::new(dst, src, Body::Icmp(3, 0)) };
            samples.extend([
                in_stack,
                Packet { options: true, ..packet.clone() }.bytes()?,
                packet.bytes()?,
                error.bytes()?,
            ]);
        }
    }

    let (mut strangers, mut changed) = (0, 0);
    for _ in 0..setting("ZONELB_FUZZ_ROUNDS", 30_000)? {
        let mut frame = samples.choose(&mut rng).unwrap().clone();
        for _ in 0..rng.random_range(1..4) {
            let at = rng.random_range(ETHERNET..frame.len());
            frame[at] =
                if rng.random() { rng.random() } else { frame[at] ^ 1 << rng.random_range(0..8) };
        }
        if rng.random_bool(0.2) {
            frame.resize(rng.random_range(ETHERNET + 40..200), rng.random());
        }
        let program = *["tc_ingress", "tc_egress", "xdp_ingress"].choose(&mut rng).unwrap();
        // A later fragment is ours by its first, so each packet starts with none remembered.
        datapath
            .maps
            .fragments
            .entries()?
            .iter()
            .try_for_each(|(key, _)| datapath.maps.fragments.delete(key))?;
        let (verdict, out) = datapath.run(program, &frame)?;
        let untouched =
            out == frame && verdict == if program == "xdp_ingress" { XDP_PASS } else { NEXT };
        if mentions(&frame, &ours) {
            changed += usize::from(!untouched);
        } else {
            assert!(untouched, "seed {seed}: {program} gave {verdict} for {frame:02x?}");
            strangers += 1;
        }
    }
    assert!(
        strangers > 100 && changed > 100,
        "only {strangers} strangers and {changed} translations"
    );
    Ok(())
}
