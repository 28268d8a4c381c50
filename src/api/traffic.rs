//! Implements `stis_workload` and `stis_reset`.

use itertools::Itertools;
use pgrx::pg_sys::Oid;

use crate::capture;
use crate::pg::function::ResultSet;
use crate::pg::sandbox::{self, PgResult};
use crate::pg::{self, catalog, parameters, text};

pub fn workload(rows: ResultSet) -> PgResult<()> {
    for entry in capture::visible_entries(capture::store().ok_or_else(capture::not_preloaded)?) {
        pg::check_for_interrupts();
        let Some(newest) = entry.samples.first() else { continue };
        let role = Oid::from(entry.identity.role);
        let column = |&(table, column): &(u32, i16)| catalog::column_name(table.into(), column);
        let updated = newest.updated_columns.iter().filter_map(column).unique().collect_vec();
        let with_values = entry.samples.iter().filter(|sample| !sample.parameters.is_empty());
        let values = with_values
            .filter_map(|sample| sandbox::as_role(role, || Ok(parameters::describe(sample))).ok())
            .unique()
            .collect_vec();
        let (total, recent) = (entry.total, entry.recent);
        rows.push(&[
            &(entry.identity.fingerprint as i64),
            &role,
            &text::decode(newest.text.trim_ascii()),
            &(total.calls as i64),
            &total.milliseconds,
            &(total.finished > 0.0).then(|| total.milliseconds / total.finished),
            &recent.calls,
            &recent.milliseconds,
            &(total.rows_written as i64),
            &updated,
            &values,
            &entry.query_id.map(|id| id.get().cast_signed()),
        ]);
    }
    Ok(())
}

pub fn reset() -> PgResult<()> {
    let database = pg::current_database().to_u32();
    capture::store().ok_or_else(capture::not_preloaded)?.forget(|identity| identity.database == database);
    Ok(())
}
