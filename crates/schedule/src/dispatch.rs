//! Takes items in order, from buckets that others may be filling and emptying.
//!
//! A survey finds the first item of each priority class. Taking then merges the priority classes, and checks each head before it relies on
//! it, so an old survey can overlook a newcomer but never hands out what is gone.

use std::cmp::Ordering;
use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use traffic::Microseconds;

use crate::{PriorityClass, Rank, SizeBucket};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Item {
    /// Above zero, and higher for later ones.
    pub id: i64,
    pub bucket: SizeBucket,
    pub sent_at: Microseconds,
}

/// The items that are free to be taken.
pub trait Buckets {
    /// In the order of buckets and then of ids, from this pair on, up to the bucket `last`.
    fn first(&mut self, from: (SizeBucket, i64), last: SizeBucket) -> Option<Item>;

    /// In the order of ids.
    fn oldest(&mut self, from: i64) -> Option<Item>;

    /// Of the item that was found last. Returns false if it cannot be had after all.
    fn take(&mut self, item: Item) -> bool;
}

#[derive(Default)]
pub struct Dispatcher {
    heads: BTreeSet<ClassHead>,
    /// The same.
    by_priority_class: FxHashMap<PriorityClass, ClassHead>,
    alarm: Option<ClassHead>,
    oldest: Option<Item>,
    is_turn_of_oldest: bool,
}

#[derive(Clone, Copy, PartialEq)]
struct ClassHead {
    rank: Rank,
    item: Item,
}

impl Dispatcher {
    /// Consumers that take one item each share the link fairly only if they differ in this.
    pub fn new(is_turn_of_oldest: bool) -> Self {
        Self { is_turn_of_oldest, ..Self::default() }
    }

    /// Of all but `PriorityClass::ALARMS`.
    pub fn survey(&mut self, buckets: &mut impl Buckets, rank: &impl Fn(Item) -> Rank) {
        let mut first_after =
            |priority_class: PriorityClass| buckets.first((priority_class.last_bucket().next()?, 0), SizeBucket::LAST);
        let firsts =
            std::iter::successors(first_after(PriorityClass::ALARMS), |item| first_after(item.bucket.priority_class()));
        self.heads.clear();
        self.by_priority_class.clear();
        firsts.for_each(|item| self.note(item, rank(item)));
        self.oldest = self.heads.last().and_then(|_| buckets.oldest(1));
    }

    /// One look, where a survey has one for each priority class.
    pub fn look_for_alarms(&mut self, buckets: &mut impl Buckets, rank: &impl Fn(Item) -> Rank) {
        self.alarm = ClassHead::from((PriorityClass::ALARMS.first_bucket(), 0), buckets, rank);
    }

    /// Of an item that has come since the survey.
    pub fn note(&mut self, item: Item, rank: Rank) {
        let (head, known) =
            (ClassHead { rank, item }, self.by_priority_class.get(&item.bucket.priority_class()).copied());
        if known.is_none_or(|known| (item.bucket, item.id) < (known.item.bucket, known.item.id)) {
            known.inspect(|known| _ = self.heads.remove(known));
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
        let taken = buckets.take(found).then_some(found);
        self.oldest = found.id.checked_add(1).and_then(|next| buckets.oldest(next));
        taken
    }

    fn try_best(&mut self, buckets: &mut impl Buckets, rank: &impl Fn(Item) -> Rank) -> Option<Item> {
        let is_new_alarm = self.alarm.as_ref() > self.heads.last();
        let Item { bucket, id, .. } = if is_new_alarm { self.alarm } else { self.heads.pop_last() }?.item;
        let (mut head, mut taken) = (ClassHead::from((bucket, id), buckets, rank), None);
        if let Some(ClassHead { item, .. }) = head.filter(|head| head.item.id == id) {
            taken = buckets.take(item).then_some(item);
            head = id.checked_add(1).and_then(|next| ClassHead::from((item.bucket, next), buckets, rank));
        }
        if is_new_alarm {
            self.alarm = head;
        } else {
            self.by_priority_class.remove(&bucket.priority_class());
            head.inspect(|head| self.note(head.item, head.rank));
        }
        taken
    }
}

impl ClassHead {
    fn from(place: (SizeBucket, i64), buckets: &mut impl Buckets, rank: &impl Fn(Item) -> Rank) -> Option<Self> {
        buckets.first(place, place.0.priority_class().last_bucket()).map(|item| Self { rank: rank(item), item })
    }
}

impl Eq for ClassHead {}

/// The greatest goes first.
impl Ord for ClassHead {
    fn cmp(&self, other: &Self) -> Ordering {
        other.rank.partial_cmp(&self.rank).unwrap_or(Ordering::Equal).then(other.item.id.cmp(&self.item.id))
    }
}

impl PartialOrd for ClassHead {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}
