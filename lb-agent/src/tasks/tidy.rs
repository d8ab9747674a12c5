//! Frees the records of untranslated connections that are over, and the rows of clients that are idle.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use anyhow::Result;
use lb_common::{Account, Passage, Protocol, Tally};

use crate::kernel::{
    datapath::{self, Maps},
    node::{Sysctls, conntrack},
};

const CLIENT_REVIEW: Duration = Duration::from_secs(30);
/// A row is kept for this long while there is room, so that a report does not miss it.
const CLIENT_PATIENCE: Duration = Duration::from_mins(15);

#[derive(Default)]
pub(super) struct Tidier {
    passages: usize,
    /// Each row as it was last seen, and since when it has been so.
    clients: HashMap<Account, (Tally, Instant)>,
    reviewed_at: Option<Instant>,
}

impl Tidier {
    pub(super) fn tidy(&mut self, maps: &Maps, sysctls: &Sysctls) -> Result<()> {
        if self.reviewed_at.is_none_or(|at| at.elapsed() >= CLIENT_REVIEW) {
            self.review_clients(maps)?;
        }
        let Some(table) = maps.passages()? else { return Ok(()) };
        let (now, is_crowded) = (datapath::now()?, self.passages > Passage::MOST as usize / 2);
        let (patience, mut over, mut gapped, mut count) =
            (conntrack::patience(sysctls), Vec::new(), Vec::new(), 0);
        table.for_each(|key, passage| {
            count += 1;
            let has_gaps =
                key.protocol == Protocol::TCP && passage.has_gaps != 0 && !passage.is_closed();
            if passage.is_over(key.protocol, now, is_crowded)
                || has_gaps && now > passage.heard_at + patience
            {
                over.push((*key, passage.heard_at));
                gapped.extend(has_gaps.then_some((*key, passage.heard_at)));
            }
        })?;
        // Conntrack may not have seen such a connection's last acknowledgement, and only its record tells.
        if !gapped.is_empty() {
            conntrack::keep(&gapped, sysctls)?;
        }
        for (key, heard_at) in &over {
            if table.get(key)?.is_some_and(|it| it.heard_at == *heard_at) {
                table.delete(key)?;
            }
        }
        self.passages = count - over.len();
        Ok(())
    }

    fn review_clients(&mut self, maps: &Maps) -> Result<()> {
        let (mut traffic, now) = (maps.traffic()?, Instant::now());
        let (rows, before) = (traffic.clients.read()?, std::mem::take(&mut self.clients));
        let patience =
            if rows.len() > Account::MOST as usize / 2 { CLIENT_REVIEW } else { CLIENT_PATIENCE };
        for (key, counters) in rows {
            let since = before.get(&key).filter(|it| it.0 == counters).map_or(now, |it| it.1);
            if now - since >= patience {
                traffic.clients.delete(key)?;
            } else {
                self.clients.insert(key, (counters, since));
            }
        }
        self.reviewed_at = Some(now);
        Ok(())
    }
}
