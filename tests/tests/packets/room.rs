//! Which flows make way in a full table, and which never do.

use lb_agent::datapath::Reaper;
use lb_common::{DeviceFlags, Flow, SECOND};

use crate::prelude::*;

const CAPACITY: u16 = 64;

struct Table {
    datapath: Datapath,
    cast: Cast,
}

impl Table {
    /// The flows come from a pod, or else from another host.
    fn new(device: DeviceFlags) -> Result<Self> {
        let datapath = Datapath::new()?;
        datapath.set_device(device)?;
        Ok(Self { datapath, cast: cast(Family::V6) })
    }

    fn request(&mut self, port: u16, body: Body) -> Result<i32> {
        let packet = Packet::new((self.cast.pod.ip(), port).into(), self.cast.frontend, body);
        Ok(self.datapath.run("tc_ingress", &Packet { payload: Vec::new(), ..packet }.bytes()?)?.0)
    }

    /// Whether a reply still finds its flow.
    fn reply(&mut self, port: u16, body: Body) -> Result<bool> {
        let packet = Packet::new(self.cast.backend, (self.cast.pod.ip(), port).into(), body);
        let bytes = Packet { payload: Vec::new(), ..packet }.bytes()?;
        Ok(self.datapath.run("tc_egress", &bytes)?.1 != bytes)
    }

    fn syn(&mut self, port: u16) -> Result<i32> {
        self.request(port, Body::Tcp(SYN, 1, 0))
    }

    fn finish_handshake(&mut self, port: u16) -> Result<i32> {
        assert!(self.reply(port, Body::Tcp(SYN | ACK, 1, 2))?);
        self.request(port, Body::Tcp(ACK, 2, 2))
    }

    fn connect(&mut self, ports: impl IntoIterator<Item = u16>) -> Result<()> {
        for port in ports {
            assert_eq!([self.syn(port)?, self.finish_handshake(port)?], [NEXT; 2], "port {port}");
        }
        Ok(())
    }

    fn age(&self, is_meant: impl Fn(u16) -> bool, change: impl Fn(&mut Flow)) -> Result<()> {
        self.datapath.age(|flow| {
            if is_meant(flow.client.port.number()) {
                change(flow);
            }
        })
    }

    fn ports(&self) -> Result<Vec<u16>> {
        let mut ports = Vec::new();
        self.datapath.maps.for_each_flow(|flow| ports.push(flow.client.port.number()))?;
        ports.sort_unstable();
        Ok(ports)
    }
}

#[test]
fn an_expired_flow_is_over_at_once_and_the_sweep_frees_it() -> Result<()> {
    let mut table = Table::new(DeviceFlags::POD)?;
    (1..=10).try_for_each(|port| table.request(port, Body::Udp).map(drop))?;
    table.age(|port| port != 10, |flow| flow.expires_at = 0)?;
    assert!(!table.reply(1, Body::Udp)?);
    Reaper::new(&mut table.datapath.programs)?.sweep(&table.datapath.maps, |_| {})?;
    assert_eq!((table.ports()?, table.datapath.maps.flow_index.count()?), (vec![10], 3));
    Ok(())
}

#[test]
fn expired_flows_go_first_then_ended_ones_then_unanswered_ones() -> Result<()> {
    // The table is sampled, so the order holds only among flows of which there are many.
    for lesser in ["expired", "closed", "answered"] {
        let mut table = Table::new(DeviceFlags::empty())?;
        (1..=8).try_for_each(|port| table.syn(port).map(drop))?;
        for port in 9..=CAPACITY {
            if lesser == "answered" {
                table.request(port, Body::Udp)?;
                assert!(table.reply(port, Body::Udp)?);
            } else {
                table.connect([port])?;
                table.request(port, Body::Tcp(RST, 2, 0))?;
            }
        }
        table.age(|port| port > 8, |flow| flow.heard_at -= 1000)?;
        table.age(|port| port > 8 && lesser == "expired", |flow| flow.expires_at = 1)?;
        table.connect(100..110)?;
        assert_eq!(table.ports()?[..8], [1, 2, 3, 4, 5, 6, 7, 8], "{lesser}");
        assert_eq!(
            table.datapath.counter(Counter::FlowsEvicted)?,
            if lesser == "expired" { 0 } else { 10 }
        );
    }
    Ok(())
}

