//! Counts, on a sample of each table, the rows that pass a statement's conditions and the pairs that its joins match.
//!
//! This runs while the statement is planned, as its role, and only on tables whose every row that role may read.

use std::hash::{BuildHasher, Hash};
use std::rc::Rc;
use std::time::{Duration, Instant};

use itertools::Itertools;
use pgrx::pg_sys::{self, NodeTag, Oid};
use prediction::counts::{Evidence, KeyedRows, SampledRows};
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::family::Member;
use super::sample::{self, SampleSource};
use crate::pg::evaluator::{self, StoredColumn};
use crate::pg::node::Node;
use crate::pg::{self, catalog, sandbox, text};

const MOST_COLUMN_BYTES: usize = 16 << 20;
/// Past this size the samples are dropped and read again when needed. The counts stay.
const MOST_BYTES: usize = 256 << 20;
const BYTES_PER_KEYED_ROW: usize = 80;
/// A condition that takes longer on a sample is left to the planner's estimate.
const LONGEST_COUNT: Duration = Duration::from_millis(250);

/// Stands for the rows of a table that pass some conditions, for each of which `is_countable` holds.
pub struct FilteredTable {
    table: Oid,
    /// The cheapest condition comes first.
    conditions: Vec<Node>,
    digest: u64,
}

#[derive(Default)]
pub struct RowCounter {
    samples: CachedSamples,
    evidence: FxHashMap<u64, Option<Evidence>>,
    pages_per_row: FxHashMap<(Oid, i16), Option<f64>>,
}

#[derive(Default)]
struct CachedSamples {
    tables: FxHashMap<Oid, Option<Rc<SampledPages>>>,
    columns: FxHashMap<(Oid, i16), Option<Rc<StoredColumn>>>,
    passing: FxHashMap<u64, Option<Rc<[u32]>>>,
    keyed: FxHashMap<u64, Option<Rc<KeyedRows>>>,
    bytes: usize,
}

struct SampledPages {
    member: Member,
    /// Each row lies on this page.
    pages: Vec<u32>,
    share: f64,
}

/// Returns whether the condition reads only one row, by functions of the server's or of an extension's.
pub fn is_countable(condition: Node) -> bool {
    let is_plain = |node: &Node| match node.type_ {
        NodeTag::T_Param | NodeTag::T_SubPlan | NodeTag::T_AlternativeSubPlan | NodeTag::T_PlaceHolderVar => false,
        // Whoever owns a domain chooses what its check runs.
        NodeTag::T_CoerceToDomain => false,
        _ => node.cast::<pg_sys::Var>().is_none_or(|it| it.varattno > 0),
    };
    // A function of times is stable for its time zone. Other stable ones may read tables, or run a domain's check.
    let is_about_time = |function: Oid| {
        catalog::is_built_in(function)
            && !catalog::is_volatile(function)
            && catalog::signature(function).into_iter().any(catalog::is_date_or_time)
    };
    let is_harmless = |function: Oid| match catalog::is_immutable(function) {
        true => catalog::function_owner(function).is_some_and(catalog::is_superuser),
        false => is_about_time(function),
    };
    let nodes = condition.descendants();
    nodes.iter().any(|it| it.type_ == NodeTag::T_Var)
        && nodes.iter().all(is_plain)
        && nodes.into_iter().flat_map(Node::own_functions).all(is_harmless)
}

fn digest(parts: impl Hash) -> u64 {
    FxBuildHasher.hash_one(parts)
}

impl FilteredTable {
    /// Returns `None` unless the current role may read every row.
    pub fn new(table: Oid, conditions: Vec<Node>) -> Option<Self> {
        let digest = digest((table, conditions.iter().map(|it| it.digest()).sorted().collect_vec()));
        catalog::may_read_every_row(table, pg::current_role()).then_some(Self { table, conditions, digest })
    }
}

impl RowCounter {
    pub fn filter(&mut self, rows: &FilteredTable) -> Option<Evidence> {
        self.make_room();
        *self.evidence.entry(rows.digest).or_insert_with(|| {
            let sample = self.samples.table(rows.table)?;
            let passing = self.samples.passing(rows)?;
            let pages = passing.iter().map(|&row| sample.pages[row as usize]);
            Some(Evidence::of_filter(pages, sample.pages.len(), sample.pages.iter().dedup().count(), sample.share))
        })
    }

