//! Walks one level of a query tree with the server's own walkers. They are unguarded, for the path of every statement.

use std::ffi::c_void;

use pgrx::pg_sys;

use super::node::{Node, Ptr};
use super::version;

/// An error may jump over a visitor, so a visitor holds nothing with a destructor, and does not panic.
pub trait Visitor: Sized {
    fn visit(&mut self, node: Node);

    fn visit_children(&mut self, node: Node) {
        // SAFETY: `call` expects this context.
        unsafe { version::expression_tree_walker(node.raw(), call::<Self>, (&raw mut *self).cast()) };
    }

    /// Visits the query's expressions and its clauses for sorting and grouping, but not its range table.
    fn visit_clauses(&mut self, query: Ptr<pg_sys::Query>) {
        let flags = pg_sys::QTW_IGNORE_RANGE_TABLE | pg_sys::QTW_EXAMINE_SORTGROUP;
        // SAFETY: `call` expects this context.
        unsafe { version::query_tree_walker(query.raw(), call::<Self>, (&raw mut *self).cast(), flags as i32) };
    }
}

unsafe extern "C-unwind" fn call<V: Visitor>(node: *mut pg_sys::Node, visitor: *mut c_void) -> bool {
    // SAFETY: the walkers pass null or a node, and the context that they were given.
    if let (Some(node), visitor) = unsafe { (Ptr::new(node), &mut *visitor.cast::<V>()) } {
        visitor.visit(node);
    }
    false
}
