//! Handles what a consumer says of an item that it has taken: the item has arrived, or is to be tried again.

use std::cell::{Cell, RefCell};

use itertools::Itertools;
use pgrx::pg_sys::Oid;
use rustc_hash::FxHashMap;
use schedule::Item;
use schedule::journal::Delivery;
use traffic::Microseconds;

use super::channel::{self, Channel, Name, Right};
use super::row::*;
use super::{alarms, consumer, journal, wake};
use crate::pg;
use crate::pg::report::Message;
use crate::pg::sandbox::PgResult;
use crate::pg::table::{self, Access, HeapRow, RowLocation, ScanKey};

const MOST_EXPECTED: usize = 20_000;

thread_local! {
    /// A batch crosses the link item by item, so an item's time on the link starts no sooner than the last
    /// acknowledgement.
    static LAST_ACK: Cell<Microseconds> = const { Cell::new(0) };
    /// Holds the channel and row location of each item that this session has leased, which spares its receipt an index
    /// scan.
    static EXPECTED: RefCell<FxHashMap<i64, (Oid, RowLocation)>> = RefCell::default();
}

pub(super) fn expect(id: i64, table: Oid, place: RowLocation) {
    EXPECTED.with_borrow_mut(|expected| {
        if expected.len() >= MOST_EXPECTED {
            expected.clear();
        }
        expected.insert(id, (table, place));
    });
}

/// Returns how many items were finished, or moved on by a piece.
pub fn acknowledge(ids: &[i64], upto: Option<u32>, name: Option<&Name>) -> PgResult<usize> {
    let now = pg::clock();
    let last_ack = LAST_ACK.replace(now);
    for_each_taken(ids, name, |channel, row| {
        let Item { id, bucket, sent_at } = row.item();
        let (start, size) = row.extent();
        if bucket == SET_ASIDE && upto.is_none() {
            return channel.try_delete(row);
        }
        let end = row.piece_bytes().map_or(size, |bytes| size.min(start.saturating_add(bytes)));
        // Without `upto`, a late acknowledgement of one piece would be taken for the next.
        if upto.is_none() && row.piece_bytes().is_some() {
            let fault = Message::bad_argument("upto", format!("it is missing, and item {id} is taken in pieces"));
            fault.hint("Call stis_ack(id, upto) with both as stis_next() gave them.").raise();
        }
        let began = row.get(LEASED_AT).unwrap_or(now).max(last_ack);
        let seconds = row.get(SECONDS).unwrap_or(0.0) + seconds_between(began, now) / ids.len() as f64;
        if upto.is_some_and(|upto| upto != end) {
            return false;
        }
        if end < size {
            wake::at_commit(channel.oid(), i64::MAX);
            return put_back(channel, row, size - end, 0, &[(DELIVERED, &(end as i32)), (SECONDS, &seconds)]);
        }
        let level = row.level();
        let piece_bytes = row.piece_bytes().unwrap_or(size);
        let waited = (seconds_between(sent_at, now) - seconds).max(0.0) as f32;
        let delivery = Delivery { sent_at, level, bytes: size, piece_bytes, seconds: seconds as f32, waited };
        let is_ended = channel.try_delete(row);
        if is_ended {
            journal::write(channel.oid(), delivery);
        }
        is_ended
    })
}

/// Ends a lease, or gives an item that was set aside new tries.
pub fn retry(id: i64, name: Option<&Name>) -> PgResult<bool> {
    let again = |channel: &Channel, row: &HeapRow| {
        let (start, size) = row.extent();
        let tries = if row.item().bucket == SET_ASIDE { 0 } else { row.tries() };
        let is_back = put_back(channel, row, size - start, tries, &[]);
        if is_back {
            wake::at_commit(channel.oid(), wake::ALWAYS);
        }
        is_back
    };
    Ok(for_each_taken(&[id], name, again)? > 0)
}

fn put_back(channel: &Channel, row: &HeapRow, bytes_left: u32, tries: u32, others: &[table::Assignment]) -> bool {
    let item = Item { bucket: row.priority_class().bucket_for(bytes_left), ..row.item() };
    let tries = tries as i32;
    let own: [table::Assignment; 3] = [(BUCKET, &item.bucket.0), (LEASED_UNTIL, &None::<i64>), (TRIES, &tries)];
    let is_back = channel.try_update(row, &[&own, others].concat()).is_some();
    if is_back {
        consumer::on_enqueued(channel.oid(), item);
    }
    is_back
}

fn seconds_between(from: Microseconds, to: Microseconds) -> f64 {
    to.saturating_sub(from).max(0) as f64 / 1e6
}

/// Counts the taken items for which `act` returns true. Without a name it looks in every channel that the caller may
/// take from.
fn for_each_taken(ids: &[i64], name: Option<&Name>, act: impl FnMut(&Channel, &HeapRow) -> bool) -> PgResult<usize> {
    let missing = ids.iter().copied().filter(|&id| id > 0).sorted().dedup().collect_vec();
    let mut search = Search { missing, count: 0, act };
    let named = name.and_then(Name::find);
    if let Some(table) = named {
        Right::Take.require(table)?;
    }
    let may_look_in = |table: &Oid| if name.is_some() { Some(*table) == named } else { Right::Take.is_held(*table) };
    let expected = EXPECTED.with_borrow_mut(|all| search.missing.iter().filter_map(|id| all.remove(id)).collect_vec());
    for run in expected.chunk_by(|a, b| a.0 == b.0).filter(|run| may_look_in(&run[0].0)) {
        search.look(run[0].0, Some(run));
    }
    let known = std::iter::once_with(consumer::known_channels).flatten().map(Ok);
    let mut tables = named.map(Ok).into_iter().chain(known).chain(std::iter::once_with(channel::all).flatten_ok());
    let mut tables = tables.by_ref().take(if name.is_some() { named.iter().len() } else { usize::MAX });
    while !search.missing.is_empty()
        && let Some(table) = tables.next().transpose()?
    {
        if may_look_in(&table) && search.has_any_in(table) {
            consumer::remember(table);
            search.look(table, None);
        }
    }
    Ok(search.count)
}

struct Search<F> {
    /// The ids are sorted.
    missing: Vec<i64>,
    count: usize,
    act: F,
}

impl<F: FnMut(&Channel, &HeapRow) -> bool> Search<F> {
    /// Looks for the missing items at `places` if those are given, and otherwise through the index.
    fn look(&mut self, table: Oid, places: Option<&[(Oid, RowLocation)]>) {
        let Some(channel) = Channel::open(table, Access::Write) else { return };
        alarms::before_taking(table);
        let mut is_found = vec![false; self.missing.len()];
        let visit = |row: &HeapRow| {
            if self.missing.binary_search(&row.item().id).is_ok_and(|at| !std::mem::replace(&mut is_found[at], true)) {
                self.count += usize::from(row.tries() > 0 && (self.act)(&channel, row));
            }
        };
        match places {
            Some(places) => channel.fetch(places.iter().map(|it| it.1), visit),
            None => channel.scan(BY_ID, [(ID, ScanKey::AnyOf(&self.missing))]).map(visit).for_each(drop),
        }
        let mut is_found = is_found.into_iter();
        self.missing.retain(|_| is_found.next() == Some(false));
    }

    fn has_any_in(&self, table: Oid) -> bool {
        let has_any =
            |channel: &Channel| channel.scan(BY_ID, [(ID, ScanKey::AnyOf(&self.missing))]).advance().is_some();
        Channel::glance(table, has_any).is_ok_and(|found| found == Some(true))
    }
}
