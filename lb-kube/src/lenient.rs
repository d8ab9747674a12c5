//! Addresses as Kubernetes reads them: leading zeros are decimal, and mapped IPv6 is IPv4.

use std::net::{IpAddr, Ipv4Addr};

use ipnet::IpNet;

pub(crate) fn ip(text: &str) -> Option<IpAddr> {
    if let Ok(ip) = text.parse::<IpAddr>() {
        return Some(ip.to_canonical());
    }
    let tail = text.rfind(':').map_or(0, |colon| colon + 1);
    let (head, dotted) = text.split_at(tail);
    let octets: Option<Vec<u8>> = dotted.split('.').map(decimal).collect();
    let v4 = Ipv4Addr::from(<[u8; 4]>::try_from(octets?).ok()?);
    format!("{head}{v4}").parse().ok().map(|ip: IpAddr| ip.to_canonical())
}

pub(crate) fn cidr(text: &str) -> Option<IpNet> {
    let (address, bits) = text.trim().split_once('/')?;
    let (ip, mut bits) = (ip(address)?, decimal(bits)?);
    if ip.is_ipv4() && address.contains(':') {
        bits = bits.checked_sub(96)?;
    }
    IpNet::new(ip, bits).ok().map(|net| net.trunc())
}

fn decimal(text: &str) -> Option<u8> {
    text.bytes().all(|byte| byte.is_ascii_digit()).then(|| text.parse().ok())?
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sloppy_addresses_are_read_as_kubernetes_reads_them() {
        for (text, expected) in [
            ("010.001.0.0020", Some("10.1.0.20")),
            ("::ffff:10.0.0.1", Some("10.0.0.1")),
            ("::ffff:010.0.0.1", Some("10.0.0.1")),
            ("FD00::1", Some("fd00::1")),
            ("10.0.0.256", None),
            ("10.0.+1.1", None),
            ("10.0.1", None),
            ("web.example", None),
            ("", None),
        ] {
            assert_eq!(ip(text).map(|ip| ip.to_string()).as_deref(), expected, "{text}");
        }
    }

    #[test]
    fn ranges_are_trimmed_and_masked() {
        for (text, expected) in [
            (" 10.1.2.3/16 ", Some("10.1.0.0/16")),
            ("::ffff:10.1.2.3/120", Some("10.1.2.0/24")),
            ("fd00::1/64", Some("fd00::/64")),
            ("10.0.0.0/33", None),
            ("10.0.0.0", None),
        ] {
            assert_eq!(cidr(text).map(|net| net.to_string()).as_deref(), expected, "{text}");
        }
    }
}
