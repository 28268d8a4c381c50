//! Tells a consumer whether an alarm can have become free since its last look, which has to pass the index entries of
//! all those delivered since the last vacuum.

use std::sync::LazyLock;

use pgrx::pg_sys::Oid;
use schedule::{Item, PriorityClass};

use super::counts::Count;
use super::pending;
use crate::pg::{self, sandbox};

/// This must be read before the snapshot is taken. It returns `None` where the count would not tell.
pub fn count(table: Oid) -> Option<u64> {
    // COMMIT PREPARED calls no extension.
    static CAN_PREPARE: LazyLock<bool> = LazyLock::new(|| sandbox::setting(c"max_prepared_transactions") != "0");
    if *CAN_PREPARE || pg::has_fixed_snapshot() { None } else { Count::Alarms.read(table) }
}

/// This transaction has made the item wait.
pub fn note(table: Oid, item: Item) {
    if item.bucket.priority_class() == PriorityClass::ALARMS {
        pending::update(table, |it| it.has_new_alarm = true);
    }
}

/// A rollback would bring back what it takes.
pub fn before_taking(table: Oid) {
    pending::update(table, |_| ());
}
