//! Rules ahead of NAT, which zonelb cannot run on a frontend's address and must not pass over in silence.

use lb_tests::{network::lan_ips, process::feed};

use crate::prelude::*;

scenarios! {
    a_node_port_that_a_rule_closes_is_closed_or_reported[AnyNetwork, Alone],
    check_names_the_chains_that_drop_by_destination[FastPath, AnyNetwork],
}

fn a_node_port_that_a_rule_closes_is_closed_or_reported(cluster: &Cluster) -> Result<()> {
    let [a1, _, b1, _] = cluster.nodes()?;
    let web = cluster.service(&json!({ "type": "NodePort" }), &[(&b1.servers[0]).into()])?;
    let port = node_port(&web, Tcp)?;
    for (tool, family) in [("iptables-nft", "ip"), ("iptables-legacy", "iptables-legacy")] {
        let rule = |verb| {
            a1.host
                .run(&format!("{tool} -w -t raw {verb} PREROUTING -p tcp --dport {port} -j DROP"))
        };
        let metric = format!(
            "zonelb_firewall_chain_bypassed{{chain=\"PREROUTING\",family=\"{family}\",table=\"raw\"}}"
        );
        rule("-I")?;
        let outcome = if a1.proxy.is_zonelb() {
            let logged = format!("the firewall is bypassed: table {family} raw, chain PREROUTING");
            expect_logged(a1, &logged).and_then(|()| a1.await_metric(&metric, |it| it > 0.0))
        } else {
            expect_dropped(&cluster.outside, Tcp, a1.host.ips.at(Family::V4, port))
        };
        rule("-D")?;
        outcome?;
        eventually("the warning goes", || {
            (!a1.metrics()?.contains_key(&metric)).then_some(()).context("it stays")
        })?;
    }
    Ok(())
}

/// Rules for iptables' raw and mangle tables, and the chain that is to be named.
const IPTABLES: &[(&str, Option<&str>)] = &[
    ("-A PREROUTING -p udp -m multiport --dports 30000:32767 -j DROP", Some("PREROUTING")),
    ("-A PREROUTING -m addrtype --dst-type LOCAL -i eth0 -j DROP", Some("PREROUTING")),
    ("-A PREROUTING -d OWN -j DROP", Some("PREROUTING")),
    ("-P PREROUTING DROP\n-A PREROUTING -p tcp --dport 30080 -j ACCEPT", Some("PREROUTING")),
    (
        "-N guard\n-A PREROUTING -p sctp --dport 30080 -j guard\n-A guard -s OWN -j RETURN\n-A guard -j DROP",
        Some("guard"),
    ),
    // As Calico has a pre-DNAT policy.
    (
        "-N cali-pi\n-A PREROUTING -g cali-pi\n-A cali-pi -p tcp --dport 30080 -j MARK --set-mark 1\n-A cali-pi -m mark --mark 1 -j DROP",
        Some("cali-pi"),
    ),
    (
        "-A PREROUTING -i cali+ -m mark --mark 0x40000/0x40000 -m rpfilter --validmark --invert -j DROP",
        None,
    ),
    (
        "-N rp\n-A PREROUTING -j rp\n-A rp -m rpfilter -j RETURN\n-A rp -p udp --dport 68 -j RETURN\n-A rp -j DROP",
        None,
    ),
    (
        "-A PREROUTING -p tcp --dport 22 -j ACCEPT\n-A PREROUTING -m conntrack --ctstate INVALID -j DROP",
        None,
    ),
    ("-A PREROUTING -p tcp --dport 30080 -m state --state INVALID -j DROP", None),
    ("-A PREROUTING -s OWN -p tcp --sport 7 --syn -m comment --comment spoofed -j DROP", None),
    ("-A PREROUTING -p 47 -d OWN -j DROP\n-A PREROUTING -d LOOPBACK ! -i lo -j DROP", None),
    ("-A PREROUTING -m addrtype --dst-type LOCAL -j CONNMARK --set-xmark 0x80/0x80", None),
    (
        "-A OUTPUT -p tcp --dport 30080 -j DROP\n-N unused\n-A unused -p tcp --dport 30080 -j DROP",
        None,
    ),
];

