//! Decides what a build must repay, and which indexes give up their space for it.

use itertools::Itertools;

/// Traffic is taken to last this many times as long as it has been observed.
const PAYBACK_HORIZON: f64 = 10.0;

/// Returns the share of a build's time that its gain will repay, given what the index would have saved so far. One or
/// more is enough.
pub fn repayment(would_have_saved_ms: f64, build_ms: f64) -> f64 {
    would_have_saved_ms.max(0.0) * PAYBACK_HORIZON / build_ms.max(1.0)
}

/// Describes an index that the review did not choose.
#[derive(Clone, Copy, Debug)]
pub struct Spare {
    pub bytes: u64,
    /// This is set if an expected statement still has the index in its plan.
    pub is_in_use: bool,
    /// The index saved this much when it was wanted. Any unit will do.
    pub worth: f64,
}

/// Returns the positions of the spares that free `needed` bytes, none of which could stay, or of all if that is not
/// enough. Indexes in use go last. Otherwise, those worth the least for their size go first.
pub fn victims(spares: &[Spare], needed: u64) -> Vec<usize> {
    let density = |it: &Spare| it.worth / it.bytes.max(1) as f64;
    let order = |a: &Spare, b: &Spare| a.is_in_use.cmp(&b.is_in_use).then(density(a).total_cmp(&density(b)));
    let mut victims = (0..spares.len()).sorted_by(|&a, &b| order(&spares[a], &spares[b])).collect_vec();
    let mut freed: u64 = spares.iter().map(|it| it.bytes).sum();
    for place in (0..victims.len()).rev() {
        if freed - spares[victims[place]].bytes >= needed {
            freed -= spares[victims.remove(place)].bytes;
        }
    }
    victims
}
