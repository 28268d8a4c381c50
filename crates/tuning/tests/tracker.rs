//! Tests the detection of drift on simulated traffic.

use std::collections::BTreeMap;

use proptest::prelude::*;
use stis_tuning::StatementId;
use stis_tuning::drift::Drift;
use stis_tuning::state::{FORMAT, Findings, ReviewConditions, TunerState};
use traffic::Usage;

const DAY: [u64; 2] = [1, 2];
const NIGHT: [u64; 2] = [3, 4];

#[derive(Default)]
struct Database {
    state: TunerState,
    totals: BTreeMap<StatementId, Usage>,
    time: i64,
}

impl Database {
    /// Runs one cycle of these statements, each with its calls and its time per call, and reviews if there is drift.
    fn run(&mut self, traffic: impl IntoIterator<Item = (u64, f64, f64)>) -> Option<Drift> {
        for (statement, calls, ms) in traffic {
            let usage = Usage { calls, finished: calls, milliseconds: calls * ms, rows_written: 0.0, plan_cost: calls };
            let total = self.totals.entry((statement, 0)).or_default();
            *total = total.combine(usage, |a, b| a + b);
        }
        self.time += 1_000_000;
        self.state.tracker.observe(&self.totals, 1.0, 1e4);
        let conditions = ReviewConditions {
            time: self.time,
            naptime: 1_000_000,
            catalog: 0,
            budget_bytes: 100,
            is_over_budget: false,
        };
        let drift = self.state.drift(conditions)?;
        self.state.start_review(self.time);
        self.state.record_findings(
            conditions,
            Findings { is_short_of_space: true, has_changes: true, ..Findings::default() },
        );
        self.state.finish_review(None);
        Some(drift)
    }

    fn phase(&mut self, statements: [u64; 2], cycles: usize) -> Vec<Drift> {
        (0..cycles).filter_map(|_| self.run(statements.map(|it| (it, 10.0, 5.0)))).collect()
    }

    /// Runs a phase in which the indexes of these statements take the place of the others'.
    fn phase_with_drop(&mut self, statements: [u64; 2], cycles: usize) {
        self.phase(statements, cycles / 2);
        self.state.tracker.record_drop(statements.map(|it| (it, 0)));
        self.phase(statements, cycles / 2);
    }

    fn expected(&self) -> Vec<u64> {
        self.state.tracker.expected().map(|(id, _)| id.0).collect()
    }
}

#[test]
fn a_statement_counts_from_its_fifth_cycle() {
    let mut database = Database::default();
    assert_eq!(database.phase(DAY, 5), []);
    assert_eq!(database.phase(DAY, 1), [Drift::Arrivals]);
    assert_eq!(database.run([(9, 1000.0, 1000.0)]), None);
    assert_eq!(database.phase(DAY, 100), []);
}

#[test]
fn getting_faster_is_no_drift_but_a_new_mix_is() {
    let mut database = Database::default();
    database.phase(DAY, 20);
    assert!((0..50).all(|_| database.run([(1, 10.0, 0.01), (2, 10.0, 5.0)]).is_none()));
    database.phase(DAY, 50);
    assert_eq!((0..50).find_map(|_| database.run([(1, 100.0, 5.0), (2, 10.0, 5.0)])), Some(Drift::Mix));
}

#[test]
fn long_standing_traffic_is_not_given_up_for_one_night() {
    let mut database = Database::default();
    database.phase(DAY, 10_000);
    database.phase(NIGHT, 700);
    assert_eq!(database.expected(), [1, 2, 3, 4]);
    database.phase(NIGHT, 400);
    assert_eq!(database.expected(), NIGHT);
}

#[test]
fn day_and_night_end_up_expected_together() {
    let mut database = Database::default();
    database.phase(DAY, 720);
    database.phase_with_drop(NIGHT, 720);
    assert_eq!(database.expected(), NIGHT);
    database.phase_with_drop(DAY, 720);
    assert_eq!(database.expected(), DAY);
    database.phase(NIGHT, 720);
    for statements in [DAY, NIGHT].repeat(5) {
        assert!(database.phase(statements, 720).iter().all(|drift| drift.may_be_noise()));
        assert_eq!(database.expected(), [1, 2, 3, 4]);
    }
}

