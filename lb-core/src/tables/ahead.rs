//! Plans many Services on a second thread, while the first is in the kernel with the earlier plans.

use std::{sync::mpsc::sync_channel, thread};

use anyhow::{Context, Result};

use super::plan::{NoRoom, Plan};
use crate::model::ObjectName;

/// Fewer Services than this are not worth a thread.
const MANY: usize = 256;
/// Plans are handed over once they have this many entries, as each handover may wake a thread.
const PARCEL: usize = 1024;

fn entries(plan: Option<&Plan>) -> usize {
    let sizes = plan.into_iter().flat_map(Plan::values).map(super::plan::PortPlan::size);
    1 + sizes.map(|it| it.frontends + it.backends).sum::<usize>()
}

/// Has `write` take each Service's `plan`, in the order of `names`.
pub(super) fn plan_and_write<'a>(
    names: &'a [ObjectName],
    plan: impl Fn(&ObjectName) -> Result<Plan, NoRoom> + Send,
    mut write: impl FnMut((Result<Plan, NoRoom>, &'a ObjectName)) -> Result<()>,
) -> Result<()> {
    let is_many = names.len() >= MANY;
    let mut plans = names.iter().map(move |name| (plan(name), name));
    if !is_many {
        return plans.try_for_each(write);
    }
    thread::scope(|scope| {
        let (sender, parcels) = sync_channel(1);
        let planner = move || {
            let (mut parcel, mut size) = (Vec::new(), 0);
            for planned in plans {
                size += entries(planned.0.as_ref().ok());
                parcel.push(planned);
                if size >= PARCEL {
                    size = 0;
                    // It fails only once a write has.
                    sender.send(std::mem::take(&mut parcel)).ok()?;
                }
            }
            sender.send(parcel).ok()
        };
        thread::Builder::new().spawn_scoped(scope, planner).context("cannot start a thread")?;
        parcels.into_iter().flatten().try_for_each(&mut write)
    })
}
