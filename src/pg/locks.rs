//! Finds out who waits for whom, and takes locks, some of which outlast a transaction.

use pgrx::pg_sys::{self, LOCKMODE, LOCKTAG, LockAcquireResult, LockTagType, Oid};

/// Returns the processes that wait for a lock on a table, another object or a whole transaction. Waits for rows, which
/// are common, are passed over, since asking who blocks them stalls the lock manager. So is routine autovacuum: it
/// queues to summarise a BRIN index every minute, and no longer build could ever end.
pub fn waiters() -> Vec<i32> {
    let kinds = [LockTagType::LOCKTAG_RELATION, LockTagType::LOCKTAG_VIRTUALTRANSACTION, LockTagType::LOCKTAG_OBJECT];
    // SAFETY: the array never moves. Its fields are read without a lock, as pg_stat_activity reads them.
    let waiting = |number: usize| unsafe {
        let process = (*pg_sys::ProcGlobal).allProcs.add(number);
        let event = (&raw const (*process).wait_event_info).read_volatile();
        let waits = kinds.iter().any(|kind| event == pg_sys::PG_WAIT_LOCK | kind);
        let flags = u32::from((&raw const (*process).statusFlags).read_volatile());
        let is_routine =
            flags & (pg_sys::PROC_IS_AUTOVACUUM | pg_sys::PROC_VACUUM_FOR_WRAPAROUND) == pg_sys::PROC_IS_AUTOVACUUM;
        (waits && !is_routine).then(|| (&raw const (*process).pid).read_volatile())
    };
    // SAFETY: the count is set once, when the server starts.
    (0..unsafe { (*pg_sys::ProcGlobal).allProcCount } as usize).filter_map(waiting).collect()
}

/// Returns whether `holder` has a lock that `waiter` wants, or is ahead of it in the queue. A transaction must be open.
pub fn blocks(holder: i32, waiter: i32) -> bool {
    let (mut pids, mut count) = (std::ptr::null_mut(), 0);
    // SAFETY: the function takes a pid and returns an array of them. The launcher has no catalog to ask for its layout.
    unsafe {
        let array = pg_sys::OidFunctionCall1Coll(pg_sys::F_PG_BLOCKING_PIDS.into(), Oid::INVALID, waiter.into());
        let (array, alignment) = (array.cast_mut_ptr(), pg_sys::TYPALIGN_INT as _);
        pg_sys::deconstruct_array(
            array,
            pg_sys::INT4OID,
            4,
            true,
            alignment,
            &mut pids,
            std::ptr::null_mut(),
            &mut count,
        );
        (0..count as usize).any(|at| (*pids.add(at)).value() as i32 == holder)
    }
}

/// Returns whether someone is dropping, renaming, moving or copying the database. They wait for its connections to end,
/// and not on a lock.
pub fn is_database_claimed(database: Oid) -> bool {
    let tag = tag(LockTagType::LOCKTAG_OBJECT, [Oid::INVALID, pg_sys::DatabaseRelationId, database]);
    // A new connection takes the same lock.
    SessionLock::try_take(tag, pg_sys::RowExclusiveLock).is_none()
}

/// Until the transaction ends, no one else may make something of this name.
pub fn claim_name(name: &str) {
    let hash = std::hash::BuildHasher::hash_one(&rustc_hash::FxBuildHasher, name) as u32;
    // SAFETY: the call takes the lock or raises, and then reads what others have committed.
    unsafe { pg_sys::LockDatabaseObject(Oid::INVALID, hash.into(), 0, pg_sys::ExclusiveLock as _) };
}

/// Holds an ACCESS EXCLUSIVE lock until the transaction ends.
pub fn keep_everyone_out_of(table: Oid) {
    // SAFETY: the call takes the lock or raises.
    unsafe { pg_sys::LockRelationOid(table, pg_sys::AccessExclusiveLock as _) };
}

/// Takes the lock that COMMENT does, until the transaction ends.
pub fn keep_out_changes_to(relation: Oid) {
    // SAFETY: the call takes the lock or raises.
    unsafe { pg_sys::LockRelationOid(relation, pg_sys::ShareUpdateExclusiveLock as _) };
}

