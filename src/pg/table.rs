//! Reads and writes one of stis's own tables through its btrees, without a plan. This code checks no rights,
//! constraints or row policies, and fires no triggers. After an error the abort releases what is open.

use std::cell::OnceCell;
use std::ptr::null_mut;
use std::sync::LazyLock;

use pgrx::itemptr::item_pointer_get_both;
use pgrx::pg_sys::{self, Datum, Oid, ScanDirection, TM_Result};

use super::node::Ptr;
use super::report::Message;
use super::types::{self, FromSql, ToSql};
use super::{sandbox, version};

const MOST_COLUMNS: usize = 16;
/// COPY limits a batch of rows to the same size.
const BYTES_AT_ONCE: u32 = 65_535;

/// Describes what a table must look like, since nothing else stands between its bytes and this code.
pub struct Schema {
    pub types: &'static [Oid],
    /// Lists the columns of each index that is scanned, all of type `bigint`. The first index must be the primary key.
    pub indexes: &'static [&'static [usize]],
    /// Makes the error for a table that does not match.
    pub altered: fn(Oid) -> Message,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    /// The lock is released when the table is closed.
    Read,
    Write,
    /// Acts like `Write`, but sees the newest commits in any isolation level, and so can cause no serialization
    /// failure.
    WriteLatest,
}

pub struct DirectTable {
    relation: Ptr<pg_sys::RelationData>,
    schema: &'static Schema,
    access: Access,
    indexes: OnceCell<Indexes>,
    snapshot: OnceCell<pg_sys::Snapshot>,
}

struct Indexes {
    /// Writes must maintain every one of these indexes.
    all: Vec<Ptr<pg_sys::RelationData>>,
    /// These indexes match the schema's, in the same order.
    scanned: Vec<Ptr<pg_sys::RelationData>>,
}

/// Records where a row was put. The row may have moved since, and another may be there.
#[derive(Clone, Copy)]
pub struct RowLocation(pg_sys::ItemPointerData);

#[derive(Clone, Copy)]
pub enum ScanKey<'a> {
    Below(i64),
    AtMost(i64),
    Is(i64),
    AtLeast(i64),
    AnyOf(&'a [i64]),
}

pub struct OrderedScan<'a> {
    descriptor: pg_sys::SysScanDesc,
    table: &'a DirectTable,
    direction: ScanDirection::Type,
    row: Option<HeapRow>,
}

/// The row points into a page that is kept pinned.
pub struct HeapRow {
    place: pg_sys::ItemPointerData,
    header: pg_sys::HeapTupleHeader,
    values: Values,
    schema: &'static Schema,
}

pub struct NewRow(Ptr<pg_sys::HeapTupleData>);

#[derive(Clone, Copy)]
struct Values {
    data: [Datum; MOST_COLUMNS],
    nulls: [bool; MOST_COLUMNS],
}

/// Pairs a column, counted from zero, with its value.
pub type Assignment<'a> = (usize, &'a dyn ToSql);

impl DirectTable {
    /// Returns `None` if the table has been dropped.
    pub fn open(oid: Oid, schema: &'static Schema, access: Access) -> Option<Self> {
        // SAFETY: the relation is opened under a lock, and closed when this value is dropped.
        let relation = unsafe { Ptr::new(pg_sys::try_relation_open(oid, access.lock())) }?;
        // From 17 a partitioned table can name an access method too.
        let is_heap = relation.at(|it| it.rd_rel)?.relam == pg_sys::HEAP_TABLE_AM_OID && !relation.rd_tableam.is_null();
        let descriptor = relation.at(|it| it.rd_att)?;
        let count = descriptor.natts as usize;
        let types = (0..count).map(|place| version::attribute(descriptor, place).atttypid);
        // A column that was added and dropped again has no type.
        let wanted = schema.types.iter().copied().chain(std::iter::repeat(Oid::INVALID));

        if !is_heap || !(schema.types.len()..=MOST_COLUMNS).contains(&count) || !types.eq(wanted.take(count)) {
            (schema.altered)(oid).raise();
        }
        Some(Self { relation, schema, access, indexes: OnceCell::new(), snapshot: OnceCell::new() })
    }

