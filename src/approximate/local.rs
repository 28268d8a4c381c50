//! Answers for the part of a table that is on this server: from a model, from a sample of its pages, or exactly.

use approx::blocks::Blocks;
use approx::{Estimate, Matches, Part};
use itertools::Itertools;
use pgrx::PgSqlErrorCode::ERRCODE_PROGRAM_LIMIT_EXCEEDED;

use super::matcher::Matcher;
use super::models::{self, Ready};
use super::table::{Change, Pages, Table, page_count};
use super::{Answer, Question, Source};
use crate::pg::evaluator::Evaluator;
use crate::pg::heap::Heap;
use crate::pg::report::Message;
use crate::pg::sandbox::{self, Outcome};
use crate::pg::types::ToSql;
use crate::pg::{self, catalog, spi};

/// Of the pages that are newer than a model, and of a whole table.
const NEW_PAGES: u64 = 128;
const PAGES: u64 = 2000;
/// A model is not used once more rows have changed than this share of a typical group.
const MOST_CHANGE: f64 = 0.01;
/// Inserted rows count as being in the new pages, up to so many standard errors more than were found there.
const BENEFIT_OF_DOUBT: f64 = 3.0;
const MOST_GROUPS: usize = 100_000;
const ROWS_BETWEEN_CLEAN_UPS: usize = 256;

/// `None` where only an exact answer will do. A filter that raises on a row here may not on the real query's.
pub fn estimate(question: &Question, table: &Table) -> Option<Vec<Answer>> {
    let is_sound = |parts: &Vec<Answer>| {
        let estimates =
            parts.iter().flat_map(|part| part.groups.iter().map(|it| &it.1).chain([&part.unseen])).flatten();
        estimates.flat_map(|it| it.to_numbers()).all(f64::is_finite)
    };
    [by_model, by_sample].iter().find_map(|way| sandbox::attempt(|| way(question, table)).ok()?.filter(is_sound))
}

/// The paper's interval, for the benchmarks. Empty without a model.
#[cfg(feature = "ablation")]
pub fn uncalibrated(question: &Question, table: &Table, confidence: f64) -> Outcome<super::Intervals> {
    sandbox::attempt(|| {
        let (Some((ready, _)), mut matcher) = (best_model(question, table)?, Matcher::new(question)) else {
            return Ok(Vec::new());
        };
        let matches = match_model(question, &ready, &mut matcher, |_| true);
        let groups = ready.model.uncalibrated(&matches, &question.aggregates(), confidence).into_iter();
        Ok(groups.map(|(group, intervals)| (matcher.keys[group as usize].clone(), intervals)).collect())
    })
}

/// Of the fresh ones with its columns, that with most of its groups, and then the fewest columns.
fn best_model(question: &Question, table: &Table) -> Outcome<Option<(std::rc::Rc<Ready>, Change)>> {
    let (needed, grouped) = (
        question.columns(),
        question.groups.iter().flat_map(|it| it.1.variables()).map(|it| it.varattno).collect_vec(),
    );
    let usable = models::list(Some(table.oid))?.into_iter().filter(|it| it.spec.may_be_used());
    let with_columns = usable
        .filter_map(|it| Some((it.spec.column_numbers().filter(|all| needed.iter().all(|it| all.contains(it)))?, it)));
    let unstratified = |columns: &[i16]| grouped.iter().filter(|it| !columns.contains(it)).count();
    for (columns, entry) in
        with_columns.sorted_by_key(|(all, it)| (unstratified(&all[..it.spec.group_by.len()]), all.len()))
    {
        let ready = entry.load()?.filter(|it| it.model.origin.columns.iter().map(|it| it.0).eq(columns));
        let found = ready.and_then(|ready| table.change_since(&ready.model).map(|change| (ready, change)));
        // It may hold values that have since been deleted, which no one but the owner may still ask about.
        let may_ask =
            |change: &Change| change.updated_or_deleted == 0.0 || catalog::owns(table.oid, pg::current_role());
        if found.as_ref().is_some_and(|it| may_ask(&it.1)) {
            return Ok(found);
        }
    }
    Ok(None)
}

