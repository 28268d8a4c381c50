//! Runs SQL that stis wrote on a postgres_fdw table's server, with that wrapper's connection, user mapping and
//! transaction. The wrapper has no call for that, so it is handed a plan such as it makes for an aggregate that it
//! pushes down.

use std::ptr::null_mut;
use std::time::Duration;

use pgrx::pg_sys::{self, NodeTag, Oid};

use super::node::{Items, Ptr, make_list};
use super::types::{self, FromSql};
use super::{catalog, executor, text, version};

const ROWS_A_FETCH: i32 = 10_000;

#[derive(Clone, Copy)]
pub struct Remote {
    table: Oid,
    server: Oid,
    options: *mut pg_sys::List,
}

pub struct RemoteRow(Ptr<pg_sys::TupleTableSlot>);

impl Remote {
    /// Returns `None` if the foreign table has another wrapper, or its columns have other names on the remote server.
    pub fn of(table: Oid) -> Option<Self> {
        let is_renamed = |column| {
            // SAFETY: the look-up takes only plain values.
            let options = unsafe { pg_sys::GetForeignColumnOptions(table, column) };
            option(options, "column_name").is_some_and(|name| Some(name) != catalog::column_name(table, column))
        };
        let remote = Self::through(table)?;
        let column_count = catalog::relation(table).map_or(0, |row| row.relnatts);
        if (1..=column_count).any(is_renamed) { None } else { Some(remote) }
    }

    /// Does what `of` does but ignores the columns, for callers that need only the table's server.
    pub fn through(table: Oid) -> Option<Self> {
        catalog::lock(table);
        // SAFETY: these catalog look-ups raise rather than return null.
        unsafe {
            let foreign = *pg_sys::GetForeignTable(table);
            let handler =
                (*pg_sys::GetForeignDataWrapper((*pg_sys::GetForeignServer(foreign.serverid)).fdwid)).fdwhandler;
            let is_postgres = catalog::extension(c"postgres_fdw")
                == Some(catalog::extension_of(pg_sys::ProcedureRelationId, handler));
            is_postgres.then_some(Self { table, server: foreign.serverid, options: foreign.options })
        }
    }

    pub fn table(self) -> Oid {
        self.table
    }

    /// Returns the table's name on the remote server, quoted and with its schema.
    pub fn name(self) -> String {
        let row = catalog::relation(self.table).expect("it is locked");
        // SAFETY: the schema exists, since it holds a locked table.
        let schema = unsafe { text::read(pg_sys::get_namespace_name(row.relnamespace)) }.unwrap_or_default();
        let parts = [("schema_name", schema), ("table_name", catalog::name_of(&row.relname))];
        parts.map(|(key, own)| text::quote_identifier(&option(self.options, key).unwrap_or(own))).join(".")
    }

