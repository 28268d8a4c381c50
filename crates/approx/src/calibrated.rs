//! Estimates aggregates from a model, by correcting the generated rows' answer for how the real rows differ from their
//! twins. A real row's twin is the nearby generated row that it is paired with.
//!
//! The method is the regression estimator of two-phase sampling. All held-out rows are the first phase, seen only
//! through their twins, and those that the model keeps are the second. A poor generator widens the interval, and does
//! not bias it.

use itertools::Itertools;
use statrs::distribution::{ContinuousCDF, Normal};
use statrs::statistics::Statistics;

use crate::estimate::{Pair, dot, mix, pair};
use crate::matches::Spread;
use crate::{Aggregate, Estimate, Interval, Matches, Part, TableModel};

/// A group with fewer real rows cannot show how well the twins predict them, so its twins are not used.
const LEAST_FOR_TWINS: usize = 30;
/// The variance is multiplied by this factor. All answers share one sample, and the intervals of an unlucky sample
/// should still hold about as often as they claim.
const VARIANCE_INFLATION: f64 = 1.3;
/// The paper generates this many samples.
const SAMPLES: usize = 80;

/// Holds what a real row and its twin add to a group, where at least one of the two is in that group.
struct Touched {
    stratum: usize,
    real: Pair,
    twin: Pair,
}

impl TableModel {
    /// Checks that enough of the model's real rows pass the filter.
    pub fn suffices(&self, matches: &Matches) -> bool {
        let real = 0..self.twins.len();
        matches.suffice(real.clone(), matches.by_group(real).iter().map(Vec::len).collect())
    }

    /// `matches` must cover the model's rows. `changed` rows of the table have changed in unknown ways since training.
    pub fn estimate(&self, matches: &Matches, aggregates: &[Aggregate], changed: f64) -> Part {
        let (count, strata) = (self.twins.len(), self.stratum_of_each());
        let (real, generated) = (matches.by_group(0..count), matches.by_group(count..2 * count));
        let mut touched = vec![Vec::new(); real.len()];
        for row in 0..count {
            let groups = [row, self.twin(row)].map(|it| matches.groups[it]);
            groups.into_iter().flatten().dedup().for_each(|group| touched[group as usize].push(row));
        }
        let spreads = matches.spreads(0..count);
        let estimate = |group: usize, at: usize, aggregate: Aggregate| {
            let value = |row: usize| matches.value(at, row, group);
            let weighted = real[group].iter().filter_map(|&row| Some((self.rows_for_one(strata[row]), value(row)?)));
            let [weight, sum] = weighted.fold([0.0; 2], |sums, (weight, value)| mix(sums, weight, [1.0, value]));
            let centre = if weight > 0.0 { sum / weight } else { 0.0 };
            let both = |&row: &usize| Touched {
                stratum: strata[row],
                real: pair(value(row), centre),
                twin: pair(value(self.twin(row)), centre),
            };
            let by_generated = generated[group].iter().fold([0.0; 2], |sums, &row| {
                let stratum = self.strata[strata[row - count]];
                let rows =
                    self.table_rows * stratum.share * f64::from(self.weights[row - count]) / stratum.held_out as f64;
                mix(sums, rows, pair(value(row), centre))
            });
            let may_use_twins = real[group].len() >= LEAST_FOR_TWINS;
            let rows = touched[group].iter().map(both).collect_vec();
            let mut estimate = self.corrected(aggregate, centre, &rows, may_use_twins.then_some(by_generated));

            // Allow for one row that the sample missed, so that a small group's luck does not pass for certainty.
            let Spread { deviation, least, most, .. } = spreads[at];
            let unseen = rows.iter().map(|it| it.stratum).dedup().map(|it| self.rows_for_one(it)).fold(0.0, f64::max);
            estimate.allow_for(aggregate, unseen, deviation);
            estimate.allow_for(aggregate, changed, (most - centre).max(centre - least));
            estimate
        };
        let estimates = |group| aggregates.iter().enumerate().map(|(at, &it)| estimate(group, at, it)).collect();
        let groups = real.iter().positions(|rows| !rows.is_empty()).map(|group| (group as u32, estimates(group)));
        let unseen = (0..self.strata.len()).map(|it| self.rows_for_one(it)).fold(changed, f64::max);
        Part { groups: groups.collect(), unseen: Estimate::unseen(aggregates, &spreads, unseen) }
    }

