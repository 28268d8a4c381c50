//! Tests the intervals' coverage on tables whose answers are known.

use burn::backend::Autodiff;
use fastrand::Rng;
use neural::device::DevicePreference;
use neural::job::{Job, Subject};
use stis_approx::Aggregate::{Average, Count, Sum};
use stis_approx::blocks::Blocks;
use stis_approx::sample::{SampleColumn, TableSample};
use stis_approx::{Aggregate, Estimate, Interval, Matches, TableModel, training};

const AGGREGATES: [Aggregate; 3] = [Count, Sum, Average];

/// A row has a group, a value with two peaks that depends on the group, and a skewed value that follows the second.
type Row = [f64; 3];

fn table(rows: usize) -> Vec<Row> {
    let mut random = Rng::with_seed(rows as u64);
    let row = |_| {
        let group = (3.0 * random.f64().powi(2)).floor();
        let peaked = group + 5.0 * f64::from(random.bool()) + random.f64();
        [group, peaked, (peaked / 2.0 + random.f64()).exp()]
    };
    (0..rows).map(row).collect()
}

/// Trains a model with the table's first rows as its sample.
fn trained(table: &[Row], sampled: usize) -> TableModel {
    let column = |at: usize| {
        let mut column = SampleColumn::new(1);
        table[..sampled].iter().for_each(|row| column.push(Some(row[at].to_le_bytes().into()), |_| Some(row[at])));
        column
    };
    let sample = TableSample {
        table_rows: table.len() as f64,
        columns: (0..3).map(column).collect(),
        grouping: 1,
        ..TableSample::default()
    };
    let (job, mut last) = (Job::new(Subject::Table(0, 0), &sample, Vec::new(), DevicePreference::Cpu, 1), Vec::new());
    training::train::<Autodiff<neural::Cpu>>(&job, &Default::default(), &mut |_, state| last = state)
        .expect("it trains");
    TableModel::from_bytes(&last).expect("it opens")
}

fn rows_of(model: &TableModel) -> Vec<Row> {
    let value = |at: usize, row: usize| {
        let column = &model.columns[at];
        f64::from_le_bytes(
            column.values[usize::from(column.codes[row])].as_ref().expect("not NULL")[..].try_into().expect("8 bytes"),
        )
    };
    (0..model.rows()).map(|row| [0, 1, 2].map(|at| value(at, row))).collect()
}

fn add(matches: &mut Matches, rows: &[Row], passes: impl Fn(&Row) -> bool) {
    for row in rows {
        if passes(row) { matches.hit(0, [1.0, row[2], row[2]].map(Some).into_iter()) } else { matches.miss() }
    }
}

fn matched(rows: &[Row], passes: impl Fn(&Row) -> bool) -> Matches {
    let mut matches = Matches::new(3);
    add(&mut matches, rows, passes);
    matches
}

fn intervals(estimates: &[Estimate]) -> [Interval; 3] {
    [0, 1, 2].map(|at| estimates[at].interval(AGGREGATES[at], 0.9).expect("there are rows"))
}

fn held(table: &[Row], passes: impl Fn(&Row) -> bool, estimates: &[Estimate]) -> usize {
    let (count, sum) =
        table.iter().filter(|row| passes(row)).fold((0.0, 0.0), |sums, row| (sums.0 + 1.0, sums.1 + row[2]));
    intervals(estimates)
        .iter()
        .zip([count, sum, sum / count])
        .filter(|(it, truth)| (it.low..=it.high).contains(truth))
        .count()
}

#[test]
fn a_models_intervals_hold_and_are_narrower_than_those_of_its_real_rows_alone() {
    let (table, mut random) = (table(200_000), Rng::with_seed(2));
    let model = trained(&table, 120_000);
    let (rows, mut hits) = (rows_of(&model), 0);
    for _ in 0..100 {
        let (low, cap) = (7.0 * random.f64(), 30.0 + 100.0 * random.f64());
        let passes = |row: &Row| (low..low + 2.5).contains(&row[1]) && row[2] < cap;
        hits += held(&table, passes, &model.estimate(&matched(&rows, passes), &AGGREGATES, 0.0).groups[0].1);
    }
    assert!(hits >= 255 && model.coverage > 0.9, "{hits} of 300, and {}", model.coverage);

    let (real, half) = (rows.len() as f64 / 2.0, matched(&rows, |row| row[1] < 4.0));
    let count = intervals(&model.estimate(&half, &AGGREGATES, 0.0).groups[0].1)[0];
    assert!(count.high - count.estimate < 0.5 * 1.645 * table.len() as f64 * (0.25 / real).sqrt());
    let generated = model.uncalibrated(&half, &AGGREGATES, 0.9)[0].1[2].expect("an average");
    let true_average = table.iter().filter(|row| row[1] < 4.0).map(|row| row[2]).sum::<f64>() / 100_000.0;
    assert!((generated.estimate / true_average - 1.0).abs() < 0.15, "the generator alone: {generated:?}");
}

#[test]
fn the_intervals_of_pages_hold_whether_or_not_the_table_is_in_order() {
    let (mut table, mut random) = (table(100_000), Rng::with_seed(3));
    for _ in 0..2 {
        let mut hits = 0;
        for _ in 0..100 {
            let (mut blocks, mut matches, low) =
                (Blocks::choose(5000, 300, &mut random), Matches::new(3), 5.0 + random.f64());
            for &page in &blocks.numbers {
                add(&mut matches, &table[page as usize * 20..][..20], |row| row[1] > low);
                blocks.ends.push(matches.rows());
            }
            hits += held(&table, |row| row[1] > low, &blocks.estimate(&matches, &AGGREGATES).groups[0].1);
        }
        assert!(hits >= 255, "{hits} of 300");
        table.sort_by(|a, b| a[1].total_cmp(&b[1]));
    }
}

#[test]
fn exact_parts_add_up_to_the_exact_whole() {
    let parts = |aggregate, results: [f64; 2]| {
        let [a, b] =
            [(1.0, results[0]), (3.0, results[1])].map(|(count, result)| Estimate::exact(aggregate, count, result));
        Estimate::from_numbers(a.plus(b).to_numbers()).interval(aggregate, 0.9).map(|it| [it.low, it.high])
    };
    assert_eq!(parts(Count, [1.0, 3.0]), Some([4.0; 2]));
    assert_eq!(parts(Sum, [5.0, 7.0]), Some([12.0; 2]));
    assert_eq!(parts(Average, [1e12, 1e12 + 4.0]), Some([1e12 + 3.0; 2]));
}

#[test]
fn version_1_of_the_model_opens() {
    let table = table(1000);
    let model = TableModel::from_bytes(include_bytes!("version-1.model")).expect("it opens");
    let passes = |row: &Row| row[1] > 5.0;
    assert_eq!(
        held(&table, passes, &model.estimate(&matched(&rows_of(&model), passes), &AGGREGATES, 0.0).groups[0].1),
        3
    );
}
