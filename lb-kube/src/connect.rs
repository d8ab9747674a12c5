//! Where the API server is, and who we are to it.

use std::{path::Path, time::Duration};

use anyhow::{Context, Result};
use kube::{
    Client,
    config::{KubeConfigOptions, Kubeconfig},
};
use lb_core::text::printable;

const READ_TIMEOUT: Duration = Duration::from_mins(1);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// The settings of a kubeconfig file, or else of the pod that we run in.
pub async fn client_config(kubeconfig: Option<&Path>) -> Result<kube::Config> {
    if kubeconfig.is_some() {
        return user_config(kubeconfig, None).await;
    }
    in_pod().context("cannot use the pod's service account (outside a pod, pass --kubeconfig)")
}

/// The settings that kubectl would use: a file's, else `$KUBECONFIG`'s or the user's, else the pod's.
pub(crate) async fn user_config(
    kubeconfig: Option<&Path>,
    context: Option<String>,
) -> Result<kube::Config> {
    let (file, which) =
        match (kubeconfig.map_or_else(Kubeconfig::read, Kubeconfig::read_from), kubeconfig) {
            (file, Some(path)) => (file, path.display().to_string()),
            (Err(_), None)
                if context.is_none()
                    && let Ok(config) = in_pod() =>
            {
                return Ok(config);
            }
            (file, None) => (file, "of this user (pass --kubeconfig, or -f to read files)".into()),
        };
    async {
        let options = KubeConfigOptions { context, ..KubeConfigOptions::default() };
        let config =
            kube::Config::from_custom_kubeconfig(file.map_err(without_causes)?, &options).await;
        complete(config.map_err(without_causes)?)
    }
    .await
    .with_context(|| format!("cannot use the kubeconfig {which}"))
}

fn in_pod() -> Result<kube::Config> {
    complete(
        kube::Config::incluster()
            .or_else(|_| kube::Config::incluster_dns())
            .map_err(without_causes)?,
    )
}

fn complete(mut config: kube::Config) -> Result<kube::Config> {
    config.connect_timeout = Some(CONNECT_TIMEOUT);
    config.read_timeout = Some(READ_TIMEOUT);
    config.reset_reader_on_write = true;
    // Retrying is our business: another server may be the better place for it.
    config.default_retry = false;
    // No certificate is checked then, and an image may have no authorities to load.
    if config.accept_invalid_certs {
        config.root_cert.get_or_insert_default();
    }
    // Bad certificates are found out here. A credential plugin is not run for that.
    let mut trial = config.clone();
    trial.auth_info.exec = None;
    new_client(trial).map(|_| config)
}

/// Reads the token and the certificates afresh.
pub(crate) fn new_client(config: kube::Config) -> Result<Client> {
    Client::try_from(config).map_err(without_causes)
}

/// kube's errors repeat their causes in their own text, and may quote a file that holds a token.
pub(super) fn without_causes(error: impl std::error::Error) -> anyhow::Error {
    anyhow::anyhow!("{}", printable(error.to_string().lines().next().unwrap_or_default()))
}

/// A failed request in one line, with its first cause said once.
pub fn describe(error: impl Into<anyhow::Error>) -> String {
    let error = error.into();
    let (what, cause) = (error.to_string(), error.root_cause().to_string());
    printable(&if what.contains(&cause) { what } else { format!("{what}: {cause}") })
}
