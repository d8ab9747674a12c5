//! ICMP errors.

use crate::prelude::*;

/// An error from `sender` that quotes `about`, whole or only as far as it must.
fn error(kind: (u8, u8), sender: SocketAddr, about: &Packet, whole: bool) -> Result<Packet> {
    let mut payload = about.bytes()?.split_off(ETHERNET);
    let headers = match (about.src.is_ipv4(), about.options) {
        (true, options) => 20 + 8 * usize::from(options),
        (false, options) => 40 + 24 * usize::from(options),
    };
    payload.truncate(if whole { usize::MAX } else { headers + 8 });
    Ok(Packet { payload, ..Packet::new(sender, about.src, Body::Icmp(kind.0, kind.1)) })
}

#[test]
fn an_error_and_its_quote_are_translated_in_both_directions() -> Result<()> {
    let mut datapath = Datapath::new()?;
    for family in FAMILIES {
        let Cast { outsider, node_port, backend, snat, .. } = cast(family);
        let router = lb_tests::network::lan_ips(0, 1).at(family, 0);
        let too_big = family.pick((3, 4), (2, 0));
        for body in [Body::Tcp(SYN, 1, 0), Body::Udp] {
            datapath.through(
                &Packet::new(outsider, node_port, body),
                [outsider, backend],
                [snat, backend],
            )?;
            for (whole, options) in [(true, false), (false, false), (true, true), (false, true)] {
                let error = |sender, src, dst| {
                    error(
                        too_big,
                        sender,
                        &Packet { options, ..Packet::new(src, dst, body) },
                        whole,
                    )
                };
                let about_request = [
                    error(router, snat, backend)?,
                    error(router, outsider, backend)?,
                    error(node_port, outsider, node_port)?,
                ];
                let about_reply = [
                    error(router, node_port, outsider)?,
                    error(router, backend, outsider)?,
                    error(snat, backend, snat)?,
                ];
                for [arrives, in_stack, leaves] in [about_request, about_reply] {
                    datapath.expect("tc_ingress", &arrives, NEXT, &in_stack)?;
                    datapath.expect("tc_egress", &in_stack, NEXT, &leaves)?;
                }
            }
        }
    }
    Ok(())
}

#[test]
fn a_redirect_and_an_error_for_someone_else_are_left_alone() -> Result<()> {
    let mut datapath = Datapath::new()?;
    for family in FAMILIES {
        let Cast { pod, outsider, frontend, backend, snat, .. } = cast(family);
        datapath.through(&Packet::new(pod, frontend, Body::Udp), [pod, backend], [pod, backend])?;
        let about = Packet::new(pod, backend, Body::Udp);
        let redirect = error(family.pick((5, 1), (137, 0)), snat, &about, true)?;
        let misdirected =
            error(family.pick((3, 3), (1, 4)), backend, &about, true)?.between(backend, outsider);
        datapath.expect("tc_egress", &redirect, NEXT, &redirect)?;
        datapath.expect("tc_egress", &misdirected, NEXT, &misdirected)?;
    }
    Ok(())
}
