//! Services whose sizes multiply, with endpoints that exist only on paper.

use std::net::Ipv4Addr;

use anyhow::Result;
use serde_json::{Value, json};

use crate::{
    api::{Api, SERVICES, SLICES},
    host::Family,
    objects::slice,
};

/// An IPv4 Service and its slices. All shapes draw on the same endpoints and external IPs.
#[derive(Clone, Copy, Debug, Default)]
pub struct Shape {
    /// The ports of each slice, and of the Service unless that is headless.
    pub ports: u16,
    /// The endpoints of each slice.
    pub endpoints: u32,
    /// The slices besides the first, which has the Service's name.
    pub further_slices: u32,
    /// The Service's external IPs.
    pub external_ips: u32,
    /// Whether it is headless.
    pub is_headless: bool,
}

fn address(network: [u8; 2], host: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits(Ipv4Addr::new(network[0], network[1], 0, 1).to_bits() + host)
}

impl Shape {
    /// The endpoints of the slice with this number.
    pub fn endpoints_of(&self, slice: u32) -> Value {
        let hosts = slice * self.endpoints..(slice + 1) * self.endpoints;
        hosts.map(|host| json!({ "addresses": [address([10, 200], host)] })).collect()
    }

    /// Creates it.
    pub fn create(&self, api: &Api, name: &str) -> Result<()> {
        let port = |port| json!({ "name": format!("p{port}"), "port": port });
        let ports: Value = (1..=self.ports).map(port).collect();
        let external_ips: Vec<_> =
            (0..self.external_ips).map(|it| address([198, 19], it)).collect();
        let spec = if self.is_headless {
            json!({ "clusterIP": "None" })
        } else {
            json!({ "ports": ports, "externalIPs": external_ips })
        };
        api.create(SERVICES, &json!({ "metadata": { "name": name }, "spec": spec }))?;
        (0..=self.further_slices).try_for_each(|number| {
            let own = if number == 0 { name.into() } else { format!("{name}-{number}") };
            let mut slice = slice(&own, name, Family::V4, &ports, &[]);
            slice["endpoints"] = self.endpoints_of(number);
            if self.is_headless {
                slice["metadata"]["labels"]["service.kubernetes.io/headless"] = "".into();
            }
            api.create(SLICES, &slice).map(drop)
        })
    }
}
