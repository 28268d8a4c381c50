//! Turns definitions into hypothetical indexes, with the size and statistics that a build would give them.

use std::hash::BuildHasher;
use std::rc::Rc;

use advisor::Method;
use advisor::keys::{self, Group, Occurrence};
use advisor::size::{self, Build};
use itertools::Itertools;
use pgrx::pg_sys::{self, Oid};
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::definition::{Column, Definition};
use super::family::{Family, Member};
use super::hypothetical::{Extent, Hypothetical};
use super::sample::{SampleSource, SampledKeys, Samples};
use super::stored::Encoding;
use crate::pg::classes::Classes;
use crate::pg::datum::Layout;
use crate::pg::node::Memory;
use crate::pg::planner::DEFAULT_RANGE_PAGES;
use crate::pg::sandbox::{self, PgResult};
use crate::pg::statistics::{self, StatisticsRow};
use crate::pg::{self, catalog, text};

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// A user asked about the index, so it is priced as written.
    Question,
    /// The index may become advice. It goes on a parent's children too, and is refused if the data would defeat it.
    Advice,
    /// The index is placed as advice is, but is never refused: it exists already, whatever the data has become since.
    Incumbent,
}

/// Caches what one call to stis learns about tables, and owns the memory that its hypothetical indexes live in.
pub struct WhatIfContext {
    pub classes: Classes,
    pub memory: Memory,
    families: FxHashMap<Oid, Rc<Family>>,
    samples: Samples,
    statistics: FxHashMap<(Oid, std::sync::Arc<str>, Oid), Option<StatisticsRow>>,
    checks: FxHashMap<String, PgResult<f64>>,
    next_oid: u32,
}

/// Describes an index on one sampled table.
pub(super) struct Profile {
    pub keys: Vec<Group>,
    /// The index covers this share of the table's rows.
    share: f64,
    rows: f64,
    pub largest_tuple: u32,
    /// See `Build::order`.
    order: f64,
}

impl WhatIfContext {
    pub fn new() -> PgResult<Self> {
        Ok(Self {
            classes: sandbox::neutral(pg::current_role(), || Ok(Classes::load()))?,
            memory: Memory::new(),
            families: FxHashMap::default(),
            samples: Samples::default(),
            statistics: FxHashMap::default(),
            checks: FxHashMap::default(),
            next_oid: u32::MAX,
        })
    }

    pub fn family(&mut self, table: Oid) -> PgResult<Rc<Family>> {
        if let Some(family) = self.families.get(&table) {
            return Ok(family.clone());
        }
        let family = Rc::new(sandbox::as_role(pg::current_role(), || Ok(Family::of(table)))?);
        self.families.insert(table, family.clone());
        Ok(family)
    }

    /// `proposer` is the role that proposed the index. `name` serves if the definition has none.
    pub fn make(
        &mut self,
        definition: Definition,
        proposer: Oid,
        name: &str,
        purpose: Purpose,
    ) -> PgResult<Hypothetical> {
        let family = self.family(definition.table)?;
        let is_partitioned = catalog::is_partitioned(definition.table);
        let gets_it =
            |member: &&Member| is_partitioned || purpose != Purpose::Question || member.oid == definition.table;
        let mut sampled = family.sampled.iter().map(|&place| &family.members[place]).filter(gets_it).collect_vec();
        if sampled.is_empty() {
            sampled.extend(family.members.iter().find(gets_it));
        }
        let sources = sampled.iter().map(|member| SampleSource::open(member, proposer, sampled.len())).collect_vec();

        let mut profiles = Vec::new();
        for (member, source) in sampled.iter().zip(&sources) {
            let profile = source
                .map_or_else(|| Ok(unsampled(&definition, member)), |source| self.profile(&definition, source))?;
            if purpose == Purpose::Advice {
                self.vet(&definition, &profile, *source, member)?;
            }
            profiles.push((*member, profile));
        }
        let extents = family.members.iter().filter(gets_it).filter_map(|member| {
            let nearest = profiles
                .iter()
                .min_by_key(|(sampled, _)| (sampled.oid != member.oid, sampled.pages.abs_diff(member.pages)))?;
            Some((member.oid, extent(&definition, member, nearest.0, &nearest.1)))
        });
        let entries =
            |(_, profile): &(_, Profile)| profile.keys.iter().map(Group::rows).sum::<f64>() / profile.rows.max(1.0);
        let source = sources.first().copied().flatten();
        Ok(Hypothetical {
            oid: self.unused_oid(),
            name: text::encode(definition.name.as_deref().unwrap_or(name)),
            extents: extents.collect(),
            entries_per_row: profiles.first().filter(|it| it.1.rows > 0.0).map_or(1.0, entries),
            statistics: definition
                .keys()
                .map(|(column, _)| self.statistics_for(&definition, column, source))
                .try_collect()?,
            definition,
        })
    }

