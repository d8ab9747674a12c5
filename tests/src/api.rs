//! The API server, through `kubectl proxy`.

use std::net::Ipv4Addr;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use ureq::{Agent, http::Request};

/// Where `kubectl proxy` listens.
pub const PROXY_PORT: u16 = 8001;

/// The Services of the default namespace.
pub const SERVICES: &str = "/api/v1/namespaces/default/services";
/// The slices of the default namespace.
pub const SLICES: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices";
/// The Pods of the default namespace.
pub const PODS: &str = "/api/v1/namespaces/default/pods";
/// The Nodes.
pub const NODES: &str = "/api/v1/nodes";

/// An HTTP client that takes any status for an answer.
pub fn http_client() -> Agent {
    let config = Agent::config_builder().http_status_as_error(false).proxy(None);
    config.timeout_global(Some(crate::PATIENCE)).build().into()
}

/// A client of the API server.
#[derive(Clone)]
pub struct Api(Agent, Ipv4Addr);

impl Default for Api {
    fn default() -> Self {
        Self::at(Ipv4Addr::LOCALHOST)
    }
}

impl Api {
    /// A client for whom the sandbox has this address.
    pub fn at(sandbox: Ipv4Addr) -> Self {
        Self(http_client(), sandbox)
    }

    fn send(&self, method: &str, path: &str, content_type: &str, body: &str) -> Result<String> {
        let request =
            Request::builder().method(method).uri(format!("http://{}:{PROXY_PORT}{path}", self.1));
        let mut response = self.0.run(request.header("content-type", content_type).body(body)?)?;
        let text = response.body_mut().read_to_string()?;
        ensure!(response.status().is_success(), "{method} {path}: {}: {text}", response.status());
        Ok(text)
    }

    fn json(&self, method: &str, path: &str, content_type: &str, body: &str) -> Result<Value> {
        serde_json::from_str(&self.send(method, path, content_type, body)?)
            .context("the API sent no JSON")
    }

    pub(crate) fn get_text(&self, path: &str) -> Result<String> {
        self.send("GET", path, "text/plain", "")
    }

    /// Reads an object or a list.
    pub fn get(&self, path: &str) -> Result<Value> {
        self.json("GET", path, "application/json", "")
    }

    /// Creates an object in a collection.
    pub fn create(&self, collection: &str, object: &Value) -> Result<Value> {
        self.json("POST", collection, "application/json", &object.to_string())
    }

    /// Changes an object with a JSON merge patch.
    pub fn patch(&self, path: &str, changes: &Value) -> Result<Value> {
        self.json("PATCH", path, "application/merge-patch+json", &changes.to_string())
    }

    /// Deletes an object, or what a selector finds in a collection.
    pub fn delete(&self, path: &str) -> Result<()> {
        self.send("DELETE", path, "application/json", "").map(drop)
    }
}
