//! Follows up DDL that no dependency reports, and that would leave an automatic index in a later statement's way.
//!
//! `DdlFollowUp::of` runs before event triggers, so it takes no lock. An error in the statement jumps over the value
//! that it returns, so `DdlFollowUp` has no destructor.

use pgrx::pg_sys::{self, AlterTableType, ObjectType, Oid, RangeVar};

use super::migration::{drop_index, own_indexes};
use super::owned;
use crate::capture::Pause;
use crate::pg::catalog::find_relation as find;
use crate::pg::node::{Node, Ptr, make_oid_list};
use crate::pg::{self, catalog, sandbox, spi};
use crate::whatif::Hazard;

#[derive(Clone, Copy)]
pub enum DdlFollowUp {
    /// `LIKE` copies indexes. `earlier` is what the new table's name stood for before.
    Copied {
        table: Ptr<RangeVar>,
        earlier: Oid,
        sources: Ptr<pg_sys::List>,
    },
    /// A new name or comment gives an index to the worker, or takes it away.
    Relabelled(Oid),
    /// Indexes were made anew.
    Retyped,
    /// An index that stayed behind would keep its tablespace from being dropped.
    Moved(Option<Ptr<RangeVar>>),
    /// The server leaves a dead index in the old schema, which could then be dropped from under it.
    NewSchema(Oid),
    Revoked,
}

impl DdlFollowUp {
    /// Returns the follow-up that a utility statement will need. The caller has not run the statement yet.
    pub fn of(statement: Node) -> Option<Self> {
        if let Some(create) = statement.cast::<pg_sys::CreateStmt>() {
            let clauses = create.list(|it| it.tableElts).of_type::<pg_sys::TableLikeClause>();
            let copying = clauses.filter(|it| it.options & pg_sys::TableLikeOption::CREATE_TABLE_LIKE_INDEXES != 0);
            let sources = make_oid_list(copying.filter_map(|it| it.at(|it| it.relation)).map(find))?;
            let table = create.at(|it| it.relation)?;
            Some(Self::Copied { table, earlier: find(table), sources })
        } else if let Some(rename) = statement.cast::<pg_sys::RenameStmt>() {
            match rename.renameType {
                ObjectType::OBJECT_INDEX | ObjectType::OBJECT_TABLE => Self::relabelled(rename.at(|it| it.relation)?),
                _ => None,
            }
        } else if let Some(comment) = statement.cast::<pg_sys::CommentStmt>() {
            Self::relabelled(comment.commented_index()?)
        } else if let Some(alter) = statement.cast::<pg_sys::AlterTableStmt>() {
            let has = |kind| alter.commands(kind).next().is_some();
            match (has(AlterTableType::AT_SetTableSpace), has(AlterTableType::AT_AlterColumnType)) {
                (true, _) => Some(Self::Moved(alter.at(|it| it.relation))),
                (false, true) => Some(Self::Retyped),
                (false, false) => None,
            }
        } else if let Some(alter) = statement.cast::<pg_sys::AlterObjectSchemaStmt>() {
            Some(Self::NewSchema(find(alter.at(|it| it.relation)?)))
        } else if statement.type_ == pg_sys::NodeTag::T_AlterTableMoveAllStmt {
            Some(Self::Moved(None))
        } else {
            let grant = statement.cast::<pg_sys::GrantStmt>().filter(|it| !it.is_grant)?;
            matches!(grant.objtype, ObjectType::OBJECT_FUNCTION | ObjectType::OBJECT_ROUTINE).then_some(Self::Revoked)
        }
    }

    fn relabelled(index: Ptr<RangeVar>) -> Option<Self> {
        let has_prefix = index.string(|it| it.relname)?.to_bytes().starts_with(advisor::NAME_PREFIX.as_bytes());
        if has_prefix { Some(Self::Relabelled(find(index))) } else { None }
    }

    /// Runs after the statement, in its transaction.
    pub fn settle(self) {
        if catalog::extension(c"stis").is_none() || pg::is_being_upgraded() {
            return;
        }
        let _pause = Pause::new();
        pg::command_counter_increment();
        match self {
            Self::Copied { table, earlier, sources } if find(table) != earlier => drop_copies(find(table), sources),
            Self::Copied { .. } => {}
            Self::Relabelled(index) => owned::fit_dependencies(index),
            Self::Retyped => owned::loosen_all(),
            Self::Moved(table) => drop_those_left_behind(table.map(find)),
            Self::NewSchema(table) => {
                for index in own_indexes(vec![table], "NOT i.indislive", &[]) {
                    drop_index(index.oid, "which was no longer in use");
                }
            }
            Self::Revoked => drop_forbidden(),
        }
    }
}

/// Drops the copies that `LIKE` made. A copy would be no one's, and would stay when its table's columns change.
fn drop_copies(table: Oid, sources: Ptr<pg_sys::List>) {
    for original in own_indexes(sources.oids().collect(), "i.indislive", &[]) {
        let Some(wanted) = pg::index::plain_definition(original.oid) else { continue };
        let is_copy = |&index: &Oid| pg::index::plain_definition(index).as_ref() == Some(&wanted);
        if let Some(copy) = catalog::indexes(table).into_iter().rfind(is_copy) {
            pg::index::drop_now(copy);
        }
    }
}

/// Drops the indexes left in the old tablespace of this table, or of every table that the transaction has moved.
fn drop_those_left_behind(table: Option<Oid>) {
    let sql = "SELECT relation FROM pg_locks WHERE pid = pg_backend_pid() AND mode = 'AccessExclusiveLock' AND relation IS NOT NULL";
    let locked = || sandbox::as_owner(pg::current_role(), || spi::change(sql, &[], |row| row.get(0)));
    let is_behind = "x.reltablespace NOT IN (0, (SELECT reltablespace FROM pg_class WHERE oid = i.indrelid))";
    for index in own_indexes(table.map_or_else(locked, |table| vec![table]), is_behind, &[]) {
        if !index.is_relied_on {
            drop_index(index.oid, "which is in its table's old tablespace");
        }
    }
    owned::loosen_all();
}

/// Drops the indexes whose functions writers may no longer execute. Only a superuser owns a function of an automatic
/// index, so no other role's REVOKE matters.
fn drop_forbidden() {
    if !catalog::is_superuser(pg::current_role()) {
        return;
    }
    let find = || {
        sandbox::see_latest_commits();
        Ok(owned::with_hazards(owned::select(
            "(i.indexprs IS NOT NULL OR i.indpred IS NOT NULL) AND NOT x.relispartition",
            &[],
        )))
    };
    for (index, hazard) in sandbox::neutral(pg::current_role(), find).unwrap_or_default() {
        let Hazard::Forbidden(function) = hazard else { continue };
        // REVOKE itself locks no table, so a table that is in use is left to the worker.
        if !index.is_relied_on && pg::locks::try_to_keep_everyone_out_of(index.table) {
            drop_index(index.oid, &format!("which would have every writer execute {function}()"));
        } else {
            super::visit_at_commit();
        }
    }
}
