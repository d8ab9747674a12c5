//! A period's traffic in rows, with its cost.

use std::{
    collections::{BTreeMap, BTreeSet},
    str::FromStr,
};

use anyhow::{Result, bail};
use lb_core::{
    peers::{INTERNET, INTERNET_ZONE},
    prices::Provider,
    traffic_stats::Regions,
    usage::SeriesKey,
    workload::label_key,
};

use super::period::Period;
use crate::{
    bill::{
        price::{Price, Prices},
        timeline::Bar,
        volume::Volume,
    },
    output::size,
};

/// How a time is shown.
pub(super) const TIME: &str = "%Y-%m-%d %H:%M:%S UTC";
const NO_VALUE: &str = "(none)";

/// What each row stands for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum By {
    Namespace,
    Workload,
    Service,
    Zones,
    Label(String),
}

impl FromStr for By {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        Ok(match (text, text.strip_prefix("label:")) {
            (_, Some(key)) => Self::Label(label_key(key)?),
            ("namespace", _) => Self::Namespace,
            ("workload", _) => Self::Workload,
            ("service", _) => Self::Service,
            ("zones", _) => Self::Zones,
            _ => bail!("expected namespace, workload, service, zones or label:KEY"),
        })
    }
}

impl By {
    /// The name of the key's column.
    pub(super) fn name(&self) -> &str {
        match self {
            Self::Namespace => "namespace",
            Self::Workload => "workload",
            Self::Service => "service",
            Self::Zones => "zones",
            Self::Label(key) => key,
        }
    }

    fn value(&self, key: SeriesKey) -> String {
        let value = match self {
            Self::Namespace => key.namespace,
            Self::Workload if key.namespace.starts_with('(') => key.workload,
            Self::Workload => format!("{}/{}", key.namespace, key.workload),
            Self::Service => key.peer,
            Self::Zones => format!("{} -> {}", key.client_zone, key.backend_zone),
            Self::Label(name) => key.labels.get(name).cloned().unwrap_or_default(),
        };
        if value.is_empty() { NO_VALUE.into() } else { value }
    }
}

/// What a source has for a period.
pub(super) struct History {
    pub source: String,
    pub period: Period,
    /// The share of the period that was asked for which has data.
    pub covered: f64,
    /// Whether any agent is known to be missing.
    pub is_partial: bool,
    pub regions: Regions,
    pub providers: BTreeSet<Provider>,
    pub rows: BTreeMap<String, Volume>,
    pub timeline: Vec<Bar>,
    pub notes: Vec<String>,
}

impl History {
    pub(super) fn new(source: &str, period: Period) -> Self {
        Self {
            source: source.into(),
            period,
            covered: 0.0,
            is_partial: false,
            regions: Regions::default(),
            providers: BTreeSet::new(),
            rows: BTreeMap::new(),
            timeline: Vec::new(),
            notes: Vec::new(),
        }
    }

    /// Adds the bytes of requests and of replies, and returns their sum.
    pub(super) fn add(
        &mut self,
        by: &By,
        series: impl Iterator<Item = (SeriesKey, [f64; 2])>,
    ) -> Volume {
        let add = |(key, [requests, replies]): (SeriesKey, [f64; 2])| {
            let [from, to] = [&key.client_zone, &key.backend_zone]
                .map(|it| Some(&**it).filter(|it| !it.is_empty()));
            let sent_to_internet = if key.peer == INTERNET || to == Some(INTERNET_ZONE) {
                requests
            } else if from == Some(INTERNET_ZONE) {
                replies
            } else {
                0.0
            };
            let volume = Volume {
                sent_to_internet,
                ..Volume::new(self.regions.nearness(from, to), requests + replies)
            };
            *self.rows.entry(by.value(key)).or_default() += volume;
            volume
        };
        series.filter(|(_, [requests, replies])| requests + replies > 0.0).map(add).sum()
    }
}

pub(super) struct Row {
    pub name: String,
    pub bytes: Volume,
    pub cost: Option<f64>,
}

pub(super) struct Statement {
    pub by: By,
    /// The dearest first.
    pub rows: Vec<Row>,
    pub total: Row,
    pub price: Option<Price>,
    pub notes: Vec<String>,
    pub history: History,
}

impl Statement {
    pub(super) fn new(mut history: History, by: By, prices: &Prices) -> Self {
        let price = prices
            .choose(history.providers.first().copied().filter(|_| history.providers.len() == 1));
        let row = |(name, bytes): (String, Volume)| Row {
            name,
            bytes,
            cost: price.as_ref().map(|it| it.cost(bytes)),
        };
        let total = row(("total".into(), history.rows.values().copied().sum()));
        let mut rows: Vec<_> = std::mem::take(&mut history.rows).into_iter().map(row).collect();
        rows.sort_by(|a, b| {
            b.cost.unwrap_or(0.0).total_cmp(&a.cost.unwrap_or(0.0)).then(a.bytes.order(b.bytes))
        });

        let mut notes = std::mem::take(&mut history.notes);
        if let By::Label(key) = &by
            && rows.iter().all(|it| it.name == NO_VALUE)
        {
            notes.push(format!("No traffic has the label {key}. The agents keep it from when they get --pod-labels={key}, or the chart's value counting.podLabels."));
        }
        if total.bytes.unknown > 0.0 {
            notes.push(format!("{} may or may not have crossed zones, as one end had no known zone, and has no cost here.", size(total.bytes.unknown)));
        }
        notes.push(price.as_ref().map_or_else(
            || "There are no costs, as the Nodes' cloud is not known. Pass --price-per-gb to get them.".into(),
            Price::origin,
        ));
        Self { by, rows, total, price, notes, history }
    }
}