fn by_model(question: &Question, table: &Table) -> Outcome<Option<Vec<Answer>>> {
    let Some((ready, change)) = best_model(question, table)? else { return Ok(None) };
    let (model, mut matcher, aggregates) = (&ready.model, Matcher::new(question), question.aggregates());
    let matches = match_model(question, &ready, &mut matcher, |row| model.counts(row));
    if !model.suffices(&matches) {
        return Ok(None);
    }
    let (blocks, newer) = match_pages(question, &change.new_pages, NEW_PAGES, &mut matcher);
    let (found, error) = blocks.rows();
    let changed = change.updated_or_deleted + (change.inserted - found - BENEFIT_OF_DOUBT * error).max(0.0);
    let part = model.estimate(&matches, &aggregates, changed);
    let sizes = part
        .groups
        .iter()
        .map(|group| group.1.iter().map(|it| it.count()).fold(0.0, f64::max))
        .sorted_by(f64::total_cmp);
    let is_fresh = sizes.into_iter().nth(part.groups.len() / 2).is_some_and(|typical| changed <= MOST_CHANGE * typical);
    Ok(is_fresh
        .then(|| [part, blocks.estimate(&newer, &aggregates)].map(|it| named(Source::Model, it, &matcher)).into()))
}

fn by_sample(question: &Question, table: &Table) -> Outcome<Option<Vec<Answer>>> {
    let (pages, mut matcher) = (table.pages(), Matcher::new(question));
    // The server answers faster for a small table, but cannot leave its shards out.
    let is_small = Blocks::takes_all(page_count(&pages), PAGES);
    if is_small && table.shards.is_empty() {
        return Ok(None);
    }
    let (blocks, matches) = match_pages(question, &pages, PAGES, &mut matcher);
    let source = if is_small { Source::Exact } else { Source::Sample };
    Ok((is_small || blocks.suffice(&matches))
        .then(|| vec![named(source, blocks.estimate(&matches, &question.aggregates()), &matcher)]))
}

fn named(source: Source, part: Part, matcher: &Matcher) -> Answer {
    Answer {
        source,
        unseen: part.unseen,
        groups: part.groups.into_iter().map(|(group, it)| (matcher.keys[group as usize].clone(), it)).collect(),
    }
}

/// The model's columns have the types of the table's.
fn match_model(
    question: &Question,
    ready: &Ready,
    matcher: &mut Matcher,
    is_wanted: impl Fn(usize) -> bool,
) -> Matches {
    let (mut evaluator, mut matches, needed) = (Evaluator::new(question.table), matcher.matches(), question.columns());
    let columns =
        ready.model.origin.columns.iter().map(|it| it.0).enumerate().filter(|it| needed.contains(&it.1)).collect_vec();
    for row in 0..ready.model.rows() {
        if is_wanted(row) {
            // SAFETY: `Table::change_since` has checked the columns, and `ready` outlives the evaluator.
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

fn match_pages(question: &Question, pages: &Pages, wanted: u64, matcher: &mut Matcher) -> (Blocks, Matches) {
    let (mut evaluator, mut matches) = (Evaluator::new(question.table), matcher.matches());
    let (mut blocks, mut first) = (Blocks::choose(page_count(pages), wanted, &mut fastrand::Rng::new()), 0);

    for (leaf, range) in pages {
        let end = first + range.len() as u64;
        let here = &blocks.numbers[blocks.ends.len()..blocks.numbers.partition_point(|&number| number < end)];
        if !here.is_empty() {
            Heap::read(question.table, *leaf, &question.columns(), |heap| {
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

/// By running the query, as the caller.
pub fn exact(question: &Question) -> Outcome<Answer> {
    let (groups, count) = (question.groups.len(), question.wanted.len());
    let name = catalog::relation_name(question.table).unwrap_or_default();
    let sql = format!(
        "SELECT pg_catalog.jsonb_build_object({})::pg_catalog.text, {} FROM ({}) q({}) LIMIT {}",
        (0..groups).map(|at| format!("${}, c{at}", at + 1)).join(", "),
        (groups..groups + 2 * count).map(|at| format!("c{at}::pg_catalog.float8")).join(", "),
        question.sql(&format!("{}{name}", if question.is_only { "ONLY " } else { "" }), true)?,
        (0..groups + 2 * count).map(|at| format!("c{at}")).join(", "),
        MOST_GROUPS + 1,
    );
    let read = |row: spi::Row| {
        let exact = |(at, aggregate)| Estimate::exact(aggregate, row.get(1 + count + at), row.get(1 + at));
        (row.get(0), question.aggregates().into_iter().enumerate().map(exact).collect())
    };
    let groups = sandbox::attempt(|| {
        sandbox::set(c"standard_conforming_strings", Some(c"on"));
        Ok(spi::map(&sql, &question.groups.iter().map(|it| &it.0 as &dyn ToSql).collect_vec(), read))
    })?;
    if groups.len() > MOST_GROUPS {
        let fault = Message::new(ERRCODE_PROGRAM_LIMIT_EXCEEDED, format!("it has over {MOST_GROUPS} groups"));
        return Err(fault.in_argument("query").hint("Run it as plain SQL."));
    }
    Ok(Answer { source: Source::Exact, groups, unseen: vec![Estimate::default(); count] })
}
