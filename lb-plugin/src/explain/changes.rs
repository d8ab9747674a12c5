//! The flags that try a change.

use clap::Args;
use lb_core::{model::Preference, overload::Overload};

/// Changes that nobody has made yet.
#[derive(Clone, Debug, Default, Args)]
#[command(next_help_heading = "Try a change")]
pub(super) struct Changes {
    /// Predict what would happen if the Service had this preference
    #[arg(long, value_name = "PREFERENCE", ignore_case = true)]
    pub what_if: Option<Preference>,
    /// Predict what would happen if the Service had this zonelb/max-overload
    #[arg(long, value_name = "TIMES")]
    pub max_overload: Option<Overload>,
    /// Predict what would happen if this zone's nodes were gone, with their endpoints and their clients
    #[arg(long, value_name = "ZONE")]
    pub without_zone: Vec<String>,
}
