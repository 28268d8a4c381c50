//! Finds, makes and drops a channel's table, and checks the rights on it.
//!
//! The database's owner owns every such table, and so can dump, restore and drop it. The role that makes one gets the
//! rights to use it, and can grant them.

use std::ffi::CStr;
use std::ops::Deref;

use pgrx::PgSqlErrorCode::*;
use pgrx::pg_sys::{self, Oid};

use super::grants;
use super::row::SCHEMA;
use crate::capture::Pause;
use crate::pg::report::Message;
use crate::pg::sandbox::{self, PgResult};
use crate::pg::table::{Access, DirectTable};
use crate::pg::{self, catalog, locks, spi, text};

pub const CHANNELS: &CStr = c"stis_channel";
const TEMPLATE: &str = "stis_internal.stis_channel_template";
const LONGEST_NAME: usize = pg_sys::NAMEDATALEN as usize - 1;
const MOST_CHANNELS: usize = 10_000;

const ALL: &str = "
    SELECT t.oid FROM pg_depend d JOIN pg_class t ON (t.tableoid, t.oid) = (d.classid, d.objid)
    WHERE (d.refclassid, d.refobjid) = ('pg_namespace'::regclass, to_regnamespace('stis_channel'))
      AND t.relkind IN ('r', 'm') ORDER BY t.relname";

/// A channel's name is in lower case, as SQL reads it after LISTEN or GRANT.
pub struct Name(String);

#[derive(Clone, Copy)]
pub enum Right {
    Send,
    Take,
    /// The role may either send to the channel or read it.
    Use,
    Read,
    Manage,
}

pub struct Channel(DirectTable);

impl Name {
    pub fn new(name: Option<String>) -> PgResult<Self> {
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

    pub fn require(&self) -> PgResult<Oid> {
        let fault = || Message::new(ERRCODE_UNDEFINED_OBJECT, format!("channel \"{}\" does not exist", self.0));
        self.find().ok_or_else(|| fault().hint("The view stis_queue lists the channels."))
    }

    /// A second maker waits for the first one's transaction, and then finds its table.
    fn make(&self) -> PgResult<Oid> {
        let _pause = Pause::new();
        self.require_right_to_make()?;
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
        let caller = catalog::role_name(pg::current_role());
        let prefix = format!("channel_{:016x}", fastrand::u64(..));
        let create = || {
            // Room on each page lets a lease leave the indexes alone.
            let storage = "USING heap WITH (fillfactor = 90, autovacuum_vacuum_scale_factor = 0.02)";
            // A new table would halt each subscriber that lacks it. The keys get names that no channel will want.
            let sql = if !spi::finds_any("SELECT FROM pg_publication WHERE puballtables", &[]) {
                format!(
                    "CREATE TABLE {table} (LIKE {TEMPLATE} INCLUDING STORAGE,
                         CONSTRAINT {prefix}_id PRIMARY KEY (id), CONSTRAINT {prefix}_shelf UNIQUE (shelf, id)) {storage}"
                )
            } else {
                let columns = format!(
                    "SELECT string_agg(attname || ' ' || atttypid::regtype, ', ' ORDER BY attnum) FROM pg_attribute
                     WHERE attrelid = '{TEMPLATE}'::regclass AND attnum > 0"
                );
                let name = text::quote_literal(&table);
                let columns = spi::single::<String>(&columns, &[]).unwrap_or_default();
                format!(
                    "CREATE MATERIALIZED VIEW {table} {storage} AS SELECT * FROM stis_internal.stis_stored_rows({name}) AS ({columns})"
                )
            };
            spi::run(&sql, &[])
        };
        catalog::with_own_table("stis_channel_template", create)?;

        // The schema's owner could point the name elsewhere meanwhile, so the rest is done with only its rights.
        let made = self.require()?;
        let owner = pg_sys::ROLE_PG_DATABASE_OWNER.into();
        assert!(
            catalog::relation(made).is_some_and(|row| catalog::is_own_schema(row.relnamespace)),
            "the schema was renamed"
        );
        sandbox::with_rights_of(pg_sys::BOOTSTRAP_SUPERUSERID.into(), || catalog::change_owner(made, owner));
        let kind = kind_of(made);
        let privileges = grants::PRIVILEGES.join(", ");
        let mut sql = format!(
            "COMMENT ON {kind} {table} IS 'A channel of stis_send(). Its privileges are the rights on the channel.';
             GRANT {privileges} ON {table} TO {caller} WITH GRANT OPTION;"
        );
        if kind != "TABLE" {
            sql += &format!(
                "ALTER {kind} {table} ALTER payload SET STORAGE EXTERNAL;
                 CREATE UNIQUE INDEX {prefix}_id ON {table} (id); CREATE UNIQUE INDEX {prefix}_shelf ON {table} (shelf, id)"
            );
        }
        sandbox::as_owner(owner, || spi::run(&sql, &[]));
        Ok(made)
    }

    fn require_right_to_make(&self) -> PgResult<()> {
        let sql = "SELECT has_schema_privilege('stis_channel', 'CREATE')";
        if sandbox::neutral(pg::current_role(), || Ok(spi::single(sql, &[])))? == Some(true) {
            return Ok(());
        }
        let caller = catalog::role_name(pg::current_role());
        Err(Message::new(ERRCODE_INSUFFICIENT_PRIVILEGE, format!("permission denied to make channel \"{}\"", self.0))
            .hint(format!("The database's owner can run: GRANT CREATE ON SCHEMA stis_channel TO {caller}")))
    }
}

