//! Keeps size buckets in memory, for simulations and the worker's jobs.

use std::collections::{BTreeMap, BTreeSet};

use traffic::Microseconds;

use crate::{Buckets, Dispatcher, Item, Rank, SizeBucket};

#[derive(Default)]
pub struct Backlog {
    items: BTreeMap<i64, Item>,
    places: BTreeSet<(SizeBucket, i64)>,
}

impl Backlog {
    pub fn add(&mut self, item: Item) {
        self.items.insert(item.id, item);
        self.places.insert((item.bucket, item.id));
    }

    /// Scans the heads anew, and takes the next item.
    pub fn take_next(
        &mut self,
        dispatcher: &mut Dispatcher,
        rank: &impl Fn(Item) -> Rank,
        overdue: Microseconds,
    ) -> Option<Item> {
        dispatcher.scan_heads(self, rank);
        dispatcher.look_for_alarms(self, rank);
        dispatcher.take(self, rank, overdue)
    }
}

impl Buckets for Backlog {
    fn first(&mut self, from: (SizeBucket, i64), last: SizeBucket) -> Option<Item> {
        self.places.range(from..).next().filter(|(bucket, _)| *bucket <= last).map(|(_, id)| self.items[id])
    }

    fn oldest(&mut self, from: i64) -> Option<Item> {
        self.items.range(from..).next().map(|(_, &item)| item)
    }

    fn take(&mut self, item: Item) -> bool {
        self.places.remove(&(item.bucket, item.id)) && self.items.remove(&item.id).is_some()
    }
}