    fn corrected(&self, aggregate: Aggregate, centre: f64, rows: &[Touched], by_generated: Option<Pair>) -> Estimate {
        let strata = || rows.chunk_by(|a, b| a.stratum == b.stratum).map(|rows| (rows[0].stratum, rows));
        let total = |of: &dyn Fn(&Touched) -> Pair, rows: &[Touched]| {
            rows.iter().fold([0.0; 2], |sum, it| mix(sum, 1.0, of(it)))
        };
        let scaled_up = |of: &dyn Fn(&Touched) -> Pair| {
            strata().fold([0.0; 2], |sum, (at, rows)| mix(sum, self.rows_for_one(at), total(of, rows)))
        };
        let scale = |at: usize| {
            let (kept, held_out) = (self.strata[at].kept as f64, self.strata[at].held_out as f64);
            VARIANCE_INFLATION * self.rows_for_one(at).powi(2) * (1.0 - kept / held_out) * kept / (kept - 1.0).max(1.0)
        };

        // The twins get the regression coefficient that gives the least variance.
        let slope = aggregate.slope(centre);
        let covariance = |of: &dyn Fn(&Touched) -> Pair| {
            let within = |(at, rows): (usize, &[Touched])| {
                let products: f64 = rows.iter().map(|it| dot(slope, of(it)) * dot(slope, it.twin)).sum();
                let sums = dot(slope, total(of, rows)) * dot(slope, total(&|it| it.twin, rows));
                scale(at) * (products - sums / self.strata[at].kept as f64)
            };
            strata().map(within).sum::<f64>()
        };
        let best = covariance(&|it| it.real) / covariance(&|it| it.twin);
        let coefficient = if by_generated.is_some() && best.is_finite() { best.clamp(0.0, 1.0) } else { 0.0 };
        let residual = |it: &Touched| mix(it.real, -coefficient, it.twin);
        let mut estimate =
            Estimate::new(centre, mix(scaled_up(&residual), coefficient, by_generated.unwrap_or_default()));

        let held_out: usize = self.strata.iter().map(|it| it.held_out).sum();
        let first_phase = VARIANCE_INFLATION * (self.table_rows / held_out as f64 - 1.0).max(0.0);
        let mean = scaled_up(&|it| it.real).map(|sum| sum / self.table_rows);
        let mut rows_outside = self.table_rows;
        for (at, rows) in strata() {
            let kept = self.strata[at].kept as f64;
            let usual = total(&residual, rows).map(|sum| sum / kept);
            estimate.add_errors(aggregate, kept - rows.len() as f64, scale(at), usual);
            for row in rows {
                estimate.add_errors(aggregate, 1.0, scale(at), mix(residual(row), -1.0, usual));
                estimate.add_errors(aggregate, 1.0, first_phase * self.rows_for_one(at), mix(row.real, -1.0, mean));
            }
            rows_outside -= self.rows_for_one(at) * rows.len() as f64;
        }
        estimate.add_errors(aggregate, rows_outside.max(0.0), first_phase, mean);
        estimate
    }

    /// Returns the paper's intervals, for comparison. They use only the mean and the spread of the generated samples'
    /// answers.
    pub fn uncalibrated(
        &self,
        matches: &Matches,
        aggregates: &[Aggregate],
        confidence: f64,
    ) -> Vec<(u32, Vec<Option<Interval>>)> {
        let (count, strata) = (self.twins.len(), self.stratum_of_each());
        let interval = |rows: &[usize], at: usize, aggregate: Aggregate| {
            let mut samples = [[0.0; 2]; SAMPLES];
            for &row in rows {
                let weight = SAMPLES as f64 * self.rows_for_one(strata[row - count]);
                samples[row % SAMPLES] = mix(samples[row % SAMPLES], weight, pair(matches.values[at][row], 0.0));
            }
            let answers =
                samples.into_iter().filter_map(|totals| Estimate::new(0.0, totals).interval(aggregate, confidence));
            let answers = answers.map(|it| it.estimate).collect_vec();
            let margin = Normal::standard().inverse_cdf(0.5 + confidence / 2.0) * answers.iter().population_std_dev();
            let estimate = Some(answers.mean()).filter(|mean| mean.is_finite())?;
            Some(Interval { estimate, low: estimate - margin, high: estimate + margin })
        };
        let groups = (0..).zip(matches.by_group(count..2 * count)).filter(|(_, rows)| !rows.is_empty());
        let intervals =
            |rows: Vec<usize>| aggregates.iter().enumerate().map(|(at, &it)| interval(&rows, at, it)).collect();
        groups.map(|(group, rows)| (group, intervals(rows))).collect()
    }

    fn twin(&self, row: usize) -> usize {
        self.twins.len() + usize::from(self.twins[row])
    }

    /// Returns each real row's stratum. The generated rows are in the same order, so the list serves for them too.
    fn stratum_of_each(&self) -> Vec<usize> {
        self.strata.iter().enumerate().flat_map(|(at, it)| std::iter::repeat_n(at, it.kept)).collect()
    }

    /// Returns the number of the table's rows that one kept row of the stratum stands for.
    fn rows_for_one(&self, stratum: usize) -> f64 {
        self.table_rows * self.strata[stratum].share / self.strata[stratum].kept as f64
    }
}
