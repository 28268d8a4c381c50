//! Keeps the worker's indexes from breaking the DDL that would make them anew or adopt them. One that would is dropped
//! in the user's own transaction, so a rollback brings it back. DDL that drops what an index needs takes it along by
//! its dependencies: see `owned::fit_dependencies`.
//!
//! An event trigger runs this code. For each statement it first takes the statement's own first steps: the check of
//! rights, and the locks.

use itertools::Itertools;
use pgrx::pg_sys::{self, AlterTableStmt, AlterTableType, Oid};

use super::owned::{self, Owned};
use crate::capture::Pause;
use crate::pg::classes::Classes;
use crate::pg::node::{Memory, Node, Ptr};
use crate::pg::report::Message;
use crate::pg::sandbox::{self, PgResult};
use crate::pg::types::ToSql;
use crate::pg::{self, catalog, ddl, index, spi, text};
use crate::whatif::Definition;

pub fn make_way_for(statement: Node) {
    if let Some(alter) = statement.cast::<AlterTableStmt>() {
        before_type_change(alter);
    } else if let Some(create) = statement.cast::<pg_sys::IndexStmt>().filter(|it| !it.concurrent && !it.unique) {
        before_index(create);
    }
}

/// An index may not fit the new type, or be unsafe with it.
fn before_type_change(alter: Ptr<AlterTableStmt>) {
    if alter.commands(AlterTableType::AT_AlterColumnType).next().is_some()
        && let Some(table) = alter.lock_table()
    {
        if alter.at(|it| it.relation).is_some_and(|name| name.inh) {
            ddl::lock_descendants(table, pg_sys::AccessExclusiveLock);
        }
        drop_misfits(alter, table);
    }
}

/// A parent's index would adopt what a build that gave way has left on a partition, and be invalid with it.
fn before_index(create: Ptr<pg_sys::IndexStmt>) {
    let table = create.lock_table();
    if catalog::is_partitioned(table) && create.at(|it| it.relation).is_some_and(|name| name.inh) {
        ddl::lock_descendants(table, pg_sys::ShareLock);
        for index in own_indexes(catalog::with_descendants(table), "NOT i.indisvalid AND i.indislive", &[]) {
            drop_index(index.oid, "whose build did not end");
        }
    }
}

/// Returns the worker's indexes on these tables, as of the latest commits. `condition` is as for `owned::select`, and
/// its arguments count from `$2`. An index that is part of a parent's is no longer the worker's to drop.
pub fn own_indexes(tables: Vec<Oid>, condition: &str, arguments: &[&dyn ToSql]) -> Vec<Owned> {
    let find = || {
        sandbox::see_latest_commits();
        let condition = format!("i.indrelid = ANY ($1) AND NOT x.relispartition AND {condition}");
        Ok(owned::select(&condition, &[&[&tables as &dyn ToSql], arguments].concat()))
    };
    sandbox::neutral(pg_sys::BOOTSTRAP_SUPERUSERID.into(), find).unwrap_or_default()
}

pub fn drop_index(index: Oid, why: &str) {
    let name = catalog::relation_name(index).unwrap_or_default();
    index::drop_now(index);
    Message::plain(format!("dropping automatic index {name}, {why}")).notice();
    super::visit_at_commit();
}

fn drop_misfits(alter: Ptr<AlterTableStmt>, target: Oid) {
    let _pause = Pause::new();
    let commands = || alter.commands(AlterTableType::AT_AlterColumnType);
    // If a type does not resolve, the statement is about to say so itself.
    let Ok(changes) = sandbox::attempt(|| Ok(commands().filter_map(TypeChange::of).collect_vec())) else { return };
    let cascades = commands().any(|command| command.behavior == pg_sys::DropBehavior::DROP_CASCADE);
    let typed = if cascades { typed_tables(target) } else { Vec::new() };
    typed.iter().copied().for_each(pg::locks::keep_everyone_out_of);
    let recurses = alter.at(|it| it.relation).is_some_and(|name| name.inh);
    let family = |table| if recurses { catalog::with_descendants(table) } else { vec![table] };
    let tables = typed.into_iter().chain([target]).flat_map(family).collect_vec();

    // The server makes anew each index that depends on a changed column, even one that is half dropped.
    let depends = "EXISTS (SELECT FROM pg_depend d JOIN pg_attribute a ON (a.attrelid, a.attnum) = (d.refobjid, d.refobjsubid)
                           WHERE (d.classid, d.objid, d.refclassid) = (x.tableoid, x.oid, x.tableoid) AND a.attname = ANY ($2))";
    let columns = changes.iter().map(|change| change.column.clone()).collect_vec();
    for index in own_indexes(tables, depends, &[&columns]) {
        if !index.is_valid || !survives(&index, &changes).unwrap_or(false) {
            drop_index(index.oid, "which does not fit the new type");
        }
    }
}

/// Returns the tables that were made `OF` this composite type.
fn typed_tables(composite: Oid) -> Vec<Oid> {
    let sql =
        "SELECT t.oid FROM pg_class c JOIN pg_class t ON t.reloftype = c.reltype WHERE c.oid = $1 AND c.relkind = 'c'";
    let find = || Ok(spi::map(sql, &[&composite], |row| row.get(0)));
    sandbox::neutral(pg::current_role(), find).unwrap_or_default()
}

struct TypeChange {
    column: String,
    type_oid: Oid,
    modifier: i32,
    collation: Oid,
}

impl TypeChange {
    fn of(command: Ptr<pg_sys::AlterTableCmd>) -> Option<Self> {
        let column = text::decode(command.string(|it| it.name)?.to_bytes());
        let (type_oid, modifier, collation) = command.at(|it| it.def)?.cast::<pg_sys::ColumnDef>()?.resolve();
        Some(Self { column, type_oid, modifier, collation })
    }

    /// Changes the type in the catalog alone, so no row may be read until the sandbox has rolled the change back.
    fn pretend(&self, table: Oid) {
        let sql = "UPDATE pg_attribute SET (atttypid, atttypmod, attcollation, attlen, attbyval, attalign, attstorage, atthasmissing) =
                       (t.oid, $4, $5, typlen, typbyval, typalign, typstorage, false)
                   FROM pg_type t WHERE (attrelid, attname, t.oid) = ($1, $2, $3)";
        spi::run(sql, &[&table, &self.column, &self.type_oid, &self.modifier, &self.collation]);
    }
}

/// Returns whether the server can make the index from its definition with the new types, and the worker would then
/// build it.
fn survives(index: &Owned, changes: &[TypeChange]) -> PgResult<bool> {
    sandbox::attempt(|| {
        let (sql, classes) = sandbox::as_owner(pg_sys::BOOTSTRAP_SUPERUSERID.into(), || {
            let sql: Option<String> = spi::single("SELECT pg_get_indexdef($1)", &[&index.oid]);
            changes.iter().for_each(|change| change.pretend(index.table));
            (sql.unwrap_or_default(), Classes::load())
        });
        let owner = catalog::relation(index.table).map_or(Oid::INVALID, |row| row.relowner);
        let memory = Memory::new();
        sandbox::neutral(owner, || {
            Ok(Definition::resolve(&sql, Some(index.table), &classes, &memory)?.hazards.is_empty())
        })
    })
}
