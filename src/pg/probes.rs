//! Takes back the scans that the planner counts when it looks up a btree's first or last key. They are not real uses of
//! the index.
//!
//! This code is in the path of every statement, so nothing here is guarded, and an error may leave the list behind.

use std::cell::RefCell;

use pgrx::pg_sys::{self, Oid};

use super::ffi::unguarded;
use super::node::Ptr;
use super::version;

thread_local! {
    /// Holds the indexes that the current planning has locked, each with its scan count from before.
    static TRACKED: RefCell<Vec<(Oid, i64)>> = const { RefCell::new(Vec::new()) };
}

/// Runs before each planning. A nested planning lets the outer one's probes count, which is the safe side.
pub fn start() {
    TRACKED.with_borrow_mut(Vec::clear);
}

/// Records the scan counts of those btrees of `table` whose names start with `prefix`. The planner has just opened the
/// table.
pub fn track(table: Ptr<pg_sys::RelOptInfo>, prefix: &str) {
    let indexes = table.list(|it| it.indexlist).of_type::<pg_sys::IndexOptInfo>();
    // A unique index is never judged by its use, and is all that a look-up by key meets.
    for index in indexes.filter(|it| it.relam == pg_sys::BTREE_AM_OID && !it.unique && !it.hypothetical) {
        with_scans(index.indexoid, prefix, |scans| {
            TRACKED.with_borrow_mut(|tracked| tracked.push((index.indexoid, *scans)))
        });
    }
}

/// Runs after each planning that succeeds.
pub fn take_back() {
    while let Some((index, before)) = TRACKED.with_borrow_mut(Vec::pop) {
        with_scans(index, "", |scans| *scans = before);
    }
}

/// Keeps the current planning's records across `work`, which may plan queries of its own.
pub fn keeping_track<T>(work: impl FnOnce() -> T) -> T {
    let tracked = TRACKED.take();
    let result = work();
    TRACKED.set(tracked);
    result
}

fn with_scans(index: Oid, prefix: &str, visit: impl FnOnce(&mut i64)) {
    // SAFETY: the planner has locked the index, and the counts are this backend's own.
    unsafe {
        let Some(relation) = Ptr::new(unguarded::RelationIdGetRelation(index)) else { return };
        let name = (*relation.rd_rel).relname.data.iter().map(|&byte| byte as u8);
        if relation.pgstat_enabled && name.take(prefix.len()).eq(prefix.bytes()) {
            if relation.pgstat_info.is_null() {
                unguarded::pgstat_assoc_relation(relation.raw());
            }
            if let Some(counts) = Ptr::new((*relation.raw()).pgstat_info) {
                visit(&mut *version::pending_scans(counts));
            }
        }
        unguarded::RelationClose(relation.raw());
    }
}
