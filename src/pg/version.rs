//! Hides whatever differs among PostgreSQL 15 to 18.

use std::ffi::{CStr, c_int, c_void};
use std::num::NonZeroU64;
use std::ptr::{null, null_mut};

use pgrx::pg_sys::{self, Oid};

use super::ffi::unguarded::Walker;
use super::hooks::{self, Hooks};
use super::node::{Items, Node, Ptr};

/// These numbers come from utils/timeout.h, which pgrx does not bind. Any number from the first free one on asks for a
/// free timer.
pub const STATEMENT_TIMEOUT: i32 = 3;
pub const USER_TIMEOUT: i32 = 20;

/// This timeout, new in 17, ends a background worker too.
pub const TRANSACTION_TIMEOUT: Option<&CStr> = cfg_select! {
    any(feature = "pg15", feature = "pg16") => None,
    _ => Some(c"transaction_timeout"),
};

/// Until 17, a btree scan starts over for each value of a list, even where the list does not narrow it.
pub const RESCANS_FOR_EACH_VALUE: bool = cfg!(any(feature = "pg15", feature = "pg16"));

unsafe extern "C-unwind" {
    #[cfg_attr(not(feature = "pg15"), link_name = "expression_tree_walker_impl")]
    pub fn expression_tree_walker(node: *mut pg_sys::Node, walker: Walker, context: *mut c_void) -> bool;
    #[cfg_attr(not(feature = "pg15"), link_name = "query_tree_walker_impl")]
    pub fn query_tree_walker(query: *mut pg_sys::Query, walker: Walker, context: *mut c_void, flags: c_int) -> bool;
}

/// Serves as the executor's hook, whose last argument went in 18.
pub(super) unsafe extern "C-unwind" fn run_executor<H: Hooks>(
    query: *mut pg_sys::QueryDesc,
    direction: pg_sys::ScanDirection::Type,
    count: u64,
    #[cfg(not(feature = "pg18"))] once: bool,
) {
    unsafe extern "C-unwind" {
        fn standard_ExecutorRun(
            query: *mut pg_sys::QueryDesc,
            direction: pg_sys::ScanDirection::Type,
            count: u64,
            #[cfg(not(feature = "pg18"))] once: bool,
        );
    }
    let executor = hooks::previous(|it| it.executor).unwrap_or(standard_ExecutorRun);
    // SAFETY: the server passes valid arguments, which are handed on unchanged.
    unsafe {
        let run = || {
            cfg_select! {
                feature = "pg18" => executor(query, direction, count),
                _ => executor(query, direction, count, once),
            }
        };
        match Ptr::new(query) {
            Some(query) if direction != pg_sys::ScanDirection::NoMovementScanDirection => H::execute(query, run),
            _ => run(),
        }
    }
}

/// Returns the number that pg_stat_statements knows the statement by, if the server has computed one.
pub fn query_id(plan: Ptr<pg_sys::PlannedStmt>) -> Option<NonZeroU64> {
    NonZeroU64::new(cfg_select! {
        feature = "pg18" => plan.queryId.cast_unsigned(),
        _ => plan.queryId,
    })
}

pub fn require_table_rights(plan: Ptr<pg_sys::PlannedStmt>) {
    // SAFETY: the range table belongs to a finished plan.
    unsafe {
        cfg_select! {
            feature = "pg15" => pg_sys::ExecCheckRTPerms(plan.rtable, true),
            _ => pg_sys::ExecCheckPermissions(plan.rtable, plan.permInfos, true),
        }
    };
}

pub fn require_query_rights(query: Ptr<pg_sys::Query>) {
    // SAFETY: the range table belongs to an analysed query.
    unsafe {
        cfg_select! {
            feature = "pg15" => pg_sys::ExecCheckRTPerms(query.rtable, true),
            _ => pg_sys::ExecCheckPermissions(query.rtable, query.rteperminfos, true),
        }
    };
}

