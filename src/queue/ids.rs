//! Reserves the ids of items, which are unique among all the channels of a database.

use std::cell::RefCell;
use std::ops::Range;

use pgrx::pg_sys::Oid;
use rustc_hash::FxHashSet;

use super::channel::Channel;
use super::row::*;
use crate::pg::table::ScanKey;
use crate::pg::{catalog, sequence};

/// A row that was put in by hand must not use up the ids of every channel.
const HIGHEST_COPIED: i64 = 1 << 53;

thread_local! {
    static CHECKED: RefCell<FxHashSet<Oid>> = RefCell::default();
}

pub fn reserve(channel: &Channel, count: usize) -> Range<i64> {
    let sequence = catalog::relation_named(c"stis_internal", c"stis_item_ids").unwrap_or(Oid::INVALID);
    if CHECKED.with_borrow(|checked| checked.contains(&channel.oid())) {
        return sequence::reserve(sequence, count, 1);
    }
    // A channel that was copied from another database can be ahead of the sequence.
    let next = sequence::reserve(sequence, 0, 1).start;
    let ids = |from, to| channel.scan(BY_ID, [(ID, ScanKey::AtLeast(from)), (ID, ScanKey::AtMost(to))]);
    let ends = [ids(next, HIGHEST_COPIED).backwards(), ids(-HIGHEST_COPIED, -next)];
    let highest = ends.into_iter().filter_map(|scan| scan.map(|row| row.item().id.abs()).next()).max();
    let reserved = sequence::reserve(sequence, count, highest.unwrap_or(0) + 1);
    if count > 0 {
        CHECKED.with_borrow_mut(|checked| checked.insert(channel.oid()));
    }
    reserved
}
