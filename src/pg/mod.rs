//! Wrappers over server internals.

pub mod alarm;
pub mod call;
pub mod catalog;
pub mod classes;
mod conflict;
pub mod datum;
pub mod evaluator;
pub mod executor;
pub mod expr;
pub mod ffi;
pub mod foreign;
pub mod heap;
pub mod index;
pub mod locks;
pub mod memory;
pub mod node;
mod placeholder;
pub mod plan;
pub mod probes;
pub mod process;
pub mod report;
pub mod sandbox;
pub mod sequence;
pub mod shared;
pub mod spi;
pub mod store;
pub mod table;
pub mod text;
pub mod transaction;
pub mod version;

use std::cell::Cell;
use std::thread::LocalKey;

pub use pgrx::check_for_interrupts;
use pgrx::pg_sys;

pub fn is_preloading() -> bool {
    // SAFETY: a flag that only this thread writes.
    unsafe { pg_sys::process_shared_preload_libraries_in_progress }
}

/// Whether pg_upgrade runs this server.
pub fn is_being_upgraded() -> bool {
    // SAFETY: set once, when the server starts.
    unsafe { pg_sys::IsBinaryUpgrade }
}

pub fn is_standby() -> bool {
    // SAFETY: reads shared memory.
    unsafe { pg_sys::RecoveryInProgress() }
}

pub fn clock() -> traffic::Microseconds {
    // SAFETY: reads the clock.
    unsafe { pg_sys::GetCurrentTimestamp() }
}

/// Whether the transaction sees no commit after its first statement.
pub fn has_fixed_snapshot() -> bool {
    // SAFETY: reads a variable.
    let level = unsafe { pg_sys::XactIsoLevel };
    level >= pg_sys::XACT_REPEATABLE_READ as i32
}

pub fn current_database() -> pg_sys::Oid {
    // SAFETY: set once, when the backend connects.
    unsafe { pg_sys::MyDatabaseId }
}

pub fn current_role() -> pg_sys::Oid {
    // SAFETY: reads a variable.
    unsafe { pg_sys::GetUserId() }
}

pub fn require_writable(function: &str) -> sandbox::Outcome<()> {
    // SAFETY: reads a variable.
    if unsafe { pg_sys::XactReadOnly } {
        let place = if is_standby() { "on a standby" } else { "in a read-only transaction" };
        return Err(report::Message::new(
            pgrx::PgSqlErrorCode::ERRCODE_READ_ONLY_SQL_TRANSACTION,
            format!("cannot call {function} {place}"),
        ));
    }
    Ok(())
}

/// Gives a variable this value during `work`, however that ends.
pub fn with_value<V: Copy, T>(variable: &'static LocalKey<Cell<V>>, value: V, work: impl FnOnce() -> T) -> T {
    struct Restore<V: Copy + 'static>(&'static LocalKey<Cell<V>>, V);
    impl<V: Copy> Drop for Restore<V> {
        fn drop(&mut self) {
            self.0.set(self.1);
        }
    }
    let _restore = Restore(variable, variable.replace(value));
    work()
}
