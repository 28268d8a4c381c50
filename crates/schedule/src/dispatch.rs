//! Takes items in order, from shelves that others may be filling and emptying.
//!
//! A survey finds the first item of each lane. Taking then merges the lanes, and checks each head before it relies on
//! it, so an old survey can overlook a newcomer but never hands out what is gone.

use std::cmp::Ordering;
use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use traffic::Microseconds;

use crate::{Lane, Rank, Shelf};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Item {
    /// Above zero, and higher for later ones.
    pub id: i64,
    pub shelf: Shelf,
    pub sent_at: Microseconds,
}

/// The items that are free to be taken.
pub trait Shelves {
    /// In the order of shelves and then of ids, from this pair on, up to the shelf `last`.
    fn first(&mut self, from: (Shelf, i64), last: Shelf) -> Option<Item>;

    /// In the order of ids.
    fn oldest(&mut self, from: i64) -> Option<Item>;

    /// Of the item that was found last. Returns false if it cannot be had after all.
    fn take(&mut self, item: Item) -> bool;
}

#[derive(Default)]
pub struct Dispatcher {
    heads: BTreeSet<Head>,
    /// The same.
    by_lane: FxHashMap<Lane, Head>,
    alarm: Option<Head>,
    oldest: Option<Item>,
    is_turn_of_oldest: bool,
}

#[derive(Clone, Copy, PartialEq)]
struct Head {
    rank: Rank,
    item: Item,
}

impl Dispatcher {
    /// Consumers that take one item each share the link fairly only if they differ in this.
    pub fn new(is_turn_of_oldest: bool) -> Self {
        Self { is_turn_of_oldest, ..Self::default() }
    }

    /// Of all but `Lane::ALARMS`.
    pub fn survey(&mut self, shelves: &mut impl Shelves, rank: &impl Fn(Item) -> Rank) {
        let mut first_after = |lane: Lane| shelves.first((lane.last_shelf().next()?, 0), Shelf::LAST);
        let firsts = std::iter::successors(first_after(Lane::ALARMS), |item| first_after(item.shelf.lane()));
        self.heads.clear();
        self.by_lane.clear();
        firsts.for_each(|item| self.note(item, rank(item)));
        self.oldest = self.heads.last().and_then(|_| shelves.oldest(1));
    }

    /// One look, where a survey has one for each lane.
    pub fn look_for_alarms(&mut self, shelves: &mut impl Shelves, rank: &impl Fn(Item) -> Rank) {
        self.alarm = Head::from((Lane::ALARMS.first_shelf(), 0), shelves, rank);
    }

    /// Of an item that has come since the survey.
    pub fn note(&mut self, item: Item, rank: Rank) {
        let (head, known) = (Head { rank, item }, self.by_lane.get(&item.shelf.lane()).copied());
        if known.is_none_or(|known| (item.shelf, item.id) < (known.item.shelf, known.item.id)) {
            known.inspect(|known| _ = self.heads.remove(known));
            self.heads.insert(head);
            self.by_lane.insert(item.shelf.lane(), head);
        }
    }

    /// While any item was sent before `overdue`, the oldest gets every second turn that no alarm needs.
    pub fn take(
        &mut self,
        shelves: &mut impl Shelves,
        rank: &impl Fn(Item) -> Rank,
        overdue: Microseconds,
    ) -> Option<Item> {
        loop {
            let is_alarm = matches!(self.heads.last().max(self.alarm.as_ref())?.rank, Rank::Alarm(_));
            let due = self.oldest.filter(|oldest| self.is_turn_of_oldest && !is_alarm && oldest.sent_at < overdue);
            let taken = match due {
                Some(oldest) => self.try_oldest(oldest, shelves),
                None => self.try_best(shelves, rank),
            };
            if taken.is_some() {
                self.is_turn_of_oldest = if is_alarm { self.is_turn_of_oldest } else { due.is_none() };
                return taken;
            }
        }
    }

    fn try_oldest(&mut self, known: Item, shelves: &mut impl Shelves) -> Option<Item> {
        self.oldest = shelves.oldest(known.id);
        let found = self.oldest.filter(|found| found.id == known.id)?;
        let taken = shelves.take(found).then_some(found);
        self.oldest = found.id.checked_add(1).and_then(|next| shelves.oldest(next));
        taken
    }

    fn try_best(&mut self, shelves: &mut impl Shelves, rank: &impl Fn(Item) -> Rank) -> Option<Item> {
        let is_new_alarm = self.alarm.as_ref() > self.heads.last();
        let Item { shelf, id, .. } = if is_new_alarm { self.alarm } else { self.heads.pop_last() }?.item;
        let (mut head, mut taken) = (Head::from((shelf, id), shelves, rank), None);
        if let Some(Head { item, .. }) = head.filter(|head| head.item.id == id) {
            taken = shelves.take(item).then_some(item);
            head = id.checked_add(1).and_then(|next| Head::from((item.shelf, next), shelves, rank));
        }
        if is_new_alarm {
            self.alarm = head;
        } else {
            self.by_lane.remove(&shelf.lane());
            head.inspect(|head| self.note(head.item, head.rank));
        }
        taken
    }
}

impl Head {
    fn from(place: (Shelf, i64), shelves: &mut impl Shelves, rank: &impl Fn(Item) -> Rank) -> Option<Self> {
        shelves.first(place, place.0.lane().last_shelf()).map(|item| Self { rank: rank(item), item })
    }
}

impl Eq for Head {}

/// The greatest goes first.
impl Ord for Head {
    fn cmp(&self, other: &Self) -> Ordering {
        other.rank.partial_cmp(&self.rank).unwrap_or(Ordering::Equal).then(other.item.id.cmp(&self.item.id))
    }
}

impl PartialOrd for Head {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}
