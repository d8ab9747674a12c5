//! Reads what agents have counted, many at a time.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use futures::{Stream, StreamExt, stream};
use http_body_util::{BodyExt, Empty, Limited};
use hyper::{Request, StatusCode, body::Bytes, client::conn::http1, header::HOST};
use hyper_util::rt::TokioIo;
use kube::Client;
use serde::de::DeserializeOwned;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    time::timeout,
};

use super::{Agent, pods::AgentPod};
use crate::api;

const AT_ONCE: u16 = 256;
/// For the files that are open besides.
const OTHER_FILES: u16 = 32;
/// Several times what full tables come to.
const LARGEST: usize = 64 << 20;

/// Each agent's number with what it has at `path`, in the order in which they come.
pub(crate) fn all<'a, T: DeserializeOwned + 'a>(
    agents: impl Iterator<Item = (usize, &'a Agent)> + 'a,
    client: Option<&'a Client>,
    path: &'a str,
) -> impl Stream<Item = (usize, Result<T>)> + 'a {
    let wanted = AT_ONCE + OTHER_FILES;
    let files = rlimit::increase_nofile_limit(wanted.into())
        .ok()
        .and_then(|it| it.try_into().ok())
        .unwrap_or(wanted);
    let reads =
        agents.map(move |(number, agent)| async move { (number, one(agent, client, path).await) });
    stream::iter(reads).buffer_unordered(files.saturating_sub(OTHER_FILES).clamp(1, AT_ONCE).into())
}

async fn one<T: DeserializeOwned>(agent: &Agent, client: Option<&Client>, path: &str) -> Result<T> {
    let seconds = if matches!(agent, Agent::Direct(_)) { 3 } else { 10 };
    let read = async {
        match agent {
            Agent::Direct(address) => get(TcpStream::connect(address.as_str()).await?, path).await,
            Agent::Forwarded(pod) => {
                forwarded(pod, client.context("there is no API server")?, path).await
            }
        }
    };
    timeout(Duration::from_secs(seconds), read)
        .await
        .map_err(|_| anyhow!("no answer in {seconds} s"))?
}

async fn forwarded<T: DeserializeOwned>(pod: &AgentPod, client: &Client, path: &str) -> Result<T> {
    let mut first_fault = None;
    for port in &pod.ports {
        let mut tunnel = pod
            .api(client.clone())
            .portforward(&pod.name.name, &[*port])
            .await
            .map_err(api::failure)
            .context("no port-forward")?;
        let outcome =
            get(tunnel.take_stream(*port).context("the port-forward has no stream")?, path).await;
        tunnel.abort();
        match outcome {
            Ok(answer) => return Ok(answer),
            Err(fault) => {
                _ = first_fault
                    .get_or_insert(fault.context(format!("on its loopback port {port}")));
            }
        }
    }
    Err(first_fault.context("it has no metrics port")?)
}

async fn get<T: DeserializeOwned>(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    path: &str,
) -> Result<T> {
    let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
    let request = Request::get(path).header(HOST, "localhost").body(Empty::<Bytes>::new())?;
    let exchange = async move {
        let (head, body) = sender.send_request(request).await?.into_parts();
        match head.status {
            StatusCode::OK => {}
            StatusCode::NOT_FOUND => {
                bail!("it has no {path}, and so is kube-proxy or an earlier release")
            }
            status => bail!("it answers {status}"),
        }
        let body = Limited::new(body, LARGEST).collect().await.map_err(|it| anyhow!(it))?;
        serde_json::from_slice(&body.to_bytes()).context("its answer is not an agent's")
    };
    // The connection ends once the sender has been dropped.
    futures::join!(exchange, connection).0
}
