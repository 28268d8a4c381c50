//! The shipped model orders plans as their times are ordered.

use burn::backend::Autodiff;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use stis_prediction::plan::{
    Compilation, IndexKind, IndexSearch, JoinKind, JoinRule, PlanNode, PlanOperator, PlanTree, ScannedTable,
};
use stis_prediction::training::TimedPlan;
use stis_prediction::{Forecast, LocalTimes, TimeModel, Uncertain};

fn heap(rows: f64) -> ScannedTable {
    ScannedTable {
        id: rows as u32,
        rows,
        pages: (rows / 50.0).ceil(),
        all_visible: 1.0,
        last_columns: [2.0; 2],
        divisor: 1.0,
    }
}

fn scan(rows: f64, selectivity: Uncertain) -> PlanNode {
    PlanNode { selectivity, ..PlanNode::new(PlanOperator::SeqScan(heap(rows)), Vec::new(), 8.0) }
}

fn index_scan(rows: f64, share: f64, scatter: f64) -> PlanNode {
    let found = Uncertain::exact(share);
    let search = IndexSearch {
        kind: IndexKind::Btree,
        pages: (rows / 350.0).ceil(),
        entries: rows,
        descents: 1.0,
        leading: found,
        scanned: found,
        found,
        scatter,
        is_in_heap_order: false,
        probe_order: 0.0,
    };
    PlanNode { selectivity: found, ..PlanNode::new(PlanOperator::IndexScan(heap(rows), search), Vec::new(), 8.0) }
}

fn nested_loop(outer: PlanNode, inner: PlanNode) -> PlanNode {
    let one = Uncertain::ONE;
    let rule = JoinRule {
        kind: JoinKind::Inner,
        is_unique: false,
        keys: one,
        afterwards: one,
        planned_share: 1.0,
        divisor: 1.0,
    };
    PlanNode {
        selectivity: Uncertain::exact(1e-6),
        ..PlanNode::new(PlanOperator::NestedLoop(rule), vec![outer, inner], 8.0)
    }
}

fn tree(root: PlanNode) -> PlanTree {
    PlanTree { root, work_mem_bytes: 4e6, hash_mem_bytes: 8e6, buffers: 1e6, compilation: Compilation::None }
}

fn forecast(root: PlanNode) -> Forecast {
    TimeModel::shipped().forecast(&tree(root))
}

#[test]
fn an_index_wins_on_few_rows_and_loses_on_many_scattered_ones() {
    let against_scan = |share, scatter| {
        forecast(index_scan(1e7, share, scatter)).likely / forecast(scan(1e7, Uncertain::exact(share))).likely
    };
    assert!(against_scan(1e-4, 1.0) < 0.02);
    assert!(against_scan(0.5, 1.0) > 2.0 && against_scan(0.5, 0.02) < against_scan(0.5, 1.0) / 2.0);
}

#[test]
fn a_loop_that_is_ruinous_at_the_high_end_counts_as_slow() {
    let with_outer = |selectivity| forecast(nested_loop(scan(1e6, selectivity), scan(1e6, Uncertain::ONE)));
    let (known, guessed) = (with_outer(Uncertain::exact(1e-6)), with_outer(Uncertain::estimated(1e-6, 1.0)));
    assert_eq!(known.likely, guessed.likely);
    assert!(guessed.expected > 20.0 * known.expected);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_time_is_finite_and_grows_with_the_table(digits in 0.0..12.0, share in 0.0..1.0, scatter in 0.0..1.0) {
        let time = |rows: f64| forecast(nested_loop(scan(rows, Uncertain::estimated(share, 1.0)), index_scan(rows, share, scatter))).expected;
        let rows = 10_f64.powf(digits);
        prop_assert!(time(rows) > 0.0 && time(rows).is_finite());
        prop_assert!(digits > 8.0 || time(rows * 1000.0) > time(rows));
    }
}

/// Tunes on a server where each of twelve scans takes `slowness` times what the shipped model says.
fn tuned(slowness: impl Fn(u32) -> f64) -> LocalTimes {
    let mut times = LocalTimes::default();
    for statement in 0..12 {
        let tree = tree(scan(1e4 * f64::from(1 + statement), Uncertain::ONE));
        let milliseconds = TimeModel::shipped().forecast(&tree).likely * slowness(statement);
        times.note(statement, TimedPlan { tree, milliseconds, was_stopped: false });
    }
    times.tune::<Autodiff<neural::Cpu>>(&mut fastrand::Rng::with_seed(1), &Default::default());
    times
}

#[test]
fn a_slower_server_is_learned_and_noise_is_not() {
    let unseen = scan(7.5e4, Uncertain::ONE);
    let slowness = tuned(|_| 3.0).model().forecast(&tree(unseen.clone())).likely / forecast(unseen).likely;
    assert!((2.5..3.5).contains(&slowness));
    assert!(!tuned(|statement| [0.7, 1.0, 1.4, 0.85, 1.2][statement as usize % 5]).is_tuned());
}