    fn indexes(&self) -> &Indexes {
        self.indexes.get_or_init(|| {
            // SAFETY: the table is open. Each index is opened under a lock, and closed with the table.
            let all: Vec<_> = unsafe {
                let oids = Ptr::new(pg_sys::RelationGetIndexList(self.relation.raw())).into_iter().flat_map(Ptr::oids);
                oids.filter_map(|index| Ptr::new(pg_sys::index_open(index, self.access.lock()))).collect()
            };
            let find = |wanted: &&[usize]| {
                let has_columns = |index| columns(index).eq(wanted.iter().map(|&column| column as isize));
                all.iter().copied().find(|&index| description(index).indisvalid && has_columns(index))
            };
            match self.schema.indexes.iter().map(find).collect() {
                Some(scanned) if all.iter().copied().all(is_plain) => Indexes { scanned, all },
                _ => (self.schema.altered)(self.oid()).raise(),
            }
        })
    }

    pub fn oid(&self) -> Oid {
        self.relation.rd_id
    }

    /// `index` is a position in the schema's list, and each test is of one of its columns, in their order. The scan
    /// sees what this transaction wrote before the table's first scan.
    pub fn scan<const N: usize>(&self, index: usize, tests: [(usize, ScanKey); N]) -> OrderedScan<'_> {
        let mut keys = tests.map(|(column, test)| test.key(column));
        // SAFETY: the index is the table's, and the server copies the keys.
        let descriptor = unsafe {
            let (table, index) = (self.relation.raw(), self.indexes().scanned[index].raw());
            pg_sys::systable_beginscan_ordered(table, index, self.snapshot(), N as _, keys.as_mut_ptr())
        };
        OrderedScan { descriptor, table: self, direction: ScanDirection::ForwardScanDirection, row: None }
    }

    /// Calls `visit` with the rows that are at these places.
    pub fn fetch(&self, places: impl Iterator<Item = RowLocation>, mut visit: impl FnMut(&HeapRow)) {
        let table = self.relation.raw();
        // SAFETY: the table is open, and its lock keeps it from shrinking.
        let pages = unsafe { pg_sys::RelationGetNumberOfBlocksInFork(table, pg_sys::ForkNumber::MAIN_FORKNUM) };
        for RowLocation(place) in places.filter(|place| item_pointer_get_both(place.0).0 < pages) {
            let (mut tuple, mut buffer) = (pg_sys::HeapTupleData { t_self: place, ..Default::default() }, 0);
            // SAFETY: the page exists, and stays pinned while its row is in use.
            unsafe {
                if pg_sys::heap_fetch(table, self.snapshot(), &mut tuple, &mut buffer, false) {
                    visit(&self.row(&mut tuple));
                    pg_sys::ReleaseBuffer(buffer);
                }
            }
        }
    }

    /// The columns that `cells` leaves out are NULL.
    pub fn insert(&self, cells: &[Assignment]) {
        self.insert_all([self.prepare(cells)]);
    }

    /// Copies the values into a row for `insert_all`.
    pub fn prepare(&self, cells: &[Assignment]) -> NewRow {
        self.form(Values::EMPTY.with(self.schema, cells))
    }

    pub fn insert_all(&self, rows: impl IntoIterator<Item = NewRow>) {
        let table = self.relation.raw();
        let mut rows = rows.into_iter().peekable();
        let mut slots = Vec::new();
        while rows.peek().is_some() {
            let mut bytes = 0;
            let mut batch = Vec::new();
            while bytes < BYTES_AT_ONCE
                && let Some(row) = rows.next()
            {
                bytes += row.0.t_len;
                batch.push(row);
            }
            // SAFETY: the tuples are of the table's type, and each slot is given one before it is used.
            unsafe {
                let command = pg_sys::GetCurrentCommandId(true);
                if let [only] = &batch[..] {
                    pg_sys::heap_insert(table, only.0.raw(), command, 0, null_mut());
                    self.enter(only, only.0.t_self, false);
                    continue;
                }
                let new_slot = |_| pg_sys::MakeSingleTupleTableSlot(self.relation.rd_att, &pg_sys::TTSOpsHeapTuple);
                slots.extend((slots.len()..batch.len()).map(new_slot));
                for (row, &slot) in batch.iter().zip(&slots) {
                    // A slot that does not own its tuple is asked for a copy of it.
                    pg_sys::ExecStoreHeapTuple(row.0.raw(), slot, true);
                }
                pg_sys::heap_multi_insert(table, slots.as_mut_ptr(), batch.len() as _, command, 0, null_mut());
                for (row, &slot) in batch.into_iter().zip(&slots) {
                    self.enter(&std::mem::ManuallyDrop::new(row), (*slot).tts_tid, false);
                }
            }
        }
        // SAFETY: the slots were made above, and are not used again.
        slots.into_iter().for_each(|slot| unsafe { pg_sys::ExecDropSingleTupleTableSlot(slot) });
    }

    /// Fails, and never waits, if anyone has locked or changed the row. The primary key stays.
    pub fn try_update(&self, row: &HeapRow, cells: &[Assignment]) -> Option<RowLocation> {
        // A server built with assertions checks that an update never gives up on a row, so there the row is locked
        // first.
        static HAS_ASSERTIONS: LazyLock<bool> = LazyLock::new(|| sandbox::setting(c"debug_assertions") == "on");
        if *HAS_ASSERTIONS && !self.try_lock(row) {
            return None;
        }
        let new = self.form(row.values.with(self.schema, cells));
        // SAFETY: the tuple is of the table's type, and the row is one of the table's.
        let is_heap_only = unsafe {
            if !version::update_row(self.relation.raw(), row.place, new.0.raw(), *HAS_ASSERTIONS) {
                return None;
            }
            u32::from((*new.0.t_data).t_infomask2) & pg_sys::HEAP_ONLY_TUPLE != 0
        };
        if !is_heap_only {
            self.enter(&new, new.0.t_self, true);
        }
        Some(RowLocation(new.0.t_self))
    }

    /// Fails where `try_update` would, and returns whether the row was deleted.
    pub fn try_delete(&self, row: &HeapRow) -> bool {
        let delete = |waits| {
            let (mut place, mut failure) = (row.place, Default::default());
            // SAFETY: the row is one of the table's.
            unsafe {
                let command = pg_sys::GetCurrentCommandId(true);
                pg_sys::heap_delete(self.relation.raw(), &mut place, command, null_mut(), waits, &mut failure, false)
            }
        };
        // Unless it may wait, the server gives up even on a lock of this transaction's own.
        match delete(false) {
            TM_Result::TM_BeingModified => self.try_lock(row) && delete(true) == TM_Result::TM_Ok,
            result => result == TM_Result::TM_Ok,
        }
    }

    fn try_lock(&self, row: &HeapRow) -> bool {
        lock_row(self.relation, row.place, false) == TM_Result::TM_Ok
    }

    fn form(&self, Values { mut data, mut nulls }: Values) -> NewRow {
        assert!(self.access != Access::Read);
        // SAFETY: the values have the schema's types.
        let tuple =
            unsafe { Ptr::new(pg_sys::heap_form_tuple(self.relation.rd_att, data.as_mut_ptr(), nulls.as_mut_ptr())) };
        NewRow(tuple.expect("a tuple"))
    }

    /// # Safety
    /// `tuple` is of the table's type, and outlives the result.
    unsafe fn row(&self, tuple: pg_sys::HeapTuple) -> HeapRow {
        let Values { mut data, mut nulls } = Values::EMPTY;
        // SAFETY: the caller vouches for the tuple, and the arrays have room for every column.
        unsafe {
            pg_sys::heap_deform_tuple(tuple, self.relation.rd_att, data.as_mut_ptr(), nulls.as_mut_ptr());
            HeapRow {
                place: (*tuple).t_self,
                header: (*tuple).t_data,
                values: Values { data, nulls },
                schema: self.schema,
            }
        }
    }

    /// Enters the row in every index.
    fn enter(&self, row: &NewRow, mut place: pg_sys::ItemPointerData, is_update: bool) {
        let Indexes { all, scanned } = self.indexes();
        // SAFETY: `form` made the row with the table's type.
        let HeapRow { values, .. } = unsafe { self.row(row.0.raw()) };
        for &index in all.iter().filter(|&&index| description(index).indisready) {
            let Values { mut data, mut nulls } = Values::EMPTY;
            for (key, column) in columns(index).enumerate() {
                (data[key], nulls[key]) = (values.data[column as usize], values.nulls[column as usize]);
            }
            let number = scanned.iter().position(|it| it.raw() == index.raw());
            // The schema's other indexes end in the primary key.
            let check = match description(index).indisunique && number.is_none_or(|number| number == 0) {
                true => pg_sys::IndexUniqueCheck::UNIQUE_CHECK_YES,
                false => pg_sys::IndexUniqueCheck::UNIQUE_CHECK_NO,
            };
            let (table, is_unchanged) = (self.relation.raw(), is_update && number == Some(0));
            // SAFETY: a plain btree needs no more than the values.
            unsafe {
                pg_sys::index_insert(
                    index.raw(),
                    data.as_mut_ptr(),
                    nulls.as_mut_ptr(),
                    &mut place,
                    table,
                    check,
                    is_unchanged,
                    null_mut(),
                )
            };
        }
    }

    fn snapshot(&self) -> pg_sys::Snapshot {
        // SAFETY: SPI takes the same steps before a volatile function's statement.
        *self.snapshot.get_or_init(|| unsafe {
            pg_sys::CommandCounterIncrement();
            match self.access {
                Access::WriteLatest => &raw mut pg_sys::SnapshotSelfData,
                _ => pg_sys::RegisterSnapshot(pg_sys::GetTransactionSnapshot()),
            }
        })
    }
}

