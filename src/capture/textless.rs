//! Supplies text for queries that the server keeps only as trees: `BEGIN ATOMIC` bodies and materialized views. Such a
//! tree does not depend on the search path, so its text is written, and later read, under neutral settings.

use std::cell::RefCell;

use itertools::Itertools;
use pgrx::pg_sys::{self, CmdType, Oid};
use rustc_hash::FxHashMap;
use traffic::Sample;

use super::fingerprint;
use crate::pg::node::{Node, Ptr};
use crate::pg::{self, executor, memory, sandbox, spi};

const MOST_TEXTS: usize = 256;

thread_local! {
    static TEXTS: RefCell<FxHashMap<(u64, Oid), Vec<u8>>> = RefCell::default();
}

pub fn remember(fingerprint: u64, query: Ptr<pg_sys::Query>) {
    let key = (fingerprint, pg::current_role());
    // A parallel query may start no subtransaction.
    if TEXTS.with_borrow(|texts| texts.contains_key(&key))
        || pg::is_in_parallel_mode()
        || !memory::has_room(4 * Sample::LONGEST_TEXT)
    {
        return;
    }
    let deparse = || {
        // The user's statement must not wait for a table that it does not use itself.
        sandbox::set(c"lock_timeout", Some(c"1ms"));
        Ok(executor::deparse(as_written(query).unwrap_or(query), Sample::LONGEST_TEXT + 1))
    };
    let text = sandbox::neutral(key.1, deparse).unwrap_or_default();
    TEXTS.with_borrow_mut(|texts| {
        if texts.len() >= MOST_TEXTS {
            texts.clear();
        }
        texts.insert(key, text);
    });
}

pub fn recall(fingerprint: u64) -> Vec<u8> {
    TEXTS.with_borrow(|texts| texts.get(&(fingerprint, pg::current_role())).cloned()).unwrap_or_default()
}

/// The rewriter leaves a write in a form that no SQL has. This finds the statement that it was made from, among the
/// functions that depend on its target.
fn as_written(rewritten: Ptr<pg_sys::Query>) -> Option<Ptr<pg_sys::Query>> {
    let wanted = first_target(rewritten)?;
    let hash = |query| fingerprint::of(query, &mut |_| ());
    let sql = "SELECT p.prosqlbody::text FROM pg_proc p WHERE p.prosqlbody IS NOT NULL AND p.oid IN (
                   SELECT objid FROM pg_depend
                   WHERE (classid, refclassid, refobjid) = ('pg_proc'::regclass, 'pg_class'::regclass, $1))";
    let bodies = spi::map(sql, &[&wanted.1], |row| row.optional::<String>(0).as_deref().map(Node::from_catalog));
    let statements = bodies.into_iter().flatten().flat_map(Node::descendants).filter_map(Node::cast);
    let alike = statements.filter(|&it| first_target(it) == Some(wanted)).collect_vec();
    alike.into_iter().find(|&it| executor::rewrite_stored(it).any(|it| hash(it) == hash(rewritten)))
}

/// Returns the command of the query's first write, and the table or view that the write names. The rewriter leaves that
/// target in the first range table entry.
fn first_target(query: Ptr<pg_sys::Query>) -> Option<(CmdType::Type, Oid)> {
    let inner = query
        .list(|it| it.cteList)
        .of_type::<pg_sys::CommonTableExpr>()
        .filter_map(|it| it.at(|it| it.ctequery)?.cast());
    let write = [query].into_iter().chain(inner).find(|it| it.commandType != CmdType::CMD_SELECT)?;
    Some((write.commandType, write.list(|it| it.rtable).of_type::<pg_sys::RangeTblEntry>().next()?.relid))
}
