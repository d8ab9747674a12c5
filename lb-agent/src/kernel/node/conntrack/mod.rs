//! The node's connection tracker, which sees our flows as client and backend.

mod entries;
mod inherited;
mod keeper;
mod settings;

pub use inherited::{Inherited, count_inherited, has_inherited_tcp};
pub use keeper::{Keeper, keep, patience};
pub use settings::{Tuning, be_liberal, tune};
