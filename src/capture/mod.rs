//! Capture. The planner hook tags each plan with its statement's fingerprint; the executor hook counts and times
//! whatever carries a tag, so a cached plan counts too.
//!
//! Both hooks are in the path of every statement. They hold nothing with a destructor and keep no state that an error
//! would have to undo, so errors pass through them untouched.

mod fingerprint;
mod sample;
mod shared;
mod tag;
mod textless;

use std::cell::Cell;
use std::ffi::{c_char, c_int};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use pgrx::pg_sys;
use traffic::{Entry, Execution, Identity, Store};

use crate::pg::ffi::unguarded;
use crate::pg::node::Ptr;
use crate::pg::report::Message;
use crate::{pg, settings, whatif};
pub use sample::LONGEST_TEXT;
pub use shared::store;

struct PreviousHooks {
    analyze: pg_sys::post_parse_analyze_hook_type,
    planner: pg_sys::planner_hook_type,
    run: pg_sys::ExecutorRun_hook_type,
}

static PREVIOUS: OnceLock<PreviousHooks> = OnceLock::new();

thread_local! {
    /// All the time that this backend has counted. What it grows by during a statement belongs to nested ones.
    static COUNTED: Cell<Duration> = const { Cell::new(Duration::ZERO) };
    static PAUSED: Cell<bool> = const { Cell::new(false) };
}

pub fn install() {
    shared::install();
    // SAFETY: the postmaster is loading libraries, so nothing else uses the hooks.
    PREVIOUS.get_or_init(|| unsafe {
        PreviousHooks {
            analyze: (&raw mut pg_sys::post_parse_analyze_hook).replace(Some(after_analysis)),
            planner: (&raw mut pg_sys::planner_hook).replace(Some(plan)),
            run: (&raw mut pg_sys::ExecutorRun_hook).replace(Some(run)),
        }
    });
}

/// Keeps stis's own queries out of the traffic while it lives.
pub struct Pause(bool);

impl Pause {
    pub fn new() -> Self {
        Self(PAUSED.replace(true))
    }
}

impl Drop for Pause {
    fn drop(&mut self) {
        PAUSED.set(self.0);
    }
}

/// The statements of this database that the current role may see, the heaviest first.
pub fn visible_entries(store: Store) -> Vec<Entry> {
    let database = pg::current_database().to_u32();
    let visible = |it: Identity| it.database == database && pg::catalog::may_see_statements_of(it.role.into());
    let mut entries = store.entries(now(), settings::half_life(), visible);
    entries.sort_by(|a, b| b.recent.milliseconds.total_cmp(&a.recent.milliseconds));
    entries
}

fn now() -> traffic::Microseconds {
    // SAFETY: reads a variable.
    unsafe { unguarded::GetCurrentStatementStartTimestamp() }
}

/// The query inside DECLARE, EXPLAIN or CREATE TABLE AS is not told where it stands in a string of statements.
unsafe extern "C-unwind" fn after_analysis(
    state: *mut pg_sys::ParseState,
    query: *mut pg_sys::Query,
    jumble: *mut pg_sys::JumbleState,
) {
    // SAFETY: the server passes a query that it has just made.
    unsafe {
        if !(*query).utilityStmt.is_null()
            && let Some(inner) = unguarded::UtilityContainsQuery((*query).utilityStmt).as_mut()
        {
            (inner.stmt_location, inner.stmt_len) = ((*query).stmt_location, (*query).stmt_len);
        }
        if let Some(previous) = PREVIOUS.get().and_then(|hooks| hooks.analyze) {
            previous(state, query, jumble);
        }
    }
}

unsafe extern "C-unwind" fn plan(
    query: *mut pg_sys::Query,
    text: *const c_char,
    options: c_int,
    values: pg_sys::ParamListInfo,
) -> *mut pg_sys::PlannedStmt {
    let planner = PREVIOUS.get().and_then(|hooks| hooks.planner).unwrap_or(unguarded::standard_planner);
    // SAFETY: the server's own arguments. The tag is made first, because planning rewrites the query in place.
    unsafe {
        let wanted = Ptr::new(query).filter(|query| query.canSetTag && !whatif::is_own_planning(values));
        let tag = wanted.and_then(|query| tag::for_query(query, text));
        let plan = planner(query, text, options, values);
        if let Some(tag) = tag {
            (*plan).invalItems = unguarded::list_concat((*plan).invalItems, tag.raw());
        }
        plan
    }
}

unsafe extern "C-unwind" fn run(
    query: *mut pg_sys::QueryDesc,
    direction: pg_sys::ScanDirection::Type,
    count: u64,
    once: bool,
) {
    let executor = PREVIOUS.get().and_then(|hooks| hooks.run).unwrap_or(unguarded::standard_ExecutorRun);
    // SAFETY: the server's own arguments.
    let (described, execute) = (unsafe { Ptr::new(query) }, || unsafe { executor(query, direction, count, once) });
    let Some((query, (store, ticket))) = described.and_then(|query| Some((query, admit(query, direction)?))) else {
        return execute();
    };
    let is_first = !query.already_executed;
    let (counted_before, start) = (COUNTED.get(), Instant::now());
    execute();
    let elapsed = start.elapsed();
    let nested = COUNTED.replace(counted_before + elapsed).saturating_sub(counted_before);

    let plan = query.at(|it| it.plannedstmt).and_then(|it| it.at(|it| it.planTree));
    let written = query.at(|it| it.estate).filter(|_| query.operation != pg_sys::CmdType::CMD_SELECT);
    let execution = Execution {
        time: elapsed.saturating_sub(nested),
        rows_written: written.map_or(0, |state| state.es_processed),
        plan_cost: plan.filter(|_| is_first).map(|plan| plan.total_cost),
    };
    store.finish(ticket, execution);
}

/// Counts the call before it runs: a statement that always times out needs an index most of all.
fn admit(query: Ptr<pg_sys::QueryDesc>, direction: i32) -> Option<(Store<'static>, traffic::Ticket)> {
    let fingerprint = tag::fingerprint(query.at(|it| it.plannedstmt)?)?;
    // SAFETY: reads variables.
    let (role, installing) = unsafe { (unguarded::GetUserId().to_u32(), pg_sys::creating_extension) };
    if PAUSED.get() || installing || direction == pg_sys::ScanDirection::NoMovementScanDirection {
        return None;
    }
    let (store, identity) = (store()?, Identity { fingerprint, database: pg::current_database().to_u32(), role });
    let ticket = if query.already_executed {
        store.find(identity)
    } else {
        // SAFETY: the guard lets the sample's vectors unwind if the server runs out of memory.
        let sample = || unsafe { pgrx::pgrx_extern_c_guard(|| sample::take(query, fingerprint)) };
        store.begin(identity, now(), settings::half_life(), sample)
    };
    Some((store, ticket?))
}

pub fn not_preloaded() -> Message {
    Message::new(
        pgrx::PgSqlErrorCode::ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
        "stis captures no traffic, because it was not preloaded",
    )
    .hint("Add stis to shared_preload_libraries and restart the server, or pass statements in \"queries\".")
}
