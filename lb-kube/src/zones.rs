//! The text of the ConfigMaps. A value that cannot be read is left out alone.

use std::{
    collections::{BTreeMap, HashMap},
    fmt,
};

use anyhow::{Context, Result, bail, ensure};
use ipnet::IpNet;
use jiff::Timestamp;
use lb_core::{
    demand::Demand,
    model::ObjectName,
    text::{Faults, excerpt},
    zone_config::{self, ConfigMapData, Drain, Zone, ZoneConfig},
};
use serde_json::{Map, Value};

use crate::{errors::without_causes, lenient, yaml};

/// A zone's region.
pub const REGION: &str = "region";
/// The ranges that were given by hand.
pub const RANGES: &str = "ranges";
/// Those that have names, by their names.
pub const NAMED_RANGES: &str = "namedRanges";
/// The zone of the NAT gateway through which it reaches the internet.
pub const NAT_GATEWAY: &str = "natGateway";
/// The ranges of its Nodes and their pods, which each discovery replaces.
pub const NODE_RANGES: &str = "nodeRanges";
/// When its drain ends.
pub const DRAINED_UNTIL: &str = "drainedUntil";
/// In place of a time there.
pub const RESTORED: &str = "restored";
/// Whether its nodes fail `/healthz` while it is drained.
pub const FAIL_HEALTH_CHECKS: &str = "failHealthChecks";

/// The fields of one zone's entry.
pub fn fields(text: &str) -> Result<Map<String, Value>> {
    let text = &yaml::quote_strings(text);
    let fields: Option<_> =
        serde_saphyr::from_str_with_options(text, yaml::bounded(text)).map_err(without_causes)?;
    Ok(fields.unwrap_or_default())
}

/// An address or a range.
pub fn range(text: &str) -> Result<IpNet> {
    lenient::cidr(text)
        .or_else(|| lenient::ip(text.trim()).map(Into::into))
        .context("expected a range such as 10.1.0.0/16")
}

/// A name that becomes the value of a label.
pub fn label(text: &str) -> Result<String> {
    let is_label = text.len() <= 63
        && text.starts_with(|it: char| it.is_ascii_alphanumeric())
        && text.chars().all(|it| it.is_ascii_alphanumeric() || "-_.".contains(it));
    ensure!(
        is_label,
        "expected what a label can hold: at most 63 letters, digits, dashes, underscores and dots"
    );
    Ok(text.into())
}

/// Each value of a field that is read alone, with the name of its range if it has one.
fn items<'a>(key: &str, whole: &'a Value) -> Vec<(Option<&'a str>, &'a Value)> {
    let each = |name, value: &'a Value| {
        let values = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        values.iter().map(move |it| (name, it))
    };
    match (key, whole) {
        (NAMED_RANGES, Value::Object(all)) => {
            all.iter().flat_map(|(name, it)| each(Some(&**name), it)).collect()
        }
        (RANGES | NODE_RANGES, _) => each(None, whole).collect(),
        _ => vec![(None, whole)],
    }
}

fn zone(
    fields: &Map<String, Value>,
    mut complain: impl FnMut(&str, &Value, anyhow::Error),
) -> Zone {
    let (mut zone, mut until, mut fails_health_checks) = (Zone::default(), None, false);
    for (key, whole) in fields.iter().filter(|(_, value)| !value.is_null()) {
        for (name, value) in items(key, whole) {
            let mut read = || {
                match (&**key, value.as_str()) {
                    (REGION, name) => zone.region = Some(name.context("expected a name")?.into()),
                    (NAT_GATEWAY, name) => {
                        zone.nat_gateway = Some(label(name.unwrap_or_default())?.into());
                    }
                    (NODE_RANGES, text) => zone.node_ranges.push(range(text.unwrap_or_default())?),
                    (RANGES, text) => {
                        _ = zone.given_ranges.entry(range(text.unwrap_or_default())?).or_default();
                    }
                    (NAMED_RANGES, text) => {
                        let name = label(
                            name.context("expected ranges by name, such as {db: 10.9.0.0/24}")?,
                        )?;
                        zone.given_ranges
                            .insert(range(text.unwrap_or_default())?, Some(name.into()));
                    }
                    (DRAINED_UNTIL, Some(RESTORED)) => until = Some(Timestamp::MAX),
                    (DRAINED_UNTIL, text) => {
                        until = Some(text.and_then(|it| it.parse().ok()).context(
                            "expected a time such as 2030-01-31T18:00:00Z, or the word restored",
                        )?);
                    }
                    (FAIL_HEALTH_CHECKS, _) => {
                        fails_health_checks = value.as_bool().context("expected true or false")?;
                    }
                    _ => bail!("there is no such field"),
                }
                Ok(())
            };
            read().unwrap_or_else(|error| complain(key, value, error));
        }
    }
    Zone { drain: until.map(|until| Drain { until, fails_health_checks }), ..zone }
}

