//! An HTTP relay in front of the API server, which notes each request and can misbehave.

use std::{
    io::{self, BufRead, BufReader, Write},
    net::{IpAddr, SocketAddr, TcpListener, TcpStream},
    sync::{Arc, Mutex, PoisonError},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use lb_tests::api::PROXY_PORT;

/// What to do with a request.
pub(crate) enum Treatment {
    Forward,
    Delay(Duration),
    /// With this status, and these header lines.
    Refuse(u16, &'static str),
}

#[derive(Clone, Debug)]
pub(crate) struct Request {
    pub at: Instant,
    /// Its first line and its headers, in lower case.
    pub head: String,
}

pub(crate) struct Relay {
    pub address: SocketAddr,
    seen: Arc<Mutex<Vec<Request>>>,
}

fn relay(mut client: &TcpStream, treat: impl FnOnce(&Request) -> Treatment) -> io::Result<()> {
    let lines =
        BufReader::new(client).lines().map_while(Result::ok).take_while(|it| !it.is_empty());
    let head = lines.collect::<Vec<_>>().join("\r\n");
    match treat(&Request { at: Instant::now(), head: head.to_lowercase() }) {
        Treatment::Forward => {}
        Treatment::Delay(time) => thread::sleep(time),
        Treatment::Refuse(code, headers) => {
            let body = format!(
                r#"{{"kind":"Status","status":"Failure","message":"refused","code":{code}}}"#
            );
            let len = body.len();
            return write!(
                client,
                "HTTP/1.1 {code} No\r\nConnection: close\r\nContent-Length: {len}\r\n{headers}\r\n{body}"
            );
        }
    }
    let mut server = TcpStream::connect(("127.0.0.1", PROXY_PORT))?;
    write!(server, "{head}\r\nConnection: close\r\n\r\n")?;
    io::copy(&mut server, &mut client).map(drop)
}

impl Relay {
    pub(crate) fn start(
        ip: IpAddr,
        treat: impl Fn(&Request) -> Treatment + Send + Sync + 'static,
    ) -> Result<Self> {
        let (listener, seen) = (TcpListener::bind((ip, 0))?, Arc::<Mutex<Vec<_>>>::default());
        let this = Self { address: listener.local_addr()?, seen: Arc::clone(&seen) };
        let treat = Arc::new(move |request: &Request| {
            seen.lock().unwrap_or_else(PoisonError::into_inner).push(request.clone());
            treat(request)
        });
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let treat = Arc::clone(&treat);
                thread::spawn(move || relay(&client, |request| treat(request)));
            }
        });
        Ok(this)
    }

    /// The agent's flag for it.
    pub(crate) fn flag(&self) -> String {
        format!("--api-server=http://{}", self.address)
    }

    pub(crate) fn seen(&self) -> Vec<Request> {
        self.seen.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }
}
