//! Keeps the worker's indexes from breaking a user's DDL. One that would is dropped in the user's own transaction, so
//! a rollback brings it back.
//!
//! Each statement's own first steps, its check of rights and its locks, are taken here unguarded, so that their errors
//! pass untouched. Nothing with a destructor is held meanwhile.

use std::ptr::null_mut;

use advisor::Method;
use itertools::Itertools;
use pgrx::pg_sys::{self, AlterTableStmt, AlterTableType, Oid};

use super::owned;
use crate::analyze::postgis;
use crate::pg::classes::{self, Classes};
use crate::pg::ffi::unguarded;
use crate::pg::node::{Memory, Node, Ptr};
use crate::pg::report::Message;
use crate::pg::sandbox::{self, Outcome};
use crate::pg::{self, catalog, text};
use crate::whatif::Definition;

/// Runs before every utility statement.
pub fn make_way_for(statement: Node) {
    // SAFETY: reads a variable.
    if unsafe { pg_sys::XactReadOnly } {
    } else if let Some(alter) = statement.cast().filter(|&it| type_changes(it).next().is_some()) {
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
                let unfinished =
                    own_indexes(catalog::with_descendants(table)).filter(|it| !catalog::is_valid_index(it.1));
                unfinished.for_each(|(_, index)| drop_index(index, "whose build did not end"));
            });
        }
    }
}

/// Each with its table.
fn own_indexes(tables: Vec<Oid>) -> impl Iterator<Item = (Oid, Oid)> {
    let indexes = tables.into_iter().flat_map(|table| catalog::indexes(table).into_iter().map(move |it| (table, it)));
    indexes
        .filter(|&(_, index)| owned::is_own(index) && catalog::relation(index).is_some_and(|row| !row.relispartition))
}

fn drop_index(index: Oid, why: &str) {
    let name = catalog::relation_name(index).unwrap_or_default();
    let address = pg_sys::ObjectAddress { classId: pg_sys::RelationRelationId, objectId: index, objectSubId: 0 };
    // SAFETY: the role may alter its table, which this locks.
    unsafe {
        pg_sys::performDeletion(&address, pg_sys::DropBehavior::DROP_RESTRICT, pg_sys::PERFORM_DELETION_INTERNAL as _);
        pg_sys::CommandCounterIncrement();
    }
    Message::plain(format!("dropping automatic index {name}, {why}")).notice();
    super::visit_at_commit();
}

fn type_changes(alter: Ptr<AlterTableStmt>) -> impl Iterator<Item = Ptr<pg_sys::AlterTableCmd>> {
    let commands = alter.list(|it| it.cmds).of_type::<pg_sys::AlterTableCmd>();
    commands.filter(|command| command.subtype == AlterTableType::AT_AlterColumnType)
}

fn drop_misfits(alter: Ptr<AlterTableStmt>, table: Oid) {
    let recurses = alter.at(|it| it.relation).is_some_and(|name| name.inh);
    let indexes = own_indexes(if recurses { catalog::with_descendants(table) } else { vec![table] }).collect_vec();
    if indexes.is_empty() {
        return;
    }
    let _pause = crate::capture::Pause::new();
    // If a type does not resolve, the statement is about to say so itself.
    let Ok(changes) = sandbox::attempt(|| Ok(type_changes(alter).filter_map(Change::of).collect_vec())) else { return };
    let Ok(classes) = sandbox::neutral(pg::current_role(), || Ok(Classes::load())) else { return };
    let memory = Memory::new();
    for (table, index) in indexes {
        if !survives(table, index, &changes, &classes, &memory).unwrap_or(false) {
            drop_index(index, "which does not fit the new type");
        }
    }
}

struct Change {
    /// Quoted.
    column: String,
    type_oid: Oid,
    modifier: i32,
}

impl Change {
    fn of(command: Ptr<pg_sys::AlterTableCmd>) -> Option<Self> {
        let column = text::quote_identifier(&text::decode(command.string(|it| it.name)?.to_bytes()));
        let name = command.at(|it| it.def)?.cast::<pg_sys::ColumnDef>()?.typeName;
        let (mut type_oid, mut modifier) = (Oid::INVALID, -1);
        // SAFETY: only reads the name, or raises.
        unsafe { pg_sys::typenameTypeIdAndMod(null_mut(), name, &mut type_oid, &mut modifier) };
        Some(Self { column, type_oid, modifier })
    }
}

/// Whether the server can carry it over to the new types, and every row will still fit in it.
fn survives(table: Oid, index: Oid, changes: &[Change], classes: &Classes, memory: &Memory) -> Outcome<bool> {
    let owner = catalog::relation(table).map_or(Oid::INVALID, |row| row.relowner);
    sandbox::neutral(owner, || {
        let mut definition = Definition::of_index(index, table, classes, memory)?;
        let is_changed =
            |it: &advisor::Operand| changes.iter().any(|change| it.columns.contains(&change.column[..].into()));
        let (method, index) = (definition.method, &definition.index);
        let is_default = |key: &advisor::Key| key.class.is_none() && key.collation.is_none();
        if index.stored().filter(|it| !it.is_column()).chain(&index.predicate).any(is_changed)
            || index.keys.iter().any(|key| is_changed(&key.operand) && !is_default(key))
        {
            return Ok(false);
        }
        for column in &mut definition.columns {
            let Some(change) = changes.iter().find(|change| *change.column == *column.operand.sql) else { continue };
            let is_summary = matches!(method, Method::Hash | Method::Gist | Method::SpGist) && column.class.is_some();
            if change.type_oid != column.type_oid
                || !is_summary
                || postgis::may_lack_a_box(change.type_oid, change.modifier)
            {
                let has_class = catalog::default_class(change.type_oid, classes::method_oid(method)) != Oid::INVALID;
                if !has_class || !matches!(method, Method::Btree | Method::Brin) {
                    return Ok(false);
                }
                column.largest_bytes = catalog::largest_size(change.type_oid, change.modifier);
            }
        }
        Ok(definition.is_bounded())
    })
}
