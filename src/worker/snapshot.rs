//! Reads a database's traffic, its tables and the worker's indexes, once for each cycle.

use std::collections::BTreeMap;
use std::hash::BuildHasher;

use itertools::Itertools;
use pgrx::pg_sys::Oid;
use rustc_hash::FxHashSet;
use traffic::Entry;
use tuning::StatementId;
use tuning::standbys::Standbys;
use tuning::tables::Counters;

use super::owned::{self, Owned};
use crate::advise::{self, budget};
use crate::pg::sandbox::PgResult;
use crate::pg::{self, catalog, spi};
use crate::{capture, settings};

pub struct DatabaseSnapshot {
    pub entries: BTreeMap<StatementId, Entry>,
    pub tables: Vec<(u32, Counters)>,
    /// These tables are excluded by `stis.exclude`, or are part of an extension.
    pub off_limits: FxHashSet<Oid>,
    pub own: Vec<Owned>,
    pub budget_bytes: u64,
    /// All indexes with stis's prefix count toward this.
    pub used_bytes: u64,
    /// This is set if there is a standby whose use of indexes is not seen.
    pub has_standby: bool,
    /// The signature changes with the schema and the settings.
    pub signature: u64,
}

const TABLES: &str = "
    SELECT t.oid, n.nspname::text, t.relname::text, t.relpages, pg_stat_get_numscans(t.oid), coalesce(i.scans, 0),
           d.objid IS NOT NULL, hashtext(concat_ws(' ', t.oid, t.relname, t.relnatts, t.relispartition, i.valid))
    FROM pg_class t JOIN pg_namespace n ON n.oid = t.relnamespace
    LEFT JOIN (SELECT indrelid, sum(pg_stat_get_numscans(indexrelid))::int8 AS scans, sum(indexrelid::int8) FILTER (WHERE indisvalid) AS valid
               FROM pg_index GROUP BY 1) i ON i.indrelid = t.oid
    LEFT JOIN pg_depend d ON (d.classid, d.objid, d.deptype) = (t.tableoid, t.oid, 'e')
    WHERE t.relkind IN ('r', 'm', 'p') AND t.oid >= 16384 AND t.relpersistence <> 't' ORDER BY t.oid";

impl DatabaseSnapshot {
    /// The caller must be in a transaction.
    pub fn take(standbys: &Standbys, has_standby: bool) -> PgResult<Self> {
        let exclusion = settings::exclusion();
        let mut off_limits = FxHashSet::default();
        let mut schema = Vec::new();
        let tables = spi::map(TABLES, &[], |row| {
            let table: Oid = row.get(0);
            if row.get(6) || exclusion.covers(&row.get::<String>(1), &row.get::<String>(2)) {
                off_limits.extend(catalog::with_descendants(table));
            }
            schema.push(row.get::<i32>(7));
            let elsewhere = standbys.scans_of(table.to_u32());
            let [sequential_scans, index_scans] = [0, 1].map(|kind| row.get::<i64>(4 + kind) as u64 + elsewhere[kind]);
            (table.to_u32(), Counters { pages: row.get::<i32>(3) as u32, sequential_scans, index_scans })
        });
        // A new extension may allow a new kind of index, and a column's first statistics change its plans.
        let catalog_rows = spi::single::<i64>(
            "SELECT (SELECT count(*) FROM pg_opclass) + count(*) FROM pg_statistic WHERE starelid >= 16384",
            &[],
        );
        let entries = capture::store().map(capture::visible_entries).unwrap_or_default();
        let mut own = owned::all();
        own.iter_mut().for_each(|index| index.scans += standbys.scans_of(index.oid.to_u32())[0]);
        // Such a standby may put off the drop of an invalid index for good, so that index's space is not free.
        let stuck: u64 = own.iter().filter(|it| has_standby && !it.is_valid).map(|it| it.bytes).sum();
        Ok(Self {
            entries: entries.into_iter().map(|entry| (tuning::statement_id(entry.identity), entry)).collect(),
            tables,
            off_limits,
            budget_bytes: budget::whole()?,
            used_bytes: budget::used()? + stuck,
            own,
            has_standby,
            signature: rustc_hash::FxBuildHasher.hash_one((
                schema,
                catalog_rows,
                has_standby,
                settings::worker_signature(),
            )),
        })
    }

    /// Returns the real indexes in the plans of a statement's recent calls.
    pub fn indexes_in_plans(&self, id: StatementId) -> Vec<Oid> {
        pg::check_for_interrupts();
        let variants = self.entries.get(&id).map(|entry| advise::captured_source(entry.clone()).variants);
        let plans =
            variants.iter().flatten().map(|(it, _)| it.plan(Default::default(), |planned| Ok(planned.indexes())));
        plans.flatten().flatten().unique().collect()
    }
}
