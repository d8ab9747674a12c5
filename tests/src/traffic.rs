//! Servers that say who they are and whom they see, and clients that ask them.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::{self, BufRead, BufReader, ErrorKind, Read, Write},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, UdpSocket},
    os::fd::AsRawFd,
    thread,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use socket2::{Domain, SockRef, Socket, Type};

use crate::host::Host;

/// The port that every test server listens on.
pub const SERVER_PORT: u16 = 8080;

/// How long an answer that is expected may take.
pub const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);
/// How long it takes to be sure that none is coming.
pub const SILENCE: Duration = Duration::from_millis(300);

/// Room at the start of a datagram for the server's answer.
const GREETING: usize = 100;

/// A transport protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    /// TCP.
    Tcp,
    /// UDP.
    Udp,
}

/// Both transports.
pub const TRANSPORTS: [Transport; 2] = [Transport::Tcp, Transport::Udp];

/// What a server says.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Answer {
    /// Its name.
    pub server: String,
    /// The client, as the server sees it.
    pub client: SocketAddr,
}

impl Answer {
    /// Reads the first line of what a server sent.
    pub fn parse(bytes: &[u8]) -> io::Result<Self> {
        let line =
            String::from_utf8_lossy(bytes.split(|byte| *byte == b'\n').next().unwrap_or_default());
        let parts =
            line.split_once(' ').and_then(|(name, client)| Some((name, client.parse().ok()?)));
        let (server, client) =
            parts.ok_or_else(|| io::Error::other(format!("not an answer: {line:?}")))?;
        Ok(Self { server: server.into(), client })
    }
}

fn greeting(name: &str, client: SocketAddr) -> String {
    format!("{name} {}\n", SocketAddr::new(client.ip().to_canonical(), client.port()))
}

/// Serves TCP and UDP on `address` until the process ends. `[::]` stands for both families.
pub fn serve(host: &Host, name: &str, address: SocketAddr) -> Result<()> {
    let (listener, datagrams) =
        host.enter(|| Ok((TcpListener::bind(address)?, UdpSocket::bind(address)?)))?;
    // Rust's queue of 128 overflows when the thread below is kept waiting, and SYNs are then lost.
    SockRef::from(&listener).listen(4096)?;
    let own = name.to_owned();
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let name = own.clone();
            thread::spawn(move || echo(&name, &stream, Duration::ZERO));
        }
    });
    let name = name.to_owned();
    thread::spawn(move || {
        let mut buffer = vec![0; 1 << 16];
        loop {
            let _ = answer_datagram(&name, &datagrams, &mut buffer);
        }
    });
    Ok(())
}

/// Receives one datagram and answers it as a test server would.
pub fn answer_datagram(name: &str, socket: &UdpSocket, buffer: &mut [u8]) -> io::Result<()> {
    let (len, client) = socket.recv_from(buffer)?;
    let greeting = greeting(name, client);
    buffer[..greeting.len()].copy_from_slice(greeting.as_bytes());
    socket.send_to(&buffer[..len.max(greeting.len())], client).map(drop)
}

/// Each request is a line with a length, and that many bytes. They come back after the greeting.
pub(crate) fn echo(name: &str, mut stream: &TcpStream, delay: Duration) -> Result<()> {
    stream.set_nodelay(true)?;
    let mut reader = BufReader::new(stream);
    loop {
        let mut line = String::new();
        reader.read_line(&mut line)?;
        let mut body = vec![0; line.trim().parse()?];
        reader.read_exact(&mut body)?;
        thread::sleep(delay);
        stream.write_all(&[greeting(name, stream.peer_addr()?).as_bytes(), &body].concat())?;
    }
}

fn pattern(len: usize) -> Vec<u8> {
    (0..=250).cycle().take(len).collect()
}

/// The unspecified address of the family of `other`, with this port.
pub fn any(other: SocketAddr, port: u16) -> SocketAddr {
    let ip = if other.is_ipv4() {
        IpAddr::from(Ipv4Addr::UNSPECIFIED)
    } else {
        Ipv6Addr::UNSPECIFIED.into()
    };
    SocketAddr::new(ip, port)
}

/// A TCP connection, or a connected UDP socket.
pub struct Client {
    /// The socket.
    pub socket: Socket,
    transport: Transport,
}

impl Client {
    /// Connects from any address and port.
    pub fn connect(host: &Host, transport: Transport, to: SocketAddr) -> Result<Self> {
        Self::connect_from(host, transport, any(to, 0), to, ANSWER_TIMEOUT)
    }

    /// Connects from `from`, whose port other clients may share.
    pub fn connect_from(
        host: &Host,
        transport: Transport,
        from: SocketAddr,
        to: SocketAddr,
        timeout: Duration,
    ) -> Result<Self> {
        let kind = if transport == Transport::Tcp { Type::STREAM } else { Type::DGRAM };
        let socket = host.enter(|| Ok(Socket::new(Domain::for_address(to), kind, None)?))?;
        if from != any(to, 0) {
            socket.set_reuse_address(from.port() != 0)?;
            socket.bind(&from.into())?;
        }
        socket.set_read_timeout(Some(timeout))?;
        socket.set_write_timeout(Some(timeout))?;
        if transport == Transport::Tcp {
            socket.set_tcp_nodelay(true)?;
        }
        socket
            .connect_timeout(&to.into(), timeout)
            .with_context(|| format!("{} cannot connect to {to}", host.name))?;
        Ok(Self { socket, transport })
    }

    /// Its own address.
    pub fn local(&self) -> Result<SocketAddr> {
        self.socket.local_addr()?.as_socket().context("not an IP socket")
    }

