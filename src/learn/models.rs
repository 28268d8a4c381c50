//! Reads and writes the table `stis_models`.

use learning::{Loaded, Model};

use crate::pg::report::Message;
use crate::pg::sandbox::{self, PgResult};
use crate::pg::types::{Bytes, Timestamp};
use crate::pg::{self, catalog, spi};

const MODELS: &str = "stis_internal.stis_models";

#[derive(Default)]
pub struct Summary {
    pub device: Option<String>,
    pub trained_at: Option<Timestamp>,
    pub timings: Option<i64>,
    pub corrects: Option<bool>,
}

fn select<T>(columns: &str, condition: &str, read: impl FnMut(spi::Row) -> T) -> PgResult<Option<T>> {
    let sql = format!("SELECT {columns} FROM {MODELS} WHERE kind = 'index' AND {condition} ORDER BY trained_at");
    // The caller may use the model without the right to read it.
    sandbox::neutral(pg::current_role(), || catalog::with_own_table("stis_models", || spi::map(&sql, &[], read).pop()))
}

/// Loads the index model. A model that cannot be read counts as none, and raises a notice.
pub fn load() -> PgResult<Option<Loaded>> {
    load_where("true")
}

/// Loads the index model only if it has timings, which saves reading any other.
pub fn load_timed() -> PgResult<Option<Loaded>> {
    load_where("(timings > 0 OR corrects)")
}

fn load_where(condition: &str) -> PgResult<Option<Loaded>> {
    let model = select("model", condition, |row| Loaded::from_bytes(&row.get::<Bytes>(0).0))?;
    if let Some(Err(cause)) = &model {
        Message::plain(format!("the index model cannot be read: {cause}")).hint("stis_train() replaces it.").notice();
    }
    Ok(model.and_then(Result::ok))
}

/// Returns a number that changes whenever the model does.
pub fn stamp() -> PgResult<Option<i64>> {
    select("xmin::text::int8", "true", |row| row.get(0))
}

pub fn summary() -> PgResult<Summary> {
    Ok(select("device, trained_at, timings, corrects", "true", |row| Summary {
        device: row.optional(0),
        trained_at: row.optional(1),
        timings: row.optional(2),
        corrects: row.optional(3),
    })?
    .unwrap_or_default())
}

/// Replaces the stored model. An old model that cannot be read is set aside, since another release may know its format.
pub fn store(model: &Model, device: &str) -> PgResult<()> {
    let is_unreadable =
        select("model", "true", |row| Loaded::from_bytes(&row.get::<Bytes>(0).0).is_err())? == Some(true);
    let sql = format!(
        "WITH replaced AS (DELETE FROM {MODELS} WHERE kind = CASE WHEN $1 THEN 'unreadable index' ELSE 'index' END),
              set_aside AS (UPDATE {MODELS} SET kind = 'unreadable index' WHERE kind = 'index' AND $1)
         INSERT INTO {MODELS} (kind, device, timings, corrects, model) VALUES ('index', $2, $3, $4, $5)"
    );
    let timings = model.history.timings() as i64;
    let corrects = model.corrects();
    let bytes = model.to_bytes();
    catalog::with_own_table("stis_models", || {
        spi::run(&sql, &[&is_unreadable, &device, &timings, &corrects, &&bytes[..]])
    })
}
