//! Lists the other servers, and queries them.

use std::time::Duration;

use pgrx::PgSqlErrorCode::{ERRCODE_CONNECTION_FAILURE, ERRCODE_INSUFFICIENT_PRIVILEGE};
use pgrx::pg_sys::Oid;

use crate::pg::foreign::{self, Remote};
use crate::pg::report::Message;
use crate::pg::sandbox::{self, PgResult};
use crate::pg::types::FromSql;
use crate::pg::{self, alarm, spi};

pub const TIMEOUT: Duration = Duration::from_secs(10);

/// A shard is a server with a partition or a child of some table.
const NODES: &str = "
    SELECT s.srvname::text, min(t.oid), t.relnamespace = to_regnamespace('stis_standby'),
           has_server_privilege(s.oid, 'USAGE'), s.srvowner
    FROM pg_foreign_table f JOIN pg_class t ON t.oid = f.ftrelid JOIN pg_foreign_server s ON s.oid = f.ftserver
    JOIN pg_foreign_data_wrapper w ON w.oid = s.srvfdw JOIN pg_proc handler ON handler.oid = w.fdwhandler
    WHERE handler.proname = 'postgres_fdw_handler' AND t.relpersistence <> 't'
      AND (t.relnamespace = to_regnamespace('stis_standby') OR t.oid IN (SELECT inhrelid FROM pg_inherits))
    GROUP BY 1, 3, 4, 5 ORDER BY 3, 1";

pub struct RemoteServer {
    pub server: String,
    pub is_standby: bool,
    pub owner: Oid,
    /// Any of the server's foreign tables will do to connect through.
    table: Oid,
    may_be_used: bool,
}

pub fn all() -> PgResult<Vec<RemoteServer>> {
    let node = |row: spi::Row| RemoteServer {
        server: row.get(0),
        table: row.get(1),
        is_standby: row.get(2),
        may_be_used: row.get(3),
        owner: row.get(4),
    };
    sandbox::neutral(pg::current_role(), || Ok(spi::map(NODES, &[], node)))
}

impl RemoteServer {
    /// Returns the rows of a view or a call on the server as JSON, which lets its release have other columns. Once the
    /// server has shown that it is alive, it may take its time.
    pub fn ask(&self, source: &str) -> PgResult<Vec<String>> {
        in_time(|| sandbox::attempt(|| self.query::<bool>("SELECT true")))?;
        sandbox::attempt(|| self.query(&format!("SELECT pg_catalog.to_jsonb(answer) FROM {source} answer")))
    }

    /// With USAGE on the server, the caller could have made a foreign table for the same.
    pub fn query<T: FromSql + Default>(&self, sql: &str) -> PgResult<Vec<T>> {
        let Some(remote) = Remote::through(self.table) else { return Err(self.refusal()) };
        if !self.may_be_used {
            return Err(self.refusal());
        }
        let query = || remote.query(sql, &T::TYPES[..1], |row| row.get(0).unwrap_or_default());
        Ok(if self.is_standby { foreign::at_most_repeatable_read(query) } else { query() })
    }

    fn refusal(&self) -> Message {
        Message::new(ERRCODE_INSUFFICIENT_PRIVILEGE, format!("permission denied for foreign server {}", self.server))
    }
}

/// Limits an exchange with a node to `TIMEOUT`. `work` must roll back what an error breaks.
pub fn in_time<T>(work: impl FnOnce() -> PgResult<T>) -> PgResult<T> {
    let late = || Err(Message::new(ERRCODE_CONNECTION_FAILURE, format!("it did not answer in {TIMEOUT:?}")));
    alarm::within(TIMEOUT, || foreign::connecting_within(TIMEOUT, work)).unwrap_or_else(late)
}
