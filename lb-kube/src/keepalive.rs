//! A client for watches. One may be silent for minutes, so as in client-go it is TCP keep-alive that
//! holds a balancer's state open, and that tells a quiet connection from a dead one.

use std::time::Duration;

use anyhow::Result;
use hyper_timeout::TimeoutConnector;
use hyper_util::{
    client::legacy::{Builder, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};
use kube::{Client, client::ConfigExt};
use tower::{BoxError, ServiceBuilder};
use tower_http::decompression::DecompressionLayer;

use crate::connect::{new_client, without_causes};

const IDLE: Duration = Duration::from_secs(30);
const INTERVAL: Duration = Duration::from_secs(5);
const PROBES: u32 = 3;

/// Reads the token and the certificates afresh.
pub(crate) fn client(config: kube::Config) -> Result<Client> {
    // kube has no way to give its connector for proxies such a setting.
    if config.proxy_url.is_some() {
        return new_client(config);
    }
    build(&config).map_err(without_causes)
}

fn build(config: &kube::Config) -> kube::Result<Client> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    // Otherwise a connection's first request waits for the server's delayed acknowledgement.
    tcp.set_nodelay(true);
    tcp.set_keepalive(Some(IDLE));
    tcp.set_keepalive_interval(Some(INTERVAL));
    tcp.set_keepalive_retries(Some(PROBES));
    let mut tls = TimeoutConnector::new(config.rustls_https_connector_with_connector(tcp)?);
    tls.set_connect_timeout(config.connect_timeout);
    tls.set_read_timeout(config.read_timeout);
    tls.set_reset_reader_on_write(true);
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .layer(DecompressionLayer::new().gzip(!config.disable_compression))
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(Builder::new(TokioExecutor::new()).pool_timer(TokioTimer::new()).build(tls));
    Ok(Client::new(service, &config.default_namespace))
}
