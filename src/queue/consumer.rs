//! Hands out items under a lease. A session keeps what it last saw of each channel for a moment.

use std::cell::RefCell;
use std::ops::Range;
use std::time::Duration;

use nix::time::ClockId;
use pgrx::pg_sys::Oid;
use rustc_hash::FxHashMap;
use schedule::{DispatchOrder, Dispatcher, Item, Level, Levels, PriorityClass, Rank};
use traffic::Microseconds;

use super::buckets::Reader;
use super::channel::{Channel, Name, Right};
use super::row::*;
use super::{alarms, policy, receipts, wake};
use crate::pg::sandbox::PgResult;
use crate::pg::table::{Access, HeapRow, ScanKey};
use crate::pg::types::Blob;
use crate::{pg, settings};

/// A scan of the heads stays valid for up to this many times the processor time that it took, which bounds the share
/// spent on scans. The factor grows with the calls that a session has made, so an occasional consumer always sees
/// everything.
const VALIDITY_FACTOR: u32 = 50;
const LONGEST_VALIDITY: Duration = Duration::from_millis(500);
const MOST_CACHES: usize = 1024;

#[derive(Clone, Copy)]
pub struct DequeueOptions {
    pub items: usize,
    pub lease: Duration,
    pub piece_bytes: Option<u32>,
}

/// Holds an item, or a piece of one.
pub struct LeasedItem {
    pub id: i64,
    pub payload: Blob,
    pub class: Option<Blob>,
    pub level: Level,
    pub range: Range<u32>,
    pub size: u32,
    pub tries: u32,
}

struct ConsumerCache {
    dispatcher: Dispatcher,
    levels: Levels,
    order: DispatchOrder,
    /// Holds the id of the model row that `order` came from.
    model: Option<i64>,
    /// The last scan of the heads is valid for this span of time.
    validity: Range<Microseconds>,
    /// Holds what `alarms::count` returned before the last look for alarms.
    alarms: Option<u64>,
    calls: u32,
    used_at: Microseconds,
}

thread_local! {
    static CACHES: RefCell<FxHashMap<Oid, ConsumerCache>> = RefCell::default();
}

pub fn take(name: &Name, options: DequeueOptions, mut hand: impl FnMut(LeasedItem)) -> PgResult<()> {
    let Some(table) = name.find() else { return Ok(()) };
    Right::Take.require(table)?;
    // The cache is taken out of the map, so that an error leaves nothing half done.
    let mut cache = take_out(table);
    let mut left = options.items - cache.serve(table, options, &mut hand);
    while left > 0 {
        wake::before_sleep(table);
        cache.outdate();
        match cache.serve(table, DequeueOptions { items: left, ..options }, &mut hand) {
            0 => break,
            count => left -= count,
        }
    }
    put_back(table, cache);
    Ok(())
}

fn put_back(table: Oid, cache: ConsumerCache) {
    CACHES.with_borrow_mut(|caches| {
        if caches.len() >= MOST_CACHES {
            caches.clear();
        }
        caches.insert(table, cache);
    });
}

/// Makes the channel the first of `known_channels`.
pub fn remember(table: Oid) {
    put_back(table, ConsumerCache { used_at: pg::clock(), ..take_out(table) });
}

fn take_out(table: Oid) -> ConsumerCache {
    CACHES.with_borrow_mut(|caches| caches.remove(&table)).unwrap_or_else(ConsumerCache::new)
}

/// Returns the channels that this session has taken from, the latest first.
pub fn known_channels() -> Vec<Oid> {
    let mut known: Vec<_> =
        CACHES.with_borrow(|caches| caches.iter().map(|(&table, it)| (-it.used_at, table)).collect());
    known.sort_by_key(|it| it.0);
    known.into_iter().map(|it| it.1).collect()
}

/// Tells the dispatcher of an item that this session has put in a size bucket.
pub fn on_enqueued(table: Oid, item: Item) {
    alarms::on_enqueued(table, item);
    with_cache(table, |cache| cache.dispatcher.offer(item, rank(&cache.levels, &cache.order, item)));
}

pub fn outdate(table: Oid) {
    with_cache(table, ConsumerCache::outdate);
}

fn with_cache(table: Oid, work: impl FnOnce(&mut ConsumerCache)) {
    CACHES.with_borrow_mut(|caches| {
        if let Some(cache) = caches.get_mut(&table) {
            work(cache);
        }
    });
}

