//! Declares the server functions that pgrx does not bind, or binds only behind its error guard.

#![allow(non_snake_case)]

use std::ffi::{c_char, c_int};

use pgrx::pg_guard;
use pgrx::pg_sys::{Datum, IndexStmt, LOCKMODE, List, Oid, ParseState, Size};

#[pg_guard]
unsafe extern "C-unwind" {
    pub fn transformIndexStmt(table: Oid, statement: *mut IndexStmt, text: *const c_char) -> *mut IndexStmt;
    pub fn find_all_inheritors(parent: Oid, lock: LOCKMODE, parent_counts: *mut *mut List) -> *mut List;
    pub fn setup_parse_variable_parameters(state: *mut ParseState, types: *mut *mut Oid, count: *mut c_int);
    pub fn RegisterTimeout(first_free: c_int, handler: extern "C" fn()) -> c_int;
    pub fn enable_timeout_after(timer: c_int, milliseconds: c_int);
    pub fn get_timeout_active(timer: c_int) -> bool;
    pub fn disable_timeout(timer: c_int, keep_indicator: bool);
    pub fn Async_Notify(channel: *const c_char, payload: *const c_char);
    pub fn datumGetSize(value: Datum, by_value: bool, length: c_int) -> Size;
}

/// These functions serve the path of every statement, where the guard would cost time. A caller holds nothing with a
/// destructor, so an error may jump over it.
pub(super) mod unguarded {
    use std::ffi::{c_char, c_int, c_void};

    use pgrx::pg_sys::{self, HeapTuple, List, Node, Oid, ParamListInfo, PlannedStmt, Query};

    pub type Walker = unsafe extern "C-unwind" fn(*mut Node, *mut c_void) -> bool;

    unsafe extern "C-unwind" {
        pub fn standard_planner(
            query: *mut Query,
            text: *const c_char,
            options: c_int,
            values: ParamListInfo,
        ) -> *mut PlannedStmt;

        pub fn standard_ProcessUtility(
            plan: *mut PlannedStmt,
            text: *const c_char,
            read_only: bool,
            context: pg_sys::ProcessUtilityContext::Type,
            values: ParamListInfo,
            environment: *mut pg_sys::QueryEnvironment,
            receiver: *mut pg_sys::DestReceiver,
            completion: *mut pg_sys::QueryCompletion,
        );
        pub fn UtilityContainsQuery(statement: *mut Node) -> *mut Query;
        pub fn SearchSysCache1(cache: c_int, key: usize) -> HeapTuple;
        pub fn ReleaseSysCache(tuple: HeapTuple);
        pub fn RelationIdGetRelation(relation: Oid) -> pg_sys::Relation;
        pub fn RelationClose(relation: pg_sys::Relation);
        pub fn pgstat_assoc_relation(relation: pg_sys::Relation);
        pub fn GetUserId() -> Oid;
        pub fn GetCurrentStatementStartTimestamp() -> i64;
        pub fn GetTempNamespaceState(schema: *mut Oid, toast_schema: *mut Oid);
        pub fn get_rel_persistence(table: Oid) -> c_char;
        pub fn palloc(bytes: usize) -> *mut c_void;
        pub fn lappend(list: *mut List, item: *mut c_void) -> *mut List;
        pub fn list_concat(list: *mut List, other: *const List) -> *mut List;
    }
}
