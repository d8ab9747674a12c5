//! Where the API server is, and who we are to it.

use std::{path::Path, time::Duration};

use anyhow::{Context, Result};
use kube::{
    Client,
    config::{KubeConfigOptions, Kubeconfig},
};

use crate::text::printable;

const READ_TIMEOUT: Duration = Duration::from_mins(1);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// The settings of a kubeconfig file, or else of the pod that we run in.
pub async fn client_config(kubeconfig: Option<&Path>) -> Result<kube::Config> {
    let complete = |mut config: kube::Config| {
        config.connect_timeout = Some(CONNECT_TIMEOUT);
        config.read_timeout = Some(READ_TIMEOUT);
        config.reset_reader_on_write = true;
        // Retrying is our business: another server may be the better place for it.
        config.default_retry = false;
        new_client(config.clone()).map(|_| config)
    };
    let Some(path) = kubeconfig else {
        return kube::Config::incluster()
            .or_else(|_| kube::Config::incluster_dns())
            .map_err(without_causes)
            .and_then(complete)
            .context("cannot use the pod's service account (outside a pod, pass --kubeconfig)");
    };
    async {
        let file = Kubeconfig::read_from(path).map_err(without_causes)?;
        let config =
            kube::Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await;
        complete(config.map_err(without_causes)?)
    }
    .await
    .with_context(|| format!("cannot use the kubeconfig {}", path.display()))
}

/// Reads the token and the certificates afresh.
pub fn new_client(config: kube::Config) -> Result<Client> {
    Client::try_from(config).map_err(without_causes)
}

/// kube's errors repeat their causes in their own text, and may quote a file that holds a token.
fn without_causes(error: impl std::error::Error) -> anyhow::Error {
    anyhow::anyhow!("{}", printable(error.to_string().lines().next().unwrap_or_default()))
}

/// A failed request in one line, with its first cause said once.
pub fn describe(error: impl Into<anyhow::Error>) -> String {
    let error = error.into();
    let (what, cause) = (error.to_string(), error.root_cause().to_string());
    printable(&if what.contains(&cause) { what } else { format!("{what}: {cause}") })
}
