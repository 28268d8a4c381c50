//! Parses SQL into raw trees, and finds the query inside a statement.

use std::ffi::CStr;
use std::ptr::null_mut;

use pgrx::pg_sys::{self, RawParseMode};

use super::node::{Items, Node, Ptr};

pub fn parse(text: &CStr, mode: RawParseMode::Type) -> impl Iterator<Item = Ptr<pg_sys::RawStmt>> + use<> {
    // SAFETY: the parser returns a list of statements, which do not point into the text.
    unsafe { Items::from_raw(pg_sys::raw_parser(text.as_ptr(), mode)) }.of_type()
}

/// Returns the query inside PREPARE, DECLARE, EXPLAIN and the like, or the statement itself. COPY FROM becomes an
/// INSERT.
pub fn plannable_part(statement: Node) -> Option<Node> {
    use pg_sys::NodeTag::*;
    let inner = match statement.type_ {
        T_InsertStmt | T_UpdateStmt | T_DeleteStmt | T_MergeStmt => return Some(statement),
        T_SelectStmt => {
            let mut leftmost = statement.cast::<pg_sys::SelectStmt>()?;
            while let Some(left) = leftmost.at(|it| it.larg) {
                leftmost = left;
            }
            // SAFETY: the tree is ours, fresh from the parser.
            unsafe { (*leftmost.raw()).intoClause = null_mut() };
            return Some(statement);
        }
        T_PrepareStmt => statement.cast::<pg_sys::PrepareStmt>()?.at(|it| it.query),
        T_DeclareCursorStmt => statement.cast::<pg_sys::DeclareCursorStmt>()?.at(|it| it.query),
        T_ExplainStmt => statement.cast::<pg_sys::ExplainStmt>()?.at(|it| it.query),
        T_CreateTableAsStmt => statement.cast::<pg_sys::CreateTableAsStmt>()?.at(|it| it.query),
        T_CopyStmt => match statement.cast::<pg_sys::CopyStmt>()? {
            load if load.is_from => {
                let insert = pg_sys::InsertStmt { type_: T_InsertStmt, relation: load.relation, ..Default::default() };
                Some(Ptr::allocate(insert).node())
            }
            dump => dump.at(|it| it.query),
        },
        T_PLAssignStmt => statement.cast::<pg_sys::PLAssignStmt>()?.at(|it| it.val).map(Ptr::node),
        _ => None,
    };
    plannable_part(inner?)
}

impl Node {
    /// Returns the target, if the statement is a COPY FROM.
    pub fn loaded_table(self) -> Option<Ptr<pg_sys::RangeVar>> {
        self.cast::<pg_sys::CopyStmt>().filter(|copy| copy.is_from)?.at(|it| it.relation)
    }
}
