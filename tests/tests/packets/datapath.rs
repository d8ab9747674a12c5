//! The programs and their maps, in namespaces of the test's thread, with a few Services.

use std::{net::SocketAddr, sync::Arc, time::Instant};

use anyhow::{Context, Result};
use aya::programs::{TestRun, TestRunOptions};
use lb_agent::datapath::{MapStore, Maps, Programs, Sizes};
use lb_common::{
    AddressFlags, Counter, Device, DeviceFlags, Flow, Locality, Protocol, Settings, SettingsFlags,
    Tally,
};
use lb_core::{
    cluster::{Change, Cluster, Update},
    model::{ObjectName, Policy, Service, ServicePort, Slice, SliceEndpoint, SlicePort},
    tables::{Tables, service_id},
};
use lb_tests::{
    host::Family,
    network::{lan_ips, node_ips, pod_ips, virtual_ips},
    packet::Packet,
    sandbox,
};
use nix::{
    mount::{MsFlags, mount},
    sched::{CloneFlags, unshare},
};

/// The device that `TestRun` says every packet is on.
pub(crate) const DEVICE: u32 = 1;

pub(crate) const SMALL: Sizes = Sizes {
    max_frontends: 64,
    max_backends: 64,
    max_flows: 64,
    max_outside_flows: 64,
    max_affinity: 1024,
};

pub(crate) const NEXT: i32 = -1;
pub(crate) const DROP: i32 = 2;
pub(crate) const REDIRECT: i32 = 7;
pub(crate) const XDP_PASS: i32 = 2;
pub(crate) const XDP_TX: i32 = 3;

/// The parties, in one family.
pub(crate) struct Cast {
    pub pod: SocketAddr,
    pub outsider: SocketAddr,
    /// A Service with one backend, on another node.
    pub frontend: SocketAddr,
    pub node_port: SocketAddr,
    pub backend: SocketAddr,
    /// A Service with no endpoints.
    pub empty: SocketAddr,
    /// A Service with the Local policy and the same remote backend.
    pub local: SocketAddr,
    /// The only source that SNAT can choose.
    pub snat: SocketAddr,
}

pub(crate) fn cast(family: Family) -> Cast {
    Cast {
        pod: pod_ips(1, 2).at(family, 40_000),
        outsider: lan_ips(0, 100).at(family, 50_000),
        frontend: virtual_ips(1).at(family, 80),
        node_port: node_ips(1).at(family, 30_080),
        backend: pod_ips(2, 3).at(family, 8080),
        empty: virtual_ips(2).at(family, 80),
        local: virtual_ips(3).at(family, 80),
        snat: node_ips(1).at(family, 20_000),
    }
}

pub(crate) struct Datapath {
    pub programs: Programs,
    pub maps: Arc<Maps>,
}

impl Datapath {
    pub(crate) fn new() -> Result<Self> {
        Self::with(SMALL, false)
    }

    pub(crate) fn with(sizes: Sizes, trace: bool) -> Result<Self> {
        unshare(CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWNET)
            .context("the packet tests need root")?;
        mount(
            None::<&str>,
            "/",
            None::<&str>,
            MsFlags::MS_REC | MsFlags::MS_PRIVATE,
            None::<&str>,
        )?;
        sandbox::mount_fresh("tmpfs", sandbox::RUN.as_ref())?;
        sandbox::mount_fresh("bpf", sandbox::BPFFS.as_ref())?;
        let programs = Programs::new(sandbox::BPFFS.as_ref(), sizes, trace)?;
        let datapath = Self { programs, maps: Arc::new(Maps::open(sandbox::BPFFS.as_ref())?) };

        let [node_v4, node_v6] = node_ips(1).0.map(Into::into);
        let flags = SettingsFlags::SHORTCUT_TCP | SettingsFlags::SHORTCUT_UDP;
        let settings = Settings {
            node_v4,
            node_v6,
            snat_first: 20_000,
            snat_count: 1,
            flags,
            ..Settings::default()
        };
        datapath.maps.settings.put(&0, &settings)?;
        datapath.maps.addresses.put(&node_v4, &AddressFlags::all())?;
        datapath.maps.addresses.put(&node_v6, &AddressFlags::all())?;
        datapath.set_device(DeviceFlags::POD)?;
        datapath.add_services()?;
        Ok(datapath)
    }