/// Returns the columns that the plan updates, or `None` unless the statement names the entry: a partition's entry asks
/// for no rights.
#[cfg_attr(feature = "pg15", expect(unused_variables))]
pub fn updated_columns(plan: Ptr<pg_sys::PlannedStmt>, entry: Ptr<pg_sys::RangeTblEntry>) -> Option<Vec<i16>> {
    let rights = cfg_select! {
        feature = "pg15" => { Some(entry).filter(|it| it.requiredPerms != 0)? }
        _ => {{
            let rights = plan.at(|it| it.permInfos)?.numbered(entry.perminfoindex as usize)?;
            // SAFETY: the list holds nothing but `RTEPermissionInfo` nodes.
            unsafe { Ptr::new(rights.raw().cast::<pg_sys::RTEPermissionInfo>()) }?
        }}
    };
    Some(rights.at(|it| it.updatedCols).into_iter().flat_map(Ptr::column_numbers).collect())
}

pub fn may_execute(function: Oid, role: Oid) -> bool {
    // SAFETY: the look-up takes only plain values.
    pg_sys::AclResult::ACLCHECK_OK
        == unsafe {
            cfg_select! {
                feature = "pg15" => pg_sys::pg_proc_aclcheck(function, role, pg_sys::ACL_EXECUTE),
                _ => pg_sys::object_aclcheck(pg_sys::ProcedureRelationId, function, role, pg_sys::ACL_EXECUTE.into()),
            }
        }
}

pub fn owns(relation: Oid, role: Oid) -> bool {
    // SAFETY: the look-up takes only plain values.
    unsafe {
        cfg_select! {
            feature = "pg15" => pg_sys::pg_class_ownercheck(relation, role),
            _ => pg_sys::object_ownercheck(pg_sys::RelationRelationId, relation, role),
        }
    }
}

/// # Safety
/// `info` belongs to the running call.
pub unsafe fn start_returning_a_set(info: pg_sys::FunctionCallInfo) {
    // SAFETY: the caller vouches for `info`. 15.0 has only the first of these names.
    unsafe {
        cfg_select! {
            feature = "pg15" => pg_sys::SetSingleFuncCall(info, pg_sys::MAT_SRF_USE_EXPECTED_DESC),
            _ => pg_sys::InitMaterializedSRF(info, pg_sys::MAT_SRF_USE_EXPECTED_DESC),
        }
    }
}

/// The result is valid until a setting is added.
pub fn all_settings() -> Vec<Ptr<pg_sys::config_generic>> {
    // SAFETY: the array has as many entries as the server reports. From 16 the caller must free it.
    unsafe {
        let copy = |all: *mut *mut pg_sys::config_generic, count: c_int| {
            (0..count as usize).filter_map(|at| Ptr::new(*all.add(at))).collect()
        };
        cfg_select! {
            feature = "pg15" => { copy(pg_sys::get_guc_variables(), pg_sys::GetNumConfigOptions()) }
            _ => {
                let mut count = 0;
                let all = pg_sys::get_guc_variables(&mut count);
                let settings = copy(all, count);
                pg_sys::pfree(all.cast());
                settings
            }
        }
    }
}

/// 15 searches a sorted array. Later versions keep each entry's hash, and compare the names of those that have it.
pub fn after_renaming_a_setting() {
    // SAFETY: the array has as many settings as the server reports, each with a name. The order is that of
    // `guc_name_compare`.
    #[cfg(feature = "pg15")]
    unsafe {
        let name = |setting: *mut pg_sys::config_generic| {
            CStr::from_ptr((*setting).name).to_bytes().iter().map(|byte| byte.to_ascii_lowercase() as std::ffi::c_char)
        };
        let settings =
            std::slice::from_raw_parts_mut(pg_sys::get_guc_variables(), pg_sys::GetNumConfigOptions() as usize);
        settings.sort_by(|&a, &b| name(a).cmp(name(b)));
    }
}

/// Points to the number of scans that this backend has counted for a relation, and not yet reported.
pub fn pending_scans(counts: Ptr<pg_sys::PgStat_TableStatus>) -> *mut i64 {
    // SAFETY: the block only takes a field's address.
    unsafe {
        cfg_select! {
            feature = "pg15" => &raw mut (*counts.raw()).t_counts.t_numscans,
            _ => &raw mut (*counts.raw()).counts.numscans,
        }
    }
}

/// Returns the class's members, those of `table` among them. From 18 a partition's members are kept apart from the
/// rest.
#[cfg_attr(not(feature = "pg18"), expect(unused_variables))]
pub fn class_members(
    class: Ptr<pg_sys::EquivalenceClass>,
    table: u32,
) -> impl Iterator<Item = Ptr<pg_sys::EquivalenceMember>> {
    let of_partition = cfg_select! {
        // SAFETY: the array has a list for each number below its size.
        feature = "pg18" => ((table as c_int) < class.ec_childmembers_size).then(|| unsafe { Items::from_raw(*class.ec_childmembers.add(table as usize)) }),
        _ => None::<Items>,
    };
    class.list(|it| it.ec_members).chain(of_partition.into_iter().flatten()).filter_map(Node::cast)
}

