//! Captures the traffic. The planner hook tags each plan with its statement's fingerprint. The executor hook counts and
//! times whatever carries a tag, so a cached plan counts too.
//!
//! The hooks are in the path of every statement. They hold nothing with a destructor and keep no state that an error
//! would have to undo, so errors pass through them untouched.

mod fingerprint;
mod sample;
mod shared;
mod tag;
mod textless;

use std::cell::Cell;
use std::time::{Duration, Instant};

use pgrx::pg_sys;
use traffic::{Entry, Execution, Identity, Store, Ticket};

use crate::pg::hooks::UtilityCall;
use crate::pg::node::Ptr;
use crate::pg::report::Message;
use crate::pg::text::QueryText;
use crate::{pg, settings};
pub use fingerprint::of_load as fingerprint_of_load;
pub use shared::{reserve_shared_memory, store};
pub use tag::Tag;

thread_local! {
    /// Sums all the time that this backend has counted. Its growth during a statement belongs to nested statements.
    static COUNTED: Cell<Duration> = const { Cell::new(Duration::ZERO) };
    static PAUSED: Cell<bool> = const { Cell::new(false) };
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

/// Returns the statements of this database that the current role may see, the heaviest first.
pub fn visible_entries(store: Store) -> Vec<Entry> {
    let database = pg::current_database().to_u32();
    let visible = |it: Identity| it.database == database && pg::catalog::may_see_statements_of(it.role.into());
    let mut entries = store.entries(pg::statement_start(), settings::half_life(), visible);
    if !pg::catalog::may_see_all_statements() {
        for entry in &mut entries {
            entry.samples.retain(|sample| !sample.in_trigger);
        }
        entries.retain(|entry| !entry.samples.is_empty());
    }
    entries.sort_by(|a, b| b.recent.milliseconds.total_cmp(&a.recent.milliseconds));
    entries
}

pub fn time_execution(query: Ptr<pg_sys::QueryDesc>, execute: impl FnOnce()) {
    // The call is counted before it runs: a statement that always times out needs an index most of all.
    let Some((store, ticket)) = admit(query) else { return execute() };
    let is_first = !query.already_executed;
    let time = own_time(execute);
    let tree = query.at(|it| it.plannedstmt).and_then(|it| it.at(|it| it.planTree));
    let plan_cost = if is_first { tree.map(|it| it.total_cost) } else { None };
    let rows_written = match query.operation {
        pg_sys::CmdType::CMD_SELECT => 0,
        _ => query.at(|it| it.estate).map_or(0, |state| state.es_processed),
    };
    store.finish(ticket, Execution { time, rows_written, plan_cost });
}

/// COPY FROM has no plan, but its rows enter every index as those of an INSERT do.
pub fn time_load(fingerprint: Option<u64>, call: UtilityCall, execute: impl FnOnce()) {
    /// The planner charges this much for inserting a row.
    const INSERT_COST: f64 = 0.01;
    let Some((fingerprint, completion)) = fingerprint.zip(call.completion) else { return execute() };
    let execution =
        Execution { time: own_time(execute), rows_written: completion.nprocessed, plan_cost: Some(INSERT_COST) };
    if let Some((store, ticket)) = begin(fingerprint, call.plan, call.text, None) {
        store.finish(ticket, execution);
    }
}

fn own_time(execute: impl FnOnce()) -> Duration {
    let counted_before = COUNTED.get();
    let start = Instant::now();
    execute();
    let elapsed = start.elapsed();
    elapsed.saturating_sub(COUNTED.replace(counted_before + elapsed).saturating_sub(counted_before))
}

fn admit(query: Ptr<pg_sys::QueryDesc>) -> Option<(Store<'static>, Ticket)> {
    let plan = query.at(|it| it.plannedstmt)?;
    let fingerprint = tag::fingerprint(plan)?;
    if query.already_executed {
        return store().and_then(|store| Some((store, store.find(identity(fingerprint)?)?)));
    }
    begin(fingerprint, plan, QueryText::of(query), query.at(|it| it.params))
}

fn begin(
    fingerprint: u64,
    plan: Ptr<pg_sys::PlannedStmt>,
    text: QueryText,
    values: Option<Ptr<pg_sys::ParamListInfoData>>,
) -> Option<(Store<'static>, Ticket)> {
    // SAFETY: nothing here has a destructor. The guard lets the sample's vectors unwind after an error.
    let sample = || unsafe { pgrx::pgrx_extern_c_guard(|| sample::take(fingerprint, plan, text.bytes(), values)) };
    let store = store()?;
    let ticket = store.begin(identity(fingerprint)?, pg::statement_start(), settings::half_life(), sample)?;
    if let Some(query_id) = pg::version::query_id(plan) {
        store.set_query_id(ticket, query_id);
    }
    Some((store, ticket))
}

/// Returns `None` while what runs is not traffic.
fn identity(fingerprint: u64) -> Option<Identity> {
    if PAUSED.get() || pg::is_creating_extension() || settings::mode() == settings::Mode::Off {
        return None;
    }
    Some(Identity { fingerprint, database: pg::current_database().to_u32(), role: pg::current_role().to_u32() })
}

pub fn not_preloaded() -> Message {
    Message::new(
        pgrx::PgSqlErrorCode::ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
        "stis captures no traffic, because it was not preloaded",
    )
    .hint("Add stis to shared_preload_libraries and restart the server, or pass statements in \"queries\".")
}