    /// Each side comes with the columns that must equal the other's.
    pub fn join(&mut self, sides: [(&FilteredTable, &[i16]); 2]) -> Option<Evidence> {
        self.make_room();
        let key = digest(sides.iter().map(|(rows, columns)| (rows.digest, columns)).sorted().collect_vec());
        *self.evidence.entry(key).or_insert_with(|| {
            let [a, b] = sides.map(|(rows, columns)| self.samples.keyed(rows, columns));
            Some(Evidence::of_join(&*a?, &*b?, sides[0].0.table == sides[1].0.table))
        })
    }

    /// See `KeyedRows::pages_per_row`.
    pub fn pages_per_row(&mut self, table: Oid, column: i16) -> Option<f64> {
        self.make_room();
        let all = FilteredTable::new(table, Vec::new())?;
        *self
            .pages_per_row
            .entry((table, column))
            .or_insert_with(|| self.samples.keyed(&all, &[column])?.pages_per_row())
    }

    fn make_room(&mut self) {
        if self.samples.bytes > MOST_BYTES {
            self.samples = CachedSamples::default();
        }
    }
}

impl CachedSamples {
    fn table(&mut self, table: Oid) -> Option<Rc<SampledPages>> {
        let read = || {
            let member = Member::of(table).filter(|it| !catalog::is_temporary(it.oid))?;
            let source = SampleSource::open(&member, pg::current_role(), 1)?;
            let page = |row: pg::spi::Row| row.value(0).map_or(0, sample::page_of);
            let sql = format!("SELECT ctid FROM {}", source.sampled());
            let pages = source.query(&sql, None, |rows| rows.iter().map(page).collect_vec()).ok()?;
            self.bytes += size_of_val(&pages[..]);
            Some(Rc::new(SampledPages { share: source.percent / 100.0, pages, member }))
        };
        self.tables.entry(table).or_insert_with(read).clone()
    }

    fn column(&mut self, table: Oid, number: i16) -> Option<Rc<StoredColumn>> {
        let sample = self.table(table)?;
        let read = || {
            let source = SampleSource::open(&sample.member, pg::current_role(), 1)?;
            let name = text::quote_identifier(&catalog::column_name(table, number)?);
            let sql = format!("SELECT {name} FROM {}", source.sampled());
            let column = source.query(&sql, None, |rows| StoredColumn::of(rows, MOST_COLUMN_BYTES)).ok()??;
            self.bytes += column.bytes();
            // With another number of rows the table has been rewritten, and the columns no longer line up.
            (column.rows == sample.pages.len()).then(|| Rc::new(column))
        };
        self.columns.entry((table, number)).or_insert_with(read).clone()
    }

    fn passing(&mut self, rows: &FilteredTable) -> Option<Rc<[u32]>> {
        if let Some(known) = self.passing.get(&rows.digest) {
            return known.clone();
        }
        let all = (0..self.table(rows.table)?.pages.len() as u32).collect_vec();
        let passing = rows.conditions.iter().try_fold(all, |left, &condition| {
            let numbers = condition.variables().map(|it| it.varattno).unique();
            let columns: Vec<_> = numbers.map(|it| Some((it, self.column(rows.table, it)?))).collect::<Option<_>>()?;
            let columns = columns.iter().map(|(number, column)| (*number, &**column)).collect_vec();
            let deadline = Instant::now() + LONGEST_COUNT;
            sandbox::attempt(|| Ok(evaluator::passing(rows.table, condition, &columns, &left, deadline))).ok()?
        });
        self.bytes += passing.as_deref().map_or(0, size_of_val);
        self.passing.entry(rows.digest).or_insert(passing.map(Rc::from)).clone()
    }

    fn keyed(&mut self, rows: &FilteredTable, numbers: &[i16]) -> Option<Rc<KeyedRows>> {
        let key = digest((rows.digest, numbers));
        if let Some(known) = self.keyed.get(&key) {
            return known.clone();
        }
        let (sample, passing) = (self.table(rows.table)?, self.passing(rows)?);
        let columns: Vec<_> = numbers.iter().map(|&it| self.column(rows.table, it)).collect::<Option<_>>()?;
        let hash = |row| columns.iter().try_fold(0, |hash, it| it.with_bytes(row, |bytes| digest((hash, bytes))));
        let keys = passing.iter().map(|&row| (hash(row as usize), sample.pages[row as usize])).collect();
        self.bytes += passing.len() * BYTES_PER_KEYED_ROW;
        let keyed = KeyedRows::of(&SampledRows { rows: keys, share: sample.share });
        self.keyed.entry(key).or_insert(Some(Rc::new(keyed))).clone()
    }
}