/// The lines about what is ignored in the ConfigMap with this name.
pub fn fault_lines(name: &str, faults: &Faults) -> Vec<String> {
    faults.lines(format!("ConfigMap {}/{name}", zone_config::NAMESPACE)).collect()
}

/// A sentence about the drained zones that no Node is in, as after a slip in the key.
pub fn stray_drains(zone_config: &ZoneConfig, has_nodes: impl Fn(&str) -> bool) -> Option<String> {
    const MOST_NAMED: usize = 10;
    let strays = zone_config.drained().iter().filter(|it| !has_nodes(it)).take(MOST_NAMED);
    let strays: Vec<_> = strays.map(|it| format!("{:?}", excerpt(it))).collect();
    (!strays.is_empty()).then(|| {
        format!(
            "no Node is in the drained zone {}, so that drain takes no pod out of service (check the key in the ConfigMap {})",
            strays.join(" or "),
            zone_config::ZONES
        )
    })
}

/// The zones, and the values that are ignored.
pub fn read_zone_config(entries: &ConfigMapData, now: Timestamp) -> (ZoneConfig, Faults) {
    let (mut zones, mut faults) = (BTreeMap::new(), Faults::default());
    for (name, text) in &entries.0 {
        let shown = excerpt(name);
        let fields = fields(text).inspect_err(|it| faults.add(format_args!("zone {shown}: {it}")));
        let complain = |key: &str, value: &Value, error| {
            faults.add(fmt::from_fn(|f| {
                let (key, value) = (excerpt(key), excerpt(&value.to_string()));
                write!(f, "{key} {value} of zone {shown}: {error}")
            }));
        };
        zones.insert(name.as_str().into(), zone(&fields.unwrap_or_default(), complain));
    }
    let zone_config = ZoneConfig::new(zones, now);
    if zone_config.drains_all() {
        faults.add("the drains: every zone is drained");
    }
    (zone_config, faults)
}

/// A Service's key among the demands. A key may have no slash, and neither name may have a dot.
pub fn demand_key(service: &ObjectName) -> String {
    format!("{}.{}", service.namespace, service.name)
}

