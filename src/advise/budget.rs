//! Says how much space stis's indexes may take, and how much they do.

use advisor::NAME_PREFIX;
use advisor::size::PAGE_BYTES;

use crate::pg::sandbox::{self, PgResult};
use crate::pg::{self, catalog, spi};
use crate::settings;

const LEAST_DEFAULT: u64 = 64 << 20;

/// Returns `stis.budget`. The default goes by the table sizes that the last vacuum saw, which takes no locks.
pub fn whole() -> PgResult<u64> {
    if let Some(bytes) = settings::budget_bytes() {
        return Ok(bytes);
    }
    let sql = "SELECT sum(t.relpages + coalesce(toast.relpages, 0))::int8 * current_setting('block_size')::int8
               FROM pg_class t LEFT JOIN pg_class toast ON toast.oid = t.reltoastrelid
               WHERE t.relkind IN ('r', 'm') AND t.oid >= 16384 AND t.relpersistence <> 't'";
    let tables = sandbox::neutral(pg::current_role(), || Ok(spi::single::<i64>(sql, &[])))?;
    Ok((tables.unwrap_or(0) as u64 / 2).max(LEAST_DEFAULT))
}

/// Adds up the worker's indexes, those that were kept, and those of manual advice. An index that someone has locked
/// gets its size from the last vacuum.
pub fn used() -> PgResult<u64> {
    let sql = "SELECT x.oid, x.relpages FROM pg_class x JOIN pg_index i ON i.indexrelid = x.oid
               WHERE starts_with(x.relname, $1) AND x.relkind = 'i' AND x.relpersistence <> 't' AND i.indisvalid
                 AND NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = (x.tableoid, i.indrelid, 'e'))";
    let pages = |row: spi::Row| u64::from(catalog::pages_if_free(row.get(0)).unwrap_or(row.get::<i32>(1) as u32));
    sandbox::neutral(pg::current_role(), || {
        Ok(spi::map(sql, &[&NAME_PREFIX], pages).into_iter().sum::<u64>() * PAGE_BYTES)
    })
}
