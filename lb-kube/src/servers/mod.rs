//! Sends requests to one API server, and moves on to the next when that fails. A watch goes on from
//! where it was, so a failover costs no list.

mod freshness;
mod near;

use std::{
    net::IpAddr,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use futures::StreamExt;
use http_body_util::{BodyStream, StreamBody, combinators::UnsyncBoxBody};
use hyper::{Request, Response, StatusCode, Uri, body::Bytes, header::HOST};
use kube::{Client, client::Body};
use log::{info, warn};
use tokio::{
    net::lookup_host,
    sync::{Notify, watch},
    time::{Instant, sleep, sleep_until, timeout},
};

use crate::{
    ClientConfig,
    connect::{new_client, port_of},
    describe, pause,
};

/// An idle watch looks the same whether its server is there or not, so the server is asked.
const HEARTBEAT: Duration = Duration::from_secs(10);
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(5);
/// Longer than any watch: where nothing changes, a server does not even send bookmarks.
const READ_TIMEOUT: Duration = Duration::from_mins(11);
/// How long a list may be silent on a server that has been given up, if there is another server and
/// if not. A busy server is slow at everything, and starting again would only add to its work.
const LIST_PATIENCE: [Duration; 2] = [Duration::from_secs(15), Duration::from_mins(1)];
/// As in client-go, a request is sent again this often when told to wait, before it has failed.
const MOST_RETRIES: usize = 10;
/// A longer pause is a reason to try another server.
const SHORT_PAUSE: Duration = Duration::from_secs(5);
/// A watch that ends sooner than this has failed.
const SHORTEST_WATCH: Duration = Duration::from_secs(1);
/// A server that could not be reached may answer with errors for this long after it is back.
const WARM_UP: Duration = Duration::from_secs(30);

/// So many watches come first, without which the agent cannot work.
const VITAL: usize = 3;
/// The first of those are of whole kinds.
const LARGE: usize = 2;

#[derive(Clone)]
struct Connection {
    /// How many times we have moved on.
    turn: usize,
    /// How many times the requests under way were to be given up.
    abandoned: usize,
    /// Its place in the list of servers.
    server: usize,
    client: Client,
}

/// How it is with one of the watches.
#[derive(Clone, Copy)]
struct Progress {
    /// Whether the current server has taken its last request.
    is_served: bool,
    is_listing: bool,
    /// Whether its next list may be out of date.
    may_lag: bool,
    heard_at: Instant,
    watched_at: Option<Instant>,
}

struct State {
    watches: [Progress; 8],
    /// Until when each server is to be left alone.
    paused: Vec<Instant>,
    unreached_at: Option<Instant>,
}

/// Why a connection is given up.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Fault {
    /// The server has refused one request, and may go on serving the others.
    Refusal,
    Silence,
}

/// The API servers, and the connection to the one that is in use.
pub struct Servers {
    config: ClientConfig,
    urls: Vec<Uri>,
    current: watch::Sender<Connection>,
    state: Mutex<State>,
    is_back: Notify,
    is_serving: Notify,
}

fn for_watches(usual: &ClientConfig, url: &Uri) -> Result<kube::Config> {
    let mut config = usual.for_server(url)?;
    config.read_timeout = Some(READ_TIMEOUT);
    Ok(config)
}

/// The settings for a server. A name is resolved for each new connection, and its addresses are
/// tried in order. One that is silent would use up all the time, so after a failure they take turns.
async fn config_for(usual: &ClientConfig, url: &Uri, round: usize) -> Result<kube::Config> {
    let mut config = for_watches(usual, url)?;
    let (host, authority) = url.host().zip(url.authority()).context("the address has no host")?;
    if config.proxy_url.is_some() || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok() {
        return Ok(config);
    }
    let found = timeout(HEARTBEAT_TIMEOUT, lookup_host((host, port_of(url)))).await;
    let mut addresses: Vec<_> = found.into_iter().flatten().flatten().collect();
    addresses.sort_unstable();
    if addresses.len() > 1 {
        let mut parts = url.clone().into_parts();
        parts.authority = Some(addresses[round % addresses.len()].to_string().parse()?);
        config.cluster_url = Uri::from_parts(parts)?;
        config.tls_server_name.get_or_insert_with(|| host.into());
        config.headers.push((HOST, authority.as_str().parse()?));
    }
    Ok(config)
}