impl Drop for DirectTable {
    fn drop(&mut self) {
        if std::thread::panicking() {
            return;
        }
        let lock = if self.access == Access::Read { self.access.lock() } else { pg_sys::NoLock as _ };
        // SAFETY: this table opened or registered each of these, and no scan outlives it.
        unsafe {
            if self.access != Access::WriteLatest
                && let Some(&snapshot) = self.snapshot.get()
            {
                pg_sys::UnregisterSnapshot(snapshot);
            }
            if let Some(indexes) = self.indexes.get() {
                for index in &indexes.all {
                    pg_sys::index_close(index.raw(), lock);
                }
            }
            pg_sys::relation_close(self.relation.raw(), lock);
        }
    }
}

impl Drop for NewRow {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            // SAFETY: the tuple is not used again.
            unsafe { pg_sys::heap_freetuple(self.0.raw()) };
        }
    }
}

impl Access {
    fn lock(self) -> pg_sys::LOCKMODE {
        (if self == Self::Read { pg_sys::AccessShareLock } else { pg_sys::RowExclusiveLock }) as _
    }
}

/// `place` is that of a row which this transaction has seen.
pub(super) fn lock_row(
    table: Ptr<pg_sys::RelationData>,
    place: pg_sys::ItemPointerData,
    waits: bool,
) -> TM_Result::Type {
    let (mut tuple, mut buffer) = (pg_sys::HeapTupleData { t_self: place, ..Default::default() }, 0);
    let policy = if waits { pg_sys::LockWaitPolicy::LockWaitBlock } else { pg_sys::LockWaitPolicy::LockWaitSkip };
    // SAFETY: the row is one of the table's. Its page comes back pinned whatever the result.
    unsafe {
        let (mode, command, failure) =
            (pg_sys::LockTupleMode::LockTupleExclusive, pg_sys::GetCurrentCommandId(true), &mut Default::default());
        let result =
            pg_sys::heap_lock_tuple(table.raw(), &mut tuple, command, mode, policy, false, &mut buffer, failure);
        pg_sys::ReleaseBuffer(buffer);
        result
    }
}

