//! Container images of a few static files, made without a container engine.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::process::output;

/// The name that the manifests know zonelb's image by.
pub const ZONELB: &str = concat!("localhost/zonelb:", env!("CARGO_PKG_VERSION"));
const BIN: &str = "usr/local/bin";

/// An image `FROM scratch`.
pub struct Image<'a> {
    /// Its name and tag.
    pub name: &'a str,
    /// Its architecture, as Rust names it.
    pub arch: &'a str,
    /// The files for `/usr/local/bin`.
    pub programs: &'a [PathBuf],
    /// What it runs.
    pub entrypoint: &'a [&'a str],
}

/// An architecture as Go, Debian and registries name it.
pub fn go_arch(arch: &str) -> &'static str {
    if arch == "aarch64" { "arm64" } else { "amd64" }
}

/// Packs the entries of `dir`. The same files always give the same archive.
pub fn tar(dir: &Path, entries: &[&str], archive: &Path) -> Result<()> {
    let plain =
        "--sort=name --mtime=@0 --owner=0 --group=0 --numeric-owner --mode=u=rwX,go=rX -caf";
    let mut command = Command::new("tar");
    output(command.args(plain.split(' ')).arg(archive).arg("-C").arg(dir).args(entries)).map(drop)
}

fn sha256(file: &Path) -> Result<String> {
    let line = output(Command::new("sha256sum").arg(file))?;
    Ok(line.split(' ').next().context("sha256sum printed nothing")?.into())
}

impl Image<'_> {
    /// Writes an OCI archive, which `docker load`, `ctr images import`, skopeo and kind all read.
    pub fn write(&self, archive: &Path) -> Result<()> {
        let work = archive.with_extension("parts");
        let (root, blobs) = (work.join("root"), work.join("blobs/sha256"));
        if work.exists() {
            fs::remove_dir_all(&work)?;
        }
        fs::create_dir_all(root.join(BIN))?;
        fs::create_dir_all(&blobs)?;
        for program in self.programs {
            fs::copy(program, root.join(BIN).join(program.file_name().context("not a file")?))
                .with_context(|| format!("cannot copy {}", program.display()))?;
        }
        let store = |file: &Path, kind: &str| {
            let (hash, size) = (sha256(file)?, file.metadata()?.len());
            fs::rename(file, blobs.join(&hash))?;
            let kind = format!("application/vnd.oci.image.{kind}");
            let descriptor =
                json!({ "mediaType": kind, "digest": format!("sha256:{hash}"), "size": size });
            anyhow::Ok((descriptor, format!("blobs/sha256/{hash}")))
        };
        let write = |name: &str, value: &Value| {
            fs::write(work.join(name), value.to_string()).map(|()| work.join(name))
        };

        tar(&root, &["usr"], &work.join("layer.tar"))?;
        let unpacked = format!("sha256:{}", sha256(&work.join("layer.tar"))?);
        output(Command::new("gzip").arg("--no-name").arg(work.join("layer.tar")))?;
        let (layer, layer_path) = store(&work.join("layer.tar.gz"), "layer.v1.tar+gzip")?;
        let config = json!({
            "architecture": go_arch(self.arch),
            "os": "linux",
            "config": { "Entrypoint": self.entrypoint, "Env": [format!("PATH=/{BIN}")] },
            "rootfs": { "type": "layers", "diff_ids": [unpacked] },
        });
        let (config, config_path) = store(&write("config", &config)?, "config.v1+json")?;
        let kind = "application/vnd.oci.image.manifest.v1+json";
        let manifest =
            json!({ "schemaVersion": 2, "mediaType": kind, "config": config, "layers": [layer] });
        let (mut manifest, _) = store(&write("manifest", &manifest)?, "manifest.v1+json")?;
        manifest["platform"] = json!({ "architecture": go_arch(self.arch), "os": "linux" });
        manifest["annotations"] = json!({
            "io.containerd.image.name": self.name,
            "org.opencontainers.image.ref.name": self.name,
        });
        write("index.json", &json!({ "schemaVersion": 2, "manifests": [manifest] }))?;
        write("oci-layout", &json!({ "imageLayoutVersion": "1.0.0" }))?;
        let for_docker =
            json!({ "Config": config_path, "RepoTags": [self.name], "Layers": [layer_path] });
        write("manifest.json", &json!([for_docker]))?;
        tar(&work, &["blobs", "index.json", "manifest.json", "oci-layout"], archive)?;
        Ok(fs::remove_dir_all(work)?)
    }
}

/// Writes zonelb's image, from the static binaries in `binaries`.
pub fn write_zonelb(binaries: &Path, arch: &str, archive: &Path) -> Result<()> {
    let programs = ["lb-agent", "lbctl"].map(|name| binaries.join(name));
    let entrypoint = &[&*format!("/{BIN}/lb-agent")];
    Image { name: ZONELB, arch, programs: &programs, entrypoint }.write(archive)
}
