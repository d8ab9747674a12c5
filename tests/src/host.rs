//! A network namespace with an address in each family: a node, a pod or an outside machine.

use std::{
    fs::{self, File},
    net::{IpAddr, SocketAddr},
    os::unix::process::CommandExt,
    process::Command,
    sync::Arc,
};

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, setns};

use crate::process::{feed, output};

/// An address family.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    /// IPv4.
    V4,
    /// IPv6.
    V6,
}

/// Both families.
pub const FAMILIES: [Family; 2] = [Family::V4, Family::V6];

impl Family {
    /// The first for IPv4, the second for IPv6.
    pub fn pick<T>(self, v4: T, v6: T) -> T {
        if self == Self::V4 { v4 } else { v6 }
    }
}

/// An address in each family.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ips(pub [IpAddr; 2]);

impl Ips {
    /// The address in one family.
    pub fn of(self, family: Family) -> IpAddr {
        family.pick(self.0[0], self.0[1])
    }

    /// The address in one family, with a port.
    pub fn at(self, family: Family, port: u16) -> SocketAddr {
        SocketAddr::new(self.of(family), port)
    }
}

/// A host.
#[derive(Clone, Debug)]
pub struct Host {
    /// Its name, which is its namespace's too.
    pub name: String,
    /// Its main addresses.
    pub ips: Ips,
    /// The node that it is or runs on, and that node's zone.
    pub place: Option<(String, Option<String>)>,
    netns: Arc<File>,
}

impl Host {
    /// Creates the namespace. It has no link yet.
    pub fn create(name: &str, ips: Ips) -> Result<Self> {
        output(Command::new("ip").args(["netns", "add", name]))?;
        let host = Self::existing(name, ips)?;
        host.prepare()?;
        Ok(host)
    }

    /// A namespace in `/run/netns` that someone else has made.
    pub fn existing(name: &str, ips: Ips) -> Result<Self> {
        let netns = Arc::new(File::open(format!("/run/netns/{name}"))?);
        Ok(Self { name: name.into(), ips, place: None, netns })
    }

    /// The sandbox's own namespace.
    pub fn current(name: &str, ips: Ips) -> Result<Self> {
        output(Command::new("ip").args(["netns", "attach", name, "1"]))?;
        let host = Self::existing(name, ips)?;
        host.prepare()?;
        Ok(host)
    }

    fn prepare(&self) -> Result<()> {
        // Addresses are usable at once, and no test loses an ICMP error to another's.
        self.sysctl(&["ipv6/conf/all/accept_dad=0", "ipv6/conf/default/accept_dad=0"])?;
        self.sysctl(&["ipv4/icmp_ratemask=0", "ipv6/icmp/ratemask=255"])?;
        self.ip("link set lo up")
    }

    /// Does something in this host's namespace. Sockets that it opens stay there.
    pub fn enter<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let home = File::open("/proc/thread-self/ns/net")?;
        setns(&*self.netns, CloneFlags::CLONE_NEWNET)?;
        let result = work();
        setns(home, CloneFlags::CLONE_NEWNET)?;
        result
    }

    /// A command that will run on this host.
    pub fn command(&self, program: &str) -> Command {
        let (mut command, netns) = (Command::new(program), Arc::clone(&self.netns));
        // SAFETY: between fork and exec this only makes one system call.
        unsafe { command.pre_exec(move || Ok(setns(&*netns, CloneFlags::CLONE_NEWNET)?)) };
        command
    }

    /// Runs a command line, split at spaces, and returns what it printed.
    pub fn run(&self, line: &str) -> Result<String> {
        let mut words = line.split_whitespace();
        output(self.command(words.next().context("no command")?).args(words))
    }

    /// Runs lines of `ip` commands.
    pub fn ip(&self, lines: &str) -> Result<()> {
        feed(self.command("ip").args(["-batch", "-"]), lines).map(drop)
    }

    /// Runs an nftables script.
    pub fn nft(&self, script: &str) -> Result<()> {
        feed(self.command("nft").args(["-f", "-"]), script).map(drop)
    }

    /// Changes settings of this namespace, each written as `path/under/net=value`.
    pub fn sysctl(&self, settings: &[&str]) -> Result<()> {
        self.enter(|| {
            for (name, value) in settings.iter().filter_map(|setting| setting.split_once('=')) {
                fs::write(format!("/proc/sys/net/{name}"), value)
                    .with_context(|| format!("cannot set {name}"))?;
            }
            Ok(())
        })
    }

    /// Reads a setting of this namespace.
    pub fn read_sysctl(&self, name: &str) -> Result<String> {
        self.enter(|| Ok(fs::read_to_string(format!("/proc/sys/net/{name}"))?.trim().to_owned()))
    }
}
