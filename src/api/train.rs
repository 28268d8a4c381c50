//! Implements `stis_train`.

use std::time::Instant;

use super::arguments;
use crate::advise::AdviceRequest;
use crate::learn;
use crate::pg::function::ResultSet;
use crate::pg::sandbox::PgResult;
use crate::pg::types::Array;

pub fn train(
    budget: Option<String>,
    queries: Option<Array<String>>,
    calls: Option<Array<f64>>,
    measure: Option<bool>,
    rows: ResultSet,
) -> PgResult<()> {
    let start = Instant::now();
    crate::pg::require_writable("stis_train()")?;
    let budget_bytes = budget.as_deref().map(arguments::budget).transpose()?;
    let sources = arguments::sources(queries, calls)?;
    let request = AdviceRequest { sources, is_own_traffic: false, budget_bytes, deadline: None };
    let (model, device) = learn::train(request, measure.unwrap_or(false))?;
    let (accuracy, validation) = (model.accuracy, model.validation);
    let timed = |figure: f64| (validation.timings > 0).then_some(figure);
    let measured = |figure: f64| (accuracy.samples > 0).then_some(figure);
    rows.push(&[
        &device,
        &start.elapsed().as_secs_f64(),
        &(accuracy.samples as i64),
        &measured(accuracy.cost_error),
        &measured(accuracy.hit_f1),
        &(model.history.timings() as i64),
        &timed(validation.error),
        &timed(validation.planner_errors[0]),
    ]);
    Ok(())
}
