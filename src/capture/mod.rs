//! Capture. The planner hook tags each plan with its statement's fingerprint; the executor hook counts and times
//! whatever carries a tag, so a cached plan counts too.
//!
//! The hooks are in the path of every statement. They hold nothing with a destructor and keep no state that an error
//! would have to undo, so errors pass through them untouched.

mod fingerprint;
mod sample;
mod shared;
mod tag;
mod textless;

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use pgrx::pg_sys;
use traffic::{Entry, Execution, Identity, Store, Ticket};

use crate::pg::ffi::unguarded;
use crate::pg::node::Ptr;
use crate::pg::report::Message;
use crate::{pg, settings, whatif, worker};
pub use sample::LONGEST_TEXT;
pub use shared::store;

struct PreviousHooks {
    analyze: pg_sys::post_parse_analyze_hook_type,
    planner: pg_sys::planner_hook_type,
    run: pg_sys::ExecutorRun_hook_type,
    utility: pg_sys::ProcessUtility_hook_type,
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
            utility: (&raw mut pg_sys::ProcessUtility_hook).replace(Some(utility)),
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
    if !pg::catalog::may_see_all_statements() {
        entries.iter_mut().for_each(|entry| entry.samples.retain(|sample| !sample.in_trigger));
        entries.retain(|entry| !entry.samples.is_empty());
    }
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

pg::version::executor_hook!(run, PREVIOUS.get().and_then(|hooks| hooks.run), time_execution);

fn time_execution(
    described: Option<Ptr<pg_sys::QueryDesc>>,
    direction: pg_sys::ScanDirection::Type,
    execute: impl FnOnce(),
) {
    let moving = described.filter(|_| direction != pg_sys::ScanDirection::NoMovementScanDirection);
    // The call is counted before it runs: a statement that always times out needs an index most of all.
    let Some((query, (store, ticket))) = moving.and_then(|query| Some((query, admit(query)?))) else {
        return execute();
    };
    let is_first = !query.already_executed;
    let time = own_time(execute);
    let plan = query.at(|it| it.plannedstmt).and_then(|it| it.at(|it| it.planTree));
    let written = query.at(|it| it.estate).filter(|_| query.operation != pg_sys::CmdType::CMD_SELECT);
    let rows_written = written.map_or(0, |state| state.es_processed);
    store.finish(
        ticket,
        Execution { time, rows_written, plan_cost: plan.filter(|_| is_first).map(|plan| plan.total_cost) },
    );
}

/// COPY FROM has no plan, but its rows enter every index as those of an INSERT do. The worker sees DDL here too.
#[allow(clippy::too_many_arguments)]
unsafe extern "C-unwind" fn utility(
    plan: *mut pg_sys::PlannedStmt,
    text: *const c_char,
    read_only: bool,
    context: pg_sys::ProcessUtilityContext::Type,
    values: pg_sys::ParamListInfo,
    environment: *mut pg_sys::QueryEnvironment,
    receiver: *mut pg_sys::DestReceiver,
    completion: *mut pg_sys::QueryCompletion,
) {
    /// What the planner makes of inserting a row.
    const INSERT_COST: f64 = 0.01;
    let process = PREVIOUS.get().and_then(|hooks| hooks.utility).unwrap_or(unguarded::standard_ProcessUtility);
    // SAFETY: the server's own arguments. Unlike a COMMIT, a COPY and this DDL leave them in place.
    unsafe {
        let execute = || process(plan, text, read_only, context, values, environment, receiver, completion);
        if let Some(aftermath) = Ptr::new((*plan).utilityStmt).and_then(worker::Aftermath::of) {
            execute();
            return pgrx::pgrx_extern_c_guard(|| aftermath.settle());
        }
        if let Some(statement) = Ptr::new((*plan).utilityStmt) {
            if pg::store::is_needless_refresh(statement) {
                return;
            }
            if pg::store::is_load_of_view(statement) {
                return pg::sandbox::with_triggers_firing(execute);
            }
        }
        let load = |plan: Ptr<pg_sys::PlannedStmt>| {
            let copy = plan.at(|it| it.utilityStmt)?.cast::<pg_sys::CopyStmt>().filter(|copy| copy.is_from)?;
            Some((plan, copy.at(|it| it.relation)?, Ptr::new(completion)?))
        };
        let Some((plan, table, _)) = Ptr::new(plan).and_then(load) else { return execute() };
        let fingerprint = pgrx::pgrx_extern_c_guard(|| fingerprint::of_load(table));
        let execution =
            Execution { time: own_time(execute), rows_written: (*completion).nprocessed, plan_cost: Some(INSERT_COST) };

        if let Some((store, ticket)) = fingerprint.and_then(|it| begin(it, plan, || Some(CStr::from_ptr(text)), None)) {
            store.finish(ticket, execution);
        }
    }
}

fn own_time(execute: impl FnOnce()) -> Duration {
    let (counted_before, start) = (COUNTED.get(), Instant::now());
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
    begin(fingerprint, plan, || query.string(|it| it.sourceText), query.at(|it| it.params))
}

fn begin<'a>(
    fingerprint: u64,
    plan: Ptr<pg_sys::PlannedStmt>,
    source: impl FnOnce() -> Option<&'a CStr>,
    values: Option<Ptr<pg_sys::ParamListInfoData>>,
) -> Option<(Store<'static>, Ticket)> {
    let take = || sample::take(fingerprint, plan, source().unwrap_or_default().to_bytes(), values);
    // SAFETY: the guard lets the sample's vectors unwind if the server runs out of memory.
    let (store, sample) = (store()?, || unsafe { pgrx::pgrx_extern_c_guard(take) });
    Some((store, store.begin(identity(fingerprint)?, now(), settings::half_life(), sample)?))
}

/// `None` while what runs is not traffic.
fn identity(fingerprint: u64) -> Option<Identity> {
    // SAFETY: reads variables.
    let (role, installing) = unsafe { (unguarded::GetUserId().to_u32(), pg_sys::creating_extension) };
    (!PAUSED.get() && !installing && settings::mode() != settings::Mode::Off).then(|| Identity {
        fingerprint,
        database: pg::current_database().to_u32(),
        role,
    })
}

pub fn not_preloaded() -> Message {
    Message::new(
        pgrx::PgSqlErrorCode::ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
        "stis captures no traffic, because it was not preloaded",
    )
    .hint("Add stis to shared_preload_libraries and restart the server, or pass statements in \"queries\".")
}
