//! The file that carries a database's `Memory` from one tuner to the next. It is not synced: a torn one is started anew.

use std::fs;

use pgrx::PgSqlErrorCode;
use pgrx::pg_sys::Oid;
use tuning::memory::{FORMAT, Memory};

use crate::pg::report::Message;
use crate::pg::{self, sandbox::Outcome};

fn path(database: Oid) -> String {
    format!("pg_stat/stis.{}.worker", database.to_u32())
}

pub fn load() -> Memory {
    fs::read(path(pg::current_database())).ok().and_then(|bytes| FORMAT.decode(&bytes).ok()).unwrap_or_default()
}

pub fn save(memory: &Memory) -> Outcome<()> {
    let path = path(pg::current_database());
    let unfinished = format!("{path}.tmp");
    let written = fs::write(&unfinished, FORMAT.encode(memory)).and_then(|()| fs::rename(unfinished, &path));
    written
        .map_err(|cause| Message::new(PgSqlErrorCode::ERRCODE_IO_ERROR, format!("could not write \"{path}\": {cause}")))
}

pub fn remove(database: Oid) {
    // Most databases have none.
    let _ = fs::remove_file(path(database));
}
