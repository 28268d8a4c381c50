//! Installs the server's hooks, calls those of other extensions, and turns raw arguments into safe ones.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::OnceLock;

use pgrx::pg_sys::{self, ObjectAccessType, Oid, PlannedStmt, PlannerInfo, RelOptInfo, SubTransactionId, XactEvent};
use pgrx::pgrx_extern_c_guard as guard;

use super::ffi::unguarded;
use super::node::{Node, Ptr};
use super::statistics::StatisticsRow;
use super::text::QueryText;
use super::{memory, version};

/// The first four methods are in the path of every statement, and run without pgrx's guard, which would cost time. An
/// error jumps over them, so they hold nothing with a destructor, and guard whatever may panic.
pub trait Hooks {
    fn plan(call: PlannerCall, plan: impl FnOnce() -> Ptr<PlannedStmt>) -> Ptr<PlannedStmt>;

    /// Runs when the planner has opened a table that holds rows itself.
    fn relation_info(root: Ptr<PlannerInfo>, table: Oid, info: Ptr<RelOptInfo>);

    /// `execute` and `utility` are called only where the library is preloaded.
    fn execute(query: Ptr<pg_sys::QueryDesc>, run: impl FnOnce());

    fn utility(call: UtilityCall, run: impl FnOnce());

    /// Returns `None` for an index that is not stis's.
    fn index_statistics(root: Ptr<PlannerInfo>, index: Oid, column: i16) -> Option<IndexStatistics>;

    /// The name need only last until the EXPLAIN that asks for it ends.
    fn index_name(index: Oid) -> Option<&'static CStr>;

    /// Runs at the outermost query's final paths, which come after every subquery's, and before the planner renumbers
    /// its tables.
    fn final_paths(root: Ptr<PlannerInfo>);

    fn join_paths(root: Ptr<PlannerInfo>, sides: [Ptr<RelOptInfo>; 2]);

    /// Runs only where the library is preloaded.
    fn catalog_change(change: CatalogChange);

    fn transaction(event: TransactionEvent);

    fn subtransaction_abort(id: SubTransactionId);
}

#[derive(Clone, Copy)]
pub struct PlannerCall {
    pub query: Ptr<pg_sys::Query>,
    pub text: QueryText,
    pub values: pg_sys::ParamListInfo,
}

#[derive(Clone, Copy)]
pub struct UtilityCall {
    pub plan: Ptr<PlannedStmt>,
    pub statement: Node,
    pub text: QueryText,
    pub completion: Option<Ptr<pg_sys::QueryCompletion>>,
}

pub struct IndexStatistics {
    /// The row must outlive the planning.
    pub row: Option<StatisticsRow>,
    /// Without this right, the planner shows the sampled values to leakproof operators only.
    pub may_read: bool,
}

pub enum CatalogChange {
    Created {
        catalog: Oid,
        object: Oid,
    },
    Dropped {
        catalog: Oid,
        object: Oid,
    },
    /// A setting of this database has changed for all its roles.
    DatabaseSetting(Oid),
}

#[derive(Clone, Copy, PartialEq)]
pub enum TransactionEvent {
    /// An error here aborts the transaction, as one in a deferred trigger does.
    PreCommit,
    Commit,
    Abort,
    Prepare,
}

#[derive(Default)]
pub(super) struct PreviousHooks {
    planner: pg_sys::planner_hook_type,
    relation: pg_sys::get_relation_info_hook_type,
    statistics: pg_sys::get_index_stats_hook_type,
    name: pg_sys::explain_get_index_name_hook_type,
    upper_paths: pg_sys::create_upper_paths_hook_type,
    join_paths: pg_sys::set_join_pathlist_hook_type,
    analysis: pg_sys::post_parse_analyze_hook_type,
    pub executor: pg_sys::ExecutorRun_hook_type,
    utility: pg_sys::ProcessUtility_hook_type,
    object_access: pg_sys::object_access_hook_type,
}

static PREVIOUS: OnceLock<PreviousHooks> = OnceLock::new();

