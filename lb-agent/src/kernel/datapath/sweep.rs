//! Frees the room that expired flows take. The programs already treat them as gone.

use std::collections::HashSet;

use anyhow::{Context, Result};
use aya::programs::{SchedClassifier, TestRun, TestRunOptions};
use bytemuck::Zeroable;
use lb_common::{Flow, FlowId, REAP_BATCH, Share, Shares, Worth};
use nix::net::if_::{Interface, if_nameindex};

use super::{Maps, Programs, now};

/// Removes expired flows.
pub struct Reaper(SchedClassifier);

impl Reaper {
    /// Loads the program that does the removing.
    pub fn new(programs: &mut Programs) -> Result<Self> {
        let info = programs.tc("reap")?.info()?;
        Ok(Self(SchedClassifier::from_program_info(info, "reap".into())?))
    }

    /// Removes every flow that has expired or has lost its pod's link, and shows the others to
    /// `visit`.
    pub fn sweep(&self, maps: &Maps, mut visit: impl FnMut(&Flow)) -> Result<()> {
        let (now, mut expired) = (now()?, Vec::<FlowId>::new());
        let links = if_nameindex().context("cannot list the node's links")?;
        let links: HashSet<_> = links.iter().map(Interface::index).chain([0]).collect();
        let mut sort = |flow: &Flow| {
            let link = if flow.id.is_outside() { 0 } else { flow.request.arrives_on };
            match flow.worth(now) {
                Worth::Nothing => expired.push(flow.id),
                Worth::RestingPort => {}
                // The program keeps it if its link is only newer than the list.
                _ if !links.contains(&link) => expired.push(flow.id),
                _ => visit(flow),
            }
        };
        // The programs' counts drift when another release's run, or when a resize loses a flow.
        let mut shares = Shares::zeroed();
        maps.pod_flows.for_each(|_, flow| {
            if flow.share != Share::NONE {
                *shares.of(flow.share) += 1;
                shares.total += 1;
            }
            sort(flow);
        })?;
        maps.shares()?.put(&0, &shares)?;
        maps.outside_flows.for_each(|_, flow| sort(flow))?;
        for ids in expired.chunks(REAP_BATCH) {
            let packet = [&[0; libc::ETH_HLEN as usize], bytemuck::cast_slice(ids)].concat();
            self.0
                .test_run(TestRunOptions { data_in: Some(&packet), ..TestRunOptions::default() })
                .context("cannot remove expired flows")?;
        }
        Ok(())
    }
}
