//! What the agent could not do is pinned, so that `lbctl check` finds it with or without the agent.

use anyhow::Result;
use lb_common::{StatusKind, StatusLine};

use super::{Maps, maps::STATUSES};

impl Maps {
    /// Replaces the statuses of one kind.
    pub(crate) fn set_status(
        &self,
        kind: StatusKind,
        texts: impl ExactSizeIterator<Item: ToString>,
    ) -> Result<()> {
        let Some(table) = self.if_pinned::<u32, StatusLine>(STATUSES)? else { return Ok(()) };
        let (among, first) = (texts.len().try_into()?, u32::from(kind.0) * StatusLine::MOST);
        let mut statuses = table.entries()?;
        statuses.retain(|(_, status)| status.kind != kind);
        let new = texts.map(|text| StatusLine::new(kind, among, &text.to_string()));
        table.replace_all(
            &statuses.into_iter().chain((first..first + StatusLine::MOST).zip(new)).collect(),
        )
    }

    /// The statuses of one kind, in their order.
    pub(crate) fn statuses(&self, kind: StatusKind) -> Result<Vec<StatusLine>> {
        let Some(table) = self.if_pinned::<u32, StatusLine>(STATUSES)? else {
            return Ok(Vec::new());
        };
        let mut statuses = table.entries()?;
        statuses.sort_by_key(|(key, _)| *key);
        Ok(statuses.into_iter().map(|(_, status)| status).filter(|it| it.kind == kind).collect())
    }
}
