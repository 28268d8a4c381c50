//! Tests the search against a planner simple enough to be solved by trying every set.

mod common;

use common::{btree, seeded};
use proptest::prelude::*;
use stis_advisor::search::{
    Advice, Answer, CandidateId, Guide, Measurement, Plan, Planner, Problem, Recipe, Request, Strategy, search,
};
use stis_advisor::workload::{Price, Statement};
use stis_advisor::{Condition, Index, Method, Scan, Test};

const SCAN_COST: f64 = 100_000.0;

/// A statement reads some tables, each by one column. It is fast only with an index on all of them.
struct Model {
    sizes: Vec<u64>,
    reads: Vec<(Vec<u32>, f64)>,
    admitted: Vec<Index>,
    calls_left: usize,
}

impl Planner for Model {
    fn admit(&mut self, index: &Index, _: usize) -> Option<Measurement> {
        self.admitted.push(index.clone());
        Some(Measurement { bytes: self.sizes[index.table as usize], table_bytes: 1000, entries_per_row: 1.0 })
    }

    fn plan(&mut self, statement: usize, offered: &[CandidateId]) -> Option<Answer> {
        self.calls_left -= 1;
        let on = |&table: &u32| offered.iter().copied().find(|&id| self.admitted[id].table == table);
        let mut uses: Vec<_> = self.reads[statement].0.iter().map(on).collect::<Option<_>>().unwrap_or_default();
        uses.sort_unstable();
        let further_keys: usize = uses.iter().map(|&id| self.admitted[id].keys.len() - 1).sum();
        let cost = if uses.is_empty() { SCAN_COST } else { 10.0 + further_keys as f64 };
        Some(Answer { plan: Plan { price: Price { cost, time: cost }, uses }, work: 100 })
    }

    fn out_of_time(&mut self) -> bool {
        self.calls_left == 0
    }
}

/// This guide is told, for each statement, the tables that need an index. It proposes every candidate.
struct ScriptedGuide(Vec<Vec<u32>>, Option<Recipe>);

impl Guide for ScriptedGuide {
    fn knows(&self, statement: usize, _: u32) -> bool {
        statement < self.0.len()
    }

    fn recall(&self, problem: &Problem, statement: usize) -> Vec<Plan> {
        let mut uses: Vec<_> =
            self.0[statement].iter().flat_map(|&table| problem.candidates_on(table)).copied().collect();
        uses.sort_unstable();
        vec![Plan { price: Price { cost: 10.0, time: 10.0 }, uses }]
    }

    fn tried(&self) -> Option<&Recipe> {
        self.1.as_ref()
    }

    fn propose(&self, problem: &Problem, _: &mut dyn Planner) -> (Vec<CandidateId>, usize) {
        ((0..problem.candidates.len()).collect(), 0)
    }
}

fn advise(sizes: &[u64], reads: &[(Vec<u32>, f64)], budget_bytes: u64, calls_left: usize) -> Advice {
    advise_beside(Strategy::Search, &[], sizes, reads, budget_bytes, calls_left)
}

fn advise_beside(
    strategy: Strategy,
    incumbents: &[Index],
    sizes: &[u64],
    reads: &[(Vec<u32>, f64)],
    budget_bytes: u64,
    calls_left: usize,
) -> Advice {
    let scan = |&table: &u32| {
        let key = btree(table, &"abcdefgh"[table as usize..][..1]).keys.remove(0);
        let (operand, ways) = (key.operand.clone(), vec![(Method::Btree, key)]);
        let condition = Condition {
            operand,
            test: Test::Equal,
            joins: false,
            selectivity: 0.001,
            ways,
            follows_storage: false,
            is_time: false,
        };
        Scan { table, conditions: vec![condition], ..Scan::default() }
    };
    let statement = |(tables, calls): &(Vec<u32>, f64)| Statement {
        calls: *calls,
        share: 1.0,
        price: Price { cost: SCAN_COST, time: SCAN_COST },
        milliseconds: None,
        scans: tables.iter().map(scan).collect(),
        writes: Vec::new(),
    };
    let statements: Vec<_> = reads.iter().map(statement).collect();
    let mut model = Model { sizes: sizes.to_vec(), reads: reads.to_vec(), admitted: Vec::new(), calls_left };
    search(Request { statements: &statements, existing: &[], incumbents, budget_bytes }, strategy, &mut model)
}

fn tables(advice: &Advice) -> Vec<u32> {
    advice.choices.iter().map(|choice| choice.index.table).collect()
}

#[test]
fn one_large_index_beats_a_denser_small_one_that_would_shut_it_out() {
    assert_eq!(tables(&advise(&[1, 100], &[(vec![0], 1.0), (vec![1], 20.0)], 100, usize::MAX)), [1]);
}