impl Servers {
    /// With no `urls`, the one in `config` is used. Each agent begins with a random one.
    pub fn new(config: ClientConfig, urls: &[Uri]) -> Result<Arc<Self>> {
        let urls = if urls.is_empty() { vec![config.server().clone()] } else { urls.to_vec() };
        let (server, now) = (fastrand::usize(..urls.len()), Instant::now());
        let client = new_client(for_watches(&config, &urls[server])?)?;
        info!("using the API server at {}", urls[server]);
        let current = watch::Sender::new(Connection { turn: 0, abandoned: 0, server, client });
        let progress = Progress {
            is_served: false,
            is_listing: true,
            may_lag: false,
            heard_at: now,
            watched_at: None,
        };
        let state =
            State { watches: [progress; 8], paused: vec![now; urls.len()], unreached_at: None };
        Ok(Arc::new(Self {
            config,
            urls,
            current,
            state: state.into(),
            is_back: Notify::new(),
            is_serving: Notify::new(),
        }))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether every watch is being served.
    pub fn is_watching(&self) -> bool {
        self.state().watches[..VITAL].iter().all(|it| it.is_served && !it.is_listing)
    }

    pub(super) fn set_listing(&self, watch: usize, is_listing: bool) {
        let progress = &mut self.state().watches[watch];
        progress.is_listing = is_listing;
        progress.may_lag &= is_listing;
    }

    /// For an agent without tables, of which an old list could undo nothing. The watch that follows
    /// brings it up to date.
    pub fn accept_old_first_lists(&self) {
        self.state().watches[..LARGE].iter_mut().for_each(|it| it.may_lag = true);
    }

    /// Waits after a watch has failed, but no longer than until a server that was away is back.
    pub(super) async fn back_off(&self, watch: usize, delay: Duration) {
        let progress =
            Progress { is_served: false, watched_at: None, ..self.state().watches[watch] };
        self.state().watches[watch] = progress;
        drop(timeout(delay, self.is_back.notified()).await);
    }

    /// [`Self::back_off`], for a watch that is not vital. While the others fail it leaves the
    /// server to them, and it asks again as soon as they are served.
    pub(super) async fn back_off_beside(&self, watch: usize, delay: Duration) {
        self.set_listing(watch, false);
        self.state().watches[watch].watched_at = None;
        let until = Instant::now() + delay;
        while self.is_any_served() && Instant::now() < until {
            sleep(SHORTEST_WATCH).await;
        }
    }

    fn is_any_served(&self) -> bool {
        self.state().watches[..VITAL].iter().any(|it| it.is_served)
    }

    /// Returns once a server serves any vital watch.
    pub(super) async fn await_service(&self) {
        while !self.is_any_served() {
            self.is_serving.notified().await;
        }
    }

    /// The client of one of the watches.
    pub(super) fn client(self: &Arc<Self>, watch: usize) -> Client {
        let servers = Arc::clone(self);
        Client::new(tower::service_fn(move |it| Arc::clone(&servers).send(watch, it)), "default")
    }

    /// The current connection, once its server may be asked.
    async fn connection(&self) -> Connection {
        let mut moves = self.current.subscribe();
        loop {
            let connection = moves.borrow_and_update().clone();
            let until = self.state().paused[connection.server];
            if until <= Instant::now() {
                return connection;
            }
            tokio::select! { () = sleep_until(until) => {}, _ = moves.changed() => {} }
        }
    }

    /// Ends when a request that went by `connection` is to be given up.
    async fn abandoned(self: Arc<Self>, watch: usize, connection: Connection) {
        drop(self.current.subscribe().wait_for(|it| it.abandoned != connection.abandoned).await);
        let patience = LIST_PATIENCE[usize::from(self.urls.len() == 1)];
        let goes_on = |it: Progress| it.is_listing && it.heard_at.elapsed() < patience;
        while goes_on(self.state().watches[watch]) {
            sleep(SHORTEST_WATCH).await;
        }
    }

    /// Every request of a watch is a GET.
    async fn send(
        self: Arc<Self>,
        watch: usize,
        request: Request<Body>,
    ) -> Result<Response<UnsyncBoxBody<Bytes, kube::Error>>> {
        let (mut head, _) = request.into_parts();
        let is_watch = head.uri.query().is_some_and(|it| it.contains("watch=true"));
        // Just once: a server that cannot serve the later pages of such a list would fail again.
        let may_lag = !is_watch && std::mem::take(&mut self.state().watches[watch].may_lag);
        head.uri = if may_lag {
            freshness::of_any_age(&head.uri)
        } else {
            freshness::most_recent(&head.uri)
        }?;
        let watched_at = self.state().watches[watch].watched_at.take();
        ensure!(
            watched_at.is_none_or(|it| it.elapsed() > SHORTEST_WATCH),
            "the server ended the watch at once"
        );
        let mut retries = 0..MOST_RETRIES;
        let (connection, response) = loop {
            self.state().watches[watch].is_served = false;
            let connection = self.connection().await;
            self.state().watches[watch].heard_at = Instant::now();
            let outcome = tokio::select! {
                outcome = connection.client.send(Request::from_parts(head.clone(), Body::empty())) => outcome,
                () = Arc::clone(&self).abandoned(watch, connection.clone()) => {
                    return Err(anyhow!("the server has failed"));
                }
            };
            let response = match outcome {
                Ok(response) => response,
                Err(error) => {
                    if watch < VITAL {
                        self.state().unreached_at = Some(Instant::now());
                        self.move_on(&connection, Fault::Refusal).await;
                    }
                    return Err(anyhow!("{}", describe(error)));
                }
            };
            let (status, asked) = (response.status(), pause::asked_by(&response));
            if watch < VITAL || asked.is_some() {
                self.heed(&connection, status, asked).await;
            }
            if asked.is_none() || retries.next().is_none() {
                break (connection, response);
            }
        };
        let is_served = response.status().is_success();
        let progress = &mut self.state().watches[watch];
        (progress.is_served, progress.watched_at) =
            (is_served, (is_served && is_watch).then(Instant::now));
        self.is_serving.notify_waiters();
        let (servers, given_up) =
            (Arc::clone(&self), Arc::clone(&self).abandoned(watch, connection));
        let given_up =
            async move { if is_served { given_up.await } else { std::future::pending().await } };
        Ok(response.map(|body| {
            let frames = BodyStream::new(body)
                .inspect(move |_| servers.state().watches[watch].heard_at = Instant::now());
            UnsyncBoxBody::new(StreamBody::new(frames.take_until(given_up)))
        }))
    }

    /// Acts on a refusal, and on the pause that it asks for.
    async fn heed(&self, connection: &Connection, status: StatusCode, asked: Option<Duration>) {
        if let Some(asked) = asked {
            self.pause(connection.server, asked);
        }
        let is_long = asked > Some(SHORT_PAUSE) && self.urls.len() > 1;
        // A new client reads the token again, which may be all that a refusal needs.
        if is_long || status.is_server_error() || status == StatusCode::UNAUTHORIZED {
            self.move_on(connection, Fault::Refusal).await;
        }
    }

    fn pause(&self, server: usize, asked: Duration) {
        let (pause, mut state) = (pause::with_jitter(asked), self.state());
        if state.paused[server] <= Instant::now() {
            warn!(
                "the API server at {} is busy: leaving it alone for {pause:.1?}",
                self.urls[server]
            );
        }
        state.paused[server] = state.paused[server].max(Instant::now() + pause);
    }

    /// Leaves the current server alone, as it has asked in the middle of a watch.
    pub(super) fn pause_current(&self, asked: Duration) {
        self.pause(self.current.borrow().server, asked);
    }

    /// Gives up on a connection, unless another request already has.
    async fn move_on(&self, from: &Connection, fault: Fault) {
        let (count, now) = (self.urls.len(), Instant::now());
        let others = (1..=count).map(|step| (from.server + step) % count);
        let server =
            others.min_by_key(|it| self.state().paused[*it].max(now)).unwrap_or(from.server);
        self.move_to(server, from, fault).await;
    }

    async fn move_to(&self, server: usize, from: &Connection, fault: Fault) {
        if self.current.borrow().turn != from.turn {
            return;
        }
        let config =
            config_for(&self.config, &self.urls[server], from.turn / self.urls.len()).await;
        let client = match config.and_then(new_client) {
            Ok(client) => client,
            Err(error) => return warn!("cannot read the credentials again: {error:#}"),
        };
        self.current.send_if_modified(|current| {
            if current.turn != from.turn {
                return false;
            }
            if server != from.server {
                info!("trying the API server at {}", self.urls[server]);
            }
            let abandons = server != from.server || fault == Fault::Silence;
            if abandons {
                self.state()
                    .watches
                    .iter_mut()
                    .filter(|it| !it.is_listing)
                    .for_each(|it| it.is_served = false);
            }
            let abandoned = from.abandoned + usize::from(abandons);
            *current = Connection { turn: from.turn + 1, abandoned, server, client };
            true
        });
    }

    /// Calls `alive` each time that the server answers while every watch is served. It never returns.
    pub async fn heartbeat(&self, alive: impl Fn()) {
        loop {
            sleep(HEARTBEAT.mul_f64(1.0 - fastrand::f64() / 4.0)).await;
            let connection = self.connection().await;
            let mut request = Request::new(Body::empty());
            *request.uri_mut() = Uri::from_static("/version");
            // Any answer will do. Its body is read so that the connection can be used again.
            let ask = async {
                let response = connection.client.send(request).await?;
                let asked = pause::asked_by(&response);
                response.into_body().collect_bytes().await.map(|_| asked)
            };
            match timeout(HEARTBEAT_TIMEOUT, ask).await {
                Ok(Ok(Some(asked))) => self.pause(connection.server, asked),
                Ok(Ok(None)) if self.is_watching() => alive(),
                Ok(Ok(None)) => {
                    if self.state().unreached_at.is_some_and(|it| it.elapsed() < WARM_UP) {
                        self.is_back.notify_waiters();
                    }
                }
                _ => {
                    if self.is_watching() {
                        warn!("the API server has stopped answering");
                    }
                    self.state().unreached_at = Some(Instant::now());
                    self.move_on(&connection, Fault::Silence).await;
                }
            }
        }
    }
}
