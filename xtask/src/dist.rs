//! Static binaries, as tarballs and as container images.

use std::{fs, path::Path, process::Command};

use anyhow::{Result, ensure};
use lb_tests::{image, process::output, sandbox};

use crate::{
    cargo::{ROOT, release_dir, run, static_cargo},
    setup,
};

pub const ARCHITECTURES: [&str; 2] = ["x86_64", "aarch64"];
const LARGEST_IMAGE: u64 = 15_000_000;
const DOCUMENTS: [&str; 5] = ["README.md", "LICENSE-MIT", "LICENSE-APACHE", "docs", "manifests"];

pub fn build(architectures: &[String]) -> Result<()> {
    let out = sandbox::target_dir()?.join("dist");
    if out.exists() {
        fs::remove_dir_all(&out)?;
    }
    let mut files = Vec::new();
    for arch in architectures {
        setup::target(arch)?;
        run(&mut static_cargo("build --release -p lb-agent", arch)?)?;
        let binaries = release_dir(arch)?;
        let name = format!("zonelb-{}-{arch}", env!("CARGO_PKG_VERSION"));
        let (tarball, image) = (format!("{name}.tar.gz"), format!("{name}.oci.tar"));

        let folder = out.join(&name);
        fs::create_dir_all(&folder)?;
        let programs = ["lb-agent", "lbctl"].map(|it| binaries.join(it));
        let documents = DOCUMENTS.map(|it| Path::new(ROOT).join(it));
        run(Command::new("cp").arg("-r").args(programs).args(documents).arg(&folder))?;
        std::os::unix::fs::symlink("lbctl", folder.join("kubectl-zonelb"))?;
        image::tar(&out, &[&name], &out.join(&tarball))?;
        fs::remove_dir_all(folder)?;

        image::write_zonelb(&binaries, arch, &out.join(&image))?;
        let size = out.join(&image).metadata()?.len();
        ensure!(size <= LARGEST_IMAGE, "{image} has {size} bytes, and may have {LARGEST_IMAGE}");
        files.extend([tarball, image]);
    }
    let sums = output(Command::new("sha256sum").args(&files).current_dir(&out))?;
    fs::write(out.join("SHA256SUMS"), sums)?;
    for file in files.iter().map(|name| out.join(name)) {
        println!("{} ({} kB)", file.display(), file.metadata()?.len() / 1000);
    }
    Ok(())
}
