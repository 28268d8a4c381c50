//! Reads a fixed sample of a table's pages, one column or expression at a time, and keeps only hashes and sizes.

use std::rc::Rc;

use pgrx::PgSqlErrorCode;
use pgrx::pg_sys::Oid;
use rustc_hash::FxHashMap;

use super::definition::Column;
use super::family::Member;
use super::stored::Encoding;
use crate::pg::datum::{Layout, Value};
use crate::pg::node::Memory;
use crate::pg::report::Message;
use crate::pg::sandbox::{self, PgResult};
use crate::pg::support::Encoder;
use crate::pg::{self, catalog, spi};

/// The sample aims at as many rows as ANALYZE reads.
pub const ROWS: f64 = 30_000.0;
const LEAST_PAGES: f64 = 400.0;
const MOST_PAGES: f64 = 3_000.0;
/// Large documents are taken apart only until this many bytes of them have been read.
const MOST_DECODED_BYTES: usize = 16 << 20;
/// A cell takes twelve bytes.
const MOST_CACHED_CELLS: usize = 8 << 20;

/// Describes one stored key.
#[derive(Clone, Copy)]
pub struct Cell {
    pub row: u32,
    pub hash: u32,
    /// The size of a NULL is zero.
    pub bytes: u32,
}

#[derive(Default)]
pub struct SampledKeys {
    /// A row has one cell, or any number of them for GIN.
    pub cells: Vec<Cell>,
    /// The cells cover this many rows of the sample.
    pub rows: usize,
}

/// Stands for the right to sample one table.
#[derive(Clone, Copy)]
pub struct SampleSource<'a> {
    pub member: &'a Member,
    pub percent: f64,
    role: Oid,
}

impl<'a> SampleSource<'a> {
    /// Even planning a query runs functions that the table's owner chose, and the sample runs those of the index. So
    /// the table is read as the owner, as ANALYZE does, if the caller has the owner's rights; as the caller, if the
    /// caller proposed the index and may read every row; and otherwise not at all.
    pub fn open(member: &'a Member, proposer: Oid, siblings: usize) -> Option<Self> {
        let caller = pg::current_role();
        let role = if catalog::has_rights_of(caller, member.owner) {
            member.owner
        } else if caller == proposer && catalog::may_read_every_row(member.oid, caller) {
            caller
        } else {
            return None;
        };
        let pages = f64::from(member.pages.max(1));
        let wanted = (ROWS * pages / member.rows.max(1.0)).clamp(LEAST_PAGES, MOST_PAGES) / (siblings as f64).sqrt();
        Some(Self { member, percent: (100.0 * wanted / pages).min(100.0), role })
    }

    pub fn is_whole(&self) -> bool {
        self.percent >= 100.0
    }

    /// Returns the text that follows FROM. Under one snapshot it gives the same rows in the same order every time.
    pub fn sampled(&self) -> String {
        format!("ONLY {} TABLESAMPLE SYSTEM ({}) REPEATABLE (0)", self.member.name, self.percent)
    }

    /// If `read` takes the values apart, `column` must be the column whose values `sql` yields.
    pub fn query<T>(&self, sql: &str, column: Option<&Column>, read: impl FnOnce(&spi::Rows) -> T) -> PgResult<T> {
        // No lock is held between queries, so the names in `sql` may have come to mean something else.
        let changed = || {
            Message::new(PgSqlErrorCode::ERRCODE_OBJECT_IN_USE, "its table was altered meanwhile").hint("Try again.")
        };
        sandbox::neutral(self.role, || {
            catalog::lock(self.member.oid);
            catalog::relation_name(self.member.oid).filter(|name| *name == self.member.name).ok_or_else(changed)?;
            sandbox::exempt_owner_from_policies();
            sandbox::set(c"row_security", Some(c"off"));
            sandbox::set(c"jit", Some(c"off"));
            spi::query(sql, &[], |rows| {
                let expected = column.map(|column| catalog::base_type(column.expression.bare().type_oid()));
                let is_expected = expected.is_none_or(|expected| expected == catalog::base_type(rows.type_oid(0)));
                if is_expected { Ok(read(rows)) } else { Err(changed()) }
            })
        })
    }
}

#[derive(Default)]
pub struct Samples {
    cached: FxHashMap<(Oid, String, Encoding), Rc<SampledKeys>>,
    cached_cells: usize,
}