pub fn is_descending(key: Ptr<pg_sys::PathKey>) -> bool {
    cfg_select! {
        feature = "pg18" => key.pk_cmptype == pg_sys::CompareType::COMPARE_GT,
        _ => key.pk_strategy == pg_sys::BTGreaterStrategyNumber as c_int,
    }
}

pub fn kind_of_comparison(rows: Ptr<pg_sys::RowCompareExpr>) -> u32 {
    cfg_select! {
        feature = "pg18" => rows.cmptype,
        _ => rows.rctype,
    }
}

/// From 18, GROUP BY's expressions are in an entry of their own, whose columns stand for them in the query.
#[cfg_attr(not(feature = "pg18"), expect(unused_variables))]
pub fn grouped_expressions(entry: Ptr<pg_sys::RangeTblEntry>) -> Items {
    cfg_select! {
        feature = "pg18" => entry.list(|it| it.groupexprs),
        _ => Items::of(None),
    }
}

/// Returns the expression with GROUP BY's expressions back in their places.
#[cfg_attr(not(feature = "pg18"), expect(unused_variables))]
pub fn ungrouped(query: Ptr<pg_sys::Query>, expression: Node) -> Node {
    cfg_select! {
        // SAFETY: the planner's state is optional here.
        feature = "pg18" => match unsafe { Ptr::new(pg_sys::flatten_group_exprs(null_mut(), query.raw(), expression.raw())) } {
            Some(flattened) if query.hasGroupRTE => flattened,
            _ => expression,
        },
        _ => expression,
    }
}

pub fn use_default_statistics_target(statistics: &mut pg_sys::VacAttrStats) {
    cfg_select! {
        any(feature = "pg15", feature = "pg16") => {
            let row = pg_sys::FormData_pg_attribute { attstattarget: -1, ..Default::default() };
            statistics.attr = Ptr::allocate(row).raw();
        }
        _ => { statistics.attstattarget = -1; }
    }
}

/// # Safety
/// The arguments meet the requirements of `ExplainOnePlan`.
pub unsafe fn explain_plan(
    plan: *mut pg_sys::PlannedStmt,
    state: *mut pg_sys::ExplainState,
    text: &CStr,
    values: pg_sys::ParamListInfo,
) {
    // SAFETY: the caller vouches for the arguments.
    unsafe {
        cfg_select! {
            any(feature = "pg15", feature = "pg16") => pg_sys::ExplainOnePlan(plan, null_mut(), state, text.as_ptr(), values, null_mut(), null(), null()),
            _ => pg_sys::ExplainOnePlan(plan, null_mut(), state, text.as_ptr(), values, null_mut(), null(), null(), null()),
        }
    }
}

/// # Safety
/// The executor has been started.
pub unsafe fn run_to_end(query: *mut pg_sys::QueryDesc) {
    let forward = pg_sys::ScanDirection::ForwardScanDirection;
    // SAFETY: the caller has started the executor.
    unsafe {
        cfg_select! {
            feature = "pg18" => pg_sys::ExecutorRun(query, forward, 0),
            _ => pg_sys::ExecutorRun(query, forward, 0, true),
        }
    }
}

/// # Safety
/// The portal has been started.
pub unsafe fn run_at_top_level(portal: pg_sys::Portal) {
    // SAFETY: the caller has started the portal.
    unsafe {
        let nowhere = pg_sys::None_Receiver;
        cfg_select! {
            feature = "pg18" => { pg_sys::PortalRun(portal, i64::MAX, true, nowhere, nowhere, null_mut()); }
            _ => { pg_sys::PortalRun(portal, i64::MAX, true, true, nowhere, nowhere, null_mut()); }
        }
    }
}

/// # Safety
/// `handler` does only what a signal handler may.
pub unsafe fn handle_signal(signal: c_int, handler: unsafe extern "C-unwind" fn(c_int)) {
    // SAFETY: the caller vouches for the handler.
    unsafe {
        cfg_select! {
            feature = "pg18" => { pg_sys::pqsignal_be(signal, Some(handler)); }
            _ => { pg_sys::pqsignal(signal, Some(handler)); }
        }
    }
}

