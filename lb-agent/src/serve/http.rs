//! A small HTTP listener that waits for its port, and that no client can hold up.

use std::{
    collections::VecDeque,
    convert::Infallible,
    io,
    net::{Ipv6Addr, SocketAddr},
    time::Duration,
};

use bytes::Bytes;
use http_body_util::Full;
use hyper::{
    Request, Response, StatusCode,
    header::{CONTENT_TYPE, HeaderValue, X_CONTENT_TYPE_OPTIONS},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::{TokioIo, TokioTimer};
use log::{info, warn};
use socket2::{Domain, Socket, Type};
use tokio::{
    net::TcpListener,
    task::{AbortHandle, JoinSet},
    time::sleep,
};

const BIND_RETRY: Duration = Duration::from_secs(1);
const ACCEPT_RETRY: Duration = Duration::from_millis(50);
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
/// Beyond this the oldest connection is closed, so idle clients cannot use up our descriptors.
const MAX_CONNECTIONS: usize = 256;
const MAX_REQUEST_BYTES: usize = 16 * 1024;

pub(super) type Reply = Response<Full<Bytes>>;

pub(super) fn reply(status: StatusCode, content_type: &'static str, body: String) -> Reply {
    let mut reply = Response::new(body.into());
    *reply.status_mut() = status;
    reply.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    reply.headers_mut().insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    reply
}

pub(super) fn text_reply(status: StatusCode, body: String) -> Reply {
    reply(status, "text/plain; charset=utf-8", body)
}

pub(super) fn not_found() -> Reply {
    text_reply(StatusCode::NOT_FOUND, "404 page not found\n".into())
}

/// What the unspecified address stands for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stack {
    /// Every address of its family.
    Single,
    /// Every address of both, as it does in Go.
    Dual,
}

fn bind(address: SocketAddr, stack: Stack) -> io::Result<TcpListener> {
    let listen = |address: SocketAddr| {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
        if address.is_ipv6() {
            socket.set_only_v6(stack == Stack::Single)?;
        }
        socket.set_reuse_address(true)?;
        socket.bind(&address.into())?;
        socket.listen(1024)?;
        TcpListener::from_std(socket.into())
    };
    if stack == Stack::Dual && address.ip().is_unspecified() {
        match listen((Ipv6Addr::UNSPECIFIED, address.port()).into()) {
            Err(error) if error.raw_os_error() == Some(libc::EAFNOSUPPORT) => {}
            result => return result,
        }
    }
    listen(address)
}

/// Answers every request from its path, until the future is dropped.
pub(super) async fn serve(
    address: SocketAddr,
    stack: Stack,
    purpose: String,
    answer: impl Fn(&str) -> Reply + Clone + Send + Sync + 'static,
) {
    let mut has_failed = false;
    let listener = loop {
        match bind(address, stack) {
            Ok(listener) => break listener,
            Err(error) if !has_failed => {
                warn!("cannot listen on {address} for {purpose}, retrying: {error}");
            }
            Err(_) => {}
        }
        has_failed = true;
        sleep(BIND_RETRY).await;
    };
    if has_failed {
        info!("listening on {address} for {purpose}");
    }

    let mut connections = JoinSet::new();
    let mut by_age = VecDeque::<AbortHandle>::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(ACCEPT_RETRY).await;
            continue;
        };
        while connections.try_join_next().is_some() {}
        by_age.retain(|connection| !connection.is_finished());
        if by_age.len() >= MAX_CONNECTIONS
            && let Some(oldest) = by_age.pop_front()
        {
            oldest.abort();
        }
        let answer = answer.clone();
        let service = service_fn(move |request: Request<_>| {
            std::future::ready(Ok::<_, Infallible>(answer(request.uri().path())))
        });
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT);
        http.max_buf_size(MAX_REQUEST_BYTES).title_case_headers(true).half_close(true);
        by_age.push_back(connections.spawn(http.serve_connection(TokioIo::new(stream), service)));
    }
}