    fn unused_oid(&mut self) -> Oid {
        loop {
            self.next_oid -= 1;
            if catalog::relation(self.next_oid.into()).is_none() {
                return self.next_oid.into();
            }
        }
    }

    /// Computes the statistics of an expression key. As with a real index, the planner gets none from a partial one.
    fn statistics_for(
        &mut self,
        definition: &Definition,
        column: &Column,
        source: Option<SampleSource>,
    ) -> PgResult<Option<StatisticsRow>> {
        let Some(source) = source else { return Ok(None) };
        if column.operand.is_column() || !definition.predicate.is_empty() {
            return Ok(None);
        }
        let key = (source.member.oid, column.operand.sql.clone(), column.collation);
        if let Some(&known) = self.statistics.get(&key) {
            return Ok(known);
        }
        let sql = format!("SELECT {} FROM {}", column.operand.sql, source.sampled());
        let table_rows = if source.is_whole() { 0.0 } else { source.member.rows };
        let made = source.query(&sql, Some(column), |sample| {
            statistics::compute(sample, column.expression, column.collation, table_rows, &self.memory)
        })?;
        self.statistics.insert(key, made);
        Ok(made)
    }

    fn profile(&mut self, definition: &Definition, source: SampleSource) -> PgResult<Profile> {
        let predicate = definition.index.predicate_sql();
        let pages = self.samples.pages(source)?;
        let passing = predicate.as_ref().map(|predicate| self.samples.passing(source, predicate)).transpose()?;
        let stored = |column: &Column| self.samples.stored(source, &values_sql(column, predicate.as_deref()), column);
        let columns: Vec<Rc<SampledKeys>> = definition.columns.iter().map(stored).try_collect()?;

        let member = source.member;
        let rows = if member.analysed && !source.is_whole() {
            member.rows
        } else {
            pages.rows as f64 * 100.0 / source.percent
        };
        let covered = columns.iter().chain(&passing).map(|cells| cells.rows).fold(pages.rows, usize::min);
        let passes = |row: usize| row < covered && passing.as_ref().is_none_or(|passing| passing.cells[row].bytes > 0);
        let occurrences = if definition.method == Method::Gin {
            let cells = columns
                .iter()
                .enumerate()
                .flat_map(|(place, column)| column.cells.iter().map(move |cell| (place, cell)));
            let entry = |(place, cell): (usize, &super::sample::Cell)| Occurrence {
                page: pages.cells[cell.row as usize].hash,
                hash: FxBuildHasher.hash_one((place, cell.hash)),
                bytes: (TUPLE_HEADER + cell.bytes).next_multiple_of(8),
            };
            cells.filter(|(_, cell)| passes(cell.row as usize)).map(entry).collect_vec()
        } else {
            let mut tuples = vec![Tuple::default(); covered];
            for (column, cells) in definition.columns.iter().zip(&columns) {
                let alignment = alignment(column);
                for (tuple, cell) in tuples.iter_mut().zip(&cells.cells) {
                    tuple.push(cell.hash, cell.bytes, alignment);
                }
            }
            let occurrence = |row: usize| Occurrence {
                page: pages.cells[row].hash,
                hash: tuples[row].hash,
                bytes: tuples[row].bytes(),
            };
            (0..covered).filter(|&row| passes(row)).map(occurrence).collect_vec()
        };
        let read = (covered as f64 / rows.max(1.0)).clamp(1e-12, 1.0);
        let counts_copies = definition.options.deduplicates || matches!(definition.method, Method::Hash | Method::Gin);
        let sample = occurrences.iter().copied();
        Ok(Profile {
            keys: if counts_copies { keys::groups(sample, read) } else { keys::ungrouped(sample, read) },
            share: (0..covered).filter(|&row| passes(row)).count() as f64 / covered.max(1) as f64,
            rows,
            largest_tuple: occurrences.iter().map(|it| it.bytes).max().unwrap_or(0),
            order: self.order(definition, source),
        })
    }

    /// Measures how ordered the keys are by how often one is above the one before it. A type that cannot be compared
    /// counts as random.
    fn order(&mut self, definition: &Definition, source: SampleSource) -> f64 {
        if definition.method != Method::Gist || is_presorted(definition) {
            return 0.0;
        }
        let key = values_sql(&definition.columns[0], definition.index.predicate_sql().as_deref());
        let steps = format!(
            "SELECT ({key} > lag({key}) OVER ())::int - ({key} < lag({key}) OVER ())::int FROM {}",
            source.sampled()
        );
        self.check(source, format!("SELECT abs(avg(step))::float8 FROM ({steps}) steps (step)")).unwrap_or(0.0)
    }

