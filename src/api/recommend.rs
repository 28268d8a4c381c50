//! `stis_recommend`.

use std::time::Instant;

use pgrx::PgSqlErrorCode::ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE;

use super::arguments;
use crate::advise::{self, Method, Order};
use crate::capture::Pause;
use crate::learn::models;
use crate::pg::call::Call;
use crate::pg::report::Message;
use crate::pg::sandbox::Outcome;

pub fn recommend(call: &Call) -> Outcome<()> {
    let (_pause, start) = (Pause::new(), Instant::now());
    let budget_bytes = call.argument::<String>(0).as_deref().map(arguments::budget).transpose()?;
    let (method, model) = (method(call.argument::<String>(3).as_deref().unwrap_or("auto"))?, models::load()?);
    if method == Method::Ddpg && model.is_none() {
        let fault = Message::new(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, "\"ddpg\" needs a trained policy");
        return Err(fault.in_argument("method").hint("Call stis_train() first."));
    }
    let deadline = call
        .argument(4)
        .map(|it| arguments::duration("time_limit", it))
        .transpose()?
        .and_then(|limit| start.checked_add(limit));
    let queries = call.argument(1);
    let is_own_traffic = queries.is_none();
    let sources = arguments::sources(queries, call.argument(2))?;
    if sources.is_empty() && !is_own_traffic {
        Message::plain("no index to create: \"queries\" holds no statement with any calls").notice();
        return Ok(());
    }
    for (number, step) in
        (1_i32..).zip(advise::recommend(Order { sources, is_own_traffic, budget_bytes, deadline }, method, model)?)
    {
        call.emit(&[
            &number,
            &step.action,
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

fn method(name: &str) -> Outcome<Method> {
    match name.trim().to_ascii_lowercase().as_str() {
        "auto" => Ok(Method::Auto),
        "search" => Ok(Method::Search),
        "ddpg" => Ok(Method::Ddpg),
        _ => Err(Message::bad_argument("method", format!("\"{name}\" is not a method"))
            .hint("Use 'auto', 'search' or 'ddpg'.")),
    }
}
