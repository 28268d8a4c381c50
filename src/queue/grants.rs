//! Makes a channel's owner the grantor of every right on it.
//!
//! A channel's maker can pass its rights on. A dump repeats such a grant under the maker's name, which only a superuser
//! can restore. So the owner grants it anew, and repeats the maker's REVOKE in turn.

use std::cell::Cell;

use itertools::Itertools;
use pgrx::pg_sys::{self, GrantStmt, GrantTargetType, Oid};

use super::channel;
use crate::pg::node::{Node, Ptr};
use crate::pg::{self, catalog, sandbox, spi, text};

/// The role that makes a channel gets these privileges.
pub const PRIVILEGES: [&str; 4] = ["SELECT", "INSERT", "DELETE", "TRUNCATE"];

/// This query lists every right on the table `$1` and its columns that is not its owner's.
const RIGHTS: &str = "
    SELECT privilege_type || suffix, CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END, is_grantable,
           nullif(grantor, relowner)
    FROM pg_class t, LATERAL (
        SELECT '', relacl UNION ALL
        SELECT format(' (%I)', attname), attacl FROM pg_attribute WHERE attrelid = t.oid AND NOT attisdropped
    ) lists (suffix, list), aclexplode(list)
    WHERE t.oid = $1 AND grantee <> relowner";

struct Grant {
    privilege: String,
    grantee: String,
    is_grantable: bool,
    /// The grantor is `None` if it is the table's owner.
    grantor: Option<Oid>,
}

thread_local! {
    static IS_REGRANTING: Cell<bool> = const { Cell::new(false) };
}

/// Runs after GRANT and REVOKE.
pub fn after(statement: Node) {
    let Some(statement) = statement.cast::<GrantStmt>() else { return };
    if IS_REGRANTING.get() {
        return;
    }
    for table in channels_in(statement).into_iter().filter(|&table| !catalog::owns(table, pg::current_role())) {
        if !statement.is_grant {
            revoke_as_owner(statement, table);
        }
        regrant_as_owner(table);
    }
}

pub fn regrant_as_owner(table: Oid) {
    as_owner_of(table, |name| {
        let read = |row: spi::Row| Grant {
            privilege: row.get(0),
            grantee: row.get(1),
            is_grantable: row.get(2),
            grantor: row.optional(3),
        };
        let grants = spi::change(RIGHTS, &[&table], read);
        if grants.iter().all(|it| it.grantor.is_none()) {
            return;
        }
        // CASCADE does not reach a right on a column, so its grantor takes that back. Later grants may depend on it.
        for Grant { privilege, grantee, grantor, .. } in grants.iter().rev().filter(|it| it.privilege.ends_with(')')) {
            if let Some(grantor) = *grantor {
                let sql = format!("REVOKE {privilege} ON {name} FROM {grantee} CASCADE");
                pg::with_value(&IS_REGRANTING, true, || sandbox::as_owner(grantor, || spi::run(&sql, &[])));
            }
        }
        spi::run(
            &format!("REVOKE ALL ON {name} FROM {} CASCADE", grants.iter().map(|it| &it.grantee).unique().join(", ")),
            &[],
        );
        for Grant { privilege, grantee, is_grantable, .. } in grants {
            let option = if is_grantable { "WITH GRANT OPTION" } else { "" };
            spi::run(&format!("GRANT {privilege} ON {name} TO {grantee} {option}"), &[]);
        }
    });
}

fn channels_in(statement: Ptr<GrantStmt>) -> Vec<Oid> {
    let objects = statement.list(|it| it.objects);
    if statement.objtype != pg_sys::ObjectType::OBJECT_TABLE {
        Vec::new()
    } else if statement.targtype == GrantTargetType::ACL_TARGET_OBJECT {
        objects.of_type().map(catalog::find_relation).filter(|&table| channel::is_channel(table)).collect()
    } else if objects.of_type::<pg_sys::String>().any(|name| name.string(|it| it.sval) == Some(channel::CHANNELS)) {
        channel::all().unwrap_or_default()
    } else {
        Vec::new()
    }
}

/// Repeats a REVOKE as the owner. It revokes only what the caller could have granted, and nothing of the owner's or the
/// caller's own.
fn revoke_as_owner(statement: Ptr<GrantStmt>, table: Oid) {
    let caller = pg::current_role();
    let owner = catalog::relation(table).map(|row| row.relowner);
    let may_grant = |privilege: &&str| {
        let sql = "SELECT has_table_privilege($1, $2 || ' WITH GRANT OPTION')";
        sandbox::neutral(caller, || Ok(spi::single(sql, &[&table, privilege]))).ok() == Some(Some(true))
    };
    let privileges = PRIVILEGES.into_iter().filter(may_grant).flat_map(|it| as_written(statement, it)).join(", ");
    let roles = statement.list(|it| it.grantees).of_type().map(catalog::role_of);
    let name = |role| if role == Oid::INVALID { "PUBLIC".into() } else { catalog::role_name(role) };
    let grantees = roles.filter(|&role| role != caller && Some(role) != owner).map(name).join(", ");
    if !privileges.is_empty() && !grantees.is_empty() {
        let option = if statement.grant_option { "GRANT OPTION FOR" } else { "" };
        as_owner_of(table, |name| {
            spi::run(&format!("REVOKE {option} {privileges} ON {name} FROM {grantees} CASCADE"), &[])
        });
    }
}

/// Returns each mention of the privilege in the statement, with its columns.
fn as_written(statement: Ptr<GrantStmt>, privilege: &str) -> Vec<String> {
    if statement.privileges.is_null() {
        return vec![privilege.into()];
    }
    let mention = |item: Ptr<pg_sys::AccessPriv>| {
        let names = item.list(|it| it.cols).of_type::<pg_sys::String>();
        let quoted = |name: Ptr<pg_sys::String>| {
            Some(text::quote_identifier(&text::decode(name.string(|it| it.sval)?.to_bytes())))
        };
        let columns = names.filter_map(quoted).join(", ");
        let is_meant = match item.string(|it| it.priv_name) {
            Some(name) => name.to_bytes().eq_ignore_ascii_case(privilege.as_bytes()),
            // An item without a name stands for ALL with a list of columns.
            None => matches!(privilege, "SELECT" | "INSERT"),
        };
        is_meant.then(|| if columns.is_empty() { privilege.into() } else { format!("{privilege} ({columns})") })
    };
    statement.list(|it| it.privileges).of_type().filter_map(mention).collect()
}

/// `work` gets the table's name. A superuser's table is left alone: the schema's owner could point that name elsewhere.
fn as_owner_of(table: Oid, work: impl FnOnce(&str)) {
    let owner = catalog::relation(table).map(|row| row.relowner).filter(|&owner| !catalog::is_superuser(owner));
    if let Some((owner, name)) = owner.zip(catalog::relation_name(table)) {
        sandbox::as_owner(owner, || work(&name));
    }
}