fn description(index: Ptr<pg_sys::RelationData>) -> Ptr<pg_sys::FormData_pg_index> {
    index.at(|it| it.rd_index).expect("an index")
}

/// Yields the table's columns, counted from zero. An expression's number is negative.
fn columns(index: Ptr<pg_sys::RelationData>) -> impl Iterator<Item = isize> {
    let row = description(index);
    // SAFETY: the vector has `indnatts` entries.
    (0..row.indnatts as usize).map(move |place| unsafe { *(*row.raw()).indkey.values.as_ptr().add(place) } as isize - 1)
}

pub(super) fn is_plain(index: Ptr<pg_sys::RelationData>) -> bool {
    let row = description(index);
    index.at(|it| it.rd_rel).is_some_and(|it| it.relam == pg_sys::BTREE_AM_OID)
        && row.indimmediate
        && !row.indisexclusion
        && row.indnatts as usize <= MOST_COLUMNS
        && columns(index).all(|column| column >= 0)
        // SAFETY: the index is open.
        && unsafe { pg_sys::RelationGetIndexPredicate(index.raw()) }.is_null()
}

impl ScanKey<'_> {
    fn key(self, column: usize) -> pg_sys::ScanKeyData {
        let (strategy, function, value) = match self {
            Self::Below(value) => (pg_sys::BTLessStrategyNumber, pg_sys::F_INT8LT, value.into()),
            Self::AtMost(value) => (pg_sys::BTLessEqualStrategyNumber, pg_sys::F_INT8LE, value.into()),
            Self::Is(value) | Self::AnyOf(&[value]) => (pg_sys::BTEqualStrategyNumber, pg_sys::F_INT8EQ, value.into()),
            Self::AtLeast(value) => (pg_sys::BTGreaterEqualStrategyNumber, pg_sys::F_INT8GE, value.into()),
            Self::AnyOf(values) => {
                (pg_sys::BTEqualStrategyNumber, pg_sys::F_INT8EQ, values.to_vec().to_sql().expect("an array"))
            }
        };
        let mut key = pg_sys::ScanKeyData::default();
        // SAFETY: the call only fills in the key.
        unsafe { pg_sys::ScanKeyInit(&mut key, column as i16 + 1, strategy as _, function.into(), value) };
        if matches!(self, Self::AnyOf(values) if values.len() != 1) {
            key.sk_flags |= pg_sys::SK_SEARCHARRAY as i32;
        }
        key
    }
}

