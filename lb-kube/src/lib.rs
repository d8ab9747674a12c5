//! The Kubernetes API: connecting to it, watching it, and reducing its objects to the model.

mod connect;
mod errors;
pub mod file;
mod lenient;
mod names;
mod objects;
mod pause;
pub mod resolver;
mod servers;
mod session;
mod watch;
pub mod yaml;
pub mod zones;

pub use connect::{ClientConfig, client_config, retrying_client};
pub use errors::describe;
pub use objects::{Kind, Object, SERVICE_NAME_LABEL, SKIP_LABELS, ZONE_LABEL, reduce};
pub use servers::Servers;
pub use session::Session;
pub use watch::{PodNews, Reading, change, watch_all};
