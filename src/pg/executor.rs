//! The server's own steps from a text to a query, and from a plan to its rows or its description.

use std::ffi::CStr;
use std::ptr::null_mut;

use pgrx::pg_sys;

use super::node::Ptr;
use super::version;

pub fn explain(plan: Ptr<pg_sys::PlannedStmt>, text: &CStr, values: pg_sys::ParamListInfo) -> String {
    // SAFETY: without ANALYZE the plan is only set up for display, which opens no index.
    unsafe {
        let state = pg_sys::NewExplainState();
        pg_sys::ExplainBeginOutput(state);
        version::explain_plan(plan.raw(), state, text, values);
        pg_sys::ExplainEndOutput(state);
        super::text::read((*(*state).str_).data).unwrap_or_default()
    }
}

/// Throws the rows away.
pub fn execute(plan: Ptr<pg_sys::PlannedStmt>, text: &CStr, values: pg_sys::ParamListInfo) {
    // SAFETY: the executor has been started.
    with_executor(plan, text, values, |query| unsafe { version::run_to_end(query.raw()) });
}

pub fn with_executor(
    plan: Ptr<pg_sys::PlannedStmt>,
    text: &CStr,
    values: pg_sys::ParamListInfo,
    run: impl FnOnce(Ptr<pg_sys::QueryDesc>),
) {
    // SAFETY: the steps of a portal, under the caller's snapshot. After an error the rollback frees all.
    unsafe {
        let (snapshot, receiver) = (pg_sys::GetActiveSnapshot(), pg_sys::None_Receiver);
        let query =
            pg_sys::CreateQueryDesc(plan.raw(), text.as_ptr(), snapshot, null_mut(), receiver, values, null_mut(), 0);
        pg_sys::ExecutorStart(query, 0);
        run(Ptr::new(query).expect("a descriptor"));
        pg_sys::ExecutorFinish(query);
        pg_sys::ExecutorEnd(query);
        pg_sys::FreeQueryDesc(query);
    }
}

/// Of one statement without parameters. Its tables stay locked.
pub fn analyze(sql: &str) -> Ptr<pg_sys::Query> {
    let sql = super::text::encode(sql);
    // SAFETY: the parser's steps. The tree does not point into the text.
    unsafe {
        let mut raw = super::node::Items::from_raw(pg_sys::pg_parse_query(sql.as_ptr())).of_type::<pg_sys::RawStmt>();
        let query = raw.next().and_then(|raw| {
            Ptr::new(pg_sys::parse_analyze_fixedparams(raw.raw(), sql.as_ptr(), std::ptr::null(), 0, null_mut()))
        });
        query.expect("a statement")
    }
}

/// What rules, views and defaults make of a stored query, which stays as it is. Its tables stay locked.
pub fn rewrite(stored: Ptr<pg_sys::Query>) -> impl Iterator<Item = Ptr<pg_sys::Query>> {
    let query = stored.copy().raw();
    // SAFETY: the steps that the server takes with a function's body.
    unsafe {
        pg_sys::AcquireRewriteLocks(query, true, false);
        super::node::Items::from_raw(pg_sys::QueryRewrite(query)).of_type()
    }
}