#[test]
fn a_fast_alternation_is_ignored_until_it_has_lasted() {
    let mut database = Database::default();
    database.phase(DAY, 100);
    database.phase_with_drop(NIGHT, 100);
    let mut alternate = |times| {
        [DAY, NIGHT].repeat(times).into_iter().for_each(|statements| drop(database.phase(statements, 5)));
        database.expected()
    };
    assert_eq!(alternate(19), NIGHT);
    assert_eq!(alternate(2), [1, 2, 3, 4]);
}

#[test]
fn a_weekly_report_is_awaited_once_it_has_lost_an_index() {
    const WEEK: usize = 10_080;
    let mut database = Database::default();
    database.phase([1, 7], 30);
    database.phase_with_drop(DAY, WEEK);
    assert!(!database.state.tracker.is_expected((7, 0)));
    database.phase([1, 7], 30);
    database.phase(DAY, WEEK);
    assert!(database.state.tracker.is_awaited((7, 0)));
}

#[test]
fn growth_past_the_budget_is_tolerated_for_a_while_and_a_smaller_budget_is_not() {
    let mut database = Database::default();
    database.phase(DAY, 20);
    let verdicts = |it: &Database| {
        [(105, 100), (120, 100), (130, 100), (100, 85)].map(|(bytes, budget)| it.state.is_over_budget(bytes, budget))
    };
    assert_eq!(verdicts(&database), [false, false, true, true]);
    database.phase(DAY, 200);
    assert_eq!(verdicts(&database), [false, true, true, true]);
}

#[test]
fn a_small_shift_calls_for_a_review_only_toward_a_statement_with_headroom() {
    let drifts = |headroom: f64| {
        let mut database = Database::default();
        database.phase(DAY, 20);
        database.state.tracker.record_headroom(&BTreeMap::from([((DAY[0], 0), headroom)]));
        (0..40).find_map(|_| database.run([(DAY[0], 20.0, 5.0), (DAY[1], 10.0, 5.0)]))
    };
    assert_eq!([drifts(0.0), drifts(0.9)], [None, Some(Drift::Stale)]);
}

#[test]
fn training_waits_for_calm_and_takes_a_tenth_of_the_time_at_most() {
    let mut training = TunerState::default().training;
    training.record_review(0.05);
    assert_eq!(training.wait(1000, 1000, 1), None);
    training.record_review(0.5);
    assert_eq!(training.wait(1000, 1000, 1), Some(10));
    training.start(1010);
    training.want(false);
    training.end(1110);
    assert_eq!(training.wait(1110, 1000, 1), None);
    training.want(true);
    assert_eq!([1110, 2010].map(|now| training.wait(now, 1000, 1)), [Some(900), Some(0)]);
}

#[test]
fn version_1_of_the_file_opens() {
    let mut database = Database::default();
    database.phase(DAY, 20);
    let stored: TunerState = FORMAT.decode(include_bytes!("version-1.worker")).expect("it opens");
    assert_eq!(stored.tracker.expected().map(|(id, _)| id.0).collect::<Vec<_>>(), database.expected());
    assert_eq!(FORMAT.decode(&FORMAT.encode(&database.state)), Ok(database.state));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 32, rng_seed: proptest::test_runner::RngSeed::Fixed(4), ..ProptestConfig::default() })]

    #[test]
    fn noisy_steady_traffic_is_not_reviewed_again(seed: u64, times in prop::collection::vec(0.1..100.0, 1..20)) {
        let (mut database, mut random) = (Database::default(), fastrand::Rng::with_seed(seed));
        let mut cycle = || {
            let traffic = (0..).zip(&times).map(|(it, ms)| (it, f64::from(random.u32(5..15)), ms * (0.5 + random.f64())));
            database.run(traffic.collect::<Vec<_>>())
        };
        prop_assert_eq!((0..300).filter_map(|_| cycle()).collect::<Vec<_>>(), [Drift::Arrivals]);
    }
}
