//! Tests what a model knows of statements, and when it trusts its timings.

use advisor::search::Guide;
use advisor::workload::{Price, Statement};
use advisor::{Clause, Index, Key, Method, Operand, Scan};
use burn::backend::Autodiff;
use stis_learning::history::{Signature, Timing};
use stis_learning::{Ablation, BoundModel, Loaded, Model};

const UNAIDED: Price = Price { cost: 1000.0, time: 1000.0 };

fn reading(column: &str, table: u32, price: Price) -> Statement {
    let scan = Scan { table, selectivity: 0.1, mentions: vec![(Clause::Where, column.into())], ..Scan::default() };
    Statement { calls: 1.0, share: 1.0, price, milliseconds: None, scans: vec![scan], writes: Vec::new() }
}

fn index(number: usize) -> Index {
    Index::new(0, Method::Btree, &[Key::plain(Operand::column(&format!("key{number}")))])
}

/// Makes twelve statements, each timed with six indexes. `latency` gets the statement's number and the ratio of
/// predicted time.
fn timed(latency: impl Fn(usize, f32) -> f32) -> (Model, Vec<Statement>) {
    let (mut model, mut random) = (Model::untrained(1), fastrand::Rng::with_seed(1));
    let statements: Vec<_> = (0..12).map(|number| reading(&format!("c{number}"), 0, UNAIDED)).collect();
    model.history.register(&statements);
    for (number, signature) in statements.iter().map(Signature::of).enumerate() {
        for key in 0..6 {
            let ratio = 0.01 + 0.3 * random.f32();
            let plan = signature.outline([(0, index(key).digest())].into_iter(), UNAIDED.scaled([ratio; 2]));
            model.history.note_timing(&signature, Timing { plan, latency: latency(number, ratio) });
        }
    }
    model.learn_latency::<Autodiff<neural::Cpu>>(&mut random, &Default::default());
    (model, statements)
}

fn bind(bytes: &[u8], statements: &mut [Statement]) -> BoundModel {
    BoundModel::new(Loaded::from_bytes(bytes).expect("it opens"), statements, Ablation::Nothing)
}

/// Returns the predicted ratio for a plan to which the planner gives a tenth of the predicted time.
fn predicted(bound_model: &BoundModel, statement: usize, key: usize) -> f64 {
    bound_model.corrected(statement, [index(key)].iter(), UNAIDED.scaled([0.1; 2])).time / UNAIDED.time
}

/// The odd statements spend half their time on something that the planner does not see.
fn with_hidden_work(statement: usize, ratio: f32) -> f32 {
    ratio + 0.5 * (statement % 2) as f32
}

#[test]
fn it_learns_what_the_planner_misses_and_carries_that_over_to_new_plans() {
    let (model, mut statements) = timed(with_hidden_work);
    assert!(model.validation.error < model.validation.planner_errors[0] / 2.0);
    let bound_model = bind(&model.to_bytes(), &mut statements);
    assert!((predicted(&bound_model, 0, 99) - 0.1).abs() < 0.05 && (predicted(&bound_model, 1, 99) - 0.6).abs() < 0.1);
}

#[test]
fn where_the_planner_is_as_good_only_a_timed_slowdown_counts() {
    let (mut model, mut statements) = timed(|_, ratio| ratio);
    let signature = Signature::of(&statements[0]);
    let plan = signature.outline([(0, index(7).digest())].into_iter(), UNAIDED);
    model.history.note_timing(&signature, Timing { plan, latency: 2.0 });
    let bound_model = bind(&model.to_bytes(), &mut statements);
    assert_eq!([0, 7, 99].map(|key| predicted(&bound_model, 0, key) as f32), [0.1, 2.0, 0.1]);
}

#[test]
fn version_1_of_the_model_keeps_its_timings_in_a_restored_database() {
    let mut statements = [
        reading("c1", 0, UNAIDED),
        reading("c1", 77, UNAIDED.scaled([1.2; 2])),
        reading("c1", 0, UNAIDED.scaled([4.0; 2])),
        reading("other", 0, UNAIDED),
    ];
    let bound_model = bind(include_bytes!("version-1.model"), &mut statements);
    let is_timed = |(statement, table)| {
        let timed = Index { table, ..index(0) };
        bound_model.corrected(statement, [timed].iter(), UNAIDED.scaled([0.1; 2])).time > UNAIDED.time / 2.0
    };
    assert_eq!([(0, 0), (1, 77), (2, 0), (3, 0)].map(is_timed), [true, true, false, false]);
    // Its plans were valued by another measure, so they are looked for again.
    assert!(!bound_model.knows(0, 7));
}