/// Tries for a lock that goes by a table's OID, and that no statement takes. Many can hold it, each until its
/// transaction ends. The lock is refused while anyone is in `await_holders`.
pub fn try_hold(table: Oid) -> bool {
    // SAFETY: the call takes the lock without waiting.
    unsafe {
        pg_sys::LockAcquire(&held_tag(table), pg_sys::RowExclusiveLock as _, false, true)
            != LockAcquireResult::LOCKACQUIRE_NOT_AVAIL
    }
}

pub fn await_holders(table: Oid) {
    // SAFETY: the first call takes the lock or raises, and the second gives it back.
    unsafe {
        pg_sys::LockAcquire(&held_tag(table), pg_sys::ShareLock as _, false, false);
        pg_sys::LockRelease(&held_tag(table), pg_sys::ShareLock as _, false);
    }
}

/// Runs a few steps that no other process may take at the same time. After an error the abort releases the lock.
pub fn taking_turns_at<T>(relation: Oid, work: impl FnOnce() -> T) -> T {
    // No row has item number zero.
    let tag = tag(LockTagType::LOCKTAG_TUPLE, [super::current_database(), relation, Oid::INVALID]);
    let mode = pg_sys::ExclusiveLock as _;
    // SAFETY: the call takes the lock or raises.
    unsafe { pg_sys::LockAcquire(&tag, mode, false, false) };
    let result = work();
    // SAFETY: the lock was taken above.
    unsafe { pg_sys::LockRelease(&tag, mode, false) };
    result
}

/// Takes the lock of `keep_everyone_out_of`, but never waits.
pub fn try_to_keep_everyone_out_of(table: Oid) -> bool {
    // SAFETY: the call takes the lock without waiting.
    unsafe { pg_sys::ConditionalLockRelationOid(table, pg_sys::AccessExclusiveLock as _) }
}

/// Waits until the transactions that have the table open now have ended.
pub fn await_users_of(table: Oid) {
    let tag = tag(LockTagType::LOCKTAG_RELATION, [super::current_database(), table, Oid::INVALID]);
    // SAFETY: the call waits or raises, and takes no lock on the table.
    unsafe { pg_sys::WaitForLockers(tag, pg_sys::AccessExclusiveLock as _, false) }
}

fn held_tag(table: Oid) -> LOCKTAG {
    tag(LockTagType::LOCKTAG_OBJECT, [super::current_database(), pg_sys::RelationRelationId, table])
}

/// The lock is held until this value is dropped, or a transaction aborts.
pub struct SessionLock(LOCKTAG, LOCKMODE);

impl SessionLock {
    /// Keeps out DDL and vacuum, but neither readers nor writers. The call never waits.
    pub fn against_changes(relation: Oid) -> Option<Self> {
        let tag = tag(LockTagType::LOCKTAG_RELATION, [super::current_database(), relation, Oid::INVALID]);
        Self::try_take(tag, pg_sys::ShareUpdateExclusiveLock)
    }

    fn try_take(tag: LOCKTAG, mode: u32) -> Option<Self> {
        // SAFETY: a lock for the session needs no transaction.
        let result = unsafe { pg_sys::LockAcquire(&tag, mode as _, true, true) };
        (result != LockAcquireResult::LOCKACQUIRE_NOT_AVAIL).then(|| Self(tag, mode as _))
    }
}

impl Drop for SessionLock {
    fn drop(&mut self) {
        if !std::thread::panicking() && super::version::holds_lock(&self.0, self.1) {
            // SAFETY: this process holds the lock.
            unsafe { pg_sys::LockRelease(&self.0, self.1, true) };
        }
    }
}

fn tag(kind: LockTagType::Type, fields: [Oid; 3]) -> LOCKTAG {
    let [locktag_field1, locktag_field2, locktag_field3] = fields.map(Oid::to_u32);
    let (locktag_type, locktag_lockmethodid) = (kind as u8, pg_sys::DEFAULT_LOCKMETHOD as u8);
    LOCKTAG { locktag_field1, locktag_field2, locktag_field3, locktag_field4: 0, locktag_type, locktag_lockmethodid }
}
