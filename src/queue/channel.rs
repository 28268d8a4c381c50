//! Finding, making and dropping a channel's table, and the rights on it.
//!
//! The extension's owner owns every such table, so no one else can alter one. Whoever uses a name first gets all the
//! rights on it, and can grant them.

use std::ffi::CStr;
use std::ops::Deref;

use pgrx::PgSqlErrorCode::*;
use pgrx::pg_sys::{self, Oid};

use super::row::SCHEMA;
use crate::capture::Pause;
use crate::pg::report::Message;
use crate::pg::sandbox::{self, Outcome};
use crate::pg::table::{self, Access, Table};
use crate::pg::{self, catalog, locks, spi, text};

const CHANNELS: &CStr = c"stis_channel";
const LONGEST_NAME: usize = pg_sys::NAMEDATALEN as usize - 1;
const MOST_CHANNELS: usize = 10_000;

/// In lower case, as SQL reads it after LISTEN or GRANT.
pub struct Name(String);

#[derive(Clone, Copy)]
pub enum Right {
    Send,
    Take,
    /// Either of those.
    Use,
    Read,
    Manage,
}

pub struct Channel(Table);

impl Name {
    pub fn new(name: Option<String>) -> Outcome<Self> {
        let name = name.unwrap_or_default().trim_ascii().to_ascii_lowercase();
        let fault = match text::encode(&name).count_bytes() {
            1..=LONGEST_NAME => return Ok(Self(name)),
            0 => Message::new(ERRCODE_INVALID_PARAMETER_VALUE, "it is empty"),
            bytes => {
                Message::new(ERRCODE_NAME_TOO_LONG, format!("it has {bytes} bytes, and the limit is {LONGEST_NAME}"))
            }
        };
        Err(fault.in_argument("channel").hint("Give a short name, such as 'uplink'."))
    }

    pub fn find(&self) -> Option<Oid> {
        catalog::relation_named(CHANNELS, &text::encode(&self.0))
    }

    pub fn require(&self) -> Outcome<Oid> {
        let fault = || Message::new(ERRCODE_UNDEFINED_OBJECT, format!("channel \"{}\" does not exist", self.0));
        self.find().ok_or_else(|| fault().hint("The view stis_queue lists the channels."))
    }

    /// A second maker waits for the first one's transaction, and then finds its table.
    fn make(&self) -> Outcome<Oid> {
        let _pause = Pause::new();
        locks::claim_name(&self.0);
        if let Some(made) = self.find() {
            return Ok(made);
        }
        if all()?.len() >= MOST_CHANNELS {
            let fault = format!("the database has {MOST_CHANNELS} channels, which is the limit");
            return Err(
                Message::new(ERRCODE_PROGRAM_LIMIT_EXCEEDED, fault).hint("Use classes, or stis_drop_channel().")
            );
        }
        let table = format!("stis_channel.{}", text::quote_identifier(&self.0));
        let (caller, prefix) = (catalog::role_name(pg::current_role()), format!("channel_{:016x}", fastrand::u64(..)));
        // The keys get names that no channel will want. Room on each page lets a lease leave the indexes alone.
        let sql = format!(
            "CREATE TABLE {table} (LIKE stis_internal.stis_channel_template INCLUDING STORAGE,
                 CONSTRAINT {prefix}_id PRIMARY KEY (id), CONSTRAINT {prefix}_shelf UNIQUE (shelf, id))
                 USING heap WITH (fillfactor = 90, autovacuum_vacuum_scale_factor = 0.02);
             COMMENT ON TABLE {table} IS 'A channel of stis_send(). Its privileges are the rights on the channel.';
             GRANT SELECT, INSERT, DELETE, TRUNCATE ON {table} TO {caller} WITH GRANT OPTION"
        );
        catalog::with_own_table("stis_channel_template", || spi::change(&sql, &[], |_| ()))?;
        self.require()
    }
}

