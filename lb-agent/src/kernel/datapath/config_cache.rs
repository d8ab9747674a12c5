//! Keeps the ConfigMaps' data for an agent that starts while they cannot be read.

use anyhow::Result;
use lb_common::TextPart;
use lb_core::zone_config::ConfigMapData;

use super::Maps;

const PARTS: u32 = Maps::CONFIG_MAP_PARTS;

impl Maps {
    /// Replaces the data that has this number.
    pub(crate) fn cache_config_map(&self, number: u32, entries: &ConfigMapData) -> Result<()> {
        let (table, text) = (&self.config_maps, serde_json::to_vec(entries)?);
        let mut parts = table.entries()?;
        parts.retain(|(key, _)| key / PARTS != number);
        let keys = (0..PARTS).map(|part| number * PARTS + part);
        table.replace_all(
            &parts
                .into_iter()
                .chain(keys.zip(text.chunks(size_of::<TextPart>()).map(TextPart::new)))
                .collect(),
        )
    }

    /// Fails unless it was written whole.
    pub(crate) fn cached_config_map(&self, number: u32) -> Result<ConfigMapData> {
        let mut parts = self.config_maps.entries()?;
        parts.retain(|(key, _)| key / PARTS == number);
        parts.sort_by_key(|(key, _)| *key);
        Ok(serde_json::from_slice(&parts.iter().flat_map(|(_, it)| it.0).collect::<Vec<_>>())?)
    }
}