#[test]
fn an_astronomical_statement_does_not_starve_the_rest() {
    assert_eq!(tables(&advise(&[10, 10], &[(vec![0], 1.0), (vec![1], 1e12)], 20, usize::MAX)), [1, 0]);
}

#[test]
fn an_incumbent_gives_way_only_to_a_clearly_better_index() {
    let against = |calls| {
        advise_beside(
            Strategy::Search,
            &[btree(0, "a")],
            &[10, 10],
            &[(vec![0], 1.0), (vec![1], calls)],
            10,
            usize::MAX,
        )
    };
    assert_eq!((tables(&against(1.05)), against(1.05).displaces), (vec![0], false));
    assert_eq!((tables(&against(1.5)), against(1.5).displaces), (vec![1], true));
}

#[test]
fn a_better_set_does_not_rebuild_an_incumbent_for_next_to_nothing() {
    let (incumbents, reads) = ([btree(0, "az"), btree(1, "b")], [(vec![0], 9.0), (vec![1], 1.0), (vec![2], 5.0)]);
    let advice = advise_beside(Strategy::Search, &incumbents, &[10; 3], &reads, 20, usize::MAX);
    let chosen: Vec<_> = advice.choices.iter().map(|choice| choice.index.clone()).collect();
    assert_eq!((chosen, advice.displaces), (vec![btree(0, "az"), btree(2, "c")], true));
}

#[test]
fn a_guide_spares_the_planner_until_the_planner_contradicts_it() {
    let reads = [(vec![0, 1], 1.0), (vec![2], 1.0)];
    let guided =
        |said| advise_beside(Strategy::Both(&ScriptedGuide(said, None)), &[], &[10; 3], &reads, 30, usize::MAX);
    let (right, wrong) = (guided(vec![vec![0, 1], vec![2]]), guided(vec![vec![0], vec![2]]));
    assert_eq!((right.choices.len(), right.planner_calls), (3, 2));
    assert_eq!(wrong.prices, right.prices);
}

#[test]
fn a_set_that_was_tried_gives_way_only_to_a_clearly_better_one() {
    let against = |calls| {
        let reads = [(vec![0], 1.0), (vec![1], calls)];
        let guide = ScriptedGuide(vec![vec![0], vec![1]], Some(advise(&[10], &reads[..1], 10, usize::MAX).recipe));
        tables(&advise_beside(Strategy::Both(&guide), &[], &[10, 10], &reads, 10, usize::MAX))
    };
    assert_eq!([against(1.05), against(2.0)], [[0], [1]]);
}

proptest! { #![proptest_config(seeded())]


    #[test]
    fn fits_the_budget_repeats_itself_and_is_near_the_best(
        sizes in prop::collection::vec(1..100u64, 8),
        reads in prop::collection::vec(prop::collection::btree_set(0..8u32, 1..4), 1..12),
        budget in 0..400u64,
        calls in 0..40usize,
    ) {
        let reads: Vec<_> = reads.into_iter().map(|tables| (Vec::from_iter(tables), 1.0)).collect();
        let bytes = |set: &[u32]| set.iter().map(|&table| sizes[table as usize]).sum::<u64>();
        let served = |set: &[u32]| reads.iter().filter(|read| read.0.iter().all(|table| set.contains(table))).count();
        let sets = (0..256).map(|bits| (0..8).filter(|table| bits >> table & 1 == 1).collect::<Vec<u32>>());
        let best = sets.filter(|set| bytes(set) <= budget).map(|set| served(&set)).max().unwrap_or(0);

        let advice = advise(&sizes, &reads, budget, usize::MAX);
        prop_assert!(bytes(&tables(&advice)) <= budget);
        prop_assert!(served(&tables(&advice)) + 1 >= best);
        prop_assert!(advice.choices.iter().all(|choice| !choice.helps.is_empty()));
        prop_assert_eq!(&advice, &advise(&sizes, &reads, budget, usize::MAX));
        prop_assert!(bytes(&tables(&advise(&sizes, &reads, budget, calls))) <= budget);

        // The guide knows some of the statements, and leaves out the first half of each one's tables.
        let guide = ScriptedGuide(reads.iter().take(calls).map(|read| read.0[read.0.len() / 2..].to_vec()).collect(), None);
        let guided = advise_beside(Strategy::Both(&guide), &[], &sizes, &reads, budget, usize::MAX);
        let fast = guided.prices.iter().filter(|price| price.cost < SCAN_COST).count();
        prop_assert!(bytes(&tables(&guided)) <= budget && fast == served(&tables(&guided)));
        prop_assert!(guided.choices.iter().all(|choice| !choice.helps.is_empty()));
    }
}
