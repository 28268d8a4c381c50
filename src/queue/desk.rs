//! Hands out items under a lease. A session keeps what it last saw of each channel for a moment.

use std::cell::RefCell;
use std::ops::Range;
use std::time::Duration;

use nix::time::ClockId;
use pgrx::pg_sys::Oid;
use rustc_hash::FxHashMap;
use schedule::{Dispatcher, Item, Lane, Level, Levels, Order, Rank};
use traffic::Microseconds;

use super::channel::{Channel, Name, Right};
use super::row::*;
use super::shelves::Reader;
use super::{alarms, policy, receipts, wake};
use crate::pg::sandbox::Outcome;
use crate::pg::table::{Access, Row, Test};
use crate::pg::types::Blob;
use crate::{pg, settings};

/// A survey stands for so many times the processor time that it took, which bounds the share spent on surveys.
/// That grows with the calls that a session has made, so an occasional consumer always sees everything.
const STANDING: u32 = 50;
const LONGEST_STANDING: Duration = Duration::from_millis(500);
const MOST_DESKS: usize = 1024;

#[derive(Clone, Copy)]
pub struct Wish {
    pub items: usize,
    pub lease: Duration,
    pub piece_bytes: Option<u32>,
}

/// An item, or a piece of one.
pub struct Handed {
    pub id: i64,
    pub payload: Blob,
    pub class: Option<Blob>,
    pub level: Level,
    pub range: Range<u32>,
    pub size: u32,
    pub tries: u32,
}

struct Desk {
    dispatcher: Dispatcher,
    levels: Levels,
    order: Order,
    /// The id of the row that the order came from.
    model: Option<i64>,
    /// The times for which the survey stands.
    standing: Range<Microseconds>,
    /// `alarms::count` before the last look for them.
    alarms: Option<u64>,
    calls: u32,
    used_at: Microseconds,
}

thread_local! {
    static DESKS: RefCell<FxHashMap<Oid, Desk>> = RefCell::default();
}

pub fn take(name: &Name, wish: Wish, mut hand: impl FnMut(Handed)) -> Outcome<()> {
    let Some(table) = name.find() else { return Ok(()) };
    Right::Take.require(table)?;
    // Taken out, so that an error leaves nothing half done.
    let mut desk = take_out(table);
    let mut left = wish.items - desk.serve(table, wish, &mut hand);
    while left > 0 {
        wake::before_sleep(table);
        desk.outdate();
        match desk.serve(table, Wish { items: left, ..wish }, &mut hand) {
            0 => break,
            count => left -= count,
        }
    }
    put_back(table, desk);
    Ok(())
}

fn put_back(table: Oid, desk: Desk) {
    DESKS.with_borrow_mut(|desks| {
        if desks.len() >= MOST_DESKS {
            desks.clear();
        }
        desks.insert(table, desk);
    });
}

/// Makes it the first of `known_channels`.
pub fn remember(table: Oid) {
    put_back(table, Desk { used_at: pg::clock(), ..take_out(table) });
}

fn take_out(table: Oid) -> Desk {
    DESKS.with_borrow_mut(|desks| desks.remove(&table)).unwrap_or_else(Desk::new)
}

/// The channels that this session has taken from, the latest first.
pub fn known_channels() -> Vec<Oid> {
    let mut known: Vec<_> = DESKS.with_borrow(|desks| desks.iter().map(|(&table, it)| (-it.used_at, table)).collect());
    known.sort_by_key(|it| it.0);
    known.into_iter().map(|it| it.1).collect()
}

/// Of an item that this session has put on a shelf.
pub fn note(table: Oid, item: Item) {
    alarms::note(table, item);
    with_desk(table, |desk| desk.dispatcher.note(item, rank(&desk.levels, &desk.order, item)));
}

pub fn outdate(table: Oid) {
    with_desk(table, Desk::outdate);
}

fn with_desk(table: Oid, work: impl FnOnce(&mut Desk)) {
    DESKS.with_borrow_mut(|desks| desks.get_mut(&table).map(work));
}

fn rank(levels: &Levels, order: &Order, item: Item) -> Rank {
    order.rank(levels.of(item.shelf.lane()), item.shelf)
}

