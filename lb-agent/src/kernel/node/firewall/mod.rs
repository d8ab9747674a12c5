//! Other owners' netfilter rules, read from the kernel without the tools that wrote them.

pub(crate) mod kube_proxy;
mod legacy;
mod nftables;
mod rules;
mod xtables;

use anyhow::Result;
use lb_core::model::Family;

pub(crate) use self::{nftables::generation, rules::Bypassed};

/// The chains of nftables, and so of today's iptables, with rules that we bypass.
pub(crate) fn bypassed_in_nftables() -> Result<Vec<Bypassed>> {
    Ok(nftables::early_tables()?.iter().flat_map(rules::Table::bypassed).collect())
}

/// The same for the old iptables, whose changes have no [`generation`].
pub(crate) fn bypassed_in_legacy() -> Result<Vec<Bypassed>> {
    let mut found = Vec::new();
    for family in Family::ALL {
        for name in ["raw", "mangle"] {
            found.extend(legacy::table(family, name)?.iter().flat_map(rules::Table::bypassed));
        }
    }
    Ok(found)
}
