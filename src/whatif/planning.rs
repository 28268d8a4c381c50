//! Shows hypothetical indexes to the planner, and only in the one call that asked for them.
//!
//! Planning can run a user's function, which plans and executes statements of its own. The call that asked is known
//! by its parameter list, which no other has.

use std::cell::{Cell, RefCell};
use std::ffi::CStr;
use std::ptr::null;

use pgrx::pg_sys::{self, Oid};
use prediction::plan::PlanTree;

use super::operators;
use super::statement::Scenario;
use crate::pg::hooks::IndexStatistics;
use crate::pg::node::Ptr;
use crate::pg::{self, catalog, probes};

const WORK_PER_TABLE: u64 = 20;
const WORK_PER_INDEX: u64 = 5;

pub type PlannedTable = (Ptr<pg_sys::PlannerInfo>, Ptr<pg_sys::RelOptInfo>);

pub struct Planning<'a> {
    values: pg_sys::ParamListInfo,
    scenario: Scenario<'a>,
    is_cursor: bool,
    pub trees: RefCell<Vec<PlanTree>>,
    /// Each table comes with its range table index in its query.
    tables: RefCell<Vec<(PlannedTable, u32)>>,
    /// The count grows with the indexes and the pairs of paths that the planner considers.
    pub work: Cell<u64>,
}

thread_local! {
    static ACTIVE: Cell<*const Planning<'static>> = const { Cell::new(null()) };
}

impl<'a> Planning<'a> {
    pub fn new(values: pg_sys::ParamListInfo, scenario: Scenario<'a>, is_cursor: bool) -> Self {
        Self { values, scenario, is_cursor, trees: RefCell::default(), tables: RefCell::default(), work: Cell::new(0) }
    }

    /// Makes this the active planning during `work`, and not after it, however `work` ends.
    pub fn during<T>(&self, work: impl FnOnce() -> T) -> T {
        pg::with_value(&ACTIVE, (&raw const *self).cast(), work)
    }

    /// Only the hooks use this, and they must not keep the reference past their call.
    pub fn active() -> Option<&'a Self> {
        // SAFETY: `during` resets the pointer before the planning that it points to is dropped.
        unsafe { ACTIVE.get().cast::<Self>().as_ref() }
    }

    pub fn asked_with(values: pg_sys::ParamListInfo) -> Option<&'a Self> {
        Self::active().filter(|planning| planning.values == values)
    }

    pub fn behind(root: Ptr<pg_sys::PlannerInfo>) -> Option<&'a Self> {
        Self::active().filter(|planning| root.at(|it| it.glob).is_some_and(|it| it.boundParams == planning.values))
    }

    pub fn add_indexes(&self, root: Ptr<pg_sys::PlannerInfo>, table: Oid, info: Ptr<pg_sys::RelOptInfo>) {
        self.tables.borrow_mut().push(((root, info), info.relid));
        let real = info.list(|it| it.indexlist).of_type::<pg_sys::IndexOptInfo>();
        let kept = real.filter(|index| !self.scenario.hidden.contains(&index.indexoid));
        // The newest index comes first in the planner's own list, and wins a tie.
        let added = self.scenario.indexes.iter().rev().filter_map(|index| index.for_planner(table, info));
        info.set_indexes(added.chain(kept));
        self.work.update(|work| work + WORK_PER_TABLE + WORK_PER_INDEX * info.list(|it| it.indexlist).count() as u64);
    }

    pub fn index_statistics(&self, index: Oid, column: i16) -> Option<IndexStatistics> {
        let index = self.scenario.find(index)?;
        let may_read = catalog::may_read_every_row(index.definition.table, pg::current_role());
        Some(IndexStatistics { row: index.statistics(column), may_read })
    }

    pub fn index_name(&self, index: Oid) -> Option<&'a CStr> {
        Some(&self.scenario.find(index)?.name)
    }

    pub fn count_join(&self, sides: [Ptr<pg_sys::RelOptInfo>; 2]) {
        let paths: i32 = sides.iter().filter_map(|side| side.at(|it| it.pathlist)).map(|list| list.length).sum();
        self.work.update(|work| work + 1 + paths as u64 / 3);
    }

    /// Runs once the outermost query has its final paths.
    pub fn finish(&self, root: Ptr<pg_sys::PlannerInfo>) {
        self.inspect();
        if let Some(counter) = self.scenario.description {
            let tree = probes::keeping_track(|| operators::describe(root, self.is_cursor, counter));
            self.trees.borrow_mut().extend(tree);
        }
    }

    /// Shows the tables to the scenario's inspector. From PostgreSQL 16, the planner has freed those whose join it
    /// removed, so they are left out.
    fn inspect(&self) {
        let Some(inspect) = self.scenario.inspect else { return };
        let remains =
            |&((root, info), number): &(PlannedTable, u32)| root.relation(number).map(Ptr::raw) == Some(info.raw());
        inspect(&self.tables.take().into_iter().filter(remains).map(|(table, _)| table).collect::<Vec<_>>());
    }
}
