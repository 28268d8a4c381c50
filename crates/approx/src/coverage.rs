//! Measures how often a new model's intervals hold on random box filters, against all the held-out rows.

use fastrand::Rng;
use itertools::Itertools;

use crate::encoding::RowEncoding;
use crate::strata::StratumSplit;
use crate::{Aggregate, Matches, TableModel};

/// Coverage is measured on this many random filters, which gives a share near 95% a standard error of about 1.5 points.
/// A filter that too few rows pass does not count.
const TRIALS: usize = 200;
const CONFIDENCE: f64 = 0.95;

/// Returns the share of the intervals that held, or NaN if no filter counted. `rank` gives the position of a row of the
/// model along an axis.
pub fn measure(
    model: &TableModel,
    rank: impl Fn(usize, usize) -> f32,
    encoding: &RowEncoding,
    strata: &[StratumSplit],
    random: &mut Rng,
) -> f64 {
    // Here the held-out rows are the whole table.
    let model = TableModel { table_rows: strata.iter().map(|it| it.held_out.len() as f64).sum(), ..model.clone() };
    let mut trial = || {
        let mut side = || {
            let length = 0.4 + 1.2 * random.f32();
            let low = (2.0 - length) * random.f32() - 1.0;
            (random.usize(..encoding.width()), low..low + length)
        };
        let (sides, summed) = ([side(), side()], random.usize(..encoding.width()));
        let value = |rank: &dyn Fn(usize) -> f32| {
            sides.iter().all(|(axis, side)| side.contains(&rank(*axis))).then(|| f64::from(rank(summed)) + 1.0)
        };
        let mut matches = Matches::new(1);
        for row in 0..model.rows() {
            match value(&|axis| rank(row, axis)) {
                Some(value) => matches.hit(0, [Some(value)].into_iter()),
                None => matches.miss(),
            }
        }
        let within = |it: &StratumSplit| {
            let sum: f64 = it.held_out.iter().filter_map(|&row| value(&|axis| encoding.rank(row, axis))).sum();
            model.table_rows * it.share * sum / it.held_out.len() as f64
        };
        if !model.suffices(&matches) {
            return None;
        }
        let part = model.estimate(&matches, &[Aggregate::Sum], 0.0);
        let interval = part.groups[0].1[0].interval(Aggregate::Sum, CONFIDENCE)?;
        Some((interval.low..=interval.high).contains(&strata.iter().map(within).sum()))
    };
    let outcomes = (0..TRIALS).filter_map(|_| trial()).collect_vec();
    outcomes.iter().filter(|&&held| held).count() as f64 / outcomes.len() as f64
}