impl Right {
    pub fn is_held(self, table: Oid) -> bool {
        let has = |mode| catalog::has_privilege(table, mode);
        match self {
            Self::Send => has(pg_sys::ACL_INSERT),
            Self::Take => has(pg_sys::ACL_SELECT) && has(pg_sys::ACL_DELETE),
            Self::Use => has(pg_sys::ACL_INSERT) || has(pg_sys::ACL_SELECT),
            Self::Read => has(pg_sys::ACL_SELECT),
            Self::Manage => has(pg_sys::ACL_TRUNCATE),
        }
    }

    pub fn require(self, table: Oid) -> Outcome<()> {
        // One that has just been dropped is for the caller to notice.
        if self.is_held(table) || catalog::relation(table).is_none() {
            return Ok(());
        }
        let privileges = ["INSERT", "SELECT, DELETE", "INSERT", "SELECT", "TRUNCATE"][self as usize];
        let (full_name, caller) =
            (catalog::relation_name(table).unwrap_or_default(), catalog::role_name(pg::current_role()));
        Err(Message::new(
            ERRCODE_INSUFFICIENT_PRIVILEGE,
            format!("permission denied for channel \"{}\"", name_of(table)),
        )
        .hint(format!("Its first user can run: GRANT {privileges} ON {full_name} TO {caller}")))
    }
}

impl Channel {
    /// `None` if it has been dropped. It checks no rights.
    pub fn open(table: Oid, access: Access) -> Option<Self> {
        Table::open(table, &SCHEMA, access).map(Self)
    }

    /// For going through many: it keeps no lock or memory, and one that is locked or altered is only a value.
    pub fn glance<T>(table: Oid, read: impl FnOnce(&Self) -> T) -> Outcome<Option<T>> {
        sandbox::as_role(pg::current_role(), || Ok(Self::open(table, Access::Read).map(|channel| read(&channel))))
    }

    pub fn find_or_make(name: &Name, right: Right, access: Access) -> Outcome<Self> {
        loop {
            let table = name.find().map_or_else(|| name.make(), Ok)?;
            right.require(table)?;
            if let Some(channel) = Self::open(table, access) {
                return Ok(channel);
            }
        }
    }

    pub fn drop_named(name: &Name) -> Outcome<()> {
        let table = name.require()?;
        Right::Manage.require(table)?;
        locks::keep_everyone_out_of(table);
        let Some(full_name) = catalog::relation_name(table) else { return name.require().map(drop) };
        catalog::with_own_table("stis_channel_template", || {
            drop(spi::change(&format!("DROP TABLE {full_name}"), &[], |_| ()))
        })
    }
}

impl Deref for Channel {
    type Target = Table;

    fn deref(&self) -> &Table {
        &self.0
    }
}

pub fn altered(table: Oid) -> Message {
    let fault = format!("the table of channel \"{}\" has been altered", name_of(table));
    Message::new(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, fault)
        .hint("It needs its own columns and keys, and can have no other index than a plain btree.")
}

/// Ids are unique among all the channels of a database.
pub fn new_ids() -> impl FnMut() -> i64 {
    let sequence = catalog::relation_named(c"stis_internal", c"stis_item_ids").unwrap_or(Oid::INVALID);
    move || table::next_value(sequence)
}

pub fn name_of(table: Oid) -> String {
    catalog::relation(table).map(|row| catalog::name_of(&row.relname)).unwrap_or_default()
}

/// By name.
pub fn all() -> Outcome<Vec<Oid>> {
    let sql = "SELECT t.oid FROM pg_depend d JOIN pg_class t ON (t.tableoid, t.oid) = (d.classid, d.objid)
               WHERE (d.refclassid, d.refobjid) = ('pg_namespace'::regclass, 'stis_channel'::regnamespace)
                 AND t.relkind = 'r' ORDER BY t.relname";
    sandbox::neutral(pg::current_role(), || {
        sandbox::see_latest_commits();
        Ok(spi::map(sql, &[], |row| row.get(0)))
    })
}

pub fn is_channel(table: Oid) -> bool {
    catalog::relation(table).is_some_and(|row| catalog::schema_name(row.relnamespace).as_bytes() == CHANNELS.to_bytes())
}
