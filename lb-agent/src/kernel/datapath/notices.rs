//! What the agent could not do is pinned, so that `lbctl check` finds it with or without the agent.

use anyhow::Result;
use lb_common::{Notice, NoticeKind};

use super::{Maps, maps::NOTICES};

impl Maps {
    /// Replaces the notices of one kind.
    pub(crate) fn set_notices(
        &self,
        kind: NoticeKind,
        texts: impl ExactSizeIterator<Item: ToString>,
    ) -> Result<()> {
        let Some(table) = self.if_pinned::<u32, Notice>(NOTICES)? else { return Ok(()) };
        let (among, first) = (texts.len().try_into()?, u32::from(kind.0) * Notice::MOST);
        let mut notices = table.entries()?;
        notices.retain(|(_, notice)| notice.kind != kind);
        let new = texts.map(|text| Notice::new(kind, among, &text.to_string()));
        table.replace_all(
            &notices.into_iter().chain((first..first + Notice::MOST).zip(new)).collect(),
        )
    }

    /// The notices of one kind, in their order.
    pub(crate) fn notices(&self, kind: NoticeKind) -> Result<Vec<Notice>> {
        let Some(table) = self.if_pinned::<u32, Notice>(NOTICES)? else { return Ok(Vec::new()) };
        let mut notices = table.entries()?;
        notices.sort_by_key(|(key, _)| *key);
        Ok(notices.into_iter().map(|(_, notice)| notice).filter(|it| it.kind == kind).collect())
    }
}
