//! Outlier detection: which backends ail, by what the programs have measured.

mod evidence;
mod group;
pub mod report;
#[cfg(test)]
mod simulation;

pub use self::{
    evidence::{Ailment, Evidence},
    group::{Finding, Group},
};
