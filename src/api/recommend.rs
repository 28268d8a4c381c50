//! `stis_recommend`.

use std::time::{Duration, Instant};

use pgrx::pg_sys;

use super::arguments;
use crate::advise::{self, Order};
use crate::capture::Pause;
use crate::pg::call::Call;
use crate::pg::report::Message;
use crate::pg::sandbox::{self, Outcome};
use crate::pg::{self, spi};

pub fn recommend(call: &Call) -> Outcome<()> {
    let (_pause, start) = (Pause::new(), Instant::now());
    let budget_bytes = call.argument::<String>(0).as_deref().map(budget).transpose()?;
    call.argument::<String>(3).as_deref().map(check_method).transpose()?;
    let deadline = call.argument(4).map(time_limit).transpose()?.and_then(|limit| start.checked_add(limit));
    let queries = call.argument(1);
    let is_own_traffic = queries.is_none();
    let sources = arguments::sources(queries, call.argument(2))?;
    if sources.is_empty() && !is_own_traffic {
        Message::plain("no index to create: \"queries\" holds no statement with any calls").notice();
        return Ok(());
    }
    for (number, step) in (1_i32..).zip(advise::recommend(Order { sources, is_own_traffic, budget_bytes, deadline })?) {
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

fn budget(size: &str) -> Outcome<u64> {
    let hint = "Give a size such as '500MB' or '2 GB'.";
    let parse = || Ok(spi::single::<i64>("SELECT pg_size_bytes($1)", &[size]).unwrap_or(0));
    let bytes = sandbox::neutral(pg::current_role(), parse).map_err(|fault| fault.in_argument("budget").hint(hint))?;
    u64::try_from(bytes).map_err(|_| Message::bad_argument("budget", "it is negative").hint(hint))
}

fn check_method(method: &str) -> Outcome<()> {
    match method.trim().to_ascii_lowercase().as_str() {
        "auto" | "search" => Ok(()),
        "ddpg" => {
            let fault = Message::unsupported("\"ddpg\" needs a trained policy, and this version cannot train one");
            Err(fault.in_argument("method").hint("Use 'auto' or 'search'."))
        }
        _ => {
            Err(Message::bad_argument("method", format!("\"{method}\" is not a method"))
                .hint("Use 'auto' or 'search'."))
        }
    }
}

fn time_limit(interval: pg_sys::Interval) -> Outcome<Duration> {
    let days = f64::from(interval.month) * 30.0 + f64::from(interval.day);
    let limit =
        Duration::try_from_secs_f64(days * 86_400.0 + interval.time as f64 / 1e6).ok().filter(|it| !it.is_zero());
    limit.ok_or_else(|| {
        Message::bad_argument("time_limit", "it is not positive").hint("Give a time such as '30 s', or leave it out.")
    })
}
