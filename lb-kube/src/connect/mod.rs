//! Where the API server is, and who we are to it.

mod client;
mod kubeconfig;
mod proxy;
mod tls;
mod token;

use std::{path::Path, time::Duration};

use anyhow::{Context, Result};
use hyper::Uri;

pub use self::client::retrying_client;
use self::proxy::Proxy;
pub(crate) use self::{client::new_client, proxy::port_of};
use crate::errors::without_causes;

const READ_TIMEOUT: Duration = Duration::from_mins(1);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// How to reach a cluster.
pub struct ClientConfig {
    usual: kube::Config,
    proxy: Proxy,
}

impl ClientConfig {
    fn new(mut usual: kube::Config, proxy: Proxy) -> Result<Self> {
        usual.connect_timeout = Some(CONNECT_TIMEOUT);
        usual.read_timeout = Some(READ_TIMEOUT);
        // No certificate is checked then, and an image may have no authorities to load.
        if usual.accept_invalid_certs {
            usual.root_cert.get_or_insert_default();
        }
        // Bad certificates are found out here. A credential plugin is not run for that.
        let mut trial = usual.clone();
        trial.auth_info.exec = None;
        new_client(trial).map(|_| Self { usual, proxy })
    }

    /// The address that the kubeconfig or the pod names.
    pub(crate) const fn server(&self) -> &Uri {
        &self.usual.cluster_url
    }

    /// The settings for one of the cluster's API servers.
    pub(crate) fn for_server(&self, url: &Uri) -> Result<kube::Config> {
        let mut config = self.usual.clone();
        (config.cluster_url, config.proxy_url) = (url.clone(), self.proxy.for_server(url)?);
        Ok(config)
    }
}

/// The settings of a kubeconfig file, or else of the pod that we run in.
pub fn client_config(kubeconfig: Option<&Path>) -> Result<ClientConfig> {
    if kubeconfig.is_some() {
        return user_config(kubeconfig, None);
    }
    in_pod().context("cannot use the pod's service account (outside a pod, pass --kubeconfig)")
}

/// The settings that kubectl would use: a file's, else `$KUBECONFIG`'s or the user's, else the pod's.
pub(crate) fn user_config(path: Option<&Path>, context: Option<&str>) -> Result<ClientConfig> {
    let context = context.filter(|it| !it.is_empty());
    let file = path.map_or_else(kubeconfig::read_users, kubeconfig::read);
    if path.is_none()
        && context.is_none()
        && !file.as_ref().is_ok_and(|it| it.current_context.is_some())
        && let Ok(config) = in_pod()
    {
        return Ok(config);
    }
    file.and_then(|file| kubeconfig::select(file, context))
        .and_then(|(config, proxy)| ClientConfig::new(config, proxy))
        .with_context(|| match path {
            Some(path) => format!("cannot use the kubeconfig {}", path.display()),
            None => {
                "cannot use the kubeconfig of this user (pass --kubeconfig, or -f to read files)"
                    .into()
            }
        })
}

fn in_pod() -> Result<ClientConfig> {
    let config = kube::Config::incluster().or_else(|_| kube::Config::incluster_dns());
    ClientConfig::new(config.map_err(without_causes)?, Proxy::None)
}
