//! Keeps the worker's indexes from breaking the DDL that would make them anew or adopt them. One that would is dropped in
//! the user's own transaction, so a rollback brings it back. DDL that drops what an index needs takes it along by its
//! dependencies: see `owned::fit_dependencies`.
//!
//! This is an event trigger. Each statement's own first steps, its check of rights and its locks, are taken here unguarded,
//! so that their errors pass untouched. Nothing with a destructor is held meanwhile.

use std::ptr::null_mut;

use itertools::Itertools;
use pgrx::pg_sys::{self, AlterTableStmt, AlterTableType, Oid};

use super::owned::{self, Owned};
use crate::capture::Pause;
use crate::pg::classes::Classes;
use crate::pg::ffi::unguarded;
use crate::pg::node::{Memory, Node, Ptr};
use crate::pg::report::Message;
use crate::pg::sandbox::{self, Outcome};
use crate::pg::{self, catalog, index, spi, text};
use crate::whatif::Definition;

pub fn make_way_for(statement: Node) {
    if let Some(alter) =
        statement.cast().filter(|&it| commands(it, AlterTableType::AT_AlterColumnType).next().is_some())
    {
        before_type_change(alter);
    } else if let Some(create) = statement.cast::<pg_sys::IndexStmt>().filter(|it| !it.concurrent && !it.unique) {
        before_index(create);
    }
}

/// An index may not fit the new type, or be unsafe with it.
fn before_type_change(alter: Ptr<AlterTableStmt>) {
    // SAFETY: as the module says.
    unsafe {
        let lock = unguarded::AlterTableGetLockLevel(alter.cmds);
        let table = unguarded::AlterTableLookupRelation(alter.raw(), lock);
        if table != Oid::INVALID && (*alter.relation).inh {
            unguarded::find_all_inheritors(table, lock, null_mut());
        }
        if table != Oid::INVALID {
            pgrx::pgrx_extern_c_guard(|| drop_misfits(alter, table));
        }
    }
}

/// A parent's index would adopt what a build that gave way has left on a partition, and be invalid with it.
fn before_index(create: Ptr<pg_sys::IndexStmt>) {
    let (lock, check) = (pg_sys::ShareLock as _, unguarded::RangeVarCallbackOwnsRelation);
    // SAFETY: as the module says.
    unsafe {
        let table = unguarded::RangeVarGetRelidExtended(create.relation, lock, 0, Some(check), null_mut());
        if unguarded::get_rel_relkind(table) as u8 == pg_sys::RELKIND_PARTITIONED_TABLE && (*create.relation).inh {
            unguarded::find_all_inheritors(table, lock, null_mut());
            pgrx::pgrx_extern_c_guard(|| {
                let unfinished = own_indexes(&catalog::with_descendants(table), "NOT i.indisvalid AND i.indislive");
                unfinished.iter().for_each(|index| drop_index(index.oid, "whose build did not end"));
            });
        }
    }
}

/// By the latest commits. `condition` is as for `owned::select`. One that is part of a parent's index is no longer the worker's to drop.
pub fn own_indexes(tables: &[Oid], condition: &str) -> Vec<Owned> {
    let tables = tables.iter().map(|table| table.to_u32()).join(",");
    let find = || {
        sandbox::see_latest_commits();
        Ok(owned::select(&format!("i.indrelid = ANY ('{{{tables}}}') AND NOT x.relispartition AND {condition}")))
    };
    sandbox::neutral(pg_sys::BOOTSTRAP_SUPERUSERID.into(), find).unwrap_or_default()
}

pub fn drop_index(index: Oid, why: &str) {
    let name = catalog::relation_name(index).unwrap_or_default();
    index::drop_now(index);
    Message::plain(format!("dropping automatic index {name}, {why}")).notice();
    super::visit_at_commit();
}

pub fn commands(
    alter: Ptr<AlterTableStmt>,
    kind: AlterTableType::Type,
) -> impl Iterator<Item = Ptr<pg_sys::AlterTableCmd>> {
    alter.list(|it| it.cmds).of_type::<pg_sys::AlterTableCmd>().filter(move |command| command.subtype == kind)
}

