//! Finds a Prometheus, or anything with its API, and asks it.

use std::{collections::BTreeMap, path::PathBuf, str::FromStr, time::Duration};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::Args;
use http_body_util::{BodyExt, Limited};
use hyper::{
    Request, Uri,
    header::{HeaderName, HeaderValue},
};
use k8s_openapi::api::core::v1::Service;
use kube::{Client, api::ListParams, client::Body};
use lb_core::text::{excerpt, printable};
use lb_kube::Session;
use log::warn;
use serde::Deserialize;
use tokio::time::timeout;

use super::{growth::COUNTING_START, period::Period};
use crate::api;

const LARGEST: usize = 256 << 20;
/// Prometheus gives a query two minutes.
const PATIENCE: Duration = Duration::from_secs(150);
const PATIENCE_IN_A_SEARCH: Duration = Duration::from_secs(5);
const MOST_TRIED: usize = 10;
/// Parts of the names that the usual charts give to what answers queries, the longest memory first.
const SERVERS: [&str; 4] = ["thanos-query", "vmsingle", "victoria-metrics-single", "prometheus"];
const NO_SERVERS: [&str; 7] =
    ["exporter", "operator", "alertmanager", "pushgateway", "adapter", "state-metrics", "grafana"];
const PORTS: [i32; 5] = [9090, 8428, 8429, 10_902, 80];

/// Where a Prometheus is.
#[derive(Clone, Debug)]
enum Place {
    Url {
        url: Uri,
        login: Option<(String, String)>,
    },
    /// The path of a Service on the API server.
    Proxied(String),
}

fn proxied(namespace: &str, service: &str, path: &str) -> String {
    format!("/api/v1/namespaces/{namespace}/services/{service}/proxy{path}")
}

impl FromStr for Place {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let expected = "expected a URL such as http://prometheus:9090, or a Service such as monitoring/prometheus:9090";
        let text = text.trim().trim_end_matches('/');
        if let Some((scheme @ ("http" | "https"), rest)) = text.split_once("://") {
            let host_end = rest.find('/').unwrap_or(rest.len());
            let (login, rest) = rest[..host_end]
                .rfind('@')
                .map_or((None, rest), |at| (Some(&rest[..at]), &rest[at + 1..]));
            let url: Uri = format!("{scheme}://{rest}").parse().ok().context(expected)?;
            ensure!(url.query().is_none() && url.host().is_some_and(|it| !it.is_empty()), expected);
            let decode =
                |it| percent_encoding::percent_decode_str(it).decode_utf8_lossy().into_owned();
            let login = login.map(|it| it.split_once(':').unwrap_or((it, "")));
            return Ok(Self::Url {
                url,
                login: login.map(|(user, password)| (decode(user), decode(password))),
            });
        }
        let (namespace, rest) = text.split_once('/').context(expected)?;
        let (service, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        let is_made_of = |text: &str, more: &str| {
            text.chars().all(|it| it.is_ascii_alphanumeric() || more.contains(it))
        };
        let is_named = !namespace.is_empty() && !service.is_empty();
        ensure!(
            is_named
                && is_made_of(namespace, "-")
                && is_made_of(service, "-:")
                && is_made_of(path, "-_/"),
            expected
        );
        Ok(Self::Proxied(proxied(namespace, service, path)))
    }
}

/// Which Prometheus.
#[derive(Clone, Debug, Args)]
pub(super) struct Locator {
    /// A Prometheus, or anything with its API: a URL, or a Service that is reached through the API server [default: one in the cluster that has the metrics, and else the agents]
    #[arg(long = "prometheus", value_name = "URL|NAMESPACE/SERVICE:PORT")]
    place: Option<Place>,
    /// A header to send to it, such as "X-Scope-OrgID: shop"
    #[arg(long = "prometheus-header", value_name = "NAME: VALUE", requires = "place", value_parser = header)]
    headers: Vec<(HeaderName, HeaderValue)>,
    /// A file with a bearer token for its URL
    #[arg(long = "prometheus-token-file", value_name = "FILE", requires = "place")]
    token_file: Option<PathBuf>,
}

