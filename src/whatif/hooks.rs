//! Shows hypothetical indexes to the planner, and only in the one call that asked for them.
//!
//! Planning can run a user's function, which plans and executes statements of its own. The call that asked is known
//! by its parameter list, which no other has.

use std::cell::{Cell, RefCell};
use std::ffi::c_char;
use std::ptr::{null, null_mut};
use std::sync::OnceLock;

use advisor::NAME_PREFIX;
use pgrx::pg_sys::{self, Oid};
use pgrx::pgrx_extern_c_guard;

use super::statement::Scenario;
use crate::pg::node::{Ptr, make_list};
use crate::pg::{self, catalog, probes};

const WORK_PER_TABLE: u64 = 20;
const WORK_PER_INDEX: u64 = 5;

pub type PlannedTable = (Ptr<pg_sys::PlannerInfo>, Ptr<pg_sys::RelOptInfo>);

pub struct Planning<'a> {
    values: pg_sys::ParamListInfo,
    scenario: Scenario<'a>,
    /// Each with its number in its query.
    tables: RefCell<Vec<(PlannedTable, usize)>>,
    /// Grows with the indexes and the pairs of paths that the planner considers.
    pub work: Cell<u64>,
}

struct PreviousHooks {
    relation: pg_sys::get_relation_info_hook_type,
    statistics: pg_sys::get_index_stats_hook_type,
    name: pg_sys::explain_get_index_name_hook_type,
    upper_paths: pg_sys::create_upper_paths_hook_type,
    join_paths: pg_sys::set_join_pathlist_hook_type,
    planner: pg_sys::planner_hook_type,
}

static PREVIOUS: OnceLock<PreviousHooks> = OnceLock::new();

thread_local! {
    static ACTIVE: Cell<*const Planning<'static>> = const { Cell::new(null()) };
}

pub fn install() {
    // SAFETY: the library is being loaded, on the server's only thread.
    PREVIOUS.get_or_init(|| unsafe {
        PreviousHooks {
            relation: (&raw mut pg_sys::get_relation_info_hook).replace(Some(relation_info)),
            statistics: (&raw mut pg_sys::get_index_stats_hook).replace(Some(index_statistics)),
            name: (&raw mut pg_sys::explain_get_index_name_hook).replace(Some(index_name)),
            upper_paths: (&raw mut pg_sys::create_upper_paths_hook).replace(Some(upper_paths)),
            join_paths: (&raw mut pg_sys::set_join_pathlist_hook).replace(Some(join_paths)),
            planner: (&raw mut pg_sys::planner_hook).replace(Some(plan)),
        }
    });
}

impl<'a> Planning<'a> {
    pub fn new(values: pg_sys::ParamListInfo, scenario: Scenario<'a>) -> Self {
        Self { values, scenario, tables: RefCell::default(), work: Cell::new(0) }
    }

    /// In force during `work`, and not after it, however it ends.
    pub fn during<T>(&self, work: impl FnOnce() -> T) -> T {
        struct Restore(*const Planning<'static>);
        impl Drop for Restore {
            fn drop(&mut self) {
                ACTIVE.set(self.0);
            }
        }
        let _restore = Restore(ACTIVE.replace((&raw const *self).cast()));
        work()
    }

    /// From 16 the planner frees a table whose join it has removed.
    fn remaining_tables(&self) -> Vec<PlannedTable> {
        // SAFETY: the array only grows, and has had a place for each.
        let remains = |&((root, info), number): &(PlannedTable, usize)| unsafe { *root.simple_rel_array.add(number) } == info.raw();
        self.tables.take().into_iter().filter(remains).map(|(table, _)| table).collect()
    }

    fn add_indexes(&self, root: Ptr<pg_sys::PlannerInfo>, table: Oid, info: Ptr<pg_sys::RelOptInfo>) {
        self.tables.borrow_mut().push(((root, info), info.relid as usize));
        let real = info.list(|it| it.indexlist).of_type::<pg_sys::IndexOptInfo>();
        let kept = real.filter(|index| !self.scenario.hidden.contains(&index.indexoid));
        // The newest comes first in the planner's own list, and wins a tie.
        let added = self.scenario.indexes.iter().rev().filter_map(|index| index.for_planner(table, info));
        // SAFETY: changing this list is what the hook is for.
        unsafe { (*info.raw()).indexlist = make_list(added.chain(kept)) };
        self.work.update(|work| work + WORK_PER_TABLE + WORK_PER_INDEX * info.list(|it| it.indexlist).count() as u64);
    }
}

fn active<'a>() -> Option<&'a Planning<'a>> {
    // SAFETY: `during` resets the pointer before what it points to goes.
    unsafe { ACTIVE.get().cast::<Planning>().as_ref() }
}

fn asking<'a>(root: *mut pg_sys::PlannerInfo) -> Option<(&'a Planning<'a>, Ptr<pg_sys::PlannerInfo>)> {
    // SAFETY: the hooks are given null or the planner's state.
    let (planning, root) = (active()?, unsafe { Ptr::new(root) }?);
    (root.at(|it| it.glob)?.boundParams == planning.values).then_some((planning, root))
}