impl Right {
    pub fn is_held(self, table: Oid) -> bool {
        let has = |mode| catalog::has_privilege(table, mode);
        match self {
            // The functions apply no row policy, so they serve no role that is under one.
            _ if catalog::hides_rows(table, pg::current_role()) => false,
            Self::Send => has(pg_sys::ACL_INSERT),
            Self::Take => has(pg_sys::ACL_SELECT) && has(pg_sys::ACL_DELETE),
            Self::Use => has(pg_sys::ACL_INSERT) || has(pg_sys::ACL_SELECT),
            Self::Read => has(pg_sys::ACL_SELECT),
            Self::Manage => has(pg_sys::ACL_TRUNCATE),
        }
    }

    pub fn require(self, table: Oid) -> PgResult<()> {
        // If the channel has just been dropped, the caller has to notice that.
        if self.is_held(table) || catalog::relation(table).is_none() {
            return Ok(());
        }
        let privileges = ["INSERT", "SELECT, DELETE", "INSERT", "SELECT", "TRUNCATE"][self as usize];
        let full_name = catalog::relation_name(table).unwrap_or_default();
        let caller = catalog::role_name(pg::current_role());
        Err(Message::new(
            ERRCODE_INSUFFICIENT_PRIVILEGE,
            format!("permission denied for channel \"{}\"", name_of(table)),
        )
        .hint(format!("Its first user can run: GRANT {privileges} ON {full_name} TO {caller}")))
    }
}

impl Channel {
    /// Returns `None` if the channel has been dropped. No rights are checked.
    pub fn open(table: Oid, access: Access) -> Option<Self> {
        DirectTable::open(table, &SCHEMA, access).map(Self)
    }

    /// Reads a channel and keeps no lock or memory, for callers that go through many. A channel that is locked or
    /// altered gives an `Err` and raises nothing.
    pub fn glance<T>(table: Oid, read: impl FnOnce(&Self) -> T) -> PgResult<Option<T>> {
        sandbox::as_role(pg::current_role(), || Ok(Self::open(table, Access::Read).map(|channel| read(&channel))))
    }

    pub fn find_or_make(name: &Name, right: Right, access: Access) -> PgResult<Self> {
        loop {
            let table = name.find().map_or_else(|| name.make(), Ok)?;
            right.require(table)?;
            if let Some(channel) = Self::open(table, access) {
                return Ok(channel);
            }
        }
    }

    pub fn drop_named(name: &Name) -> PgResult<()> {
        let table = name.require()?;
        Right::Manage.require(table)?;
        locks::keep_everyone_out_of(table);
        let Some((row, full_name)) = catalog::relation(table).zip(catalog::relation_name(table)) else {
            return name.require().map(drop);
        };
        // The schema's owner can drop what is in it, whoever owns that.
        let owner =
            if catalog::is_superuser(row.relowner) { pg_sys::ROLE_PG_DATABASE_OWNER.into() } else { row.relowner };
        sandbox::as_owner(owner, || spi::run(&format!("DROP {} {full_name}", kind_of(table)), &[]));
        Ok(())
    }
}

fn kind_of(channel: Oid) -> &'static str {
    let is_table = catalog::relation(channel).is_some_and(|row| row.relkind as u8 == pg_sys::RELKIND_RELATION);
    if is_table { "TABLE" } else { "MATERIALIZED VIEW" }
}

impl Deref for Channel {
    type Target = DirectTable;

    fn deref(&self) -> &DirectTable {
        &self.0
    }
}

pub fn altered(table: Oid) -> Message {
    let fault = format!("the table of channel \"{}\" has been altered", name_of(table));
    Message::new(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, fault)
        .hint("It needs its own columns and keys, and can have no other index than a plain btree.")
}

/// Gives the database's owner the channels that a superuser owns, as after an upgrade or a restore, except those that
/// are in use. Must run as a superuser, under neutral settings.
pub fn hand_over_channels() {
    let is_superusers = |row: pg_sys::FormData_pg_class| {
        catalog::is_superuser(row.relowner) && catalog::is_own_schema(row.relnamespace)
    };
    let is_due = |table: &Oid| catalog::relation(*table).is_some_and(is_superusers);
    for table in spi::change(ALL, &[], |row| row.get(0)).into_iter().filter(is_due) {
        // The server's own function takes no name, which the schema's owner could point elsewhere meanwhile.
        if locks::try_to_keep_everyone_out_of(table) && is_due(&table) {
            catalog::change_owner(table, pg_sys::ROLE_PG_DATABASE_OWNER.into());
            grants::regrant_as_owner(table);
        }
    }
}

pub fn name_of(table: Oid) -> String {
    catalog::relation(table).map(|row| catalog::name_of(&row.relname)).unwrap_or_default()
}

/// Returns the channels in the order of their names.
pub fn all() -> PgResult<Vec<Oid>> {
    sandbox::neutral(pg::current_role(), || {
        sandbox::see_latest_commits();
        Ok(spi::map(ALL, &[], |row| row.get(0)))
    })
}

pub fn is_channel(table: Oid) -> bool {
    catalog::relation(table).is_some_and(|row| catalog::schema_name(row.relnamespace).as_bytes() == CHANNELS.to_bytes())
}
