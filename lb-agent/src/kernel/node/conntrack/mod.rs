//! The node's connection tracker, which sees our flows as client and backend.

mod entries;
mod inherited;
mod keeper;
mod settings;

pub(crate) use inherited::{Inherited, count_inherited, has_inherited_tcp};
pub(crate) use keeper::{Keeper, keep, patience};
pub(crate) use settings::{Tuning, be_liberal, tune};
