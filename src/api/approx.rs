//! Implements `stis_approx`, and the functions that train, list and drop its models.

use approx::Interval;
use itertools::Itertools;
use pgrx::PgSqlErrorCode::*;
use pgrx::pg_sys::Oid;

use super::arguments;
use crate::approximate::models::{self, Spec};
use crate::approximate::{self, AggregateQuery, EstimateSource};
use crate::pg::function::ResultSet;
use crate::pg::report::Message;
use crate::pg::sandbox::{self, PgResult};
use crate::pg::types::Array;
use crate::pg::types::{Json, Timestamp};
use crate::pg::{self, catalog, spi, text};

const MOST_COLUMNS: usize = 64;

pub fn approx(query: Option<String>, confidence: Option<f64>, rows: ResultSet) -> PgResult<()> {
    let confidence = confidence
        .filter(|&it| it > 0.0 && it < 1.0)
        .ok_or_else(|| Message::bad_argument("confidence", "it is not between 0 and 1").hint("For 95%, pass 0.95."))?;
    let query = parse(query)?;
    let emit = |key: &str, intervals: Vec<Option<Interval>>, source: EstimateSource| {
        for (wanted, it) in query.wanted.iter().zip(intervals) {
            let [estimate, low, high] = it.map_or([None; 3], |it| [it.estimate, it.low, it.high].map(Some));
            rows.push(&[&Json(key), &wanted.name, &estimate, &low, &high, &<&str>::from(source)]);
        }
    };
    #[cfg(feature = "ablation")]
    if crate::ablation::leaves_out_calibration() {
        for (key, intervals) in approximate::uncalibrated(&query, confidence)? {
            emit(&key, intervals, EstimateSource::Model);
        }
        return Ok(());
    }
    let answer = approximate::answer(&query)?;
    for (key, estimates) in answer.groups {
        let intervals =
            estimates.iter().zip(&query.wanted).map(|(it, wanted)| it.interval(wanted.aggregate, confidence));
        emit(&key, intervals.collect(), answer.source);
    }
    Ok(())
}

/// Answers what a coordinator asks of a shard. The last row stands for the groups that have no row of their own.
pub fn part(
    query: Option<String>,
    time_zone: Option<String>,
    date_style: Option<String>,
    rows: ResultSet,
) -> PgResult<()> {
    let answer = sandbox::attempt(|| {
        sandbox::use_neutral_settings();
        for (name, value) in [(c"TimeZone", time_zone), (c"DateStyle", date_style)] {
            sandbox::require(name, &text::encode(&value.unwrap_or_default()));
        }
        approximate::answer(&parse(query)?)
    })?;
    for (key, estimates) in answer.groups.into_iter().chain([(String::new(), answer.unseen)]) {
        rows.push(&[
            &key,
            &<&str>::from(answer.source),
            &estimates.iter().flat_map(|it| it.to_numbers()).collect_vec(),
        ]);
    }
    Ok(())
}

fn parse(text: Option<String>) -> PgResult<AggregateQuery> {
    let sql = arguments::one_statement(text)?;
    // The query is parsed in a sandbox first, so that an error's position is not taken for one in the caller's own
    // statement.
    sandbox::attempt(|| AggregateQuery::parse(&sql).map(drop)).map_err(|fault| fault.in_argument("query"))?;
    AggregateQuery::parse(&sql)
}

pub fn train(
    table: Option<Oid>,
    names: Option<Array<String>>,
    group_by: Option<Array<String>>,
    rows: ResultSet,
) -> PgResult<()> {
    pg::require_writable("stis_approx_train()")?;
    let table = own_table(table)?;
    let columns = match names {
        Some(names) => columns(table, "columns", names)?,
        None => catalog::column_names(table),
    };
    let spec = Spec::new(table, columns, self::columns(table, "group_by", group_by.unwrap_or_default())?);
    match spec.all_columns().count() {
        0 => {
            return Err(Message::bad_argument("columns", "it names no column")
                .hint("Name those that queries will filter on and sum."));
        }
        count => arguments::require_at_most("columns", count, MOST_COLUMNS)
            .map_err(|it| it.hint("Train a model for each set of columns that are used together."))?,
    }
    for it in approximate::train(&spec)? {
        rows.push(&[
            &catalog::relation_name(it.table),
            &it.id,
            &it.device,
            &it.seconds,
            &it.table_rows,
            &it.bytes,
            &it.coverage,
        ]);
    }
    Ok(())
}

pub fn drop_model(table: Option<Oid>, id: Option<i32>) -> PgResult<()> {
    pg::require_writable("stis_approx_drop()")?;
    let fault = Message::new(ERRCODE_UNDEFINED_OBJECT, "the table has no such model")
        .hint("The view stis_approx_models lists them.");
    if models::remove(own_table(table)?, id)? { Ok(()) } else { Err(fault) }
}

pub fn list(rows: ResultSet) -> PgResult<()> {
    let is_visible = |spec: &Spec| {
        catalog::relation(spec.table).is_some() && (catalog::owns(spec.table, pg::current_role()) || spec.may_be_used())
    };
    for entry in models::list(None)?.iter().filter(|it| is_visible(&it.spec)) {
        let spec = &entry.spec;
        let ready = entry.load()?;
        let state = if ready.is_none() {
            "untrained"
        } else if approximate::is_fresh(entry) {
            "fresh"
        } else {
            "stale"
        };
        let (table_rows, coverage) = ready.map(|it| (it.model.table_rows as i64, it.model.coverage)).unzip();
        let coverage = coverage.filter(|it| it.is_finite());
        rows.push(&[
            &spec.table,
            &spec.id,
            &spec.columns,
            &spec.group_by,
            &state,
            &entry.trained_at.map(Timestamp),
            &table_rows,
            &entry.bytes,
            &coverage,
            &entry.device,
        ]);
    }
    Ok(())
}

fn own_table(table: Option<Oid>) -> PgResult<Oid> {
    let missing = || {
        Message::new(ERRCODE_UNDEFINED_TABLE, "there is no such table").in_argument("rel").hint("Pass a table's name.")
    };
    let (table, name) = table.and_then(|table| Some((table, catalog::relation_name(table)?))).ok_or_else(missing)?;
    let fault = Message::new(ERRCODE_INSUFFICIENT_PRIVILEGE, format!("must be owner of table {name}"));
    if !catalog::owns(table, pg::current_role()) {
        return Err(fault.hint("Only its owner trains and drops its models."));
    }
    Ok(table)
}

/// Each of `names` is a column's name, either as it is or as SQL spells it.
fn columns(table: Oid, argument: &str, names: Array<String>) -> PgResult<Vec<String>> {
    let all = catalog::column_names(table);
    let find = |name: String| {
        let parse =
            || Ok(spi::single::<String>("SELECT p[1] FROM parse_ident($1) p WHERE cardinality(p) = 1", &[&name]));
        let spelled = sandbox::neutral(pg::current_role(), parse).ok().flatten();
        [Some(name.clone()), Some(name.trim_ascii().into()), spelled]
            .into_iter()
            .flatten()
            .find(|it| all.contains(it))
            .ok_or_else(|| {
                let hint = format!("Its columns are {}.", text::excerpt(&all.join(", ")));
                Message::new(ERRCODE_UNDEFINED_COLUMN, format!("the table has no column \"{name}\""))
                    .in_argument(argument)
                    .hint(hint)
            })
    };
    let found: Vec<_> = names.into_iter().flatten().filter(|name| !name.trim().is_empty()).map(find).try_collect()?;
    Ok(found.into_iter().unique().collect())
}
