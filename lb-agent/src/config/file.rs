//! kube-proxy's configuration file. Real ones are full of nulls, empty text and removed fields.

use std::{fs::File, path::Path, str::FromStr};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::{Parser, ValueEnum};
use lb_core::text::{excerpt, printable};
use serde_json::Value;

use super::{Config, DetectLocal, ProxyMode, duration, values::mark_bit};

const API_VERSION: &str = "kubeproxy.config.k8s.io/v1alpha1";
const KIND: &str = "KubeProxyConfiguration";
const MAX_MEBIBYTES: u64 = 1;

/// The flags that lose to the file, even where it is silent, as they do in kube-proxy.
pub(super) const REPLACED_FLAGS: [&str; 21] = [
    "bind_address",
    "cluster_cidr",
    "conntrack_max_per_core",
    "conntrack_min",
    "conntrack_tcp_be_liberal",
    "conntrack_tcp_timeout_close_wait",
    "conntrack_tcp_timeout_established",
    "conntrack_udp_timeout",
    "conntrack_udp_timeout_stream",
    "detect_local_mode",
    "healthz_bind_address",
    "iptables_localhost_nodeports",
    "iptables_masquerade_bit",
    "ipvs_scheduler",
    "masquerade_all",
    "metrics_bind_address",
    "nodeport_addresses",
    "oom_score_adj",
    "pod_bridge_interface",
    "pod_interface_name_prefix",
    "proxy_mode",
];

fn failed(path: &Path) -> String {
    format!("cannot use the configuration file {}", path.display())
}

pub(super) fn read(path: &Path) -> Result<String> {
    let file = File::open(path).with_context(|| failed(path))?;
    lb_kube::file::read(file, MAX_MEBIBYTES).with_context(|| failed(path))
}

/// Puts the file's settings into `config`, and returns the fields that have no effect.
pub(super) fn apply(path: &Path, text: &str, config: &mut Config) -> Result<Vec<String>> {
    let mut fields = Fields::parse(text).with_context(|| failed(path))?;
    fields.apply(config).with_context(|| failed(path))?;
    let mut unused = Vec::new();
    list_set(&fields.0, "", &mut unused);
    Ok(unused)
}

/// What has not been taken yet.
struct Fields(Value);

impl Fields {
    fn parse(text: &str) -> Result<Self> {
        let text = &lb_kube::yaml::quote_strings(text);
        let mut options = lb_kube::yaml::bounded(text);
        options.duplicate_keys = serde_saphyr::DuplicateKeyPolicy::LastWins;
        let documents: Vec<Value> = serde_saphyr::from_multiple_with_options(text, options)
            .map_err(|error| anyhow!("{}", printable(&error.to_string())))?;
        // kubeadm's own file has it among other documents.
        let found = documents.into_iter().find(|document| document["kind"] == KIND);
        let mut fields = Self(found.with_context(|| format!("it has no `kind: {KIND}`"))?);
        fields.take("kind")?;
        let version = fields.take("apiVersion")?.unwrap_or_default();
        ensure!(version == API_VERSION, "its apiVersion is {version:?}, not {API_VERSION}");
        Ok(fields)
    }

    /// A field's value as a flag would have it, unless it is absent, null or empty.
    fn take(&mut self, path: &str) -> Result<Option<String>> {
        let mut value = &mut self.0;
        for key in path.split('.') {
            value = match value {
                Value::Object(section) => match section.get_mut(key) {
                    Some(inner) => inner,
                    None => return Ok(None),
                },
                Value::Null => return Ok(None),
                other => bail!("{path}: expected a section, and found {other}"),
            };
        }
        let scalar = |value: Value| match value {
            Value::Null => Ok(String::new()),
            Value::String(text) => Ok(text),
            Value::Bool(_) | Value::Number(_) => Ok(value.to_string()),
            _ => bail!("{path}: expected a single value"),
        };
        let text = match value.take() {
            Value::Array(items) => {
                items.into_iter().map(scalar).collect::<Result<Vec<_>>>()?.join(",")
            }
            value => scalar(value)?,
        };
        Ok(Some(text).filter(|text| !text.is_empty()))
    }

    fn get<T>(&mut self, path: &str, parse: impl Fn(&str) -> Result<T>) -> Result<Option<T>> {
        let parse = |text: String| parse(&text).with_context(|| format!("{path} is {text:?}"));
        self.take(path)?.map(parse).transpose()
    }