    /// Returns the one number that `sql` gives, and caches it.
    pub(super) fn check(&mut self, source: SampleSource, sql: String) -> PgResult<f64> {
        let run = |sql: &String| source.query(sql, None, |rows| rows.iter().next().map_or(0.0, |row| row.get(0)));
        self.checks.entry(sql).or_insert_with_key(run).clone()
    }
}

pub(super) const TUPLE_HEADER: u32 = 8;

fn is_presorted(definition: &Definition) -> bool {
    definition.method == Method::Gist
        && definition.keys().all(|(_, class)| class.function(pg_sys::GIST_SORTSUPPORT_PROC).is_some())
}

/// An expression that can raise is evaluated only where the index would evaluate it.
pub(super) fn values_sql(column: &Column, predicate: Option<&str>) -> String {
    let sql = &column.operand.sql;
    match predicate {
        Some(predicate) if column.operand.may_raise => format!("CASE WHEN {predicate} THEN {sql} END"),
        _ => sql.to_string(),
    }
}

/// Returns `None` for a value of varying size, which is aligned only when it is long.
fn alignment(column: &Column) -> Option<u32> {
    let layout = Layout::of(column.type_oid);
    match Encoding::of(column) {
        Encoding::Fixed(_) => Some(4),
        _ => (layout.length > 0).then(|| layout.alignment_bytes()),
    }
}

/// Accumulates the hash and size of an index tuple as its values are added.
#[derive(Clone, Copy, Default)]
struct Tuple {
    hash: u64,
    data_bytes: u32,
    has_null: bool,
}

impl Tuple {
    fn push(&mut self, hash: u32, bytes: u32, alignment: Option<u32>) {
        let alignment = if bytes == 0 { 1 } else { alignment.unwrap_or(if bytes > 127 { 4 } else { 1 }) };
        self.hash = (self.hash.rotate_left(26) ^ (u64::from(bytes) << 32 | u64::from(hash)))
            .wrapping_mul(0xf135_7aea_2e62_a9c5);
        self.data_bytes = ((self.data_bytes + alignment - 1) & !(alignment - 1)) + bytes;
        self.has_null |= bytes == 0;
    }

    fn bytes(self) -> u32 {
        (TUPLE_HEADER * (1 + u32::from(self.has_null)) + self.data_bytes).next_multiple_of(8)
    }
}

/// Estimates a profile from average widths alone, with every row indexed and every key distinct. The estimate errs on
/// the large side.
fn unsampled(definition: &Definition, member: &Member) -> Profile {
    let width = |column: &Column| {
        let variable = column.expression.cast::<pg_sys::Var>();
        let measured =
            variable.map(|it| catalog::average_width(definition.table, it.varattno)).filter(|&width| width > 0);
        let plain = || {
            measured.unwrap_or_else(|| catalog::usual_size(column.type_oid, column.expression.type_modifier())) as u32
        };
        (if let Encoding::Fixed(bytes) = Encoding::of(column) { bytes } else { plain() }, alignment(column))
    };
    let mut tuple = Tuple::default();
    for (bytes, alignment) in definition.columns.iter().map(width) {
        tuple.push(0, bytes, alignment);
    }
    let bytes = tuple.bytes();
    Profile {
        keys: vec![Group { keys: member.rows, copies: 1.0, bytes: bytes.into() }],
        share: 1.0,
        rows: member.rows,
        largest_tuple: bytes,
        order: 0.0,
    }
}

/// Sizes the index on `member`, which is taken to be like `sampled` in all but size.
fn extent(definition: &Definition, member: &Member, sampled: &Member, profile: &Profile) -> Extent {
    let scale = if member.oid == sampled.oid { 1.0 } else { f64::from(member.pages) / f64::from(sampled.pages.max(1)) };
    let build = Build {
        method: definition.method,
        table_pages: member.pages.into(),
        deduplicates: definition.options.deduplicates,
        presorted: is_presorted(definition),
        order: profile.order,
        fill_percent: definition.options.fill_percent,
        range_pages: definition.options.range_pages.unwrap_or(DEFAULT_RANGE_PAGES),
    };
    let keys = profile.keys.iter().map(|group| Group { keys: group.keys * scale, ..*group }).collect_vec();
    Extent { size: size::estimate(&build, &keys), share: profile.share }
}