fn rank(levels: &Levels, order: &DispatchOrder, item: Item) -> Rank {
    order.rank(levels.of(item.bucket.priority_class()), item.bucket)
}

pub fn levels(channel: &Channel, now: Microseconds, mut on_forgotten: impl FnMut(&HeapRow)) -> Levels {
    let read = |row: &HeapRow| {
        let (priority_class, interest) = row.interest();
        if interest.is_forgotten(now) {
            on_forgotten(row);
        }
        (priority_class, interest)
    };
    Levels::new(channel.scan(BY_BUCKET, [(BUCKET, ScanKey::Below(SET_ASIDE.0))]).map(read), now)
}

impl ConsumerCache {
    fn new() -> Self {
        let (levels, order, model, validity, alarms, calls, used_at) = Default::default();
        Self { dispatcher: Dispatcher::new(fastrand::bool()), levels, order, model, validity, alarms, calls, used_at }
    }

    fn outdate(&mut self) {
        self.validity.end = self.validity.start;
    }

    /// Returns how many items it handed out.
    fn serve(&mut self, table: Oid, options: DequeueOptions, hand: &mut impl FnMut(LeasedItem)) -> usize {
        let Some(channel) = Channel::open(table, Access::Write) else { return 0 };
        let now = pg::clock();
        let alarms = alarms::count(table);
        let has_new_alarm = std::mem::replace(&mut self.alarms, alarms) != alarms || alarms.is_none();
        alarms::before_taking(table);
        let scan_began = if self.validity.contains(&now) { None } else { Some(processor_time()) };
        if scan_began.is_some() {
            self.levels = levels(&channel, now, |row| _ = channel.try_delete(row));
            policy::refresh(&channel, &mut self.model, &mut self.order);
        }
        let Self { dispatcher, levels, order, validity, calls, .. } = self;
        let rank = |item| rank(levels, order, item);
        let lease =
            |row: &HeapRow| lease(&channel, row, levels.of(row.item().bucket.priority_class()), options, now, hand);
        let mut buckets = Reader::new(&channel, now, lease);
        if has_new_alarm || scan_began.is_some() {
            dispatcher.look_for_alarms(&mut buckets, &rank);
        }
        if let Some(began) = scan_began {
            dispatcher.scan_heads(&mut buckets, &rank);
            let length = processor_time().saturating_sub(began) * VALIDITY_FACTOR.min(*calls / 4);
            *validity = now..pg::clock() + length.min(LONGEST_VALIDITY).as_micros() as Microseconds;
        }
        let overdue = now - settings::max_wait().as_micros() as Microseconds;
        let count = (0..options.items).map_while(|_| dispatcher.take(&mut buckets, &rank, overdue)).count();
        (self.used_at, self.calls) = (now, self.calls.saturating_add(1));
        count
    }
}

fn processor_time() -> Duration {
    ClockId::CLOCK_THREAD_CPUTIME_ID.now().map_or(Duration::ZERO, Duration::from)
}

/// Leases the row and returns true if that worked. An item that has had all its tries is set aside instead.
fn lease(
    channel: &Channel,
    row: &HeapRow,
    level: Level,
    options: DequeueOptions,
    now: i64,
    hand: &mut impl FnMut(LeasedItem),
) -> bool {
    let Item { id, bucket, .. } = row.item();
    let (start, size) = row.extent();
    let tries = row.tries();
    if tries >= settings::max_tries() {
        channel.try_update(row, &[(BUCKET, &SET_ASIDE.0)]);
        return false;
    }
    let end = options.piece_bytes.map_or(size, |bytes| size.min(start.saturating_add(bytes)));
    let is_cut = end < size || row.piece_bytes().is_some();
    let bucket = if level == Level::ALARM { PriorityClass::ALARMS_TAKEN.bucket_for(size - start) } else { bucket };
    let place = channel.try_update(
        row,
        &[
            (BUCKET, &bucket.0),
            (LEASED_AT, &now),
            (LEASED_UNTIL, &(now + options.lease.as_micros() as Microseconds)),
            (PIECE_BYTES, &is_cut.then(|| options.piece_bytes.unwrap_or(size) as i32)),
            (TRIES, &(tries as i32 + 1)),
            (LEVEL, &i32::from(level.number())),
        ],
    );
    if let Some(place) = place {
        receipts::expect(id, channel.oid(), place);
        row.payload().with_part(start..end, |payload| {
            hand(LeasedItem { id, payload, class: row.get(CLASS), level, range: start..end, size, tries: tries + 1 })
        });
    }
    place.is_some()
}
