//! Implements `stis_status`, `stis_apply`, `stis_revert` and `stis_keep`.

use pgrx::pg_sys::Oid;

use crate::capture;
use crate::pg::function::ResultSet;
use crate::pg::report::Message;
use crate::pg::sandbox::PgResult;
use crate::pg::types::Timestamp;
use crate::settings;
use crate::worker::{requests, status};

pub fn status(rows: ResultSet) -> PgResult<()> {
    let store = capture::store();
    let worker = status::read()?;
    let model = crate::learn::models::summary()?;
    let statements = store.map(|store| capture::visible_entries(store).len() as i64);
    let losses = store.map(|store| store.losses());
    rows.push(&[
        &<&str>::from(settings::mode()),
        &worker.phase.name(),
        &worker.tuner,
        &worker.waiting_for,
        &worker.drift,
        &worker.last_look.map(Timestamp),
        &worker.last_review.map(Timestamp),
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

pub fn apply() -> PgResult<()> {
    requests::apply()
}

pub fn revert(index: Option<Oid>) -> PgResult<()> {
    requests::revert(required(index)?)
}

pub fn keep(index: Option<Oid>) -> PgResult<()> {
    requests::keep(required(index)?)
}

fn required(index: Option<Oid>) -> PgResult<Oid> {
    index.ok_or_else(|| Message::bad_argument("index", "it is NULL").hint("Pass a name from stis_indexes."))
}
