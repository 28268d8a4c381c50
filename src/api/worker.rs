//! `stis_status`, `stis_apply`, `stis_revert` and `stis_keep`.

use pgrx::pg_sys::Oid;

use crate::capture::{self, Pause};
use crate::pg::call::Call;
use crate::pg::report::Message;
use crate::pg::sandbox::Outcome;
use crate::settings;
use crate::worker::{requests, status};

pub fn status(call: &Call) -> Outcome<()> {
    let _pause = Pause::new();
    let (store, worker, model) = (capture::store(), status::read()?, crate::learn::models::summary()?);
    let statements = store.map(|store| capture::visible_entries(store).len() as i64);
    let losses = store.map(|store| store.losses());
    call.emit(&[
        &settings::mode().name(),
        &worker.activity,
        &worker.tuner,
        &worker.waiting_for,
        &worker.drift,
        &worker.last_look,
        &worker.last_review,
        &(worker.budget_bytes as i64),
        &(worker.used_bytes as i64),
        &(store.is_some() && settings::mode() != settings::Mode::Off),
        &statements,
        &(worker.expected_statements as i64),
        &(worker.skipped_statements as i64),
        &losses.map(|it| it.dropped as i64),
        &losses.map(|it| it.evicted as i64),
        &model.trained_at,
        &model.timings,
        &model.corrects,
        &model.device,
        &worker.training,
    ]);
    Ok(())
}

pub fn apply(_: &Call) -> Outcome<()> {
    requests::apply()
}

pub fn revert(call: &Call) -> Outcome<()> {
    let _pause = Pause::new();
    requests::revert(index(call)?)
}

pub fn keep(call: &Call) -> Outcome<()> {
    let _pause = Pause::new();
    requests::keep(index(call)?)
}

fn index(call: &Call) -> Outcome<Oid> {
    call.argument(0).ok_or_else(|| Message::bad_argument("index", "it is NULL").hint("Pass a name from stis_indexes."))
}