fn header(text: &str) -> Result<(HeaderName, HeaderValue)> {
    let pair = text
        .split_once(':')
        .and_then(|(name, value)| name.trim().parse().ok().zip(value.trim().parse().ok()));
    pair.context("expected a header such as \"X-Scope-OrgID: shop\"")
}

impl Locator {
    pub(super) const fn is_given(&self) -> bool {
        self.place.is_some()
    }

    pub(super) const fn is_url(&self) -> bool {
        matches!(self.place, Some(Place::Url { .. }))
    }

    fn client(&self, url: &Uri, login: Option<&(String, String)>) -> Result<Client> {
        let mut config = kube::Config::new(url.clone());
        let user = &mut config.auth_info;
        if let Some((name, password)) = login {
            (user.username, user.password) = (Some(name.clone()), Some(password.clone().into()));
        }
        if let Some(file) = &self.token_file {
            let read = || lb_kube::file::read(std::fs::File::open(file)?, 1);
            let token =
                read().with_context(|| format!("cannot read the token in {}", file.display()))?;
            ensure!(!token.trim().is_empty(), "{} has no token", file.display());
            user.token = Some(token.trim().into());
        }
        lb_kube::retrying_client(config)
    }
}

/// One series of an answer, with its values by time.
pub(super) struct Series {
    pub labels: BTreeMap<String, String>,
    pub values: Vec<(i64, f64)>,
}

#[derive(Deserialize)]
struct Answer {
    data: Option<Data>,
    /// The API server has its own name for it.
    #[serde(alias = "message")]
    error: Option<String>,
    #[serde(default)]
    warnings: Vec<String>,
}

#[derive(Deserialize)]
struct Data {
    result: Vec<RawSeries>,
}

#[derive(Deserialize)]
struct RawSeries {
    metric: BTreeMap<String, String>,
    value: Option<(f64, String)>,
    #[serde(default)]
    values: Vec<(f64, String)>,
}

pub(super) struct Prometheus {
    /// For people. It has no password.
    pub name: String,
    client: Client,
    prefix: String,
    headers: Vec<(HeaderName, HeaderValue)>,
}

impl Prometheus {
    /// The one that is named, or else one of the cluster's that has the agents' metrics.
    pub(super) async fn find(locator: &Locator, session: Option<&Session>) -> Result<Option<Self>> {
        let (name, client, prefix) = match &locator.place {
            Some(Place::Url { url, login }) => (
                url.to_string().trim_end_matches('/').into(),
                locator.client(url, login.as_ref())?,
                String::new(),
            ),
            place => {
                let client = session.context("there is no cluster")?.client()?;
                let Some(Place::Proxied(path)) = place else { return Self::search(client).await };
                return Ok(Some(Self {
                    headers: locator.headers.clone(),
                    ..Self::behind(client, path.clone())
                }));
            }
        };
        Ok(Some(Self { name, client, prefix, headers: locator.headers.clone() }))
    }

    fn behind(client: Client, prefix: String) -> Self {
        let names: Vec<_> = prefix.split('/').skip(4).step_by(2).take(2).collect();
        Self {
            name: format!("the Service {}", names.join("/")),
            client,
            prefix,
            headers: Vec::new(),
        }
    }

    async fn search(client: Client) -> Result<Option<Self>> {
        let mut paths = Vec::new();
        let take = |service: Service| {
            let [namespace, name] =
                [service.metadata.namespace, service.metadata.name].map(Option::unwrap_or_default);
            let ports = service.spec.and_then(|it| it.ports).unwrap_or_default();
            let rank = SERVERS
                .iter()
                .position(|it| name.contains(it))
                .filter(|_| !NO_SERVERS.iter().any(|it| name.contains(it)));
            let port = PORTS.iter().find(|port| ports.iter().any(|it| it.port == **port));
            paths
                .extend(rank.zip(port).map(|(rank, port)| {
                    (rank, proxied(&namespace, &format!("{name}:{port}"), ""))
                }));
        };
        let services = api::collection("api/v1", None, "services");
        if let Err(error) = api::list(&client, &services, ListParams::default(), take).await {
            warn!("cannot look for a Prometheus: {:#}", api::failure(error));
        }
        paths.sort();
        let query = &format!("count(last_over_time({COUNTING_START}[1h]))");
        let tried = paths.into_iter().take(MOST_TRIED).map(|(_, path)| async {
            let candidate = Self::behind(client.clone(), path);
            let answer = candidate.ask("query", &[("query", query)], PATIENCE_IN_A_SEARCH).await;
            answer.map(|it| (!it.is_empty()).then_some(candidate))
        });
        let (found, faults): (Vec<_>, Vec<_>) =
            futures::future::join_all(tried).await.into_iter().partition(Result::is_ok);
        let found = found.into_iter().flatten().flatten().next();
        faults
            .into_iter()
            .filter_map(Result::err)
            .filter(|_| found.is_none())
            .for_each(|it| warn!("{it:#}"));
        Ok(found)
    }

