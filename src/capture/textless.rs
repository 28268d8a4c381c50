//! Text for queries that the server keeps only as trees: `BEGIN ATOMIC` bodies and materialized views. Such a
//! tree does not depend on the search path, so its text is written, and later read, under neutral settings.

use std::cell::RefCell;
use std::ffi::CStr;

use pgrx::pg_sys;
use rustc_hash::FxHashMap;

use crate::pg::node::Ptr;
use crate::pg::{self, sandbox};

const MOST_TEXTS: usize = 256;

thread_local! {
    static TEXTS: RefCell<FxHashMap<(u64, pg_sys::Oid), Vec<u8>>> = RefCell::default();
}

pub fn remember(fingerprint: u64, query: Ptr<pg_sys::Query>) {
    let key = (fingerprint, pg::current_role());
    // SAFETY: reads a variable. A parallel query may start no subtransaction.
    if TEXTS.with_borrow(|texts| texts.contains_key(&key)) || unsafe { pg_sys::IsInParallelMode() } {
        return;
    }
    // SAFETY: deparsing scribbles on its input, so it gets a copy.
    let deparse =
        || Ok(unsafe { CStr::from_ptr(pg_sys::pg_get_querydef(query.copy().raw(), false)) }.to_bytes().to_vec());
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
