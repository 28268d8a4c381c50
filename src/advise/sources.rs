//! Collects statements from capture, from pg_stat_statements, or from the caller.

use std::sync::LazyLock;

use pgrx::PgSqlErrorCode;
use pgrx::pg_sys::{self, Oid};
use regex_lite::Regex;
use traffic::Entry;

use crate::capture;
use crate::pg::report::Message;
use crate::pg::sandbox::{self, PgResult};
use crate::pg::{self, catalog, parser, spi, text};
use crate::whatif::PlannableStatement;

pub struct Source {
    pub text: String,
    pub calls: f64,
    pub observed: Option<Observed>,
    /// Holds what was observed under an earlier plan, for when the indexes behind the present plan are hidden.
    pub unaided: Option<Observed>,
    /// There is one variant for each set of values, with the number of samples that had it.
    pub variants: Vec<(PlannableStatement, usize)>,
}

/// The figures are means over the calls that finished.
#[derive(Clone, Copy)]
pub struct Observed {
    pub milliseconds: f64,
    /// The cost is that of the plans that ran, where it is known.
    pub cost: Option<f64>,
    pub rows_written: f64,
}

impl Observed {
    pub fn of(usage: traffic::Usage) -> Option<Self> {
        let mean = |sum: f64| sum / usage.finished;
        (usage.finished > 0.0).then(|| Self {
            milliseconds: mean(usage.milliseconds),
            cost: Some(mean(usage.plan_cost)),
            rows_written: mean(usage.rows_written),
        })
    }
}

pub fn observed() -> PgResult<Vec<Source>> {
    match capture::store() {
        Some(store) => Ok(capture::visible_entries(store).into_iter().map(captured).collect()),
        None => from_statistics(),
    }
}

/// A text may hold several statements, or none.
pub fn given(texts: impl Iterator<Item = (String, f64)>) -> Vec<Source> {
    let source = |text: String, calls| Source {
        variants: vec![(PlannableStatement::given(&text), 1)],
        text,
        calls,
        observed: None,
        unaided: None,
    };
    texts.flat_map(|(text, calls)| split(&text).into_iter().map(move |text| source(text, calls))).collect()
}

/// Splits a script with the server's parser. A text that does not parse stays whole, to fail with its reason when it is
/// used.
pub fn split(script: &str) -> Vec<String> {
    let script = script.trim_start_matches('\u{feff}');
    // Without a quote, nothing that looks like a parameter can be inside a string.
    let script = if script.contains('\'') { script.into() } else { with_typed_arithmetic(script) };
    let script = script.as_str();
    let parts = |script: &str| sandbox::attempt(|| Ok(statements_in(script).map(|(part, _)| part).collect()));
    parts(script).or_else(|_| parts(&with_casts(script))).unwrap_or_else(|_| vec![script.trim_ascii().into()])
}

/// Returns each statement's text, and whether the statement has a plan.
fn statements_in(script: &str) -> impl Iterator<Item = (String, bool)> + use<> {
    let script = text::encode(script);
    parser::parse(&script, pg_sys::RawParseMode::RAW_PARSE_DEFAULT).map(move |raw| {
        let rest = &script.as_bytes()[raw.stmt_location as usize..];
        let own = if raw.stmt_len > 0 { &rest[..raw.stmt_len as usize] } else { rest };
        (text::decode(own.trim_ascii()), raw.at(|it| it.stmt).and_then(parser::plannable_part).is_some())
    })
}

/// pg_stat_statements turns `interval '1 day'` into `interval $1`, which is not SQL.
fn with_casts(sql: &str) -> String {
    static TYPED: LazyLock<Regex> = LazyLock::new(|| {
        let types =
            r"interval|date|timestamptz|time(?:stamp)?(?:\s+with(?:out)?\s+time\s+zone)?|numeric|text|uuid|jsonb|point";
        Regex::new(&format!(r"(?i)\b({types})\s+(\$\d+)(?:\s+(?:year|month|day|hour|minute|second)\b)?"))
            .expect("a valid pattern")
    });
    static FIELD: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"(?i)\bextract\s*\(\s*(\$\d+)\s+from\b").expect("a valid pattern"));
    FIELD.replace_all(&TYPED.replace_all(sql, "$2::$1"), "pg_catalog.extract($1,").into()
}

/// pg_stat_statements also turns `60 * 60` into `$1 * $2`, for which no operator can be chosen.
fn with_typed_arithmetic(sql: &str) -> String {
    static UNTYPED: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"(\$\d+)(\s*[-+*/%]\s*\$\d+(?:[^\d:]|$))").expect("a valid pattern"));
    if sql.contains('$') { UNTYPED.replace_all(sql, "$1::int$2").into() } else { sql.into() }
}

pub fn captured(entry: Entry) -> Source {
    let recent = entry.recent;
    let role = Oid::from(entry.identity.role);
    let text = entry.samples.first().map(|sample| text::decode(sample.text.trim_ascii())).unwrap_or_default();
    let mut distinct: Vec<(traffic::Sample, usize)> = Vec::new();
    for sample in entry.samples {
        match distinct.iter_mut().find(|(known, _)| *known == sample) {
            Some((_, count)) => *count += 1,
            None => distinct.push((sample, 1)),
        }
    }
    Source {
        text,
        calls: recent.calls,
        observed: Observed::of(recent),
        unaided: None,
        variants: distinct
            .into_iter()
            .map(|(sample, count)| (PlannableStatement::captured(role, sample), count))
            .collect(),
    }
}

fn from_statistics() -> PgResult<Vec<Source>> {
    let rows = sandbox::neutral(pg::current_role(), || {
        let find = "SELECT extnamespace::regnamespace::text FROM pg_extension WHERE extname = 'pg_stat_statements'";
        let schema: String = spi::single(find, &[]).ok_or_else(capture::not_preloaded)?;
        let sql = format!(
            "SELECT userid, min(query), sum(calls)::float8, sum(total_exec_time) / sum(calls), (sum(rows) / sum(calls))::float8
             FROM {schema}.pg_stat_statements
             WHERE dbid = $1 AND calls > 0 AND queryid IS NOT NULL
             GROUP BY userid, queryid ORDER BY sum(total_exec_time) DESC"
        );
        let read = |row: spi::Row| (row.get::<Oid>(0), row.get::<String>(1), row.get(2), row.get(3), row.get(4));
        Ok(spi::map(&sql, &[&pg::current_database()], read))
    });
    let not_loaded = |fault: &Message| fault.code == PgSqlErrorCode::ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE;
    let rows = rows.map_err(|fault| if not_loaded(&fault) { capture::not_preloaded() } else { fault })?;
    let source = |(role, text, calls, milliseconds, rows_written): (Oid, String, f64, f64, f64)| {
        if !catalog::may_see_statements_of(role) {
            return None;
        }
        let text = split(&text).pop()?;
        let has_plan = sandbox::attempt(|| Ok(statements_in(&text).all(|(_, has_plan)| has_plan))).unwrap_or(true);
        let observed = Some(Observed { milliseconds, cost: None, rows_written });
        has_plan.then(|| Source {
            variants: vec![(PlannableStatement::from_statistics(role, &text), 1)],
            text,
            calls,
            observed,
            unaided: None,
        })
    };
    Ok(rows.into_iter().filter_map(source).collect())
}
