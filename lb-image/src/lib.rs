//! Container images of a few files, made without a container engine.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use serde_json::{Value, json};
use xshell::{Shell, cmd};

/// The name that the manifests know zonelb's image by.
pub const ZONELB: &str = concat!("localhost/zonelb:", env!("CARGO_PKG_VERSION"));
const BIN: &str = "usr/local/bin";
const MEDIA: &str = "application/vnd.oci.image";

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
    let (shell, plain) =
        (Shell::new()?, "--sort=name --mtime=@0 --owner=0 --group=0 --numeric-owner".split(' '));
    let tar = cmd!(shell, "tar {plain...} --mode=u=rwX,go=rX -caf {archive} -C {dir} {entries...}");
    Ok(tar.quiet().run()?)
}

/// A file's checksum, in hexadecimal.
pub fn sha256(file: &Path) -> Result<String> {
    let shell = Shell::new()?;
    let line = cmd!(shell, "sha256sum {file}").read()?;
    Ok(line.split(' ').next().context("sha256sum printed nothing")?.into())
}

/// An OCI layout in the making.
struct Layout(PathBuf);

impl Layout {
    fn new(archive: &Path) -> Result<Self> {
        let work = archive.with_extension("parts");
        if work.exists() {
            fs::remove_dir_all(&work)?;
        }
        fs::create_dir_all(work.join("blobs/sha256"))?;
        Ok(Self(work))
    }

    /// Moves a file among the blobs, and returns its descriptor and its new path.
    fn store(&self, name: &str, kind: &str) -> Result<(Value, String)> {
        let file = self.0.join(name);
        let (hash, size) = (sha256(&file)?, file.metadata()?.len());
        let (path, kind) = (format!("blobs/sha256/{hash}"), format!("{MEDIA}.{kind}"));
        fs::rename(file, self.0.join(&path))?;
        Ok((json!({ "mediaType": kind, "digest": format!("sha256:{hash}"), "size": size }), path))
    }

    fn write(&self, name: &str, value: &Value) -> Result<()> {
        Ok(fs::write(self.0.join(name), value.to_string())?)
    }

    fn store_json(&self, value: &Value, kind: &str) -> Result<(Value, String)> {
        self.write("blob", value).and_then(|()| self.store("blob", kind))
    }

    /// Where the files of the next image are gathered.
    fn root(&self) -> Result<PathBuf> {
        let root = self.0.join("root");
        fs::create_dir_all(root.join(BIN))?;
        Ok(root)
    }

    /// Adds an image. Returns its descriptor, and its entry for older releases of Docker.
    fn add(&self, image: &Image<'_>) -> Result<(Value, Value)> {
        let (root, layer) = (self.root()?, self.0.join("layer.tar"));
        for program in image.programs {
            fs::copy(program, root.join(BIN).join(program.file_name().context("not a file")?))
                .with_context(|| format!("cannot copy {}", program.display()))?;
        }
        tar(&root, &["."], &layer)?;
        fs::remove_dir_all(root)?;
        let unpacked = format!("sha256:{}", sha256(&layer)?);
        let shell = Shell::new()?;
        cmd!(shell, "gzip --no-name {layer}").quiet().run()?;
        let (layer, layer_path) = self.store("layer.tar.gz", "layer.v1.tar+gzip")?;
        let config = json!({
            "architecture": go_arch(image.arch),
            "os": "linux",
            "config": { "Entrypoint": image.entrypoint, "Env": [format!("PATH=/{BIN}")] },
            "rootfs": { "type": "layers", "diff_ids": [unpacked] },
        });
        let (config, config_path) = self.store_json(&config, "config.v1+json")?;
        let kind = format!("{MEDIA}.manifest.v1+json");
        let manifest =
            json!({ "schemaVersion": 2, "mediaType": kind, "config": config, "layers": [layer] });
        let (mut manifest, _) = self.store_json(&manifest, "manifest.v1+json")?;
        manifest["platform"] = json!({ "architecture": go_arch(image.arch), "os": "linux" });
        let for_docker =
            json!({ "Config": config_path, "RepoTags": [image.name], "Layers": [layer_path] });
        Ok((manifest, for_docker))
    }

    /// Gives `top` the name, and packs it with these further files.
    fn pack(self, mut top: Value, name: &str, more: &[&str], archive: &Path) -> Result<()> {
        top["annotations"] =
            json!({ "io.containerd.image.name": name, "org.opencontainers.image.ref.name": name });
        self.write("index.json", &json!({ "schemaVersion": 2, "manifests": [top] }))?;
        self.write("oci-layout", &json!({ "imageLayoutVersion": "1.0.0" }))?;
        tar(&self.0, &[&["blobs", "index.json", "oci-layout"], more].concat(), archive)?;
        Ok(fs::remove_dir_all(self.0)?)
    }
}

impl Image<'_> {
    /// Writes an OCI archive, which `docker load`, `ctr images import`, skopeo and kind all read.
    pub fn write(&self, archive: &Path) -> Result<()> {
        self.write_with(archive, |_| Ok(()))
    }

    /// [`Self::write`], with the further files that `fill` puts in the folder that it is given.
    pub fn write_with(&self, archive: &Path, fill: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        let layout = Layout::new(archive)?;
        fill(&layout.root()?)?;
        let (manifest, for_docker) = layout.add(self)?;
        layout.write("manifest.json", &json!([for_docker]))?;
        layout.pack(manifest, self.name, &["manifest.json"], archive)
    }
}

fn with_zonelb<T>(binaries: &Path, arch: &str, take: impl FnOnce(&Image<'_>) -> T) -> T {
    let programs = ["lb-agent", "lbctl"].map(|name| binaries.join(name));
    let entrypoint = &[&*format!("/{BIN}/lb-agent")];
    take(&Image { name: ZONELB, arch, programs: &programs, entrypoint })
}

/// Writes zonelb's image, from the static binaries in `binaries`.
pub fn write_zonelb(binaries: &Path, arch: &str, archive: &Path) -> Result<()> {
    with_zonelb(binaries, arch, |image| image.write(archive))
}

/// Writes one image index, from each architecture and the folder of its binaries.
pub fn write_zonelb_index(builds: &[(&str, PathBuf)], archive: &Path) -> Result<()> {
    let (layout, mut manifests) = (Layout::new(archive)?, Vec::new());
    for (arch, binaries) in builds {
        manifests.push(with_zonelb(binaries, arch, |image| layout.add(image))?.0);
    }
    let kind = format!("{MEDIA}.index.v1+json");
    let index = json!({ "schemaVersion": 2, "mediaType": kind, "manifests": manifests });
    let (index, _) = layout.store_json(&index, "index.v1+json")?;
    layout.pack(index, ZONELB, &[], archive)
}
