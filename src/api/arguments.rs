//! Reads the arguments that several functions share. A fault in an argument is reported under its name.

use std::time::Duration;

use itertools::Itertools;
use pgrx::PgSqlErrorCode;
use pgrx::pg_sys::{self, Oid};

use crate::advise::{self, Source};
use crate::pg::report::Message;
use crate::pg::sandbox::{self, PgResult};
use crate::pg::types::Array;
use crate::pg::{self, catalog, spi, text};
use crate::whatif::{Definition, Hypothetical, Purpose, WhatIfContext};

const MOST_QUERIES: usize = 100_000;
const MOST_INDEXES: usize = 10_000;
/// The limit is far above any real count, and far below where sums of counts overflow.
const MOST_CALLS: f64 = 1e18;

/// Without `queries`, returns the database's own traffic.
pub fn sources(queries: Option<Array<String>>, calls: Option<Array<f64>>) -> PgResult<Vec<Source>> {
    let Some(queries) = queries else {
        let stray = Message::bad_argument("calls", "it was given without \"queries\"")
            .hint("Pass one number for each of \"queries\".");
        return if calls.is_some() { Err(stray) } else { advise::observed_sources() };
    };
    require_at_most("queries", queries.len(), MOST_QUERIES)?;
    let calls = calls.unwrap_or_else(|| vec![Some(1.0); queries.len()]);
    if calls.len() != queries.len() {
        let fault = format!("it has {} elements, but \"queries\" has {}", calls.len(), queries.len());
        return Err(Message::bad_argument("calls", fault).hint("Pass one number for each of \"queries\"."));
    }
    let mut weighted = Vec::new();
    for (number, (query, calls)) in (1..).zip(queries.into_iter().zip(calls)) {
        let Some(query) = query.filter(|query| !query.trim().is_empty()) else { continue };
        let fault = || {
            Message::bad_argument("calls", format!("element {number} is not a count"))
                .hint("Use numbers from 0 to 1e18.")
        };
        weighted.push((query, calls.filter(|calls| (0.0..=MOST_CALLS).contains(calls)).ok_or_else(fault)?));
    }
    Ok(advise::given_sources(weighted.into_iter().filter(|(_, calls)| *calls > 0.0)))
}

pub fn indexes(texts: Option<Array<String>>, context: &mut WhatIfContext) -> PgResult<Vec<Hypothetical>> {
    let texts = texts.into_iter().flatten().flatten().flat_map(|text| advise::split(&text)).collect_vec();
    require_at_most("indexes", texts.len(), MOST_INDEXES)?;
    let role = pg::current_role();
    let make = |(number, sql): (usize, &String)| {
        let definition = sandbox::as_role(role, || Definition::resolve(sql, None, &context.classes, &context.memory));
        let made =
            definition.and_then(|it| context.make(it, role, &format!("hypothetical_{number}"), Purpose::Question));
        made.map_err(|fault| fault.in_argument("indexes").detail(text::excerpt(sql)))
    };
    (1..).zip(&texts).map(make).collect()
}

/// A partitioned index stands for those of its partitions.
pub fn hidden(indexes: Option<Array<Oid>>) -> PgResult<Vec<Oid>> {
    let with_parts = |oid: Oid| match catalog::relation(oid) {
        Some(row) if matches!(row.relkind as u8, pg_sys::RELKIND_INDEX | pg_sys::RELKIND_PARTITIONED_INDEX) => {
            Ok(catalog::with_descendants(oid))
        }
        row => {
            let name = row.map_or(oid.to_u32().to_string(), |row| catalog::name_of(&row.relname));
            let fault = Message::new(PgSqlErrorCode::ERRCODE_WRONG_OBJECT_TYPE, format!("\"{name}\" is not an index"));
            Err(fault.in_argument("hide").hint("Name existing indexes, as \\di lists them."))
        }
    };
    indexes.into_iter().flatten().flatten().map(with_parts).flatten_ok().collect()
}

pub fn one_statement(query: Option<String>) -> PgResult<String> {
    query.as_deref().map(advise::split).unwrap_or_default().into_iter().exactly_one().map_err(|all| {
        Message::bad_argument("query", format!("it holds {} statements", all.count()))
            .hint("Pass exactly one statement.")
    })
}

pub fn require_at_most(name: &str, count: usize, limit: usize) -> PgResult<()> {
    if count <= limit {
        return Ok(());
    }
    let fault = format!("it has {count} elements, and the limit is {limit}");
    Err(Message::new(PgSqlErrorCode::ERRCODE_PROGRAM_LIMIT_EXCEEDED, fault)
        .in_argument(name)
        .hint("Split it over several calls."))
}

pub fn budget(size: &str) -> PgResult<u64> {
    let hint = "Give a size such as '500MB' or '2 GB'.";
    let parse = || Ok(spi::single::<i64>("SELECT pg_size_bytes($1)", &[&size]).unwrap_or(0));
    let bytes = sandbox::neutral(pg::current_role(), parse).map_err(|fault| fault.in_argument("budget").hint(hint))?;
    u64::try_from(bytes).map_err(|_| Message::bad_argument("budget", "it is negative").hint(hint))
}

pub fn duration(name: &str, interval: pg_sys::Interval) -> PgResult<Duration> {
    let days = f64::from(interval.month) * 30.0 + f64::from(interval.day);
    let time =
        Duration::try_from_secs_f64(days * 86_400.0 + interval.time as f64 / 1e6).ok().filter(|it| !it.is_zero());
    time.ok_or_else(|| {
        Message::bad_argument(name, "it is not positive").hint("Give a time such as '30 s', or leave it out.")
    })
}
