//! Answers for the part of a table that is on this server, from a model, from a sample of its pages, or exactly.

use approx::blocks::Blocks;
use approx::{Estimate, Matches, Part};
use itertools::Itertools;
use pgrx::PgSqlErrorCode::ERRCODE_PROGRAM_LIMIT_EXCEEDED;

use super::matcher::Matcher;
use super::models::{self, Ready};
use super::table::{Pages, TableChange, TableLayout, page_count};
use super::{AggregateQuery, EstimateSource, GroupedEstimates};
use crate::pg::evaluator::Evaluator;
use crate::pg::heap::Heap;
use crate::pg::report::Message;
use crate::pg::sandbox::{self, PgResult};
use crate::pg::types::ToSql;
use crate::pg::{self, catalog, spi};

/// A query samples this many of the pages that are newer than a model.
const NEW_PAGES: u64 = 128;
/// Without a model, a query samples this many pages of the whole table.
const PAGES: u64 = 2000;
/// A model is not used once more rows have changed than this share of a typical group.
const MOST_CHANGE: f64 = 0.01;
/// Inserted rows count as being in the new pages, up to this many standard errors more than were found there.
const STANDARD_ERRORS_ALLOWED: f64 = 3.0;
const MOST_GROUPS: usize = 100_000;
const ROWS_BETWEEN_CLEAN_UPS: usize = 256;

/// Returns `None` where only an exact answer will do. That includes any error, since a filter that raises one on a row
/// here may not on the real query's rows.
pub fn estimate(query: &AggregateQuery, table: &TableLayout) -> Option<Vec<GroupedEstimates>> {
    let is_sound = |parts: &Vec<GroupedEstimates>| {
        let estimates =
            parts.iter().flat_map(|part| part.groups.iter().map(|it| &it.1).chain([&part.unseen])).flatten();
        estimates.flat_map(|it| it.to_numbers()).all(f64::is_finite)
    };
    [by_model, by_sample].iter().find_map(|way| sandbox::attempt(|| way(query, table)).ok()?.filter(is_sound))
}

/// Returns the paper's intervals, for the benchmarks. The list is empty without a model.
#[cfg(feature = "ablation")]
pub fn uncalibrated(query: &AggregateQuery, table: &TableLayout, confidence: f64) -> PgResult<super::Intervals> {
    sandbox::attempt(|| {
        let best = best_model(query, table)?;
        let mut matcher = Matcher::new(query);
        let Some((ready, _)) = best else { return Ok(Vec::new()) };
        let matches = match_model(query, &ready, &mut matcher, |_| true);
        let groups = ready.model.uncalibrated(&matches, &query.aggregates(), confidence).into_iter();
        Ok(groups.map(|(group, intervals)| (matcher.keys[group as usize].clone(), intervals)).collect())
    })
}

/// Chooses among the fresh models that have the query's columns. The best is stratified by the largest number of the
/// query's grouping columns, and then has the fewest columns.
fn best_model(query: &AggregateQuery, table: &TableLayout) -> PgResult<Option<(std::rc::Rc<Ready>, TableChange)>> {
    let needed = query.columns();
    let grouped = query.groups.iter().flat_map(|it| it.1.variables()).map(|it| it.varattno).collect_vec();
    let usable = models::list(Some(table.oid))?.into_iter().filter(|it| it.spec.may_be_used());
    let with_columns = usable
        .filter_map(|it| Some((it.spec.column_numbers().filter(|all| needed.iter().all(|it| all.contains(it)))?, it)));
    let unstratified = |columns: &[i16]| grouped.iter().filter(|it| !columns.contains(it)).count();
    for (columns, entry) in
        with_columns.sorted_by_key(|(all, it)| (unstratified(&all[..it.spec.group_by.len()]), all.len()))
    {
        let ready = entry.load()?.filter(|it| it.model.origin.columns.iter().map(|it| it.0).eq(columns));
        let found = ready.and_then(|ready| table.change_since(&ready.model).map(|change| (ready, change)));
        // The model may hold values that have since been deleted, which only the owner may still ask about.
        let may_ask =
            |change: &TableChange| change.updated_or_deleted == 0.0 || catalog::owns(table.oid, pg::current_role());
        if found.as_ref().is_some_and(|it| may_ask(&it.1)) {
            return Ok(found);
        }
    }
    Ok(None)
}

fn by_model(query: &AggregateQuery, table: &TableLayout) -> PgResult<Option<Vec<GroupedEstimates>>> {
    let Some((ready, change)) = best_model(query, table)? else { return Ok(None) };
    let model = &ready.model;
    let mut matcher = Matcher::new(query);
    let aggregates = query.aggregates();
    let matches = match_model(query, &ready, &mut matcher, |row| model.counts(row));
    if !model.suffices(&matches) {
        return Ok(None);
    }
    let (blocks, newer) = match_pages(query, &change.new_pages, NEW_PAGES, &mut matcher);
    let (found, error) = blocks.rows();
    let changed = change.updated_or_deleted + (change.inserted - found - STANDARD_ERRORS_ALLOWED * error).max(0.0);
    let part = model.estimate(&matches, &aggregates, changed);
    let sizes = part
        .groups
        .iter()
        .map(|group| group.1.iter().map(|it| it.count()).fold(0.0, f64::max))
        .sorted_by(f64::total_cmp);
    let is_fresh = sizes.into_iter().nth(part.groups.len() / 2).is_some_and(|typical| changed <= MOST_CHANGE * typical);
    if !is_fresh {
        return Ok(None);
    }
    Ok(Some([part, blocks.estimate(&newer, &aggregates)].map(|it| named(EstimateSource::Model, it, &matcher)).into()))
}

