//! Finds where a table's rows lie, and what has happened to them since a model was trained.

use std::ops::Range;

use approx::TableModel;
use approx::model::{Leaf, SampleOrigin};
use pgrx::pg_sys::{self, Oid};
use traffic::Microseconds;

use crate::pg::foreign::Remote;
use crate::pg::heap::Heap;
use crate::pg::sandbox::{self, PgResult};
use crate::pg::types::Timestamp;
use crate::pg::{self, catalog, spi};

/// A model is not used once its table has grown by more than this share of its pages. Until then, the new pages are
/// sampled.
const MOST_GROWTH: f64 = 0.1;
/// The worker retrains a model sooner, at this growth, or when `CHANGE_TO_RETRAIN` of the rows have changed.
const GROWTH_TO_RETRAIN: f64 = 0.05;
const CHANGE_TO_RETRAIN: f64 = 0.002;
/// From this age one changed row is enough to retrain, so that no deleted value stays in a model for long.
const AGE_TO_RETRAIN: Microseconds = 3600 * 1_000_000;

/// The session's own counts are added, since they reach the shared statistics only later.
const LEAVES: &str = "
    SELECT c.oid, relfilenode, pg_relation_size(c.oid) / current_setting('block_size')::int8,
           pg_stat_get_tuples_inserted(c.oid) + pg_stat_get_xact_tuples_inserted(c.oid),
           pg_stat_get_tuples_updated(c.oid) + pg_stat_get_xact_tuples_updated(c.oid)
               + pg_stat_get_tuples_deleted(c.oid) + pg_stat_get_xact_tuples_deleted(c.oid),
           CASE WHEN current_setting('track_counts')::bool AND NOT pg_is_in_recovery()
               THEN greatest(pg_stat_get_db_stat_reset_time($2), pg_stat_get_bgwriter_stat_reset_time()) END
    FROM pg_class c WHERE c.oid = ANY ($1) ORDER BY 1";

pub struct TableLayout {
    pub oid: Oid,
    /// Only the leaves on this server are listed, sorted by OID.
    pub leaves: Vec<Leaf>,
    pub shards: Vec<Remote>,
    /// The row counters were last reset at this time, which a crash does too. The time is `None` if this server does
    /// not keep them.
    pub counters_since: Option<i64>,
}

/// Lists ranges of pages, each with its leaf.
pub type Pages = Vec<(Oid, Range<u32>)>;

pub struct TableChange {
    pub new_pages: Pages,
    /// The count includes the rows in the new pages.
    pub inserted: f64,
    pub updated_or_deleted: f64,
    growth: f64,
}

pub fn page_count(pages: &Pages) -> u64 {
    pages.iter().map(|(_, range)| range.len() as u64).sum()
}

impl TableLayout {
    /// Locks the table and, unless `is_only`, its descendants. Returns `None` if some of the rows are in neither a
    /// plain table nor a postgres_fdw table.
    pub fn open(oid: Oid, is_only: bool) -> PgResult<Option<Self>> {
        let (mut local, mut shards) = (Vec::new(), Vec::new());
        catalog::lock(oid);
        for member in if is_only { vec![oid] } else { catalog::with_descendants(oid) } {
            catalog::lock(member);
            let Some(row) = catalog::relation(member) else { return Ok(None) };
            match row.relkind as u8 {
                _ if catalog::is_temporary(member) => return Ok(None),
                pg_sys::RELKIND_PARTITIONED_TABLE => {}
                _ if row.relam == pg_sys::HEAP_TABLE_AM_OID && row.relispopulated => local.push(member),
                pg_sys::RELKIND_FOREIGN_TABLE if let Some(shard) = Remote::of(member) => shards.push(shard),
                _ => return Ok(None),
            }
        }
        let mut counters_since = None;
        let leaf = |row: spi::Row| {
            counters_since = row.optional(5).map(|Timestamp(time)| time);
            let [table, file] = [0, 1].map(|column| row.get::<Oid>(column).to_u32());
            Leaf { table, file, pages: row.get::<i64>(2) as u32, inserted: row.get(3), updated_or_deleted: row.get(4) }
        };
        let leaves = sandbox::neutral(pg::current_role(), || {
            sandbox::set(c"stats_fetch_consistency", Some(c"none"));
            Ok(spi::map(LEAVES, &[&local, &pg::current_database()], leaf))
        })?;
        Ok(Some(Self { oid, leaves, shards, counters_since }))
    }

    pub fn pages(&self) -> Pages {
        self.leaves.iter().map(|leaf| (leaf.table.into(), 0..leaf.pages)).collect()
    }

    /// Returns `None` if the change cannot be determined, or the table has grown too much. The caller must be inside a
    /// sandbox.
    pub fn change_since(&self, model: &TableModel) -> Option<TableChange> {
        let SampleOrigin { columns, leaves, counters_since, .. } = &model.origin;
        let is_as_it_was = |&(column, type_oid, modifier): &(i16, u32, i32)| {
            catalog::column_type(self.oid, column) == Some((type_oid.into(), modifier))
        };
        let is_there = |then: &Leaf| find(&self.leaves, then.table).is_some_and(|now| now.file == then.file);
        if self.counters_since != Some(*counters_since)
            || !columns.iter().all(is_as_it_was)
            || !leaves.iter().all(is_there)
        {
            return None;
        }
        let (mut new_pages, mut inserted, mut updated_or_deleted) = (Pages::new(), 0, 0);
        for now in &self.leaves {
            let then = find(leaves, now.table).unwrap_or_default();
            if now.pages > then.pages {
                new_pages.push((now.table.into(), then.pages..now.pages));
            }
            // All of a new leaf is sampled, whatever has happened to it.
            if then.table == now.table {
                inserted += (now.inserted - then.inserted).abs();
                updated_or_deleted += (now.updated_or_deleted - then.updated_or_deleted).abs();
            }
        }
        let growth = page_count(&new_pages) as f64 / leaves.iter().map(|leaf| f64::from(leaf.pages)).sum::<f64>();
        if growth <= MOST_GROWTH {
            let updated_or_deleted = (updated_or_deleted as f64).max(self.share_gone(&model.origin) * model.table_rows);
            Some(TableChange { new_pages, inserted: inserted as f64, updated_or_deleted, growth })
        } else {
            None
        }
    }

    fn share_gone(&self, origin: &SampleOrigin) -> f64 {
        let gone = |probes: &[(u32, u32, u16)]| {
            let leaf = find(&self.leaves, probes[0].0).unwrap_or_default();
            Heap::read(self.oid, leaf.table.into(), &[], |heap| {
                probes.iter().filter(|it| it.1 >= leaf.pages || !heap.has((it.1, it.2))).count()
            })
        };
        origin.probes.chunk_by(|a, b| a.0 == b.0).map(gone).sum::<usize>() as f64 / origin.probes.len().max(1) as f64
    }
}

impl TableChange {
    pub fn calls_for_training(&self, model: &TableModel, age: Microseconds) -> bool {
        // New pages are taken to be a little fuller than the old.
        let in_old_pages = (self.inserted - 1.2 * self.growth * model.table_rows).max(0.0);
        self.growth > GROWTH_TO_RETRAIN
            || self.updated_or_deleted > 0.0 && age > AGE_TO_RETRAIN
            || self.updated_or_deleted + in_old_pages > CHANGE_TO_RETRAIN * model.table_rows
    }
}

fn find(leaves: &[Leaf], table: u32) -> Option<Leaf> {
    leaves.binary_search_by_key(&table, |leaf| leaf.table).ok().map(|at| leaves[at])
}
