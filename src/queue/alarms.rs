//! Tells a consumer whether an alarm can have become free since its last look, which has to pass the index entries of
//! all those delivered since the last vacuum.
//!
//! The count rises once the outcome of a transaction is visible, and before its client hears of it.

use std::cell::RefCell;
use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::LazyLock;

use pgrx::pg_sys::{self, Oid, SubTransactionId, SubXactEvent, XactEvent};
use rustc_hash::FxHashMap;
use schedule::{Item, Lane};

use super::counts::Count;
use crate::pg::{memory, sandbox};

thread_local! {
    /// The channels that this transaction may have changed, and whether it has added an alarm.
    static CHANGED: RefCell<FxHashMap<Oid, bool>> = RefCell::default();
}

pub fn install() {
    // SAFETY: they only store the functions.
    unsafe {
        pg_sys::RegisterXactCallback(Some(transaction_ends), null_mut());
        pg_sys::RegisterSubXactCallback(Some(subtransaction_ends), null_mut());
    }
}

/// To be read before the snapshot is taken. `None` where it would not tell.
pub fn count(table: Oid) -> Option<u64> {
    // COMMIT PREPARED calls no extension.
    static CAN_PREPARE: LazyLock<bool> = LazyLock::new(|| sandbox::setting(c"max_prepared_transactions") != "0");
    Count::Alarms.read(table).filter(|_| !*CAN_PREPARE && !crate::pg::has_fixed_snapshot())
}

/// Of an item that this transaction has put on a shelf.
pub fn note(table: Oid, item: Item) {
    if item.shelf.lane() == Lane::ALARMS {
        CHANGED.with_borrow_mut(|changed| changed.insert(table, true));
    }
}

/// A rollback would bring back what it takes.
pub fn before_taking(table: Oid) {
    CHANGED.with_borrow_mut(|changed| _ = changed.entry(table).or_default());
}

extern "C-unwind" fn transaction_ends(event: XactEvent::Type, _argument: *mut c_void) {
    let is_abort = event == XactEvent::XACT_EVENT_ABORT;
    if (is_abort || event == XactEvent::XACT_EVENT_COMMIT) && !memory::is_exhausted() {
        let changed = CHANGED.take().into_iter();
        changed.filter(|&(_, has_added)| has_added || is_abort).for_each(|(table, _)| Count::Alarms.raise(table));
    }
}

extern "C-unwind" fn subtransaction_ends(
    event: SubXactEvent::Type,
    _own: SubTransactionId,
    _parent: SubTransactionId,
    _argument: *mut c_void,
) {
    if event == SubXactEvent::SUBXACT_EVENT_ABORT_SUB && !memory::is_exhausted() {
        CHANGED.with_borrow(|changed| changed.keys().for_each(|&table| Count::Alarms.raise(table)));
    }
}
