//! What the node is called.

use anyhow::{Result, ensure};

/// The name given, or else the host's, normalised as kube-proxy does it.
pub(crate) fn node_name(given: Option<&str>) -> Result<String> {
    let name = match given.map(str::trim) {
        Some(name) if !name.is_empty() => name.to_lowercase(),
        _ => nix::unistd::gethostname()?.to_string_lossy().trim().to_lowercase(),
    };
    ensure!(
        !name.is_empty() && name.chars().all(|it| it.is_ascii_alphanumeric() || "-.".contains(it)),
        "{name:?} cannot be the name of a Node (pass --hostname-override)"
    );
    Ok(name)
}
