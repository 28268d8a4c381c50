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
    let trained = learn::train(Order { sources, is_own_traffic: false, budget_bytes, deadline: None })?;
    let accuracy = trained.model.accuracy;
    let measured = |figure: f64| (accuracy.samples > 0).then_some(figure);
    call.emit(&[
        &trained.place,
        &start.elapsed().as_secs_f64(),
        &(accuracy.samples as i64),
        &measured(accuracy.cost_error),
        &measured(accuracy.hit_f1),
    ]);
    Ok(())
}
