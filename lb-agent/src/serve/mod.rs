//! What the agent answers over HTTP.

mod http;
pub(crate) mod probes;
pub(crate) mod scrape;
