//! Refuses an index that could not be built on the rows that are there, or that the planner would overrate.

use advisor::size::LARGEST_BTREE_TUPLE;
use advisor::{BRIN_RANGE_PAGES, Method};
use itertools::Itertools;
use pgrx::PgSqlErrorCode;

use super::definition::{Column, Definition};
use super::family::Member;
use super::measure::{TUPLE_HEADER, Workshop, values_sql};
use super::sample::Source;
use super::stored::Encoding;
use crate::pg::report::Message;
use crate::pg::sandbox::Outcome;

/// A table up to this size (128 MB) is read in full where one odd row could fail the build.
const MOST_CHECKED_PAGES: u32 = 16_384;
/// In a larger table with values stored out of line, a column whose sample stays under this is not the one with them.
const HARMLESS_BYTES: u32 = 256;
/// The share of all values that one BRIN range may span.
const WIDEST_RANGE: f64 = 0.15;

impl Workshop {
    /// `largest_tuple` is the largest in the sample.
    pub(super) fn vet(
        &mut self,
        definition: &Definition,
        largest_tuple: u32,
        source: Option<Source>,
        member: &Member,
    ) -> Outcome<()> {
        let refuse = |why: &str| Err(Message::new(PgSqlErrorCode::ERRCODE_PROGRAM_LIMIT_EXCEEDED, why));
        let predicate = definition.index.predicate_sql();
        let unbounded = !definition.is_bounded();
        if !definition.index.include.is_empty() && unbounded {
            return refuse("including columns would let a write fail");
        }
        let readable = source.filter(|source| source.is_whole() || member.pages <= MOST_CHECKED_PAGES);
        let limit = if readable.is_none() && member.has_toasted_values { HARMLESS_BYTES } else { LARGEST_BTREE_TUPLE };
        if unbounded && largest_tuple > limit {
            return refuse("some values are too large for it");
        }
        let columns = &definition.columns;
        let may_be_large =
            unbounded && (member.has_toasted_values || columns.iter().any(|column| !column.operand.is_column()));
        let may_raise = columns.iter().any(|column| column.operand.may_raise);
        if let Some(source) = readable.filter(|source| !source.is_whole() && (may_be_large || may_raise)) {
            // Every key is evaluated, so that it can raise; only those that are stored whole add to the size.
            let size = |column: &Column| {
                let is_whole = Encoding::of(column) == Encoding::Plain && definition.method != Method::Hash;
                format!(
                    "coalesce(pg_column_size({}), 0) * {}",
                    values_sql(column, predicate.as_deref()),
                    u8::from(is_whole)
                )
            };
            let sql = format!("SELECT max({})::float8 FROM ONLY {}", columns.iter().map(size).join(" + "), member.name);
            if self.check(source, sql)? > f64::from(LARGEST_BTREE_TUPLE - 4 * TUPLE_HEADER) {
                return refuse("some values are too large for it");
            }
        }
        if let (Method::Brin, Some(source)) = (definition.method, source) {
            // The planner goes by correlation, which stays high when every range holds one stray row.
            let key = &definition.columns[0].operand.sql;
            // As many neighbours among the sampled pages as a range has stand for one, less the span that is their due.
            let sql = format!(
                "SELECT avg(excess)::float8 FROM (
                     SELECT max(place) - min(place) - count(*) / sum(count(*)) OVER () AS excess FROM (
                         SELECT place, (page - 1) / least({BRIN_RANGE_PAGES}, 1 + max(page) OVER () / 8) AS run FROM (
                             SELECT dense_rank() OVER (ORDER BY (ctid::text::point)[0]) AS page,
                                    percent_rank() OVER (ORDER BY {key}) AS place
                             FROM {} WHERE {key} IS NOT NULL) ranked) placed GROUP BY run) runs",
                source.sampled()
            );
            if self.check(source, sql)? > WIDEST_RANGE {
                return refuse("the rows are not stored in its order");
            }
        }
        Ok(())
    }
}
