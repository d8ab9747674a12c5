//! Pods, as far as it matters whose traffic is whose.

use std::{collections::BTreeMap, fmt, net::IpAddr};

use serde::{Deserialize, Serialize};

/// What people deploy. All revisions of a Deployment or a Rollout are one, and so are a CronJob's runs.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Workload {
    /// Its namespace.
    pub namespace: String,
    /// Its name.
    pub name: String,
    /// Whether it is a Job or a CronJob.
    pub is_job: bool,
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

/// A pod that has addresses of its own.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pod {
    /// Its name.
    pub name: String,
    /// It tells it from an earlier pod of that name.
    pub uid: String,
    /// Its node.
    pub node: String,
    /// What it is a part of.
    pub workload: Workload,
    /// Its labels.
    pub labels: BTreeMap<String, String>,
    /// Its addresses.
    pub addresses: Vec<IpAddr>,
    /// Whether it has finished. It then still shows its addresses, which may be another's.
    pub has_ended: bool,
    /// Whether another replica would lack its data.
    pub has_state: bool,
}

/// The name of a pod's label in the metrics, which is the one that kube-state-metrics gives it.
pub fn metric_label(key: &str) -> String {
    format!("label_{}", key.replace(|it: char| !it.is_ascii_alphanumeric(), "_"))
}

/// Reads the key of a pod's label.
pub fn label_key(text: &str) -> anyhow::Result<String> {
    anyhow::ensure!(
        (1..=317).contains(&text.len())
            && text.chars().all(|it| it.is_ascii_alphanumeric() || "-_./".contains(it)),
        "expected the key of a label, such as team or app.kubernetes.io/name"
    );
    Ok(text.into())
}
