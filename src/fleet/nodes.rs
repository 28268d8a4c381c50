//! Lists the other servers, and asks them.

use pgrx::PgSqlErrorCode::ERRCODE_INSUFFICIENT_PRIVILEGE;
use pgrx::pg_sys::{self, Oid};

use crate::pg::datum::FromSql;
use crate::pg::foreign::Remote;
use crate::pg::report::Message;
use crate::pg::sandbox::{self, Outcome};
use crate::pg::{self, spi};

/// A shard is a server with a partition or a child of some table.
const NODES: &str = "
    SELECT s.srvname::text, min(t.oid), t.relnamespace = 'stis_standby'::regnamespace,
           has_server_privilege(s.oid, 'USAGE'), s.srvowner
    FROM pg_foreign_table f JOIN pg_class t ON t.oid = f.ftrelid JOIN pg_foreign_server s ON s.oid = f.ftserver
    JOIN pg_foreign_data_wrapper w ON w.oid = s.srvfdw JOIN pg_proc handler ON handler.oid = w.fdwhandler
    WHERE handler.proname = 'postgres_fdw_handler' AND t.relpersistence <> 't'
      AND (t.relnamespace = 'stis_standby'::regnamespace OR t.oid IN (SELECT inhrelid FROM pg_inherits))
    GROUP BY 1, 3, 4, 5 ORDER BY 3, 1";

pub struct Node {
    pub server: String,
    pub is_standby: bool,
    pub owner: Oid,
    /// Any of the server's.
    table: Oid,
    may_be_used: bool,
}

pub fn all() -> Outcome<Vec<Node>> {
    let node = |row: spi::Row| Node {
        server: row.get(0),
        table: row.get(1),
        is_standby: row.get(2),
        may_be_used: row.get(3),
        owner: row.get(4),
    };
    sandbox::neutral(pg::current_role(), || Ok(spi::map(NODES, &[], node)))
}

impl Node {
    /// The rows of a view or a call there, as JSON, which lets its release have other columns.
    pub fn ask(&self, source: &str) -> Outcome<Vec<String>> {
        sandbox::attempt(|| {
            self.query(&format!("SELECT pg_catalog.to_jsonb(answer) FROM {source} answer"), pg_sys::TEXTOID)
        })
    }

    /// With USAGE on the server, the caller could have made a foreign table for the same.
    pub fn query<T: FromSql + Default>(&self, sql: &str, type_oid: Oid) -> Outcome<Vec<T>> {
        let fault = || {
            Message::new(
                ERRCODE_INSUFFICIENT_PRIVILEGE,
                format!("permission denied for foreign server {}", self.server),
            )
        };
        let remote = Remote::through(self.table).filter(|_| self.may_be_used).ok_or_else(fault)?;
        Ok(remote.query(sql, &[type_oid], |row| row.get(0).unwrap_or_default()))
    }
}
