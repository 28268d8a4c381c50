//! Takes items in order, from buckets that others may be filling and emptying.
//!
//! A scan finds the head, or first item, of each priority class. Taking then merges the priority classes, and checks
//! each head before it relies on it, so an old scan can overlook a newcomer but never hands out what is gone.

use std::cmp::Ordering;
use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use traffic::Microseconds;

use crate::{PriorityClass, Rank, SizeBucket};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Item {
    /// Ids are above zero, and higher for later items.
    pub id: i64,
    pub bucket: SizeBucket,
    pub sent_at: Microseconds,
}

/// Gives access to the items that are free to be taken.
pub trait Buckets {
    /// Returns the first item in the order of buckets and then of ids, from the pair `from` up to the bucket `last`.
    fn first(&mut self, from: (SizeBucket, i64), last: SizeBucket) -> Option<Item>;

    /// Returns the item with the lowest id from `from` on.
    fn oldest(&mut self, from: i64) -> Option<Item>;

    /// Takes the item, which must be the one that was found last. Returns false if it cannot be had after all.
    fn take(&mut self, item: Item) -> bool;
}

#[derive(Default)]
pub struct Dispatcher {
    heads: BTreeSet<PriorityClassHead>,
    /// Holds the same heads as `heads`.
    by_priority_class: FxHashMap<PriorityClass, PriorityClassHead>,
    alarm: Option<PriorityClassHead>,
    oldest: Option<Item>,
    is_turn_of_oldest: bool,
}

#[derive(Clone, Copy, PartialEq)]
struct PriorityClassHead {
    rank: Rank,
    item: Item,
}

impl Dispatcher {
    /// Consumers that take one item each share the link fairly only if they differ in `is_turn_of_oldest`.
    pub fn new(is_turn_of_oldest: bool) -> Self {
        Self { is_turn_of_oldest, ..Self::default() }
    }

    /// Finds the head of every priority class but `PriorityClass::ALARMS`.
    pub fn scan_heads(&mut self, buckets: &mut impl Buckets, rank: &impl Fn(Item) -> Rank) {
        let mut first_after =
            |priority_class: PriorityClass| buckets.first((priority_class.last_bucket().next()?, 0), SizeBucket::LAST);
        let firsts =
            std::iter::successors(first_after(PriorityClass::ALARMS), |item| first_after(item.bucket.priority_class()));
        self.heads.clear();
        self.by_priority_class.clear();
        for item in firsts {
            self.offer(item, rank(item));
        }
        self.oldest = if self.heads.is_empty() { None } else { buckets.oldest(1) };
    }

    /// Finds the first alarm. That takes one lookup, where `scan_heads` takes one for each priority class.
    pub fn look_for_alarms(&mut self, buckets: &mut impl Buckets, rank: &impl Fn(Item) -> Rank) {
        self.alarm = PriorityClassHead::from((PriorityClass::ALARMS.first_bucket(), 0), buckets, rank);
    }

    /// Makes the item the head of its priority class, unless the known head comes before it. An item that has come
    /// since the last scan gets its turn this way.
    pub fn offer(&mut self, item: Item, rank: Rank) {
        let head = PriorityClassHead { rank, item };
        let known = self.by_priority_class.get(&item.bucket.priority_class()).copied();
        if known.is_none_or(|known| (item.bucket, item.id) < (known.item.bucket, known.item.id)) {
            if let Some(known) = &known {
                self.heads.remove(known);
            }
            self.heads.insert(head);
            self.by_priority_class.insert(item.bucket.priority_class(), head);
        }
    }

    /// While any item was sent before `overdue`, the oldest gets every second turn that no alarm needs.
    pub fn take(
        &mut self,
        buckets: &mut impl Buckets,
        rank: &impl Fn(Item) -> Rank,
        overdue: Microseconds,
    ) -> Option<Item> {
        loop {
            let is_alarm = matches!(self.heads.last().max(self.alarm.as_ref())?.rank, Rank::Alarm(_));
            let due = self.oldest.filter(|oldest| self.is_turn_of_oldest && !is_alarm && oldest.sent_at < overdue);
            let taken = match due {
                Some(oldest) => self.try_oldest(oldest, buckets),
                None => self.try_best(buckets, rank),
            };
            if taken.is_some() {
                self.is_turn_of_oldest = if is_alarm { self.is_turn_of_oldest } else { due.is_none() };
                return taken;
            }
        }
    }

    fn try_oldest(&mut self, known: Item, buckets: &mut impl Buckets) -> Option<Item> {
        self.oldest = buckets.oldest(known.id);
        let found = self.oldest.filter(|found| found.id == known.id)?;
        let taken = if buckets.take(found) { Some(found) } else { None };
        self.oldest = found.id.checked_add(1).and_then(|next| buckets.oldest(next));
        taken
    }

    fn try_best(&mut self, buckets: &mut impl Buckets, rank: &impl Fn(Item) -> Rank) -> Option<Item> {
        let is_new_alarm = self.alarm.as_ref() > self.heads.last();
        let Item { bucket, id, .. } = if is_new_alarm { self.alarm } else { self.heads.pop_last() }?.item;
        let mut head = PriorityClassHead::from((bucket, id), buckets, rank);
        let mut taken = None;
        if let Some(PriorityClassHead { item, .. }) = head.filter(|head| head.item.id == id) {
            if buckets.take(item) {
                taken = Some(item);
            }
            head = id.checked_add(1).and_then(|next| PriorityClassHead::from((item.bucket, next), buckets, rank));
        }
        if is_new_alarm {
            self.alarm = head;
        } else {
            self.by_priority_class.remove(&bucket.priority_class());
            if let Some(head) = head {
                self.offer(head.item, head.rank);
            }
        }
        taken
    }
}

impl PriorityClassHead {
    fn from(place: (SizeBucket, i64), buckets: &mut impl Buckets, rank: &impl Fn(Item) -> Rank) -> Option<Self> {
        buckets.first(place, place.0.priority_class().last_bucket()).map(|item| Self { rank: rank(item), item })
    }
}

impl Eq for PriorityClassHead {}

/// The greatest head goes first.
impl Ord for PriorityClassHead {
    fn cmp(&self, other: &Self) -> Ordering {
        other.rank.partial_cmp(&self.rank).unwrap_or(Ordering::Equal).then(other.item.id.cmp(&self.item.id))
    }
}

impl PartialOrd for PriorityClassHead {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}
