//! Refuses an index that could not be built on the rows that are there, or that the planner would overrate.

use advisor::size::LARGEST_BTREE_TUPLE;
use advisor::{BRIN_RANGE_PAGES, Method};
use itertools::Itertools;
use pgrx::{PgSqlErrorCode, pg_sys};

use super::definition::{Column, Definition};
use super::family::Member;
use super::measure::{Profile, TUPLE_HEADER, WhatIfContext, values_sql};
use super::sample::SampleSource;
use super::stored::Encoding;
use crate::pg::report::Message;
use crate::pg::sandbox::PgResult;

/// A table up to this size (128 MB) is read in full where one odd row could fail the build.
const MOST_CHECKED_PAGES: u32 = 16_384;
/// In a larger table with out-of-line values, a column whose sample stays under this size is taken to have none.
const HARMLESS_BYTES: u32 = 256;
/// A hash index walks a key's rows for each new one, so its build takes the square of their number.
const MOST_HASHED_COPIES: f64 = 10_000.0;
/// SP-GiST copies the rest of a text at each level, which takes the square of its length.
const LONGEST_RADIX_KEY: f64 = 65_536.0;
/// One BRIN range may span at most this share of all values.
const WIDEST_RANGE: f64 = 0.15;

impl WhatIfContext {
    pub(super) fn vet(
        &mut self,
        definition: &Definition,
        profile: &Profile,
        source: Option<SampleSource>,
        member: &Member,
    ) -> PgResult<()> {
        let refuse = |why: &str| Err(Message::new(PgSqlErrorCode::ERRCODE_PROGRAM_LIMIT_EXCEEDED, why));
        let predicate = definition.index.predicate_sql();
        let unbounded = !definition.is_bounded();
        if !definition.index.include.is_empty() && unbounded {
            return refuse("including columns would let a write fail");
        }
        let readable = source.filter(|source| source.is_whole() || member.pages <= MOST_CHECKED_PAGES);
        let limit = if readable.is_none() && member.has_toasted_values { HARMLESS_BYTES } else { LARGEST_BTREE_TUPLE };
        if unbounded && profile.largest_tuple > limit {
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
        if definition.method == Method::Hash && profile.keys.iter().any(|it| it.copies > MOST_HASHED_COPIES) {
            return refuse("too many rows have the same key");
        }
        let is_radix_tree =
            definition.keys().any(|(_, it)| (it.method, it.input_type) == (Method::SpGist, pg_sys::TEXTOID));
        if let Some(source) = source
            && is_radix_tree
            && member.has_toasted_values
        {
            let rows = if readable.is_some() { format!("ONLY {}", member.name) } else { source.sampled() };
            let key = values_sql(&columns[0], predicate.as_deref());
            if self.check(source, format!("SELECT max(octet_length({key}))::float8 FROM {rows}"))? > LONGEST_RADIX_KEY {
                return refuse("some values are too large for it");
            }
        }
        if let (Method::Brin, Some(source)) = (definition.method, source) {
            // The planner goes by correlation, which stays high when every range holds one stray row.
            let key = &definition.columns[0].operand.sql;
            // A run of neighbouring sampled pages stands for one range. The span due to its share of the rows is
            // subtracted.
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