pub fn install<H: Hooks>() {
    // SAFETY: the library is being loaded, on the process's only thread.
    PREVIOUS.get_or_init(|| unsafe {
        pg_sys::RegisterXactCallback(Some(transaction::<H>), null_mut());
        pg_sys::RegisterSubXactCallback(Some(subtransaction::<H>), null_mut());
        let mut previous = PreviousHooks {
            planner: (&raw mut pg_sys::planner_hook).replace(Some(plan::<H>)),
            relation: (&raw mut pg_sys::get_relation_info_hook).replace(Some(relation_info::<H>)),
            statistics: (&raw mut pg_sys::get_index_stats_hook).replace(Some(index_statistics::<H>)),
            name: (&raw mut pg_sys::explain_get_index_name_hook).replace(Some(index_name::<H>)),
            upper_paths: (&raw mut pg_sys::create_upper_paths_hook).replace(Some(upper_paths::<H>)),
            join_paths: (&raw mut pg_sys::set_join_pathlist_hook).replace(Some(join_paths::<H>)),
            ..PreviousHooks::default()
        };
        if super::is_preloading() {
            previous.analysis = (&raw mut pg_sys::post_parse_analyze_hook).replace(Some(after_analysis));
            previous.executor = (&raw mut pg_sys::ExecutorRun_hook).replace(Some(version::run_executor::<H>));
            previous.utility = (&raw mut pg_sys::ProcessUtility_hook).replace(Some(utility::<H>));
            previous.object_access = (&raw mut pg_sys::object_access_hook).replace(Some(object_access::<H>));
        }
        previous
    });
}

pub(super) fn previous<T>(hook: impl FnOnce(&PreviousHooks) -> Option<T>) -> Option<T> {
    PREVIOUS.get().and_then(hook)
}

unsafe extern "C-unwind" fn plan<H: Hooks>(
    query: *mut pg_sys::Query,
    text: *const c_char,
    options: c_int,
    values: pg_sys::ParamListInfo,
) -> *mut PlannedStmt {
    let planner = previous(|it| it.planner).unwrap_or(unguarded::standard_planner);
    // SAFETY: the server passes valid arguments. The planner takes a query and returns a plan, neither of them null.
    unsafe {
        let call = PlannerCall { query: Ptr::new(query).unwrap_unchecked(), text: QueryText::new(text), values };
        H::plan(call, || Ptr::new(planner(query, text, options, values)).unwrap_unchecked()).raw()
    }
}

unsafe extern "C-unwind" fn relation_info<H: Hooks>(
    root: *mut PlannerInfo,
    table: Oid,
    is_parent: bool,
    info: *mut RelOptInfo,
) {
    // SAFETY: the server passes valid arguments, which are handed on unchanged.
    unsafe {
        if let Some(previous) = previous(|it| it.relation) {
            previous(root, table, is_parent, info);
        }
        if !is_parent && let Some((root, info)) = Ptr::new(root).zip(Ptr::new(info)) {
            H::relation_info(root, table, info);
        }
    }
}

unsafe extern "C-unwind" fn index_statistics<H: Hooks>(
    root: *mut PlannerInfo,
    index: Oid,
    column: pg_sys::AttrNumber,
    data: *mut pg_sys::VariableStatData,
) -> bool {
    unsafe extern "C-unwind" fn keep(_: pg_sys::HeapTuple) {}
    // SAFETY: the server passes valid arguments. The row outlives the planning, so there is nothing to free.
    unsafe {
        let Some(found) = guard(|| H::index_statistics(Ptr::new(root)?, index, column)) else {
            return previous(|it| it.statistics).is_some_and(|previous| previous(root, index, column, data));
        };
        (*data).statsTuple = found.row.map_or(null_mut(), Ptr::raw);
        (*data).freefunc = Some(keep);
        (*data).acl_ok = found.may_read;
        true
    }
}

unsafe extern "C-unwind" fn index_name<H: Hooks>(index: Oid) -> *const c_char {
    // SAFETY: the previous hook gets the server's argument unchanged.
    unsafe {
        match guard(|| H::index_name(index)) {
            Some(name) => name.as_ptr(),
            None => previous(|it| it.name).map_or(null(), |previous| previous(index)),
        }
    }
}

unsafe extern "C-unwind" fn upper_paths<H: Hooks>(
    root: *mut PlannerInfo,
    stage: pg_sys::UpperRelationKind::Type,
    input: *mut RelOptInfo,
    output: *mut RelOptInfo,
    extra: *mut c_void,
) {
    // SAFETY: the server passes valid arguments, which are handed on unchanged.
    unsafe {
        if let Some(previous) = previous(|it| it.upper_paths) {
            previous(root, stage, input, output, extra);
        }
        if stage == pg_sys::UpperRelationKind::UPPERREL_FINAL
            && let Some(root) = Ptr::new(root).filter(|root| root.parent_root.is_null())
        {
            guard(|| H::final_paths(root));
        }
    }
}

