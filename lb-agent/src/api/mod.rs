//! The Kubernetes API: watching it, and reducing its objects to the model.

mod connect;
mod keepalive;
mod lenient;
mod names;
mod objects;
mod pause;
mod servers;
mod watch;

pub(crate) use connect::{client_config, describe, new_client, user_config};
pub use objects::{Kind, Object};
pub(crate) use objects::{SERVICE_NAME_LABEL, SKIP_LABELS, ZONE_LABEL};
pub(crate) use servers::Servers;
#[doc(hidden)]
pub use watch::simulate_agent;
pub(crate) use watch::watch_all;
