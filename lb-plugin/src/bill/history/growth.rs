//! How much the workloads' counters have grown, in `PromQL`. `increase` would miss what a series has
//! at its first scrape, which is all of a short job, and would guess at the ends.

pub(super) const BYTES: &str = "zonelb_workload_bytes_total";
pub(super) const COUNTING_START: &str = "zonelb_counting_start_time_seconds";

/// What the recording rules write: the growth by workload, the same without workloads and peers,
/// how many nodes that is of, and the zones' regions.
pub(super) const BY_WORKLOAD: &str = "workload:zonelb_bytes:increase5m";
pub(super) const BY_NAMESPACE: &str = "namespace:zonelb_bytes:increase5m";
pub(super) const NODES: &str = "cluster:zonelb_counting_nodes:count";
pub(super) const REGIONS: &str = "zone_region:zonelb_zone_info:max";
/// The seconds that each of their samples covers, and how long before its time that ends.
pub(super) const RULE_STEP: i64 = 300;
pub(super) const RULE_DELAY: i64 = 60;

/// A counter is followed across a gap of so many seconds in its scrapes.
const GAP: i64 = 3600;
/// Labels that tell one agent of a node from the next, or one scraper from another. The counts go on across both.
const SCRAPERS: &str = "pod, pod_name, kubernetes_pod_name, uid, container, endpoint, job, service, \
    controller_revision_hash, pod_template_generation, prometheus_replica, replica";

/// Each node's series, with their growth in the `step` seconds that have ended `delay` seconds ago.
/// A counter grows from its last value, or else from the one that it had under the node's last agent,
/// or else from zero. But if nobody has seen the node before, all that it has counted before
/// `start`, or more than a gap ago, is of another time. And a value from before a reboot is not grown from.
pub(super) fn growth(step: i64, delay: i64, start: Option<i64>) -> String {
    let offset = if delay == 0 { String::new() } else { format!(" offset {delay}s") };
    let during = |function, metric| format!("{function}_over_time({metric}[{step}s]{offset})");
    let before = |metric| format!("last_over_time({metric}[{GAP}s] offset {}s)", step + delay);
    let (last, lowest, earlier) = (during("last", BYTES), during("min", BYTES), before(BYTES));
    let began = during("last", COUNTING_START);
    let is_early = start.map(|it| format!(" or {began} < {it}")).unwrap_or_default();
    let unseen = format!(
        "({began} < time() - {GAP}{is_early}) unless on (instance) {}",
        before(COUNTING_START)
    );
    let inherited = format!(
        "0 * {last} + ignoring ({SCRAPERS}) group_left () max without ({SCRAPERS}) ({earlier})"
    );
    let base = format!("{earlier} or {inherited} or {lowest} and on (instance) ({unseen})");
    let (since, earliest) = (format!("max by (instance) ({began})"), step + delay);
    let is_of_this_boot =
        |offset| format!("timestamp({BYTES}{offset}) >= on (instance) group_left () {since}");
    // Without a scrape just before the step, only a new start time tells that the series was absent.
    let rebooted = format!(
        "{since} != min by (instance) (min_over_time({COUNTING_START}[{GAP}s] offset {earliest}s)) \
         and on (instance) {COUNTING_START} offset {earliest}s or {since} != max by (instance) ({})",
        before(COUNTING_START)
    );
    let reborn = format!(
        "{} and on (instance) ({rebooted}) unless ignoring ({SCRAPERS}) {}",
        is_of_this_boot(offset.clone()),
        is_of_this_boot(format!(" offset {earliest}s"))
    );
    format!(
        "max without ({SCRAPERS}) ({last} - (({base}) <= {lowest} unless ({reborn})) or {last})"
    )
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    #[test]
    fn the_recording_rules_have_the_same_expression() {
        let text = include_str!("../../../../manifests/chart/monitoring/rules.yaml");
        let group = serde_saphyr::from_str::<Value>(text).unwrap()["groups"][0].take();
        let rules = group["rules"].as_array().unwrap();
        let names: Vec<_> = rules.iter().map(|it| it["record"].as_str().unwrap()).collect();
        assert_eq!(names, [BY_WORKLOAD, BY_NAMESPACE, NODES, REGIONS]);
        assert_eq!(group["interval"], format!("{RULE_STEP}s"));
        let bare = |text: &str| text.split_whitespace().collect::<String>();
        let expected =
            format!("sum without (instance, node) ({}) > 0", growth(RULE_STEP, RULE_DELAY, None));
        assert_eq!(bare(rules[0]["expr"].as_str().unwrap()), bare(&expected));
    }
}
