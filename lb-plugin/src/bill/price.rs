//! What traffic costs: the prices that are given, or else the cloud's list prices.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use clap::Args;
use lb_core::{
    prices::{AS_OF, CURRENCY, PRICED, Provider},
    traffic_stats::Nearness,
};
use serde::Serialize;

use super::volume::Volume;
use crate::output::{list, rounded};

/// Clouds bill a month as 730 hours.
const MONTH_SECONDS: f64 = 730.0 * 3600.0;

/// The prices that a user gives.
#[derive(Clone, Debug, Default, Args)]
pub struct Prices {
    /// What 10^9 bytes across zones cost, in any currency. No list price is then used [default: the list prices of AWS, GCP or Azure, and elsewhere none]
    #[arg(long, value_name = "PRICE", allow_negative_numbers = true, value_parser = per_gb)]
    pub price_per_gb: Option<f64>,
    /// What 10^9 bytes of one class cost: same_zone, cross_zone, cross_region, or internet for what is sent there
    #[arg(long = "price", value_name = "CLASS=PRICE", value_delimiter = ',', value_parser = of_class)]
    pub classes: Vec<(Nearness, f64)>,
    /// The currency of the prices that are given. With another than USD, no list price is used
    #[arg(long, value_name = "CODE", value_parser = currency)]
    pub currency: Option<String>,
}

fn per_gb(text: &str) -> Result<f64> {
    let price = text.parse().ok().filter(|price| (0.0..1e9).contains(price));
    price.context("expected a price such as 0.02")
}

fn of_class(text: &str) -> Result<(Nearness, f64)> {
    let (name, price) =
        text.split_once('=').context("expected a class and a price, such as internet=0.05")?;
    let class = PRICED.into_iter().find(|it| it.name() == name.replace('-', "_"));
    let known = || format!("expected one of the classes {}", list(PRICED.map(Nearness::name), 4));
    Ok((class.with_context(known)?, per_gb(price)?))
}

fn currency(text: &str) -> Result<String> {
    let is_code = text.len() == 3 && text.bytes().all(|it| it.is_ascii_alphabetic());
    is_code.then(|| text.to_uppercase()).context("expected three letters, such as EUR")
}

/// The prices in use. They have a provider and a date if any is a list price.
#[derive(Clone, Debug, Serialize)]
pub(super) struct Price {
    per_gb: BTreeMap<Nearness, f64>,
    provider: Option<Provider>,
    pub currency: Option<String>,
    as_of: Option<&'static str>,
    #[serde(skip)]
    given: BTreeMap<Nearness, f64>,
}

impl Prices {
    pub(super) fn choose(&self, provider: Option<Provider>) -> Option<Price> {
        let takes_list =
            self.price_per_gb.is_none() && self.currency.as_deref().is_none_or(|it| it == CURRENCY);
        let provider = provider.filter(|_| takes_list);
        let across = [Nearness::CrossZone, Nearness::CrossRegion]
            .into_iter()
            .filter_map(|it| Some((it, self.price_per_gb?)));
        let given: BTreeMap<_, _> = across.chain(self.classes.iter().copied()).collect();
        let listed =
            provider.into_iter().flat_map(|it| PRICED.map(|class| (class, it.per_gb(class))));
        let per_gb: BTreeMap<_, _> = listed.chain(given.clone()).collect();
        (!per_gb.is_empty()).then(|| Price {
            per_gb,
            provider,
            currency: self.currency.clone().or(provider.map(|_| CURRENCY.into())),
            as_of: provider.map(|_| AS_OF),
            given,
        })
    }
}

impl Price {
    fn exact_cost(&self, bytes: Volume) -> f64 {
        let billed = |class| {
            if class == Nearness::Internet { bytes.sent_to_internet } else { bytes.of(class) }
        };
        self.per_gb.iter().map(|(class, price)| billed(*class) / 1e9 * price).sum()
    }

    pub(super) fn cost(&self, bytes: Volume) -> f64 {
        rounded(self.exact_cost(bytes))
    }

    pub(super) fn monthly_cost(&self, bytes_per_second: Volume) -> f64 {
        rounded(self.exact_cost(bytes_per_second) * MONTH_SECONDS)
    }

    /// An amount, with its currency if that is known.
    pub(super) fn money(&self, amount: f64) -> String {
        let currency = self.currency.as_ref().map(|it| format!(" {it}"));
        format!("{amount:.2}{}", currency.unwrap_or_default())
    }

    /// Where it comes from, in sentences.
    pub(super) fn origin(&self) -> String {
        let words = |class| match class {
            Nearness::CrossZone => "between zones",
            Nearness::CrossRegion => "between regions",
            Nearness::Internet => "out to the internet",
            _ => "within a zone",
        };
        let is_plain = |it: &(&Nearness, &f64)| {
            *it.0 != Nearness::CrossRegion
                || self.provider.is_some()
                || self.given.get(&Nearness::CrossZone) != Some(it.1)
        };
        let given = self
            .given
            .iter()
            .filter(is_plain)
            .map(|(class, price)| format!("{} costs {price}", words(*class)));
        let given = Some(list(given, 4))
            .filter(|it| !it.is_empty())
            .map(|it| format!("A GB {it}, as given."));
        let listed = self.provider.map(|it| format!("{}, by its list of {AS_OF}.", it.terms()));
        let given = given.unwrap_or_else(|| "Pass --price if you pay other prices.".into());
        listed.into_iter().chain([given]).collect::<Vec<_>>().join(" ")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_month_costs_what_the_nodes_cloud_charges_unless_a_price_is_given() {
        let cost = |price_per_gb, id| {
            let price = Prices { price_per_gb, ..Prices::default() }.choose(Provider::of(id))?;
            Some(price.monthly_cost(Volume { cross_zone: 1e6, ..Volume::default() }))
        };
        assert_eq!(cost(None, "aws:///eu-west-1a/i-0abc"), Some(52.56));
        assert_eq!(cost(None, "gce://shop/europe-west1-b/node"), Some(24.475_157));
        assert_eq!(cost(None, "azure:///subscriptions/1/virtualMachines/0"), Some(0.0));
        assert_eq!(cost(Some(0.01), "azure:///subscriptions/1"), Some(26.28));
        for unknown in ["kind://podman/kind/worker", "aws", ""] {
            assert_eq!(cost(None, unknown), None);
        }
    }

    #[test]
    fn one_class_can_have_another_price_and_no_two_currencies_are_added() {
        let bytes =
            Volume { cross_zone: 1e9, internet: 9e9, sent_to_internet: 2e9, ..Volume::default() };
        let cost =
            |prices: Prices| prices.choose(Some(Provider::Aws)).map(|it| it.money(it.cost(bytes)));
        let classes = vec![of_class("internet=0.05").unwrap()];
        assert_eq!(cost(Prices::default()).unwrap(), "0.20 USD");
        assert_eq!(
            cost(Prices { classes: classes.clone(), ..Prices::default() }).unwrap(),
            "0.12 USD"
        );
        let euros = Prices { classes, currency: Some("EUR".into()), price_per_gb: None };
        assert_eq!(cost(euros).unwrap(), "0.10 EUR");
        assert!(
            ["internet", "moon=1", "internet=-1", "internet=NaN"]
                .iter()
                .all(|it| of_class(it).is_err())
        );
    }
}
