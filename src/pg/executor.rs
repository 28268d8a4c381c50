//! Takes the server's own steps from a text to a query, and from a plan to its rows or its description.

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
    // SAFETY: a portal takes the same steps. The snapshot is the caller's, and after an error the rollback frees
    // everything.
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

/// Analyses one statement without parameters. Its tables stay locked.
pub fn analyze(sql: &str) -> Ptr<pg_sys::Query> {
    let sql = super::text::encode(sql);
    // SAFETY: the server takes the same steps with a statement. The tree does not point into the text.
    unsafe {
        let mut raw = super::node::Items::from_raw(pg_sys::pg_parse_query(sql.as_ptr())).of_type::<pg_sys::RawStmt>();
        let query = raw.next().and_then(|raw| {
            Ptr::new(pg_sys::parse_analyze_fixedparams(raw.raw(), sql.as_ptr(), std::ptr::null(), 0, null_mut()))
        });
        query.expect("a statement")
    }
}

/// Returns what rules, views and defaults make of a query that is fresh from the parser.
pub fn rewrite(query: Ptr<pg_sys::Query>) -> impl Iterator<Item = Ptr<pg_sys::Query>> + Clone {
    // SAFETY: the rewriter takes an analysed query, and returns a list of them.
    unsafe { super::node::Items::from_raw(pg_sys::QueryRewrite(query.raw())) }.of_type()
}

/// Rewrites a copy of a query from the catalog, which stays as it is. Its tables stay locked.
pub fn rewrite_stored(stored: Ptr<pg_sys::Query>) -> impl Iterator<Item = Ptr<pg_sys::Query>> {
    let query = stored.copy();
    // SAFETY: the server takes this step with a function's body.
    unsafe { pg_sys::AcquireRewriteLocks(query.raw(), true, false) };
    rewrite(query)
}

pub fn plan(
    rewritten: Ptr<pg_sys::Query>,
    text: &CStr,
    options: u32,
    values: pg_sys::ParamListInfo,
) -> Ptr<pg_sys::PlannedStmt> {
    // SAFETY: the planner takes a rewritten query.
    unsafe { Ptr::new(pg_sys::planner(rewritten.raw(), text.as_ptr(), options as i32, values)) }.expect("a plan")
}

/// Returns the first `limit` bytes of the query's SQL, in the database's encoding.
pub fn deparse(query: Ptr<pg_sys::Query>, limit: usize) -> Vec<u8> {
    // SAFETY: deparsing scribbles on its input, which is a copy.
    let text = unsafe { CStr::from_ptr(pg_sys::pg_get_querydef(query.copy().raw(), false)) }.to_bytes();
    text[..text.len().min(limit)].to_vec()
}
