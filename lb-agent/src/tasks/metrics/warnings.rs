//! What the node does not serve as kube-proxy would. Each is logged when it comes and when it goes,
//! and is a metric in between.

use std::{
    collections::BTreeSet,
    sync::{Mutex, MutexGuard, PoisonError},
};

use anyhow::Result;
use log::{info, warn};
use prometheus::Registry;

use super::register::gauges;
use crate::kernel::node::{firewall::Bypassed, unsupported::UnsupportedDevice};

/// Of each kind, no more are given a series.
const MOST_SERIES: usize = 100;

#[derive(Default)]
pub(crate) struct Warnings {
    unsupported: Mutex<BTreeSet<UnsupportedDevice>>,
    bypassed: Mutex<BTreeSet<Bypassed>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn replace<T: Ord>(
    held: &Mutex<BTreeSet<T>>,
    now: BTreeSet<T>,
    came: impl Fn(&T),
    went: impl Fn(&T),
) {
    let mut held = lock(held);
    now.difference(&held).for_each(came);
    held.difference(&now).for_each(went);
    *held = now;
}

impl Warnings {
    pub(crate) fn set_unsupported(&self, unsupported: BTreeSet<UnsupportedDevice>) {
        let came = |device: &UnsupportedDevice| warn!("{device} ({})", device.cause.remedy());
        replace(&self.unsupported, unsupported, came, |device| {
            info!("the warning about {} no longer holds", device.device);
        });
    }

    pub(crate) fn set_bypassed(&self, chains: BTreeSet<Bypassed>) {
        let came = |chain: &Bypassed| {
            warn!("the firewall is bypassed: {chain} {} ({})", Bypassed::MEANING, Bypassed::REMEDY);
        };
        replace(&self.bypassed, chains, came, |chain| {
            info!("{chain} no longer has a rule that is bypassed");
        });
    }

    pub(crate) fn read(&self, to: &Registry) -> Result<()> {
        let help = "1 for each device whose traffic is not served as kube-proxy would serve it";
        let devices = gauges(to, "zonelb_device_unsupported", help, &["device", "reason"])?;
        for UnsupportedDevice { device, cause } in lock(&self.unsupported).iter().take(MOST_SERIES)
        {
            devices.with_label_values(&[device.as_str(), cause.code()]).set(1);
        }
        let help = "1 for each prerouting chain with a rule that can drop Service traffic, and that zonelb bypasses";
        let chains =
            gauges(to, "zonelb_firewall_chain_bypassed", help, &["family", "table", "chain"])?;
        for Bypassed { family, table, chain, .. } in lock(&self.bypassed).iter().take(MOST_SERIES) {
            chains.with_label_values(&[*family, table, chain]).set(1);
        }
        Ok(())
    }
}
