//! What the agent answers over HTTP.

mod http;
pub mod probes;
pub mod scrape;
