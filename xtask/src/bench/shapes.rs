//! Objects whose sizes multiply, and how long a change to another Service waits beside them.

use anyhow::Result;
use lb_tests::{
    api::{Api, SERVICES, SLICES},
    shapes::Shape,
};

use super::{control::Load, etcd};
use crate::report::Report;

/// More Services than this go straight into etcd.
const THROUGH_THE_API: usize = 100;
const BURST: usize = 40;
const PREFIX: &str = "shape-";

/// Each with its description, and with how many Services have it.
fn shapes(scale: u16) -> [(String, Shape, usize); 5] {
    let shape = |ports, endpoints| Shape { ports, endpoints, ..Shape::default() };
    let (ports, many, few) = (1000 * scale, 800 * usize::from(scale), 10 * usize::from(scale));
    let headless =
        Shape { is_headless: true, further_slices: u32::from(scale) - 1, ..shape(3000, 500) };
    // The API server is busy for long after thousands of Services have gone, so that shape is last.
    [
        (format!("1 Service of {ports} ports and 5 pods"), shape(ports, 5), 1),
        (format!("{scale} headless slices of 3000 ports and 500 pods"), headless, 1),
        (format!("{few} Services of 360 ports and 360 pods"), shape(360, 360), few),
        (
            format!("{few} Services of 250 ports and 250 external IPs"),
            Shape { external_ips: 250, ..shape(250, 1) },
            few,
        ),
        (
            format!("{many} Services of the same 3 pods and external IP"),
            Shape { external_ips: 1, ..shape(1, 3) },
            many,
        ),
    ]
}

fn create(api: &Api, shape: &Shape, count: usize) -> Result<()> {
    let (name, written) = (|it| format!("{PREFIX}{it}"), count.min(THROUGH_THE_API));
    (0..written).try_for_each(|index| shape.create(api, &name(index)))?;
    // A burst would leave the API server's own watch behind, and every change with it.
    for first in (written..count).step_by(BURST) {
        let part = first..count.min(first + BURST);
        etcd::copy(api, &name(0), part.clone().map(|it| Ok((name(it), shape.endpoints_of(0)))))?;
        etcd::await_cached(api, &name(part.end - 1))?;
    }
    Ok(())
}

pub(super) fn measure(
    load: &mut Load,
    api: &Api,
    report: &mut Report,
    scale: u16,
    rows: &str,
) -> Result<()> {
    for (what, shape, count) in shapes(scale).into_iter().filter(|it| it.0.contains(rows)) {
        load.beside(report, &what, || create(api, &shape, count))?;
        etcd::delete_services(PREFIX)?;
        lb_tests::eventually("the API server has none of them", || {
            for collection in [SERVICES, SLICES] {
                let listed = api.get(&format!("{collection}?limit=20"))?;
                anyhow::ensure!(!listed.to_string().contains(PREFIX), "some are left");
            }
            Ok(())
        })?;
    }
    Ok(())
}
