//! Keeps the filter by which other traffic leaves the hooks. A bit is set before the entry that needs
//! it is written, and is cleared only when the whole filter is made again.

use std::sync::{MutexGuard, PoisonError};

use anyhow::{Context, Result};
use lb_common::{SettingsFlags, Sieve};

use super::{Maps, maps::SieveCopy};

/// Making it again is not worth it for fewer new bits than this.
const SLACK: u32 = 8192;

impl Maps {
    fn known_sieve(&self) -> MutexGuard<'_, Option<SieveCopy>> {
        self.sieve_copy.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Has the programs do without the filter, which another release may have let go out of date.
    pub(crate) fn distrust_sieve(&self) -> Result<()> {
        let mut settings = self.read_settings()?;
        settings.flags.remove(SettingsFlags::SIEVED);
        self.settings.put(&0, &settings)
    }

    /// Lets the packets of a frontend or an endpoint through.
    pub(crate) fn admit(&self, (word, bits): (u32, u64)) -> Result<()> {
        if let Some(copy) = &mut *self.known_sieve()
            && copy.words[word as usize] & bits != bits
        {
            copy.table.put(&word, &(copy.words[word as usize] | bits))?;
            copy.words[word as usize] |= bits;
            copy.allowance = copy.allowance.saturating_sub(1);
        }
        Ok(())
    }

    /// Makes the filter from the tables and the flows, if that is due. It is then fit for use.
    pub(crate) fn refresh_sieve(&self) -> Result<()> {
        let mut copy = self.known_sieve();
        if copy.as_ref().is_some_and(|it| it.allowance > 0) {
            return Ok(());
        }
        let (table, mut words) =
            (self.sieve()?.context("the filter is not pinned")?, vec![0; Sieve::WORDS as usize]);
        let mut add = |(word, bits): (u32, u64)| words[word as usize] |= bits;
        self.frontends.for_each(|key, _| add(Sieve::for_frontend(&key.endpoint())))?;
        self.backends.for_each(|_, backend| add(Sieve::for_endpoint(&backend.endpoint)))?;
        self.members.for_each(|key, _| add(Sieve::for_endpoint(&key.endpoint)))?;
        self.targets()?
            .iter()
            .try_for_each(|it| it.for_each(|key, _| add(Sieve::for_endpoint(&key.endpoint()))))?;
        // These come last: one that opens meanwhile has its ends from the tables.
        self.for_each_flow(|flow| {
            add(Sieve::for_frontend(&flow.frontend));
            add(Sieve::for_endpoint(&flow.backend));
        })?;
        let allowance = SLACK.max(words.iter().map(|it: &u64| it.count_ones()).sum());
        // If a write fails, the filter is not fit for use, and is made again.
        let copy = copy.insert(SieveCopy { table, words, allowance: 0 });
        copy.table.put_all(&(0..Sieve::WORDS).collect::<Vec<_>>(), &copy.words)?;
        copy.allowance = allowance;
        Ok(())
    }
}