fn by_sample(query: &AggregateQuery, table: &TableLayout) -> PgResult<Option<Vec<GroupedEstimates>>> {
    let (pages, mut matcher) = (table.pages(), Matcher::new(query));
    // The server answers faster for a small table, but cannot leave its shards out.
    let is_small = Blocks::takes_all(page_count(&pages), PAGES);
    if is_small && table.shards.is_empty() {
        return Ok(None);
    }
    let (blocks, matches) = match_pages(query, &pages, PAGES, &mut matcher);
    let source = if is_small { EstimateSource::Exact } else { EstimateSource::Sample };
    Ok((is_small || blocks.suffice(&matches))
        .then(|| vec![named(source, blocks.estimate(&matches, &query.aggregates()), &matcher)]))
}

fn named(source: EstimateSource, part: Part, matcher: &Matcher) -> GroupedEstimates {
    GroupedEstimates {
        source,
        unseen: part.unseen,
        groups: part.groups.into_iter().map(|(group, it)| (matcher.keys[group as usize].clone(), it)).collect(),
    }
}

/// The model's columns must have the same types as the table's.
fn match_model(
    query: &AggregateQuery,
    ready: &Ready,
    matcher: &mut Matcher,
    is_wanted: impl Fn(usize) -> bool,
) -> Matches {
    let (mut evaluator, mut matches) = (Evaluator::new(query.table), matcher.matches());
    let needed = query.columns();
    let columns =
        ready.model.origin.columns.iter().map(|it| it.0).enumerate().filter(|it| needed.contains(&it.1)).collect_vec();
    for row in 0..ready.model.rows() {
        if is_wanted(row) {
            // SAFETY: `TableLayout::change_since` has checked the columns, and `ready` outlives the evaluator.
            columns.iter().for_each(|&(place, number)| unsafe { evaluator.set(number, ready.value(place, row)) });
            matcher.add(&evaluator, &mut matches);
        } else {
            matches.miss();
        }
        if row % ROWS_BETWEEN_CLEAN_UPS == 0 {
            evaluator.forget();
        }
    }
    matches
}

fn match_pages(query: &AggregateQuery, pages: &Pages, wanted: u64, matcher: &mut Matcher) -> (Blocks, Matches) {
    let (mut evaluator, mut matches) = (Evaluator::new(query.table), matcher.matches());
    let mut blocks = Blocks::choose(page_count(pages), wanted, &mut fastrand::Rng::new());
    let mut first = 0;

    for (leaf, range) in pages {
        let end = first + range.len() as u64;
        let here = &blocks.numbers[blocks.ends.len()..blocks.numbers.partition_point(|&number| number < end)];
        if !here.is_empty() {
            Heap::read(query.table, *leaf, &query.columns(), |heap| {
                for number in here {
                    heap.page(range.start + (number - first) as u32, &mut evaluator, |row| {
                        matcher.add(row, &mut matches)
                    });
                    blocks.ends.push(matches.rows());
                }
            });
        }
        first = end;
    }
    (blocks, matches)
}

/// Gets the exact answer by running the query as the caller.
pub fn exact(query: &AggregateQuery) -> PgResult<GroupedEstimates> {
    let (groups, count) = (query.groups.len(), query.wanted.len());
    let name = catalog::relation_name(query.table).unwrap_or_default();
    let sql = format!(
        "SELECT pg_catalog.jsonb_build_object({})::pg_catalog.text, {} FROM ({}) q({}) LIMIT {}",
        (0..groups).map(|at| format!("${}, c{at}", at + 1)).join(", "),
        (groups..groups + 2 * count).map(|at| format!("c{at}::pg_catalog.float8")).join(", "),
        query.sql(&format!("{}{name}", if query.is_only { "ONLY " } else { "" }), true)?,
        (0..groups + 2 * count).map(|at| format!("c{at}")).join(", "),
        MOST_GROUPS + 1,
    );
    let read = |row: spi::Row| {
        let exact = |(at, aggregate)| Estimate::exact(aggregate, row.get(1 + count + at), row.get(1 + at));
        (row.get(0), query.aggregates().into_iter().enumerate().map(exact).collect())
    };
    let groups = sandbox::attempt(|| {
        sandbox::set(c"standard_conforming_strings", Some(c"on"));
        Ok(spi::map(&sql, &query.groups.iter().map(|it| &it.0 as &dyn ToSql).collect_vec(), read))
    })?;
    if groups.len() > MOST_GROUPS {
        let fault = Message::new(ERRCODE_PROGRAM_LIMIT_EXCEEDED, format!("it has over {MOST_GROUPS} groups"));
        return Err(fault.in_argument("query").hint("Run it as plain SQL."));
    }
    Ok(GroupedEstimates { source: EstimateSource::Exact, groups, unseen: vec![Estimate::default(); count] })
}
