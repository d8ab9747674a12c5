//! Servers whose speed a test sets, and clients that do not wait for one another.

use std::{
    io,
    net::{Ipv6Addr, SocketAddr, TcpListener},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use serde_json::{Value, json};
use socket2::SockRef;

use crate::{
    host::Host,
    traffic::{self, Fate, Transport, fate},
};

/// The port that they listen on.
pub const PORT: u16 = 8081;
/// How long a healthy one takes.
pub const USUAL: Duration = Duration::from_millis(5);
/// One that takes this long only reads, and closes when its client does.
pub const NEVER: Duration = Duration::from_millis(u64::MAX);
const TIMEOUT: Duration = Duration::from_millis(2500);

/// For the slices of a Service that has them as its endpoints.
pub fn ports() -> Value {
    json!([{ "name": "tcp", "protocol": "TCP", "port": PORT }])
}

/// A TCP server that waits before each answer, until the process ends.
pub struct Server(Arc<AtomicU64>);

impl Server {
    /// It takes the [`USUAL`] time at first.
    pub fn start(host: &Host) -> Result<Self> {
        let listener = host.enter(|| Ok(TcpListener::bind((Ipv6Addr::UNSPECIFIED, PORT))?))?;
        SockRef::from(&listener).listen(4096)?;
        let (server, name) = (Self(Arc::default()), host.name.clone());
        let millis = Arc::clone(&server.0);
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let (name, delay) =
                    (name.clone(), Duration::from_millis(millis.load(Ordering::Relaxed)));
                if delay == NEVER {
                    thread::spawn(move || io::copy(&mut &stream, &mut io::sink()));
                } else {
                    thread::spawn(move || traffic::echo(&name, &stream, delay));
                }
            }
        });
        server.take(USUAL);
        Ok(server)
    }

    /// How long it takes from its next connection on.
    pub fn take(&self, delay: Duration) {
        self.0.store(delay.as_millis().try_into().unwrap_or(u64::MAX), Ordering::Relaxed);
    }
}

/// What became of one request.
pub struct Outcome {
    /// Who has answered it.
    pub server: Option<String>,
    /// How long that took.
    pub time: Duration,
}

/// Opens `rate` connections a second for so many `seconds`, each for one request.
pub fn requests(from: &Host, to: SocketAddr, rate: u32, seconds: u32) -> Result<Vec<Outcome>> {
    let (start, request) = (Instant::now(), || {
        let start = Instant::now();
        let server = match fate(from, Transport::Tcp, to, TIMEOUT)? {
            Fate::Answered(answer) => Some(answer.server),
            Fate::Refused | Fate::Dropped => None,
        };
        Ok(Outcome { server, time: start.elapsed() })
    });
    thread::scope(|scope| {
        let send = |number| {
            thread::sleep((Duration::from_secs(1) * number / rate).saturating_sub(start.elapsed()));
            scope.spawn(request)
        };
        let all: Vec<_> = (0..rate * seconds).map(send).collect();
        all.into_iter().map(|it| it.join().ok().context("a client has panicked")?).collect()
    })
}

/// The share of the requests that one of these hosts has answered.
pub fn share(outcomes: &[Outcome], hosts: &[&Host]) -> f64 {
    let is_theirs = |it: &Outcome| hosts.iter().any(|host| it.server.as_ref() == Some(&host.name));
    let count = |is_counted: &dyn Fn(&Outcome) -> bool| {
        outcomes.iter().map(|it| f64::from(is_counted(it))).sum::<f64>()
    };
    count(&is_theirs) / count(&|_| true)
}

/// The time that so many in a hundred requests have not exceeded.
pub fn percentile(outcomes: &[Outcome], percent: usize) -> Duration {
    let mut times: Vec<_> = outcomes.iter().map(|it| it.time).collect();
    times.sort_unstable();
    times.get(times.len() * percent / 100).copied().unwrap_or_default()
}
