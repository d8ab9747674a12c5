//! Sends requests to one API server, and moves on to the next when that fails. A watch goes on from
//! where it was, so a failover costs no list.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use anyhow::{Result, anyhow};
use futures::StreamExt;
use http_body_util::{BodyStream, StreamBody, combinators::UnsyncBoxBody};
use hyper::{Request, Response, StatusCode, Uri, body::Bytes};
use kube::{Client, client::Body};
use log::{info, warn};
use tokio::{sync::watch, time::timeout};

use super::{describe, new_client};

/// An idle watch looks the same whether its server is there or not, so the server is asked.
const HEARTBEAT: Duration = Duration::from_secs(10);
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone)]
struct Connection {
    /// How many times we have moved on.
    turn: usize,
    client: Client,
}

pub struct Servers {
    config: kube::Config,
    urls: Vec<Uri>,
    current: watch::Sender<Connection>,
    /// For each of the three watches, whether the current server has taken its last request.
    watching: [AtomicBool; 3],
}

fn client_of(config: &kube::Config, url: &Uri) -> Result<Client> {
    let mut config = config.clone();
    config.cluster_url = url.clone();
    new_client(config)
}

impl Servers {
    /// With no `urls`, the one in `config` is used.
    pub fn new(config: kube::Config, urls: &[Uri]) -> Result<Arc<Self>> {
        let urls = if urls.is_empty() { vec![config.cluster_url.clone()] } else { urls.to_vec() };
        let client = client_of(&config, &urls[0])?;
        info!("using the API server at {}", urls[0]);
        let current = watch::Sender::new(Connection { turn: 0, client });
        Ok(Arc::new(Self { config, urls, current, watching: Default::default() }))
    }

    /// Whether every watch is being served.
    pub fn is_watching(&self) -> bool {
        self.watching.iter().all(|it| it.load(Ordering::Relaxed))
    }

    /// The clients of the three watches.
    pub(super) fn clients(self: &Arc<Self>) -> [Client; 3] {
        [0, 1, 2].map(|watch| {
            let servers = Arc::clone(self);
            let send = move |request| Arc::clone(&servers).send(watch, request);
            Client::new(tower::service_fn(send), "default")
        })
    }

    async fn send(
        self: Arc<Self>,
        watch: usize,
        request: Request<Body>,
    ) -> Result<Response<UnsyncBoxBody<Bytes, kube::Error>>> {
        let mut moves = self.current.subscribe();
        let Connection { turn, client } = moves.borrow_and_update().clone();
        self.watching[watch].store(false, Ordering::Relaxed);
        let outcome = tokio::select! {
            outcome = client.send(request) => outcome,
            _ = moves.changed() => return Err(anyhow!("the server has failed")),
        };
        let response = outcome.map_err(|error| {
            self.move_on(turn);
            anyhow!("{}", describe(error))
        })?;
        let status = response.status();
        // A new client reads the token again, which may be all that a refusal needs.
        if status.is_server_error() || status == StatusCode::UNAUTHORIZED {
            self.move_on(turn);
        }
        self.watching[watch].store(status.is_success(), Ordering::Relaxed);
        let given_up = async move {
            if status.is_success() {
                drop(moves.changed().await);
            } else {
                std::future::pending::<()>().await;
            }
        };
        Ok(response.map(|body| {
            UnsyncBoxBody::new(StreamBody::new(BodyStream::new(body).take_until(given_up)))
        }))
    }

    /// Gives up on the server of this turn, unless another request already has.
    fn move_on(&self, turn: usize) {
        if self.current.borrow().turn != turn {
            return;
        }
        let url = &self.urls[(turn + 1) % self.urls.len()];
        match client_of(&self.config, url) {
            Ok(client) => {
                if self.urls.len() > 1 {
                    info!("trying the API server at {url}");
                }
                self.watching.iter().for_each(|it| it.store(false, Ordering::Relaxed));
                self.current.send_replace(Connection { turn: turn + 1, client });
            }
            Err(error) => warn!("cannot read the credentials again: {error:#}"),
        }
    }

    /// Calls `alive` each time that the server answers while every watch is served. It never returns.
    pub async fn heartbeat(&self, alive: impl Fn()) {
        loop {
            tokio::time::sleep(HEARTBEAT).await;
            let Connection { turn, client } = self.current.borrow().clone();
            let mut request = Request::new(Body::empty());
            *request.uri_mut() = Uri::from_static("/version");
            // Any answer will do. Its body is read so that the connection can be used again.
            let ask = async { client.send(request).await?.into_body().collect_bytes().await };
            match timeout(HEARTBEAT_TIMEOUT, ask).await {
                Ok(Ok(_)) if self.is_watching() => alive(),
                Ok(Ok(_)) => {}
                _ => {
                    if self.is_watching() {
                        warn!("the API server has stopped answering");
                    }
                    self.move_on(turn);
                }
            }
        }
    }
}
