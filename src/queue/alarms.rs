//! Tells a consumer whether an alarm can have become free since it last looked. A look is costly, because it has to
//! pass the index entries of all the alarms delivered since the last vacuum.

use std::sync::LazyLock;

use pgrx::pg_sys::Oid;
use schedule::{Item, PriorityClass};

use super::counts::Count;
use super::pending;
use crate::pg::{self, sandbox};

/// Returns the channel's count of alarm events, or `None` where the count would not tell. It must be read before the
/// snapshot is taken.
pub fn count(table: Oid) -> Option<u64> {
    // COMMIT PREPARED calls no extension.
    static CAN_PREPARE: LazyLock<bool> = LazyLock::new(|| sandbox::setting(c"max_prepared_transactions") != "0");
    if *CAN_PREPARE || pg::has_fixed_snapshot() { None } else { Count::Alarms.read(table) }
}

/// Records that this transaction has made the item wait.
pub fn on_enqueued(table: Oid, item: Item) {
    if item.bucket.priority_class() == PriorityClass::ALARMS {
        pending::update(table, |it| it.has_new_alarm = true);
    }
}

/// Marks the channel as touched by this transaction, because a rollback would bring back what it takes.
pub fn before_taking(table: Oid) {
    pending::update(table, |_| ());
}