fn drop_misfits(alter: Ptr<AlterTableStmt>, target: Oid) {
    let (_pause, commands) = (Pause::new(), || commands(alter, AlterTableType::AT_AlterColumnType));
    // If a type does not resolve, the statement is about to say so itself.
    let Ok(changes) = sandbox::attempt(|| Ok(commands().filter_map(Change::of).collect_vec())) else { return };
    let cascades = commands().any(|command| command.behavior == pg_sys::DropBehavior::DROP_CASCADE);
    let typed = if cascades { typed_tables(target) } else { Vec::new() };
    typed.iter().copied().for_each(pg::locks::keep_everyone_out_of);
    let recurses = alter.at(|it| it.relation).is_some_and(|name| name.inh);
    let family = |table| if recurses { catalog::with_descendants(table) } else { vec![table] };
    let tables = typed.into_iter().chain([target]).flat_map(family).collect_vec();

    // The server makes anew each index that depends on a changed column, even one that is half dropped.
    let depends = format!(
        "EXISTS (SELECT FROM pg_depend d JOIN pg_attribute a ON (a.attrelid, a.attnum) = (d.refobjid, d.refobjsubid)
                 WHERE (d.classid, d.objid, d.refclassid) = (x.tableoid, x.oid, x.tableoid) AND a.attname IN ({}))",
        changes.iter().map(|change| text::quote_literal(&change.column)).join(", ")
    );
    for index in own_indexes(&tables, &depends) {
        if !index.is_valid || !survives(&index, &changes).unwrap_or(false) {
            drop_index(index.oid, "which does not fit the new type");
        }
    }
}

/// Those that were made `OF` this composite type.
fn typed_tables(composite: Oid) -> Vec<Oid> {
    let sql = "SELECT t.oid FROM pg_class c JOIN pg_class t ON t.reloftype = c.reltype WHERE c.oid = $1::oid AND c.relkind = 'c'";
    let find = || Ok(spi::map(sql, &[&composite.to_u32().to_string()], |row| row.get(0)));
    sandbox::neutral(pg::current_role(), find).unwrap_or_default()
}

struct Change {
    column: String,
    type_oid: Oid,
    modifier: i32,
    collation: Oid,
}

impl Change {
    fn of(command: Ptr<pg_sys::AlterTableCmd>) -> Option<Self> {
        let column = text::decode(command.string(|it| it.name)?.to_bytes());
        let definition = command.at(|it| it.def)?.cast::<pg_sys::ColumnDef>()?;
        let (mut type_oid, mut modifier) = (Oid::INVALID, -1);
        // SAFETY: both only read the definition, or raise.
        let collation = unsafe {
            pg_sys::typenameTypeIdAndMod(null_mut(), definition.typeName, &mut type_oid, &mut modifier);
            pg_sys::GetColumnDefCollation(null_mut(), definition.raw(), type_oid)
        };
        Some(Self { column, type_oid, modifier, collation })
    }

    /// In the catalog alone, so no row may be read until the sandbox has rolled it back.
    fn pretend(&self, table: Oid) {
        let sql = "UPDATE pg_attribute SET (atttypid, atttypmod, attcollation, attlen, attbyval, attalign, attstorage, atthasmissing) =
                       (t.oid, $4::int, $5::oid, typlen, typbyval, typalign, typstorage, false)
                   FROM pg_type t WHERE (attrelid, attname, t.oid) = ($1::oid, $2::name, $3::oid)";
        let [table, type_oid, collation] = [table, self.type_oid, self.collation].map(|oid| oid.to_u32().to_string());
        spi::change(sql, &[&table, &self.column, &type_oid, &self.modifier.to_string(), &collation], |_| ());
    }
}

/// Whether the server can make it from its definition with the new types, and the worker would then build it.
fn survives(index: &Owned, changes: &[Change]) -> Outcome<bool> {
    sandbox::attempt(|| {
        let (sql, classes) = sandbox::as_owner(pg_sys::BOOTSTRAP_SUPERUSERID.into(), || {
            let sql: Option<String> =
                spi::single("SELECT pg_get_indexdef($1::oid)", &[&index.oid.to_u32().to_string()]);
            changes.iter().for_each(|change| change.pretend(index.table));
            (sql.unwrap_or_default(), Classes::load())
        });
        let (owner, memory) = (catalog::relation(index.table).map_or(Oid::INVALID, |row| row.relowner), Memory::new());
        sandbox::neutral(owner, || {
            Ok(Definition::resolve(&sql, Some(index.table), &classes, &memory)?.hazards.is_empty())
        })
    })
}
