//! `stis_train`.

use std::time::Instant;

use super::arguments;
use crate::advise::Order;
use crate::capture::Pause;
use crate::learn;
use crate::pg::call::Call;
use crate::pg::sandbox::Outcome;

pub fn train(call: &Call) -> Outcome<()> {
    let (_pause, start) = (Pause::new(), Instant::now());
    crate::pg::require_writable("stis_train()")?;
    let budget_bytes = call.argument::<String>(0).as_deref().map(arguments::budget).transpose()?;
    let sources = arguments::sources(call.argument(1), call.argument(2))?;
    let order = Order { sources, is_own_traffic: false, budget_bytes, deadline: None };
    let (model, device) = learn::train(order, call.argument(3).unwrap_or(false))?;
    let (accuracy, proof) = (model.accuracy, model.proof);
    let timed = |figure: f64| (proof.timings > 0).then_some(figure);
    let measured = |figure: f64| (accuracy.samples > 0).then_some(figure);
    call.emit(&[
        &device,
        &start.elapsed().as_secs_f64(),
        &(accuracy.samples as i64),
        &measured(accuracy.cost_error),
        &measured(accuracy.hit_f1),
        &(model.experience.timings() as i64),
        &timed(proof.error),
        &timed(proof.planner_errors[0]),
    ]);
    Ok(())
}
