//! The Kubernetes API: watching it, and reducing its objects to the model.

mod lenient;
mod objects;
mod watch;

pub use objects::{Kind, Object};
pub(crate) use watch::{connect, watch_all};