impl OrderedScan<'_> {
    pub fn backwards(mut self) -> Self {
        self.direction = ScanDirection::BackwardScanDirection;
        self
    }

    /// Must not be called again once it has returned `None`.
    pub fn advance(&mut self) -> Option<&HeapRow> {
        super::check_for_interrupts();
        // SAFETY: the scan is open, and keeps its row until it moves.
        self.row = unsafe {
            Ptr::new(pg_sys::systable_getnext_ordered(self.descriptor, self.direction))
                .map(|it| self.table.row(it.raw()))
        };
        self.row.as_ref()
    }

    /// Returns the row that the scan stands on.
    pub fn row(&self) -> Option<&HeapRow> {
        self.row.as_ref()
    }

    /// Yields what `read` makes of each row. The result must not point into the row.
    pub fn map<T>(mut self, mut read: impl FnMut(&HeapRow) -> T) -> impl Iterator<Item = T> {
        std::iter::from_fn(move || self.advance().map(&mut read)).fuse()
    }
}

impl Drop for OrderedScan<'_> {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            // SAFETY: the scan is open, and not used again.
            unsafe { pg_sys::systable_endscan_ordered(self.descriptor) };
        }
    }
}

impl HeapRow {
    pub fn get<T: FromSql>(&self, column: usize) -> Option<T> {
        self.schema.require_type(column, T::TYPES);
        // SAFETY: `open` checked the column against the schema, and the line above checks `T` against that.
        (!self.values.nulls[column]).then(|| unsafe { T::from_sql(self.values.data[column]) })
    }

    /// Returns whether no transaction has begun to change the row.
    pub fn is_untouched(&self) -> bool {
        // SAFETY: the page is pinned, and one aligned word is read.
        unsafe { (&raw const (*self.header).t_choice.t_heap.t_xmax).read_volatile() == pg_sys::InvalidTransactionId }
    }
}

impl Schema {
    /// The queue computes with its times, so it reads and writes them as integers.
    fn require_type(&self, column: usize, given: &[Oid]) {
        let stored = self.types[column];
        types::require_among(given, if stored == pg_sys::TIMESTAMPTZOID { pg_sys::INT8OID } else { stored });
    }
}

impl Values {
    const EMPTY: Self = Self { data: [Datum::null(); MOST_COLUMNS], nulls: [true; MOST_COLUMNS] };

    fn with(mut self, schema: &Schema, cells: &[Assignment]) -> Self {
        for &(column, value) in cells {
            schema.require_type(column, value.types());
            let datum = value.to_sql();
            (self.data[column], self.nulls[column]) = (datum.unwrap_or(Datum::null()), datum.is_none());
        }
        self
    }
}
