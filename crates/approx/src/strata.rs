//! Splits a sample by its groups, and each group into rows to train on and rows that are held out.

use fastrand::Rng;
use itertools::Itertools;

use crate::sample::TableSample;

/// Groups beyond this number, and those with fewer than `LEAST_ROWS` rows, share one stratum.
const MOST_STRATA: usize = 512;
const LEAST_ROWS: usize = 24;
/// These two limits apply to all strata together. A model has as many generated rows as real ones.
const TRAINING_ROWS: f64 = 24_000.0;
const KEPT_ROWS: f64 = 16_000.0;
const LEAST_KEPT: usize = 8;

pub struct StratumSplit {
    /// The stratum has this share of the table's rows.
    pub share: f64,
    pub training: Vec<usize>,
    /// The held-out rows are in random order. They weight the generated rows, and the first `kept` stay in the model.
    pub held_out: Vec<usize>,
    pub kept: usize,
}

pub fn of(sample: &TableSample, random: &mut Rng) -> Vec<StratumSplit> {
    let label = |&row: &usize| sample.columns[..sample.grouping].iter().map(|it| it.codes[row]).collect_vec();
    let groups = (0..sample.rows()).into_group_map_by(label).into_values();
    let mut groups = groups.sorted_by_key(|rows| (std::cmp::Reverse(rows.len()), rows[0])).collect_vec();
    let mut rest = Vec::new();
    while groups.len() >= MOST_STRATA
        || groups.last().is_some_and(|rows| rows.len() < LEAST_ROWS)
        || (1..LEAST_ROWS).contains(&rest.len()) && !groups.is_empty()
    {
        rest.extend(groups.pop().into_iter().flatten());
    }
    if !rest.is_empty() {
        groups.push(rest);
    }

    // Rows are allocated by the square root of the strata's sizes. That lies between what is best for the whole table
    // and what is best for each group.
    let roots: f64 = groups.iter().map(|rows| (rows.len() as f64).sqrt()).sum();
    let stratum = |mut rows: Vec<usize>| {
        random.shuffle(&mut rows);
        let (share, allocation) = (rows.len() as f64 / sample.rows() as f64, (rows.len() as f64).sqrt() / roots);
        let held_out = rows.split_off(((TRAINING_ROWS * allocation).ceil() as usize).min(rows.len().div_ceil(5)));
        let kept = ((KEPT_ROWS * allocation) as usize).max(LEAST_KEPT).min(held_out.len());
        StratumSplit { share, training: rows, held_out, kept }
    };
    groups.into_iter().map(stratum).collect()
}
