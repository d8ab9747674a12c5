//! The released commit, which later ones take over from.

use std::path::PathBuf;

use anyhow::Result;

use crate::sandbox;

/// The release with layout 1.
pub const COMMIT: &str = "04c8cd7";

/// Where `cargo xtask test` puts its source, and the `lb-agent` and `lbctl` that are built from that.
pub fn dir() -> Result<PathBuf> {
    Ok(sandbox::target_dir()?.join("released").join(COMMIT))
}