    fn apply(&mut self, config: &mut Config) -> Result<()> {
        let usual = Config::try_parse_from(["lb-agent", "--cluster-cidr="])?;
        macro_rules! set {
            ($($($field:ident).+ = $path:expr, $parse:expr;)*) => {$(
                config.$($field).+ = self.get($path, $parse)?.unwrap_or(usual.$($field).+);
            )*};
        }
        set! { proxy_mode = "mode", choice; }
        let section =
            if config.proxy_mode == ProxyMode::Nftables { "nftables" } else { "iptables" };
        set! {
            bind_address = "bindAddress", parsed;
            healthz_bind_address = "healthzBindAddress", parsed;
            cluster_cidr = "clusterCIDR", parsed;
            detect_local_mode = "detectLocalMode", choice;
            nodeport_addresses = "nodePortAddresses", parsed;
            masquerade_all = &format!("{section}.masqueradeAll"), parsed;
            iptables_masquerade_bit = &format!("{section}.masqueradeBit"), mark_bit;
            iptables_localhost_nodeports = "iptables.localhostNodePorts", parsed;
            conntrack.max_per_core = "conntrack.maxPerCore", parsed;
            conntrack.min = "conntrack.min", parsed;
            conntrack.tcp_established = "conntrack.tcpEstablishedTimeout", duration;
            conntrack.tcp_close_wait = "conntrack.tcpCloseWaitTimeout", duration;
            conntrack.tcp_be_liberal = "conntrack.tcpBeLiberal", parsed;
            conntrack.udp = "conntrack.udpTimeout", duration;
            conntrack.udp_stream = "conntrack.udpStreamTimeout", duration;
        }
        // One that means nothing here stays among the fields that have no effect.
        config.ipvs_scheduler = self.0["ipvs"]["scheduler"].as_str().map(Into::into);
        if config.algorithm().is_some() {
            self.take("ipvs.scheduler")?;
        }
        config.metrics_bind_address = self.get("metricsBindAddress", parsed)?;
        config.oom_score_adj = self.get("oomScoreAdj", parsed)?;
        config.pod_bridge_interface = self.take("detectLocal.bridgeInterface")?;
        config.pod_interface_name_prefix = self.take("detectLocal.interfaceNamePrefix")?;
        match config.detect_local_mode {
            DetectLocal::BridgeInterface if config.pod_bridge_interface.is_none() => {
                bail!("detectLocalMode needs detectLocal.bridgeInterface")
            }
            DetectLocal::InterfaceNamePrefix if config.pod_interface_name_prefix.is_none() => {
                bail!("detectLocalMode needs detectLocal.interfaceNamePrefix")
            }
            _ => {}
        }

        let name = self.take("hostnameOverride")?;
        config.hostname_override =
            config.hostname_override.take().filter(|it| !it.is_empty()).or(name);
        let kubeconfig = self.take("clientConnection.kubeconfig")?;
        config.kubeconfig = kubeconfig.map(Into::into).or(config.kubeconfig.take());
        let verbosity = self.get("logging.verbosity", parsed)?;
        config.verbosity = config.verbosity.max(verbosity.unwrap_or(0));
        Ok(())
    }
}

fn parsed<T: FromStr<Err: Into<anyhow::Error>>>(text: &str) -> Result<T> {
    text.parse().map_err(Into::into)
}

fn choice<T: ValueEnum>(text: &str) -> Result<T> {
    T::from_str(text, false).ok().with_context(|| {
        let values = T::value_variants().iter().filter_map(T::to_possible_value);
        let names: Vec<_> = values.map(|it| it.get_name().to_owned()).collect();
        format!("expected one of {}", names.join(", "))
    })
}

/// Names the fields that say anything.
fn list_set(value: &Value, path: &str, names: &mut Vec<String>) {
    let is_set = match value {
        Value::Object(section) => {
            for (key, inner) in section {
                list_set(inner, &excerpt(&format!("{path}.{}", excerpt(key))), names);
            }
            false
        }
        Value::Null => false,
        Value::Bool(on) => *on,
        Value::Number(number) => number.as_u64() != Some(0),
        Value::String(text) => !matches!(text.as_str(), "" | "0" | "0s"),
        Value::Array(items) => !items.is_empty(),
    };
    names.extend(is_set.then(|| path.trim_start_matches('.').to_owned()));
}
