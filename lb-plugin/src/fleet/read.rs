//! Reads agents' traffic stats, many at a time.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use futures::{Stream, StreamExt, stream};
use http_body_util::{BodyExt, Empty, Limited};
use hyper::{Request, StatusCode, body::Bytes, client::conn::http1, header::HOST};
use hyper_util::rt::TokioIo;
use kube::Client;
use lb_core::traffic_stats::{self, TrafficStats};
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

/// Each agent's number with its traffic stats, in the order in which they come.
pub(super) fn all<'a>(
    agents: impl Iterator<Item = (usize, &'a Agent)> + 'a,
    client: Option<&'a Client>,
) -> impl Stream<Item = (usize, Result<TrafficStats>)> + 'a {
    let wanted = AT_ONCE + OTHER_FILES;
    let files = rlimit::increase_nofile_limit(wanted.into())
        .ok()
        .and_then(|it| it.try_into().ok())
        .unwrap_or(wanted);
    let reads =
        agents.map(move |(number, agent)| async move { (number, one(agent, client).await) });
    stream::iter(reads).buffer_unordered(files.saturating_sub(OTHER_FILES).clamp(1, AT_ONCE).into())
}

async fn one(agent: &Agent, client: Option<&Client>) -> Result<TrafficStats> {
    let seconds = if matches!(agent, Agent::Direct(_)) { 3 } else { 10 };
    let read = async {
        match agent {
            Agent::Direct(address) => get(TcpStream::connect(address.as_str()).await?).await,
            Agent::Forwarded(pod) => {
                forwarded(pod, client.context("there is no API server")?).await
            }
        }
    };
    timeout(Duration::from_secs(seconds), read)
        .await
        .map_err(|_| anyhow!("no answer in {seconds} s"))?
}

async fn forwarded(pod: &AgentPod, client: &Client) -> Result<TrafficStats> {
    let mut first_fault = None;
    for port in &pod.ports {
        let mut tunnel = pod
            .api(client.clone())
            .portforward(&pod.name.name, &[*port])
            .await
            .map_err(api::failure)
            .context("no port-forward")?;
        let outcome =
            get(tunnel.take_stream(*port).context("the port-forward has no stream")?).await;
        tunnel.abort();
        match outcome {
            Ok(traffic_stats) => return Ok(traffic_stats),
            Err(fault) => {
                _ = first_fault
                    .get_or_insert(fault.context(format!("on its loopback port {port}")));
            }
        }
    }
    Err(first_fault.context("it has no metrics port")?)
}

async fn get(stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) -> Result<TrafficStats> {
    let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
    let request =
        Request::get(traffic_stats::PATH).header(HOST, "localhost").body(Empty::<Bytes>::new())?;
    let exchange = async move {
        let (head, body) = sender.send_request(request).await?.into_parts();
        match head.status {
            StatusCode::OK => {}
            StatusCode::NOT_FOUND => {
                bail!(
                    "it has no {}, and so is kube-proxy or an earlier release",
                    traffic_stats::PATH
                )
            }
            status => bail!("it answers {status}"),
        }
        let body = Limited::new(body, LARGEST).collect().await.map_err(|it| anyhow!(it))?;
        serde_json::from_slice(&body.to_bytes()).context("its answer is not an agent's")
    };
    // The connection ends once the sender has been dropped.
    futures::join!(exchange, connection).0
}