    /// How many segments TCP has sent again, the SYN included.
    pub fn retransmissions(&self) -> Result<u32> {
        // `tcpi_total_retrans` ends the oldest form of `tcp_info`.
        let (mut info, mut len) = ([0_u32; 26], 104);
        let (fd, to) = (self.socket.as_raw_fd(), info.as_mut_ptr().cast());
        // SAFETY: `to` has room for `len` bytes.
        nix::errno::Errno::result(unsafe {
            libc::getsockopt(fd, libc::SOL_TCP, libc::TCP_INFO, to, &raw mut len)
        })?;
        Ok(info[25])
    }

    /// Asks the server who it is.
    pub fn ask(&self) -> Result<Answer> {
        self.exchange(GREETING)
    }

    /// [`Self::ask`], with this many bytes there and back, which must arrive unchanged.
    pub fn exchange(&self, len: usize) -> Result<Answer> {
        let (mut socket, sent) = (&self.socket, pattern(len));
        let mut back = vec![0; len];
        let answer = if self.transport == Transport::Tcp {
            socket.write_all(&[format!("{len}\n").as_bytes(), &sent].concat())?;
            let (mut reader, mut line) = (BufReader::new(socket), Vec::new());
            reader.read_until(b'\n', &mut line)?;
            reader.read_exact(&mut back)?;
            Answer::parse(&line)?
        } else {
            socket.send(&sent)?;
            let received = socket.read(&mut back)?;
            ensure!(received == len, "sent {len} bytes and got {received} back");
            Answer::parse(&back)?
        };
        ensure!(back[GREETING..] == sent[GREETING..], "the data came back changed");
        Ok(answer)
    }

    /// Closes a TCP connection with a reset, which frees its port at once.
    pub fn abort(self) -> Result<()> {
        // Closing would not do: a child between fork and exec may hold the socket too.
        let nowhere = libc::sockaddr { sa_family: libc::AF_UNSPEC.try_into()?, sa_data: [0; 14] };
        let len = size_of_val(&nowhere).try_into()?;
        // SAFETY: the address is readable for `len` bytes.
        let status = unsafe { libc::connect(self.socket.as_raw_fd(), &raw const nowhere, len) };
        Ok(nix::errno::Errno::result(status).map(drop)?)
    }
}

/// Asks once, over a new connection.
pub fn ask(host: &Host, transport: Transport, to: SocketAddr) -> Result<Answer> {
    let answer = Client::connect(host, transport, to).and_then(|client| client.ask());
    answer.with_context(|| format!("{transport:?} from {} to {to}", host.name))
}

/// What became of a new connection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Fate {
    /// A server answered.
    Answered(Answer),
    /// The client was told that nobody is there.
    Refused,
    /// Nothing came back in time.
    Dropped,
}

impl Fate {
    /// What the outcome of asking amounts to.
    pub fn of(outcome: Result<Answer>) -> Result<Self> {
        let error = match outcome {
            Ok(answer) => return Ok(Self::Answered(answer)),
            Err(error) => error,
        };
        match error.downcast_ref().map(io::Error::kind) {
            Some(ErrorKind::ConnectionRefused) => Ok(Self::Refused),
            // netfilter fails the send of a local socket whose packet it drops.
            Some(ErrorKind::TimedOut | ErrorKind::WouldBlock | ErrorKind::PermissionDenied) => {
                Ok(Self::Dropped)
            }
            _ => Err(error),
        }
    }
}

/// Tries one new connection, and waits for `timeout`.
pub fn fate(host: &Host, transport: Transport, to: SocketAddr, timeout: Duration) -> Result<Fate> {
    Fate::of(
        Client::connect_from(host, transport, any(to, 0), to, timeout)
            .and_then(|client| client.ask()),
    )
}

/// Fails unless a new connection meets with silence.
pub fn expect_dropped(host: &Host, transport: Transport, to: SocketAddr) -> Result<()> {
    match fate(host, transport, to, SILENCE)? {
        Fate::Dropped => Ok(()),
        other => bail!("{transport:?} from {} to {to} should be dropped: {other:?}", host.name),
    }
}

/// Fails unless a new connection is refused.
pub fn expect_refused(host: &Host, transport: Transport, to: SocketAddr) -> Result<()> {
    match fate(host, transport, to, ANSWER_TIMEOUT)? {
        Fate::Refused => Ok(()),
        other => bail!("{transport:?} from {} to {to} should be refused: {other:?}", host.name),
    }
}

/// How many of `count` new connections each server gets.
pub fn spread(
    host: &Host,
    transport: Transport,
    to: SocketAddr,
    count: usize,
) -> Result<BTreeMap<String, usize>> {
    let mut servers = BTreeMap::new();
    for _ in 0..count {
        *servers.entry(ask(host, transport, to)?.server).or_default() += 1;
    }
    Ok(servers)
}

/// Fails unless new connections reach all of these servers and no other. The chance that one is
/// missed by luck is below one in a billion.
pub fn expect_reach(
    host: &Host,
    transport: Transport,
    to: SocketAddr,
    servers: &[&Host],
) -> Result<()> {
    let expected: BTreeSet<_> = servers.iter().map(|server| server.name.clone()).collect();
    let reached: BTreeSet<_> =
        spread(host, transport, to, 24 * servers.len())?.into_keys().collect();
    ensure!(
        reached == expected,
        "{transport:?} from {} to {to} reached {reached:?}, not {expected:?}",
        host.name
    );
    Ok(())
}
