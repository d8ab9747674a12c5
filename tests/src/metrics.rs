//! A proxy's metrics.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow};

use crate::{cluster::http_get, host::Host};

/// One sample.
#[derive(Debug)]
pub struct Sample {
    /// The metric's name.
    pub name: String,
    /// Its labels.
    pub labels: BTreeMap<String, String>,
    /// Its value.
    pub value: f64,
}

impl Sample {
    /// Whether it is of this metric, and has these labels among its own.
    pub fn is(&self, name: &str, labels: &[(&str, &str)]) -> bool {
        self.name == name
            && labels.iter().all(|(key, value)| self.labels.get(*key).is_some_and(|it| it == value))
    }

    /// Its name and labels, as PromQL would select it.
    pub fn series(&self) -> String {
        let labels: Vec<_> = self.labels.iter().map(|(key, it)| format!("{key}={it:?}")).collect();
        if labels.is_empty() {
            self.name.clone()
        } else {
            format!("{}{{{}}}", self.name, labels.join(","))
        }
    }
}

/// Scrapes a port of the host's localhost. A page that is not well formed is an error.
pub fn scrape(host: &Host, port: u16) -> Result<Vec<Sample>> {
    let page = http_get(host, ([127, 0, 0, 1], port).into(), "/metrics")?.body;
    let (_, families) = nom_openmetrics::parser::prometheus(&page)
        .map_err(|error| anyhow!("the metrics are malformed: {:.500}", error.to_string()))?;
    let samples = families.iter().flat_map(|it| &it.samples).map(|sample| Sample {
        name: sample.name().into(),
        labels: sample.labels().iter().map(|it| (it.name.into(), it.value.clone())).collect(),
        value: sample.number(),
    });
    Ok(samples.collect())
}
