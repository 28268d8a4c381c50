//! Lists the indexes that exist already.

use advisor::search::Existing;
use advisor::{Index, NAME_PREFIX};
use itertools::Itertools;
use pgrx::pg_sys::Oid;
use rustc_hash::FxHashMap;

use super::planner::CandidateFilter;
use super::workload::Workload;
use crate::pg::sandbox::{self, PgResult};
use crate::pg::{self, spi};
use crate::whatif::{Definition, Hazard, Hypothetical, Purpose, WhatIfContext};

pub struct RealIndex {
    pub oid: Oid,
    pub name: String,
    pub table_name: String,
    /// Is `None` for a kind of index that stis cannot describe.
    pub index: Option<Index>,
    pub hazards: Vec<Hazard>,
    pub bytes: u64,
    pub valid: bool,
    pub advised: bool,
    /// Is true if the index is part of a partitioned index.
    pub attached: bool,
    /// Is true if the caller owns the index, and no constraint, replica identity, CLUSTER or running build relies on
    /// it.
    pub droppable: bool,
}

impl RealIndex {
    /// Returns why the index must go, if earlier advice named it and it can change a result.
    pub fn fault(&self) -> Option<&Hazard> {
        self.hazards.iter().find(|hazard| self.advised && hazard.changes_results())
    }
}

type Hidden = Vec<(Oid, RealIndex)>;

pub struct Inventory {
    pub by_table: FxHashMap<Oid, Vec<RealIndex>>,
}

/// This SQL condition tests an index whose rows are `i` in pg_index and `x` in pg_class.
pub const IS_RELIED_ON: &str = "
    (i.indisunique AND i.indisready OR i.indisexclusion OR i.indisreplident OR i.indisclustered OR x.relispartition
     OR EXISTS (SELECT FROM pg_depend d WHERE d.refclassid = 'pg_class'::regclass AND d.refobjid = i.indexrelid)
     OR EXISTS (SELECT FROM pg_depend d WHERE d.classid = 'pg_class'::regclass AND d.objid IN (x.oid, i.indrelid) AND d.deptype = 'e'))";

/// Sizes are those that the last build or vacuum saw, which takes no locks.
fn indexes_sql() -> String {
    format!("
    SELECT i.indexrelid, i.indrelid, t.relowner, i.indexrelid::regclass::text, i.indrelid::regclass::text,
           x.relpages::int8 * current_setting('block_size')::int8, i.indisvalid, starts_with(x.relname, $1), x.relispartition,
           pg_has_role(t.relowner, 'USAGE') AND NOT {IS_RELIED_ON}
               AND (i.indisvalid OR i.indrelid NOT IN (
                   SELECT relation FROM pg_locks WHERE mode = 'ShareUpdateExclusiveLock' AND relation IS NOT NULL))
    FROM pg_index i JOIN pg_class x ON x.oid = i.indexrelid JOIN pg_class t ON t.oid = i.indrelid
    WHERE x.relkind = 'i' AND t.relkind IN ('r', 'm') AND t.oid >= 16384 AND t.relpersistence <> 't'
    ORDER BY i.indexrelid")
}

/// Manual advice may name a risk, and adopts what the partitions have already.
impl CandidateFilter for Inventory {
    fn purpose(&self, definition: &Definition) -> Option<Purpose> {
        (!definition.hazards.iter().any(Hazard::changes_results)).then_some(Purpose::Advice)
    }

    fn fit(&self, index: &mut Hypothetical) -> Option<u64> {
        index.extents.retain(|&member, _| !self.has_attachable(member, &index.definition.index));
        Some(index.bytes())
    }
}

impl Inventory {
    /// Lists the indexes of a workload's tables, or with `everywhere` of all tables. Also returns the indexes that the
    /// workload hides, each with its table, and those that serve the workload.
    pub fn under(
        workload: &mut Workload,
        context: &mut WhatIfContext,
        everywhere: bool,
    ) -> PgResult<(Self, Hidden, Vec<Existing>)> {
        workload.charge_writes_to_relatives(context);
        let tables = workload.tables();
        let mut inventory = Self::take(context, &tables, everywhere)?;
        let hidden = inventory.set_aside(&workload.hidden);
        let existing = inventory.serving(context, &tables);
        Ok((inventory, hidden, existing))
    }

    fn take(context: &mut WhatIfContext, tables: &[Oid], everywhere: bool) -> PgResult<Self> {
        let families = tables.iter().filter_map(|&table| context.family(table).ok()).collect_vec();
        let members: rustc_hash::FxHashSet<Oid> = families.iter().flat_map(|it| &it.members).map(|it| it.oid).collect();
        let read = |row: spi::Row| {
            let real = RealIndex {
                oid: row.get(0),
                name: row.get(3),
                table_name: row.get(4),
                index: None,
                hazards: Vec::new(),
                bytes: row.get::<i64>(5) as u64,
                valid: row.get(6),
                advised: row.get(7),
                attached: row.get(8),
                droppable: row.get(9),
            };
            (row.get::<Oid>(1), row.get::<Oid>(2), real)
        };
        let rows = sandbox::neutral(pg::current_role(), || Ok(spi::map(&indexes_sql(), &[&NAME_PREFIX], read)))?;
        let mut by_table = FxHashMap::<Oid, Vec<RealIndex>>::default();
        for (table, owner, real) in rows.into_iter().filter(|row| everywhere || members.contains(&row.0)) {
            pg::check_for_interrupts();
            let resolved =
                sandbox::neutral(owner, || Definition::of_index(real.oid, table, &context.classes, &context.memory));
            let (index, hazards) = resolved.map_or((None, Vec::new()), |it| (Some(it.index), it.hazards));
            by_table.entry(table).or_default().push(RealIndex { index, hazards, ..real });
        }
        Ok(Self { by_table })
    }

    fn set_aside(&mut self, indexes: &[Oid]) -> Hidden {
        let taken = self.by_table.iter_mut().flat_map(|(&table, all)| {
            all.extract_if(.., |real| indexes.contains(&real.oid)).map(move |real| (table, real)).collect_vec()
        });
        taken.sorted_by_key(|(_, real)| real.oid.to_u32()).collect()
    }

    /// Returns, for each of `tables`, the valid indexes that all its members have.
    fn serving(&self, context: &mut WhatIfContext, tables: &[Oid]) -> Vec<Existing> {
        let mut existing = Vec::new();
        for (&table, family) in tables.iter().filter_map(|table| Some((table, context.family(*table).ok()?))) {
            let on = |member: Oid| {
                let renamed = move |real: &RealIndex| {
                    Some((Index { table: table.to_u32(), ..real.index.clone()? }, real.advised))
                };
                self.valid_on(member).filter_map(renamed).unique_by(|it| it.0.clone())
            };
            let all = family.members.iter().flat_map(|member| on(member.oid)).into_group_map();
            let shared = all.into_iter().filter(|(_, advised)| advised.len() == family.members.len()).sorted();
            existing.extend(shared.map(|(index, advised)| Existing { index, advised: advised.contains(&true) }));
        }
        existing
    }

    /// Returns true if a member has this very index, free to become part of its parent's.
    fn has_attachable(&self, member: Oid, index: &Index) -> bool {
        let is_same = |real: &RealIndex| real.index.as_ref().is_some_and(|it| it.same_but_for_table(index));
        self.valid_on(member).any(|real| !real.attached && real.droppable && is_same(real))
    }

    pub fn valid_on(&self, table: Oid) -> impl Iterator<Item = &RealIndex> {
        self.by_table.get(&table).into_iter().flatten().filter(|real| real.valid)
    }
}