pub fn levels(channel: &Channel, now: Microseconds, mut on_forgotten: impl FnMut(&Row)) -> Levels {
    let read = |row: &Row| {
        let (lane, interest) = row.interest();
        if interest.is_forgotten(now) {
            on_forgotten(row);
        }
        (lane, interest)
    };
    Levels::new(channel.scan(BY_SHELF, [(SHELF, Test::Below(SET_ASIDE.0))]).map(read), now)
}

impl Desk {
    fn new() -> Self {
        let (levels, order, model, standing, alarms, calls, used_at) = Default::default();
        Self { dispatcher: Dispatcher::new(fastrand::bool()), levels, order, model, standing, alarms, calls, used_at }
    }

    fn outdate(&mut self) {
        self.standing.end = self.standing.start;
    }

    /// Returns how many it handed out.
    fn serve(&mut self, table: Oid, wish: Wish, hand: &mut impl FnMut(Handed)) -> usize {
        let Some(channel) = Channel::open(table, Access::Write) else { return 0 };
        let (now, alarms) = (pg::clock(), alarms::count(table));
        let has_new_alarm = std::mem::replace(&mut self.alarms, alarms) != alarms || alarms.is_none();
        alarms::before_taking(table);
        let survey_began = (!self.standing.contains(&now)).then(processor_time);
        if survey_began.is_some() {
            self.levels = levels(&channel, now, |row| _ = channel.try_delete(row));
            policy::refresh(&channel, &mut self.model, &mut self.order);
        }
        let Self { dispatcher, levels, order, standing, calls, .. } = self;
        let rank = |item| rank(levels, order, item);
        let lease = |row: &Row| lease(&channel, row, levels.of(row.item().shelf.lane()), wish, now, hand);
        let mut shelves = Reader::new(&channel, now, lease);
        if has_new_alarm || survey_began.is_some() {
            dispatcher.look_for_alarms(&mut shelves, &rank);
        }
        if let Some(began) = survey_began {
            dispatcher.survey(&mut shelves, &rank);
            let length = processor_time().saturating_sub(began) * STANDING.min(*calls / 4);
            *standing = now..pg::clock() + length.min(LONGEST_STANDING).as_micros() as Microseconds;
        }
        let overdue = now - settings::max_wait().as_micros() as Microseconds;
        let count = (0..wish.items).map_while(|_| dispatcher.take(&mut shelves, &rank, overdue)).count();
        (self.used_at, self.calls) = (now, self.calls.saturating_add(1));
        count
    }
}

fn processor_time() -> Duration {
    ClockId::CLOCK_THREAD_CPUTIME_ID.now().map_or(Duration::ZERO, Duration::from)
}

/// One that has had all its tries is set aside instead.
fn lease(channel: &Channel, row: &Row, level: Level, wish: Wish, now: i64, hand: &mut impl FnMut(Handed)) -> bool {
    let (Item { id, shelf, .. }, (start, size), tries) = (row.item(), row.extent(), row.tries());
    if tries >= settings::max_tries() {
        channel.try_update(row, &[(SHELF, &SET_ASIDE.0)]);
        return false;
    }
    let end = wish.piece_bytes.map_or(size, |bytes| size.min(start.saturating_add(bytes)));
    let is_cut = end < size || row.piece_bytes().is_some();
    let shelf = if level == Level::ALARM { Lane::ALARMS_TAKEN.shelf_for(size - start) } else { shelf };
    let place = channel.try_update(
        row,
        &[
            (SHELF, &shelf.0),
            (LEASED_AT, &now),
            (LEASED_UNTIL, &(now + wish.lease.as_micros() as Microseconds)),
            (PIECE_BYTES, &is_cut.then(|| wish.piece_bytes.unwrap_or(size) as i32)),
            (TRIES, &(tries as i32 + 1)),
            (LEVEL, &i32::from(level.number())),
        ],
    );
    if let Some(place) = place {
        receipts::expect(id, channel.oid(), place);
        row.payload().with_part(start..end, |payload| {
            hand(Handed { id, payload, class: row.get(CLASS), level, range: start..end, size, tries: tries + 1 })
        });
    }
    place.is_some()
}
