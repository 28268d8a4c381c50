//! Reads a table's rows by their places, under the active snapshot, and checks no rights. The reads belong inside a
//! sandbox, whose rollback releases what an error leaves.

use std::ptr::null_mut;

use pgrx::itemptr::{item_pointer_get_both, u64_to_item_pointer};
use pgrx::pg_sys::ScanDirection::ForwardScanDirection;
use pgrx::pg_sys::{self, ItemPointerData, Oid};

use super::catalog;
use super::evaluator::Evaluator;
use super::node::Ptr;

/// Names a row by its page and its item number, as a `ctid` does.
pub type Place = (u32, u16);

pub struct Heap {
    relation: pg_sys::Relation,
    slot: Ptr<pg_sys::TupleTableSlot>,
    /// Pairs each column's number in the parent with its number in this table.
    columns: Vec<(i16, i16)>,
}

fn pointer((page, item): Place) -> ItemPointerData {
    let mut pointer = ItemPointerData::default();
    u64_to_item_pointer(u64::from(page) << 32 | u64::from(item), &mut pointer);
    pointer
}

impl Heap {
    /// `leaf` is `parent` or a table below it, and holds rows itself. `columns` are the parent's.
    pub fn read<T>(parent: Oid, leaf: Oid, columns: &[i16], work: impl FnOnce(&Self) -> T) -> T {
        catalog::with_open(leaf, |relation| {
            let here =
                |&column: &i16| Some((column, catalog::column_number(leaf, &catalog::column_name(parent, column)?)?));
            let columns = columns.iter().map(here).collect::<Option<_>>().expect("a child has its parent's columns");
            // SAFETY: the relation is open, and the slot is dropped before it closes.
            unsafe {
                let slot = Ptr::new(pg_sys::table_slot_create(relation, null_mut())).expect("a slot");
                let result = work(&Self { relation, slot, columns });
                pg_sys::ExecDropSingleTupleTableSlot(slot.raw());
                result
            }
        })
    }

    /// Visits the place of every row, reading through a ring of buffers.
    pub fn places(&self, mut visit: impl FnMut(Place)) {
        // SAFETY: the relation is open, and the scan fills the relation's own slot.
        unsafe {
            let scan = pg_sys::table_beginscan(self.relation, pg_sys::GetActiveSnapshot(), 0, null_mut());
            while pg_sys::table_scan_getnextslot(scan, ForwardScanDirection, self.slot.raw()) {
                visit(item_pointer_get_both((*self.slot.raw()).tts_tid));
            }
            pg_sys::table_endscan(scan);
        }
    }

    /// Calls `visit` with each of the page's rows in `evaluator`, which is for the parent.
    pub fn page(&self, page: u32, evaluator: &mut Evaluator, mut visit: impl FnMut(&Evaluator)) {
        let (mut first, mut last) = (pointer((page, 1)), pointer((page, u16::MAX)));
        // SAFETY: the relation is open, and the scan fills the relation's own slot.
        unsafe {
            let scan =
                pg_sys::table_beginscan_tidrange(self.relation, pg_sys::GetActiveSnapshot(), &mut first, &mut last);
            while pg_sys::table_scan_getnextslot_tidrange(scan, ForwardScanDirection, self.slot.raw()) {
                self.load(evaluator);
                visit(evaluator);
            }
            pg_sys::table_endscan(scan);
        }
        evaluator.forget();
    }

    /// Returns whether a visible row is at `place`. The page must exist.
    pub fn has(&self, place: Place) -> bool {
        // SAFETY: the relation is open, and the fetch fills the relation's own slot.
        unsafe {
            pg_sys::table_tuple_fetch_row_version(
                self.relation,
                &mut pointer(place),
                pg_sys::GetActiveSnapshot(),
                self.slot.raw(),
            )
        }
    }

    /// Does for one row what `page` does for a page.
    pub fn row(&self, place: Place, evaluator: &mut Evaluator, visit: impl FnOnce(&Evaluator)) {
        if self.has(place) {
            self.load(evaluator);
            visit(evaluator);
        }
        evaluator.forget();
    }

    fn load(&self, evaluator: &mut Evaluator) {
        let slot = self.slot.raw();
        // SAFETY: the slot holds a row, whose columns have the types of the parent's of the same names.
        unsafe {
            pg_sys::slot_getsomeattrs(slot, self.columns.iter().map(|column| column.1).max().unwrap_or(0).into());
            for &(in_parent, here) in &self.columns {
                let at = here as usize - 1;
                evaluator.set(in_parent, (!*(*slot).tts_isnull.add(at)).then(|| *(*slot).tts_values.add(at)));
            }
        }
    }
}
