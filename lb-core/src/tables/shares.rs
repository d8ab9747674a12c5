//! Unequal shares in a backend set, by Walker's alias method: a pick takes two lookups at most.

use lb_common::Backend;

use crate::{overload::real, select::Share};

const DRAWS: f64 = 4_294_967_296.0;

/// Gives each backend its share. The shares add up to one.
#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "all are in range")]
pub(super) fn set_shares(set: &mut [Backend], shares: &[Share]) {
    let greatest = shares.iter().map(|it| it.part).fold(0.0, f64::max);
    for (backend, share) in set.iter_mut().zip(shares) {
        backend.weight = (share.part / greatest * f64::from(u16::MAX)).ceil() as u16;
        backend.weighting = share.weighting;
    }
    // How many places' worth of draws each backend is still owed.
    let mut owed: Vec<_> = shares.iter().map(|share| share.part * real(set.len())).collect();
    let (mut light, mut heavy): (Vec<_>, Vec<_>) =
        (0..set.len()).partition(|place| owed[*place] < 1.0);
    while let (Some(place), Some(&alias)) = (light.pop(), heavy.last()) {
        let spare = 1.0 - owed[place];
        (set[place].diverted, set[place].alias) = ((spare * DRAWS) as u32, alias as u32);
        owed[alias] -= spare;
        if owed[alias] < 1.0 {
            light.extend(heavy.pop());
        }
    }
}

/// The share of new connections that the datapath gives each backend of a set.
pub fn shares(set: &[Backend]) -> Vec<f64> {
    let mut places = vec![1.0; set.len()];
    for (place, backend) in set.iter().enumerate() {
        let diverted = f64::from(backend.diverted) / DRAWS;
        places[place] -= diverted;
        if let Some(alias) = places.get_mut(backend.alias as usize) {
            *alias += diverted;
        }
    }
    places.into_iter().map(|places| places / real(set.len())).collect()
}
