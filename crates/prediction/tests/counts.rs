//! Samples of whole pages give selectivities whose ranges hold the truth.

use fastrand::Rng;
use stis_prediction::counts::{Evidence, KeyedRows, SampledRows};
use stis_prediction::{End, Uncertain};

const PAGES: u32 = 2000;
const ROWS_PER_PAGE: u32 = 50;
const ROWS: f64 = (PAGES * ROWS_PER_PAGE) as f64;
const SHARE: f64 = 0.1;

/// Returns the numbers of the rows on a random tenth of the pages.
fn sample(random: &mut Rng) -> Vec<u32> {
    let pages = (0..PAGES).filter(|_| random.f64() < SHARE);
    pages.flat_map(|page| page * ROWS_PER_PAGE..(page + 1) * ROWS_PER_PAGE).collect()
}

fn keyed(rows: &[u32], key: impl Fn(u32) -> u32) -> KeyedRows {
    let rows = rows.iter().map(|&row| (Some(key(row).into()), row / ROWS_PER_PAGE)).collect();
    KeyedRows::of(&SampledRows { rows, share: SHARE })
}

fn filtered(rows: &[u32], passes: impl Fn(u32) -> bool, planned: f64) -> Uncertain {
    let passing = rows.iter().filter(|&&row| passes(row)).map(|row| row / ROWS_PER_PAGE);
    Evidence::of_filter(passing, rows.len(), rows.len() / ROWS_PER_PAGE as usize, SHARE)
        .correct(Uncertain::estimated(planned, 1.0))
}

/// Returns in how many of a hundred samples the likely value is within this factor of the truth.
fn near(truth: f64, factor: f64, estimate: impl Fn(&mut Rng) -> Uncertain) -> usize {
    let estimates = (0..100).map(|seed| estimate(&mut Rng::with_seed(seed)));
    let ordered = estimates.inspect(|it| assert!(it.at(End::Low) <= it.likely() && it.likely() <= it.at(End::High)));
    ordered.filter(|it| (it.likely() / truth).ln().abs() < factor.ln()).count()
}

#[test]
fn a_count_overrules_a_planner_that_is_far_off() {
    for planned in [1e-5, 0.9] {
        assert!(near(0.01, 1.5, |random| filtered(&sample(random), |row| row % 100 == 7, planned)) >= 95);
    }
}

#[test]
fn a_right_estimate_survives_a_sample_that_misses_rows_which_lie_together() {
    let truth = 200.0 / ROWS;
    assert!(near(truth, 2.0, |random| filtered(&sample(random), |row| row < 200, truth)) >= 90);
}

#[test]
fn a_self_join_is_not_fooled_by_the_pairs_on_one_page() {
    for key in [|row| row / 5, |row| row % 20_000] {
        let estimate = |random: &mut Rng| {
            let rows = keyed(&sample(random), key);
            Evidence::of_join(&rows, &rows, true).correct(Uncertain::estimated(1e-9, 1e-9))
        };
        assert!(near(5.0 / ROWS, 1.6, estimate) >= 90);
    }
}

#[test]
fn only_keys_whose_rows_lie_together_have_few_pages_for_each_row() {
    let rows = sample(&mut Rng::with_seed(0));
    assert_eq!(keyed(&rows, |row| row / 5).pages_per_row(), Some(0.2));
    assert_eq!(keyed(&rows, |row| row % 3).pages_per_row(), None);
}