/// The measured demands, and those that are ignored.
pub fn read_demands(entries: &ConfigMapData) -> (HashMap<ObjectName, Demand>, Faults) {
    let (mut demands, mut faults) = (HashMap::new(), Faults::default());
    for (key, text) in &entries.0 {
        let name = key.split_once('.').context("expected the key NAMESPACE.NAME");
        match name
            .and_then(|(namespace, name)| Ok((ObjectName::new(namespace, name), text.parse()?)))
        {
            Ok((name, demand)) => _ = demands.insert(name, demand),
            Err(error) => faults.add(format_args!("{}: {error}", excerpt(key))),
        }
    }
    (demands, faults)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(zones: &[(&str, &str)]) -> (ZoneConfig, Vec<String>) {
        let entries = zones.iter().map(|(name, text)| ((*name).into(), (*text).into()));
        let (zone_config, faults) = read_zone_config(
            &ConfigMapData(entries.collect()),
            "2030-01-01T00:00:00Z".parse().unwrap(),
        );
        (zone_config, fault_lines(zone_config::ZONES, &faults))
    }

    #[test]
    fn a_bad_value_is_named_and_spares_the_rest() {
        let (zone_config, faults) = read(&[
            (
                "a",
                "\u{feff}region: r\r\nranges: [10.0.0.0/8, 10.300.0.0/16]\r\ndrainedUntil: soon\r\ncolour: red\r\n",
            ),
            ("b", "ranges: 10.2.0.0/16 # pods\ndrainedUntil: 2030-01-01T03:00:00+01:00"),
            ("c", "{"),
            ("d", ""),
            ("e", "drainedUntil: 2029-12-31T00:00:00Z"),
        ]);
        assert_eq!(faults.len(), 4, "{faults:?}");
        assert!(faults.iter().any(|it| it.contains(r#"drainedUntil "soon" of zone a"#)));
        let zones = [[10, 1, 0, 1], [10, 2, 0, 1], [11, 0, 0, 1]]
            .map(|ip| zone_config.zone_of(ip.into()).map(|it| &**it));
        assert_eq!(
            (zones, zone_config.region(Some("a"))),
            ([Some("a"), Some("b"), None], Some("r"))
        );
        assert_eq!(zone_config.drained(), &["b".into()].into());
        assert_eq!(zone_config.next_change().unwrap().to_string(), "2030-01-01T02:00:00Z");
    }

    #[test]
    fn a_region_that_only_looks_like_a_number_or_a_switch_is_a_name_and_is_written_back() {
        for name in ["5e78487", "oN"] {
            let written = serde_saphyr::to_string(&fields(&format!("region: {name}")).unwrap());
            let (zone_config, faults) = read(&[("a", &written.unwrap())]);
            assert_eq!((zone_config.region(Some("a")), faults), (Some(name), vec![]));
        }
    }

    #[test]
    fn aliases_cannot_multiply_a_zone_or_the_lines_about_it() {
        let wide = format!("region: &a {}\nranges: [{}]", "x".repeat(50_000), "*a,".repeat(16_000));
        let deep = (1..15).fold("a0: &a0 [x, x]\n".to_owned(), |text, n| {
            text + &format!("a{n}: &a{n} [*a{0}, *a{0}]\n", n - 1)
        });
        let modest = "ranges: &pods [10.1.0.0/16]\nnodeRanges: *pods";
        let (zone_config, faults) = read(&[("a", &wide), ("b", &deep), ("c", modest)]);
        assert!(matches!(&faults[..], [a, b] if a.contains("zone a: ") && b.contains("zone b: ")));
        assert_eq!(zone_config.zones()["c"].ranges().count(), 2);
    }

    #[test]
    fn all_bad_values_are_counted_and_the_first_are_named_briefly() {
        let text = format!("ranges: [{}{}]", "y".repeat(100_000), ", x".repeat(49_999));
        let entries = ConfigMapData([("a".into(), text)].into());
        let faults = read_zone_config(&entries, Timestamp::UNIX_EPOCH).1;
        let lines = fault_lines(zone_config::ZONES, &faults);
        assert_eq!((faults.count(), lines.len()), (50_000, 21));
        assert!(lines[0].ends_with("y... of zone a: expected a range such as 10.1.0.0/16"));
        assert!(lines[20].ends_with("ignoring 49980 more values") && lines.concat().len() < 3000);
    }

    #[test]
    fn a_state_that_drains_every_zone_drains_none_until_one_drain_has_ended() {
        let (zone_config, faults) =
            read(&[("a", "drainedUntil: restored"), ("b", "drainedUntil: 2031-01-01T00:00:00Z")]);
        assert!(zone_config.drained().is_empty() && faults[0].contains("every zone is drained"));
        assert_eq!(
            zone_config.at(zone_config.next_change().unwrap()).drained(),
            &["a".into()].into()
        );
    }
}
