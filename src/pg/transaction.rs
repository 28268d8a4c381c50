//! Runs transactions in a background worker, and statements that must run outside one.

use std::panic::AssertUnwindSafe;
use std::ptr::{null, null_mut};

use itertools::Itertools;
use pgrx::PgTryBuilder;
use pgrx::pg_sys;

use super::node::{Items, Memory, Ptr, current_memory};
use super::report::Message;
use super::sandbox::PgResult;
use super::{process, text, version};

/// Commits, unless `work` raises.
pub fn run<T>(work: impl FnOnce() -> T) -> T {
    without_snapshot(|| {
        // SAFETY: a transaction is open, and the snapshot is popped before it ends.
        unsafe { pg_sys::PushActiveSnapshot(pg_sys::GetTransactionSnapshot()) };
        let result = work();
        // SAFETY: the snapshot was pushed above.
        unsafe { pg_sys::PopActiveSnapshot() };
        result
    })
}

fn without_snapshot<T>(work: impl FnOnce() -> T) -> T {
    // SAFETY: no transaction is open. After an error, `catching` or the end of the process aborts this one.
    unsafe {
        pg_sys::SetCurrentStatementStartTimestamp();
        pg_sys::StartTransactionCommand();
    }
    let result = work();
    // SAFETY: the transaction was started above.
    unsafe { pg_sys::CommitTransactionCommand() };
    result
}

/// Turns any error into a value, a cancel included, and ends the transaction that it broke.
pub fn catching<T>(work: impl FnOnce() -> PgResult<T>) -> PgResult<T> {
    let memory = current_memory();
    let recover = |caught| {
        // SAFETY: the context outlives transactions.
        unsafe { pg_sys::MemoryContextSwitchTo(memory) };
        Err(Message::from(&caught))
    };
    let outcome = PgTryBuilder::new(AssertUnwindSafe(work)).catch_others(recover).execute();
    if outcome.is_err() {
        // SAFETY: the caller has no transaction of its own open.
        unsafe { pg_sys::AbortOutOfAnyTransaction() };
    }
    outcome
}

/// Runs one utility statement as a client would send it. SPI refuses those that commit on the way, as CONCURRENTLY
/// does.
///
/// Event triggers do not fire: one that writes makes a concurrent drop impossible.
pub fn run_alone(sql: &str) -> PgResult<()> {
    process::show_activity(sql);
    process::pin(c"session_replication_role", c"replica");
    let outcome = catching(|| {
        run_in_portal(sql);
        Ok(())
    });
    process::pin(c"session_replication_role", c"origin");
    outcome
}

fn run_in_portal(sql: &str) {
    let (sql, memory) = (text::encode(sql), Memory::new());
    // SAFETY: the server takes the same steps with a simple query. The trees are in a context that outlives commits.
    without_snapshot(|| unsafe {
        let (source, tag, plans) = memory.hold(|| {
            let source = pg_sys::pstrdup(sql.as_ptr());
            let parsed = Items::from_raw(pg_sys::pg_parse_query(source)).of_type::<pg_sys::RawStmt>();
            let raw: Ptr<pg_sys::RawStmt> = parsed.exactly_one().ok().expect("one statement");
            let queries = pg_sys::pg_analyze_and_rewrite_fixedparams(raw.raw(), source, null(), 0, null_mut());
            (source, pg_sys::CreateCommandTag(raw.stmt), pg_sys::pg_plan_queries(queries, source, 0, null_mut()))
        });
        let portal = pg_sys::CreatePortal(c"".as_ptr(), true, true);
        pg_sys::PortalDefineQuery(portal, null(), source, tag, plans, null_mut());
        pg_sys::PortalStart(portal, null_mut(), 0, null_mut());
        version::run_at_top_level(portal);
        pg_sys::PortalDrop(portal, false);
    });
}
