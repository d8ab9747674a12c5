//! Reduces a Pod to its addresses and its workload.

use anyhow::Result;
use k8s_openapi::api::core::v1 as core;
use lb_core::{
    text::Faults,
    workload::{Pod, Workload},
};
use serde::{Deserialize, de::IgnoredAny};

use super::{Kind, Metadata, fields, null_as_default};
use crate::lenient;

/// The labels with which a Deployment and an Argo Rollout end the names of their revisions.
const REVISION_LABELS: [&str; 2] = ["pod-template-hash", "rollouts-pod-template-hash"];

fields! {
    pub PodFields { metadata: PodMetadata, spec: Spec, status: Status }
    Owner { kind: String, name: String, controller: bool }
    Spec { node_name: String, host_network: bool, volumes: Vec<Volume> }
    Volume { persistent_volume_claim: Option<IgnoredAny> }
    Status { phase: String, #[serde(rename = "podIPs")] addresses: Vec<Address> }
    Address { ip: String }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodMetadata {
    #[serde(flatten)]
    usual: Metadata,
    uid: String,
    owner_references: Vec<Owner>,
}

impl AsRef<Metadata> for PodFields {
    fn as_ref(&self) -> &Metadata {
        &self.metadata.usual
    }
}

impl Owner {
    /// The name of what has made it, if it is one revision or one run.
    fn workload(&self, pod: &Metadata) -> &str {
        let is_added = |suffix: &str| match &*self.kind {
            "ReplicaSet" => {
                REVISION_LABELS.iter().any(|it| pod.labels.get(*it).is_some_and(|it| it == suffix))
            }
            // The minutes since 1970.
            "Job" => suffix.len() == 8 && suffix.bytes().all(|it| it.is_ascii_digit()),
            _ => false,
        };
        self.name
            .rsplit_once('-')
            .filter(|(_, suffix)| is_added(suffix))
            .map_or(&self.name, |it| it.0)
    }
}

impl Kind for Pod {
    type Api = core::Pod;
    type Fields = PodFields;

    fn reduce(
        PodFields { metadata, spec, status }: PodFields,
        _: &mut Faults,
    ) -> Result<Option<Self>> {
        let PodMetadata { usual, uid, owner_references } = metadata;
        let [namespace, name] =
            [&usual.namespace, &usual.name].map(|it| it.as_str().unwrap_or_default());
        // A static pod is its Node's.
        let owner = owner_references.iter().find(|it| it.controller && it.kind != "Node");
        let kind = owner.map_or("", |it| &it.kind);
        Ok((!spec.host_network).then(|| Self {
            name: name.into(),
            uid,
            node: spec.node_name,
            workload: Workload {
                namespace: namespace.into(),
                name: owner.map_or(name, |it| it.workload(&usual)).into(),
                is_job: kind == "Job",
            },
            labels: usual.labels.clone(),
            addresses: status.addresses.iter().filter_map(|it| lenient::ip(&it.ip)).collect(),
            has_ended: matches!(&*status.phase, "Succeeded" | "Failed"),
            has_state: kind.ends_with("StatefulSet")
                || spec.volumes.iter().any(|it| it.persistent_volume_claim.is_some()),
        }))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::objects::Object;

    #[test]
    fn a_pod_is_named_for_what_people_deploy() {
        for (kind, owner, name) in [
            ("ReplicaSet", "api-5d9c7", "api"),
            ("ReplicaSet", "canary-77f4b", "canary"),
            ("ReplicaSet", "by-hand", "by-hand"),
            ("Job", "backup-29312040", "backup"),
            ("Job", "migrate-2", "migrate-2"),
            ("StatefulSet", "kafka-5d9c7", "kafka-5d9c7"),
            ("Node", "node-1", "pod"),
        ] {
            let owner = json!({ "controller": true, "kind": kind, "name": owner });
            let labels =
                json!({ "pod-template-hash": "5d9c7", "rollouts-pod-template-hash": "77f4b" });
            let pod = json!({ "metadata": { "name": "pod", "labels": labels, "ownerReferences": [owner] } });
            let pod: Object<Pod> = serde_json::from_str(&pod.to_string()).unwrap();
            assert_eq!(pod.model.unwrap().workload.name, name);
        }
    }
}
