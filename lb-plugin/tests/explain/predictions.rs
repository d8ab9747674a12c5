//! What is in force, and the figures that follow.

use serde_json::{Value, json};

use crate::{explain, node, objects, report, same_zone, service, slice};

const LOPSIDED: &str = "a1 b1 b1 b1 b1 b1 c1 c1 c1 c1 c1";

/// The cross-zone share and the hottest load, in hundredths.
fn figures(prediction: &Value) -> [String; 2] {
    ["cross_zone_share", "hottest_load"]
        .map(|key| format!("{:.2}", prediction[key].as_f64().unwrap()))
}

#[test]
fn a_change_is_shown_before_it_is_made() {
    for (changes, expected) in [
        ("--what-if PreferSameZone", ["0.00", "3.67"]),
        ("--what-if PreferSameZone --max-overload 1.2", ["0.22", "1.20"]),
        ("--what-if PreferSameZone --without-zone b", ["0.00", "3.00"]),
        ("--what-if PreferSameNode --without-zone a --without-zone b", ["0.00", "1.00"]),
        ("--without-zone c", ["0.50", "1.00"]),
        // Zone a has half of the CPUs, and so is given hints for 5 of the 11.
        ("--what-if Auto", ["0.27", "1.22"]),
    ] {
        let port = &report(changes, &objects(&json!({}), LOPSIDED))["ports"][0];
        assert_eq!(figures(&port["before"]), ["0.67", "1.00"], "{changes}");
        assert_eq!(figures(&port["prediction"]), expected, "{changes}");
    }
}

#[test]
fn auto_gives_up_on_three_equal_zones_at_the_known_counts() {
    let gives_up = |count: &usize| {
        let endpoints = ["a1 ", "b1 ", "c1 "].into_iter().cycle().take(*count).collect::<String>();
        let objects = [service(&json!({})), slice(&endpoints), node("a1"), node("b1"), node("c1")];
        report("--what-if Auto", &objects)["ports"][0]["in_force"][0]["scope"] == "everywhere"
    };
    assert_eq!((1..=14).filter(gives_up).collect::<Vec<_>>(), [1, 2, 4, 5, 8, 11]);
}

#[test]
fn one_node_is_told_why_each_endpoint_is_in_or_out() {
    let objects = objects(&json!({ "trafficDistribution": "PreferSameNode" }), "a1+! a1~ a1- b1+!");
    let port = &report("--node a2", &objects)["ports"][0];
    let endpoints = port["endpoints"].as_array().unwrap().iter();
    assert_eq!(
        endpoints.map(|it| (it["used"] == true, it["why"].as_str().unwrap())).collect::<Vec<_>>(),
        [
            (true, "hinted for zone a"),
            (false, "terminating, and others are ready"),
            (false, "not ready"),
            (false, "hinted for zone b"),
        ]
    );
    assert_eq!(port["in_force"].as_array().unwrap().len(), 1);
}

#[test]
fn a_local_policy_loses_the_share_of_the_nodes_without_an_endpoint() {
    let report = report("", &objects(&json!({ "internalTrafficPolicy": "Local" }), "a1 b1"));
    assert_eq!(report["ports"][0]["prediction"]["lost_share"], 0.5);
}

#[test]
fn without_nodes_the_endpoints_say_where_the_zones_are() {
    let text = explain(
        "-f - shop/web",
        json!([service(&same_zone()), slice("a1+ b1+ b1+ b1+")]).to_string(),
    )
    .unwrap();
    assert!(
        text.contains("gets 2.00 times the mean") && text.contains("No Nodes were read"),
        "{text}"
    );
}

#[test]
fn what_does_not_exist_is_named() {
    for (arguments, words) in [
        ("shop/cart", "no Service named shop/cart"),
        ("web -n other", "no Service named other/web"),
        ("shop/web -n other", "--namespace names another"),
        ("a/b/c", "cannot be the name"),
        ("--node d1", "no node is named \"d1\""),
        ("--without-zone d", "the zones are: a, b, c"),
    ] {
        let error =
            explain(&format!("{arguments} -f -"), json!(objects(&json!({}), "a1")).to_string())
                .unwrap_err();
        assert!(error.contains(words), "{error}");
    }
}

#[test]
fn a_trial_says_what_it_takes_to_be_requested() {
    let input = json!(objects(&json!({}), "a1 b1 c1")).to_string();
    let text = explain("-f - shop/web --what-if PreferSameZone", input).unwrap();
    let requested = text.lines().find(|it| it.starts_with("Requested:")).unwrap();
    assert!(requested.contains("PreferSameZone"), "{text}");
}

#[test]
fn the_loss_of_a_databases_only_zone_is_an_outage_and_no_saving() {
    let input = json!(objects(&json!({}), "b1")).to_string();
    let audit = explain("-f - --without-zone b", &input).unwrap();
    assert!(audit.contains("67% -> DOWN"), "{audit}");
    let text = explain("-f - shop/web --without-zone b", input).unwrap();
    assert!(!text.contains("selector") && !text.contains("-> 0%"), "{text}");
}

#[test]
fn having_no_endpoints_comes_before_advice_on_locality() {
    assert_eq!(report("", &objects(&json!({}), "a1-"))["findings"][0]["code"], "no_endpoints");
}

#[test]
fn a_demand_moves_the_load_and_says_where_replicas_are_needed() {
    let objects = objects(&same_zone(), "a1+ a1+ b1+ b1+ c1+ c1+");
    let port = &report("--demand a=4,b=1,c=1", &objects)["ports"][0];
    assert_eq!(figures(&port["prediction"]), ["0.00", "2.00"]);
    assert_eq!(port["replicas_needed"], json!({ "a": 4, "b": 1, "c": 1 }));
}

#[test]
fn traffic_to_an_endpoint_that_is_in_no_known_zone_is_unknown_and_not_local() {
    let port = &report("", &objects(&json!({}), "x1?"))["ports"][0];
    // Of five nodes, only the endpoint's own is sure to share its zone.
    assert_eq!(port["prediction"]["unknown_share"], 0.8);
}
