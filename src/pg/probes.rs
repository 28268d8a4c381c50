//! Takes back the scans that the planner counts when it looks up a btree's first or last key. They are no use of the index.
//!
//! This is in the path of every statement, so nothing here is guarded, and an error may leave the list behind.

use std::cell::RefCell;

use pgrx::pg_sys::{self, Oid};

use super::ffi::unguarded;
use super::node::Ptr;
use super::version;

thread_local! {
    /// The indexes that the present planning has locked, each with its count from before.
    static WATCHED: RefCell<Vec<(Oid, i64)>> = const { RefCell::new(Vec::new()) };
}

/// Before each planning. One inside another lets the outer one's probes count, which is the safe side.
pub fn start() {
    WATCHED.with_borrow_mut(Vec::clear);
}

/// Of a table that the planner has just opened, the btrees whose names start with `prefix`.
pub fn watch(table: Ptr<pg_sys::RelOptInfo>, prefix: &str) {
    let indexes = table.list(|it| it.indexlist).of_type::<pg_sys::IndexOptInfo>();
    // A unique index is never judged by its use, and is all that a look-up by key meets.
    for index in indexes.filter(|it| it.relam == pg_sys::BTREE_AM_OID && !it.unique && !it.hypothetical) {
        with_scans(index.indexoid, prefix, |scans| {
            WATCHED.with_borrow_mut(|watched| watched.push((index.indexoid, *scans)))
        });
    }
}

/// After each planning that ends well.
pub fn take_back() {
    while let Some((index, before)) = WATCHED.with_borrow_mut(Vec::pop) {
        with_scans(index, "", |scans| *scans = before);
    }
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