impl Samples {
    /// Returns a cell for each row, with the row's page number as its hash.
    pub fn pages(&mut self, source: SampleSource) -> PgResult<Rc<SampledKeys>> {
        self.fetch(source, "ctid", None, |rows| each_row(rows, |address| (page_of(address), 0)))
    }

    /// Returns a cell for each row, which is NULL where the condition does not hold.
    pub fn passing(&mut self, source: SampleSource, condition: &str) -> PgResult<Rc<SampledKeys>> {
        self.fetch(source, &format!("CASE WHEN {condition} THEN true END"), None, |rows| each_row(rows, |_| (0, 1)))
    }

    /// Returns the keys that an index would store for the column, whose values `sql` must yield.
    pub fn stored(&mut self, source: SampleSource, sql: &str, column: &Column) -> PgResult<Rc<SampledKeys>> {
        let plain = |value: Value| (value.hash(), value.stored_size() as u32);
        self.fetch(source, sql, Some(column), |rows| match Encoding::of(column) {
            Encoding::Plain => each_row(rows, plain),
            Encoding::Fixed(bytes) => each_row(rows, |_| (0, bytes)),
            Encoding::Compressed(function) => {
                let mut encoder = Encoder::new(function, column.class_options, column.collation);
                // SAFETY: the function is that of this column's class, and `query` checked the values' type.
                decode(rows, |value| vec![unsafe { encoder.compress(value) }.map_or((0, 0), plain)])
            }
            Encoding::Extracted(function, key_type) => {
                let mut encoder = Encoder::new(function, column.class_options, column.collation);
                let layout = Layout::of(key_type);
                // SAFETY: the function and key type are those of this column's class, and `query` checked the values'
                // type.
                decode(rows, |value| unsafe { encoder.extract(value, layout) }.into_iter().map(plain).collect())
            }
        })
    }

    fn fetch(
        &mut self,
        source: SampleSource,
        sql: &str,
        column: Option<&Column>,
        read: impl FnOnce(&spi::Rows) -> SampledKeys,
    ) -> PgResult<Rc<SampledKeys>> {
        let query = format!("SELECT {sql} FROM {}", source.sampled());
        let key = (source.member.oid, query, column.map_or(Encoding::Plain, Encoding::of));
        if let Some(cells) = self.cached.get(&key) {
            return Ok(cells.clone());
        }
        let cells = Rc::new(source.query(&key.1, column, read)?);
        if self.cached_cells > MOST_CACHED_CELLS {
            *self = Self::default();
        }
        self.cached_cells += cells.cells.len();
        self.cached.insert(key, cells.clone());
        Ok(cells)
    }
}

/// A row's address starts with the two halves of its page number, the high one first.
pub fn page_of(address: Value) -> u32 {
    let halves = address.bytes().as_chunks().0.iter().take(2);
    halves.fold(0, |page, &half| page << 16 | u32::from(u16::from_ne_bytes(half)))
}

fn each_row(rows: &spi::Rows, describe: impl Fn(Value) -> (u32, u32)) -> SampledKeys {
    let cell = |(row, values): (u32, spi::Row)| {
        let (hash, bytes) = values.value(0).map_or((0, 0), &describe);
        Cell { row, hash, bytes }
    };
    SampledKeys { cells: (0..).zip(rows.iter()).map(cell).collect(), rows: rows.iter().len() }
}

fn decode(rows: &spi::Rows, mut keys_of: impl FnMut(Value) -> Vec<(u32, u32)>) -> SampledKeys {
    let memory = Memory::new();
    let mut decoded = 0;
    let mut result = SampledKeys::default();
    for (row, values) in (0..).zip(rows.iter()) {
        pg::check_for_interrupts();
        let value = values.value(0);
        let mut keys = value.map_or(vec![(0, 0)], |value| memory.scratch(|| keys_of(value)));
        keys.sort_unstable();
        keys.dedup();
        result.cells.extend(keys.into_iter().map(|(hash, bytes)| Cell { row, hash, bytes }));
        result.rows += 1;
        decoded += value.map_or(0, |value| value.full_size());
        if decoded > MOST_DECODED_BYTES || result.cells.len() > MOST_CACHED_CELLS / 4 {
            break;
        }
    }
    result
}
