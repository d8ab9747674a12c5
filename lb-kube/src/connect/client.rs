//! The HTTP client. A watch may be silent for minutes, so as in client-go it is TCP keep-alive that
//! holds a balancer's state open, and that tells a quiet connection from a dead one.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result};
use hyper::{
    Request, Uri,
    header::AUTHORIZATION,
    rt::{Read, Write},
};
use hyper_timeout::TimeoutConnector;
use hyper_util::{
    client::{
        legacy::{
            Builder,
            connect::{
                Connection, HttpConnector,
                proxy::{SocksV5, Tunnel},
            },
        },
        proxy::matcher::Matcher,
    },
    rt::{TokioExecutor, TokioTimer},
};
use kube::{
    Client,
    client::{Body, ConfigExt, retry::RetryPolicy},
};
use tower::{BoxError, Service, ServiceBuilder};
use tower_http::decompression::DecompressionLayer;

use super::{tls, token::Token};
use crate::errors::without_causes;

const IDLE: Duration = Duration::from_secs(30);
const INTERVAL: Duration = Duration::from_secs(5);
const PROBES: u32 = 3;

/// As many as client-go makes.
const MOST_RETRIES: u32 = 10;
/// The first and the longest pause before a retry, where the server names none.
const BACK_OFF: [Duration; 2] = [Duration::from_millis(10), Duration::from_millis(100)];

/// A client that sends each request once. It reads the token and the certificates afresh.
pub(crate) fn new_client(mut config: kube::Config) -> Result<Client> {
    let token = Token::take(&mut config.auth_info)?;
    let settings = tls::take_settings(&mut config)?;
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    // Otherwise a connection's first request waits for the server's delayed acknowledgement.
    tcp.set_nodelay(true);
    tcp.set_keepalive(Some(IDLE));
    tcp.set_keepalive_interval(Some(INTERVAL));
    tcp.set_keepalive_retries(Some(PROBES));
    let Some(url) = &config.proxy_url else { return over(tcp, &config, settings, token) };

    let proxy = Matcher::builder().all(url.to_string()).build().intercept(&config.cluster_url);
    let proxy = proxy.filter(|_| !matches!(url.scheme_str(), Some("socks4" | "socks4a")));
    let proxy = proxy.context("the proxy's scheme is not http, https or socks5")?;
    if matches!(url.scheme_str(), Some("socks5" | "socks5h")) {
        let mut socks = SocksV5::new(proxy.uri().clone(), tcp);
        if let Some((user, password)) = proxy.raw_auth() {
            socks = socks.with_auth(user.into(), password.into());
        }
        return over(socks, &config, settings, token);
    }
    let mut tunnel = Tunnel::new(proxy.uri().clone(), tls::around(tcp, settings.clone(), None)?);
    if let Some(credentials) = proxy.basic_auth() {
        tunnel = tunnel.with_auth(credentials.clone());
    }
    over(tunnel, &config, settings, token)
}

/// [`new_client`], for a person's commands: it waits and asks again when the server is busy. The
/// agent does that itself, because another server may be the better place to ask.
pub fn retrying_client(config: kube::Config) -> Result<Client> {
    let (namespace, once) = (config.default_namespace.clone(), new_client(config)?);
    let send = move |request| {
        let once = once.clone();
        async move { once.send(request).await.map_err(BoxError::from) }
    };
    let policy = RetryPolicy::new(BACK_OFF[0], BACK_OFF[1], MOST_RETRIES, true)?;
    Ok(Client::new(ServiceBuilder::new().retry(policy).service_fn(send), namespace))
}

fn over<C>(
    connector: C,
    config: &kube::Config,
    settings: rustls::ClientConfig,
    token: Option<Token>,
) -> Result<Client>
where
    C: Service<Uri> + Clone + Send + Sync + 'static,
    C::Response: Connection + Read + Write + Send + Unpin + 'static,
    C::Future: Send + 'static,
    C::Error: Into<BoxError>,
{
    let name = config.tls_server_name.as_deref();
    let mut tls = TimeoutConnector::new(tls::around(connector, settings, name)?);
    tls.set_connect_timeout(config.connect_timeout);
    tls.set_read_timeout(config.read_timeout);
    tls.set_write_timeout(config.write_timeout);
    tls.set_reset_reader_on_write(true);
    let token = token.map(Arc::new);
    let authorize = move |mut request: Request<Body>| {
        request.headers_mut().extend(token.as_ref().map(|it| (AUTHORIZATION, it.current())));
        request
    };
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .layer(DecompressionLayer::new().gzip(!config.disable_compression))
        .map_request(authorize)
        .option_layer(config.auth_layer().map_err(without_causes)?)
        .layer(config.extra_headers_layer().map_err(without_causes)?)
        .map_err(BoxError::from)
        .service(Builder::new(TokioExecutor::new()).pool_timer(TokioTimer::new()).build(tls));
    Ok(Client::new(service, &config.default_namespace))
}
