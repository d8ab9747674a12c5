//! Applies slow start and the backends' health to a choice of backends.

use std::{collections::BTreeMap, net::SocketAddr};

use lb_common::{Algorithm, Weighting};

use crate::{
    model::Candidate,
    overload::real,
    steering::{Health, Steering},
};

/// One backend's part of the new connections.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Share {
    /// Those of a set add up to one.
    pub part: f64,
    /// Why it is not what it would be without slow start and `adaptive`.
    pub weighting: Weighting,
}

/// Backends in address order, with their shares unless those are equal.
pub(super) type Shared<'a> = (Vec<Candidate<'a>>, Option<Vec<Share>>);

struct Mix<'a>(BTreeMap<SocketAddr, (Candidate<'a>, Share)>);

impl<'a> Mix<'a> {
    fn new((backends, shares): Shared<'a>) -> Self {
        let even = Share { part: 1.0 / real(backends.len()), weighting: Weighting::empty() };
        let share = |place: usize| shares.as_ref().map_or(even, |it| it[place]);
        Self(
            backends
                .iter()
                .enumerate()
                .map(|(place, it)| (it.address, (*it, share(place))))
                .collect(),
        )
    }

    fn sum(&self) -> f64 {
        self.0.values().map(|it| it.1.part).sum()
    }

    /// Each that has a weight keeps that part of its share.
    fn scale(&mut self, why: Weighting, weight: impl Fn(&Candidate<'a>) -> Option<f64>) {
        for (candidate, share) in self.0.values_mut() {
            if let Some(weight) = weight(candidate) {
                *share = Share { part: share.part * weight, weighting: share.weighting | why };
            }
        }
    }

    /// Gives what is missing of the whole to `others`, by their shares.
    fn fill_from(&mut self, others: Shared<'a>) {
        let missing = (1.0 - self.sum()).max(0.0);
        for (address, (candidate, share)) in Self::new(others).0 {
            let spare = (candidate, Share { part: 0.0, weighting: Weighting::SPARE });
            self.0.entry(address).or_insert(spare).1.part += missing * share.part;
        }
    }

    /// Gives the probes to those of `usable` that have no share.
    fn probe(&mut self, usable: &[Candidate<'a>], health: &Health) {
        let part = health.probes;
        let others: Vec<_> =
            usable.iter().copied().filter(|it| !self.0.contains_key(&it.address)).collect();
        if part > 0.0 && !others.is_empty() {
            let part = |it: &Candidate| {
                part / real(others.len()) * health.weights.get(&it.address).unwrap_or(&1.0)
            };
            let rest = 1.0 - others.iter().map(part).sum::<f64>();
            self.scale(Weighting::empty(), |_| Some(rest));
            self.0.extend(others.iter().map(|it| {
                (it.address, (*it, Share { part: part(it), weighting: Weighting::SPARE }))
            }));
        }
    }
}

/// What outliers lose of their `usual` shares goes to the backends that `choose` takes among the
/// rest of the `usable` ones.
pub(super) fn weigh<'a>(
    usual: Shared<'a>,
    usable: &[Candidate<'a>],
    choose: impl Fn(&[Candidate<'a>]) -> Shared<'a>,
    steering: &Steering,
    is_tcp: bool,
) -> Shared<'a> {
    let is_adaptive = steering.algorithm == Algorithm::ADAPTIVE;
    if usual.0.is_empty() || !is_adaptive && steering.warming.is_empty() {
        return usual;
    }
    let mut mix = Mix::new(usual);
    if is_adaptive {
        let own = |it: &Candidate| steering.health.weights.get(&it.address).map_or(1.0, |it| *it);
        // If all are outliers, the best of them stand in for the healthy.
        let best = usable.iter().map(own).fold(0.0, f64::max);
        let weight = |it: &Candidate| Some(own(it) / best).filter(|it| *it < 1.0);
        let healthy: Vec<_> = usable.iter().copied().filter(|it| weight(it).is_none()).collect();
        let outliers = mix.0.values().filter_map(|it| Some((it.1.part, weight(&it.0)?)));
        let (usual, kept) = outliers
            .fold((0.0, 0.0), |sums, (part, weight)| (sums.0 + part, sums.1 + part * weight));
        if usual > 0.0 {
            mix.scale(Weighting::AVOIDED, weight);
            // The others move as far towards the choice without outliers, so that the cap holds for them.
            mix.scale(Weighting::empty(), |it| weight(it).is_none().then_some(kept / usual));
            mix.fill_from(choose(&healthy));
        }
    }
    mix.scale(Weighting::WARMING, |it| steering.warming.get(&it.endpoint.ip).copied());
    let sum = mix.sum();
    mix.scale(Weighting::empty(), |_| Some(1.0 / sum));
    // Only TCP tells how a backend is.
    if is_adaptive && is_tcp {
        mix.probe(usable, steering.health);
    }
    let (backends, shares): (Vec<_>, Vec<_>) = mix.0.into_values().unzip();
    let is_even = shares.iter().all(|it| (it.part * real(shares.len()) - 1.0).abs() < 1e-9);
    (backends, Some(shares).filter(|_| !is_even))
}
