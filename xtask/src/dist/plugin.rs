//! The kubectl plugin's archives, and the manifest by which krew installs them.

use std::path::Path;

use anyhow::Result;
use lb_image::{go_arch, sha256};
use serde_json::{Value, json};

use super::{VERSION, pack};

pub(super) const NAME: &str = "kubectl-zonelb";

/// Packs the plugin in `binaries`, and returns its entry for [`krew_manifest`].
pub(super) fn archive(
    out: &Path,
    os: &str,
    arch: &str,
    binaries: &Path,
    url: &str,
) -> Result<Value> {
    let name = format!("{NAME}-{VERSION}-{os}-{}", go_arch(arch));
    let archive = pack(out, &name, &[], &[binaries.join(NAME)])?;
    Ok(json!({
        "selector": { "matchLabels": { "os": os, "arch": go_arch(arch) } },
        "uri": format!("{}/{name}.tar.gz", url.trim_end_matches('/')),
        "sha256": sha256(&archive)?,
        "files": [{ "from": format!("{name}/*"), "to": "." }],
        "bin": NAME,
    }))
}

pub(super) fn krew_manifest(platforms: &[Value]) -> Value {
    json!({
        "apiVersion": "krew.googlecontainertools.github.com/v1alpha2",
        "kind": "Plugin",
        "metadata": { "name": "zonelb" },
        "spec": {
            "version": format!("v{VERSION}"),
            "shortDescription": "See and steer Service traffic between zones",
            "description": "Explains where a Service's traffic goes, under any proxy. With zonelb's agents \
                            it also shows what cross-zone traffic costs, traces connections and drains zones.",
            "platforms": platforms,
        },
    })
}
