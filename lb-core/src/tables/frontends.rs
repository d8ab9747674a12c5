//! The addresses and ports that a Service asks for.

use std::net::IpAddr;

use lb_common::{FrontendKey, FrontendKind, Port};

use crate::model::{Family, Service, ServicePort};

/// The frontends that a port asks for, in the family of `cluster_ip`.
pub(super) fn frontends<'a>(
    service: &'a Service,
    port: &'a ServicePort,
    cluster_ip: IpAddr,
) -> impl Iterator<Item = (FrontendKey, FrontendKind)> + 'a {
    let family = Family::of(cluster_ip);
    let key = |ip: IpAddr, number| FrontendKey::new(ip.into(), Port::new(number), port.protocol);
    let at = move |ips, kind| family.among(ips).map(move |ip| (key(ip, port.port), kind));
    let node_port = port.node_port.map(|number| key(family.unspecified(), number));
    std::iter::once((key(cluster_ip, port.port), FrontendKind::CLUSTER_IP))
        .chain(node_port.map(|key| (key, FrontendKind::NODE_PORT)))
        .chain(at(&service.ingress_ips, FrontendKind::LOAD_BALANCER))
        .chain(at(&service.external_ips, FrontendKind::EXTERNAL_IP))
}
