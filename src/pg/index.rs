//! Takes the steps of DROP INDEX CONCURRENTLY one by one, so that a standby can be waited for between them. Each needs
//! a transaction of its own, under locks that keep out DDL.

use pgrx::pg_sys::{self, Oid};

use super::{sandbox, spi};

/// Past 2,048 unread messages a backend is told to read them, and every 256 more tell another. Past 4,096 its caches
/// are thrown away.
const MESSAGES_THAT_WAKE: usize = 3_500;

/// Makes the planner ignore the index, while writes still maintain it.
pub fn invalidate(table: Oid, index: Oid) {
    // SAFETY: the server's own concurrent drop starts with the same calls.
    unsafe {
        pg_sys::index_set_state_flags(index, pg_sys::IndexStateFlagsAction::INDEX_DROP_CLEAR_VALID);
        pg_sys::CacheInvalidateRelcacheByRelid(table);
    }
}

/// A standby's transaction that holds its locks already reads no message by itself, and would go on with a prepared
/// plan once the index is no longer maintained. This sends enough empty messages to wake it. It must follow
/// `invalidate` in a later transaction, since a commit sends its message about the table last.
pub fn wake_standbys(index: Oid) {
    for _ in 0..MESSAGES_THAT_WAKE {
        // SAFETY: the call only queues a message, which does nothing, since an index is no catalog.
        unsafe { pg_sys::CacheInvalidateCatalog(index) };
    }
}

/// From then on no statement writes to the index or locks it. It must be invalid, and no transaction may still scan it.
pub fn set_dead(table: Oid, index: Oid) {
    // SAFETY: the server's own concurrent drop makes this call as its second step.
    unsafe { pg_sys::index_concurrently_set_dead(table, index) }
}

/// Drops the index in the caller's transaction, which then locks everyone out of the table.
pub fn drop_now(index: Oid) {
    let address = pg_sys::ObjectAddress { classId: pg_sys::RelationRelationId, objectId: index, objectSubId: 0 };
    // SAFETY: DROP INDEX takes the same steps, and its locks in the same order.
    unsafe {
        pg_sys::LockRelationOid(super::catalog::table_of_index(index, false), pg_sys::AccessExclusiveLock as _);
        pg_sys::performDeletion(&address, pg_sys::DropBehavior::DROP_RESTRICT, pg_sys::PERFORM_DELETION_INTERNAL as _);
        pg_sys::CommandCounterIncrement();
    }
}

/// Returns what follows the table's name in the index's DDL, by the newest catalog, unless the index enforces a
/// constraint.
pub fn plain_definition(index: Oid) -> Option<String> {
    let sql = "SELECT substring(pg_get_indexdef(indexrelid) FROM ' USING [a-z]+ \\(.*') FROM pg_index
               WHERE indexrelid = $1 AND NOT indisunique AND NOT indisexclusion";
    let read = || {
        sandbox::see_latest_commits();
        Ok(spi::single(sql, &[&index]))
    };
    sandbox::neutral(super::current_role(), read).ok()?
}

/// This SQL condition takes an index's row `i` in pg_index. It holds if some transaction here has the index locked, or
/// has a snapshot from before its last change, as a running dump may. Snapshots count only in transactions that began
/// before `$1`.
pub const IS_EXPECTED: &str = "
    (EXISTS (SELECT FROM pg_locks l JOIN pg_database d ON d.oid = l.database
             WHERE l.relation = i.indexrelid AND d.datname = current_database() AND l.pid IS DISTINCT FROM pg_backend_pid())
     OR EXISTS (SELECT FROM pg_stat_activity a
                WHERE a.datname = current_database() AND a.pid <> pg_backend_pid() AND a.backend_type <> 'autovacuum worker'
                  AND age(a.backend_xmin) >= age(i.xmin) AND coalesce(a.xact_start < $1, true)))";
