//! Whatever differs between PostgreSQL 15 and later versions. Only 15 is filled in.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::LazyLock;

use pgrx::pg_sys::{self, Oid};

use super::ffi::unguarded::Walker;
use super::node::{Node, Ptr};

// From 16 these have the suffix `_impl`.
unsafe extern "C-unwind" {
    pub fn expression_tree_walker(node: *mut pg_sys::Node, walker: Walker, context: *mut c_void) -> bool;
    pub fn query_tree_walker(query: *mut pg_sys::Query, walker: Walker, context: *mut c_void, flags: c_int) -> bool;
}

/// From 16 the rights that a plan needs are in a list of their own.
pub fn require_table_rights(plan: Ptr<pg_sys::PlannedStmt>) {
    // SAFETY: a finished plan's range table.
    unsafe { pg_sys::ExecCheckRTPerms(plan.rtable, true) };
}

/// Generated columns included.
pub fn updated_columns(table: Ptr<pg_sys::RangeTblEntry>) -> Vec<i16> {
    let sets = [table.at(|it| it.updatedCols), table.at(|it| it.extraUpdatedCols)];
    sets.into_iter().flatten().flat_map(Ptr::column_numbers).collect()
}

pub fn may_execute(function: Oid, role: Oid) -> bool {
    // SAFETY: a catalog look-up.
    unsafe { pg_sys::pg_proc_aclcheck(function, role, pg_sys::ACL_EXECUTE) == pg_sys::AclResult::ACLCHECK_OK }
}

pub fn all_settings() -> impl Iterator<Item = Ptr<pg_sys::config_generic>> {
    // SAFETY: the array has that many entries; it moves when a setting is added, so each is fetched anew.
    (0..unsafe { pg_sys::GetNumConfigOptions() } as usize).filter_map(|number| {
        // SAFETY: as above.
        unsafe { Ptr::new(*pg_sys::get_guc_variables().add(number)) }
    })
}

/// From 18 the members for a partition are kept apart from the rest.
pub fn class_members(class: Ptr<pg_sys::EquivalenceClass>) -> impl Iterator<Item = Ptr<pg_sys::EquivalenceMember>> {
    class.list(|it| it.ec_members).filter_map(Node::cast)
}

pub fn is_descending(key: Ptr<pg_sys::PathKey>) -> bool {
    key.pk_strategy == pg_sys::BTGreaterStrategyNumber as c_int
}

/// Until 17 the statistics target is passed in a copy of the column's catalog row.
pub fn use_default_statistics_target(statistics: &mut pg_sys::VacAttrStats) {
    let row = pg_sys::FormData_pg_attribute { attstattarget: -1, ..Default::default() };
    statistics.attr = Ptr::allocate(row).raw();
}

pub fn explain(plan: Ptr<pg_sys::PlannedStmt>, text: &std::ffi::CStr, values: pg_sys::ParamListInfo) -> String {
    use std::ptr::{null, null_mut};
    // SAFETY: without ANALYZE the plan is only set up for display, which opens no index.
    unsafe {
        let state = pg_sys::NewExplainState();
        pg_sys::ExplainBeginOutput(state);
        pg_sys::ExplainOnePlan(plan.raw(), null_mut(), state, text.as_ptr(), values, null_mut(), null(), null());
        pg_sys::ExplainEndOutput(state);
        super::text::read((*(*state).str_).data).unwrap_or_default()
    }
}

pub fn attributes(descriptor: Ptr<pg_sys::TupleDescData>) -> impl Iterator<Item = Ptr<pg_sys::FormData_pg_attribute>> {
    // SAFETY: a descriptor has `natts` attributes.
    (0..descriptor.natts)
        .filter_map(move |place| unsafe { Ptr::new((*descriptor.raw()).attrs.as_mut_ptr().add(place as usize)) })
}

/// # Safety
/// As for `heap_update`.
pub unsafe fn update_without_waiting(
    table: pg_sys::Relation,
    mut place: pg_sys::ItemPointerData,
    tuple: pg_sys::HeapTuple,
    command: pg_sys::CommandId,
) -> bool {
    static HAS_ASSERTIONS: LazyLock<bool> = LazyLock::new(|| super::sandbox::setting(c"debug_assertions") == "on");
    let (mut failure, mut lock) = Default::default();
    // Such a server asserts that an update never gives up on a row, so there the row is locked first.
    if *HAS_ASSERTIONS {
        let (mut old, mut buffer) = (pg_sys::HeapTupleData { t_self: place, ..Default::default() }, 0);
        let (mode, policy) = (pg_sys::LockTupleMode::LockTupleExclusive, pg_sys::LockWaitPolicy::LockWaitSkip);
        // SAFETY: the caller's. The page comes back pinned whatever the result.
        unsafe {
            let result =
                pg_sys::heap_lock_tuple(table, &mut old, command, mode, policy, false, &mut buffer, &mut failure);
            pg_sys::ReleaseBuffer(buffer);
            if result != pg_sys::TM_Result::TM_Ok {
                return false;
            }
        }
    }
    // SAFETY: the caller's.
    unsafe {
        pg_sys::heap_update(table, &mut place, tuple, command, null_mut(), *HAS_ASSERTIONS, &mut failure, &mut lock)
            == pg_sys::TM_Result::TM_Ok
    }
}

/// Of utils/timeout.h, which pgrx does not bind.
pub const STATEMENT_TIMEOUT: i32 = 3;
pub const USER_TIMEOUT: i32 = 12;

/// Throws the rows away.
pub fn execute(plan: Ptr<pg_sys::PlannedStmt>, text: &std::ffi::CStr, values: pg_sys::ParamListInfo) {
    // SAFETY: the executor has been started.
    with_executor(plan, text, values, |query| unsafe {
        pg_sys::ExecutorRun(query.raw(), pg_sys::ScanDirection::ForwardScanDirection, 0, true)
    });
}

pub fn with_executor(
    plan: Ptr<pg_sys::PlannedStmt>,
    text: &std::ffi::CStr,
    values: pg_sys::ParamListInfo,
    run: impl FnOnce(Ptr<pg_sys::QueryDesc>),
) {
    // SAFETY: the steps of a portal, under the caller's snapshot. After an error the rollback frees all.
    unsafe {
        let (snapshot, receiver) = (pg_sys::GetActiveSnapshot(), pg_sys::None_Receiver);
        let query =
            pg_sys::CreateQueryDesc(plan.raw(), text.as_ptr(), snapshot, null_mut(), receiver, values, null_mut(), 0);
        pg_sys::ExecutorStart(query, 0);
        run(Ptr::new(query).expect("a descriptor"));
        pg_sys::ExecutorFinish(query);
        pg_sys::ExecutorEnd(query);
        pg_sys::FreeQueryDesc(query);
    }
}

/// Of one statement without parameters. Its tables stay locked.
pub fn analyze(sql: &str) -> Ptr<pg_sys::Query> {
    let sql = super::text::encode(sql);
    // SAFETY: the parser's steps. The tree does not point into the text.
    unsafe {
        let mut raw = super::node::Items::from_raw(pg_sys::pg_parse_query(sql.as_ptr())).of_type::<pg_sys::RawStmt>();
        let query = raw.next().and_then(|raw| {
            Ptr::new(pg_sys::parse_analyze_fixedparams(raw.raw(), sql.as_ptr(), std::ptr::null(), 0, null_mut()))
        });
        query.expect("a statement")
    }
}

pub fn require_query_rights(query: Ptr<pg_sys::Query>) {
    // SAFETY: an analysed query's range table.
    unsafe { pg_sys::ExecCheckRTPerms(query.rtable, true) };
}