    /// `types` are those of the result's columns. No rights on the table are checked.
    pub fn query<T>(self, sql: &str, types: &[Oid], mut read: impl FnMut(RemoteRow) -> T) -> Vec<T> {
        let sql = text::encode(sql);
        let mut rows = Vec::new();
        let numbered = || (1_i16..).zip(types.iter().copied());
        // SAFETY: the plan is complete, with the private list that postgres_fdw.c's FdwScanPrivateIndex lays out. After
        // an error the abort frees it.
        unsafe {
            let target = |(number, type_oid)| {
                let column = pg_sys::makeVar(pg_sys::INDEX_VAR, number, type_oid, -1, Oid::INVALID, 0);
                Ptr::new(pg_sys::makeTargetEntry(column.cast(), number, null_mut(), false))
            };
            let targets = make_list(numbered().filter_map(target));
            // EXPLAIN follows each column here, to what the scan returns.
            let returned = make_list(numbered().filter_map(|(number, type_oid)| {
                let value = pg_sys::makeNullConst(type_oid, -1, Oid::INVALID);
                Ptr::new(pg_sys::makeTargetEntry(value.cast(), number, null_mut(), false))
            }));
            let retrieved = numbered().fold(null_mut(), |list, (number, _)| pg_sys::lappend_int(list, number.into()));
            let private: [*mut pg_sys::Node; 3] = [
                pg_sys::makeString(sql.as_ptr().cast_mut()).cast(),
                retrieved.cast(),
                pg_sys::makeInteger(ROWS_A_FETCH).cast(),
            ];
            let plan = pg_sys::Plan { type_: NodeTag::T_ForeignScan, targetlist: targets, ..Default::default() };
            let scan = pg_sys::ForeignScan {
                scan: pg_sys::Scan { plan, scanrelid: 0 },
                operation: pg_sys::CmdType::CMD_SELECT,
                fs_server: self.server,
                fdw_private: make_list(private.into_iter().filter_map(|node| Ptr::new(node))),
                fdw_scan_tlist: returned,
                ..Default::default()
            };
            let entry = pg_sys::RangeTblEntry {
                type_: NodeTag::T_RangeTblEntry,
                relid: self.table,
                eref: pg_sys::makeAlias(c"remote".as_ptr(), null_mut()),
                relkind: pg_sys::RELKIND_FOREIGN_TABLE as _,
                rellockmode: pg_sys::AccessShareLock as _,
                ..Default::default()
            };
            let statement = pg_sys::PlannedStmt {
                type_: NodeTag::T_PlannedStmt,
                commandType: pg_sys::CmdType::CMD_SELECT,
                planTree: Ptr::allocate(version::over_first_entry(scan)).raw().cast(),
                rtable: make_list([Ptr::allocate(entry)]),
                ..Default::default()
            };
            executor::with_executor(Ptr::allocate(statement), &sql, null_mut(), |query| {
                while let Some(slot) = Ptr::new(pg_sys::ExecProcNode(query.planstate))
                    .filter(|slot| slot.tts_flags & pg_sys::TTS_FLAG_EMPTY as u16 == 0)
                {
                    pg_sys::slot_getallattrs(slot.raw());
                    rows.push(read(RemoteRow(slot)));
                }
            });
        }
        rows
    }
}

impl RemoteRow {
    pub fn get<T: FromSql>(&self, column: usize) -> Option<T> {
        assert!(column < self.0.tts_nvalid as usize);
        let columns = self.0.at(|it| it.tts_tupleDescriptor).expect("a descriptor");
        types::require_among(T::TYPES, version::attribute(columns, column).atttypid);
        // SAFETY: the column and its type have just been checked.
        unsafe { (!*self.0.tts_isnull.add(column)).then(|| T::from_sql(*self.0.tts_values.add(column))) }
    }
}

fn option(options: *mut pg_sys::List, name: &str) -> Option<String> {
    // SAFETY: the list of options comes from the catalog, and its values are strings.
    unsafe {
        let has_name = |option: &Ptr<pg_sys::DefElem>| {
            option.string(|it| it.defname).is_some_and(|it| it.to_bytes() == name.as_bytes())
        };
        text::read(pg_sys::defGetString(Items::from_raw(options).of_type().find(has_name)?.raw()))
    }
}

/// Limits libpq's wait for a new connection, where the server's options do not. Until 16 no cancel ends that wait.
pub fn connecting_within<T>(limit: Duration, work: impl FnOnce() -> T) -> T {
    const VARIABLE: &str = "PGCONNECT_TIMEOUT";
    if std::env::var_os(VARIABLE).is_some() {
        return work();
    }
    // SAFETY: a backend has one thread.
    let _unset = unsafe {
        std::env::set_var(VARIABLE, limit.as_secs().to_string());
        scopeguard::guard((), |()| std::env::remove_var(VARIABLE))
    };
    work()
}

/// postgres_fdw passes SERIALIZABLE on to the other server, and a standby refuses that.
pub fn at_most_repeatable_read<T>(work: impl FnOnce() -> T) -> T {
    // SAFETY: only this thread writes the level. Both levels keep the snapshot that the transaction has, and its
    // predicate locks do not depend on the variable.
    let _restore = unsafe {
        let level =
            (&raw mut pg_sys::XactIsoLevel).replace(pg_sys::XactIsoLevel.min(pg_sys::XACT_REPEATABLE_READ as i32));
        scopeguard::guard(level, |level| pg_sys::XactIsoLevel = level)
    };
    work()
}