pub fn is_own_planning(values: pg_sys::ParamListInfo) -> bool {
    active().is_some_and(|planning| planning.values == values)
}

unsafe extern "C-unwind" fn plan(
    query: *mut pg_sys::Query,
    text: *const c_char,
    options: std::ffi::c_int,
    values: pg_sys::ParamListInfo,
) -> *mut pg_sys::PlannedStmt {
    let planner = PREVIOUS.get().and_then(|hooks| hooks.planner).unwrap_or(pg::ffi::unguarded::standard_planner);
    probes::start();
    // SAFETY: the server's own arguments.
    let plan = unsafe { planner(query, text, options, values) };
    probes::take_back();
    plan
}

unsafe extern "C-unwind" fn relation_info(
    root: *mut pg_sys::PlannerInfo,
    table: Oid,
    is_parent: bool,
    info: *mut pg_sys::RelOptInfo,
) {
    // SAFETY: the server's own arguments.
    unsafe {
        if let Some(previous) = PREVIOUS.get().and_then(|hooks| hooks.relation) {
            previous(root, table, is_parent, info);
        }
        let Some(info) = Ptr::new(info).filter(|_| !is_parent) else { return };
        if let Some((planning, root)) = asking(root) {
            pgrx_extern_c_guard(|| planning.add_indexes(root, table, info));
            probes::watch(info, "");
        } else {
            probes::watch(info, NAME_PREFIX);
        }
    }
}

unsafe extern "C-unwind" fn index_statistics(
    root: *mut pg_sys::PlannerInfo,
    oid: Oid,
    column: pg_sys::AttrNumber,
    data: *mut pg_sys::VariableStatData,
) -> bool {
    unsafe extern "C-unwind" fn keep(_: pg_sys::HeapTuple) {}
    // SAFETY: the server's own arguments. The statistics outlive the planning, so there is nothing to free.
    unsafe {
        let Some(index) = asking(root).and_then(|(planning, _)| planning.scenario.find(oid)) else {
            return PREVIOUS
                .get()
                .and_then(|hooks| hooks.statistics)
                .is_some_and(|previous| previous(root, oid, column, data));
        };
        (*data).statsTuple = index.statistics(column).map_or(null_mut(), Ptr::raw);
        (*data).freefunc = Some(keep);
        // Without this right, the planner shows the sampled values to leakproof operators only.
        (*data).acl_ok =
            pgrx_extern_c_guard(|| catalog::may_read_every_row(index.definition.table, pg::current_role()));
        true
    }
}

unsafe extern "C-unwind" fn index_name(oid: Oid) -> *const c_char {
    let own = active().and_then(|planning| planning.scenario.find(oid)).map(|index| index.name.as_ptr());
    // SAFETY: the server's own argument.
    own.or_else(|| PREVIOUS.get()?.name.map(|previous| unsafe { previous(oid) })).unwrap_or(null())
}

/// The last paths of the outermost query come after every subquery's, and before the planner renumbers its tables.
unsafe extern "C-unwind" fn upper_paths(
    root: *mut pg_sys::PlannerInfo,
    stage: pg_sys::UpperRelationKind::Type,
    input: *mut pg_sys::RelOptInfo,
    output: *mut pg_sys::RelOptInfo,
    extra: *mut std::ffi::c_void,
) {
    // SAFETY: the server's own arguments.
    unsafe {
        if let Some(previous) = PREVIOUS.get().and_then(|hooks| hooks.upper_paths) {
            previous(root, stage, input, output, extra);
        }
        if let Some((planning, root)) = asking(root)
            && let Some(inspect) = planning.scenario.inspect
            && stage == pg_sys::UpperRelationKind::UPPERREL_FINAL
            && root.parent_root.is_null()
        {
            pgrx_extern_c_guard(|| inspect(&planning.remaining_tables()));
        }
    }
}

unsafe extern "C-unwind" fn join_paths(
    root: *mut pg_sys::PlannerInfo,
    join: *mut pg_sys::RelOptInfo,
    outer: *mut pg_sys::RelOptInfo,
    inner: *mut pg_sys::RelOptInfo,
    kind: pg_sys::JoinType::Type,
    extra: *mut pg_sys::JoinPathExtraData,
) {
    // SAFETY: the server's own arguments.
    unsafe {
        if let Some(previous) = PREVIOUS.get().and_then(|hooks| hooks.join_paths) {
            previous(root, join, outer, inner, kind, extra);
        }
        if let Some((planning, _)) = asking(root) {
            let paths = |side: *mut pg_sys::RelOptInfo| (*side).pathlist.as_ref().map_or(0, |list| list.length as u64);
            planning.work.update(|work| work + 1 + (paths(outer) + paths(inner)) / 3);
        }
    }
}
