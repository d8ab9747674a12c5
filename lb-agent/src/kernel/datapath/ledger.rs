//! Keeps the ledger in a pinned map, for `lbctl` and the next agent. It is written beside the last
//! one, which it replaces in one step.

use anyhow::{Context, Result, ensure};
use lb_common::TextPart;
use lb_core::usage::Ledger;

use super::Maps;

const PARTS: u32 = Maps::LEDGER_PARTS;

/// Which ledger is the current one: how many there have been, and how many parts it has.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Edition([u32; 2]);

impl Edition {
    fn keys(self) -> std::ops::Range<u32> {
        let first = self.0[0] % 2 * PARTS;
        first..first + self.0[1].min(PARTS)
    }
}

impl Maps {
    pub(crate) fn ledger_edition(&self) -> Result<Edition> {
        Ok(Edition(self.ledger_edition.get(&0)?.unwrap_or_default()))
    }

    /// It may fail, or be of no use, if the edition has changed meanwhile.
    pub(crate) fn load_ledger(&self, edition: Edition) -> Result<Ledger> {
        let mut text = Vec::new();
        for key in edition.keys() {
            text.extend(self.ledger.get(&key)?.context("a part of the ledger is missing")?.0);
        }
        if text.is_empty() {
            return Ok(Ledger::default());
        }
        serde_json::from_slice(&text).context("cannot read the ledger")
    }

    pub(crate) fn save_ledger(&self, ledger: &Ledger) -> Result<()> {
        let (text, old) = (serde_json::to_vec(ledger)?, self.ledger_edition()?);
        let parts: Vec<_> = text.chunks(size_of::<TextPart>()).map(TextPart::new).collect();
        let new = Edition([old.0[0].wrapping_add(1), parts.len().try_into()?]);
        ensure!(
            new.keys().len() == parts.len(),
            "the ledger is too large, with {} bytes",
            text.len()
        );
        self.ledger.put_all(&new.keys().collect::<Vec<_>>(), &parts)?;
        self.ledger_edition.put(&0, &new.0)?;
        old.keys().try_for_each(|key| self.ledger.delete(&key))
    }
}