unsafe extern "C-unwind" fn join_paths<H: Hooks>(
    root: *mut PlannerInfo,
    join: *mut RelOptInfo,
    outer: *mut RelOptInfo,
    inner: *mut RelOptInfo,
    kind: pg_sys::JoinType::Type,
    extra: *mut pg_sys::JoinPathExtraData,
) {
    // SAFETY: the server passes valid arguments, which are handed on unchanged.
    unsafe {
        if let Some(previous) = previous(|it| it.join_paths) {
            previous(root, join, outer, inner, kind, extra);
        }
        if let (Some(root), Some(outer), Some(inner)) = (Ptr::new(root), Ptr::new(outer), Ptr::new(inner)) {
            guard(|| H::join_paths(root, [outer, inner]));
        }
    }
}

/// Tells the query inside DECLARE, EXPLAIN or CREATE TABLE AS where it stands in a string of statements.
unsafe extern "C-unwind" fn after_analysis(
    state: *mut pg_sys::ParseState,
    query: *mut pg_sys::Query,
    jumble: *mut pg_sys::JumbleState,
) {
    // SAFETY: the server passes a query that it has just made.
    unsafe {
        if !(*query).utilityStmt.is_null()
            && let Some(inner) = unguarded::UtilityContainsQuery((*query).utilityStmt).as_mut()
        {
            (inner.stmt_location, inner.stmt_len) = ((*query).stmt_location, (*query).stmt_len);
        }
        if let Some(previous) = previous(|it| it.analysis) {
            previous(state, query, jumble);
        }
    }
}

unsafe extern "C-unwind" fn utility<H: Hooks>(
    plan: *mut PlannedStmt,
    text: *const c_char,
    read_only: bool,
    context: pg_sys::ProcessUtilityContext::Type,
    values: pg_sys::ParamListInfo,
    environment: *mut pg_sys::QueryEnvironment,
    receiver: *mut pg_sys::DestReceiver,
    completion: *mut pg_sys::QueryCompletion,
) {
    let process = previous(|it| it.utility).unwrap_or(unguarded::standard_ProcessUtility);
    // SAFETY: the server passes valid arguments, which are handed on unchanged.
    unsafe {
        let run = || process(plan, text, read_only, context, values, environment, receiver, completion);
        let Some((plan, statement)) = Ptr::new(plan).zip(Ptr::new((*plan).utilityStmt)) else { return run() };
        H::utility(UtilityCall { plan, statement, text: QueryText::new(text), completion: Ptr::new(completion) }, run);
    }
}

unsafe extern "C-unwind" fn object_access<H: Hooks>(
    access: ObjectAccessType::Type,
    catalog: Oid,
    object: Oid,
    part: c_int,
    details: *mut c_void,
) {
    /// pgrx does not bind the OID of pg_db_role_setting.
    const SETTINGS: Oid = Oid::from_u32(2964);
    // SAFETY: the server passes valid arguments, and the details of an alteration are an `ObjectAccessPostAlter`.
    unsafe {
        if let Some(previous) = previous(|it| it.object_access) {
            previous(access, catalog, object, part, details);
        }
        let role = || (*details.cast::<pg_sys::ObjectAccessPostAlter>()).auxiliary_id;
        let change = match access {
            ObjectAccessType::OAT_POST_CREATE => CatalogChange::Created { catalog, object },
            ObjectAccessType::OAT_DROP => CatalogChange::Dropped { catalog, object },
            ObjectAccessType::OAT_POST_ALTER
                if catalog == SETTINGS && object != Oid::INVALID && role() == Oid::INVALID =>
            {
                CatalogChange::DatabaseSetting(object)
            }
            _ => return,
        };
        guard(|| H::catalog_change(change));
    }
}

unsafe extern "C-unwind" fn transaction<H: Hooks>(event: XactEvent::Type, _argument: *mut c_void) {
    let event = match event {
        XactEvent::XACT_EVENT_PRE_COMMIT => TransactionEvent::PreCommit,
        XactEvent::XACT_EVENT_COMMIT => TransactionEvent::Commit,
        XactEvent::XACT_EVENT_ABORT => TransactionEvent::Abort,
        XactEvent::XACT_EVENT_PREPARE => TransactionEvent::Prepare,
        _ => return,
    };
    if !memory::is_exhausted() {
        // SAFETY: the server is the caller.
        unsafe { guard(|| H::transaction(event)) }
    }
}

unsafe extern "C-unwind" fn subtransaction<H: Hooks>(
    event: pg_sys::SubXactEvent::Type,
    id: SubTransactionId,
    _parent: SubTransactionId,
    _argument: *mut c_void,
) {
    if event == pg_sys::SubXactEvent::SUBXACT_EVENT_ABORT_SUB && !memory::is_exhausted() {
        // SAFETY: the server is the caller.
        unsafe { guard(|| H::subtransaction_abort(id)) }
    }
}