pub fn holds_lock(tag: &pg_sys::LOCKTAG, mode: pg_sys::LOCKMODE) -> bool {
    // SAFETY: the call only consults the process's own table of locks.
    unsafe {
        cfg_select! {
            any(feature = "pg15", feature = "pg16") => pg_sys::LockHeldByMe(tag, mode),
            _ => pg_sys::LockHeldByMe(tag, mode, false),
        }
    }
}

/// Makes the scan cover range table entry 1. From 16 a scan also lists which of its entries are not joins.
pub fn over_first_entry(scan: pg_sys::ForeignScan) -> pg_sys::ForeignScan {
    // SAFETY: the call returns a new set.
    let fs_relids = unsafe { pg_sys::bms_make_singleton(1) };
    cfg_select! {
        feature = "pg15" => { pg_sys::ForeignScan { fs_relids, ..scan } }
        _ => { pg_sys::ForeignScan { fs_relids, fs_base_relids: fs_relids, ..scan } }
    }
}

/// `place` counts from zero.
pub fn attribute(descriptor: Ptr<pg_sys::TupleDescData>, place: usize) -> Ptr<pg_sys::FormData_pg_attribute> {
    let (count, descriptor) = (descriptor.natts as usize, descriptor.raw());
    assert!(place < count);
    // SAFETY: a descriptor has `natts` attributes. From 18 they follow as many compact ones.
    unsafe {
        let all: *mut pg_sys::FormData_pg_attribute = cfg_select! {
            feature = "pg18" => (*descriptor).compact_attrs.as_mut_ptr().add(count).cast(),
            _ => (*descriptor).attrs.as_mut_ptr(),
        };
        Ptr::new(all.add(place)).expect("it is not null")
    }
}

/// # Safety
/// The arguments meet the requirements of `heap_update`.
pub unsafe fn update_row(
    table: pg_sys::Relation,
    mut place: pg_sys::ItemPointerData,
    tuple: pg_sys::HeapTuple,
    waits: bool,
) -> bool {
    let (mut failure, mut lock) = Default::default();
    // SAFETY: the caller vouches for the arguments.
    pg_sys::TM_Result::TM_Ok
        == unsafe {
            let command = pg_sys::GetCurrentCommandId(true);
            cfg_select! {
                feature = "pg15" => { pg_sys::heap_update(table, &mut place, tuple, command, null_mut(), waits, &mut failure, &mut lock) }
                _ => { pg_sys::heap_update(table, &mut place, tuple, command, null_mut(), waits, &mut failure, &mut lock, &mut 0) }
            }
        }
}

/// A set operation reads one input that holds both sides until 17, and each side by itself from 18.
pub fn set_operation_inputs(path: Ptr<pg_sys::SetOpPath>) -> [Option<Ptr<pg_sys::Path>>; 2] {
    cfg_select! {
        feature = "pg18" => [path.at(|it| it.leftpath), path.at(|it| it.rightpath)],
        _ => [path.at(|it| it.subpath), None],
    }
}

/// Returns the planner's estimate of an array's number of elements.
pub fn array_length(array: Node) -> f64 {
    // SAFETY: the call only reads the node, and the planner's state is optional.
    unsafe {
        cfg_select! {
            any(feature = "pg15", feature = "pg16") => pg_sys::estimate_array_length(array.raw()).into(),
            _ => pg_sys::estimate_array_length(null_mut(), array.raw()),
        }
    }
}

/// Returns, for a semi-join or an anti-join, the side whose rows it keeps and whether it is an anti-join. Later
/// versions can keep the inner side's.
pub fn semi_join(kind: pg_sys::JoinType::Type) -> Option<(usize, bool)> {
    match kind {
        pg_sys::JoinType::JOIN_SEMI => Some((0, false)),
        pg_sys::JoinType::JOIN_ANTI => Some((0, true)),
        #[cfg(feature = "pg18")]
        pg_sys::JoinType::JOIN_RIGHT_SEMI => Some((1, false)),
        #[cfg(not(feature = "pg15"))]
        pg_sys::JoinType::JOIN_RIGHT_ANTI => Some((1, true)),
        _ => None,
    }
}