/// The chains of a table, with `HOOK` for prerouting ahead of NAT, and the one that is to be named.
const NFTABLES: &[(&str, Option<&str>)] = &[
    // As Talos has its ingress firewall.
    (
        "chain in { HOOK; ct state invalid drop; ip saddr != 10.0.0.0/8 tcp dport { 30000-32767 } drop; }",
        Some("in"),
    ),
    ("chain in { HOOK; policy drop; th dport 30080 accept; }", Some("in")),
    ("chain in { HOOK; fib daddr type local iifname eth0 reject; }", Some("in")),
    ("chain in { HOOK; ip6 daddr . tcp dport { fd00::1 . 80 } drop; }", Some("in")),
    (
        "chain no { drop; }; chain in { HOOK; tcp dport vmap { 22 : accept, 30080 : jump no }; }",
        Some("no"),
    ),
    (
        "chain in { type filter hook ingress device lo priority 500; udp dport 30053 drop; }",
        Some("in"),
    ),
    ("chain in { HOOK; fib saddr . iif oif missing drop; ct state invalid drop; }", None),
    (
        "chain in { HOOK; policy drop; udp dport 68 accept; fib saddr . mark . iif oif exists accept; }",
        None,
    ),
    (
        "chain in { HOOK; tcp dport 22 accept; ct state vmap { invalid : drop, established : accept }; }",
        None,
    ),
    (
        "chain in { HOOK; ip daddr 10.0.0.1 icmp type echo-request drop; ip saddr 10.0.0.2 drop; udp dport 53 notrack; }",
        None,
    ),
    ("chain in { type filter hook prerouting priority filter; tcp dport 8080 drop; }", None),
    ("chain in { type filter hook input priority raw; tcp dport 30080 drop; }", None),
];

/// It is a host where nothing is installed.
fn check_names_the_chains_that_drop_by_destination(_: &Cluster) -> Result<()> {
    let host = Host::create("guarded", lan_ips(spare_lan(), 1))?;
    let expect = |table: &str, rules: &str, chain: Option<&str>| {
        let (found, passed) = finding_of(
            host.command("lbctl").args(["--pin-dir=/run/bpf/none", "check"]),
            "firewall",
        )?;
        let is_named =
            |chain| found["detail"].to_string().contains(&format!("{table}, chain {chain}"));
        ensure!(passed && chain.map_or(found["status"] == "ok", is_named), "{rules}: {found}");
        Ok(())
    };
    // Each rule meets two of the four tools, and so both families and both kinds of iptables.
    let tools = [["iptables-nft", "ip6tables-legacy"], ["ip6tables-nft", "iptables-legacy"]];
    for ((rules, chain), tools) in IPTABLES.iter().zip(tools.iter().cycle()) {
        for tool in tools {
            let (own, loopback) =
                if tool.contains('6') { ("fd00::1", "::1") } else { ("10.0.0.1", "127.0.0.0/8") };
            let table =
                if rules.contains("MARK") || rules.contains("state") { "mangle" } else { "raw" };
            let restore = |rules: &str| {
                feed(
                    &mut host.command(&format!("{tool}-restore")),
                    &format!("*{table}\n:PREROUTING ACCEPT\n{rules}\nCOMMIT\n"),
                )
            };
            restore(&rules.replace("OWN", own).replace("LOOPBACK", loopback))?;
            expect(table, &format!("{tool} {rules}"), *chain)?;
            restore("")?;
        }
    }
    for (chains, chain) in NFTABLES {
        let chains = chains.replace("HOOK", "type filter hook prerouting priority dstnat - 10");
        host.nft(&format!("flush ruleset\ntable inet talos {{ {chains}; }}"))?;
        expect("inet talos", &chains, *chain)?;
    }
    Ok(())
}
