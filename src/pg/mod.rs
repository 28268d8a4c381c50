//! Wraps the server's internals, so that the other modules read as plain Rust.

pub mod alarm;
pub mod catalog;
pub mod classes;
mod conflict;
pub mod datum;
pub mod ddl;
pub mod evaluator;
pub mod executor;
pub mod expr;
mod ffi;
pub mod fmgr;
pub mod foreign;
pub mod function;
pub mod guc;
pub mod heap;
pub mod hooks;
pub mod index;
pub mod locks;
pub mod memory;
pub mod node;
pub mod parameters;
pub mod parser;
pub mod path;
mod placeholder;
pub mod plan;
pub mod planner;
pub mod postgis;
pub mod probes;
pub mod process;
pub mod report;
pub mod sandbox;
pub mod sequence;
pub mod shared;
pub mod spi;
pub mod statistics;
pub mod store;
pub mod support;
pub mod table;
pub mod text;
pub mod transaction;
pub mod types;
pub mod version;
pub mod walker;

use std::cell::Cell;
use std::thread::LocalKey;

pub use pgrx::check_for_interrupts;
use pgrx::pg_sys;

pub fn is_preloading() -> bool {
    // SAFETY: only this thread writes the flag.
    unsafe { pg_sys::process_shared_preload_libraries_in_progress }
}

/// Returns whether pg_upgrade runs this server.
pub fn is_being_upgraded() -> bool {
    // SAFETY: the flag is set once, when the server starts.
    unsafe { pg_sys::IsBinaryUpgrade }
}

pub fn is_standby() -> bool {
    // SAFETY: the call only reads shared memory.
    unsafe { pg_sys::RecoveryInProgress() }
}

pub fn clock() -> traffic::Microseconds {
    // SAFETY: the call only reads the clock.
    unsafe { pg_sys::GetCurrentTimestamp() }
}

/// Returns whether the transaction sees no commit after its first statement.
pub fn has_fixed_snapshot() -> bool {
    // SAFETY: only this thread writes the variable.
    let level = unsafe { pg_sys::XactIsoLevel };
    level >= pg_sys::XACT_REPEATABLE_READ as i32
}

pub fn current_database() -> pg_sys::Oid {
    // SAFETY: the variable is set once, when the backend connects.
    unsafe { pg_sys::MyDatabaseId }
}

pub fn current_role() -> pg_sys::Oid {
    // SAFETY: the call only reads a variable.
    unsafe { ffi::unguarded::GetUserId() }
}

pub fn statement_start() -> traffic::Microseconds {
    // SAFETY: the call only reads a variable.
    unsafe { ffi::unguarded::GetCurrentStatementStartTimestamp() }
}

pub fn is_creating_extension() -> bool {
    // SAFETY: only this thread writes the variable.
    unsafe { pg_sys::creating_extension }
}

pub fn is_in_trigger() -> bool {
    // SAFETY: the function reads a variable, and ignores its argument.
    unsafe { pg_sys::pg_trigger_depth(std::ptr::null_mut()) }.value() > 0
}

pub fn is_in_parallel_mode() -> bool {
    // SAFETY: the call only reads a variable.
    unsafe { pg_sys::IsInParallelMode() }
}

pub fn current_subtransaction() -> pg_sys::SubTransactionId {
    // SAFETY: the call only reads a variable.
    unsafe { pg_sys::GetCurrentSubTransactionId() }
}

/// Makes what the transaction has written visible to itself.
pub fn command_counter_increment() {
    // SAFETY: the server does this between any two statements.
    unsafe { pg_sys::CommandCounterIncrement() }
}

/// Returns an identifier that a primary shares with its standbys.
pub fn system_identifier() -> u64 {
    // SAFETY: the identifier is set when the server starts.
    unsafe { pg_sys::GetSystemIdentifier() }
}

pub fn server_start() -> traffic::Microseconds {
    // SAFETY: the variable is set when the server starts.
    unsafe { pg_sys::PgStartTime }
}

pub fn notify(channel: &str) {
    // SAFETY: the server copies both strings.
    unsafe { ffi::Async_Notify(text::encode(channel).as_ptr(), c"".as_ptr()) }
}

pub fn require_writable(function: &str) -> sandbox::PgResult<()> {
    // SAFETY: only this thread writes the variable.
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
    let _restore = scopeguard::guard(variable.replace(value), |earlier| variable.set(earlier));
    work()
}
