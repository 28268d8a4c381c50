//! Implements `stis_recommend`.

use std::time::Instant;

use pgrx::PgSqlErrorCode::ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE;
use pgrx::pg_sys::Interval;

use super::arguments;
use crate::advise::{self, AdviceMethod, AdviceRequest};
use crate::learn::models;
use crate::pg::function::ResultSet;
use crate::pg::report::Message;
use crate::pg::sandbox::PgResult;
use crate::pg::types::Array;

pub fn recommend(
    budget: Option<String>,
    queries: Option<Array<String>>,
    calls: Option<Array<f64>>,
    method: Option<String>,
    time_limit: Option<Interval>,
    rows: ResultSet,
) -> PgResult<()> {
    let start = Instant::now();
    let budget_bytes = budget.as_deref().map(arguments::budget).transpose()?;
    let method = method_named(method.as_deref().unwrap_or("auto"))?;
    let model = models::load()?;
    if method == AdviceMethod::Ddpg && model.is_none() {
        let fault = Message::new(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, "\"ddpg\" needs a trained policy");
        return Err(fault.in_argument("method").hint("Call stis_train() first."));
    }
    let deadline = time_limit
        .map(|it| arguments::duration("time_limit", it))
        .transpose()?
        .and_then(|limit| start.checked_add(limit));
    let is_own_traffic = queries.is_none();
    let sources = arguments::sources(queries, calls)?;
    if sources.is_empty() && !is_own_traffic {
        Message::plain("no index to create: \"queries\" holds no statement with any calls").notice();
        return Ok(());
    }
    for (number, step) in (1_i32..).zip(advise::recommend(
        AdviceRequest { sources, is_own_traffic, budget_bytes, deadline },
        method,
        model,
    )?) {
        rows.push(&[
            &number,
            &<&str>::from(step.action),
            &step.ddl,
            &step.table_name,
            &step.size_bytes,
            &step.time_saved,
            &step.statements,
            &step.reason,
        ]);
    }
    Ok(())
}

fn method_named(name: &str) -> PgResult<AdviceMethod> {
    match name.trim().to_ascii_lowercase().as_str() {
        "auto" => Ok(AdviceMethod::Auto),
        "search" => Ok(AdviceMethod::Search),
        "ddpg" => Ok(AdviceMethod::Ddpg),
        _ => Err(Message::bad_argument("method", format!("\"{name}\" is not a method"))
            .hint("Use 'auto', 'search' or 'ddpg'.")),
    }
}