    pub(crate) fn set_device(&self, flags: DeviceFlags) -> Result<()> {
        let [snat_v4, snat_v6] = node_ips(1).0.map(Into::into);
        self.maps
            .devices
            .put(&DEVICE, &Device { snat_v4, snat_v6, flags, peer_netns: -1, ..Device::default() })
    }

    pub(crate) fn change_settings(&self, change: impl FnOnce(&mut Settings)) -> Result<()> {
        let mut settings = self.maps.read_settings()?;
        change(&mut settings);
        self.maps.settings.put(&0, &settings)
    }

    fn add_services(&self) -> Result<()> {
        let protocols = [Protocol::TCP, Protocol::UDP, Protocol::SCTP];
        let mut cluster = Cluster::new("here");
        for (host, name) in (1..).zip(["web", "empty", "local"]) {
            let node_port = (name == "web").then_some(30_080);
            let service = Service {
                cluster_ips: virtual_ips(host).0.into(),
                ports: protocols
                    .map(|protocol| ServicePort { name: "".into(), protocol, port: 80, node_port })
                    .into(),
                internal_policy: if name == "local" { Policy::Local } else { Policy::Cluster },
                ..Service::default()
            };
            let slice = Slice {
                service: name.into(),
                ports: protocols
                    .map(|protocol| SlicePort { name: "".into(), protocol, port: 8080 })
                    .into(),
                endpoints: if name == "empty" {
                    Vec::new()
                } else {
                    pod_ips(2, 3).0.map(SliceEndpoint::at).into()
                },
                ..Slice::default()
            };
            cluster.apply(Update::Service(Change::Set(
                ObjectName::new("default", name),
                Some(service),
            )));
            cluster
                .apply(Update::Slice(Change::Set(ObjectName::new("default", name), Some(slice))));
        }
        let touched = cluster.take_touched();
        Tables::adopt(MapStore(Arc::clone(&self.maps)), Instant::now())?
            .sync(&cluster, &touched, Instant::now())
            .map(drop)
    }

    /// The verdict of a program, and the packet as it leaves it.
    pub(crate) fn run(&mut self, program: &str, packet: &[u8]) -> Result<(i32, Vec<u8>)> {
        // Under emulation a flow could expire while the next program is verified.
        self.programs.tc("tc_egress")?;
        let mut out = vec![0; 4096];
        let options = TestRunOptions {
            data_in: Some(packet),
            data_out: Some(&mut out),
            ..TestRunOptions::default()
        };
        let result = if program == "xdp_ingress" {
            self.programs.xdp()?.test_run(options)
        } else {
            self.programs.tc(program)?.test_run(options)
        }?;
        out.truncate(result.data_size_out as usize);
        Ok((result.return_value.cast_signed(), out))
    }

    #[track_caller]
    pub(crate) fn expect(
        &mut self,
        program: &str,
        packet: &Packet,
        verdict: i32,
        out: &Packet,
    ) -> Result<()> {
        assert_eq!(
            self.run(program, &packet.bytes()?)?,
            (verdict, out.bytes()?),
            "{program}: {packet:?}"
        );
        Ok(())
    }

    /// Follows a packet from hook to hook: as it arrives, as the stack sees it, and as it leaves.
    #[track_caller]
    pub(crate) fn through(
        &mut self,
        packet: &Packet,
        in_stack: [SocketAddr; 2],
        leaves: [SocketAddr; 2],
    ) -> Result<()> {
        let in_stack = packet.between(in_stack[0], in_stack[1]);
        self.expect("tc_ingress", packet, NEXT, &in_stack)?;
        self.expect("tc_egress", &in_stack, NEXT, &packet.between(leaves[0], leaves[1]))
    }

    pub(crate) fn counter(&self, counter: Counter) -> Result<u64> {
        Ok(self.maps.counters()?[counter as usize].1)
    }

    /// What the Service with one backend has carried.
    pub(crate) fn counters(&self) -> Result<Tally> {
        let traffic =
            self.maps.traffic()?.read()?.remove(&service_id(&ObjectName::new("default", "web")));
        Ok(*traffic.unwrap_or_default().of(Locality::UNKNOWN))
    }

    /// Changes every flow, as the passing of time would.
    pub(crate) fn age(&self, change: impl Fn(&mut Flow)) -> Result<()> {
        for table in [&self.maps.pod_flows, &self.maps.outside_flows] {
            for (id, mut flow) in table.entries()? {
                change(&mut flow);
                table.put(&id, &flow)?;
            }
        }
        Ok(())
    }
}
