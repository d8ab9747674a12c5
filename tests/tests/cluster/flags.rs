//! The flags that both proxies have.

use lb_tests::network::Pods;

use crate::{
    external::{Exposed, add_nic, expect_node_ports_on},
    prelude::*,
};

scenarios! {
    masquerade_all_hides_pods_behind_the_node[Alone],
    without_a_cluster_cidr_nothing_counts_as_a_pod[AnyNetwork, Alone],
    pods_can_be_told_by_node_cidr_or_by_interface[Alone],
    node_ports_can_be_kept_to_some_addresses[AnyNetwork, Alone],
}

fn masquerade_all_hides_pods_behind_the_node(cluster: &Cluster) -> Result<()> {
    let [a1, _, b1, _] = cluster.nodes()?;
    let web = cluster.service(&json!({}), &[(&a1.servers[0]).into(), (&b1.servers[0]).into()])?;
    cluster.restart_proxy(a1, &["--masquerade-all"])?;
    for (family, transport) in every_way().cycle().take(80) {
        assert_ne!(
            ask(&a1.client, transport, web.at(family))?.client.ip(),
            a1.client.ips.of(family)
        );
    }
    Ok(())
}

fn local_with_a_remote_backend(cluster: &Cluster) -> Result<Exposed> {
    let [_, _, b1, _] = cluster.nodes()?;
    Exposed::create(
        cluster,
        &json!({ "externalTrafficPolicy": "Local" }),
        &[(&b1.servers[0]).into()],
    )
}

fn without_a_cluster_cidr_nothing_counts_as_a_pod(cluster: &Cluster) -> Result<()> {
    let [a1, ..] = cluster.nodes()?;
    let remote = local_with_a_remote_backend(cluster)?;
    let local = cluster.service(&json!({}), &[(&a1.servers[0]).into()])?;
    cluster.restart_proxy(a1, &["--cluster-cidr="])?;
    for family in FAMILIES {
        expect_dropped(&a1.client, Tcp, remote.balancer.at(family, 80))?;
        ask(&a1.host, Tcp, remote.balancer.at(family, 80))?;
        for (from, to) in [(&a1.client, &remote.service), (&cluster.outside, &local)] {
            assert_eq!(ask(from, Tcp, to.at(family))?.client.ip(), from.ips.of(family));
        }
    }
    Ok(())
}

fn pods_can_be_told_by_node_cidr_or_by_interface(cluster: &Cluster) -> Result<()> {
    let [a1, ..] = cluster.nodes()?;
    let web = local_with_a_remote_backend(cluster)?;
    let flags = match cluster.network.pods {
        Pods::Routed => {
            ["--detect-local-mode=InterfaceNamePrefix", "--pod-interface-name-prefix=a1-"]
        }
        Pods::Bridged => ["--detect-local-mode=BridgeInterface", "--pod-bridge-interface=cni0"],
        Pods::Vxlan => ["--detect-local-mode=NodeCIDR", "--cluster-cidr="],
    };
    cluster.restart_proxy(a1, &flags)?;
    for family in FAMILIES {
        assert_eq!(
            ask(&a1.client, Tcp, web.balancer.at(family, 80))?.client.ip(),
            a1.client.ips.of(family)
        );
        expect_dropped(&cluster.outside, Tcp, web.balancer.at(family, 80))?;
        assert_ne!(
            ask(&cluster.outside, Tcp, web.service.at(family))?.client.ip(),
            cluster.outside.ips.of(family)
        );
    }
    Ok(())
}

fn node_ports_can_be_kept_to_some_addresses(cluster: &Cluster) -> Result<()> {
    let [a1, _, b1, _] = cluster.nodes()?;
    let web = cluster.service(&json!({ "type": "NodePort" }), &[(&b1.servers[0]).into()])?;
    let lan = spare_lan();
    let (neighbour, nic) = add_nic(cluster, a1, lan, 1500)?;
    let port = node_port(&web, Tcp)?;

    cluster.restart_proxy(a1, &["--nodeport-addresses=primary"])?;
    expect_node_ports_on(cluster, &cluster.outside, a1.host.ips, &web)?;
    FAMILIES
        .iter()
        .try_for_each(|family| expect_refused(&neighbour, Tcp, nic.at(*family, port)))?;

    // A family with no range is open on every address.
    cluster.restart_proxy(a1, &[&format!("--nodeport-addresses=192.168.{lan}.0/24")])?;
    expect_node_ports_on(cluster, &neighbour, nic, &web)?;
    expect_refused(&cluster.outside, Tcp, a1.host.ips.at(Family::V4, port))?;
    ask(&cluster.outside, Tcp, a1.host.ips.at(Family::V6, port)).map(drop)
}
