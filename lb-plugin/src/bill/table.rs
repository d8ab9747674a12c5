//! A sample, for a terminal.

use lb_core::traffic_stats::Nearness;

use super::{
    advice::Change,
    sample::{ClientRow, Sample, ServiceRow, ZoneRow},
    volume::Volume,
};
use crate::output::{percent, rate, table_of};

const UNKNOWN: &str = "unknown";

pub(super) fn service_name(name: &str, is_headless: bool) -> String {
    if is_headless { format!("{name} (headless)") } else { name.into() }
}

pub(super) fn way(row: &ZoneRow) -> String {
    let [from, to] =
        [&row.client_zone, &row.backend_zone].map(|it| it.as_deref().unwrap_or(UNKNOWN));
    format!("{from} -> {to}")
}

impl ServiceRow {
    /// `known`, unless it would be a zero that stands for traffic which cannot be placed.
    pub(super) fn or_unknown(&self, known: String) -> String {
        let bytes = self.bytes_per_second;
        if bytes.cross_zone == 0.0 && bytes.unknown > 0.0 { UNKNOWN.into() } else { known }
    }

    pub(super) fn cost_or_unknown(&self, known: String) -> String {
        if self.bytes_per_second.far() > 0.0 { known } else { self.or_unknown(known) }
    }
}

impl Sample {
    fn advice(&self, change: Option<&Change>) -> String {
        change.map(|it| it.brief(&self.worth(it.saved))).unwrap_or_default()
    }

    pub(super) fn cost(&self, cost: Option<f64>) -> Option<String> {
        self.price.as_ref().map(|_| cost.map_or(UNKNOWN.into(), |it| format!("{it:.2}")))
    }

    fn total_name(&self) -> String {
        if self.partial { "total (partial)" } else { "total" }.into()
    }

    /// The classes that have a column only if there is such traffic.
    pub(super) fn further(&self) -> impl Iterator<Item = (Nearness, &'static str)> {
        let all = [(Nearness::CrossRegion, "CROSS-REGION"), (Nearness::Internet, "INTERNET")];
        all.into_iter().filter(|it| self.total.bytes_per_second.of(it.0) > 0.0)
    }

    fn further_cells(&self, bytes: Volume) -> impl Iterator<Item = String> {
        self.further().map(move |it| rate(bytes.of(it.0)))
    }

    /// A row's cells from the cross-zone one to its cost.
    fn far_cells(&self, row: &ZoneRow, unknown: String) -> impl Iterator<Item = String> {
        let bytes = Volume::new(row.locality, row.bytes_per_second);
        let crossing =
            if row.locality == Nearness::Unknown { unknown } else { rate(bytes.cross_zone) };
        [crossing].into_iter().chain(self.further_cells(bytes)).chain(self.cost(row.monthly_cost))
    }

    fn header<'a>(&self, columns: &[&'a str], has_advice: bool) -> Vec<&'a str> {
        columns
            .iter()
            .copied()
            .chain(self.further().map(|it| it.1))
            .chain(self.price.as_ref().map(|_| "COST/MONTH"))
            .chain(has_advice.then_some("ADVICE"))
            .collect()
    }

    fn total_cells(&self) -> impl Iterator<Item = String> {
        let (total, bytes) = (&self.total, self.total.bytes_per_second);
        let cost = self.cost(total.monthly_cost).map(|it| total.cost_or_unknown(it));
        [total.or_unknown(rate(bytes.cross_zone))]
            .into_iter()
            .chain(self.further_cells(bytes))
            .chain(cost)
    }

    pub(super) fn by_service(&self) -> String {
        let has_advice = self.has_advice;
        let cells = |name: String, row: &ServiceRow| {
            let Volume { cross_zone, same_zone, same_node, unknown, .. } = row.bytes_per_second;
            let mut cells = vec![
                name,
                row.or_unknown(rate(cross_zone)),
                row.or_unknown(percent(row.cross_zone_share)),
            ];
            cells.extend([same_zone, same_node, unknown].map(rate));
            cells.push(format!("{:.1}", row.connections_per_second));
            cells.extend(self.further_cells(row.bytes_per_second));
            cells.extend(self.cost(row.monthly_cost).map(|it| row.cost_or_unknown(it)));
            cells
                .extend(has_advice.then(|| {
                    self.advice(self.changes.iter().find(|it| it.service == row.service))
                }));
            cells
        };
        let rows = self.services.iter().map(|it| cells(service_name(&it.service, it.headless), it));
        let header = self.header(
            &["SERVICE", "CROSS-ZONE", "SHARE", "SAME ZONE", "SAME NODE", "UNKNOWN", "CONN/S"],
            has_advice,
        );
        table_of(&header, rows.chain([cells(self.total_name(), &self.total)]))
    }

    /// What is known to stay in its zone is left out.
    pub(super) fn by_client(&self) -> String {
        let cells =
            |ClientRow { client, service, headless, traffic, advice, remark, .. }: &ClientRow| {
                [client.clone(), service_name(service, *headless), way(traffic)]
                    .into_iter()
                    .chain(
                        self.far_cells(
                            traffic,
                            format!("up to {}", rate(traffic.bytes_per_second)),
                        ),
                    )
                    .chain([self.advice(advice.as_ref()) + remark])
                    .collect()
            };
        let rows =
            self.clients.iter().filter(|it| it.traffic.locality != Nearness::SameZone).map(cells);
        let total = [self.total_name(), String::new(), String::new()]
            .into_iter()
            .chain(self.total_cells())
            .collect();
        table_of(
            &self.header(&["CLIENT", "SERVICE", "ZONES", "CROSS-ZONE"], true),
            rows.chain([total]),
        )
    }

    pub(super) fn by_zones(&self) -> String {
        let cells = |row: &ZoneRow| {
            [way(row), rate(row.bytes_per_second)]
                .into_iter()
                .chain(self.far_cells(row, UNKNOWN.into()))
                .collect()
        };
        let total = [self.total_name(), rate(self.total.bytes_per_second.total())]
            .into_iter()
            .chain(self.total_cells())
            .collect();
        table_of(
            &self.header(&["ZONES", "TRAFFIC", "CROSS-ZONE"], false),
            self.zones.iter().map(cells).chain([total]),
        )
    }
}
