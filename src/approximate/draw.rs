//! Draws the sample that a model is trained on, without running any user-defined function.

use approx::model::SampleOrigin;
use approx::sample::{SampleColumn, TableSample};
use fastrand::Rng;
use itertools::Itertools;
use neural::job::{Job, Subject};
use pgrx::PgSqlErrorCode::*;
use pgrx::pg_sys::{self, Oid};

use super::models::Spec;
use super::table::TableLayout;
use crate::pg::evaluator::{Evaluator, Program};
use crate::pg::heap::{Heap, Place};
use crate::pg::postgis;
use crate::pg::report::Message;
use crate::pg::sandbox::{self, PgResult};
use crate::pg::{self, catalog, executor, text};
use crate::settings;
use crate::trainer;

const MOST_ROWS: usize = 400_000;
/// Fewer rows are drawn where they would have more values than this.
const MOST_VALUES: usize = 4_000_000;
const MOST_BYTES: usize = 256 << 20;
pub const LEAST_ROWS: usize = 1000;
/// This many sampled rows are looked up at each query, to see a change before the server's statistics do, since those
/// can lag by seconds.
const PROBES: usize = 128;

/// Makes a training job, for which it reads every row of the table's part on this server once. Returns `None` if that
/// part has too few rows.
pub fn job(spec: &Spec, table: &TableLayout) -> PgResult<Option<Job>> {
    let seed = trainer::seed()?;
    let sample = sandbox::neutral(pg::current_role(), || {
        sandbox::leave_no_statistics();
        // The table's page counts and counters are current, so the snapshot must be too.
        sandbox::see_latest_commits();
        sample(spec, table, &mut Rng::with_seed(seed))
    })?;
    Ok(sample
        .map(|it| Job::new(Subject::Table(table.oid.to_u32(), spec.id), &it, Vec::new(), settings::device(), seed)))
}

fn sample(spec: &Spec, table: &TableLayout, random: &mut Rng) -> PgResult<Option<TableSample>> {
    let gone = || Message::new(ERRCODE_UNDEFINED_COLUMN, "one of the model's columns has been dropped or renamed");
    let numbers = spec.column_numbers().ok_or_else(gone)?;
    let types: Vec<_> = numbers.iter().map(|&it| catalog::column_type(table.oid, it).ok_or_else(gone)).try_collect()?;
    if let Some((name, _)) =
        spec.all_columns().zip(&types).find(|(_, it)| !catalog::is_simple_type(catalog::base_type(it.0)))
    {
        let fault =
            Message::unsupported(format!("a model cannot hold the column \"{name}\", whose type is made of others"));
        return Err(fault.hint("Name the other columns in \"columns\"."));
    }
    let (table_rows, places) = choose(table, MOST_ROWS.min(MOST_VALUES / numbers.len()), random);
    if table_rows < LEAST_ROWS {
        return Ok(None);
    }

    let programs = spec.all_columns().zip(&types).map(|(name, it)| programs(table.oid, name, it.0)).collect_vec();
    let mut columns = programs.iter().map(|it| SampleColumn::new(it.len() - 1)).collect_vec();
    let (mut evaluator, mut bytes) = (Evaluator::new(table.oid), 0);
    for in_leaf in places.chunk_by(|a, b| a.0 == b.0) {
        Heap::read(table.oid, in_leaf[0].0.into(), &numbers, |heap| {
            for &(_, place) in in_leaf {
                heap.row(place, &mut evaluator, |row| {
                    if bytes > MOST_BYTES {
                        return;
                    }
                    for (column, programs) in columns.iter_mut().zip(&programs) {
                        let value = row.run(programs[0]).map(|value| row.briefly(|| value.flattened()));
                        bytes += value.as_ref().map_or(0, Vec::len);
                        column.push(value, |axis| row.number(programs[1 + axis]));
                    }
                });
            }
        });
    }
    if bytes > MOST_BYTES {
        let fault = format!("a sample of these columns takes over {} MB", MOST_BYTES >> 20);
        return Err(Message::new(ERRCODE_PROGRAM_LIMIT_EXCEEDED, fault).hint("Leave out the columns with long values."));
    }
    let probes = random.choose_multiple(places.iter().map(|&(leaf, (page, item))| (leaf, page, item)), PROBES);
    let origin = SampleOrigin {
        columns: numbers
            .iter()
            .zip(types)
            .map(|(&number, (type_oid, modifier))| (number, type_oid.to_u32(), modifier))
            .collect(),
        leaves: table.leaves.clone(),
        counters_since: table.counters_since.unwrap_or_default(),
        probes: probes.into_iter().sorted().collect(),
    };
    Ok(Some(TableSample { origin, table_rows: table_rows as f64, columns, grouping: spec.group_by.len() }))
}

/// Returns the table's number of rows, and the sorted locations of `wanted` random rows, each with its leaf.
fn choose(table: &TableLayout, wanted: usize, random: &mut Rng) -> (usize, Vec<(u32, Place)>) {
    let (mut seen, mut reservoir) = (0, Vec::new());
    for leaf in &table.leaves {
        let mut offer = |place| {
            seen += 1;
            if seen <= wanted {
                reservoir.push((leaf.table, place));
            } else if let Some(replaced) = reservoir.get_mut(random.usize(..seen)) {
                *replaced = (leaf.table, place);
            }
        };
        Heap::read(table.oid, leaf.table.into(), &[], |heap| heap.places(&mut offer));
    }
    reservoir.sort_unstable();
    (seen, reservoir)
}

/// Returns a program for the column's value, and then one for its position along each of its axes.
fn programs(table: Oid, column: &str, type_oid: Oid) -> Vec<Program> {
    let (name, base) = (text::quote_identifier(column), catalog::base_type(type_oid));
    let axes = match base {
        _ if catalog::NUMBERS.contains(&base) => vec![format!("{name}::float8")],
        _ if catalog::is_date_or_time(base) || base == pg_sys::INTERVALOID => {
            vec![format!("date_part('epoch', {name})")]
        }
        pg_sys::POINTOID => vec![format!("{name}[0]"), format!("{name}[1]")],
        _ => postgis::corner(&name, base),
    };
    let from = catalog::relation_name(table).unwrap_or_default();
    let query = executor::analyze(&format!("SELECT {} FROM {from}", [name].iter().chain(&axes).join(", ")));
    let targets = query.list(|it| it.targetList).of_type::<pg_sys::TargetEntry>();
    targets.filter_map(|target| target.at(|it| it.expr)).map(|it| Program::of(it.node())).collect()
}