#[test]
fn only_a_table_of_established_flows_refuses_and_none_of_them_is_evicted() -> Result<()> {
    let mut table = Table::new(DeviceFlags::empty())?;
    (1000..1200).try_for_each(|port| table.syn(port).map(drop))?;
    table.connect(1..CAPACITY)?;
    for port in 2000..2200 {
        assert_eq!(table.syn(port)?, NEXT);
    }
    table.connect([CAPACITY])?;
    assert_eq!([table.syn(99)?, table.request(99, Body::Udp)?], [DROP; 2]);
    assert_eq!(table.datapath.counter(Counter::OutsideTableFull)?, 2);
    assert_eq!(table.ports()?, (1..=CAPACITY).collect::<Vec<_>>());
    // No half of an evicted flow is left.
    assert_eq!(table.datapath.maps.flow_index.count()?, 3 * usize::from(CAPACITY));

    table.age(|port| port == 7, |flow| flow.expires_at = 1)?;
    table.connect([99])
}

#[test]
fn a_pod_gets_no_more_than_its_share_however_it_goes_about_it() -> Result<()> {
    const SHARE: u16 = CAPACITY / 8 * 7;
    let mut table = Table::new(DeviceFlags::POD)?;
    (1..=CAPACITY).try_for_each(|port| table.syn(port).map(drop))?;
    for port in 1..=CAPACITY {
        assert_eq!(table.finish_handshake(port)?, if port <= SHARE { NEXT } else { DROP });
    }
    assert_eq!(table.syn(100)?, DROP);
    // A flow gives its place back when it closes, and when it expires with no agent to sweep it.
    table.request(1, Body::Tcp(RST, 2, 0))?;
    table.connect([100])?;
    table.age(|port| port == 2, |flow| flow.expires_at = 1)?;
    table.connect([101])?;
    assert_eq!(table.syn(102)?, DROP);

    let mut table = Table::new(DeviceFlags::POD)?;
    (1..=CAPACITY).try_for_each(|port| table.request(port, Body::Udp).map(drop))?;
    table.age(|_| true, |flow| flow.opened_at -= 3 * SECOND)?;
    for port in 1..=CAPACITY {
        assert!(table.reply(port, Body::Udp)?);
    }
    let mut established = 0;
    table.datapath.maps.for_each_flow(|flow| established += u16::from(flow.is_established()))?;
    assert_eq!(established, SHARE);
    Ok(())
}

#[test]
fn an_index_entry_that_points_at_another_flow_is_not_believed() -> Result<()> {
    let mut table = Table::new(DeviceFlags::POD)?;
    table.connect([1])?;
    // As if the record had been reused between the two lookups.
    table.age(
        |_| true,
        |flow| (flow.client.port, flow.stack_port) = (lb_common::Port(2), lb_common::Port(2)),
    )?;
    assert!(!table.reply(1, Body::Tcp(ACK, 2, 2))?);
    table.connect([1])
}

#[test]
fn a_record_that_another_cpu_holds_is_not_freed() -> Result<()> {
    use aya::maps::{Map, MapData, PerCpuArray, PerCpuValues};
    let mut table = Table::new(DeviceFlags::POD)?;
    table.connect([1])?;
    table.age(|_| true, |flow| flow.expires_at = 1)?;
    let id = table.datapath.maps.pod_flows.entries()?[0].0;
    let pin = MapData::from_pin(format!("{}/v1/held", lb_tests::sandbox::BPFFS))?;
    let mut held = PerCpuArray::<_, u64>::try_from(Map::PerCpuArray(pin))?;
    let (reaper, cpus) = (Reaper::new(&mut table.datapath.programs)?, held.get(&0, 0)?.len());
    // With one CPU there is no other to hold it.
    for (holds, left) in [(bytemuck::cast(id), usize::from(cpus > 1)), (0, 0)] {
        held.set(0, PerCpuValues::try_from(vec![holds; cpus])?, 0)?;
        reaper.sweep(&table.datapath.maps, |_| {})?;
        assert_eq!((table.ports()?.len(), table.datapath.maps.flow_index.count()?), (left, 0));
    }
    Ok(())
}
