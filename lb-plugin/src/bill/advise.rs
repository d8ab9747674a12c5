//! `advise`: the changes that would cut the bill, and the safe ones as patches to keep in git.

use std::{io::Write, time::Duration};

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use lb_core::text::printable;

use super::{Survey, sample::Sample, top::interval};
use crate::output::{self, table};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Format {
    /// Every change, for people
    Table,
    /// Every change, for scripts
    Json,
    /// The safe changes, as strategic merge patches
    Yaml,
}

/// What to advise on.
#[derive(Clone, Debug, Args)]
pub struct Advise {
    /// How long to measure
    #[arg(long = "for", value_name = "TIME", default_value = "10s", value_parser = interval)]
    time: Duration,
    /// The format
    #[arg(short, long, default_value = "table")]
    output: Format,
    #[command(flatten)]
    survey: Survey,
}

/// Measures, and prints the advice.
pub fn run(request: &Advise, out: &mut impl Write) -> Result<()> {
    let sample = request.survey.sample(request.time, || Ok(()))?;
    ensure!(
        sample.has_advice,
        "there is no advice without the cluster's Services (pass --kubeconfig)"
    );
    match request.output {
        Format::Json => writeln!(out, "{}", output::json("changes", &sample.changes)?)?,
        Format::Yaml => write_patches(&sample, out)?,
        Format::Table => {
            let rows = sample
                .changes
                .iter()
                .map(|it| [it.service.clone(), it.brief(&sample.saving(it.saved))]);
            writeln!(out, "{}", table(["SERVICE", "ADVICE"], rows))?;
            sample.notes().iter().try_for_each(|note| writeln!(out, "{}", printable(note)))?;
        }
    }
    Ok(())
}

/// A comment is made printable, so that no name can end its line.
pub(super) fn write_patches(sample: &Sample, out: &mut impl Write) -> Result<()> {
    sample.notes().iter().try_for_each(|note| writeln!(out, "# {}", printable(note)))?;
    let words = |change: &super::advice::Change| {
        let saving = sample.saving(change.saved);
        printable(&format!("{}: {}", change.service, change.brief(&saving)))
    };
    for change in sample.changes.iter().filter(|it| it.patch().is_none()) {
        writeln!(out, "# No patch for {}.", words(change))?;
    }
    for (change, patch) in sample.changes.iter().filter_map(|it| Some((it, it.patch()?))) {
        write!(out, "---\n# {}.\n{}", words(change), serde_saphyr::to_string(&patch)?)?;
    }
    Ok(())
}