    /// The value of each series at one time.
    pub(super) async fn at(&self, query: &str, time: i64) -> Result<Vec<Series>> {
        self.ask("query", &[("query", query), ("time", &time.to_string())], PATIENCE).await
    }

    /// Its values at the end of each step of a period.
    pub(super) async fn over(&self, query: &str, period: Period, step: i64) -> Result<Vec<Series>> {
        let [start, end, step] = [period.start + step, period.end, step].map(|it| it.to_string());
        self.ask(
            "query_range",
            &[("query", query), ("start", &start), ("end", &end), ("step", &step)],
            PATIENCE,
        )
        .await
    }

    async fn ask(
        &self,
        path: &str,
        fields: &[(&str, &str)],
        patience: Duration,
    ) -> Result<Vec<Series>> {
        let answer = timeout(patience, self.exchange(path, fields)).await;
        let answer = answer.unwrap_or_else(|_| Err(anyhow!("no answer in {patience:?}")));
        answer.with_context(|| format!("cannot ask the Prometheus at {}", printable(&self.name)))
    }

    async fn exchange(&self, path: &str, fields: &[(&str, &str)]) -> Result<Vec<Series>> {
        let fields = form_urlencoded::Serializer::new(String::new()).extend_pairs(fields).finish();
        let mut request =
            Request::get(format!("{}/api/v1/{path}?{fields}", self.prefix)).body(Body::empty())?;
        request.headers_mut().extend(self.headers.iter().cloned());
        let (head, body) = self.client.send(request).await.map_err(api::failure)?.into_parts();
        let body =
            Limited::new(body, LARGEST).collect().await.map_err(|it| anyhow!(it))?.to_bytes();
        let series = match serde_json::from_slice(&body) {
            Ok(Answer { data: Some(data), warnings, .. }) => {
                warnings.iter().take(3).for_each(|it| {
                    warn!("the figures may be partial, as Prometheus says: {}", excerpt(it));
                });
                data.result
            }
            Ok(Answer { error: Some(error), .. }) => {
                bail!("it answers {}: {}", head.status, excerpt(&error))
            }
            _ if head.status.is_success() => bail!("its answer is not that of Prometheus's API"),
            _ => bail!(
                "it answers {}: {}",
                head.status,
                excerpt(String::from_utf8_lossy(&body).trim())
            ),
        };
        #[expect(
            clippy::cast_possible_truncation,
            reason = "the times are the whole seconds that were asked for"
        )]
        let point = |(time, value): (f64, String)| {
            Some((time as i64, value.parse().ok().filter(|it: &f64| it.is_finite())?))
        };
        let read = |it: RawSeries| Series {
            labels: it.metric,
            values: it.value.into_iter().chain(it.values).filter_map(point).collect(),
        };
        Ok(series.into_iter().map(read).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_place_is_a_url_or_a_service_and_keeps_its_password_to_itself() {
        let read = |text: &str| match text.parse().ok()? {
            Place::Url { url, login } => Some(format!("{url} {login:?}")),
            Place::Proxied(path) => Some(path),
        };
        assert_eq!(
            read("https://me:p%40ss@mimir/prom/").unwrap(),
            r#"https://mimir/prom Some(("me", "p@ss"))"#
        );
        assert_eq!(
            read("mon/prom:9090/base").unwrap(),
            "/api/v1/namespaces/mon/services/prom:9090/proxy/base"
        );
        for wrong in
            ["", "prom:9090", "ftp://prom", "http://", "http://prom?x=1", "mon/prom/../..", "mon/"]
        {
            assert_eq!(read(wrong), None, "{wrong}");
        }
    }
}
